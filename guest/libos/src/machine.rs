//! What the library OS asks of the machine under it.

use alloc::vec::Vec;
use core::cell::Cell;
use core::ops::Range;
use core::sync::atomic::AtomicU64;

use quickmatch_abi::PAGE_SIZE;
use quickmatch_abi::frame::Gates;
use quickmatch_abi::shm::device::APERTURE_SIZE;
pub use syscalls::Errno;
use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes};

/// The end of a program's addresses. The kernel has the 512 GiB above it in every address space.
pub const USER_END: usize = 0x7f00_0000_0000;

/// Where, among those, a program sees the parts of the ivshmem aperture that it has been lent.
pub const LENT: Range<usize> = USER_END + (128 << 30)..USER_END + (128 << 30) + APERTURE_SIZE;

/// Whether some addresses are all ones that a program may have.
pub fn is_programs(address: usize, len: usize) -> bool {
    let end = address.saturating_add(len);
    end <= USER_END || LENT.start <= address && end <= LENT.end
}

/// How long a thread runs while another waits. A tick costs about 2% of it under emulation.
pub const TICK_NS: u32 = 4_000_000;

/// The XSAVE components that a thread owns: x87, SSE, AVX and AVX-512. PKRU is not one, so neither
/// XRSTOR nor a signal's frame can change it.
pub const XSAVE_COMPONENTS: u64 = 0xe7;

/// The size of an XSAVE area that holds all of [`XSAVE_COMPONENTS`].
pub const XSAVE_SIZE: usize = 2688;

/// The number of a page of guest-physical memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Frame(pub u32);

impl Frame {
    /// The frame that holds a physical address.
    pub const fn at(address: u64) -> Self {
        Self((address / PAGE_SIZE as u64) as u32)
    }

    /// The frame's physical address.
    pub const fn address(self) -> u64 {
        self.0 as u64 * PAGE_SIZE as u64
    }
}

/// A thread's integer registers, in the order of Linux's `sigcontext`.
#[derive(Clone, Copy, Debug, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
#[expect(missing_docs, reason = "each field is the register that it names")]
pub struct Registers {
    pub r8: usize,
    pub r9: usize,
    pub r10: usize,
    pub r11: usize,
    pub r12: usize,
    pub r13: usize,
    pub r14: usize,
    pub r15: usize,
    pub rdi: usize,
    pub rsi: usize,
    pub rbp: usize,
    pub rbx: usize,
    pub rdx: usize,
    pub rax: usize,
    pub rcx: usize,
    pub rsp: usize,
    pub rip: usize,
    pub rflags: usize,
}

/// All of a thread's CPU state.
#[derive(Clone, FromZeros)]
#[repr(C, align(64))]
pub struct Context {
    /// An XSAVE area. It is current only while the thread is switched out.
    pub extended: [u8; XSAVE_SIZE],
    /// XMM0 to XMM15. The kernel uses them too, so the gate saves them here on every entry, and
    /// the copy in `extended` means nothing.
    pub xmm: [u8; 256],
    /// The integer registers.
    pub registers: Registers,
    /// The base of FS, which locates thread-local storage.
    pub fs_base: usize,
    /// The base of GS.
    pub gs_base: usize,
}

/// Why a thread stopped running.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Trap {
    /// It made a system call.
    Syscall,
    /// The timer or a device interrupted it.
    Interrupt,
    /// The CPU raised an exception.
    Exception {
        /// The exception's vector.
        vector: u8,
        /// Its error code, or zero.
        error: usize,
        /// For a page fault, the address.
        address: usize,
    },
}

/// A copy to or from a program's memory faulted at this address.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Fault(pub usize);

/// One moment on the time-stamp counter and on both clocks, which count nanoseconds.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct TimeBase {
    /// The counter.
    pub timestamp: u64,
    /// The monotonic clock.
    pub monotonic: u64,
    /// The time since the Unix epoch.
    pub unix: u64,
    /// Nanoseconds for each count, with 32 fractional bits.
    pub period: u64,
}

/// A read-only image on a pmem device.
#[derive(Clone, Copy)]
pub struct Image {
    /// Its contents.
    pub bytes: &'static [u8],
    /// The frame at which it starts.
    pub first: Frame,
}

/// The memory that the library OS is given. All of the RAM in it starts as zeros.
pub struct Resources {
    /// Frames for programs and their files.
    pub frames: Vec<Range<u32>>,
    /// Frames for page tables, and for nothing else.
    pub tables: Range<u32>,
    /// A top-level table that maps the kernel alone.
    pub kernel_root: Frame,
    /// The images, in the order of their devices.
    pub images: Vec<Image>,
    /// A shared object of one page, which reads the clocks from the published [`TimeBase`].
    pub vdso: Frame,
    /// An address that makes a system call when it is jumped to, and returns to that in RCX.
    pub gate: usize,
    /// The ivshmem device's aperture. Only what the host has granted is there.
    pub aperture: &'static [AtomicU64],
}

/// One x86-64 CPU, its memory, and the channel to the host.
pub trait Machine {
    /// Shuts programs out of the kernel, and says whether protection keys now do that. It is called
    /// once, before any runs.
    fn seal(&self, gates: Gates) -> bool;
    /// Runs a thread, in the loaded address space, until it traps.
    fn run(&self, context: &mut Context) -> Trap;
    /// Stores the CPU's floating-point and vector state in `context.extended`.
    fn save_extended(&self, context: &mut Context);
    /// The reverse of [`Machine::save_extended`].
    fn load_extended(&self, context: &Context);
    /// Those of [`XSAVE_COMPONENTS`] that this CPU has.
    fn extended_components(&self) -> u8;
    /// Starts or stops a periodic interrupt, with which threads are preempted.
    fn set_ticking(&self, period_ns: Option<u32>);
    /// The time-stamp counter. It may jump while the guest waits for an invocation.
    fn timestamp(&self) -> u64;
    /// Tells the vDSO how to turn the counter into time.
    fn publish_time(&self, base: TimeBase);

    /// Reads from one of [`Resources::frames`].
    fn read_frame(&self, frame: Frame, offset: usize, bytes: &mut [u8]);
    /// Writes to one of [`Resources::frames`].
    fn write_frame(&self, frame: Frame, offset: usize, bytes: &[u8]);
    /// Tells the host where there is a bit for each frame, which is set while its contents are not
    /// needed. The bits stay there for as long as the guest runs.
    fn publish_stale(&self, bits: &[Cell<u64>]);
    /// Reads an entry of a page table.
    fn entry(&self, table: Frame, index: usize) -> u64;
    /// Writes an entry of one of [`Resources::tables`].
    fn set_entry(&self, table: Frame, index: usize, entry: u64);
    /// Loads an address space, dropping all cached translations.
    fn load_tables(&self, root: Frame);
    /// Drops those of some pages.
    fn flush(&self, addresses: Range<usize>);
    /// Copies from the loaded address space. The range [`is_programs`].
    fn read_user(&self, address: usize, bytes: &mut [u8]) -> Result<(), Fault>;
    /// Copies to the loaded address space. The range [`is_programs`].
    fn write_user(&self, address: usize, bytes: &[u8]) -> Result<(), Fault>;

    /// Rings the ivshmem device's doorbell, and returns once that has been answered.
    fn ring(&self);
    /// Lets `copy` copy from offsets of the aperture. A peer can change the bytes at any time.
    fn read_shared(
        &self,
        offsets: Range<usize>,
        copy: &mut dyn FnMut(&[u8]) -> Result<(), Errno>,
    ) -> Result<(), Errno>;
    /// Lets it copy to them.
    fn write_shared(
        &self,
        offsets: Range<usize>,
        copy: &mut dyn FnMut(&mut [u8]) -> Result<(), Errno>,
    ) -> Result<(), Errno>;

    /// Queues bytes for the host, waiting for room if it must.
    fn send(&self, bytes: &[u8]);
    /// Appends to `bytes` some of what the host has sent, and says how much.
    fn receive(&self, bytes: &mut Vec<u8>) -> usize;
    /// Delivers what is queued, then sleeps until the host sends or `timeout_ns` has passed.
    /// It may return early.
    fn wait(&self, timeout_ns: Option<u64>);
}
