//! The threads that answer for one VMM's memory: one fetches pages, and one watches leases.

use std::io;
use std::net::Shutdown;
use std::ops::Range;
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::sync::{Arc, OnceLock};

use parking_lot::Mutex;
use quickmatch_mmtemplate::{Event, PAGE_SIZE, Userfaults};
use quickmatch_protocol::greeting;
use rustix::event::{PollFd, PollFlags, poll};
use rustix::io::retry_on_intr;
use rustix::process::{Pid, PidfdFlags, Signal, pidfd_open, pidfd_send_signal};

use super::Region;
use super::paged::Paged;
use crate::{BATCH, InPlace};

/// What keeps a VMM's memory right. The VMM exits when this is dropped, or has failed.
#[derive(Debug)]
pub struct Tether(Arc<Line>);

#[derive(Debug)]
struct Line {
    socket: UnixStream,
    failure: OnceLock<String>,
    /// The VMM, which is not trusted to end by itself.
    process: Mutex<Option<OwnedFd>>,
}

/// A paged region in the VMM.
struct Area<'a> {
    paged: &'a Paged,
    address: u64,
    /// The pages of the last fetch.
    last: Range<u32>,
}

impl Tether {
    /// Also gives the VMM's end.
    pub(super) fn new(regions: Arc<[Region]>) -> io::Result<(Self, UnixStream)> {
        let (socket, theirs) = UnixStream::pair()?;
        let tether =
            Self(Arc::new(Line { socket, failure: OnceLock::new(), process: None.into() }));
        if regions.iter().any(|region| region.paged().is_some()) {
            tether.spawn("tether", serve, regions.clone())?;
        }
        if regions.iter().any(|region| matches!(region, Region::InPlace(_))) {
            tether.spawn("lease", watch, regions)?;
        }
        Ok((tether, theirs))
    }

    fn spawn(&self, name: &str, work: Work, regions: Arc<[Region]>) -> io::Result<()> {
        let line = self.0.clone();
        let run = move || {
            if let Err(error) = work(&line.socket, &regions) {
                line.failure.get_or_init(|| error.to_string());
            }
            _ = line.socket.shutdown(Shutdown::Both);
            line.enforce();
        };
        std::thread::Builder::new().name(name.into()).spawn(run).map(drop)
    }

    /// Names the VMM, a child that has not been waited for, so that a failure kills it.
    pub fn bind(&self, pid: u32) -> io::Result<()> {
        let pid = i32::try_from(pid).ok().and_then(Pid::from_raw).ok_or(io::ErrorKind::NotFound)?;
        *self.0.process.lock() = Some(pidfd_open(pid, PidfdFlags::empty())?);
        self.0.enforce();
        Ok(())
    }

    /// Why it has ended the VMM, if it has.
    pub fn failure(&self) -> Option<io::Error> {
        self.0.failure.get().map(|why| io::Error::other(format!("its memory was lost: {why}")))
    }
}

impl Line {
    fn enforce(&self) {
        if let Some(process) = self.process.lock().as_ref().filter(|_| self.failure.get().is_some())
        {
            _ = pidfd_send_signal(process, Signal::KILL);
        }
    }
}

impl Drop for Tether {
    fn drop(&mut self) {
        _ = self.0.socket.shutdown(Shutdown::Both);
    }
}

/// Returns once the socket is shut at either end.
type Work = fn(&UnixStream, &[Region]) -> io::Result<()>;

fn watch(socket: &UnixStream, regions: &[Region]) -> io::Result<()> {
    let patience = InPlace::RENEWAL.try_into().ok();
    while retry_on_intr(|| poll(&mut [PollFd::new(socket, PollFlags::RDHUP)], patience.as_ref()))?
        == 0
    {
        regions.iter().try_for_each(Region::check_lease)?;
    }
    Ok(())
}

fn serve(socket: &UnixStream, regions: &[Region]) -> io::Result<()> {
    let (theirs, faults) = match greeting::receive(socket) {
        Ok((areas, faults)) => (areas, Userfaults::adopt(faults)?),
        // The VMM has said why elsewhere.
        Err(error) if error.kind() == io::ErrorKind::UnexpectedEof => return Ok(()),
        Err(error) => return Err(error),
    };
    let areas = regions.iter().filter_map(Region::paged).zip(theirs);
    let mut areas =
        Vec::from_iter(areas.map(|(paged, it)| Area { paged, address: it.address, last: 0..0 }));
    loop {
        let mut fds = [PollFd::new(socket, PollFlags::RDHUP), PollFd::new(&faults, PollFlags::IN)];
        retry_on_intr(|| poll(&mut fds, None))?;
        if !fds[0].revents().is_empty() {
            return Ok(());
        }
        if fds.iter().any(|fd| fd.revents().contains(PollFlags::ERR)) {
            return Err(io::Error::other("its VMM has broken its userfaultfd"));
        }
        if let Some(Event::Fault(address)) = faults.event()? {
            let found = areas.iter_mut().find_map(|area| Some((area.page_at(address)?, area)));
            let (page, area) =
                found.ok_or_else(|| io::Error::other("a fault is outside its memory"))?;
            area.fetch(page)?;
            // Whoever waits for a neighbour has a fault of its own. This fails if the VMM has gone.
            let start = address - address % PAGE_SIZE as u64;
            _ = faults.wake(start..start + PAGE_SIZE as u64);
        }
    }
}

impl Area<'_> {
    fn page_at(&self, address: u64) -> Option<u32> {
        let page = address.checked_sub(self.address)? / PAGE_SIZE as u64;
        u32::try_from(page).ok().filter(|&page| page < self.paged.layout.pages)
    }

    /// Fetches one page, or twice as many as before for a guest that is reading on.
    fn fetch(&mut self, page: u32) -> io::Result<()> {
        let count = if page == self.last.end { (2 * self.last.len()).clamp(1, BATCH) } else { 1 };
        self.last = page..page + count as u32;
        self.paged.fill(&[self.last.clone()].into_iter().collect())
    }
}
