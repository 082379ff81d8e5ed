//! An owned range of addresses, and the system calls on it.

use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::fd::{AsRawFd, OwnedFd};
use std::ptr::null_mut;

use rustix::mm::{self, Advice, MapFlags, MremapFlags, ProtFlags};

use crate::{Extent, HUGE_PAGES, PAGE_SIZE, PageSet, bytes};

/// Names the calling thread to `process_madvise`, from Linux 6.15.
const PIDFD_SELF: libc::c_int = -10000;

const PRIVATE: MapFlags = MapFlags::PRIVATE.union(MapFlags::NORESERVE);
const WRITABLE: ProtFlags = ProtFlags::READ.union(ProtFlags::WRITE);

/// Pages that are unmapped on drop. They are reached only through raw pointers.
#[derive(Debug)]
pub(super) struct Mapping {
    start: *mut u8,
    pages: u32,
}

// SAFETY: the addresses belong to the process, not to a thread.
unsafe impl Send for Mapping {}
// SAFETY: the methods make system calls and compute pointers. None touches the bytes.
unsafe impl Sync for Mapping {}

impl Mapping {
    /// Writable zero pages, aligned so that they can be or can map huge ones.
    pub fn zeros(pages: u32) -> io::Result<Self> {
        let padded = pages + HUGE_PAGES;
        // SAFETY: the kernel picks unused addresses.
        let start = unsafe { mm::mmap_anonymous(null_mut(), bytes(padded), WRITABLE, PRIVATE)? };
        let mut all = Self { start: start.cast(), pages: padded };
        all.split_off((all.start.align_offset(bytes(HUGE_PAGES)) / PAGE_SIZE) as u32);
        let zeros = all.split_off(pages);
        // One write must not make 512 pages private. This fails only where there are no huge pages.
        // SAFETY: the advice changes no byte.
        let _ = unsafe { mm::madvise(zeros.start.cast(), bytes(pages), Advice::LinuxNoHugepage) };
        Ok(zeros)
    }

    /// Takes the first `pages`, as a mapping of their own.
    pub fn split_off(&mut self, pages: u32) -> Self {
        let head = Self { start: self.span(0, pages).iov_base.cast(), pages };
        (self.start, self.pages) = (self.start.wrapping_add(bytes(pages)), self.pages - pages);
        head
    }

    /// Moves `other` here, in place of the pages from `page`.
    pub fn adopt(&self, page: u32, other: Self) -> io::Result<()> {
        let libc::iovec { iov_base: to, iov_len: len } = self.span(page, other.pages);
        // SAFETY: both ranges are owned, and there are no references into either.
        unsafe { mm::mremap_fixed(other.start.cast(), len, len, MremapFlags::MAYMOVE, to)? };
        // Its addresses are no longer its own to unmap.
        std::mem::forget(other);
        Ok(())
    }

    /// Moves `pages`, which one call to [`Self::adopt`] put here, out again. They are left as zeros.
    pub fn surrender(&self, pages: Range<u32>) -> io::Result<Self> {
        let (other, from) = (
            Self::zeros(pages.end - pages.start)?,
            self.span(pages.start, pages.end - pages.start),
        );
        let (flags, len) = (MremapFlags::MAYMOVE | MremapFlags::DONTUNMAP, from.iov_len);
        // SAFETY: both ranges are owned and stay mapped, and there are no references into either.
        unsafe { mm::mremap_fixed(from.iov_base, len, len, flags, other.start.cast())? };
        Ok(other)
    }

    /// The bytes of one that is writable, and that no guest is shown.
    pub fn as_mut_slice(&mut self) -> &mut [u8] {
        // SAFETY: the pages are this mapping's, which is borrowed exclusively.
        unsafe { std::slice::from_raw_parts_mut(self.start, bytes(self.pages)) }
    }

    /// Replaces `pages` with zeros.
    pub fn clear(&self, pages: Range<u32>) -> io::Result<()> {
        let libc::iovec { iov_base: start, iov_len: len } =
            self.span(pages.start, pages.end - pages.start);
        if len > 0 {
            // SAFETY: the span lies in this mapping, into which there are no references.
            unsafe { mm::mmap_anonymous(start, len, WRITABLE, PRIVATE | MapFlags::FIXED)? };
            // As in `zeros`.
            let _ = self.advise(&pages.into(), Advice::LinuxNoHugepage);
        }
        Ok(())
    }

    /// Copies the pages of `extent` from `file`, to `page` and those after it.
    pub fn read(&mut self, page: u32, extent: &Extent, file: &OwnedFd) -> io::Result<()> {
        let mut rest = &mut self.as_mut_slice()[bytes(page)..][..bytes(extent.pages)];
        let mut offset = bytes(extent.offset) as u64;
        // The file may end within the last page, whose rest stays zero.
        while !rest.is_empty()
            && let read @ 1.. = rustix::io::pread(file, &mut *rest, offset)?
        {
            (rest, offset) = (&mut rest[read..], offset + read as u64);
        }
        Ok(())
    }

    /// Copies `pages` to the same place in `file`.
    pub fn write(&self, pages: &Range<u32>, file: &File) -> io::Result<()> {
        let span = self.span(pages.start, pages.end - pages.start);
        let mut done = 0;
        while done < span.iov_len {
            let (rest, offset) = (span.iov_base.wrapping_add(done), bytes(pages.start) + done);
            // SAFETY: the kernel only reads, and only what is left of `span`.
            match unsafe { libc::pwrite(file.as_raw_fd(), rest, span.iov_len - done, offset as _) }
            {
                written @ 1.. => done += written as usize,
                0 => return Err(io::ErrorKind::WriteZero.into()),
                _ => return Err(io::Error::last_os_error()),
            }
        }
        Ok(())
    }

    /// Asks the host to hold these pages, or the file that they map, in huge pages.
    pub fn collapse(&self) -> io::Result<()> {
        // SAFETY: the advice changes no byte.
        match unsafe { libc::madvise(self.start.cast(), bytes(self.pages), libc::MADV_COLLAPSE) } {
            0 => Ok(()),
            _ => Err(io::Error::last_os_error()),
        }
    }

    /// The first `pages` of a file, read-only.
    pub fn view(file: &OwnedFd, pages: u32) -> io::Result<Self> {
        if pages == 0 {
            return Ok(Self { start: null_mut(), pages });
        }
        // SAFETY: the kernel picks unused addresses.
        let start =
            unsafe { mm::mmap(null_mut(), bytes(pages), ProtFlags::READ, PRIVATE, file, 0)? };
        Ok(Self { start: start.cast(), pages })
    }

    /// The first `pages` of a file, to be written in place.
    pub fn shared(file: &File, pages: u32) -> io::Result<Self> {
        // SAFETY: the kernel picks unused addresses.
        let start =
            unsafe { mm::mmap(null_mut(), bytes(pages), WRITABLE, MapFlags::SHARED, file, 0)? };
        Ok(Self { start: start.cast(), pages })
    }

    /// Replaces some pages with those of `file`, copy-on-write.
    pub fn overlay(&self, extent: &Extent, file: &OwnedFd) -> io::Result<()> {
        let span = self.span(extent.page, extent.pages);
        let (flags, offset) = (PRIVATE | MapFlags::FIXED, bytes(extent.offset) as u64);
        // SAFETY: `span` lies in this mapping, into which there are no references.
        unsafe { mm::mmap(span.iov_base, span.iov_len, WRITABLE, flags, file, offset)? };
        Ok(())
    }

    /// Replaces all pages with zeros from hugetlbfs.
    pub fn use_hugetlb(&mut self) -> io::Result<()> {
        let flags = PRIVATE | MapFlags::FIXED | MapFlags::HUGETLB | MapFlags::HUGE_2MB;
        // SAFETY: the addresses are this mapping's, and there are no references into it.
        unsafe { mm::mmap_anonymous(self.start.cast(), bytes(self.pages), WRITABLE, flags)? };
        Ok(())
    }

    pub fn start(&self) -> *mut u8 {
        self.start
    }

    pub fn pages(&self) -> u32 {
        self.pages
    }

    /// The address of a page. Panics unless the mapping has it.
    pub fn page(&self, number: u32) -> *mut u8 {
        self.span(number, 1).iov_base.cast()
    }

    /// Those of `pages` from `page` on. Panics unless the mapping has them.
    pub fn addresses(&self, page: u32, pages: u32) -> Range<u64> {
        let start = self.span(page, pages).iov_base.addr() as u64;
        start..start + bytes(pages) as u64
    }

    /// Applies `advice` to each run: many in one call where the kernel can, else one by one.
    pub fn advise(&self, pages: &PageSet, advice: Advice) -> io::Result<()> {
        let spans = pages.runs().iter().map(|run| self.span(run.start, run.end - run.start));
        for batch in Vec::from_iter(spans).chunks(libc::UIO_MAXIOV as usize) {
            let (list, count, code) = (batch.as_ptr(), batch.len(), advice as libc::c_int);
            // SAFETY: the spans lie in this mapping, into which there are no references.
            let done = unsafe {
                libc::syscall(libc::SYS_process_madvise, PIDFD_SELF, list, count, code, 0)
            };
            if usize::try_from(done) == Ok(batch.iter().map(|span| span.iov_len).sum()) {
                continue;
            }
            for span in batch {
                // SAFETY: as for the whole batch.
                unsafe { mm::madvise(span.iov_base, span.iov_len, advice)? };
            }
        }
        Ok(())
    }

    fn span(&self, page: u32, pages: u32) -> libc::iovec {
        assert!(page <= self.pages && pages <= self.pages - page, "pages outside their mapping");
        libc::iovec { iov_base: self.start.wrapping_add(bytes(page)).cast(), iov_len: bytes(pages) }
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        if self.pages > 0 {
            // SAFETY: this value owns the addresses, and pointers into them end with it.
            let _ = unsafe { mm::munmap(self.start.cast(), bytes(self.pages)) };
        }
    }
}

/// How many pages of `file` can be mapped and touched. The last may be partial.
pub(super) fn file_pages(file: &OwnedFd) -> io::Result<u64> {
    let size = u64::try_from(rustix::fs::fstat(file)?.st_size).unwrap_or(0);
    Ok(size.div_ceil(PAGE_SIZE as u64))
}
