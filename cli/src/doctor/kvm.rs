//! What KVM offers here, found by asking it.

use std::path::Path;
use std::{fs, io};

use kvm_bindings::*;
use kvm_ioctls::{Kvm, VmFd};

use super::Finding;

/// What the VMM cannot do without.
const NEEDED: [(u32, &str); 8] = [
    (KVM_CAP_USER_MEMORY, "USER_MEMORY"),
    (KVM_CAP_IRQCHIP, "IRQCHIP"),
    (KVM_CAP_IMMEDIATE_EXIT, "IMMEDIATE_EXIT"),
    (KVM_CAP_XSAVE, "XSAVE"),
    (KVM_CAP_XCRS, "XCRS"),
    (KVM_CAP_VCPU_EVENTS, "VCPU_EVENTS"),
    (KVM_CAP_DEBUGREGS, "DEBUGREGS"),
    (KVM_CAP_ADJUST_CLOCK, "ADJUST_CLOCK"),
];

pub fn create_vm() -> Result<VmFd, Finding> {
    let kvm = Kvm::new().map_err(|error| {
        let error = io::Error::from(error);
        let advice = match error.kind() {
            io::ErrorKind::PermissionDenied => {
                "Run `sudo usermod -aG kvm $USER`, and log in again."
            }
            _ => {
                "Turn on virtualisation in the firmware, or nested virtualisation for a VM, and \
                 load kvm_intel or kvm_amd. Give a container `--device /dev/kvm`."
            }
        };
        Finding::fail(format!("cannot open /dev/kvm: {error}"), advice)
    })?;
    let create = || kvm.create_vm().and_then(|vm| vm.create_vcpu(0).map(|_| vm));
    create().map_err(|error| {
        let advice = "Stop any other hypervisor, such as VirtualBox, and see `dmesg`.";
        Finding::fail(format!("cannot make a VM: {error}"), advice)
    })
}

pub fn capabilities(vm: &VmFd) -> Finding {
    let lacking: Vec<_> = NEEDED.iter().filter(|it| !has(vm, it.0)).map(|it| it.1).collect();
    if lacking.is_empty() {
        return Finding::ok("all that the VMM needs");
    }
    Finding::fail(format!("no KVM_CAP_{}", lacking.join(", KVM_CAP_")), "Use a newer kernel.")
}

pub fn paging() -> Finding {
    let is_on = |parameter| {
        let value = fs::read_to_string(Path::new("/sys/module").join(parameter));
        value.is_ok_and(|value| matches!(value.trim(), "Y" | "1"))
    };
    let advice = "Functions run, but page faults and system calls cost more than with EPT or NPT.";
    if is_on("kvm_intel/parameters/ept") {
        Finding::ok("hardware (Intel EPT)")
    } else if is_on("kvm_amd/parameters/npt") {
        Finding::ok("hardware (AMD NPT)")
    } else if Path::new("/sys/module/kvm_pvm").exists() {
        Finding::warn("shadow paging (PVM)", advice)
    } else {
        Finding::warn("no sign of EPT or NPT, so probably shadow paging", advice)
    }
}

pub fn pre_fault(vm: &VmFd) -> Finding {
    if has(vm, KVM_CAP_PRE_FAULT_MEMORY) {
        return Finding::ok("present");
    }
    let advice = "Cold starts take more faults. It needs Linux 6.11 and hardware paging.";
    Finding::warn("absent", advice)
}

pub fn keys() -> Finding {
    if quickmatch_vmm::has_keys() {
        return Finding::ok("enforced in guests");
    }
    let advice = "Functions can reach their own kernels, and those tagged quickmatch:gates=strict \
                  are refused. It needs a CPU with PKU, and hardware paging.";
    Finding::warn("not enforced in guests", advice)
}

fn has(vm: &VmFd, capability: u32) -> bool {
    vm.check_extension_raw(capability.into()) > 0
}
