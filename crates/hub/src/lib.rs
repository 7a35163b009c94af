//! Finds a model on disk, or downloads it into the cache that Hugging Face's Python tools use.

mod cache;
mod client;
mod download;
mod fetch;
#[cfg(feature = "fuzzing")]
pub mod fuzzing;
mod listing;
mod selection;

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
pub use fetch::fetch;

use crate::cache::RepoCache;
use crate::client::Client;
use crate::selection::Wanted;

#[derive(Clone)]
pub struct Hub {
    pub endpoint: String,
    pub cache: PathBuf,
    pub token: Option<String>,
    pub offline: bool,
}

impl Hub {
    /// Reads the variables that `huggingface_hub` reads.
    pub fn from_env() -> Self {
        let var = |name: &str| {
            std::env::var(name).ok().map(|value| value.trim().to_owned()).filter(|value| !value.is_empty())
        };
        let user = std::env::home_dir().unwrap_or_default();
        let path = |name: &str| {
            var(name).map(|path| path.strip_prefix("~/").map_or(PathBuf::from(&path), |rest| user.join(rest)))
        };
        let home = path("HF_HOME")
            .unwrap_or_else(|| path("XDG_CACHE_HOME").unwrap_or(user.join(".cache")).join("huggingface"));
        let saved_token = || std::fs::read_to_string(path("HF_TOKEN_PATH").unwrap_or(home.join("token"))).ok();
        let token = var("HF_TOKEN").or(var("HUGGING_FACE_HUB_TOKEN")).or_else(saved_token);
        let is_true =
            |name| var(name).is_some_and(|value| ["1", "true", "yes", "on"].contains(&value.to_lowercase().as_str()));
        Self {
            endpoint: var("HF_ENDPOINT").unwrap_or("https://huggingface.co".into()),
            cache: path("HF_HUB_CACHE").or(path("HUGGINGFACE_HUB_CACHE")).unwrap_or(home.join("hub")),
            token: token.map(|token| token.trim().to_owned()).filter(|token| !token.is_empty()),
            offline: is_true("HF_HUB_OFFLINE") || is_true("TRANSFORMERS_OFFLINE"),
        }
    }

    /// The folder or file of a model: a local path, `owner/name`, or `owner/name:Q4_K_M` for one GGUF file.
    ///
    /// A cached model needs no network. Without `weights`, only the config and the tokenizer are fetched.
    pub fn resolve(&self, model: &str, revision: Option<&str>, weights: bool) -> Result<PathBuf> {
        if Path::new(model).exists() {
            return Ok(model.into());
        }
        let (repo, variant) = split_name(model)?;
        let revision = revision.unwrap_or("main");
        ensure!(cache::is_relative_name(revision), "`{revision}` is not a branch, tag or commit");

        let (cache, wanted) = (RepoCache::new(&self.cache, repo), Wanted { variant, weights });
        if let Some(path) = cache.complete_snapshot(revision, &wanted) {
            return Ok(path);
        }
        if self.offline {
            bail!(
                "`{model}` at `{revision}` is not wholly in {}, and HF_HUB_OFFLINE forbids downloading it",
                self.cache.display()
            );
        }
        let client = Client::new(self, repo);
        let commit = client.commit(revision).with_context(|| format!("cannot find `{repo}` at `{revision}`"))?;
        let listing = client.files(&commit)?;
        let names: Vec<_> = listing.iter().map(|file| file.path.clone()).collect();
        let chosen = wanted.choose(&names).with_context(|| format!("cannot use `{model}`"))?;
        cache.set_listing(&commit, &names)?;
        for name in &chosen.files {
            let file = listing.iter().find(|file| file.path == *name).expect("the choice is from the listing");
            download::fetch(&client, &cache, &commit, file)
                .with_context(|| format!("cannot download {name} of `{repo}`"))?;
        }
        cache.set_ref(revision, &commit)?;
        Ok(chosen.path_in(cache.snapshot(&commit)))
    }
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
