//! One file of the cache: the weight buffer, a JSON footer, the footer's length in 4 bytes, and a magic string.
//!
//! The buffer comes first so that its huge pages line up with the file's.

use std::fs::{File, FileTimes};
use std::io::Write;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::sync::Mutex;
use std::time::SystemTime;

use anyhow::{Context, Result, ensure};
use serde::{Deserialize, Serialize};
use tokenmill_common::lock;

use crate::{Pool, WeightBuffer};

const MAGIC: [u8; 12] = *b"tokenmill-w1";
const MAX_FOOTER_BYTES: u64 = 1 << 16;
const MAX_READERS: usize = 16;

/// Identifies the contents of a weight buffer.
#[derive(Clone, Serialize, Deserialize)]
pub struct EntryLabel {
    /// A hash of everything that decides its bytes.
    pub key: String,
    /// `model` and `form` are only for listings.
    pub model: String,
    pub form: String,
    pub bytes: usize,
}

#[derive(Serialize, Deserialize)]
pub struct Footer {
    pub label: EntryLabel,
    checksum: u32,
}

/// An open file that was whole when it was last read or written. Its shared lock tells the cache that it is in use.
pub struct Entry {
    file: File,
    path: PathBuf,
    stamp: (u64, SystemTime),
    checksum: u32,
}

fn stamp_of(file: &File) -> std::io::Result<(u64, SystemTime)> {
    let metadata = file.metadata()?;
    Ok((metadata.len(), metadata.modified()?))
}

impl Footer {
    pub fn read(file: &File) -> Result<Self> {
        const CUT: &str = "it is cut off";
        let mut end = [0; 4 + MAGIC.len()];
        let footer_end = file.metadata()?.len().checked_sub(end.len() as u64).context(CUT)?;
        file.read_exact_at(&mut end, footer_end)?;
        let (len, magic) = end.split_first_chunk().expect("the length is there");
        let len = u64::from(u32::from_le_bytes(*len));
        ensure!(magic == MAGIC && len <= footer_end.min(MAX_FOOTER_BYTES), CUT);
        let mut text = vec![0; len as usize];
        file.read_exact_at(&mut text, footer_end - len)?;
        let footer: Self = serde_json::from_slice(&text).context("its note is damaged")?;
        ensure!(footer.label.bytes as u64 == footer_end - len, "its length is wrong");
        Ok(footer)
    }
}

impl Entry {
    /// Maps the buffer and reads all of it.
    pub fn open(file: File, path: PathBuf, wanted: &EntryLabel) -> Result<(Self, WeightBuffer)> {
        let stamp = stamp_of(&file)?;
        let footer = Footer::read(&file)?;
        ensure!((&footer.label.key, footer.label.bytes) == (&wanted.key, wanted.bytes), "it is another model's");
        let buffer = WeightBuffer::map(&file, wanted.bytes)?;
        ensure!(checksum(&buffer) == footer.checksum, "its checksum is wrong");
        Ok((Self { file, path, stamp, checksum: footer.checksum }.in_use(), buffer))
    }

    /// `path` is where the file will be.
    pub fn write(mut file: File, path: PathBuf, label: &EntryLabel, buffer: &WeightBuffer) -> Result<Self> {
        let mut sums = Vec::new();
        for piece in buffer.pieces() {
            let bytes = &buffer.bytes()[piece];
            sums.push(sum_of(bytes));
            file.write_all(bytes)?;
        }
        let checksum = joined(sums);
        let footer = serde_json::to_vec(&Footer { label: label.clone(), checksum })?;
        file.write_all(&[&footer[..], &(footer.len() as u32).to_le_bytes(), &MAGIC].concat())?;
        // Some file systems find that they are full only now, and the file is about to be the only copy.
        file.sync_data()?;
        Ok(Self { stamp: stamp_of(&file)?, file, path, checksum }.in_use())
    }

    fn in_use(self) -> Self {
        // Without the lock it may be evicted, which harms no reader.
        let _ = self.file.lock_shared();
        self.mark_used();
        self
    }

    pub fn mark_used(&self) {
        // Not the time of change, by which readers know that it is intact. A read-only cache needs no order.
        let _ = self.file.set_times(FileTimes::new().set_accessed(SystemTime::now()));
    }

    pub fn file(&self) -> &File {
        &self.file
    }

    pub fn checksum(&self) -> u32 {
        self.checksum
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    /// Removing or replacing its name does no harm.
    pub fn is_intact(&self) -> bool {
        stamp_of(&self.file).is_ok_and(|stamp| stamp == self.stamp)
    }
}

pub fn checksum(buffer: &WeightBuffer) -> u32 {
    joined(each_piece(buffer, |piece| {
        buffer.populate(piece.clone());
        sum_of(&buffer.bytes()[piece])
    }))
}

fn sum_of(bytes: &[u8]) -> crc32fast::Hasher {
    let mut sum = crc32fast::Hasher::new();
    sum.update(bytes);
    sum
}

fn joined(sums: Vec<crc32fast::Hasher>) -> u32 {
    let mut whole = crc32fast::Hasher::new();
    for sum in &sums {
        whole.combine(sum);
    }
    whole.finalize()
}

/// Runs on threads of its own, since waiting for the disk in the pool would hold up every other model.
fn each_piece<T: Send>(buffer: &WeightBuffer, work: impl Fn(Range<usize>) -> T + Sync) -> Vec<T> {
    let pieces = buffer.pieces();
    let mut results: Vec<_> = pieces.iter().map(|_| None).collect();
    let readers = Pool::default_threads().get().min(MAX_READERS).min(pieces.len());
    let queue = Mutex::new(pieces.into_iter().zip(&mut results));
    let next_piece = || lock(&queue).next();
    let read = || {
        while let Some((piece, result)) = next_piece() {
            *result = Some(work(piece));
        }
    };
    std::thread::scope(|scope| {
        // A thread that cannot be had leaves its share to the others.
        for _ in 1..readers {
            let _ = std::thread::Builder::new().spawn_scoped(scope, read);
        }
        read();
    });
    results.into_iter().flatten().collect()
}
