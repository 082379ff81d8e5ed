//! One pool's packs, and finding pages in them.

use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;

use parking_lot::{RwLock, RwLockReadGuard};
use quickmatch_mmtemplate::{Hash, Page, hash_pages};

use super::files;
use super::index::{Index, Place};
use super::pack::{HASHES, PAGES, Pack};

/// How many hashes are read to confirm one. Pages that come together were mostly stored together.
const WINDOW: usize = 32;

pub struct Pool {
    pub folder: PathBuf,
    pub state: RwLock<State>,
}

pub struct State {
    /// By the number that the index has for each.
    packs: Vec<Option<Arc<Pack>>>,
    index: Index,
}

/// Looks for pages, and holds the pool as it is meanwhile.
pub struct Finder<'a> {
    state: RwLockReadGuard<'a, State>,
    /// The hashes from this place on.
    window: (Place, Vec<Hash>),
}

impl Pool {
    pub fn open(folder: PathBuf, scratch: &Path) -> io::Result<Self> {
        files::create_folder(&folder)?;
        let mut state = State { packs: Vec::new(), index: Index::new(scratch)? };
        for path in files::entries(&folder)? {
            match path.extension().and_then(|it| it.to_str()) {
                Some(PAGES) => {
                    let pack = Arc::new(Pack::open(&path.with_extension(""))?);
                    let number = state.add(pack.clone())?;
                    state.enter(number, 0, &pack.hashes(0, usize::MAX)?)?;
                }
                Some(HASHES) if !path.with_extension(PAGES).exists() => std::fs::remove_file(path)?,
                _ => {}
            }
        }
        Ok(Self { folder, state: RwLock::new(state) })
    }

    pub fn finder(&self) -> Finder<'_> {
        Finder { state: self.state.read(), window: (Place { pack: 0, page: 0 }, Vec::new()) }
    }

    /// The durable ones, with their numbers.
    pub fn packs(&self) -> Vec<(u16, Arc<Pack>)> {
        let state = self.state.read();
        let all = (0..=u16::MAX).zip(&state.packs).filter_map(|(at, it)| Some((at, it.clone()?)));
        all.filter(|(_, pack)| pack.owner.load(SeqCst) == 0).collect()
    }

    pub fn bytes(&self) -> u64 {
        self.packs().iter().map(|(_, pack)| pack.bytes()).sum()
    }

    /// Notes which `hashes` it has, of those that are not yet `found`.
    pub fn holds(&self, hashes: &[Hash], found: &mut [bool]) -> io::Result<()> {
        let mut finder = self.finder();
        for (hash, found) in hashes.iter().zip(found).filter(|(_, found)| !**found) {
            *found = !finder.copies(hash, 0)?.is_empty();
        }
        Ok(())
    }

    /// The same, and reads them. Each is checked, and a damaged copy gives way to any other.
    pub fn read(&self, hashes: &[Hash], pages: &mut [Page], found: &mut [bool]) -> io::Result<()> {
        let (mut finder, mut wanted) = (self.finder(), Vec::new());
        for (at, hash) in hashes.iter().enumerate().filter(|(at, _)| !found[*at]) {
            let copies = finder.copies(hash, 0)?;
            let copies = Vec::from_iter(copies.iter().map(|&it| (finder.pack(it).clone(), it)));
            wanted.extend((!copies.is_empty()).then_some((at, copies)));
        }
        drop(finder);
        while !wanted.is_empty() {
            let tried = wanted.iter_mut().filter_map(|(at, copies)| Some((*at, copies.pop()?)));
            let tried = Vec::from_iter(tried.map(|(at, (pack, place))| (at, pack, place)));
            let follows = |a: &(usize, _, Place), b: &(usize, _, Place)| {
                a.0 + 1 == b.0
                    && a.2.page.checked_add(1) == Some(b.2.page)
                    && Arc::ptr_eq(&a.1, &b.1)
            };
            for run in tried.chunk_by(follows) {
                let (start, pack, first) = &run[0];
                let into = &mut pages[*start..][..run.len()];
                pack.read(first.page.into(), into);
                for ((at, _, place), hash) in run.iter().zip(hash_pages(into)) {
                    found[*at] = hash == hashes[*at];
                    if !found[*at] {
                        let page = u32::from(place.page);
                        tracing::error!("Page {page} of {} is damaged", pack.path.display());
                        // So that the next template to have this page stores it again.
                        _ = pack.list(page, &[hash]);
                        // It may be the list that was wrong, and a check would now see no change.
                        _ = self.state.write().enter(place.pack, page, &[hash]);
                    }
                }
            }
            wanted.retain(|(at, copies)| !found[*at] && !copies.is_empty());
        }
        Ok(())
    }
}

impl State {
    pub fn add(&mut self, pack: Arc<Pack>) -> io::Result<u16> {
        let free = self.packs.iter().position(Option::is_none).unwrap_or(self.packs.len());
        let number = u16::try_from(free)
            .map_err(|_| io::Error::other("a pool has 65,536 packs; collect its garbage"))?;
        self.packs.resize(self.packs.len().max(free + 1), None);
        self.packs[free] = Some(pack);
        Ok(number)
    }

    /// Indexes the pages of a pack from `first` on.
    pub fn enter(&mut self, pack: u16, first: u32, hashes: &[Hash]) -> io::Result<()> {
        let places = (first..).map(|page| Place { pack, page: page as u16 });
        hashes.iter().zip(places).try_for_each(|(hash, place)| self.index.insert(hash, place))
    }

    pub fn remove(&mut self, numbers: &[u16]) {
        numbers.iter().for_each(|&number| self.packs[usize::from(number)] = None);
        // An entry that stays only fails to be confirmed.
        if !numbers.is_empty() {
            _ = self.index.retain(|place| self.packs[usize::from(place.pack)].is_some());
        }
    }
}

impl Finder<'_> {
    /// Where a page is listed, in durable packs and in those of the draft `owner`.
    pub fn copies(&mut self, hash: &Hash, owner: u64) -> io::Result<Vec<Place>> {
        let (Self { state, window: (start, listed) }, mut copies) = (self, Vec::new());
        for place in state.index.candidates(hash) {
            let Some(pack) = &state.packs[usize::from(place.pack)] else { continue };
            if ![0, owner].contains(&pack.owner.load(SeqCst)) {
                continue;
            }
            let into = |start: &Place| usize::from(place.page).wrapping_sub(start.page.into());
            if start.pack != place.pack || into(start) >= listed.len() {
                (*start, *listed) = (place, pack.hashes(place.page.into(), WINDOW)?);
            }
            copies.extend((listed.get(into(start)) == Some(hash)).then_some(place));
        }
        Ok(copies)
    }

    /// The pack of a place that [`Self::copies`] gave.
    pub fn pack(&self, place: Place) -> &Arc<Pack> {
        self.state.packs[usize::from(place.pack)].as_ref().expect("the pool is locked")
    }
}
