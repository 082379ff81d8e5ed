//! The kernel's calls. They jump to the gate, which is much quicker than `syscall` on some hosts.

use std::arch::asm;
use std::io;
use std::net::Ipv4Addr;
use std::os::fd::{AsRawFd, BorrowedFd};
use std::sync::LazyLock;

#[derive(Clone, Copy)]
pub enum Call {
    /// Linux's `setsockopt`.
    SetOption = 54,
    Gate = 0x51_4d00,
    Address,
    Peer,
    Get,
    Put,
    Send,
    Receive,
    Allocate,
    SendRegion,
    Destroy,
}

/// Its address, or a negated errno.
static GATE: LazyLock<isize> = LazyLock::new(|| {
    let gate;
    // SAFETY: the call takes no memory, and Linux has none of this number.
    unsafe {
        asm!("syscall", inout("rax") Call::Gate as isize => gate, out("rcx") _, out("r11") _, options(nostack))
    };
    gate
});

/// Makes a call, and again if a signal interrupts it.
///
/// # Safety
/// Each address must be valid for what the call does with it.
#[inline]
pub unsafe fn call<const N: usize>(call: Call, arguments: [usize; N]) -> io::Result<usize> {
    let [a, b, c, d, e] = std::array::from_fn(|index| arguments.get(index).copied().unwrap_or(0));
    const EINTR: isize = 4;
    let (gate, mut result) = (*GATE, -EINTR);
    while result == -EINTR && gate > 0 {
        // SAFETY: the caller's promise. The gate keeps the registers that `syscall` does, and starts
        // an interrupted call again at that instruction.
        unsafe {
            asm!(
                "lea rcx, [rip + 2f]", "jmp {gate}", "syscall", "2:",
                gate = in(reg) gate, inout("rax") call as isize => result,
                in("rdi") a, in("rsi") b, in("rdx") c, in("r10") d, in("r8") e, out("rcx") _, out("r11") _,
                options(nostack),
            );
        }
    }
    let result = if gate > 0 { result } else { gate };
    result.try_into().map_err(|_| io::Error::from_raw_os_error(-result as i32))
}

pub fn address(function: &str) -> io::Result<Ipv4Addr> {
    // SAFETY: it reads the name.
    let address =
        unsafe { call(Call::Address, [function.as_ptr().expose_provenance(), function.len()]) };
    address.map(|bits| Ipv4Addr::from_bits(bits as u32))
}

pub fn peer(socket: BorrowedFd) -> io::Result<String> {
    let mut name = [0; 256];
    // SAFETY: it writes no more than the room that it is given.
    let len = unsafe {
        call(Call::Peer, [number(socket), name.as_mut_ptr().expose_provenance(), name.len()])
    }?;
    Ok(String::from_utf8_lossy(&name[..len]).into())
}

pub fn set_busy_poll(socket: BorrowedFd, microseconds: i32) -> io::Result<()> {
    const SOL_SOCKET: usize = 1;
    const SO_BUSY_POLL: usize = 46;
    let (value, len) = ((&raw const microseconds).expose_provenance(), size_of::<i32>());
    // SAFETY: it reads the value.
    unsafe { call(Call::SetOption, [number(socket), SOL_SOCKET, SO_BUSY_POLL, value, len]) }
        .map(drop)
}

pub fn number(socket: BorrowedFd) -> usize {
    socket.as_raw_fd() as usize
}
