//! RAM as a file, whole or as the pages that have changed.

use std::fs::File;
use std::io;

use quickmatch_mmtemplate::{PageSet, Pagemap};
use rustix::mm::Advice;
use vm_memory::bitmap::{AtomicBitmap, Bitmap};
use vm_memory::{GuestAddress, GuestMemoryBackend, GuestMemoryRegion, MmapRegion};

use super::{Memory, Ram, size};
use crate::host::HostError;
use crate::kvm::Vm;
use crate::map::{self, PAGE};

impl Memory {
    /// The pages that anyone has written since [`Self::mark_saved`], if writes are tracked. KVM
    /// forgets what it reports, so its log joins the devices', which outlives a failed snapshot.
    pub fn changed(&self, vm: &Vm) -> Result<Option<PageSet>, HostError> {
        let mut changed = Vec::new();
        for ((first, bitmap), &slot) in self.bitmaps().zip(&self.logged) {
            for (word, mut bits) in vm.take_dirty_log(slot)?.into_iter().enumerate() {
                while bits != 0 {
                    bitmap.set_bit(64 * word + bits.trailing_zeros() as usize);
                    bits &= bits - 1;
                }
            }
            let pages = (0..bitmap.len()).filter(|&page| bitmap.is_bit_set(page));
            changed.extend(pages.map(|page| first + page as u32));
        }
        Ok((!self.logged.is_empty()).then(|| changed.into_iter().collect()))
    }

    /// Notes that all that [`Self::changed`] gave is safe in a file.
    pub fn mark_saved(&self) {
        self.bitmaps().for_each(|(_, bitmap)| bitmap.reset());
    }

    /// Writes all of RAM to an empty `file`, with holes for zeros and for the `spare` pages.
    pub fn export(&self, pagemap: &Pagemap, spare: &PageSet, file: &File) -> io::Result<()> {
        write_ram(self, &self.regions()[0].occupied(pagemap)?.difference(spare), true, file)
    }

    /// The bitmap of each piece of RAM, with the number of its first page.
    fn bitmaps(&self) -> impl Iterator<Item = (u32, &AtomicBitmap)> {
        self.ram.iter().filter_map(|piece| {
            let first = (map::ram_offset(piece.start_addr().0) / PAGE) as u32;
            Some((first, MmapRegion::bitmap(piece).as_ref()?))
        })
    }
}

/// Makes `file` as long as RAM, and writes `pages` to it. If they are `all` that RAM holds, and the
/// file is new, zeros are left as holes. A file of the right length is never cut short, since it
/// may be a base to update or the very one that RAM maps.
pub fn write_ram(memory: &Memory, pages: &PageSet, all: bool, file: &File) -> io::Result<()> {
    let ram = &memory.regions()[0];
    let is_new = file.metadata()?.len() != size(ram);
    if is_new {
        file.set_len(0)?;
        file.set_len(size(ram))?;
    }
    if all && is_new { ram.store(&ram.nonzero(pages)?, file) } else { ram.store(pages, file) }
}

/// Gives the whole pages among `len` bytes back to the host. They then read as they first did.
pub fn discard(ram: &Ram, address: u64, len: u64) -> io::Result<()> {
    let start = address.checked_next_multiple_of(PAGE).ok_or(io::ErrorKind::InvalidInput)?;
    let len = (len.saturating_sub(start - address) / PAGE * PAGE) as usize;
    let pages = ram.get_slice(GuestAddress(start), len).map_err(io::Error::other)?;
    pages.bitmap().mark_dirty(0, len);
    // SAFETY: the pages lie in RAM, which is only ever reached by volatile copies.
    Ok(unsafe {
        rustix::mm::madvise(pages.ptr_guard_mut().as_ptr().cast(), len, Advice::LinuxDontNeed)
    }?)
}
