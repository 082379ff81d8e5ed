//! A VM with no guest yet: everything that can be done before one is known.

use std::fs::File;
use std::os::fd::OwnedFd;

use quickmatch_mmtemplate::{HugePages, Pagemap};
use quickmatch_protocol::Memory;

use crate::host::{Attempt, HostError};
use crate::kvm::{Kicks, Package, Vcpu, Vm};
use crate::memory::Reservation;

/// A VM that is ready to boot or to become a clone.
pub struct Sandbox {
    pub kicks: Kicks,
    pub vcpu: Vcpu,
    pub vm: Vm,
    pub reservation: Reservation,
    pub pagemap: Pagemap,
    pub huge_pages: HugePages,
    pub console: File,
}

impl Sandbox {
    /// The calling thread becomes the vCPU's. A template that is `known` must still be attached.
    pub fn new(
        kvm: OwnedFd,
        pagemap: OwnedFd,
        console: File,
        known: Option<&Memory<OwnedFd>>,
    ) -> Result<Self, HostError> {
        let mut vm = Vm::new(kvm)?;
        let reservation = Reservation::new(&mut vm, known)?;
        let mut vcpu = vm.add_vcpu(0, Package::SINGLE)?;
        vcpu.warm_up()?;
        let kicks = Kicks::new(vcpu.exit_flag()?)?;
        let pagemap = Pagemap::new(pagemap.into()).to("use the page map")?;
        Ok(Self {
            kicks,
            vcpu,
            vm,
            reservation,
            pagemap,
            huge_pages: HugePages::default(),
            console,
        })
    }

    /// Faults in huge pages for a clone's hottest RAM, unless this host has a cheaper way.
    pub fn prepare(&mut self, huge_pages: u8) -> Result<(), HostError> {
        if huge_pages > 0 && !self.vcpu.can_pre_fault() {
            self.huge_pages = HugePages::new(huge_pages).to("fault in huge pages")?;
        }
        Ok(())
    }
}
