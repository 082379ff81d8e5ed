//! What a function may do.

use std::fmt;

use crate::Error;
use crate::layout::right;

/// One thing that a function may do.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
#[repr(u32)]
pub enum Right {
    /// To see the packets that come from the network.
    RxNet = right::RX_NET,
    /// To see those that come from the VM.
    RxVm = right::RX_VM,
    /// To send its own to the VM.
    TxVm = right::TX_VM,
    /// To send its own to the network.
    TxNet = right::TX_NET,
    /// To change those on their way to the VM.
    XformVm = right::XFORM_VM,
    /// To change those on their way to the network.
    XformNet = right::XFORM_NET,
    /// To drop those on their way to the VM.
    FilterVm = right::FILTER_VM,
    /// To drop those on their way to the network.
    FilterNet = right::FILTER_NET,
    /// To stop and resume the VM.
    VmStatus = right::VM_STATUS,
}

/// All that a function may do. They do not change while it runs.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Rights(pub(crate) u32);

impl Rights {
    /// Whether `right` is one of them.
    #[inline]
    pub fn has(self, right: Right) -> bool {
        self.0 & right as u32 != 0
    }

    /// Fails with [`Error::Lacks`] unless it is.
    #[inline]
    pub fn require(self, right: Right) -> Result<(), Error> {
        if self.has(right) { Ok(()) } else { Err(Error::Lacks(right)) }
    }
}

impl fmt::Display for Right {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::RxNet => "rx-net",
            Self::RxVm => "rx-vm",
            Self::TxVm => "tx-vm",
            Self::TxNet => "tx-net",
            Self::XformVm => "xform-vm",
            Self::XformNet => "xform-net",
            Self::FilterVm => "filter-vm",
            Self::FilterNet => "filter-net",
            Self::VmStatus => "vm-status",
        })
    }
}
