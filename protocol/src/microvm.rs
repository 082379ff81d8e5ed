//! A general microVM: any kernel, on several vCPUs, with a disk, a network and a console.
//!
//! ```text
//! server                VMM
//!  Start    ────────▶   Running
//!  Pause    ────────▶   Frozen
//!  Save     ────────▶   Saved
//!  Resume   ────────▶   Running
//! ```

use std::io;

use serde::{Deserialize, Serialize};

use crate::{Memory, WorkingSet};

/// A VM to start. A clone must be given the same kinds of device as its template had.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct MicroVm<F> {
    /// Where its memory and its CPUs' state come from.
    pub origin: Origin<F>,
    /// Its root disk, which Linux calls `/dev/vda`.
    pub disk: Option<Disk<F>>,
    /// A `SOCK_SEQPACKET` socket for its network card. Each packet is one Ethernet frame of at most
    /// 1,514 bytes, with its checksums. The card's address is [`GUEST_MAC`].
    pub frames: Option<F>,
    /// A listening Unix stream socket, on which the host dials the guest as it would Firecracker's.
    /// The guest cannot dial out.
    pub vsock: F,
    /// A stream socket for its serial port, in both directions. Output that finds it full is lost.
    pub console: F,
}

/// The Ethernet address of every guest.
pub const GUEST_MAC: [u8; 6] = [0x06, 0, 0, 0, 0, 2];

/// How a VM begins.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Origin<F> {
    /// By booting.
    Kernel {
        /// An ELF or a bzImage. The positions of these files are not used.
        kernel: F,
        /// Its initial RAM disk.
        initrd: Option<F>,
        /// Its command line, to which the VMM adds `pci=off`, the devices and any `root=`.
        cmdline: String,
        /// From 1 to 32.
        vcpus: u8,
        /// The size of RAM, at most 11 GiB.
        ram_mib: u32,
        /// One read-only pmem device for each region, in order.
        images: Memory<F>,
    },
    /// As a clone, whose clock is set forward and which is told of its new generation.
    Template {
        /// RAM as the first region, then the images that the template was booted with.
        memory: Memory<F>,
        /// The file that [`Saving::state`] was.
        state: F,
        /// What to do about the pages that a clone uses.
        working_set: WorkingSet<F>,
    },
}

/// A disk in layers, of which a VM writes only the last.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Disk<F> {
    /// The raw image, read-only. It gives the disk its size.
    pub base: F,
    /// The file that [`Saving::disk`] was, read-only.
    pub inherited: Option<F>,
    /// An empty file, open for reading and writing. It grows to the disk's size, with holes.
    pub own: F,
}

/// Empty files, open for writing, that are to hold a paused VM.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Saving<F> {
    /// Versioned CPU and device state.
    pub state: F,
    /// All of RAM, with holes for zeros.
    pub ram: F,
    /// All that differs from the base disk. It must be given if the VM has a disk.
    pub disk: Option<F>,
}

impl<F> MicroVm<F> {
    pub(crate) fn map<G>(
        self,
        convert: &mut impl FnMut(F) -> io::Result<G>,
    ) -> io::Result<MicroVm<G>> {
        Ok(MicroVm {
            origin: self.origin.map(convert)?,
            disk: self.disk.map(|disk| disk.map(convert)).transpose()?,
            frames: self.frames.map(&mut *convert).transpose()?,
            vsock: convert(self.vsock)?,
            console: convert(self.console)?,
        })
    }
}

impl<F> Origin<F> {
    fn map<G>(self, convert: &mut impl FnMut(F) -> io::Result<G>) -> io::Result<Origin<G>> {
        Ok(match self {
            Self::Kernel { kernel, initrd, cmdline, vcpus, ram_mib, images } => Origin::Kernel {
                kernel: convert(kernel)?,
                initrd: initrd.map(&mut *convert).transpose()?,
                cmdline,
                vcpus,
                ram_mib,
                images: images.map(convert)?,
            },
            Self::Template { memory, state, working_set } => Origin::Template {
                memory: memory.map(convert)?,
                state: convert(state)?,
                working_set: working_set.map(convert)?,
            },
        })
    }
}

impl<F> Disk<F> {
    fn map<G>(self, convert: &mut impl FnMut(F) -> io::Result<G>) -> io::Result<Disk<G>> {
        Ok(Disk {
            base: convert(self.base)?,
            inherited: self.inherited.map(&mut *convert).transpose()?,
            own: convert(self.own)?,
        })
    }
}

impl<F> Saving<F> {
    pub(crate) fn map<G>(
        self,
        convert: &mut impl FnMut(F) -> io::Result<G>,
    ) -> io::Result<Saving<G>> {
        Ok(Saving {
            state: convert(self.state)?,
            ram: convert(self.ram)?,
            disk: self.disk.map(convert).transpose()?,
        })
    }
}
