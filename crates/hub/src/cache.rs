//! One repository in the shared cache: `blobs/DIGEST`, `snapshots/COMMIT/FILE` links to them, and `refs/REVISION`.

use std::collections::BTreeSet;
use std::fs::{self, File};
use std::path::{Component, Path, PathBuf};

use anyhow::{Context, Result, ensure};
use serde_json::Value;

use crate::selection::{ADDED_TOKENS, INDEX, Kind, MODULES, VOCABULARIES, WHOLE, Wanted, is_optional};

pub struct RepoCache {
    folder: PathBuf,
    locks: PathBuf,
}

/// A snapshot that has every file that it is known to need.
pub struct Snapshot {
    pub commit: String,
    /// Its folder, or a GGUF file.
    pub path: PathBuf,
    /// The commit's listing is cached too, so no file can be missing unnoticed.
    pub is_listed: bool,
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
pub fn files_below(folder: &Path, prefix: &str, names: &mut Vec<String>) {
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

    /// The commit that `revision` stood for when it was last downloaded.
    pub fn commit_of(&self, revision: &str) -> Option<String> {
        let saved = fs::read_to_string(self.folder.join("refs").join(revision));
        Some(saved.as_deref().unwrap_or(revision).trim().to_owned()).filter(|commit| is_hex(commit, 40))
    }

    /// The error says what is missing.
    pub fn complete_snapshot(&self, revision: &str, wanted: &Wanted) -> Result<Snapshot> {
        let commit = self.commit_of(revision).context("it has not been downloaded")?;
        let snapshot = self.snapshot(&commit);
        let mut present = Vec::new();
        files_below(&snapshot, "", &mut present);

        // A run may have stopped early or fetched only some files. Where it left the full listing, go by that.
        let listed = self.listing(&commit);
        let choice = wanted.choose(listed.as_ref().unwrap_or(&present))?;
        let mut needed = choice.files.clone();
        if !choice.is_gguf && listed.is_none() && wanted.kind != Kind::Adapter {
            if !needed.iter().any(|name| VOCABULARIES.contains(&name.as_str())) {
                needed.push("tokenizer.json".into());
            }
            needed.extend(self.usual_files(&commit).map(String::from));
        }
        let tokenizer_config = read_json(&snapshot.join("tokenizer_config.json")).unwrap_or_default();
        needed.retain(|name| name != ADDED_TOKENS || tokenizer_config["added_tokens_decoder"].is_null());
        let reads_shards = wanted.weights && !choice.is_gguf && !needed.iter().any(|name| name == WHOLE);
        if let Some(index) = read_json(&snapshot.join(INDEX)).filter(|_| reads_shards) {
            let shards = index["weight_map"].as_object().with_context(|| format!("{INDEX} has no weight_map"))?;
            needed.extend(shards.values().filter_map(|shard| Some(shard.as_str()?.to_owned())));
        }
        let absent = needed.into_iter().filter(|name| !present.contains(name));
        let (optional, missing): (BTreeSet<_>, _) = absent.partition(|name| is_optional(name));
        ensure!(missing.is_empty(), "{} lacks {}", snapshot.display(), Vec::from_iter(missing).join(", "));
        let parts = |name: &String| name.rsplit_once("-of-")?.1.split('.').next()?.parse::<usize>().ok();
        let counts: Vec<_> = choice.files.iter().filter_map(parts).collect();
        ensure!(counts.iter().all(|&count| count <= counts.len()), "{} lacks some shards", snapshot.display());
        Ok(Snapshot { path: choice.path_in(snapshot), commit, is_listed: listed.is_some() && optional.is_empty() })
    }

    /// The files whose absence would silently change results, but for those that Python's tools found not to exist.
    fn usual_files(&self, commit: &str) -> impl Iterator<Item = &'static str> {
        let config = read_json(&self.snapshot(commit).join("config.json")).unwrap_or_default();
        let class = config["architectures"][0].as_str().unwrap_or_default();
        let generates = class.ends_with("ForCausalLM") || class.ends_with("ForConditionalGeneration");
        let absent = self.folder.join(".no_exist").join(commit);
        [("tokenizer_config.json", true), ("generation_config.json", generates), (MODULES, class.ends_with("Model"))]
            .into_iter()
            .filter(move |&(name, is_usual)| is_usual && !absent.join(name).exists())
            .map(|(name, _)| name)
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
        let is_current = self.commit_of(revision).is_some_and(|saved| saved == commit);
        if is_current { Ok(()) } else { self.replace(&format!("refs/{revision}"), commit) }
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
        let path = self.folder.join(name);
        let draft = self.folder.join("draft");
        create_parent(&path)?;
        fs::write(&draft, text)
            .and_then(|()| fs::rename(&draft, &path))
            .with_context(|| format!("cannot write {}", path.display()))
    }
}
