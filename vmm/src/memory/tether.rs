//! Pooled memory that is not all on this host: pages that the server fetches as they are touched,
//! or that another host lends.

use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;

use quickmatch_mmtemplate::Userfaults;
use quickmatch_protocol::Tether;
use quickmatch_protocol::greeting::{self, Area};
use rustix::event::PollFlags;

use super::{Memory, size};
use crate::host::{Attempt, HostError, is_ready};
use crate::map::PAGE;
use crate::seccomp::{Confinement, Thread};
use crate::{FAILED, process};

impl Memory {
    /// Hands the faults of the paged regions to the server, and ends the process once it lets go.
    /// Call it before anything touches them. Regions that are to be learnt must be `exact`.
    pub fn tie(
        &self,
        tether: Option<Tether<OwnedFd>>,
        exact: bool,
        confinement: Confinement,
    ) -> Result<(), HostError> {
        let Some(Tether { socket, paged }) = tether else { return Ok(()) };
        let socket = UnixStream::from(socket);
        let faults =
            paged.map(|(numbers, device)| self.hand_over(&numbers, &device, exact, &socket));
        let faults = faults.transpose().to("have pages fetched")?;
        // It takes a thread of its own, since any other may be waiting for a page.
        let watch = move || {
            // If this closed with the server's, holes would silently read as zeros.
            let _faults = faults;
            if confinement.apply(Thread::Watchdog).is_ok() {
                while !is_ready(&socket, PollFlags::RDHUP, None) {}
            }
            process::exit_now(FAILED.into())
        };
        std::thread::Builder::new()
            .name("watchdog".into())
            .spawn(watch)
            .map(drop)
            .to("start a thread")
    }

    fn hand_over(
        &self,
        numbers: &[u8],
        device: &OwnedFd,
        exact: bool,
        socket: &UnixStream,
    ) -> io::Result<Userfaults> {
        let regions = numbers.iter().map(|&number| self.regions().get(usize::from(number)));
        let regions = regions.collect::<Option<Vec<_>>>().ok_or(io::ErrorKind::InvalidInput)?;
        let extents = regions.iter().flat_map(|region| region.extents());
        let faults = Userfaults::of_holes(device.as_fd(), extents, exact)?;
        let areas = Vec::from_iter(regions.iter().map(|region| Area {
            address: region.as_ptr().addr() as u64,
            size: size(region),
            offset: 0,
            page_size: PAGE,
        }));
        greeting::send(socket, &areas, faults.as_fd()).and(Ok(faults))
    }
}
