//! Ends the process at an allocation that no small input can need, even if its pages would never be touched.

#![allow(unsafe_code)]

use std::alloc::{GlobalAlloc, Layout, System};
use std::ptr::null_mut;

/// A training batch may expand to half of this.
const MAX_BYTES: usize = 512 << 20;

struct Capped;

#[global_allocator]
static ALLOCATOR: Capped = Capped;

// SAFETY: every call either fails, as any may, or is the system allocator's.
unsafe impl GlobalAlloc for Capped {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        // SAFETY: the caller's promises are the same.
        if layout.size() > MAX_BYTES { null_mut() } else { unsafe { System.alloc(layout) } }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        // SAFETY: the memory came from the system allocator, with this layout.
        unsafe { System.dealloc(pointer, layout) }
    }
}
