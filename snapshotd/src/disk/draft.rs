//! A template on its way to the disk.

use std::collections::{HashMap, HashSet};
use std::fs::File;
use std::io::{self, BufRead, BufReader, Read, Seek};
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};

use quickmatch_mmtemplate::{Hash, PAGE_SIZE, Page, Stored, ZERO, ZERO_PAGE, hash_pages};
use rustix::fs::SeekFrom;
use rustix::io::Errno;

use super::appender::Appender;
use super::pack::Pin;
use super::{Clash, Disk};
use crate::blob::{Builder, too_large};
use crate::{BATCH, Blob, Domain, Entry, MAX_BYTES, Manifest, Name, Pages, Progress, Template};

/// Gives each draft a number of its own.
static DRAFTS: AtomicU64 = AtomicU64::new(1);

/// Files that have been added, and that nobody else can see yet. Dropping it changes nothing.
pub struct Draft<'a> {
    disk: &'a Disk,
    domain: Domain,
    progress: &'a Progress,
    number: u64,
    /// The public pool's, and the domain's.
    appenders: [Appender<'a>; 2],
    /// The packs that already had some of its pages, by address.
    pins: HashMap<usize, Pin>,
    /// Room to read those into.
    spare: Vec<Page>,
}

impl<'a> Draft<'a> {
    pub(super) fn new(disk: &'a Disk, domain: &Domain, progress: &'a Progress) -> io::Result<Self> {
        let number = DRAFTS.fetch_add(1, Relaxed);
        let appenders = disk.pools(domain)?.map(|pool| Appender::new(pool, &disk.scratch, number));
        let (pins, spare) = Default::default();
        Ok(Self { disk, domain: domain.clone(), progress, number, appenders, pins, spare })
    }

    /// Adds all that `reader` gives.
    pub fn add(&mut self, reader: impl BufRead) -> io::Result<Blob> {
        let mut builder = Builder::default();
        let bytes = self.stream(&mut builder, reader)?;
        builder.finish(bytes, &mut self.keeper(false))
    }

    /// Adds a file, without reading its holes.
    pub(crate) fn add_file(&mut self, file: &File) -> io::Result<Blob> {
        let (mut file, mut builder) = (super::files::reopen(file)?, Builder::default());
        let (bytes, page, mut end) = (file.metadata()?.len(), PAGE_SIZE as u64, 0);
        if bytes > MAX_BYTES {
            return Err(too_large());
        }
        while end < bytes {
            let start = match rustix::fs::seek(&file, SeekFrom::Data(end)) {
                Err(Errno::NXIO) => break,
                data => data?.min(bytes),
            };
            let hole = rustix::fs::seek(&file, SeekFrom::Hole(start))?.max(start + 1);
            let start = start / page * page;
            end = hole.next_multiple_of(page).min(bytes);
            builder.skip_to((start / page) as u32, &mut self.keeper(false))?;
            file.seek(io::SeekFrom::Start(start))?;
            let data = (&file).take(end - start);
            self.stream(&mut builder, BufReader::with_capacity(BATCH * PAGE_SIZE, data))?;
        }
        builder.finish(bytes, &mut self.keeper(false))
    }

    /// Adds a region that is in memory, whose hashes are known.
    pub(crate) fn add_region(&mut self, region: &Stored, public: bool) -> io::Result<Entry> {
        let mut builder = Builder::default();
        for batch in region.contents().nonzero().chunks(BATCH) {
            self.take(&Vec::from_iter(batch.iter().map(|it| it.1)), public, |lacking, pages| {
                lacking.iter().zip(pages).try_for_each(|(&at, page)| region.read(batch[at].0, page))
            })?;
            for &(page, hash) in batch {
                builder.skip_to(page, &mut self.keeper(public))?;
                builder.push(hash, &mut self.keeper(public))?;
            }
        }
        let bytes = u64::from(region.layout().pages) * PAGE_SIZE as u64;
        Ok(Entry { public, ..builder.finish(bytes, &mut self.keeper(public))?.into() })
    }

    /// Adds a part of another template, taking from `source` the pages that are not here.
    pub fn copy(&mut self, entry: &Entry, source: &dyn Pages) -> io::Result<()> {
        entry.blob.walk(source, self.progress, |_, nodes| {
            let hashes = Vec::from_iter(nodes.iter().map(|node| node.1));
            self.take(&hashes, entry.public, |lacking, pages| {
                source.read(&Vec::from_iter(lacking.iter().map(|&at| hashes[at])), pages)
            })
        })
    }

    /// Makes its pages durable, as a template that has no name and lasts while it is held.
    pub fn finish(self, manifest: Manifest) -> io::Result<Arc<Template>> {
        let template = Template::new(self.domain.clone(), manifest, None);
        self.commit(&template).and(Ok(template))
    }

    /// Makes its pages durable, and then gives them a name in one step.
    pub fn publish(
        self,
        name: &Name,
        manifest: Manifest,
        clash: Clash,
    ) -> io::Result<Arc<Template>> {
        let template = Template::new(self.domain.clone(), manifest, None);
        self.publish_as(name, template, clash)
    }

    pub(crate) fn publish_as(
        mut self,
        name: &Name,
        template: Arc<Template>,
        clash: Clash,
    ) -> io::Result<Arc<Template>> {
        // All that can fill the disk comes before the first change.
        self.appenders.iter_mut().try_for_each(Appender::sync)?;
        let (disk, record) = (self.disk, self.disk.stage(&template)?);
        disk.check_room(&self.domain, name, clash)?;
        self.commit(&template)?;
        disk.install(name, &template, record, clash).and(Ok(template))
    }

    pub(crate) fn commit(self, template: &Arc<Template>) -> io::Result<()> {
        let _pins =
            self.appenders.into_iter().map(Appender::commit).collect::<io::Result<Vec<_>>>()?;
        self.disk.admit(template);
        Ok(())
    }

    /// Gives how many bytes there were.
    fn stream(&mut self, builder: &mut Builder, mut reader: impl BufRead) -> io::Result<u64> {
        let mut total = 0;
        loop {
            // Whole pages are hashed where they lie, and one that straddles two buffers is copied.
            let len = match reader.fill_buf()?.as_chunks().0 {
                [] => {
                    let mut page = Vec::with_capacity(PAGE_SIZE);
                    let len = reader.by_ref().take(PAGE_SIZE as u64).read_to_end(&mut page)?;
                    page.resize(len.next_multiple_of(PAGE_SIZE), 0);
                    self.push(builder, page.as_chunks().0).map(|()| len)?
                }
                pages => {
                    let pages = &pages[..pages.len().min(BATCH)];
                    let len = self.push(builder, pages).map(|()| size_of_val(pages))?;
                    reader.consume(len);
                    len
                }
            };
            total += len as u64;
            self.progress.advance(len as u64);
            if len < PAGE_SIZE {
                return Ok(total);
            }
        }
    }

    fn push(&mut self, builder: &mut Builder, pages: &[Page]) -> io::Result<()> {
        let hashes = hash_pages(pages);
        let lacking = self.lacking(&hashes, false)?;
        self.append(Vec::from_iter(lacking.iter().map(|&at| (hashes[at], &pages[at]))), false)?;
        hashes.into_iter().try_for_each(|hash| builder.push(hash, &mut self.keeper(false)))
    }

    /// What stores the index of a file.
    fn keeper(&mut self, public: bool) -> impl FnMut(Hash, &Page) -> io::Result<()> {
        move |hash, page| {
            let lacking = self.lacking(&[hash], public)?;
            self.append(Vec::from_iter(lacking.iter().map(|_| (hash, page))), public)
        }
    }

    /// Has `read` give the pages that are lacking, by their places in `hashes`.
    fn take(
        &mut self,
        hashes: &[Hash],
        public: bool,
        read: impl FnOnce(&[usize], &mut [Page]) -> io::Result<()>,
    ) -> io::Result<()> {
        let lacking = self.lacking(hashes, public)?;
        if lacking.is_empty() {
            return Ok(());
        }
        let mut pages = vec![ZERO_PAGE; lacking.len()];
        read(&lacking, &mut pages)?;
        let found = hash_pages(&pages);
        if !found.iter().eq(lacking.iter().map(|&at| &hashes[at])) {
            return Err(io::Error::new(
                io::ErrorKind::InvalidData,
                "a page does not match its hash",
            ));
        }
        self.append(found.into_iter().zip(&pages).collect(), public)
    }

    /// The places in `hashes` of the distinct pages that must be written. The rest are pinned.
    fn lacking(&mut self, hashes: &[Hash], public: bool) -> io::Result<Vec<usize>> {
        let mut lacking = Vec::from_iter((0..hashes.len()).filter(|&at| hashes[at] != ZERO));
        for appender in &self.appenders[..=usize::from(!public)] {
            let (mut finder, mut rest, mut old) = (appender.pool.finder(), Vec::new(), Vec::new());
            for at in lacking {
                let copies = finder.copies(&hashes[at], self.number)?;
                let mut packs = copies.iter().map(|&place| finder.pack(place));
                match packs.find(|pack| !pack.is_condemned.load(SeqCst)) {
                    Some(pack) => {
                        self.pins.entry(Arc::as_ptr(pack).addr()).or_insert_with(|| Pin::new(pack));
                        old.extend((pack.owner.load(SeqCst) == 0).then_some(at));
                    }
                    None => rest.push(at),
                }
            }
            drop(finder);
            // Nothing is acknowledged on the strength of a page that has rotted. A runtime is
            // spared the reading, since it is large and can be made again.
            if !public && !old.is_empty() {
                let wanted = Vec::from_iter(old.iter().map(|&at| hashes[at]));
                let mut is_sound = vec![false; old.len()];
                self.spare.resize(self.spare.len().max(old.len()), ZERO_PAGE);
                appender.pool.read(&wanted, &mut self.spare[..old.len()], &mut is_sound)?;
                rest.extend(old.into_iter().zip(is_sound).filter(|it| !it.1).map(|it| it.0));
                rest.sort_unstable();
            }
            lacking = rest;
        }
        let mut seen = HashSet::with_capacity(lacking.len());
        lacking.retain(|&at| seen.insert(hashes[at]));
        Ok(lacking)
    }

    fn append(&mut self, pages: Vec<(Hash, &Page)>, public: bool) -> io::Result<()> {
        self.progress.moved(pages.len());
        self.appenders[usize::from(!public)].append(&pages)
    }
}
