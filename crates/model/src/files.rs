//! Reading a model's files, with errors that name the file and the likely cause.

use std::fs::{File, Metadata};
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::{Component, Path, PathBuf};

use anyhow::{Context, Result, ensure};

/// An open file that many threads read at once.
pub struct DataFile {
    pub file: File,
    pub path: PathBuf,
    pub len: u64,
    opened_as: Metadata,
}

impl DataFile {
    pub fn open(path: &Path) -> Result<Self> {
        let file = tokenmill_common::files::open(path)?;
        let opened_as = file.metadata()?;
        Ok(Self { len: opened_as.len(), file, path: path.to_owned(), opened_as })
    }

    /// Bytes that differ for any other file, and for this one once it is written to.
    pub fn identity(&self) -> Result<Vec<u8>> {
        let about = &self.opened_as;
        let identity = format!("{:?}", (about.ino(), self.len, modified(about), changed(about))).into_bytes();
        // Some file systems make up their numbers and times.
        Ok([identity, self.samples(64)?].concat())
    }

    /// Evenly spaced pieces of the content.
    pub(crate) fn samples(&self, count: u64) -> Result<Vec<u8>> {
        let mut all = Vec::new();
        let mut sample = vec![0; (self.len / count).min(256) as usize];
        for index in 0..count {
            self.fill(self.len / count * index, &mut sample)?;
            all.extend(&sample);
        }
        Ok(all)
    }

    /// Fails if the file shows that it was written to. One that was removed or renamed over reads as it did.
    pub fn require_unchanged(&self) -> Result<()> {
        let now = self.file.metadata().with_context(|| format!("cannot read {}", self.path.display()))?;
        let same = (now.len(), modified(&now)) == (self.len, modified(&self.opened_as));
        ensure!(same, "{} was changed on disk after it was opened", self.path.display());
        Ok(())
    }

    /// A copy can keep the time of writing, but not this. It also turns false with a new name, owner or mode.
    pub fn is_untouched(&self) -> bool {
        self.require_unchanged().is_ok()
            && self.file.metadata().is_ok_and(|now| changed(&now) == changed(&self.opened_as))
    }

    /// Replaces `bytes` with `len` bytes from `offset`.
    pub fn read(&self, offset: u64, len: usize, bytes: &mut Vec<u8>) -> Result<()> {
        bytes.resize(len, 0);
        self.fill(offset, bytes)
    }

    pub fn fill(&self, offset: u64, bytes: &mut [u8]) -> Result<()> {
        self.file.read_exact_at(bytes, offset).with_context(|| format!("cannot read {}", self.path.display()))
    }

    /// Fails unless the file reaches `end`.
    pub fn require(&self, end: u64) -> Result<()> {
        ensure!(
            end <= self.len,
            "{} is cut off: it has {} bytes and needs at least {end}; download it again",
            self.path.display(),
            self.len
        );
        Ok(())
    }
}

fn modified(about: &Metadata) -> (i64, i64) {
    (about.mtime(), about.mtime_nsec())
}

fn changed(about: &Metadata) -> (i64, i64) {
    (about.ctime(), about.ctime_nsec())
}

/// Whether a path that a model's file names stays in the model's folder.
pub(crate) fn stays_inside(path: &Path) -> bool {
    path.components().all(|part| matches!(part, Component::Normal(_) | Component::CurDir))
}
