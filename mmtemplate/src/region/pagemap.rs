//! Asking the kernel which pages are mapped, and which are this process's own.

use std::fs::File;
use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::fs::FileExt;

use rustix::mm::Advice;

use super::mapping::Mapping;
use crate::{PAGE_SIZE, PageSet, bytes};

const IS_FILE: u64 = 1 << 2;
const IS_PRESENT: u64 = 1 << 3;
const IS_SWAPPED: u64 = 1 << 4;
const IS_ZERO_PAGE: u64 = 1 << 5;

const ENTRY_FILE: u64 = 1 << 61;
const ENTRY_SWAPPED: u64 = 1 << 62;
const ENTRY_PRESENT: u64 = 1 << 63;

/// `struct pm_scan_arg`.
#[repr(C)]
#[derive(Default)]
struct ScanRequest {
    size: u64,
    flags: u64,
    start: u64,
    end: u64,
    walk_end: u64,
    vec: u64,
    vec_len: u64,
    max_pages: u64,
    category_inverted: u64,
    category_mask: u64,
    category_anyof_mask: u64,
    return_mask: u64,
}

const _: () = assert!(size_of::<ScanRequest>() == 96);

/// Pages that are mapped.
#[derive(Default)]
pub(super) struct Found {
    pub pages: PageSet,
    /// Those that are the host's one page of zeros. Without scanning, they are among the others.
    pub zeros: PageSet,
}

/// This process's page tables.
#[derive(Debug)]
pub struct Pagemap {
    file: File,
    /// Linux 6.7 can skip empty tables and answer in runs. Before it, we read an entry a page.
    can_scan: bool,
}

impl Pagemap {
    /// The one request that is made of it, `PAGEMAP_SCAN`.
    pub const SCAN: libc::Ioctl = libc::_IOWR::<ScanRequest>(b'f' as u32, 16);

    /// Opens `/proc/self/pagemap`.
    pub fn open() -> io::Result<Self> {
        File::open("/proc/self/pagemap").and_then(Self::new)
    }

    /// Takes that file from whoever opened it for a process whose jail has no `/proc`.
    /// Another process's would make snapshots and rewinds silently miss pages, so it is tried out.
    pub fn new(file: File) -> io::Result<Self> {
        let pagemap = Self { file, can_scan: false };
        let pagemap = Self { can_scan: pagemap.scan(0, 1, 0).is_ok(), ..pagemap };
        let probe = Mapping::zeros(2)?;
        let written = PageSet::from_iter([1]);
        probe.advise(&written, Advice::LinuxPopulateWrite)?;
        if pagemap.anonymous(probe.page(0).addr(), 2)?.pages != written {
            return Err(io::Error::other("it is not this process's"));
        }
        Ok(pagemap)
    }

    pub(super) fn mapped(&self, start: usize, pages: u32) -> io::Result<PageSet> {
        self.find(start, pages, 0, 0).map(|found| found.pages.union(&found.zeros))
    }

    /// The pages that are mapped, and are no file's.
    pub(super) fn anonymous(&self, start: usize, pages: u32) -> io::Result<Found> {
        self.find(start, pages, IS_FILE, ENTRY_FILE)
    }

    fn find(&self, start: usize, pages: u32, unless: u64, unless_entry: u64) -> io::Result<Found> {
        if self.can_scan {
            return self.scan(start, pages, unless);
        }
        self.read(start, pages, unless_entry).map(|pages| Found { pages, ..Found::default() })
    }

    fn scan(&self, start: usize, pages: u32, except: u64) -> io::Result<Found> {
        let number = |address: u64| ((address - start as u64) / PAGE_SIZE as u64) as u32;
        // Each is a `struct page_region`: start, end, categories.
        let mut runs = [[0u64; 3]; 512];
        let mut request = ScanRequest {
            size: size_of::<ScanRequest>() as u64,
            start: start as u64,
            end: (start + bytes(pages)) as u64,
            vec_len: runs.len() as u64,
            category_inverted: except,
            category_mask: except,
            category_anyof_mask: IS_PRESENT | IS_SWAPPED,
            return_mask: IS_ZERO_PAGE,
            ..ScanRequest::default()
        };
        let mut found = Found::default();
        while request.start < request.end {
            request.vec = runs.as_mut_ptr().expose_provenance() as u64;
            // SAFETY: the kernel writes only the request, and at most `vec_len` runs at `vec`.
            let count = unsafe { libc::ioctl(self.file.as_raw_fd(), Self::SCAN, &mut request) };
            let count = usize::try_from(count).map_err(|_| io::Error::last_os_error())?;
            for &[first, end, categories] in &runs[..count] {
                let set = if categories == 0 { &mut found.pages } else { &mut found.zeros };
                set.push(number(first)..number(end));
            }
            request.start = request.walk_end;
        }
        Ok(found)
    }

    fn read(&self, start: usize, pages: u32, except: u64) -> io::Result<PageSet> {
        const BATCH: u32 = 4096;
        let mut buffer = [[0; size_of::<u64>()]; BATCH as usize];
        let mut found = PageSet::default();
        for first in (0..pages).step_by(BATCH as usize) {
            let entries = &mut buffer[..BATCH.min(pages - first) as usize];
            let offset = (start / PAGE_SIZE + first as usize) * size_of::<u64>();
            self.file.read_exact_at(entries.as_flattened_mut(), offset as u64)?;
            for (page, entry) in (first..).zip(entries.iter().copied().map(u64::from_ne_bytes)) {
                if entry & (ENTRY_PRESENT | ENTRY_SWAPPED) != 0 && entry & except == 0 {
                    found.push(page..page + 1);
                }
            }
        }
        Ok(found)
    }
}

#[cfg(test)]
mod tests {
    use std::process::{Command, Stdio};

    use super::*;
    use crate::Region;

    #[test]
    fn the_map_of_another_process_is_refused() {
        let mut other = Command::new("cat").stdin(Stdio::piped()).spawn().unwrap();
        // Until it has an address space of its own, its map is ours.
        let is_refused =
            |_| Pagemap::new(File::open(format!("/proc/{}/pagemap", other.id())).unwrap()).is_err();
        assert!((0..100_000).any(is_refused));
        other.wait().unwrap();
    }

    #[test]
    fn scanning_and_reading_find_the_same_scattered_pages() {
        let region = Region::reserve(10_000).unwrap();
        let written: PageSet = (0..10_000).step_by(7).collect();
        for page in written.pages() {
            // SAFETY: the page is in the region, which only this thread uses.
            unsafe { region.as_ptr().add(bytes(page)).write_volatile(1) };
        }
        let best = Pagemap::open().unwrap();
        let oldest = Pagemap { can_scan: false, ..Pagemap::open().unwrap() };
        assert_eq!(region.private_pages(&best).unwrap(), written);
        assert_eq!(region.private_pages(&oldest).unwrap(), written);
    }
}
