//! KVM itself: the VM, its vCPU, and the signals that take a vCPU out of the guest.

mod kick;
mod stats;
mod vcpu;
mod vm;

pub use kick::Kicks;
pub use stats::Counters;
pub use vcpu::{Vcpu, VcpuState};
pub use vm::{ChipState, Irq, Slot, Vm};
