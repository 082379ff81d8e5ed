//! Guest memory: regions of this process's addresses, and the slots through which KVM sees them.

#![allow(unsafe_code)]

mod image;
mod lone;
mod paged;
mod tether;
mod working_set;

use std::io;
use std::num::NonZero;
use std::ops::Range;
use std::os::fd::OwnedFd;
use std::sync::Arc;

use quickmatch_mmtemplate::{
    AttachError, HugePages, Layout, MAX_WIRE_BYTES, PageSet, Region, Wire, WorkingSet,
};
use quickmatch_protocol::{self as protocol, blob};
use rustix::mm::MprotectFlags;
use vm_memory::bitmap::AtomicBitmap;
use vm_memory::mmap::MmapRegionBuilder;
use vm_memory::{GuestAddress, GuestMemoryMmap, GuestRegionMmap};

pub use self::image::{discard, write_ram};
pub use self::lone::{Backing, HugePageUse, MappedFile, Plan};
pub use self::paged::PageServer;
pub use self::working_set::{Learner, prepopulate, read_working_set};
use crate::host::{Attempt, HostError};
use crate::kvm::{Slot, Vm};
use crate::map::{self, MAX_IMAGES, MIB, PAGE, PMEM_ALIGN, PMEM_START, PMEM_STRIDE, RAM_SIZES};

/// RAM, as devices reach it. It must not outlive the [`Memory`] that gave it. Where
/// writes are tracked, its bitmaps hold the pages that differ from the last snapshot.
pub type Ram = GuestMemoryMmap<Option<AtomicBitmap>>;

/// A pmem file, as other devices reach it: a guest may give one a buffer that it has mapped from
/// there. It must not outlive that mapping.
#[derive(Clone)]
pub struct Window {
    pub memory: Ram,
    pub is_writable: bool,
}

impl Window {
    /// The start of `region`, which the guest sees at `addresses`.
    fn new(region: &Region, addresses: Range<u64>, is_writable: bool) -> Result<Self, HostError> {
        let piece = piece(region, 0..addresses.end - addresses.start, addresses.start, false);
        Ok(Self { memory: join([piece].into_iter())?, is_writable })
    }
}

/// How much of RAM, of the runtime image and of the code image has a slot before a function is
/// known. Slots cost about 2.5 KiB of kernel memory for each MiB, used or not.
const PREPARED: [u64; 3] = [quickmatch_abi::ram_mib(128) as u64 * MIB, 128 * MIB, 8 * MIB];

/// Why a guest cannot have the memory that was asked for.
#[derive(Debug, thiserror::Error)]
pub enum MemoryError {
    #[error("{0} bytes of RAM is not from 2 MiB to 11 GiB")]
    RamSize(u64),
    #[error("{0} images are over the limit of {MAX_IMAGES}")]
    TooManyImages(usize),
    #[error(transparent)]
    Attach(#[from] AttachError),
    #[error(transparent)]
    Host(#[from] HostError),
}

/// Addresses for regions, with slots over the part that a usual function needs.
pub struct Reservation {
    regions: Vec<Region>,
    /// For each region, its slots in order, each with the offset at which it ends.
    slots: Vec<Vec<(Slot, u64)>>,
}

/// RAM as region 0, then the images.
#[derive(Clone)]
pub struct Memory {
    /// Its regions, and any that an earlier guest had.
    reservation: Arc<Reservation>,
    /// How many of the regions the guest is told of.
    count: usize,
    ram: Ram,
    /// A slot for each piece of RAM, if writes are tracked.
    logged: Vec<Slot>,
}

impl Reservation {
    /// If the template is `known` already, its slots are made now, when that is quickest.
    pub fn new(vm: &mut Vm, known: Option<&protocol::Memory<OwnedFd>>) -> Result<Self, HostError> {
        let regions = (0..PREPARED.len()).map(reserve).collect::<Result<Vec<_>, _>>()?;
        let mut reservation = Self { regions, slots: vec![Vec::new(); PREPARED.len()] };
        let known = known.and_then(|memory| layouts(memory).ok()).unwrap_or_default();
        for (index, usual) in PREPARED.into_iter().enumerate() {
            let pages = known
                .get(index)
                .map(|it| it.pages)
                .filter(|&it| it <= reservation.regions[index].pages());
            reservation.fit(vm, index, pages.map_or(usual, |pages| u64::from(pages) * PAGE))?;
        }
        Ok(reservation)
    }

    /// Memory for a new guest: `images`, and zeros.
    pub fn boot(
        self,
        vm: &mut Vm,
        ram_size: u64,
        images: protocol::Memory<OwnedFd>,
    ) -> Result<Memory, MemoryError> {
        let pages = u32::try_from(ram_size / PAGE).or(Err(MemoryError::RamSize(ram_size)))?;
        let mut layouts = layouts(&images)?;
        layouts.insert(0, Layout { pages, extents: Vec::new() });
        let (memory, _) = self.fill(vm, layouts, images.segments, None)?;
        // A guest fills its RAM in order, and KVM maps ahead only pages that the host has backed.
        memory.regions()[0].prefer_huge_pages();
        Ok(memory)
    }

    /// Memory for a clone. Also gives the pages of RAM that were copied onto `hot`'s huge pages.
    pub fn attach(
        self,
        vm: &mut Vm,
        template: protocol::Memory<OwnedFd>,
        hot: Option<(&WorkingSet, HugePages)>,
    ) -> Result<(Memory, PageSet), MemoryError> {
        self.fill(vm, layouts(&template)?, template.segments, hot)
    }

    fn fill(
        mut self,
        vm: &mut Vm,
        layouts: Vec<Layout>,
        segments: Vec<OwnedFd>,
        mut hot: Option<(&WorkingSet, HugePages)>,
    ) -> Result<(Memory, PageSet), MemoryError> {
        let ram_size = layouts.first().map_or(0, |ram| u64::from(ram.pages) * PAGE);
        if !RAM_SIZES.contains(&ram_size) {
            return Err(MemoryError::RamSize(ram_size));
        }
        let count = layouts.len();
        if count - 1 > MAX_IMAGES {
            return Err(MemoryError::TooManyImages(count - 1));
        }
        let segments = Arc::from(segments);
        let mut copied = PageSet::default();
        // An unused reservation must stay, under its slot, so it becomes an image of no pages.
        let layouts = layouts.into_iter().chain(std::iter::repeat(Layout::default()));
        for (index, layout) in layouts.take(count.max(self.regions.len())).enumerate() {
            if index == self.regions.len() {
                self.regions.push(reserve(index)?);
                self.slots.push(Vec::new());
            }
            let region = &mut self.regions[index];
            let copies = region.attach_hot(layout, Arc::clone(&segments), hot.take())?;
            let len = size(region);
            if index == 0 {
                copied = copies;
            } else {
                protect(region, len)?;
            }
            self.fit(vm, index, len)?;
        }
        let ram = describe(&self.regions[0], false)?;
        Ok((Memory { reservation: self.into(), count, ram, logged: Vec::new() }, copied))
    }

    /// Gives slots to the first `len` bytes of a region.
    fn fit(&mut self, vm: &mut Vm, index: usize, len: u64) -> Result<(), HostError> {
        let slots = &mut self.slots[index];
        // A slot longer than RAM would be memory that no rewind reaches.
        while let Some((slot, _)) = slots.pop_if(|(_, end)| index == 0 && *end > len) {
            vm.remove(slot)?;
        }
        let shown = slots.last().map_or(0, |&(_, end)| end);
        // Only RAM has a hole, but to split an image's slot there does no harm.
        for piece in
            map::ram_pieces(shown..if index == 0 { len } else { len.next_multiple_of(PMEM_ALIGN) })
        {
            slots.push((show(vm, &self.regions, index, piece.clone(), 0)?, piece.end));
        }
        Ok(())
    }
}

impl Memory {
    /// RAM, then each image.
    pub fn regions(&self) -> &[Region] {
        &self.reservation.regions[..self.count]
    }

    /// Takes its slots from KVM, which frees all that it holds for them, or gives them back.
    pub fn set_shown(&self, vm: &Vm, is_shown: bool) -> Result<(), HostError> {
        self.reservation
            .slots
            .iter()
            .flatten()
            .try_for_each(|&(slot, _)| vm.set_shown(slot, is_shown))
    }

    /// Unmaps all of it, and keeps its slots for the next guest. It must have no clone left.
    pub fn release(self) -> Result<Reservation, HostError> {
        let busy = Err(io::ErrorKind::ResourceBusy).to("release memory");
        let Some(mut reservation) = Arc::into_inner(self.reservation) else { return busy };
        for (index, region) in reservation.regions.iter_mut().enumerate() {
            let len = size(region);
            region.detach().to("release memory")?;
            if index > 0 {
                protect(region, len)?;
            }
        }
        Ok(reservation)
    }

    /// The size of each region, in bytes.
    pub fn sizes(&self) -> Vec<u64> {
        self.regions().iter().map(size).collect()
    }

    /// The addresses of each image, padded with zeros to the alignment that guests expect.
    pub fn images(&self) -> Vec<Range<u64>> {
        let images = self.regions().iter().enumerate().skip(1);
        let end = |region| size(region).next_multiple_of(PMEM_ALIGN);
        images.map(|(index, region)| address(index, 0)..address(index, end(region))).collect()
    }

    /// The images, for devices to read.
    pub fn windows(&self) -> Result<Vec<Window>, HostError> {
        let images = self.regions()[1..].iter().zip(self.images());
        let images = images.filter(|(_, addresses)| !addresses.is_empty());
        images.map(|(region, addresses)| Window::new(region, addresses, false)).collect()
    }

    pub fn ram(&self) -> &Ram {
        &self.ram
    }
}

fn describe(ram: &Region, tracked: bool) -> Result<Ram, HostError> {
    let pieces = map::ram_pieces(0..size(ram));
    join(pieces.map(|offsets| piece(ram, offsets.clone(), address(0, offsets.start), tracked)))
}

type Piece = GuestRegionMmap<Option<AtomicBitmap>>;

/// The bytes at `offsets` of a region's reservation, which the guest sees from `address` on.
fn piece(region: &Region, offsets: Range<u64>, address: u64, tracked: bool) -> Option<Piece> {
    let start = region.as_ptr().wrapping_add(offsets.start as usize);
    let (len, page) = ((offsets.end - offsets.start) as usize, NonZero::new(PAGE as usize)?);
    let bitmap = tracked.then(|| AtomicBitmap::new(len, page));
    let builder = MmapRegionBuilder::new_with_bitmap(len, bitmap);
    // SAFETY: the piece lies in the reservation, and a machine drops its memory after its devices.
    let mapping = unsafe { builder.with_raw_mmap_pointer(start) }.build().ok()?;
    GuestRegionMmap::new(mapping, GuestAddress(address))
}

fn join(pieces: impl Iterator<Item = Option<Piece>>) -> Result<Ram, HostError> {
    (pieces.collect::<Option<_>>().and_then(|pieces| Ram::from_regions(pieces).ok()))
        .ok_or(io::ErrorKind::InvalidInput)
        .to("describe the guest's memory")
}

/// The guest-physical address of the byte at `offset` in a region.
pub fn address(region: usize, offset: u64) -> u64 {
    match region.checked_sub(1) {
        None => map::ram_address(offset),
        Some(image) => PMEM_START + image as u64 * PMEM_STRIDE + offset,
    }
}

fn size(region: &Region) -> u64 {
    u64::from(region.pages()) * PAGE
}

fn layouts(memory: &protocol::Memory<OwnedFd>) -> Result<Vec<Layout>, HostError> {
    let bytes = blob::read(&memory.layout, MAX_WIRE_BYTES);
    bytes.and_then(|bytes| Wire::decode(&bytes)).to("read the memory layout")
}

fn reserve(index: usize) -> Result<Region, HostError> {
    let len = if index == 0 { *RAM_SIZES.end() } else { PMEM_STRIDE };
    let region = Region::reserve((len / PAGE) as u32).to("reserve addresses")?;
    if index > 0 {
        protect(&region, len)?;
    }
    Ok(region)
}

/// Images are guarded by the host's page tables, so a write stops the VM and copies no page.
fn protect(region: &Region, len: u64) -> Result<(), HostError> {
    // SAFETY: the bytes lie in the region's reservation, and the VMM never writes to an image.
    unsafe { rustix::mm::mprotect(region.as_ptr().cast(), len as usize, MprotectFlags::READ) }
        .to("protect an image")
}

/// Adds a slot for `offsets` of a region. They lie in its reservation, on one side of the hole.
fn show(
    vm: &mut Vm,
    regions: &[Region],
    index: usize,
    offsets: Range<u64>,
    flags: u32,
) -> Result<Slot, HostError> {
    let start = regions[index].as_ptr().wrapping_add(offsets.start as usize);
    let first = address(index, offsets.start);
    // SAFETY: regions keep their addresses, and are dropped only when no vCPU will run again.
    unsafe { vm.add(first..first + (offsets.end - offsets.start), start, flags) }
}
