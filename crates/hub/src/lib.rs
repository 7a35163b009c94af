//! Finds a model on disk, or downloads it into the cache that Hugging Face's Python tools use.

mod cache;
mod client;
mod download;
mod fetch;
#[cfg(feature = "fuzzing")]
pub mod fuzzing;
mod http;
mod inventory;
mod listing;
mod media;
mod retry;
mod selection;
mod update;

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
pub use http::config as agent_config;
pub use inventory::Downloaded;
pub use media::MediaOptions;

use crate::cache::{RepoCache, Snapshot};
use crate::client::Client;
use crate::selection::{Kind, Wanted};
use crate::update::Plan;

#[derive(Clone)]
pub struct Hub {
    pub endpoint: String,
    pub cache: PathBuf,
    pub token: Option<String>,
    pub offline: bool,
    pub refresh: Refresh,
}

/// Without the token.
impl std::fmt::Debug for Hub {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        formatter.debug_struct("Hub").field("cache", &self.cache).finish_non_exhaustive()
    }
}

/// What to do about a branch or tag that is cached, and may have moved on the Hub.
#[derive(Clone, Copy, Default, PartialEq)]
pub enum Refresh {
    Never,
    /// Ask once and briefly. If that or the download fails, use the cached commit.
    #[default]
    Quick,
    /// Any failure is an error.
    Required,
}

fn variable(name: &str) -> Option<String> {
    std::env::var(name).ok().map(|value| value.trim().to_owned()).filter(|value| !value.is_empty())
}

fn is_on(name: &str) -> bool {
    variable(name).is_some_and(|value| ["1", "true", "yes", "on"].contains(&value.to_lowercase().as_str()))
}

fn path_in(name: &str) -> Option<PathBuf> {
    variable(name).map(|path| path.strip_prefix("~/").map_or(PathBuf::from(&path), |rest| user_home().join(rest)))
}

fn user_home() -> PathBuf {
    std::env::home_dir().unwrap_or_default()
}

fn hf_home() -> PathBuf {
    let caches = || path_in("XDG_CACHE_HOME").unwrap_or_else(|| user_home().join(".cache"));
    path_in("HF_HOME").unwrap_or_else(|| caches().join("huggingface"))
}

impl Hub {
    /// Reads the variables that `huggingface_hub` reads.
    pub fn from_env() -> Self {
        Self {
            endpoint: variable("HF_ENDPOINT").unwrap_or("https://huggingface.co".into()),
            cache: path_in("HF_HUB_CACHE").or(path_in("HUGGINGFACE_HUB_CACHE")).unwrap_or(hf_home().join("hub")),
            token: if is_on("HF_HUB_DISABLE_IMPLICIT_TOKEN") { None } else { Self::saved_token() },
            offline: is_on("HF_HUB_OFFLINE") || is_on("TRANSFORMERS_OFFLINE"),
            refresh: Refresh::default(),
        }
    }

    /// The token in the environment, or the one that `hf auth login` saved.
    pub fn saved_token() -> Option<String> {
        let from_file = || std::fs::read_to_string(path_in("HF_TOKEN_PATH").unwrap_or(hf_home().join("token"))).ok();
        let token = variable("HF_TOKEN").or(variable("HUGGING_FACE_HUB_TOKEN")).or_else(from_file)?;
        Some(token.trim().to_owned()).filter(|token| !token.is_empty())
    }

    /// The folder or file of a model: a local path, `owner/name`, or `owner/name:Q4_K_M` for one GGUF file.
    ///
    /// Without `weights`, only the config and the tokenizer are fetched.
    pub fn resolve(&self, model: &str, revision: Option<&str>, weights: bool) -> Result<PathBuf> {
        self.resolve_as(Kind::Model, model, revision, weights)
    }

    /// As [`Self::resolve`], but it never downloads weights.
    pub fn resolve_description(&self, model: &str, revision: Option<&str>) -> Result<PathBuf> {
        self.resolve_as(Kind::Description, model, revision, false)
    }

    /// The folder of a PEFT adapter.
    pub fn resolve_adapter(&self, name: &str) -> Result<PathBuf> {
        self.resolve_as(Kind::Adapter, name, None, true)
    }

    fn resolve_as(&self, kind: Kind, model: &str, revision: Option<&str>, weights: bool) -> Result<PathBuf> {
        let local = tokenmill_common::files::expand_home(model);
        if local.exists() {
            return Ok(local);
        }
        let (repo, variant) = split_name(model)?;
        let revision = revision.unwrap_or("main");
        ensure!(cache::is_relative_name(revision), "`{revision}` is not a branch, tag or commit");

        let cache = RepoCache::new(&self.cache, repo);
        let wanted = Wanted { kind, variant, weights };
        // Fetching one GGUF file moves the branch, and must not hide the others that are cached at an earlier commit.
        let variant_ref = variant.map(|variant| format!("{revision}:{}", variant.to_lowercase().replace('/', ":")));
        let cached = cache.complete_snapshot(revision, &wanted).or_else(|error| {
            variant_ref.as_ref().and_then(|name| cache.complete_snapshot(name, &wanted).ok()).ok_or(error)
        });
        let snapshot = match cached {
            cached if self.offline => cached.with_context(|| {
                format!(
                    "`{model}` at `{revision}` is not wholly in the cache, and HF_HUB_OFFLINE forbids downloading it"
                )
            })?,
            Ok(cached) if self.refresh == Refresh::Never || (cached.is_listed && cached.commit == revision) => cached,
            cached => self
                .update(&Client::new(self, repo), &cache, revision, &wanted, cached.ok())
                .with_context(|| format!("cannot get `{model}`"))?,
        };
        if let Some(name) = variant_ref.filter(|_| snapshot.commit != revision) {
            // A read-only cache cannot move its branch either.
            cache.set_ref(&name, &snapshot.commit).unwrap_or_default();
        }
        if !matches!(kind, Kind::Description) {
            tracing::info!("Using {model} at commit {} ({revision}).", snapshot.commit);
        }
        Ok(snapshot.path)
    }

    fn update(
        &self,
        client: &Client,
        cache: &RepoCache,
        revision: &str,
        wanted: &Wanted,
        cached: Option<Snapshot>,
    ) -> Result<Snapshot> {
        let fallback = cached.filter(|_| self.refresh == Refresh::Quick);
        let or_cached = |error: anyhow::Error, fallback: Option<Snapshot>| match fallback {
            Some(cached) => {
                tracing::warn!("Using the cached commit, which may be out of date: {error:#}");
                Ok(cached)
            }
            None => Err(error),
        };
        let latest = match client.revision(revision, fallback.is_some()) {
            Ok(latest) => latest,
            Err(error) => return or_cached(error, fallback),
        };
        let commit = &latest.commit;
        let path = match cache.complete_snapshot(commit, wanted) {
            Ok(snapshot) if snapshot.is_listed => snapshot.path,
            Ok(snapshot) if has_all(&cache.snapshot(commit), &latest.file_names(), wanted) => snapshot.path,
            _ => match Plan::new(client, &latest, wanted).and_then(|plan| plan.download(client, cache, commit)) {
                Ok(path) => path,
                // A snapshot of this very commit has not been shown to be whole, or has been shown not to be.
                Err(error) => return or_cached(error, fallback.filter(|cached| cached.commit != *commit)),
            },
        };
        // A tokenizer alone must not take the branch from a commit whose weights are cached.
        let has_weights = || cache.complete_snapshot(revision, &Wanted { weights: true, ..*wanted }).is_ok();
        if wanted.weights || !has_weights() {
            cache.set_ref(revision, commit).or_else(|error| fallback.map(drop).ok_or(error))?;
        }
        Ok(Snapshot { commit: latest.commit, path, is_listed: true })
    }
}

/// Whether a snapshot has all that is wanted of a commit's files.
fn has_all(snapshot: &Path, names: &[String], wanted: &Wanted) -> bool {
    wanted.choose(names).is_ok_and(|choice| choice.files.iter().all(|name| snapshot.join(name).exists()))
}

/// The repository, and what follows a colon.
fn split_name(model: &str) -> Result<(&str, Option<&str>)> {
    let (repo, variant) = model.split_once(':').map_or((model, None), |(repo, variant)| (repo, Some(variant)));
    let is_name = |part: &str| {
        !part.is_empty()
            && !part.starts_with('.')
            && part.chars().all(|c| c.is_ascii_alphanumeric() || "-_.".contains(c))
    };
    ensure!(
        repo.split('/').count() <= 2 && repo.split('/').all(is_name) && !repo.ends_with(".gguf"),
        "`{model}` does not exist here, and is not a Hub name such as owner/name"
    );
    Ok((repo, variant))
}
