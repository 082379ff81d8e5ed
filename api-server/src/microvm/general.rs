//! What general VMs share with functions: the sandboxes and the kernel.

use std::io;
use std::os::fd::{AsFd, BorrowedFd};

use quickmatch_protocol::{self as protocol, Request};

use super::{MicroVms, Sandbox, Size};

impl MicroVms {
    /// Gives `vm` to a sandbox, which will report that it is running.
    pub(crate) async fn start(
        &self,
        vm: protocol::MicroVm<BorrowedFd<'_>>,
        size: Size,
    ) -> io::Result<Sandbox> {
        self.stock.assign(Request::Start(vm), size, None).await
    }

    pub(crate) fn unikernel(&self) -> BorrowedFd<'_> {
        self.kernel.as_fd()
    }
}
