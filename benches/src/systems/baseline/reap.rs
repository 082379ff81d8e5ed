//! REAP (ASPLOS 2021). RAM is anonymous memory under a userfaultfd.
//!
//! One invocation is recorded, a page a fault, and its pages are written to a working-set file in
//! order of address. A restore reads that file in one go, while its VMM is starting. At the first
//! fault it installs all of it, and wakes the guest once. Later faults get a page each.

use std::borrow::Cow;
use std::fs::{self, File};
use std::io::{self, ErrorKind};
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::os::unix::net::UnixStream;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::thread;

use parking_lot::Mutex;
use quickmatch_mmtemplate::{Event, PAGE_SIZE, PageSet, Userfaults, ZERO_PAGE};
use quickmatch_protocol::greeting;
use rustix::event::{PollFd, PollFlags, poll};
use rustix::fs::OFlags;
use rustix::io::retry_on_intr;

use super::{Baseline, Method, flat};
use crate::systems::shelf::{Shelf, bytes, gather, memory_file, path_of};
use crate::workload::Case;

struct Pager {
    ram: File,
    /// Absent while it is recorded.
    working_set: Option<(PageSet, Kept)>,
    /// The faults so far, until then.
    recorded: Mutex<Vec<u32>>,
    restores: AtomicU64,
    /// Those served a page at a time.
    faults: AtomicU64,
}

/// A working-set file. One in memory is installed from where it lies, with no read.
enum Kept {
    OnDisk(File),
    InMemory(Vec<u8>),
}

pub async fn record(lazy: &Baseline, shelf: &Shelf, lesson: &Case) -> io::Result<Baseline> {
    // Pages that are supplied to a private mapping of holes are anonymous, and leave them holes.
    let holes = memory_file()?;
    holes.set_len(lazy.ram().metadata()?.len())?;
    let recorder = Pager::new(lazy.ram(), None)?;
    let recording = lazy.with(flat(holes.try_clone()?)?, Some(recorder.clone()))?;
    recording.restore().await?.rehearse(lesson).await?;
    lazy.with(flat(holes)?, Some(recorder.replayer(shelf)?))
}

impl Pager {
    fn new(ram: &File, working_set: Option<(PageSet, Kept)>) -> io::Result<Arc<Self>> {
        let (recorded, restores, faults) = Default::default();
        Ok(Arc::new(Self { ram: ram.try_clone()?, working_set, recorded, restores, faults }))
    }

    /// The pager that installs what this one has recorded.
    fn replayer(&self, shelf: &Shelf) -> io::Result<Arc<Self>> {
        let pages = PageSet::from_iter(self.recorded.lock().iter().copied());
        let file = gather(&self.ram, pages.runs(), shelf.file()?)?;
        let (path, direct) = (path_of(&file), OFlags::DIRECT.bits() as i32);
        let kept = match shelf.is_on_disk {
            true => Kept::OnDisk(File::options().read(true).custom_flags(direct).open(path)?),
            false => Kept::InMemory(fs::read(path)?),
        };
        Self::new(&self.ram, Some((pages, kept)))
    }

    /// Serves one VMM until it hangs up.
    fn serve(&self, socket: &UnixStream) -> io::Result<()> {
        let mut fetched = self.working_set.as_ref().map(Fetched::read).transpose()?;
        let (areas, faults) = greeting::receive(socket)?;
        let (start, faults) = (areas[0].address, Userfaults::adopt(faults)?);
        let mut page = ZERO_PAGE;
        while let Some(address) = next_fault(&faults, socket)? {
            let number = ((address - start) / PAGE_SIZE as u64) as u32;
            if let Some(fetched) = fetched.take() {
                fetched.install(&faults, start)?;
                // If its page was not among them, the guest faults again.
                faults.wake(start..start + areas[0].size)?;
                continue;
            }
            self.faults.fetch_add(1, Relaxed);
            self.recorded.lock().extend(self.working_set.is_none().then_some(number));
            self.ram.read_exact_at(&mut page, bytes(number))?;
            match faults.supply(start + bytes(number), &page) {
                Err(error) if error.kind() != ErrorKind::AlreadyExists => return Err(error),
                _ => {}
            }
        }
        Ok(())
    }
}

/// A working set that has been read, and is freed once it is installed.
struct Fetched<'a> {
    pages: &'a PageSet,
    buffer: Cow<'a, [u8]>,
    /// A direct read needs whole pages.
    padding: usize,
}

impl<'a> Fetched<'a> {
    fn read((pages, kept): &'a (PageSet, Kept)) -> io::Result<Self> {
        let file = match kept {
            Kept::OnDisk(file) => file,
            Kept::InMemory(bytes) => return Ok(Self { pages, buffer: bytes.into(), padding: 0 }),
        };
        let mut buffer = vec![0; (pages.len() + 1) * PAGE_SIZE];
        let padding = buffer.as_ptr().align_offset(PAGE_SIZE);
        file.read_exact_at(&mut buffer[padding..][..pages.len() * PAGE_SIZE], 0)?;
        Ok(Self { pages, buffer: buffer.into(), padding })
    }

    fn install(&self, faults: &Userfaults, start: u64) -> io::Result<()> {
        let mut rest = &self.buffer[self.padding..];
        for run in self.pages.runs() {
            let (now, later) = rest.split_at(run.len() * PAGE_SIZE);
            faults.supply_quietly(start + bytes(run.start), now)?;
            rest = later;
        }
        Ok(())
    }
}

fn next_fault(faults: &Userfaults, socket: &UnixStream) -> io::Result<Option<u64>> {
    loop {
        let mut both = [PollFd::new(faults, PollFlags::IN), PollFd::new(socket, PollFlags::RDHUP)];
        retry_on_intr(|| poll(&mut both, None))?;
        match faults.event()? {
            Some(Event::Fault(address)) => return Ok(Some(address)),
            _ if !both[1].revents().is_empty() => return Ok(None),
            _ => {}
        }
    }
}

impl Method for Pager {
    fn accompany(self: Arc<Self>) -> io::Result<Option<(UnixStream, File)>> {
        let device = Userfaults::device()
            .map_err(|error| io::Error::other(format!("REAP needs /dev/userfaultfd: {error}")))?;
        let (ours, theirs) = UnixStream::pair()?;
        self.restores.fetch_add(1, Relaxed);
        // If it fails its socket closes, and so the VMM ends and the invocation fails.
        thread::Builder::new().spawn(move || self.serve(&ours))?;
        Ok(Some((theirs, device)))
    }

    fn files(&self) -> Vec<&File> {
        match &self.working_set {
            Some((_, Kept::OnDisk(file))) => vec![file, &self.ram],
            _ => vec![&self.ram],
        }
    }

    fn figures(&self) -> Vec<(&'static str, u64)> {
        let pages = self.working_set.as_ref().map_or(0, |(pages, _)| pages.len() as u64);
        let late = self.faults.load(Relaxed) / self.restores.load(Relaxed).max(1);
        vec![("prefetched_pages", pages), ("late_faults", late)]
    }
}

#[cfg(test)]
mod tests {
    use std::os::fd::AsFd;

    use quickmatch_mmtemplate::{Layout, Pagemap, Region};

    use super::*;
    use crate::systems::shelf::nonzero;

    const PAGES: u32 = 64;

    /// Restores a region as a VMM does, reads `pages` in turn, and gives those that it then has.
    fn touch(pager: &Arc<Pager>, pages: &[u32]) -> PageSet {
        let (socket, device) = pager.clone().accompany().unwrap().unwrap();
        let (holes, mut region) = (memory_file().unwrap(), Region::reserve(PAGES).unwrap());
        holes.set_len(bytes(PAGES)).unwrap();
        region.attach(Layout::flat(PAGES), [holes.try_clone().unwrap().into()].into()).unwrap();
        let faults = Userfaults::of_holes(device.as_fd(), region.extents(), false).unwrap();
        let address = region.as_ptr().addr() as u64;
        let area = greeting::Area { address, size: bytes(PAGES), offset: 0, page_size: bytes(1) };
        greeting::send(&socket, &[area], faults.as_fd()).unwrap();

        let (seen, mut page) = (memory_file().unwrap(), ZERO_PAGE);
        for &number in pages {
            region.nonzero(&PageSet::from_iter([number])).unwrap();
            region.store(&PageSet::from_iter([number]), &seen).unwrap();
            seen.read_exact_at(&mut page, bytes(number)).unwrap();
            assert_eq!(page, [number as u8; PAGE_SIZE]);
        }
        assert!(nonzero(&holes).unwrap().is_empty(), "each instance has its own copy");
        region.private_pages(&Pagemap::open().unwrap()).unwrap()
    }

    #[test]
    fn it_records_single_pages_and_installs_them_all_at_the_first_fault() {
        let ram = memory_file().unwrap();
        (0..PAGES).for_each(|n| ram.write_all_at(&[n as u8; PAGE_SIZE], bytes(n)).unwrap());
        let recorder = Pager::new(&ram, None).unwrap();
        assert_eq!(touch(&recorder, &[40, 7, 8, 20]), PageSet::from_iter([7, 8, 20, 40]));

        let replayer = recorder.replayer(&Shelf::new(&std::env::temp_dir(), false)).unwrap();
        let Some((_, Kept::InMemory(written))) = &replayer.working_set else { panic!() };
        assert_eq!(*written, [7, 8, 20, 40].map(|byte| [byte; PAGE_SIZE]).concat());
        assert_eq!(touch(&replayer, &[20]), PageSet::from_iter([7, 8, 20, 40]));
        assert_eq!(replayer.faults.load(Relaxed), 0);
        assert_eq!(touch(&replayer, &[50, 7, 9]), PageSet::from_iter([7, 8, 9, 20, 40, 50]));
        assert_eq!(replayer.faults.load(Relaxed), 2);
    }
}
