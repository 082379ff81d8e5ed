//! The owner of one domain's shared memory.
//!
//! Each piece is a new file, so none ever holds what an earlier one did. It travels with the writing
//! end of a pipe, whose other end stays here. That hangs up once every device has closed it or died,
//! however far the memory has been handed on, and so no device need be believed about it.

use std::collections::HashMap;
use std::fs::File;
use std::io;
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::os::unix::fs::FileExt;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Weak};

use parking_lot::Mutex;
use quickmatch_abi::shm::device::{CHUNK, Line};
use quickmatch_protocol::{self as protocol, Grant, Share};
use rustix::event::Timespec;
use rustix::event::epoll::{self, CreateFlags, EventData, EventFlags};
use rustix::fs::{FallocateFlags, MemfdFlags, SealFlags, fallocate, fcntl_add_seals, memfd_create};
use rustix::io::Errno;
use rustix::pipe::{PipeFlags, pipe_with};
use rustix::process::{Resource, getrlimit};

use crate::window::Window;
use crate::wire::Wire;

/// The most ends of connections in one domain.
const MAX_ENDS: u64 = 8192;

/// The descriptors that all monitors have open. They get a quarter of the process's.
static FILES: AtomicU64 = AtomicU64::new(0);

/// Some of [`FILES`].
#[derive(Debug)]
struct Files(u64);

/// Makes a domain's connections and regions, within its limits.
#[derive(Debug)]
pub struct Monitor {
    region_limit: u64,
    /// An `epoll` set of the pipes.
    hang_ups: OwnedFd,
    ledger: Mutex<Ledger>,
}

#[derive(Debug, Default)]
struct Ledger {
    /// By the number of the pipe's descriptor.
    entries: HashMap<u64, Arc<Entry>>,
    usage: Usage,
}

#[derive(Debug)]
struct Entry {
    _pipe: (OwnedFd, Files),
    cost: Usage,
}

/// What a domain's devices hold.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Usage {
    /// Ends of connections.
    pub ends: u64,
    /// The size of all regions.
    pub region_bytes: u64,
}

/// The monitor's knowledge of one thing that it has given out.
#[derive(Clone, Debug, Default)]
pub struct Lease(Weak<Entry>);

impl Lease {
    /// Whether any device had it at the last [`Monitor::usage`].
    pub fn is_held(&self) -> bool {
        self.0.strong_count() > 0
    }
}

/// One end of a new connection.
#[derive(Debug)]
pub struct End {
    /// Its lease.
    pub lease: Lease,
    wire: protocol::Wire<OwnedFd>,
    share: Share<OwnedFd>,
    _files: Files,
}

impl End {
    /// What makes it a device's `line`.
    pub fn grant(self, line: Line) -> Grant<OwnedFd> {
        Grant::Line { line, wire: self.wire, memory: Some(self.share) }
    }

    /// The same for a host process.
    pub fn into_parts(self) -> (protocol::Wire<OwnedFd>, Share<OwnedFd>) {
        (self.wire, self.share)
    }
}

impl Monitor {
    /// Allows regions of `region_limit` bytes in all.
    pub fn new(region_limit: u64) -> io::Result<Self> {
        Ok(Self {
            region_limit,
            hang_ups: epoll::create(CreateFlags::CLOEXEC)?,
            ledger: Mutex::default(),
        })
    }

    /// Both ends of a connection. Its pages are made as they are touched.
    pub fn connect(&self) -> io::Result<[End; 2]> {
        let (file, [first, second]) = (memory(CHUNK)?, Wire::pair()?);
        fcntl_add_seals(&file, SealFlags::SEAL)?;
        let end = |wire, file: File| {
            let (lease, pipe) = self.lend(Usage { ends: 1, region_bytes: 0 })?;
            let share = Share { memory: file.into(), lease: pipe };
            io::Result::Ok(End { lease, wire, share, _files: Files::take(5)? })
        };
        Ok([end(first, file.try_clone()?)?, end(second, file)?])
    }

    /// A region of zeros, on huge pages if the host has them. It blocks while they are cleared.
    pub fn allocate(&self, chunks: u16) -> io::Result<Share<OwnedFd>> {
        let len = usize::from(chunks) * CHUNK;
        let (_, lease) = self.lend(Usage { ends: 0, region_bytes: len as u64 })?;
        let (file, mut window) = (memory(len)?, Window::new(len)?);
        (0..len).step_by(CHUNK).try_for_each(|at| file.write_all_at(&[0], at as u64))?;
        window.map(0..len, file.as_fd(), false)?;
        // Either way the pages are made here, and are not charged to the jail that first touches them.
        if window.collapse().is_err() {
            fallocate(&file, FallocateFlags::empty(), 0, len as u64)?;
        }
        Ok(Share { memory: file.into(), lease })
    }

    /// Takes back what has been let go, and says what is left.
    pub fn usage(&self) -> Usage {
        let mut ledger = self.ledger.lock();
        let mut room = [MaybeUninit::uninit(); 64];
        while let Ok((events @ [_, ..], _)) =
            epoll::wait(&self.hang_ups, &mut room, Some(&Timespec::default()))
        {
            for event in events {
                let Some(entry) = ledger.entries.remove(&{ event.data }.u64()) else { continue };
                ledger.usage.ends -= entry.cost.ends;
                ledger.usage.region_bytes -= entry.cost.region_bytes;
            }
        }
        ledger.usage
    }

    fn lend(&self, cost: Usage) -> io::Result<(Lease, OwnedFd)> {
        self.usage();
        let mut ledger = self.ledger.lock();
        let (ends, region_bytes) =
            (ledger.usage.ends + cost.ends, ledger.usage.region_bytes + cost.region_bytes);
        if region_bytes > self.region_limit {
            return Err(Errno::NOMEM.into());
        }
        if ends > MAX_ENDS {
            return Err(Errno::NFILE.into());
        }
        let file = Files::take(1)?;
        let (ours, theirs) = pipe_with(PipeFlags::CLOEXEC)?;
        let number = ours.as_raw_fd() as u64;
        // A hang-up is reported unasked, and what is written to the pipe is not.
        epoll::add(&self.hang_ups, &ours, EventData::new_u64(number), EventFlags::ONESHOT)?;
        let entry = Arc::new(Entry { _pipe: (ours, file), cost });
        let lease = Lease(Arc::downgrade(&entry));
        ledger.entries.insert(number, entry);
        ledger.usage = Usage { ends, region_bytes };
        Ok((lease, theirs))
    }
}

impl Files {
    fn take(count: u64) -> rustix::io::Result<Self> {
        let (taken, before) = (Self(count), FILES.fetch_add(count, Relaxed));
        let limit = getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX);
        (before + count <= limit / 4).then_some(taken).ok_or(Errno::NFILE)
    }
}

impl Drop for Files {
    fn drop(&mut self) {
        FILES.fetch_sub(self.0, Relaxed);
    }
}

/// Zeros, whose size is fixed.
fn memory(len: usize) -> io::Result<File> {
    let flags = MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING;
    let file = File::from(memfd_create("quickmatch-shared", flags)?);
    file.set_len(len as u64)?;
    fcntl_add_seals(&file, SealFlags::GROW | SealFlags::SHRINK)?;
    Ok(file)
}
