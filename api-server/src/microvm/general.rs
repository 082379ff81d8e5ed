//! What general VMs share with functions: the sandboxes, the pools, the kernel and the policy.

use std::fs::File;
use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;

use quickmatch_gateway::Policy;
use quickmatch_mmtemplate::Stored;
use quickmatch_protocol::{self as protocol, Request};

use super::{IMAGE_MAPPINGS, MicroVms, Sandbox, Size, intern};

impl MicroVms {
    /// Gives `vm` to a sandbox, which will report that it is running.
    pub(crate) async fn start(
        &self,
        vm: protocol::MicroVm<BorrowedFd<'_>>,
        size: Size,
    ) -> io::Result<Sandbox> {
        self.stock.assign(Request::Start(vm), size).await
    }

    pub(crate) fn unikernel(&self) -> BorrowedFd<'_> {
        self.kernel.as_fd()
    }

    /// The operator's rules that name no function.
    pub(crate) fn policy(&self) -> Arc<Policy> {
        self.egress.policy(None)
    }

    pub(crate) async fn pool_ram(&self, domain: &str, ram: File) -> io::Result<Arc<Stored>> {
        intern(&self.pools.domain(domain), ram, self.tuning.ram_mappings).await
    }

    pub(crate) async fn pool_code(&self, domain: &str, image: File) -> io::Result<Arc<Stored>> {
        intern(&self.pools.domain(domain), image, IMAGE_MAPPINGS).await
    }

    /// A runtime that a template kept. It shares its pages with the same image by any other name.
    pub(crate) async fn pool_kept_runtime(&self, image: File) -> io::Result<Arc<Stored>> {
        intern(&self.pools.public(), image, 1).await
    }
}
