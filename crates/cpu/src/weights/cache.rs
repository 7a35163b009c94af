//! The folder of packed weights, which any number of processes may share.
//!
//! An entry is written under another name and then renamed, and never changed. So removing one harms no reader.

use std::fs::{self, File, FileTimes, TryLockError};
use std::io::ErrorKind;
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant, SystemTime};

use anyhow::{Context, Result, bail, ensure};
use tokenmill_common::byte_size;

use super::entry::{Entry, EntryLabel, Footer};
use crate::WeightBuffer;

const EXTENSION: &str = "packed";
/// Only the holder of the lock writes, so a partial file that it finds is a dead process's.
const PARTIAL: &str = "writing.partial";
const LOCK: &str = "writing.lock";
/// The cache never takes the last of a disk.
const SPARE_DISK_BYTES: u64 = 1 << 30;

#[derive(Clone, Debug)]
pub struct WeightCache {
    pub folder: PathBuf,
    /// Past this, the entries that were used longest ago are removed, unless they are in use.
    pub max_bytes: u64,
}

#[derive(Clone, Debug)]
pub struct CachedWeights {
    pub path: PathBuf,
    pub bytes: u64,
    pub last_used: SystemTime,
    /// A process has it open, perhaps for a parked model, so removing it would free no space.
    pub is_in_use: bool,
    /// The checkpoint's path and the form of the weights, or why the file cannot be used.
    pub about: Result<(String, String), String>,
}

impl WeightCache {
    /// The entries, the one used longest ago first.
    pub fn list(&self) -> Result<Vec<CachedWeights>> {
        let files = match fs::read_dir(&self.folder) {
            Err(error) if error.kind() == ErrorKind::NotFound => return Ok(Vec::new()),
            files => files.with_context(|| format!("cannot list {}", self.folder.display()))?,
        };
        let mut all: Vec<_> = files.flatten().filter_map(|file| describe(file.path())).collect();
        all.sort_by_key(|entry| entry.last_used);
        Ok(all)
    }

    /// Removes the entries that `chosen` picks and any dead process's partial file. Servers that use them go on.
    pub fn clear(&self, chosen: impl Fn(&CachedWeights) -> bool) -> Result<Vec<CachedWeights>> {
        let mut entries = self.list()?;
        entries.retain(chosen);
        entries.iter().try_for_each(|entry| remove(&entry.path))?;
        if self.folder.join(PARTIAL).exists() {
            // A live writer holds the lock, and tidies up itself.
            drop(self.lock(|_| false));
        }
        Ok(entries)
    }

    fn path_of(&self, label: &EntryLabel) -> PathBuf {
        self.folder.join(&label.key).with_extension(EXTENSION)
    }

    pub(super) fn find(&self, label: &EntryLabel) -> Option<(Entry, WeightBuffer)> {
        let path = self.path_of(label);
        match Entry::open(File::open(&path).ok()?, path.clone(), label) {
            Ok(found) => Some(found),
            Err(error) => {
                tracing::warn!("Packing the weights again, since {} cannot be used: {error:#}.", path.display());
                // If it cannot be removed, it is only ever refused again.
                let _ = fs::remove_file(&path);
                None
            }
        }
    }

    /// The entry with the buffer's bytes. `keep_waiting` gets the time spent waiting for another writer.
    pub(super) fn save(
        &self,
        label: &EntryLabel,
        buffer: &WeightBuffer,
        keep_waiting: impl FnMut(Duration) -> bool,
    ) -> Result<Entry> {
        self.writing(|| {
            let _lock = self.lock(keep_waiting)?;
            // Replicas that start together all pack, and then all map what the first one wrote.
            if let Some((entry, _)) = self.find(label).filter(|found| found.1.bytes() == buffer.bytes()) {
                return Ok(entry);
            }
            self.evict_for(label.bytes as u64, self.list()?)?;
            let partial = self.folder.join(PARTIAL);
            let path = self.path_of(label);
            let written = Entry::write(create(&partial)?, path.clone(), label, buffer);
            if written.is_ok() {
                fs::rename(&partial, &path)?;
                tracing::info!("Saved the packed weights in {}", path.display());
            }
            remove(&partial).and(written)
        })
    }

    /// A file that goes when it is closed, and pushes no entry out.
    pub(super) fn save_unnamed(&self, label: &EntryLabel, buffer: &WeightBuffer) -> Result<Entry> {
        self.writing(|| {
            self.evict_for(label.bytes as u64, Vec::new())?;
            let path = self.folder.join(format!("{:016x}.unnamed", fastrand::u64(..)));
            let file = create(&path)?;
            remove(&path)?;
            Entry::write(file, path, label, buffer)
        })
    }

    fn writing(&self, write: impl FnOnce() -> Result<Entry>) -> Result<Entry> {
        // The weights may be private.
        let made = fs::DirBuilder::new().recursive(true).mode(0o700).create(&self.folder);
        made.map_err(Into::into)
            .and_then(|()| write())
            .with_context(|| format!("cannot write to {}", self.folder.display()))
    }

    /// The right to write, until the file is closed or the process dies.
    fn lock(&self, mut keep_waiting: impl FnMut(Duration) -> bool) -> Result<File> {
        let file = File::options().append(true).create(true).open(self.folder.join(LOCK))?;
        let began = Instant::now();
        loop {
            match file.try_lock() {
                Ok(()) => return remove(&self.folder.join(PARTIAL)).map(|()| file),
                Err(TryLockError::Error(error)) => return Err(error.into()),
                Err(_) if keep_waiting(began.elapsed()) => std::thread::sleep(Duration::from_millis(10)),
                Err(_) => bail!("another model is being written there"),
            }
        }
    }

    /// Removes as many of `entries` as it takes, and none if that would not be enough.
    fn evict_for(&self, bytes: u64, entries: Vec<CachedWeights>) -> Result<()> {
        let size = |bytes| byte_size(bytes as usize);
        ensure!(bytes <= self.max_bytes, "they take {}, and the cache may have {}", size(bytes), size(self.max_bytes));
        let lack_of_disk = || {
            let disk = rustix::fs::statvfs(&self.folder)?;
            let [free, whole] = [disk.f_bavail, disk.f_blocks].map(|blocks| blocks.saturating_mul(disk.f_frsize));
            anyhow::Ok((bytes + SPARE_DISK_BYTES.min(whole / 10)).saturating_sub(free))
        };
        let (in_use, idle): (Vec<_>, Vec<_>) = entries.into_iter().partition(|entry| entry.is_in_use);
        let [held, removable] = [&in_use, &idle].map(|entries| entries.iter().map(|entry| entry.bytes).sum::<u64>());
        ensure!(
            held + bytes <= self.max_bytes,
            "they take {}, and running servers use {} of the {} --weight-cache-size",
            size(bytes),
            size(held),
            size(self.max_bytes)
        );
        let mut excess = lack_of_disk()?.max((held + removable + bytes).saturating_sub(self.max_bytes));
        if excess <= removable {
            for entry in idle {
                if excess > 0 {
                    remove(&entry.path)?;
                    excess = excess.saturating_sub(entry.bytes);
                }
            }
        }
        ensure!(lack_of_disk()? == 0, "they take {}, and the disk is too full", size(bytes));
        Ok(())
    }
}

fn create(path: &Path) -> std::io::Result<File> {
    File::options().read(true).write(true).create_new(true).mode(0o444).open(path)
}

/// `None` for a file that is not ours, or is gone.
fn describe(path: PathBuf) -> Option<CachedWeights> {
    let (key, extension) = path.file_name()?.to_str()?.split_once('.')?;
    let is_ours = extension == EXTENSION && key.len() == 32 && key.bytes().all(|c| c.is_ascii_hexdigit());
    let metadata = fs::metadata(&path).ok().filter(|metadata| is_ours && metadata.is_file())?;
    let last_used = metadata.accessed().ok()?;
    let file = File::open(&path);
    let is_in_use = file.as_ref().is_ok_and(|file| matches!(file.try_lock(), Err(TryLockError::WouldBlock)));
    let about = file.map_err(Into::into).and_then(|file| {
        let footer = Footer::read(&file);
        // Listing is no use of it.
        let _ = file.set_times(FileTimes::new().set_accessed(last_used));
        footer
    });
    let about = about.map(|footer| (footer.label.model, footer.label.form)).map_err(|error| format!("{error:#}"));
    Some(CachedWeights { path, bytes: metadata.len(), last_used, is_in_use, about })
}

fn remove(path: &Path) -> Result<()> {
    match fs::remove_file(path) {
        Err(error) if error.kind() != ErrorKind::NotFound => bail!("cannot remove {}: {error}", path.display()),
        _ => Ok(()),
    }
}
