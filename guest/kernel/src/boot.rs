//! What the VMM tells a kernel, by Linux's 64-bit boot protocol.

use core::ffi::CStr;
use core::ops::Range;

use crate::layout::pointer;

/// Offsets in the zero page.
const MAP_ENTRIES: u64 = 0x1e8;
const COMMAND_LINE: u64 = 0x228;
const MAP: u64 = 0x2d0;

const MAP_ENTRY_SIZE: u64 = 20;
const USABLE: u32 = 1;

pub struct Parameters(u64);

impl Parameters {
    pub fn at(zero_page: u64) -> Self {
        Self(zero_page)
    }

    fn read<T: Copy>(&self, offset: u64) -> T {
        // SAFETY: the zero page lies in the first MiB, which the stub maps and nothing reuses,
        // and every caller reads an integer.
        unsafe { pointer::<T>(self.0 + offset).read_unaligned() }
    }

    pub fn ram(&self) -> impl Iterator<Item = Range<u64>> {
        let entries =
            (0..self.read::<u8>(MAP_ENTRIES).into()).map(|n: u64| MAP + n * MAP_ENTRY_SIZE);
        entries.filter(|entry| self.read::<u32>(entry + 16) == USABLE).map(|entry| {
            let start: u64 = self.read(entry);
            start..start + self.read::<u64>(entry + 8)
        })
    }

    pub fn command_line(&self) -> &'static str {
        // SAFETY: the VMM put a terminated string in the first MiB, which nothing reuses.
        let line = unsafe { CStr::from_ptr(pointer(self.read::<u32>(COMMAND_LINE).into())) };
        line.to_str().unwrap_or_default()
    }
}
