//! The size of a guest, and the limits that follow from it for its VMM's jail.

use quickmatch_jailer::Limits;

/// Memory for the VMM itself: its heap, with a kernel on its way in, and its sockets' buffers.
const OWN_MIB: u64 = 96;

/// Threads for devices, and those that KVM starts.
const OWN_THREADS: u32 = 16;

/// What a guest has.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Size {
    /// All of its RAM.
    pub ram_mib: u32,
    /// Its CPUs.
    pub vcpus: u8,
}

impl Size {
    /// That of a unikernel whose program may use `memory_mib`.
    pub fn of_program(memory_mib: u32) -> Self {
        Self { ram_mib: quickmatch_abi::ram_mib(memory_mib), vcpus: 1 }
    }

    /// More than an honest VMM uses, whatever its guest does.
    pub fn limits(self) -> Limits {
        let (ram, vcpus) = (u64::from(self.ram_mib), u32::from(self.vcpus));
        // The host's page tables and KVM's grow with RAM.
        let mib = ram + ram / 16 + OWN_MIB;
        Limits {
            memory_bytes: mib << 20,
            cpu_percent: 100 * (vcpus + 1),
            threads: vcpus + OWN_THREADS,
        }
    }

    /// The same for a VMM that writes a snapshot, and so is charged for RAM twice.
    pub(super) fn limits_with_snapshot(self) -> Limits {
        Self { ram_mib: self.ram_mib.saturating_mul(2), ..self }.limits()
    }
}
