//! One repository in the shared cache: `blobs/DIGEST`, `snapshots/COMMIT/FILE` links to them, and `refs/REVISION`.

use std::fs::{self, File};
use std::path::{Component, Path, PathBuf};

use anyhow::{Context, Result};
use serde_json::Value;

use crate::selection::{INDEX, MODULES, WHOLE, WORDS, Wanted};

pub struct RepoCache {
    folder: PathBuf,
    locks: PathBuf,
}

/// Whether `name` stays below any folder that it is joined to.
pub fn is_relative_name(name: &str) -> bool {
    !name.is_empty() && Path::new(name).components().all(|part| matches!(part, Component::Normal(_)))
}

pub fn is_hex(text: &str, len: usize) -> bool {
    text.len() == len && text.bytes().all(|byte| byte.is_ascii_hexdigit())
}

fn create_parent(path: &Path) -> Result<()> {
    let parent = path.parent().expect("cache paths have parents");
    fs::create_dir_all(parent).with_context(|| format!("cannot create {}", parent.display()))
}

fn read_json(path: &Path) -> Option<Value> {
    serde_json::from_slice(&fs::read(path).ok()?).ok()
}

/// Links that lead nowhere do not count.
fn files_below(folder: &Path, prefix: &str, names: &mut Vec<String>) {
    for entry in fs::read_dir(folder).into_iter().flatten().flatten() {
        let name = format!("{prefix}{}", entry.file_name().to_string_lossy());
        if entry.file_type().is_ok_and(|kind| kind.is_dir()) {
            files_below(&entry.path(), &format!("{name}/"), names);
        } else if entry.path().is_file() {
            names.push(name);
        }
    }
}

impl RepoCache {
    pub fn new(cache: &Path, repo: &str) -> Self {
        let name = format!("models--{}", repo.replace('/', "--"));
        Self { folder: cache.join(&name), locks: cache.join(".locks").join(name) }
    }

    pub fn snapshot(&self, commit: &str) -> PathBuf {
        self.folder.join("snapshots").join(commit)
    }

    pub fn blob(&self, digest: &str) -> PathBuf {
        self.folder.join("blobs").join(digest)
    }

    /// The model's path, if all that it needs is here.
    pub fn complete_snapshot(&self, revision: &str, wanted: &Wanted) -> Option<PathBuf> {
        let commit =
            fs::read_to_string(self.folder.join("refs").join(revision)).unwrap_or_else(|_| revision.to_owned());
        let commit = Some(commit.trim()).filter(|commit| is_hex(commit, 40))?;
        let (snapshot, mut present) = (self.snapshot(commit), Vec::new());
        files_below(&snapshot, "", &mut present);

        // A run may have stopped early or fetched only some files. Where it left the full listing, go by that.
        let listed = self.listing(commit);
        let choice = wanted.choose(listed.as_ref().unwrap_or(&present)).ok()?;
        let mut needed = choice.files.clone();
        if !choice.is_gguf && listed.is_none() {
            needed.push(if needed.iter().any(|name| name == WORDS) { WORDS } else { "tokenizer.json" }.into());
            // Transformers leaves these files out, and without them a model with no head would pool in another way.
            let config = read_json(&snapshot.join("config.json")).unwrap_or_default();
            let is_headless = config["architectures"][0].as_str().is_some_and(|class| class.ends_with("Model"));
            if is_headless && !self.folder.join(".no_exist").join(commit).join(MODULES).exists() {
                needed.push(MODULES.into());
            }
        }
        let reads_shards = wanted.weights && !choice.is_gguf && !needed.iter().any(|name| name == WHOLE);
        if let Some(index) = read_json(&snapshot.join(INDEX)).filter(|_| reads_shards) {
            needed
                .extend(index["weight_map"].as_object()?.values().filter_map(|shard| Some(shard.as_str()?.to_owned())));
        }
        let parts = |name: &String| name.rsplit_once("-of-")?.1.split('.').next()?.parse::<usize>().ok();
        let counts: Vec<_> = choice.files.iter().filter_map(parts).collect();
        let whole =
            counts.iter().all(|&count| count <= counts.len()) && needed.iter().all(|name| present.contains(name));
        whole.then(|| choice.path_in(snapshot))
    }

    /// Waits for any other process that is downloading this blob.
    pub fn lock(&self, digest: &str) -> Result<File> {
        let path = self.locks.join(format!("{digest}.lock"));
        create_parent(&path)?;
        create_parent(&self.blob(digest))?;
        let file = File::create(&path).with_context(|| format!("cannot create {}", path.display()))?;
        file.lock().with_context(|| format!("cannot lock {}", path.display()))?;
        Ok(file)
    }

    /// The caller holds the blob's lock.
    pub fn link(&self, commit: &str, name: &str, digest: &str) -> Result<()> {
        let path = self.snapshot(commit).join(name);
        create_parent(&path)?;
        if path.symlink_metadata().is_ok() {
            fs::remove_file(&path)?;
        }
        let target = format!("{}blobs/{digest}", "../".repeat(2 + name.matches('/').count()));
        // Some mounted volumes have no links.
        let linked = std::os::unix::fs::symlink(target, &path).or_else(|_| fs::rename(self.blob(digest), &path));
        linked.with_context(|| format!("cannot create {}", path.display()))
    }

    pub fn set_ref(&self, revision: &str, commit: &str) -> Result<()> {
        if revision == commit { Ok(()) } else { self.replace(&format!("refs/{revision}"), commit) }
    }

    /// The names of all of a commit's files, as we or Python's tools noted them.
    fn listing(&self, commit: &str) -> Option<Vec<String>> {
        let read = |folder: &str| read_json(&self.folder.join(format!("{folder}/{commit}.json")));
        let own = read("listings").and_then(|names| serde_json::from_value(names).ok());
        own.or_else(|| Some(read("trees")?["files"].as_object()?.keys().cloned().collect()))
    }

    /// Not in `trees`, where Python's tools expect more of each file than we know.
    pub fn set_listing(&self, commit: &str, names: &[String]) -> Result<()> {
        self.replace(&format!("listings/{commit}.json"), &serde_json::to_string(names)?)
    }

    /// Writes a small file in one step. Containers that share a cache may share a process id, hence the lock.
    fn replace(&self, name: &str, text: &str) -> Result<()> {
        let _lock = self.lock("draft")?;
        let (path, draft) = (self.folder.join(name), self.folder.join("draft"));
        create_parent(&path)?;
        fs::write(&draft, text)
            .and_then(|()| fs::rename(&draft, &path))
            .with_context(|| format!("cannot write {}", path.display()))
    }
}
