//! The real [`Machine`].

use alloc::vec::Vec;
use core::arch::asm;
use core::arch::x86_64::_rdtsc;
use core::cell::Cell;
use core::ops::Range;
use core::ptr::{copy_nonoverlapping, with_exposed_provenance, with_exposed_provenance_mut};

use quickmatch_abi::PAGE_SIZE;
use quickmatch_abi::frame::Gates;
use quickmatch_abi::shm::device::{APERTURE, APERTURE_SIZE, PORT_DOORBELL};
use quickmatch_libos::machine::{
    Context, Errno, Fault, Frame, Machine, TimeBase, Trap, USER_END, XSAVE_COMPONENTS, is_programs,
};

use crate::layout::{Layout, physical, pointer};
use crate::{apic, channel, gate, keys, ports, stub, vdso, window};

pub struct Cpu {
    layout: Layout,
    components: u32,
    /// A page table for the seal.
    table: u64,
}

/// XCR0.
fn enabled_components() -> u32 {
    let enabled;
    // SAFETY: the stub, or the host, has turned XSAVE on.
    unsafe { asm!("xgetbv", in("ecx") 0, out("eax") enabled, out("edx") _, options(nomem)) };
    enabled
}

impl Cpu {
    pub fn new(layout: Layout, table: u64) -> Self {
        Self { layout, table, components: enabled_components() & XSAVE_COMPONENTS as u32 }
    }

    /// Bytes of a program's frame, which the kernel holds no reference to.
    fn in_frame(&self, frame: Frame, offset: usize, len: usize) -> *mut u8 {
        assert!(frame.address() >= self.layout.heap.end && offset + len <= PAGE_SIZE);
        pointer(frame.address() + offset as u64)
    }

    fn in_table(&self, table: Frame, index: usize) -> u64 {
        assert!(self.layout.tables.contains(&table.address()) && index < 512);
        table.address() + 8 * index as u64
    }
}

/// Bytes of the aperture.
fn in_aperture(offsets: &Range<usize>) -> *mut u8 {
    assert!(offsets.start <= offsets.end && offsets.end <= APERTURE_SIZE);
    pointer(APERTURE + offsets.start as u64)
}

impl Machine for Cpu {
    fn seal(&self, gates: Gates) -> bool {
        // Where the host has put PKRU in XCR0, any XRSTOR could open the keys.
        const PKRU: u32 = 1 << 9;
        enabled_components() & PKRU == 0 && keys::seal(gates, self.table)
    }

    fn run(&self, context: &mut Context) -> Trap {
        gate::run(context)
    }

    fn save_extended(&self, context: &mut Context) {
        let area = context.extended.as_mut_ptr();
        // SAFETY: the area is aligned, and large enough for these components.
        unsafe { asm!("xsave64 [{}]", in(reg) area, in("eax") self.components, in("edx") 0) };
    }

    fn load_extended(&self, context: &Context) {
        let area = context.extended.as_ptr();
        // SAFETY: as above; the library OS keeps its header valid. The kernel does no floating
        // point, so it does not care which modes are loaded.
        unsafe {
            asm!("xrstor64 [{}]", in(reg) area, in("eax") self.components, in("edx") 0, clobber_abi("C"));
        }
    }

    fn extended_components(&self) -> u8 {
        self.components as u8
    }

    fn set_ticking(&self, period_ns: Option<u32>) {
        period_ns.map_or_else(apic::stop_timer, apic::start_ticking);
    }

    fn timestamp(&self) -> u64 {
        // SAFETY: the stub leaves the counter open to ring 3.
        unsafe { _rdtsc() }
    }

    fn publish_time(&self, base: TimeBase) {
        vdso::publish(base);
    }

    fn read_frame(&self, frame: Frame, offset: usize, bytes: &mut [u8]) {
        let from = self.in_frame(frame, offset, bytes.len());
        // SAFETY: the window maps all RAM, and `bytes` is the kernel's, so they do not overlap.
        unsafe { copy_nonoverlapping(from, bytes.as_mut_ptr(), bytes.len()) }
    }

    fn write_frame(&self, frame: Frame, offset: usize, bytes: &[u8]) {
        let to = self.in_frame(frame, offset, bytes.len());
        // SAFETY: as for `read_frame`.
        unsafe { copy_nonoverlapping(bytes.as_ptr(), to, bytes.len()) }
    }

    fn publish_stale(&self, bits: &[Cell<u64>]) {
        channel::publish_stale(physical(bits.as_ptr()), size_of_val(bits));
    }

    fn entry(&self, table: Frame, index: usize) -> u64 {
        window::entry(self.in_table(table, index))
    }

    fn set_entry(&self, table: Frame, index: usize, entry: u64) {
        window::set_entry(self.in_table(table, index), entry);
    }

    fn load_tables(&self, root: Frame) {
        let window = |root| self.entry(root, USER_END >> 39);
        assert_eq!(window(root), window(Frame::at(self.layout.tables.start)));
        // SAFETY: just checked.
        unsafe { stub::load_tables(root.address()) }
    }

    fn flush(&self, addresses: Range<usize>) {
        stub::flush(addresses);
    }

    fn read_user(&self, address: usize, bytes: &mut [u8]) -> Result<(), Fault> {
        assert!(is_programs(address, bytes.len()));
        let from = with_exposed_provenance(address);
        // SAFETY: one range is a slice, and the other was just checked.
        unsafe { stub::copy(bytes.as_mut_ptr(), from, bytes.len()) }.map_err(Fault)
    }

    fn write_user(&self, address: usize, bytes: &[u8]) -> Result<(), Fault> {
        assert!(is_programs(address, bytes.len()));
        let to = with_exposed_provenance_mut(address);
        // SAFETY: as for `read_user`.
        unsafe { stub::copy(to, bytes.as_ptr(), bytes.len()) }.map_err(Fault)
    }

    fn ring(&self) {
        // SAFETY: the device touches only its aperture.
        unsafe { ports::write(PORT_DOORBELL, 0) }
    }

    fn read_shared(
        &self,
        offsets: Range<usize>,
        copy: &mut dyn FnMut(&[u8]) -> Result<(), Errno>,
    ) -> Result<(), Errno> {
        // SAFETY: the window maps the aperture. A peer may race, but the bytes are only ever copied,
        // by a string instruction about which the compiler assumes nothing.
        copy(unsafe { core::slice::from_raw_parts(in_aperture(&offsets), offsets.len()) })
    }

    fn write_shared(
        &self,
        offsets: Range<usize>,
        copy: &mut dyn FnMut(&mut [u8]) -> Result<(), Errno>,
    ) -> Result<(), Errno> {
        // SAFETY: as for `read_shared`.
        copy(unsafe { core::slice::from_raw_parts_mut(in_aperture(&offsets), offsets.len()) })
    }

    fn send(&self, bytes: &[u8]) {
        channel::with(|channel| channel.send(bytes));
    }

    fn receive(&self, bytes: &mut Vec<u8>) -> usize {
        channel::with(|channel| channel.receive(bytes))
    }

    fn wait(&self, timeout_ns: Option<u64>) {
        channel::with(|channel| channel.wait(timeout_ns));
    }
}
