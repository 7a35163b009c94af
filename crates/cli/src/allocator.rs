//! Handing the allocator's free memory back to the system.

#![allow(unsafe_code)]

use mimalloc as _;

// SAFETY: this is the signature in mimalloc.h, and any thread may call it at any time.
unsafe extern "C" {
    safe fn mi_collect(force: bool);
}

/// mimalloc otherwise returns memory only in the course of later allocations, which an idle server does not make.
pub fn trim() {
    mi_collect(true);
}
