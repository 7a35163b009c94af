//! A model's packed matrices as one run of bytes, in memory of its own or mapped from a file.

use std::fs::File;
use std::ops::Range;
use std::os::fd::AsRawFd;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::{Arc, OnceLock};

use anyhow::{Context, Result, ensure};

use crate::memory::{HUGE_PAGE, Region, WEIGHTS};
use crate::numa::{self, Node};

/// Raise it whenever the same checkpoint comes to other packed bytes, so that saved buffers are not used.
pub const PACKING_VERSION: u32 = 6;

/// Clones share the bytes, which matrices also keep alive.
#[derive(Clone)]
pub struct WeightBuffer {
    pub(crate) region: Arc<Region>,
    file: Arc<FileState>,
    /// Where each matrix ends.
    ends: Arc<OnceLock<Vec<usize>>>,
}

#[derive(Default)]
struct FileState {
    is_mapped: AtomicBool,
    /// Whether the kernel counts the file's pages as free. Those of a file system in memory it does not.
    is_reclaimable: AtomicBool,
    is_released: AtomicBool,
}

impl WeightBuffer {
    pub(crate) fn blank(len: usize) -> Result<Self> {
        Ok(Self { region: Arc::new(Region::reserve(len, WEIGHTS)?), file: Arc::default(), ends: Arc::default() })
    }

    /// The first `len` bytes of `file`. Cutting the file short ends the process that then reads them.
    pub fn map(file: &File, len: usize) -> Result<Self> {
        ensure!(file.metadata()?.len() >= len as u64, "the file is too short");
        let region = Region::for_file(file, len).context("cannot map the file")?;
        let buffer = Self { region: region.into(), file: Arc::default(), ends: Arc::default() };
        buffer.overlay(file).context("cannot map the file")?;
        Ok(buffer)
    }

    /// Trades the buffer's own memory for a file that has the same bytes. Readers may go on meanwhile.
    pub fn move_to(&self, file: &File) -> Result<()> {
        // A mapping that fails may leave a hole, so the first try is in a place that nobody reads.
        drop(Self::map(file, self.region.len())?);
        if let Err(error) = self.overlay(file) {
            eprintln!("error: the weights were lost in mapping them from their file: {error}");
            std::process::abort();
        }
        self.count_as_used();
        Ok(())
    }

    /// Keeps a mapped buffer's memory in the budget. If others took it, each step would read the weights from disk.
    pub(crate) fn count_as_used(&self) {
        if self.file.is_reclaimable.load(Relaxed) {
            self.region.reservation.resize(self.region.len());
        }
    }

    fn overlay(&self, file: &File) -> std::io::Result<()> {
        let base = self.region.base().cast();
        let len = self.region.len();
        let flags = libc::MAP_SHARED | libc::MAP_FIXED;
        // SAFETY: the range is the region's own, and nothing writes to a buffer that is packed. No byte of a matrix is
        // an address or a length, so whatever the file holds is safe to compute with.
        if unsafe { libc::mmap(base, len, libc::PROT_READ, flags, file.as_raw_fd(), 0) } == libc::MAP_FAILED {
            return Err(std::io::Error::last_os_error());
        }
        self.file.is_reclaimable.store(!is_on_tmpfs(file), Relaxed);
        self.file.is_mapped.store(true, Release);
        #[cfg(target_os = "linux")]
        self.advise(0..len, libc::MADV_HUGEPAGE);
        Ok(())
    }

    pub fn bytes(&self) -> &[u8] {
        // SAFETY: the region is readable, and a buffer is handed out only once its matrices are written.
        unsafe { std::slice::from_raw_parts(self.region.base(), self.region.len()) }
    }

    /// Ranges that cover the buffer, each of whole huge pages and large enough to read or write at a disk's full rate.
    pub fn pieces(&self) -> Vec<Range<usize>> {
        const PIECE: usize = 4 * HUGE_PAGE;
        let len = self.region.len();
        (0..len).step_by(PIECE).map(|start| start..len.min(start + PIECE)).collect()
    }

    pub(crate) fn note_matrices(&self, ends: Vec<usize>) {
        self.ends.get_or_init(|| ends);
    }

    /// Moves its pages to the nodes that read them, on a thread that stops if the buffer is released or dropped.
    pub(crate) fn place(&self, nodes: &[Node]) {
        if nodes.len() < 2 {
            return;
        }
        let (region, file, ends) = (Arc::downgrade(&self.region), self.file.clone(), self.ends.clone());
        let (nodes, len) = (nodes.to_vec(), self.region.len());
        let place = move || {
            for piece in (0..len).step_by(HUGE_PAGE).map(|start| start..len.min(start + HUGE_PAGE)) {
                let Some(region) = region.upgrade().filter(|_| !file.is_released.load(Relaxed)) else { return };
                let buffer = Self { region, file: file.clone(), ends: ends.clone() };
                buffer.advise(piece.clone(), libc::MADV_POPULATE_READ);
                if let Err(error) =
                    numa::move_pages(&nodes, ends.get().map_or(&[], Vec::as_slice), piece.start, &buffer.bytes()[piece])
                {
                    return tracing::warn!(
                        "The weights are not placed by NUMA node, since the system refuses it: {error}."
                    );
                }
            }
        };
        // Without the thread, pages are only farther away.
        let _ = std::thread::Builder::new().name("numa".into()).spawn(place);
    }

    /// Takes a piece's page faults now, and all at once.
    pub fn populate(&self, piece: Range<usize>) {
        assert!(piece.end <= self.region.len());
        if self.file.is_released.swap(false, Relaxed) {
            self.count_as_used();
        }
        #[cfg(target_os = "linux")]
        self.advise(piece, libc::MADV_POPULATE_READ);
    }

    /// Leaves a mapped buffer's memory to the system's file cache. It comes back as it is read.
    pub fn release(&self) {
        self.advise(0..self.region.len(), libc::MADV_DONTNEED);
        self.region.reservation.resize(0);
        self.file.is_released.store(true, Relaxed);
    }

    /// Advice that is not taken only costs time or memory.
    fn advise(&self, range: Range<usize>, advice: libc::c_int) {
        if self.file.is_mapped.load(Acquire) {
            // SAFETY: the range is in the region, and no advice given here changes what a shared mapping reads as.
            unsafe { libc::madvise(self.region.base().wrapping_add(range.start).cast(), range.len(), advice) };
        }
    }
}

fn is_on_tmpfs(file: &File) -> bool {
    const TMPFS_MAGIC: i128 = 0x0102_1994;
    let mut about = std::mem::MaybeUninit::<libc::statfs>::uninit();
    // SAFETY: the call fills `about` if it succeeds, and only then is that read.
    unsafe {
        libc::fstatfs(file.as_raw_fd(), about.as_mut_ptr()) == 0
            && i128::from(about.assume_init().f_type) == TMPFS_MAGIC
    }
}
