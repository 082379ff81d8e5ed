//! The process's own heap.

#![allow(unsafe_code)]

/// Gives the host what the allocator holds and no longer uses. To make a template takes buffers of
/// tens of MiB, which it would otherwise keep.
pub fn trim_heap() {
    // SAFETY: it takes the allocator's own locks, and changes no live allocation.
    unsafe { libc::malloc_trim(0) };
}
