//! Guard pages. With `GUARD` set to `start` or `end`, that edge of every buffer touches a page that cannot be accessed.

#![allow(unsafe_code)]

use std::alloc::{GlobalAlloc, Layout, System};
use std::ffi::CStr;
use std::os::unix::process::ExitStatusExt;
use std::process::{Command, Output};
use std::sync::LazyLock;

use tokenmill_cpu::{Cpu, Edge, Isa, Machine, Precision};

/// A multiple of any system's page.
const PAGE: usize = 1 << 16;
/// Less is no buffer of a kernel's, and there is too much of it to map.
const SMALLEST: usize = 16;

static EDGE: LazyLock<Option<Edge>> = LazyLock::new(|| {
    // SAFETY: no test changes the environment. `std::env` would allocate.
    let value = unsafe { libc::getenv(c"GUARD".as_ptr()).as_ref().map(|value| CStr::from_ptr(value)) };
    value.map(|value| tokenmill_cpu::guard_regions(if value == c"start" { Edge::Start } else { Edge::End }))
});

struct Guarded;

#[global_allocator]
static ALLOCATOR: Guarded = Guarded;

// SAFETY: a block has a mapping of its own. Either edge keeps it aligned, since its size is padded to its alignment.
unsafe impl GlobalAlloc for Guarded {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        // SAFETY: the caller's.
        let Some(edge) = EDGE.filter(|_| layout.size() >= SMALLEST) else { return unsafe { System.alloc(layout) } };
        let (len, flags) = (layout.size().next_multiple_of(PAGE), libc::MAP_PRIVATE | libc::MAP_ANONYMOUS);
        // SAFETY: the mapping is new, and has room for `len` bytes between two guards wherever it lies.
        unsafe {
            let map = libc::mmap(std::ptr::null_mut(), len + 2 * PAGE, libc::PROT_NONE, flags, -1, 0);
            let inside = map.wrapping_byte_add(PAGE);
            if map == libc::MAP_FAILED || libc::mprotect(inside, len, libc::PROT_READ | libc::PROT_WRITE) != 0 {
                return std::ptr::null_mut();
            }
            inside.cast::<u8>().add(offset(edge, layout))
        }
    }

    unsafe fn dealloc(&self, block: *mut u8, layout: Layout) {
        // SAFETY: this undoes what `alloc` did for the same layout.
        unsafe {
            let Some(edge) = EDGE.filter(|_| layout.size() >= SMALLEST) else { return System.dealloc(block, layout) };
            libc::munmap(
                block.sub(offset(edge, layout) + PAGE).cast(),
                layout.size().next_multiple_of(PAGE) + 2 * PAGE,
            );
        }
    }
}

fn offset(edge: Edge, layout: Layout) -> usize {
    if edge == Edge::Start { 0 } else { layout.size().next_multiple_of(PAGE) - layout.pad_to_align().size() }
}

/// Runs some of this program's tests in a process of their own.
fn run_guarded(edge: &str, arguments: &[&str], overrun: &str) -> Output {
    let mut command = Command::new(std::env::current_exe().unwrap());
    command.args(arguments).env("GUARD", edge).env("OVERRUN", overrun).output().unwrap()
}

#[test]
fn kernels_stay_within_their_buffers() {
    for edge in ["start", "end"] {
        let output = run_guarded(edge, &["edges::", "recurrent::"], "");
        let report = String::from_utf8_lossy(&output.stdout);
        assert!(output.status.success() && report.contains("... ok"), "{edge}: {}\n{report}", output.status);
    }
}

#[test]
fn one_byte_too_far_is_caught() {
    let Ok(overrun) = std::env::var("OVERRUN") else {
        for (edge, overrun) in [("start", "heap"), ("end", "heap"), ("start", "region"), ("end", "region")] {
            let status = run_guarded(edge, &["one_byte_too_far"], overrun).status;
            assert_eq!(status.signal(), Some(libc::SIGSEGV), "{edge} of the {overrun}");
        }
        return;
    };
    let machine = Machine::new(Isa::best(), std::num::NonZeroUsize::MIN).unwrap();
    let (heap, ((), buffer)) = (vec![0; 192], Cpu::pack_buffer(192, machine, Precision::Int16, |_| Ok(())).unwrap());
    let range = if overrun == "heap" { &heap } else { buffer.bytes() }.as_ptr_range();
    let outside = if *EDGE == Some(Edge::Start) { range.start.wrapping_sub(1) } else { range.end };
    // SAFETY: the limit is valid, and keeps a core file from being written. The read is meant to end the process.
    unsafe {
        libc::setrlimit(libc::RLIMIT_CORE, &libc::rlimit { rlim_cur: 0, rlim_max: 0 });
        outside.read_volatile();
    }
}
