//! The local APIC's timer, and the I/O APIC. Both are memory-mapped, so ring 3 can reach them.

use crate::layout::pointer;

pub const IO_BASE: u64 = 0xfec0_0000;
const IO_DATA: u64 = IO_BASE + 0x10;
const IO_FIRST_ROUTE: u32 = 0x10;

pub const LOCAL_BASE: u64 = 0xfee0_0000;
pub const END_OF_INTERRUPT: u64 = LOCAL_BASE + 0xb0;
const SPURIOUS: u64 = LOCAL_BASE + 0xf0;
const TIMER: u64 = LOCAL_BASE + 0x320;
const LEGACY_LINE: u64 = LOCAL_BASE + 0x350;
const TIMER_COUNT: u64 = LOCAL_BASE + 0x380;
const TIMER_DIVISOR: u64 = LOCAL_BASE + 0x3e0;

const ENABLED: u32 = 1 << 8;
const MASKED: u32 = 1 << 16;
const PERIODIC: u32 = 1 << 17;
/// KVM's timer counts at 1 GHz, so undivided it counts nanoseconds.
const UNDIVIDED: u32 = 0b1011;

/// The stub treats all interrupts alike.
const VECTOR: u32 = 32;
const SPURIOUS_VECTOR: u32 = 47;

fn write(register: u64, value: u32) {
    // SAFETY: the window maps both APICs, and their registers alias no memory.
    unsafe { pointer::<u32>(register).write_volatile(value) }
}

pub fn install() {
    write(SPURIOUS, ENABLED | SPURIOUS_VECTOR);
    // The 8259 sees the same lines as the I/O APIC, and has not been given vectors.
    write(LEGACY_LINE, MASKED);
    write(TIMER_DIVISOR, UNDIVIDED);
    // Periodic even for one wait: a tick that is lost at the gate is then made up by the next.
    write(TIMER, PERIODIC | VECTOR);
}

/// Lets a device's line, which is edge-triggered, interrupt the CPU.
pub fn unmask(line: u32) {
    write(IO_BASE, IO_FIRST_ROUTE + 2 * line);
    write(IO_DATA, VECTOR);
}

pub fn start_ticking(period_ns: u32) {
    write(TIMER_COUNT, period_ns);
}

pub fn stop_timer() {
    write(TIMER_COUNT, 0);
}
