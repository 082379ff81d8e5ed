//! FaaSnap (EuroSys 2022). It uses no userfaultfd.
//!
//! One invocation is run from an uncached file, and the pages that the host caches meanwhile are
//! noted in groups. The snapshot that is served is a second, warm one, with its free pages zero.
//! Those grouped pages that are not zero are its loading set, which has a compact file.
//!
//! A restore maps the loading set over the snapshot's non-zero runs, over anonymous memory. The
//! guest resumes at once, while a thread reads the loading set into the page cache.

use std::fs::{self, File};
use std::io;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::os::unix::net::UnixStream;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::thread;
use std::time::Duration;

use memmap2::MmapRaw;
use quickmatch_mmtemplate::{Extent, Layout, PAGE_SIZE, PageSet};

use super::{Baseline, Method, flat};
use crate::systems::shelf::{Shelf, copy, gather, nonzero, pages_of, uncache};
use crate::workload::Case;

/// How much the VMM's resident size grows from one group to the next, in pages.
const GROUP: u64 = 1024;

/// Runs with fewer pages than this between them are joined.
const GAP: u32 = 32;

/// How often that size is looked at.
const GLANCE: Duration = Duration::from_micros(200);

struct Loader {
    loading_set: File,
    groups: usize,
    /// A file in memory needs no reading.
    is_needed: bool,
    /// One thread reads for all the starts that are under way.
    is_reading: AtomicBool,
}

/// The pages of a file, in the order in which they came into the cache.
struct Groups {
    file: MmapRaw,
    all: Vec<PageSet>,
    seen: PageSet,
    /// The VMM's resident pages at the last group.
    resident: u64,
}

pub async fn record(lazy: &Baseline, shelf: &Shelf, lesson: &Case) -> io::Result<Baseline> {
    let first = copy(lazy.ram(), shelf.file_on_disk()?)?;
    let mut groups = Groups::of(&first)?;
    let mut vm = lazy.with(flat(first)?, None)?.restore().await?;
    let (pid, is_done) = (vm.sandbox.pid(), Arc::new(AtomicBool::new(false)));
    let watcher = tokio::task::spawn_blocking({
        let is_done = is_done.clone();
        move || {
            while !is_done.load(Relaxed) {
                groups.notice(resident_pages(pid)?)?;
                thread::sleep(GLANCE);
            }
            groups.close().and(Ok(groups.all))
        }
    });
    let rehearsed = vm.rehearse(lesson).await;
    is_done.store(true, Relaxed);
    let groups = rehearsed.and(watcher.await?)?;

    let warm = vm.sandbox.snapshot().await?;
    let ram = shelf.put(warm.ram)?;
    let nonzero = nonzero(&ram)?;
    let runs = loading_set(&groups, &nonzero);
    let loading_set = gather(&ram, &runs, shelf.file()?)?;
    let layers = (layers(pages_of(&ram)?, &nonzero, &runs), vec![ram, loading_set.try_clone()?]);
    let (groups, is_needed, is_reading) = (groups.len(), shelf.is_on_disk, false.into());
    let loader = Arc::new(Loader { loading_set, groups, is_needed, is_reading });
    Ok(Baseline { state: warm.state.into(), ..lazy.with(layers, Some(loader))? })
}

fn resident_pages(pid: u32) -> io::Result<u64> {
    let statm = fs::read_to_string(format!("/proc/{pid}/statm"))?;
    statm.split(' ').nth(1).unwrap_or_default().parse().map_err(io::Error::other)
}

impl Groups {
    /// Drops `file` from the cache.
    fn of(file: &File) -> io::Result<Self> {
        uncache(file)?;
        let file = MmapRaw::map_raw(file)?;
        let groups = Self { file, all: Vec::new(), seen: PageSet::default(), resident: 0 };
        if !groups.cached()?.is_empty() {
            return Err(io::Error::other("FaaSnap records from a disk: put XDG_CACHE_HOME on one"));
        }
        Ok(groups)
    }

    /// Hears the VMM's resident size.
    fn notice(&mut self, resident: u64) -> io::Result<()> {
        if resident >= self.resident + GROUP {
            self.resident = resident;
            self.close()?;
        }
        Ok(())
    }

    /// Makes a group of the pages that are newly cached.
    fn close(&mut self) -> io::Result<()> {
        let new = self.cached()?.difference(&self.seen);
        self.seen = self.seen.union(&new);
        self.all.extend(Some(new).filter(|new| !new.is_empty()));
        Ok(())
    }

    #[allow(unsafe_code)]
    fn cached(&self) -> io::Result<PageSet> {
        let (start, len) = (self.file.as_mut_ptr().cast(), self.file.len());
        let mut flags = vec![0; len.div_ceil(PAGE_SIZE)];
        // SAFETY: the kernel writes a byte for each page of the mapping, and touches nothing else.
        if unsafe { nix::libc::mincore(start, len, flags.as_mut_ptr()) } != 0 {
            return Err(io::Error::last_os_error());
        }
        Ok((0..).zip(flags).filter(|(_, flags)| flags & 1 == 1).map(|(page, _)| page).collect())
    }
}

/// Its runs, in order of group and then of address. A run is in the first group of any of its pages.
fn loading_set(groups: &[PageSet], nonzero: &PageSet) -> Vec<Range<u32>> {
    let grouped = groups.iter().fold(PageSet::default(), |all, group| all.union(group));
    let pages = grouped.intersection(nonzero);
    let joined = pages.runs().chunk_by(|a, b| b.start - a.end < GAP);
    let mut runs = Vec::from_iter(joined.map(|near| near[0].start..near[near.len() - 1].end));
    runs.sort_by_key(|run| groups.iter().position(|group| group.overlaps(run.clone())));
    runs
}

/// What shows of each layer. The snapshot is segment 0, and the loading set segment 1.
fn layers(pages: u32, nonzero: &PageSet, loading_set: &[Range<u32>]) -> Layout {
    let extent = |run: &Range<u32>, segment, offset| Extent {
        page: run.start,
        pages: run.end - run.start,
        segment,
        offset,
    };
    let rest = nonzero.difference(&loading_set.iter().cloned().collect());
    let mut extents = Vec::from_iter(rest.runs().iter().map(|run| extent(run, 0, run.start)));
    let mut offset = 0;
    for run in loading_set {
        extents.push(extent(run, 1, offset));
        offset += run.end - run.start;
    }
    extents.sort_by_key(|extent| extent.page);
    Layout { pages, extents }
}

impl Loader {
    fn read(&self) {
        let (mut buffer, mut offset) = (vec![0; 1 << 20], 0);
        // What it fails to read, the guest faults in.
        while let Ok(count @ 1..) = self.loading_set.read_at(&mut buffer, offset) {
            offset += count as u64;
        }
        self.is_reading.store(false, Relaxed);
    }
}

impl Method for Loader {
    fn accompany(self: Arc<Self>) -> io::Result<Option<(UnixStream, File)>> {
        if self.is_needed && !self.is_reading.swap(true, Relaxed) {
            thread::Builder::new().spawn(move || self.read())?;
        }
        Ok(None)
    }

    fn files(&self) -> Vec<&File> {
        vec![&self.loading_set]
    }

    fn figures(&self) -> Vec<(&'static str, u64)> {
        let pages = pages_of(&self.loading_set).unwrap_or(0);
        vec![("prefetched_pages", pages.into()), ("groups", self.groups as u64)]
    }
}

#[cfg(test)]
mod tests {
    use quickmatch_mmtemplate::Region;
    use rustix::fs::{Advice, fadvise};

    use super::*;
    use crate::systems::shelf::{bytes, memory_file, path_of};

    /// Beside the test's program, which is on a disk wherever `/tmp` is.
    fn on_disk(pages: u32) -> File {
        let file =
            tempfile::tempfile_in(std::env::current_exe().unwrap().parent().unwrap()).unwrap();
        file.write_all_at(&vec![1; bytes(pages) as usize], 0).unwrap();
        file
    }

    #[test]
    fn a_group_is_what_was_cached_while_the_vmm_grew_by_1024_pages() {
        let file = on_disk(64);
        let mut groups = Groups::of(&file).unwrap();
        fadvise(&file, 0, None, Advice::Random).unwrap();
        for (page, resident) in [(40, 1023), (9, 1024), (3, 2000), (41, 2048), (5, 2049)] {
            file.read_exact_at(&mut [0], bytes(page)).unwrap();
            groups.notice(resident).unwrap();
        }
        groups.close().unwrap();
        assert_eq!(
            groups.all,
            [&[9, 40][..], &[3, 41], &[5]].map(|it| it.iter().copied().collect())
        );
    }

    #[test]
    fn the_loading_set_drops_zeros_joins_small_gaps_and_goes_by_group() {
        let groups = [[500..510, 900..920], [0..10, 41..50], [82..90, 515..520]];
        let nonzero = PageSet::from_iter([5..600, 700..800]);
        assert_eq!(
            loading_set(&groups.map(PageSet::from_iter), &nonzero),
            [500..520, 5..50, 82..90]
        );
    }

    #[test]
    fn the_three_layers_together_are_the_snapshot() {
        let (ram, mut random) = (memory_file().unwrap(), fastrand::Rng::with_seed(1));
        ram.set_len(bytes(2000)).unwrap();
        let mut some = |count| PageSet::from_iter((0..count).map(|_| random.u32(..2000)));
        for page in some(900).pages() {
            ram.write_all_at(&(page + 1).to_le_bytes(), bytes(page)).unwrap();
        }
        let nonzero = nonzero(&ram).unwrap();
        let runs = loading_set(&[some(30), some(30)], &nonzero);
        let layout = layers(2000, &nonzero, &runs);
        assert!(runs.iter().all(|run| layout.locate(run.start).is_some_and(|(file, _)| file == 1)));
        assert!(
            layout.extents.iter().map(|it| it.pages).sum::<u32>() < 1500,
            "zeros are anonymous"
        );

        let files =
            [ram.try_clone().unwrap(), gather(&ram, &runs, memory_file().unwrap()).unwrap()];
        let (mut region, seen) = (Region::reserve(2000).unwrap(), memory_file().unwrap());
        region.attach(layout, files.map(Into::into).into()).unwrap();
        region.store(&region.all(), &seen).unwrap();
        assert!(fs::read(path_of(&seen)).unwrap() == fs::read(path_of(&ram)).unwrap());
    }

    #[test]
    fn the_loader_caches_the_whole_loading_set_once_for_starts_that_overlap() {
        let loading_set = on_disk(600);
        let cache = Groups::of(&loading_set).unwrap();
        let loader =
            Arc::new(Loader { loading_set, groups: 1, is_needed: true, is_reading: true.into() });
        assert!(loader.clone().accompany().unwrap().is_none());
        assert_eq!((Arc::strong_count(&loader), cache.cached().unwrap().len()), (1, 0));
        loader.is_reading.store(false, Relaxed);
        loader.clone().accompany().unwrap();
        while Arc::strong_count(&loader) > 1 {
            thread::yield_now();
        }
        assert_eq!(cache.cached().unwrap().len(), 600);
    }
}
