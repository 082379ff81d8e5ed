//! The machine layer of the guest: everything that needs `unsafe`, and no policy.
//!
//! The kernel runs in ring 3, beside the program. Ring 0 holds only the [`stub`], which is a few
//! integer instructions: some hosts emulate ring 0, at a microsecond an instruction, and
//! protection keys bind only code that cannot rewrite CR3 and CR4.
//!
//! There is one CPU, and the stub never runs Rust, so no kernel code is ever re-entered.

#![no_std]
#![no_main]

extern crate alloc;

#[expect(unsafe_code)]
mod apic;
#[expect(unsafe_code)]
mod boot;
#[expect(unsafe_code)]
mod channel;
#[expect(unsafe_code)]
mod gate;
#[expect(unsafe_code)]
mod heap;
#[expect(unsafe_code)]
mod keys;
mod layout;
#[expect(unsafe_code)]
mod machine;
#[expect(unsafe_code)]
mod ports;
#[expect(unsafe_code)]
mod strings;
#[expect(unsafe_code)]
mod stub;
mod transport;
#[expect(unsafe_code)]
mod vdso;
#[expect(unsafe_code)]
mod virtio;
#[expect(unsafe_code)]
mod window;

use alloc::boxed::Box;
use core::fmt::Write;

use quickmatch_abi::frame::{self, ExitCause, ToHost};
use quickmatch_libos::machine::{Frame, Resources};

use crate::layout::Layout;

/// Where the stub lands in ring 3. `parameters` is the physical address of Linux's zero page.
extern "C" fn start(parameters: u64) -> ! {
    stub::install();
    let boot = boot::Parameters::at(parameters);
    let layout = Layout::of(boot.ram());
    let mut window = window::Window::new(layout.tables.clone());
    boot.ram().for_each(|ram| window.map_ram(ram));
    window.map_devices();
    heap::install(layout.heap.clone());
    apic::install();

    let devices = virtio::Device::discover(boot.command_line());
    let images = devices.iter().filter_map(virtio::Device::pmem);
    let images = images.map(|range| window.map_image(range)).collect();
    channel::install(boot.command_line(), &devices, &layout);

    let (aperture, table) = (window.map_aperture(), window.take_table());
    let resources = Resources {
        frames: layout.frames(boot.ram()),
        tables: window.spare_tables(),
        kernel_root: Frame::at(layout.tables.start),
        images,
        vdso: vdso::frame(),
        gate: gate::direct_entry(),
        aperture,
    };
    quickmatch_libos::run(Box::leak(Box::new(machine::Cpu::new(layout, table))), resources);
    ports::power_off()
}

#[panic_handler]
fn panic(info: &core::panic::PanicInfo) -> ! {
    if heap::is_exhausted() {
        // The program's sockets, names and payloads have filled the heap. That is no bug.
        let exit = ToHost::Exit { cause: ExitCause::OutOfMemory, peak_mib: 0 };
        channel::try_with(|channel| {
            let _ = frame::write(&exit, |bytes| channel.send(bytes));
            channel.wait(Some(0));
        });
    } else {
        let _ = writeln!(ports::Serial, "quickmatch: the guest kernel {info}");
        channel::try_with(|channel| channel.wait(Some(0)));
    }
    ports::power_off()
}
