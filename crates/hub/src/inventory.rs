//! The models in the cache.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use anyhow::Result;

use crate::Hub;
use crate::cache::{RepoCache, files_below};
use crate::selection::{ADAPTER_FILES, Kind, Wanted, is_projector};

pub struct Downloaded {
    /// As the command line takes it.
    pub name: String,
    /// Unless it is the branch `main`.
    pub revision: Option<String>,
    pub bytes: u64,
    pub is_adapter: bool,
    /// Its folder or GGUF file, or what is missing.
    pub path: Result<PathBuf>,
}

fn names_in(folder: &Path) -> impl Iterator<Item = String> + use<> {
    std::fs::read_dir(folder).into_iter().flatten().flatten().filter_map(|entry| entry.file_name().into_string().ok())
}

/// A GGUF file's name without its folder and its shard's number.
fn variant_of(file: &str) -> Option<&str> {
    let stem = file.rsplit('/').next()?.strip_suffix(".gguf").filter(|_| !is_projector(file))?;
    Some(stem.rsplit_once("-of-").and_then(|(numbered, _)| numbered.rsplit_once('-')).map_or(stem, |parts| parts.0))
}

impl Hub {
    /// By name. Of a repository's commits it has the branch `main`'s, or else each.
    pub fn downloaded(&self) -> Vec<Downloaded> {
        let repos =
            names_in(&self.cache).filter_map(|folder| Some(folder.strip_prefix("models--")?.replacen("--", "/", 1)));
        let mut all = Vec::new();
        for repo in repos {
            let cache = RepoCache::new(&self.cache, &repo);
            match cache.commit_of("main") {
                Some(commit) => all.extend(models_at(&repo, &cache, &commit)),
                None => all.extend(names_in(&cache.snapshot("")).flat_map(|commit| {
                    let models = models_at(&repo, &cache, &commit).into_iter();
                    models.map(move |model| Downloaded { revision: Some(commit.clone()), ..model })
                })),
            }
        }
        all.sort_by_key(|model| (model.name.to_lowercase(), model.revision.clone()));
        all
    }
}

fn models_at(repo: &str, cache: &RepoCache, commit: &str) -> Vec<Downloaded> {
    let snapshot = cache.snapshot(commit);
    let mut files = Vec::new();
    files_below(&snapshot, "", &mut files);
    let mut sizes = BTreeMap::<Option<&str>, u64>::new();
    for file in &files {
        *sizes.entry(variant_of(file)).or_default() += snapshot.join(file).metadata().map_or(0, |about| about.len());
    }
    if sizes.len() > 1 && !files.iter().any(|file| file.ends_with(".safetensors")) {
        sizes.remove(&None);
    }
    let is_adapter = files.iter().any(|file| file == ADAPTER_FILES[0]);
    let kind = if is_adapter { Kind::Adapter } else { Kind::Model };
    let model = |(variant, bytes): (Option<&str>, u64)| Downloaded {
        name: variant.map_or(repo.into(), |variant| format!("{repo}:{variant}")),
        revision: None,
        bytes,
        is_adapter,
        path: cache.complete_snapshot(commit, &Wanted { kind, variant, weights: true }).map(|found| found.path),
    };
    sizes.into_iter().map(model).collect()
}
