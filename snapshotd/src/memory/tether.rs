//! The thread that answers for one VMM's memory: it fetches pages, and watches leases.

use std::io;
use std::net::Shutdown;
use std::ops::Range;
use std::os::unix::net::UnixStream;
use std::sync::{Arc, OnceLock};

use quickmatch_mmtemplate::{Event, PAGE_SIZE, Userfaults};
use quickmatch_protocol::greeting;
use rustix::event::{PollFd, PollFlags, poll};
use rustix::io::retry_on_intr;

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
        let line = Arc::new(Line { socket, failure: OnceLock::new() });
        let tether = Self(line.clone());
        std::thread::Builder::new().name("tether".into()).spawn(move || {
            if let Err(error) = serve(&line.socket, &regions) {
                line.failure.get_or_init(|| error.to_string());
            }
            _ = line.socket.shutdown(Shutdown::Both);
        })?;
        Ok((tether, theirs))
    }

    /// Why it has ended the VMM, if it has.
    pub fn failure(&self) -> Option<io::Error> {
        self.0.failure.get().map(|why| io::Error::other(format!("its memory was lost: {why}")))
    }
}

impl Drop for Tether {
    fn drop(&mut self) {
        _ = self.0.socket.shutdown(Shutdown::Both);
    }
}

/// Returns once the socket is shut at either end.
fn serve(socket: &UnixStream, regions: &[Region]) -> io::Result<()> {
    let paged = Vec::from_iter(regions.iter().filter_map(Region::paged));
    let (theirs, faults) = match (!paged.is_empty()).then(|| greeting::receive(socket)) {
        None => (Vec::new(), None),
        Some(Ok((areas, faults))) => (areas, Some(Userfaults::adopt(faults)?)),
        // The VMM has said why elsewhere.
        Some(Err(error)) if error.kind() == io::ErrorKind::UnexpectedEof => return Ok(()),
        Some(Err(error)) => return Err(error),
    };
    let areas = paged.into_iter().zip(theirs);
    let mut areas =
        Vec::from_iter(areas.map(|(paged, it)| Area { paged, address: it.address, last: 0..0 }));
    let has_leases = regions.iter().any(|region| matches!(region, Region::InPlace(_)));
    let patience = InPlace::RENEWAL.try_into().ok().filter(|_| has_leases);
    loop {
        let mut fds = vec![PollFd::new(socket, PollFlags::RDHUP)];
        fds.extend(faults.iter().map(|faults| PollFd::new(faults, PollFlags::IN)));
        retry_on_intr(|| poll(&mut fds, patience.as_ref()))?;
        if !fds[0].revents().is_empty() {
            return Ok(());
        }
        if fds.iter().any(|fd| fd.revents().contains(PollFlags::ERR)) {
            return Err(io::Error::other("its VMM has broken its userfaultfd"));
        }
        regions.iter().try_for_each(Region::check_lease)?;
        if let Some(faults) = &faults
            && let Some(Event::Fault(address)) = faults.event()?
        {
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
