//! Memory that another host may write at any time, and whose caches may not be coherent with ours.
//!
//! No reference to its bytes is ever made: they are copied, and the copy is checked.

#![allow(unsafe_code)]

use std::arch::asm;
use std::arch::x86_64::{__cpuid_count, _mm_clflush, _mm_mfence};
use std::fs::File;
use std::io;
use std::ops::Range;
use std::sync::LazyLock;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};

use memmap2::{MmapOptions, MmapRaw};

const CACHE_LINE: usize = 64;

/// Unlike `clflush`, it need not wait for one line before it starts on the next.
static HAS_CLFLUSHOPT: LazyLock<bool> = LazyLock::new(|| __cpuid_count(7, 0).ebx & 1 << 23 != 0);

/// A shared mapping. An access outside it is a bug, and panics.
pub struct Window {
    mapping: MmapRaw,
    is_writable: bool,
    /// Whether the kernel may hold its pages in a cache of its own.
    is_file: bool,
}

impl Window {
    /// Maps the first `len` bytes of a file that is at least so long, and will stay so.
    pub fn new(file: &File, len: usize, is_writable: bool) -> io::Result<Self> {
        let mut options = MmapOptions::new();
        options.len(len);
        let mapping =
            if is_writable { options.map_raw(file) } else { options.map_raw_read_only(file) }?;
        Ok(Self { mapping, is_writable, is_file: file.metadata()?.is_file() })
    }

    pub fn len(&self) -> usize {
        self.mapping.len()
    }

    /// Copies out bytes that have not changed since [`Self::evict`] last covered them.
    pub fn read(&self, at: usize, bytes: &mut [u8]) {
        // SAFETY: The source is inside the mapping, into which no reference such as `bytes` points.
        // If a writer races with us, the copy is wrong, and fails its checksum.
        unsafe { self.at(at, bytes.len()).copy_to_nonoverlapping(bytes.as_mut_ptr(), bytes.len()) }
    }

    /// What the memory itself holds, whatever this host has cached.
    pub fn fetch(&self, at: usize, len: usize) -> Vec<u8> {
        let mut bytes = vec![0; len];
        self.evict(at..at + len);
        self.read(at, &mut bytes);
        bytes
    }

    /// Copies bytes in. Another host may not see them before [`Self::flush`].
    pub fn write(&self, at: usize, bytes: &[u8]) {
        assert!(self.is_writable);
        // SAFETY: The destination is inside a writable mapping, and `bytes` is not.
        unsafe { self.at(at, bytes.len()).copy_from_nonoverlapping(bytes.as_ptr(), bytes.len()) }
    }

    /// Reads a word from the memory itself, after all earlier reads.
    pub fn load(&self, at: usize) -> u64 {
        self.evict(at..at + 8);
        // The only ordering that is allowed on read-only memory. The eviction has fenced.
        self.word(at).load(Relaxed)
    }

    /// Changes a word from `old` to `new` and flushes it, or else gives what it was.
    pub fn swap(&self, at: usize, old: u64, new: u64) -> io::Result<Result<u64, u64>> {
        assert!(self.is_writable);
        self.evict(at..at + 8);
        let outcome = self.word(at).compare_exchange(old, new, SeqCst, SeqCst);
        self.flush(at..at + 8).and(Ok(outcome))
    }

    /// Returns once what was written is durable, and there for every host to read.
    pub fn flush(&self, range: Range<usize>) -> io::Result<()> {
        self.evict(range.clone());
        if self.is_file { self.mapping.flush_range(range.start, range.len()) } else { Ok(()) }
    }

    /// Takes a range out of this host's caches, writing back whatever is dirty.
    pub fn evict(&self, range: Range<usize>) {
        let first = range.start - range.start % CACHE_LINE;
        let (start, is_quick) = (self.at(first, range.end - first), *HAS_CLFLUSHOPT);
        // SAFETY: Each line is inside the mapping, no instruction here changes a byte, and the
        // processor has said that it knows `clflushopt`.
        unsafe {
            _mm_mfence();
            for line in (0..range.end - first).step_by(CACHE_LINE).map(|at| start.add(at)) {
                if is_quick {
                    asm!("clflushopt [{}]", in(reg) line, options(nostack, preserves_flags));
                } else {
                    _mm_clflush(line);
                }
            }
            _mm_mfence();
        }
    }

    fn word(&self, at: usize) -> &AtomicU64 {
        assert!(at.is_multiple_of(8));
        // SAFETY: It is aligned, and mapped for as long as `self` lives. Every host changes it
        // only atomically.
        unsafe { AtomicU64::from_ptr(self.at(at, 8).cast()) }
    }

    fn at(&self, at: usize, len: usize) -> *mut u8 {
        assert!(at <= self.len() && len <= self.len() - at);
        self.mapping.as_mut_ptr().wrapping_add(at)
    }
}
