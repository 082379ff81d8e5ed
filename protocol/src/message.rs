//! What the server and a VMM say to each other.
//!
//! ```text
//! server                VMM
//!  Equip    ────────▶   Ready
//!  Boot     ────────▶
//!  Snapshot ────────▶   Snapshot        and the VMM has done its job
//!
//!  Equip    ────────▶   Ready
//!  Prepare  ────────▶   Ready
//!  Attach   ────────▶
//!  Freeze   ────────▶   Frozen
//!  Sleep    ────────▶
//!  Rewind   ────────▶
//!  Detach   ────────▶   Detached        and it is a sandbox again
//! ```
//!
//! Requests are served in order, and no report comes unasked but `Exited` and `Failed`.
//!
//! Messages are generic over the descriptor type `F`: a sender lends `BorrowedFd`s, and a receiver
//! gets `OwnedFd`s.

use std::io;

use serde::{Deserialize, Serialize};

use crate::{Grant, MicroVm, Saving};

/// A message from the server to a VMM.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Request<F> {
    /// The first message: all that a VMM needs of its host, so that its jail can be empty. Answered
    /// by [`Report::Ready`].
    Equip {
        /// `/dev/kvm`.
        kvm: F,
        /// The VMM's own `/proc/PID/pagemap`, opened after its `exec`.
        pagemap: F,
    },
    /// Before `Attach`: faults in this many huge pages, onto which a clone that will not be rewound
    /// copies its hottest RAM. A host that can fault guest memory in ahead needs none, and takes
    /// none. Answered by another [`Report::Ready`].
    Prepare {
        /// How many, of 2 MiB each.
        huge_pages: u8,
        /// How many of them it keeps if no start comes soon.
        lasting: u8,
    },
    /// Starts a kernel. A VMM that has done so never runs another guest. Not answered.
    Boot(Boot<F>),
    /// Becomes a clone of a template. Not answered.
    Attach(Attach<F>),
    /// Drops a clone that has no [`Tether`], with all its memory. Answered by [`Report::Detached`].
    Detach,
    /// Puts memory, CPU and devices back to the template, and replaces the carrier. It needs
    /// [`Attach::rewindable`]. Not answered.
    Rewind(Carrier<F>),
    /// Stops a guest for good, once it has parked or has had 50 ms to do so. Answered by
    /// [`Report::Snapshot`].
    Snapshot,
    /// Keeps the vCPU and its timer stopped until new input reaches the ring channel. Answered by
    /// [`Report::Frozen`], for which the server need not wait before it writes again.
    Freeze {
        /// How many bytes the server has written to this channel so far. They are not new input,
        /// and any that the guest has left in the socket are dropped.
        written: u64,
    },
    /// As `Freeze`, and the clone also gives back its pages until then. It drops no input: if the
    /// guest has yet to be given some, it does nothing. Not answered.
    Sleep {
        /// As for `Freeze`.
        written: u64,
    },
    /// Stops the guest, sends what is left in its ring, and closes the channel. The server reads
    /// to the end of the stream. Not answered.
    Drain,
    /// Asks for the pages used since [`WorkingSet::Learn`]. Answered by [`Report::Learnt`].
    /// A general VM goes on learning, and may be asked again.
    Learnt,
    /// After [`WorkingSet::Refine`]: asks for the pages of RAM that have been written, and those
    /// that have been read beyond the working set. A [`Report::Learnt`] is sent on this socket.
    Sample(F),
    /// Answered by [`Report::Stats`].
    Stats,
    /// Compares all guest memory with the template. Answered by [`Report::Verified`]. To check a
    /// rewind, send it after `Rewind` and before writing to the new channel.
    Verify,
    /// In place of `Boot` or `Attach`: runs a general VM. Answered by [`Report::Running`]. Only the
    /// requests below may follow, and `Learnt` and `Stats`.
    Start(MicroVm<F>),
    /// Stops its vCPUs and devices. Answered by [`Report::Frozen`].
    Pause,
    /// Answered by [`Report::Running`].
    Resume,
    /// Writes out a paused VM, which can then go on. Answered by [`Report::Saved`], or by
    /// [`Report::Refused`].
    Save(Saving<F>),
    /// For the ivshmem device, which a function's VM gets with its first. It is served before the
    /// guest sees anything that is written to the channel later. Not answered.
    Grant(Grant<F>),
    /// Has a running guest given its channel's input now, and not within 10 ms. Not answered.
    Nudge,
}

/// A new VM with one vCPU.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Boot<F> {
    /// The kernel's ELF, in a file or a [`blob`](crate::blob). Its file position is not used.
    pub kernel: F,
    /// The size of RAM, at most 11 GiB.
    pub ram_mib: u32,
    /// One read-only pmem device for each region, in order.
    pub images: Memory<F>,
    /// How the guest reaches the server.
    pub carrier: Carrier<F>,
}

/// A clone of a template.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Attach<F> {
    /// RAM as the first region, then the images that the template was booted with.
    pub memory: Memory<F>,
    /// The blob from [`Report::Snapshot`].
    pub state: F,
    /// What to do about the pages that an invocation uses.
    pub working_set: WorkingSet<F>,
    /// Whether [`Request::Rewind`] may follow.
    pub rewindable: bool,
    /// Whether it takes small pages alone, as a rewindable one does. That is slower, and far smaller.
    pub lean: bool,
    /// The same kind of carrier as the template was booted with.
    pub carrier: Carrier<F>,
}

/// Guest memory that lies in a pool.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Memory<F> {
    /// A blob that holds the encoded layout.
    pub layout: F,
    /// The segment files, in the order by which the layout numbers them.
    pub segments: Vec<F>,
    /// Given if any of them is not all in this host's memory.
    pub tether: Option<Tether<F>>,
}

/// What ties a VMM to whoever answers for its memory.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Tether<F> {
    /// A Unix stream socket. Once it is shut, the memory may be wrong, and the VMM exits.
    pub socket: F,
    /// The regions whose segments have holes to be filled, by number, and `/dev/userfaultfd`. The
    /// VMM sends a [`greeting`](crate::greeting) on the socket, with an area for each of them.
    pub paged: Option<(Vec<u8>, F)>,
}

/// What a clone does about its working set.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum WorkingSet<F> {
    /// Nothing: pages arrive as the guest touches them.
    Ignore,
    /// Records it, for [`Request::Learnt`].
    Learn,
    /// Maps the pages in this blob before the guest runs.
    Prepopulate(F),
    /// The same, and records what it lacks, for [`Request::Sample`].
    Refine(F),
}

/// The host's end of a guest's channel.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Carrier<F> {
    /// A connected Unix stream socket, which the VMM joins to the ring device. After `Attach` or
    /// `Rewind` the guest runs only once it has input, and it stops if the server closes it.
    Rings(F),
    /// A listening Unix stream socket, for a vsock device with Firecracker's handshakes. A guest
    /// that dials port `P` is connected to the listener's path followed by `_P`.
    Vsock(F),
}

/// A message from a VMM to the server.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Report<F> {
    /// All that does not depend on the guest has been done.
    Ready,
    /// The guest as it was stopped.
    Snapshot {
        /// A blob of versioned CPU and device state.
        state: F,
        /// A file of `ram_mib` that holds RAM, with holes for the pages never touched.
        ram: F,
    },
    /// The vCPU has stopped.
    Frozen,
    /// The guest and its memory are gone.
    Detached,
    /// A blob that holds the encoded working set.
    Learnt(F),
    /// Counts over the VMM's life.
    Stats(Stats),
    /// How guest memory differs from the template.
    Verified(Difference),
    /// A general VM's vCPUs are running.
    Running,
    /// The files are whole, but not yet synced.
    Saved,
    /// Why a request did nothing. The VM is as it was.
    Refused(String),
    /// The guest asked to end, and the VMM exits with status 0.
    Exited,
    /// Why the VMM exits with status 1.
    Failed(String),
}

/// What running a guest has cost. KVM's own counts are zero where the host does not keep them.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Stats {
    /// Exits from the guest to KVM.
    pub exits: u64,
    /// Those that came all the way to the VMM.
    pub vmm_exits: u64,
    /// Page faults that KVM took on its shadow or second-level tables, less `guest_faults`.
    pub host_faults: u64,
    /// Page faults that KVM passed to the guest. It sees none with nested paging.
    pub guest_faults: u64,
    /// Pages that rewinds have put back.
    pub rewound_pages: u64,
    /// Rewinds that had to drop KVM's translations.
    pub translation_drops: u64,
    /// Microseconds spent mapping and copying the template, and restoring its state.
    pub attach_us: u64,
    /// Microseconds spent faulting in the rest of the working set.
    pub prepopulate_us: u64,
    /// Microseconds for which a function's vCPU has run, with the faults that it took.
    pub guest_us: u64,
    /// Microseconds spent in all rewinds.
    pub rewind_us: u64,
}

/// The pages of a guest that are not its template's.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Difference {
    /// How many there are.
    pub count: u64,
    /// The guest-physical page numbers of the first [`Self::MAX_LISTED`].
    pub pages: Vec<u64>,
}

impl Difference {
    /// The most pages that one report names.
    pub const MAX_LISTED: usize = 256;
}

/// What stands for a descriptor on the wire. It takes a byte, so that a list of them can be no
/// longer than its message.
pub(crate) type Mark = u8;

impl<F> Request<F> {
    /// Converts each descriptor, in a fixed order.
    pub(crate) fn map<G>(
        self,
        convert: &mut impl FnMut(F) -> io::Result<G>,
    ) -> io::Result<Request<G>> {
        Ok(match self {
            Self::Equip { kvm, pagemap } => {
                Request::Equip { kvm: convert(kvm)?, pagemap: convert(pagemap)? }
            }
            Self::Prepare { huge_pages, lasting } => Request::Prepare { huge_pages, lasting },
            Self::Boot(boot) => Request::Boot(Boot {
                kernel: convert(boot.kernel)?,
                ram_mib: boot.ram_mib,
                images: boot.images.map(convert)?,
                carrier: boot.carrier.map(convert)?,
            }),
            Self::Attach(attach) => Request::Attach(Attach {
                memory: attach.memory.map(convert)?,
                state: convert(attach.state)?,
                working_set: attach.working_set.map(convert)?,
                rewindable: attach.rewindable,
                lean: attach.lean,
                carrier: attach.carrier.map(convert)?,
            }),
            Self::Rewind(carrier) => Request::Rewind(carrier.map(convert)?),
            Self::Snapshot => Request::Snapshot,
            Self::Freeze { written } => Request::Freeze { written },
            Self::Sleep { written } => Request::Sleep { written },
            Self::Detach => Request::Detach,
            Self::Sample(socket) => Request::Sample(convert(socket)?),
            Self::Drain => Request::Drain,
            Self::Learnt => Request::Learnt,
            Self::Stats => Request::Stats,
            Self::Verify => Request::Verify,
            Self::Start(vm) => Request::Start(vm.map(convert)?),
            Self::Pause => Request::Pause,
            Self::Resume => Request::Resume,
            Self::Save(files) => Request::Save(files.map(convert)?),
            Self::Grant(grant) => Request::Grant(grant.map(convert)?),
            Self::Nudge => Request::Nudge,
        })
    }
}

impl<F> Report<F> {
    /// Converts each descriptor, in a fixed order.
    pub(crate) fn map<G>(
        self,
        convert: &mut impl FnMut(F) -> io::Result<G>,
    ) -> io::Result<Report<G>> {
        Ok(match self {
            Self::Ready => Report::Ready,
            Self::Snapshot { state, ram } => {
                Report::Snapshot { state: convert(state)?, ram: convert(ram)? }
            }
            Self::Frozen => Report::Frozen,
            Self::Detached => Report::Detached,
            Self::Learnt(pages) => Report::Learnt(convert(pages)?),
            Self::Stats(stats) => Report::Stats(stats),
            Self::Verified(difference) => Report::Verified(difference),
            Self::Running => Report::Running,
            Self::Saved => Report::Saved,
            Self::Refused(why) => Report::Refused(why),
            Self::Exited => Report::Exited,
            Self::Failed(why) => Report::Failed(why),
        })
    }
}

impl<F> WorkingSet<F> {
    pub(crate) fn map<G>(
        self,
        convert: &mut impl FnMut(F) -> io::Result<G>,
    ) -> io::Result<WorkingSet<G>> {
        Ok(match self {
            Self::Ignore => WorkingSet::Ignore,
            Self::Learn => WorkingSet::Learn,
            Self::Prepopulate(pages) => WorkingSet::Prepopulate(convert(pages)?),
            Self::Refine(pages) => WorkingSet::Refine(convert(pages)?),
        })
    }
}

impl<F> Memory<F> {
    pub(crate) fn map<G>(
        self,
        convert: &mut impl FnMut(F) -> io::Result<G>,
    ) -> io::Result<Memory<G>> {
        Ok(Memory {
            layout: convert(self.layout)?,
            segments: self.segments.into_iter().map(&mut *convert).collect::<io::Result<_>>()?,
            tether: self.tether.map(|tether| tether.map(convert)).transpose()?,
        })
    }
}

impl<F> Tether<F> {
    fn map<G>(self, convert: &mut impl FnMut(F) -> io::Result<G>) -> io::Result<Tether<G>> {
        let socket = convert(self.socket)?;
        let paged = self.paged.map(|(regions, device)| convert(device).map(|it| (regions, it)));
        Ok(Tether { socket, paged: paged.transpose()? })
    }
}

impl<F> Carrier<F> {
    fn map<G>(self, convert: &mut impl FnMut(F) -> io::Result<G>) -> io::Result<Carrier<G>> {
        Ok(match self {
            Self::Rings(channel) => Carrier::Rings(convert(channel)?),
            Self::Vsock(listener) => Carrier::Vsock(convert(listener)?),
        })
    }
}
