//! The byte stream to the host, on whichever carrier the VMM has.

mod rings;
mod vsock;

use alloc::boxed::Box;
use alloc::vec::Vec;
use core::cell::RefCell;

use quickmatch_abi::rings::CMDLINE_FLAG;

pub use self::rings::publish_stale;
use crate::layout::Layout;
use crate::virtio::Device;

/// The methods are those of [`quickmatch_libos::machine::Machine`].
pub trait Carrier {
    fn send(&mut self, bytes: &[u8]);
    fn receive(&mut self, bytes: &mut Vec<u8>) -> usize;
    fn wait(&mut self, timeout_ns: Option<u64>);
}

/// It is a static so that the panic handler can reach it.
struct Channel(RefCell<Option<Box<dyn Carrier>>>);

// SAFETY: there is one CPU, and no interrupt runs kernel code.
unsafe impl Sync for Channel {}

static CHANNEL: Channel = Channel(RefCell::new(None));

pub fn install(command_line: &str, devices: &[Device], layout: &Layout) {
    let carrier: Box<dyn Carrier> = if command_line.split(' ').any(|word| word == CMDLINE_FLAG) {
        Box::new(rings::Rings::new(layout.tables.clone()))
    } else {
        let device = devices.iter().find(|device| device.is_vsock());
        Box::new(vsock::Vsock::new(*device.expect("the VM has neither rings nor vsock")))
    };
    CHANNEL.0.replace(Some(carrier));
}

/// Uses the channel, unless it is missing or in use.
pub fn try_with<T>(action: impl FnOnce(&mut dyn Carrier) -> T) -> Option<T> {
    Some(action(CHANNEL.0.try_borrow_mut().ok()?.as_deref_mut()?))
}

pub fn with<T>(action: impl FnOnce(&mut dyn Carrier) -> T) -> T {
    try_with(action).expect("the channel is installed at boot")
}
