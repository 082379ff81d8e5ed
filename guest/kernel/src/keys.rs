//! Protection keys, which keep the program out of the kernel although both run in ring 3.
//!
//! All of the window has the kernel's key, and the gate shuts that on its way out. Keys do not
//! govern execution, so the program can still jump to any of the kernel's code. Only the gate has an
//! instruction that opens a key, and each of those leads nowhere but into the kernel.
//!
//! | Pages | Are |
//! |---|---|
//! | The stub, and the CPU's tables | For ring 0 alone. The CPU reads those whatever the keys say |
//! | The kernel's code | Read-only, and all that is executable in the window |
//! | The gate's porch | Open to all. It holds only the program's own registers |
//! | The last of the kernel's stack | Shut, so that a program cannot have it overflow into data |

use core::ops::Range;
use core::sync::atomic::AtomicBool;
use core::sync::atomic::Ordering::Relaxed;

use quickmatch_abi::frame::Gates;
use quickmatch_libos::inspect;

use crate::layout::{TABLES, physical};
use crate::window::{self, NO_EXECUTE, USER, WRITABLE};
use crate::{gate, ports, stub};

const KEY: u64 = 1;

/// The value of PKRU that denies the kernel's key. The kernel's own is zero.
pub const SHUT: u32 = 0b11 << (2 * KEY);

/// Whether the gate shuts the key.
pub static ARE_USED: AtomicBool = AtomicBool::new(false);

// The linker script and the stub set these, each at the start of a page.
unsafe extern "C" {
    static stub_start: u8;
    static gate_start: u8;
    static text_start: u8;
    static text_end: u8;
    static ring0_start: u8;
    static porch_start: u8;
    static porch_end: u8;
    static kernel_stack_bottom: u8;
}

fn pages(start: *const u8, end: *const u8) -> Range<u64> {
    physical(start)..physical(end)
}

/// Does what [`quickmatch_libos::machine::Machine::seal`] says. `table` is a spare page table.
pub fn seal(gates: Gates, table: u64) -> bool {
    if gates == Gates::Off || !stub::has_keys() {
        return false;
    }
    if gates == Gates::Strict {
        let (start, end) = (&raw const text_start, &raw const text_end);
        // SAFETY: the kernel's code is mapped, and never written.
        let text = unsafe { core::slice::from_raw_parts(start, end.addr() - start.addr()) };
        // XRSTOR cannot load PKRU, so the kernel's own does no harm.
        assert!(inspect(text).all(|(at, _)| text[at + 1] == 0xae), "has a WRPKRU outside the gate");
        ports::close();
    }
    let stub = pages(&raw const stub_start, &raw const gate_start);
    let code = pages(&raw const gate_start, &raw const text_end);
    let ring0 = pages(&raw const ring0_start, &raw const porch_start);
    let porch = pages(&raw const porch_start, &raw const porch_end);
    let guard = physical(&raw const kernel_stack_bottom);
    window::restrict(KEY, table, |page| match page {
        _ if stub.contains(&page) => (0, 0),
        _ if page == guard => (0, NO_EXECUTE),
        _ if code.contains(&page) => (KEY, USER),
        _ if ring0.contains(&page) => (0, WRITABLE | NO_EXECUTE),
        _ if porch.contains(&page) => (0, USER | WRITABLE | NO_EXECUTE),
        _ => (KEY, USER | WRITABLE | NO_EXECUTE),
    });
    // SAFETY: these are the kernel's own tables.
    unsafe { stub::load_tables(TABLES) };
    ARE_USED.store(true, Relaxed);
    // A host may offer keys and not enforce them.
    gate::stops_a_read_of(ARE_USED.as_ptr().cast())
}
