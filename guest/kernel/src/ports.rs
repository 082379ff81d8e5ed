//! I/O ports. The task state's bitmap opens these few to ring 3, unless gates are strict.

use core::arch::asm;
use core::fmt;
use core::ops::Range;
use core::sync::atomic::AtomicBool;
use core::sync::atomic::Ordering::Relaxed;

use quickmatch_abi::rings::{PORT_AREA, PORT_TABLES_END};
use quickmatch_abi::shm::device::PORT_DOORBELL;

use crate::stub;

const KEYBOARD: u16 = 0x64;
const SERIAL: u16 = 0x3f8;

pub const OPEN: [Range<u16>; 4] = [
    KEYBOARD..KEYBOARD + 1,
    SERIAL..SERIAL + 1,
    PORT_AREA..PORT_TABLES_END + 4,
    PORT_DOORBELL..PORT_DOORBELL + 4,
];

static ARE_CLOSED: AtomicBool = AtomicBool::new(false);

/// From now on the stub makes each write.
pub fn close() {
    stub::close_ports();
    ARE_CLOSED.store(true, Relaxed);
}

fn write_byte(port: u16, value: u8) {
    // SAFETY: neither the serial port nor the keyboard controller touches memory.
    unsafe {
        match ARE_CLOSED.load(Relaxed) {
            true => stub::write_port(port, value.into(), true),
            false => asm!("out dx, al", in("dx") port, in("al") value, options(nomem, nostack)),
        }
    }
}

/// Writes to a register of the ring device, or to the ivshmem device's doorbell.
///
/// # Safety
/// The device may then use the memory that it has been given, which must be its to use.
pub unsafe fn write(port: u16, value: u32) {
    // SAFETY: the caller's promise. The block clobbers memory, so the rings are read afresh.
    unsafe {
        match ARE_CLOSED.load(Relaxed) {
            true => stub::write_port(port, value, false),
            false => asm!("out dx, eax", in("dx") port, in("eax") value, options(nostack)),
        }
    }
}

/// Asks for a reset, on which the VMM exits.
pub fn power_off() -> ! {
    loop {
        write_byte(KEYBOARD, 0xfe);
    }
}

/// For the kernel's last words, when the channel cannot be trusted.
pub struct Serial;

impl fmt::Write for Serial {
    fn write_str(&mut self, text: &str) -> fmt::Result {
        text.bytes().for_each(|byte| write_byte(SERIAL, byte));
        Ok(())
    }
}
