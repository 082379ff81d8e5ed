//! Templates in this host's memory, within a budget.
//!
//! A template is loaded when it is first started. Each of its regions is then one of four kinds:
//!
//! | Kind | Its pages are | When |
//! |---|---|---|
//! | In place | In a tier that guests can map | That tier lends the template |
//! | Paged | Fetched as they are touched, hot ones at once | Another tier does, or it is too large |
//! | Split | In a file on the disk, and the hot ones in the pools | It is a function's large code |
//! | Pooled | All in the memory pools | Otherwise |

mod in_place;
mod paged;
mod regions;
mod resident;
mod tether;

use std::collections::HashMap;
use std::fs::File;
use std::hash::Hash;
use std::io;
use std::os::unix::fs::FileExt;
use std::sync::{Arc, Weak};
use std::time::Instant;

use parking_lot::Mutex;
use quickmatch_mmtemplate::{PAGE_SIZE, Split, Stored, Userfaults};

use rustix::fs::{Advice, fadvise};

use self::in_place::Leased;
use self::paged::Paged;
pub use self::regions::{Loan, Region, Regions};
pub use self::resident::{Prefault, Resident};
pub use self::tether::Tether;
use crate::blob::Cursor;
use crate::disk::files;
use crate::sources::{Reader, Sources};
use crate::{Blob, Domain, Entry, Pages, Part, Progress, Template, Tier};

/// However small the budget, this much of a template is pooled.
const SMALL_BYTES: u64 = 256 << 20;

/// More than the state of any VM.
const MAX_STATE_BYTES: u64 = 64 << 20;

pub(crate) struct Memory {
    sources: Arc<Sources>,
    budget: u64,
    /// `/dev/userfaultfd`. Without it nothing is paged.
    device: Option<Arc<File>>,
    /// By address.
    loaded: Mutex<HashMap<usize, Weak<Template>>>,
    leased: Cache<Leased>,
    paged: Cache<Paged>,
    pub files: Cache<File>,
}

/// What has been made of some files, for all of a domain's templates to share while any uses it.
pub(crate) struct Cache<T>(Mutex<HashMap<(Domain, Blob), Weak<T>>>);

impl Memory {
    pub fn new(sources: Arc<Sources>, budget: u64) -> Self {
        let (device, loaded) = (Userfaults::device().ok().map(Arc::new), Mutex::default());
        let (leased, paged, files) = (Cache::new(), Cache::new(), Cache::new());
        Self { sources, budget, device, loaded, leased, paged, files }
    }

    pub fn load(&self, template: &Arc<Template>) -> io::Result<Arc<Resident>> {
        let _loading = template.loading.lock();
        if let Some(resident) = template.resident() {
            return Ok(resident);
        }
        self.arrange(template)
    }

    /// Moves what a loaded template's working set now has of its code into the pools, and drops the
    /// rest from the host's cache.
    pub fn rearrange(&self, template: &Arc<Template>) -> io::Result<()> {
        let (_loading, manifest) = (template.loading.lock(), template.manifest());
        let Some(old) = template.peek() else { return Ok(()) };
        for (region, (_, entry)) in old.regions.all().iter().zip(manifest.regions()) {
            if let Region::Split(split) = region
                && !split.suits(&entry.hot.pages())
            {
                self.arrange(template)?;
                split.file().sync_data()?;
                fadvise(split.file(), 0, None, Advice::DontNeed)?;
            }
        }
        Ok(())
    }

    fn arrange(&self, template: &Arc<Template>) -> io::Result<Arc<Resident>> {
        let (manifest, reader) = (template.manifest(), self.sources.reader(template.domain()));
        let (mut regions, mut room) = (Vec::new(), self.budget.max(SMALL_BYTES));
        for (&part, entry) in manifest.regions() {
            regions.push(self.region(template, part, entry, &reader, &mut room)?);
        }
        // A function maps or copies its RAM by huge pages too. A host with none is only slower.
        let small = usize::from(!manifest.parts.contains_key(&Part::Zip));
        let huge = regions.iter().skip(small).filter_map(Region::pooled);
        huge.flat_map(|it| it.segments()).for_each(|segment| _ = segment.use_huge_pages());
        if regions.iter().any(|region| matches!(region, Region::Paged(_))) {
            self.prefetch(template, &regions)?;
        }
        let file = |part| {
            let entry = manifest.parts.get(&part);
            entry.map(|it| self.file(template.domain(), it.blob, &reader)).transpose()
        };
        let state = manifest.part(Part::State)?.blob.to_vec(&reader, MAX_STATE_BYTES)?;
        let regions = Regions::mixed(regions, self.device.clone())?;
        let resident =
            Arc::new(Resident::new(regions, &state, file(Part::Disk)?, file(Part::Layer)?)?);
        // A lesson that comes meanwhile waits, and then finds the new form.
        let latest = template.manifest.read();
        resident.set_working_set(&latest)?;
        *template.resident.lock() = Some((resident.clone(), Instant::now()));
        drop(latest);
        let mut loaded = self.loaded.lock();
        insert_weak(&mut loaded, Arc::as_ptr(template).addr(), template);
        drop(loaded);
        self.trim();
        Ok(resident)
    }

    /// All that templates and running VMs hold.
    pub fn held_bytes(&self) -> u64 {
        let paged: u64 = self.paged.all().iter().map(|paged| paged.held_bytes()).sum();
        self.sources.pools.held_bytes() + paged
    }

    /// Evicts templates that no VM uses, least recently used first, until the budget is met.
    pub fn trim(&self) {
        if self.held_bytes() <= self.budget {
            return;
        }
        let used = |template: &Arc<Template>| template.resident.lock().as_ref().map(|it| it.1);
        let mut loaded = self.loaded.lock();
        loaded.retain(|_, known| known.upgrade().as_ref().and_then(used).is_some());
        let mut candidates = Vec::from_iter(loaded.values().filter_map(Weak::upgrade));
        drop(loaded);
        candidates.sort_by_cached_key(used);
        for template in candidates {
            let evicted = template.resident.lock().take_if(|it| Arc::strong_count(&it.0) == 1);
            if evicted.map(drop).is_some() && self.held_bytes() <= self.budget {
                break;
            }
        }
    }

    /// `room` is what the template may still put in the pools.
    fn region(
        &self,
        template: &Template,
        part: Part,
        entry: &Entry,
        reader: &Reader,
        room: &mut u64,
    ) -> io::Result<Region> {
        let (domain, blob) = (template.domain(), entry.blob);
        if let Some(leased) = self.in_place(template, blob, reader) {
            return Ok(Region::InPlace(leased));
        }
        let is_far =
            template.is_lent(part) && self.sources.disk.holds(domain, &[blob.root])? != [true];
        let is_function = template.manifest().parts.contains_key(&Part::Zip);
        if is_function && part == Part::Code && blob.bytes >= Split::WORTHWHILE && !is_far {
            let split =
                Split::new(self.file(domain, blob, reader)?, &entry.hot.pages(), &reader.pool)?;
            return Ok(Region::Split(split.into()));
        }
        let occupied = Cursor::new(blob).occupied(reader)?;
        // This host's runtimes are in memory anyway.
        let bytes = if entry.public { 0 } else { (occupied.len() * PAGE_SIZE) as u64 };
        let is_large = bytes > *room;
        if (is_far || is_large) && self.device.is_some() && !occupied.is_empty() {
            let make = || Paged::new(blob, &occupied, reader.clone());
            return self.paged.get_or_make(domain, blob, make).map(Region::Paged);
        }
        if is_large {
            return Err(io::Error::other(format!(
                "its {part} is larger than --template-memory, and cannot be paged without /dev/userfaultfd"
            )));
        }
        *room -= bytes;
        self.pool(part, entry, reader).map(Region::Pooled)
    }

    /// A lender that cannot be mapped may still be read, and others may have its pages.
    fn in_place(&self, template: &Template, blob: Blob, reader: &Reader) -> Option<Arc<Leased>> {
        let (domain, lender) = (template.domain(), template.lender.as_ref()?);
        if let Some(known) = self.leased.get(domain, blob).filter(|it| it.check().is_ok()) {
            return Some(known);
        }
        let leased = self.sources.named(&lender.tier).ok()?.ask(|tier| {
            let offer = tier.map(domain, &lender.name, &blob)?;
            offer.map(|it| Leased::new(it, &blob.contents(reader)?)).transpose()
        });
        let leased =
            leased.inspect_err(|error| tracing::warn!("Could not map {}: {error}", lender.name));
        Some(self.leased.insert(domain, blob, leased.ok()??.into()))
    }

    fn pool(&self, part: Part, entry: &Entry, reader: &Reader) -> io::Result<Arc<Stored>> {
        let pool = if entry.public { &self.sources.pools.public() } else { &reader.pool };
        let (contents, budget) = (entry.blob.contents(reader)?, part.mappings().unwrap_or(1));
        pool.fetch(contents, budget, |wanted, pages| {
            reader.read(&Vec::from_iter(wanted.iter().map(|node| node.1)), pages)
        })
    }

    fn prefetch(&self, template: &Template, regions: &[Region]) -> io::Result<()> {
        let manifest = template.manifest();
        if let Some(Ok(lender)) = template.lender.as_ref().map(|it| self.sources.named(&it.tier)) {
            // If it matters, the reads will say so.
            _ = lender.tier.expect(template.domain(), &manifest);
        }
        regions.iter().zip(manifest.regions()).try_for_each(|pair| match pair {
            (Region::Paged(paged), (_, entry)) => paged.fill(&entry.hot.pages()),
            _ => Ok(()),
        })
    }

    /// A read-only copy of a file, with no name.
    fn file(&self, domain: &Domain, blob: Blob, reader: &Reader) -> io::Result<Arc<File>> {
        self.files.get_or_make(domain, blob, || {
            let file = tempfile::tempfile_in(&self.sources.disk.scratch)?;
            file.set_len(blob.bytes)?;
            blob.read(reader, &Progress::default(), |at, bytes| file.write_all_at(bytes, at))?;
            files::reopen(&file)
        })
    }
}

impl<T> Cache<T> {
    fn new() -> Self {
        Self(Mutex::default())
    }

    pub fn insert(&self, domain: &Domain, blob: Blob, made: Arc<T>) -> Arc<T> {
        insert_weak(&mut self.0.lock(), (domain.clone(), blob), &made);
        made
    }

    fn get(&self, domain: &Domain, blob: Blob) -> Option<Arc<T>> {
        self.0.lock().get(&(domain.clone(), blob))?.upgrade()
    }

    fn get_or_make(
        &self,
        domain: &Domain,
        blob: Blob,
        make: impl FnOnce() -> io::Result<T>,
    ) -> io::Result<Arc<T>> {
        self.get(domain, blob).map_or_else(|| Ok(self.insert(domain, blob, make()?.into())), Ok)
    }

    fn all(&self) -> Vec<Arc<T>> {
        self.0.lock().values().filter_map(Weak::upgrade).collect()
    }
}

/// Dead entries go only when the map would grow, so that an insertion costs the same at any size.
fn insert_weak<K: Eq + Hash, T>(map: &mut HashMap<K, Weak<T>>, key: K, value: &Arc<T>) {
    if map.len() == map.capacity() {
        map.retain(|_, known| known.strong_count() > 0);
        map.reserve(map.len());
    }
    map.insert(key, Arc::downgrade(value));
}
