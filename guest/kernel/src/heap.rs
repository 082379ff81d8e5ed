//! The kernel's heap.

use core::alloc::{GlobalAlloc, Layout};
use core::cell::Cell;
use core::ops::Range;

use talc::TalcCell;
use talc::source::Manual;

use crate::layout::pointer;

struct Heap {
    talc: TalcCell<Manual>,
    exhausted: Cell<bool>,
}

// SAFETY: there is one CPU, and no interrupt runs kernel code.
unsafe impl Sync for Heap {}

#[global_allocator]
static HEAP: Heap = Heap { talc: TalcCell::new(Manual), exhausted: Cell::new(false) };

pub fn install(range: Range<u64>) {
    // SAFETY: the layout gives this range to the heap alone, and the window maps it.
    let claimed =
        unsafe { HEAP.talc.claim(pointer(range.start), (range.end - range.start) as usize) };
    claimed.expect("the heap has room for its own records");
}

/// Whether the last allocation failed.
pub fn is_exhausted() -> bool {
    HEAP.exhausted.get()
}

impl Heap {
    fn note(&self, allocation: *mut u8) -> *mut u8 {
        self.exhausted.set(allocation.is_null());
        allocation
    }
}

// SAFETY: every call goes to `talc` unchanged.
unsafe impl GlobalAlloc for Heap {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        // SAFETY: the caller's promise.
        self.note(unsafe { self.talc.alloc(layout) })
    }

    unsafe fn realloc(&self, old: *mut u8, layout: Layout, size: usize) -> *mut u8 {
        // SAFETY: the caller's promise.
        self.note(unsafe { self.talc.realloc(old, layout, size) })
    }

    unsafe fn dealloc(&self, old: *mut u8, layout: Layout) {
        // SAFETY: the caller's promise.
        unsafe { self.talc.dealloc(old, layout) }
    }
}
