//! The folder of cached blocks, which any number of processes may share.
//!
//! A file is written under another name and then renamed, and ends in a checksum of its name and content. So nothing
//! needs a lock or a sync: whatever is wrong with a file makes it a miss. Its time of change is that of its last use.
//! An empty file counts as missing.

use std::fs::{self, File};
use std::io::{ErrorKind, Read, Result, Write};
use std::os::unix::fs::{DirBuilderExt, MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use anyhow::{Context, ensure};

/// All of our files are in this subfolder, so that eviction removes nobody else's.
const OWN_FOLDER: &str = "tokenmill-kv";
/// The cache leaves this much of a disk free, or a tenth of a small one.
const SPARE_DISK_BYTES: u64 = 4 << 30;
/// A process counts the files again once it has written this share of the limit, since others may be writing too.
const RECOUNT_SHARE: u64 = 8;
/// The digests of weights. They are small and slow to make, so they evict nothing and are never evicted.
pub const DIGESTS: &str = "digests";
/// One deletion of the cache can interrupt a write at the file and at each folder above it.
const WRITE_TRIES: usize = 16;
const FILE_UNIT: u64 = 4096;
/// As whom NFS stores root's files.
const NOBODY: u32 = 65_534;
const NFS_MAGIC: rustix::fs::FsWord = 0x6969;

#[derive(Clone, Debug)]
pub struct DiskCache {
    pub folder: PathBuf,
    /// Past this, the files that were used longest ago are removed.
    pub max_bytes: u64,
    pub is_read_only: bool,
}

/// A name is a subfolder and a file in it.
pub struct Folder {
    root: PathBuf,
    max_bytes: u64,
    /// What may be written before the files are counted again.
    allowance: u64,
}

fn make_private(folder: &Path) -> Result<()> {
    fs::DirBuilder::new().recursive(true).mode(0o700).create(folder)
}

/// Whether nobody else can have put files in the folder.
fn is_private(folder: &Path) -> Result<bool> {
    let about = folder.metadata()?;
    let is_squashed = about.uid() == NOBODY && rustix::fs::statfs(folder)?.f_type == NFS_MAGIC;
    Ok((about.uid() == rustix::process::geteuid().as_raw() || is_squashed) && about.mode() & 0o077 == 0)
}

fn has_content(about: &fs::Metadata) -> bool {
    about.is_file() && about.len() > 0
}

/// Empties the file if it is still that inode. Removing it by name could hit one that a writer has just put there.
fn empty(path: &Path, inode: u64) -> Result<()> {
    let file = File::options().write(true).custom_flags(rustix::fs::OFlags::NOFOLLOW.bits() as i32).open(path)?;
    if file.metadata()?.ino() == inode { file.set_len(0) } else { Ok(()) }
}

fn checksum(name: &str, content: &[u8]) -> [u8; 4] {
    let mut hasher = crc32fast::Hasher::new();
    hasher.update(name.as_bytes());
    hasher.update(content);
    hasher.finalize().to_le_bytes()
}

impl DiskCache {
    /// Makes the folder, and fails if others could plant blocks in it. A full or read-only disk only takes no blocks.
    pub fn prepare(&self) -> anyhow::Result<()> {
        let root = self.open().root;
        let is_private = match make_private(&root).and_then(|()| is_private(&root)) {
            Err(error) if matches!(error.kind(), ErrorKind::ReadOnlyFilesystem | ErrorKind::StorageFull) => {
                return Ok(());
            }
            found => found.with_context(|| format!("cannot use --kv-cache-dir {}", self.folder.display()))?,
        };
        ensure!(
            is_private,
            "{} holds prompts and decides answers, so it must belong to this user and have the mode 700",
            root.display()
        );
        Ok(())
    }

    pub fn open(&self) -> Folder {
        Folder { root: self.folder.join(OWN_FOLDER), max_bytes: self.max_bytes, allowance: 0 }
    }
}

impl Folder {
    pub fn has(&self, name: &str) -> bool {
        self.root.join(name).metadata().as_ref().is_ok_and(has_content)
    }

    /// `None` unless the file is sound and has at most `max_len` bytes. A damaged one is emptied.
    pub fn read(&self, name: &str, max_len: usize) -> Option<Vec<u8>> {
        let path = self.root.join(name);
        let file = File::open(&path).ok()?;
        let about = file.metadata().ok().filter(has_content)?;
        // Somebody else may have made the folder anew after it was deleted.
        if !is_private(&self.root).ok()? || about.uid() != self.root.metadata().ok()?.uid() {
            return None;
        }
        let len = about.len().min(max_len as u64 + 4);
        let mut content = Vec::with_capacity(len as usize);
        (&file).take(len).read_to_end(&mut content).ok()?;
        let stated = content.split_off(content.len().saturating_sub(4));
        if stated != checksum(name, &content) {
            tracing::warn!("{} is damaged, so it is computed again.", path.display());
            // If it cannot be emptied, it is only ever refused again.
            let _ = empty(&path, about.ino());
            return None;
        }
        Some(content)
    }

    /// Notes a use of the file, and returns whether it has content.
    pub fn touch(&self, name: &str, used: SystemTime) -> bool {
        let Ok(file) = File::open(self.root.join(name)) else { return false };
        // A read-only cache needs no order.
        let _ = file.set_modified(used);
        file.metadata().as_ref().is_ok_and(has_content)
    }

    /// Starts again if the file or a folder above it is deleted meanwhile, since that is no fault of the disk.
    pub fn write(&mut self, name: &str, content: &[u8], used: SystemTime) -> Result<()> {
        for _ in 1..WRITE_TRIES {
            match self.try_write(name, content, used) {
                // Making a folder fails with `AlreadyExists` if it was there and is then gone.
                Err(error) if matches!(error.kind(), ErrorKind::NotFound | ErrorKind::AlreadyExists) => {}
                outcome => return outcome,
            }
        }
        self.try_write(name, content, used)
    }

    fn try_write(&mut self, name: &str, content: &[u8], used: SystemTime) -> Result<()> {
        let path = self.root.join(name);
        make_private(path.parent().expect("a name has a subfolder"))?;
        if !is_private(&self.root)? {
            return Err(std::io::Error::other(format!("{} is no longer private", self.root.display())));
        }
        let bytes = if name.starts_with(DIGESTS) { 0 } else { (content.len() as u64 + 4).next_multiple_of(FILE_UNIT) };
        if bytes > self.allowance {
            self.evict_for(bytes)?;
        }
        self.allowance -= bytes;
        // What a killed process leaves under this name is evicted in its turn.
        let partial = path.with_added_extension(format!("{:016x}.partial", fastrand::u64(..)));
        let mut file = File::options().write(true).create_new(true).mode(0o600).open(&partial)?;
        file.write_all(content)
            .and_then(|()| file.write_all(&checksum(name, content)))
            .and_then(|()| file.set_modified(used))
            .and_then(|()| fs::rename(&partial, path))
            .inspect_err(|_| _ = fs::remove_file(&partial))
    }

    pub fn clear(&self, subfolder: &str) -> Result<()> {
        match fs::remove_dir_all(self.root.join(subfolder)) {
            // Another process has cleared it, or has since written to it.
            Err(error) if matches!(error.kind(), ErrorKind::NotFound | ErrorKind::DirectoryNotEmpty) => Ok(()),
            outcome => outcome,
        }
    }

    /// Makes an allowance of at least `bytes`.
    fn evict_for(&mut self, bytes: u64) -> Result<()> {
        let has_blocks =
            |child: &fs::DirEntry| child.file_name() != DIGESTS && child.file_type().is_ok_and(|kind| kind.is_dir());
        let subfolders = self.root.read_dir()?.flatten().filter(has_blocks);
        let mut files = Vec::new();
        for file in subfolders.filter_map(|subfolder| subfolder.path().read_dir().ok()).flatten().flatten() {
            if let Ok(about) = file.metadata() {
                files.push((about.modified()?, about.len().next_multiple_of(FILE_UNIT), file.path()));
            }
        }
        files.sort_unstable();
        let mut held: u64 = files.iter().map(|file| file.1).sum();
        let disk = rustix::fs::statvfs(&self.root)?;
        let [free, whole] = [disk.f_bavail, disk.f_blocks].map(|blocks| blocks.saturating_mul(disk.f_frsize));
        let limit = self.max_bytes.min(held.saturating_add(free).saturating_sub(SPARE_DISK_BYTES.min(whole / 10)));
        let allowance = (limit / RECOUNT_SHARE).max(bytes);
        let kept = limit.checked_sub(allowance).ok_or(ErrorKind::StorageFull)?;
        for (_, bytes, path) in files {
            if held <= kept {
                break;
            }
            match fs::remove_file(path) {
                Err(error) if error.kind() != ErrorKind::NotFound => return Err(error),
                _ => held -= bytes,
            }
        }
        self.allowance = allowance;
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    fn folder_in(temporary: &tempfile::TempDir, max_bytes: u64) -> Folder {
        DiskCache { folder: temporary.path().into(), max_bytes, is_read_only: false }.open()
    }

    #[test]
    fn any_change_to_a_file_or_its_name_is_a_miss() {
        let temporary = tempfile::tempdir().unwrap();
        let (mut folder, mut rng) = (folder_in(&temporary, 1 << 20), fastrand::Rng::with_seed(1));
        for round in 0..300 {
            let content = Vec::from_iter((0..rng.usize(1..200)).map(|_| rng.u8(..)));
            folder.write("a/b", &content, SystemTime::now()).unwrap();
            assert_eq!(folder.read("a/b", content.len()).as_ref(), Some(&content));
            let mut bytes = fs::read(folder.root.join("a/b")).unwrap();
            let (at, name) = (rng.usize(..bytes.len()), if round % 4 == 0 { "a/c" } else { "a/b" });
            match round % 4 {
                1 => bytes[at] ^= rng.u8(1..),
                2 => bytes.truncate(at),
                3 => bytes.push(rng.u8(..)),
                _ => {}
            }
            fs::write(folder.root.join(name), bytes).unwrap();
            assert!(folder.read(name, 999).is_none() && !folder.has(name) && !folder.touch(name, SystemTime::now()));
        }
    }

    #[test]
    fn a_deletion_at_any_moment_fails_no_write() {
        let temporary = tempfile::tempdir().unwrap();
        let cache = DiskCache { folder: temporary.path().join("kv"), max_bytes: 8 * FILE_UNIT, is_read_only: false };
        let mut folder = cache.open();
        for _ in 0..300 {
            std::thread::scope(|scope| {
                let deleter = scope.spawn(|| _ = fs::remove_dir_all(&cache.folder));
                while !deleter.is_finished() {
                    folder.write("a/b", b"x", SystemTime::now()).unwrap();
                }
            });
            folder.write("a/c", b"y", SystemTime::now()).unwrap();
            assert_eq!(folder.read("a/c", 1).unwrap(), b"y");
        }
    }

    #[test]
    fn a_reader_of_a_damaged_file_spares_the_one_that_mends_it() {
        let temporary = tempfile::tempdir().unwrap();
        let [mut writer, reader] = [(); 2].map(|()| folder_in(&temporary, 1 << 20));
        writer.write("a/b", b"x", SystemTime::now()).unwrap();
        let mut rng = fastrand::Rng::with_seed(1);
        for _ in 0..500 {
            fs::write(writer.root.join("a/b"), b"damaged").unwrap();
            let delay = Duration::from_micros(rng.u64(..100));
            std::thread::scope(|scope| {
                scope.spawn(|| writer.write("a/b", b"x", SystemTime::now()).unwrap());
                std::thread::sleep(delay);
                reader.read("a/b", 9);
            });
            assert_eq!(reader.read("a/b", 9).as_deref(), Some(&b"x"[..]));
        }
    }

    #[test]
    fn a_links_target_is_never_emptied() {
        let temporary = tempfile::tempdir().unwrap();
        let (mut folder, target) = (folder_in(&temporary, 1 << 20), temporary.path().join("notes"));
        folder.write("a/b", b"x", SystemTime::now()).unwrap();
        fs::write(&target, b"not a block").unwrap();
        std::os::unix::fs::symlink(&target, folder.root.join("a/c")).unwrap();
        assert!(folder.read("a/c", 99).is_none());
        assert_eq!(fs::read(target).unwrap(), b"not a block");
    }

    #[test]
    fn a_file_in_the_place_of_a_subfolder_is_an_error() {
        let temporary = tempfile::tempdir().unwrap();
        let mut folder = folder_in(&temporary, 1 << 20);
        folder.write("a/b", b"x", SystemTime::now()).unwrap();
        assert_eq!(folder.write("a/b/c", b"x", SystemTime::now()).unwrap_err().kind(), ErrorKind::AlreadyExists);
    }

    #[test]
    fn a_digest_neither_evicts_nor_is_evicted() {
        let temporary = tempfile::tempdir().unwrap();
        let [mut large, mut small] = [8, 1].map(|files| folder_in(&temporary, files * FILE_UNIT));
        ["a/1", "a/2"].iter().for_each(|name| large.write(name, b"x", SystemTime::now()).unwrap());
        small.write("digests/1", b"x", SystemTime::UNIX_EPOCH).unwrap();
        assert!(small.has("a/1") && small.has("a/2"));
        small.write("a/3", b"x", SystemTime::now()).unwrap();
        assert!(small.has("digests/1") && !small.has("a/1"));
    }

    #[test]
    fn a_folder_that_others_can_write_is_no_longer_used() {
        let temporary = tempfile::tempdir().unwrap();
        let mut folder = folder_in(&temporary, 1 << 20);
        folder.write("a/b", b"x", SystemTime::now()).unwrap();
        fs::set_permissions(&folder.root, std::os::unix::fs::PermissionsExt::from_mode(0o777)).unwrap();
        assert!(folder.read("a/b", 1).is_none() && folder.write("a/c", b"x", SystemTime::now()).is_err());
    }

    #[test]
    fn what_was_used_longest_ago_goes_first_whoever_wrote_it() {
        let temporary = tempfile::tempdir().unwrap();
        let mut folders = [(); 2].map(|()| folder_in(&temporary, 8 * FILE_UNIT));
        let time = |step| SystemTime::UNIX_EPOCH + Duration::from_secs(step);
        for step in 0..30 {
            folders[step as usize % 2].write(&format!("{}/{step}", step % 3), b"x", time(step)).unwrap();
            assert!(folders[0].touch("0/0", time(step + 1)));
        }
        let kept = Vec::from_iter((0..30).filter(|step| folders[0].has(&format!("{}/{step}", step % 3))));
        assert_eq!(kept, [0, 23, 24, 25, 26, 27, 28, 29]);
        assert!(folders[0].write("0/large", &[0; 8 * FILE_UNIT as usize], time(99)).is_err());
        assert!(folders[0].has("0/0"));
    }
}
