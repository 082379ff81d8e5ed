//! One-sided READs on a reliable connection, and no more of RDMA than that.
//!
//! Each object is destroyed when it is dropped, and keeps alive those that it was made from.

#![allow(unsafe_code)]

mod device;
mod sys;
#[cfg(test)]
mod tests;

use std::ffi::c_int;
use std::net::IpAddr;
use std::ptr::{self, NonNull};
use std::sync::Arc;
use std::time::{Duration, Instant};
use std::{io, thread};

use memmap2::{Advice, MmapMut};
use quickmatch_mmtemplate::{PAGE_SIZE, Page};
use serde::{Deserialize, Serialize};

use self::device::{Capacity, Port};
pub use self::device::{Protection, check};
use self::sys::*;
use crate::BATCH;

/// The error of a READ from memory that is not, or is no longer, open to it.
pub const STALE: io::ErrorKind = io::ErrorKind::StaleNetworkFileHandle;

/// The most pages in one READ. A lost packet costs no more than this.
const READ_PAGES: usize = 16;
/// The READs that may be in flight, if both devices allow so many.
const IN_FLIGHT: u8 = 16;
/// A READ is sent again after 4.096 µs × 2^15, and fails after seven more tries: a second in all.
const TIMEOUT: u8 = 15;
const RETRIES: u8 = 7;
/// How long to spin for a completion, and then how long to sleep between looks.
const SPIN: Duration = Duration::from_micros(200);

/// What one end of a connection must know of the other, beside its IP address.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct Endpoint {
    /// Its addresses on InfiniBand, and whether packets must bear the global one.
    lid: u16,
    gid: [u8; 16],
    needs_gid: bool,
    mtu: u32,
    /// The READs that it can be answering at once. One more would break the connection.
    answered: u8,
    queue_pair: u32,
    first_packet: u32,
}

/// A place in a peer's memory.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Remote {
    key: u32,
    address: u64,
}

impl Remote {
    /// The place that is `number` pages further on.
    pub fn page(self, number: u32) -> Self {
        Self { address: self.address.wrapping_add(u64::from(number) * PAGE_SIZE as u64), ..self }
    }
}

/// Something that the library made, and the function that destroys it.
struct Owned<T>(NonNull<T>, unsafe extern "C" fn(*mut T) -> c_int);

// SAFETY: libibverbs allows any of its objects to be used from several threads.
unsafe impl<T> Send for Owned<T> {}
// SAFETY: as above.
unsafe impl<T> Sync for Owned<T> {}

impl<T> Owned<T> {
    /// # Safety
    ///
    /// `made` is null, with `errno` set, or is a new object that `destroy` is for.
    unsafe fn new(
        made: *mut T,
        destroy: unsafe extern "C" fn(*mut T) -> c_int,
        task: &str,
    ) -> io::Result<Self> {
        let made = NonNull::new(made).ok_or_else(|| failure(task, io::Error::last_os_error()))?;
        Ok(Self(made, destroy))
    }

    fn raw(&self) -> *mut T {
        self.0.as_ptr()
    }
}

impl<T> Drop for Owned<T> {
    fn drop(&mut self) {
        // SAFETY: `new`'s caller vouched for the pair, and this is the object's only owner.
        unsafe { (self.1)(self.raw()) };
    }
}

fn failure(task: &str, error: io::Error) -> io::Error {
    io::Error::other(format!("RDMA could not {task}: {error}"))
}

fn outcome(task: &str, status: c_int) -> io::Result<()> {
    if status == 0 { Ok(()) } else { Err(failure(task, io::Error::from_raw_os_error(status))) }
}

/// Memory that the device may use. Fields are dropped in order, so it is unmapped only after that.
struct Pinned {
    region: Owned<ibv_mr>,
    memory: MmapMut,
    _protection: Arc<Protection>,
}

impl Pinned {
    fn new(protection: &Arc<Protection>, mut memory: MmapMut, access: u32) -> io::Result<Self> {
        // A child must neither get these pages nor make this process copy them.
        memory.advise(Advice::DontFork)?;
        let (verbs, len) = (protection.verbs, memory.len());
        let task = format!("pin {} KiB, which `ulimit -l` must allow", len >> 10);
        // SAFETY: the memory stays mapped for as long as the region lasts.
        let region = unsafe {
            let made = (verbs.ibv_reg_mr)(protection.raw(), memory.as_mut_ptr(), len, access);
            Owned::new(made, verbs.ibv_dereg_mr, &task)?
        };
        Ok(Self { region, memory, _protection: protection.clone() })
    }

    fn keys(&self) -> &ibv_mr {
        // SAFETY: the region is alive, and the library never changes it.
        unsafe { self.region.0.as_ref() }
    }
}

/// Memory that peers in its protection domain can read, and nobody can write.
pub struct Exposed(Pinned);

impl Exposed {
    /// Pins `memory`.
    pub fn new(protection: &Arc<Protection>, memory: MmapMut) -> io::Result<Self> {
        Pinned::new(protection, memory, IBV_ACCESS_REMOTE_READ).map(Self)
    }

    /// Its start.
    pub fn remote(&self) -> Remote {
        Remote { key: self.0.keys().rkey, address: self.0.memory.as_ptr() as u64 }
    }
}

struct QueuePair {
    queues: Owned<ibv_qp>,
    completions: Owned<ibv_cq>,
    protection: Arc<Protection>,
    endpoint: Endpoint,
}

impl QueuePair {
    /// One that can have `depth` READs posted, and that gives its peer `access`.
    fn new(protection: &Arc<Protection>, depth: u32, access: u32) -> io::Result<Self> {
        let (verbs, port, none) = (protection.verbs, protection.port, ptr::null_mut());
        // SAFETY: the context is open, and outlives the queue.
        let completions = unsafe {
            let made = (verbs.ibv_create_cq)(protection.context(), depth as c_int, none, none, 0);
            Owned::new(made, verbs.ibv_destroy_cq, "make a completion queue")?
        };
        let mut wanted = ibv_qp_init_attr {
            send_cq: completions.raw(),
            recv_cq: completions.raw(),
            cap: ibv_qp_cap { max_send_wr: depth, max_send_sge: 1, ..Default::default() },
            qp_type: IBV_QPT_RC,
            sq_sig_all: 1,
            ..Default::default()
        };
        // SAFETY: the protection domain and the completion queue outlive the queue pair.
        let queues = unsafe {
            let made = (verbs.ibv_create_qp)(protection.raw(), &mut wanted);
            Owned::new(made, verbs.ibv_destroy_qp, "make a queue pair")?
        };
        // SAFETY: it is alive, and nothing else knows of it yet.
        let queue_pair = unsafe { queues.0.as_ref() }.qp_num;
        let first_packet = getrandom::u32()? >> 8;
        let endpoint = Endpoint {
            lid: port.lid,
            gid: port.gid.raw,
            needs_gid: port.needs_gid,
            mtu: port.mtu,
            answered: protection.capacity.answered,
            queue_pair,
            first_packet,
        };
        let pair = Self { queues, completions, protection: protection.clone(), endpoint };
        let state =
            ibv_qp_attr { port_num: port.number, qp_access_flags: access, ..Default::default() };
        let given = IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS;
        pair.enter(IBV_QPS_INIT, state, given).and(Ok(pair))
    }

    fn connect(&self, theirs: &Endpoint, address: IpAddr) -> io::Result<()> {
        let Protection { port, capacity, .. } = &*self.protection;
        let state = connection(port, capacity, &self.endpoint, theirs, address);
        let route = IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN;
        let receiving = IBV_QP_RQ_PSN | IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER;
        self.enter(IBV_QPS_RTR, state, route | receiving)?;
        let retrying = IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY;
        self.enter(IBV_QPS_RTS, state, retrying | IBV_QP_SQ_PSN | IBV_QP_MAX_QP_RD_ATOMIC)
    }

    fn enter(&self, qp_state: u32, rest: ibv_qp_attr, given: u32) -> io::Result<()> {
        let (modify, mut state) =
            (self.protection.verbs.ibv_modify_qp, ibv_qp_attr { qp_state, ..rest });
        // SAFETY: the queue pair is alive, and the attributes hold no pointer.
        let status = unsafe { modify(self.queues.raw(), &mut state, given | IBV_QP_STATE) };
        outcome("connect a queue pair", status)
    }
}

/// The settings of a connection. On RoCE the far end is at `address`, so a peer cannot have packets
/// sent to a third host.
fn connection(
    port: &Port,
    capacity: &Capacity,
    ours: &Endpoint,
    theirs: &Endpoint,
    address: IpAddr,
) -> ibv_qp_attr {
    let mut path = ibv_ah_attr { port_num: port.number, ..Default::default() };
    if !port.is_roce {
        path.dlid = theirs.lid;
    }
    if port.is_roce || ours.needs_gid || theirs.needs_gid {
        let dgid = if port.is_roce { device::gid(address) } else { ibv_gid { raw: theirs.gid } };
        path.grh = ibv_global_route { dgid, sgid_index: port.gid_index, hop_limit: 64, ..path.grh };
        path.is_global = 1;
    }
    // Nothing is ever sent to a receive queue, so the settings for one that is not ready stay zero.
    ibv_qp_attr {
        ah_attr: path,
        path_mtu: theirs.mtu.min(ours.mtu).max(IBV_MTU_256),
        dest_qp_num: theirs.queue_pair,
        rq_psn: theirs.first_packet,
        max_dest_rd_atomic: ours.answered,
        sq_psn: ours.first_packet,
        max_rd_atomic: capacity.asked.min(theirs.answered),
        timeout: TIMEOUT,
        retry_cnt: RETRIES,
        ..Default::default()
    }
}

/// The end of a connection that is read from.
pub struct Responder(QueuePair);

impl Responder {
    /// Lets the requester at `theirs` and `address` read what is exposed in `protection`.
    pub fn new(
        protection: &Arc<Protection>,
        theirs: &Endpoint,
        address: IpAddr,
    ) -> io::Result<Self> {
        let pair = QueuePair::new(protection, 1, IBV_ACCESS_REMOTE_READ)?;
        pair.connect(theirs, address).and(Ok(Self(pair)))
    }

    /// What the requester must connect to.
    pub fn endpoint(&self) -> Endpoint {
        self.0.endpoint
    }
}

/// The end that reads. Its peer can neither read nor write its memory.
pub struct Requester {
    /// Dropped first, which stops the device from writing to `landing`.
    pair: QueuePair,
    landing: Pinned,
    /// No READ is in flight, or can be.
    is_ready: bool,
}

impl Requester {
    /// One that has yet to connect.
    pub fn new(protection: &Arc<Protection>) -> io::Result<Self> {
        let landing = MmapMut::map_anon(BATCH * PAGE_SIZE)?;
        let landing = Pinned::new(protection, landing, IBV_ACCESS_LOCAL_WRITE)?;
        let pair = QueuePair::new(protection, protection.capacity.posted as u32, 0)?;
        Ok(Self { pair, landing, is_ready: false })
    }

    /// What the responder must connect to.
    pub fn endpoint(&self) -> Endpoint {
        self.pair.endpoint
    }

    /// Connects to the responder at `theirs` and `address`.
    pub fn connect(&mut self, theirs: &Endpoint, address: IpAddr) -> io::Result<()> {
        self.pair.connect(theirs, address).map(|()| self.is_ready = true)
    }

    /// Reads a page at each of at most [`BATCH`] `places`, posting as many at once as the device
    /// takes. It fails if none arrives for `silence`, and after a failure it always fails.
    pub fn read(&mut self, places: &[Remote], silence: Duration) -> io::Result<&[Page]> {
        if !self.is_ready || places.len() > BATCH {
            return Err(io::Error::other("the queue pair cannot take these READs"));
        }
        self.is_ready = false;
        let most = self.pair.protection.capacity.posted;
        for (first, some) in (0..).step_by(most).zip(places.chunks(most)) {
            self.wait(self.post(some, first)?, silence)?;
        }
        self.is_ready = true;
        Ok(&self.landing.memory.as_chunks().0[..places.len()])
    }

    fn operations(&self) -> &ibv_context_ops {
        // SAFETY: the context is open, and the library never changes this part of it.
        unsafe { &(*self.pair.protection.context()).ops }
    }

    /// The pages land from the one numbered `first` on. Says how many READs it took.
    fn post(&self, places: &[Remote], first: usize) -> io::Result<usize> {
        let runs = places.chunk_by(|a, b| a.page(1) == *b).flat_map(|run| run.chunks(READ_PAGES));
        let mut addr = self.landing.memory.as_ptr() as u64 + (first * PAGE_SIZE) as u64;
        let lkey = self.landing.keys().lkey;
        let mut reads = Vec::from_iter(runs.map(|run| {
            let target = ibv_sge { addr, length: (run.len() * PAGE_SIZE) as u32, lkey };
            addr += u64::from(target.length);
            let read = ibv_send_wr {
                opcode: IBV_WR_RDMA_READ,
                num_sge: 1,
                remote_addr: run[0].address,
                rkey: run[0].key,
                ..Default::default()
            };
            (read, target)
        }));
        let mut list = ptr::null_mut();
        for (read, target) in reads.iter_mut().rev() {
            (read.next, read.sg_list) = (list, target);
            list = read;
        }
        let post = self.operations().post_send.ok_or(io::ErrorKind::Unsupported)?;
        // SAFETY: the list is only read during the call. Its targets lie within `landing`, which
        // nothing looks at until every READ is complete.
        let status = unsafe { post(self.pair.queues.raw(), list, &mut ptr::null_mut()) };
        outcome("post a READ", status).and(Ok(reads.len()))
    }

    fn wait(&self, mut reads: usize, silence: Duration) -> io::Result<()> {
        let poll = self.operations().poll_cq.ok_or(io::ErrorKind::Unsupported)?;
        let (mut done, mut heard) = ([ibv_wc::default(); IN_FLIGHT as usize], Instant::now());
        while reads > 0 {
            let waited = heard.elapsed();
            // SAFETY: the queue is alive, and `done` has room for as many as are asked for.
            let count =
                unsafe { poll(self.pair.completions.raw(), IN_FLIGHT.into(), done.as_mut_ptr()) };
            let count = usize::try_from(count).map_err(io::Error::other)?;
            if let Some(failed) = done[..count].iter().find(|it| it.status != IBV_WC_SUCCESS) {
                let why = self.pair.protection.verbs.explain(failed.status);
                let is_stale = failed.status == IBV_WC_REM_ACCESS_ERR;
                let kind = if is_stale { STALE } else { io::ErrorKind::Other };
                return Err(io::Error::new(kind, format!("a READ failed: {why}")));
            }
            if count > 0 {
                (reads, heard) = (reads - count, Instant::now());
            } else if waited > silence {
                return Err(io::Error::new(io::ErrorKind::TimedOut, "a READ got no answer"));
            } else if waited > SPIN {
                thread::sleep(SPIN.max(waited / 4));
            }
        }
        Ok(())
    }
}
