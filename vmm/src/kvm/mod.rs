//! KVM itself: the VM, its vCPUs, and the signals that take a vCPU out of the guest.

mod cpuid;
mod kick;
mod stats;
mod vcpu;
mod vm;

pub use cpuid::{Features, Package, has_keys};
pub use kick::{ExitFlag, Kicks};
pub use stats::Counters;
pub use vcpu::{MAX_SETTLING_EXITS, Vcpu, VcpuState};
pub use vm::{ChipState, Irq, Slot, Vm};
