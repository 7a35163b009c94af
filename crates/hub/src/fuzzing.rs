//! What `fuzz/` needs of the private parsers.

use std::path::{Path, PathBuf};

use crate::cache::{RepoCache, is_relative_name};
use crate::listing::RemoteFile;
pub use crate::listing::next_query;
use crate::selection::Wanted;
use crate::split_name;

/// The files that would be downloaded for `model`, from one page of a listing.
pub fn chosen(model: &str, page: &[u8]) -> Option<Vec<String>> {
    let files: Vec<RemoteFile> = serde_json::from_slice(page).ok()?;
    let names: Vec<_> = files.into_iter().filter(RemoteFile::is_usable).map(|file| file.path).collect();
    Some(
        Wanted { kind: crate::selection::Kind::Model, variant: split_name(model).ok()?.1, weights: true }
            .choose(&names)
            .ok()?
            .files,
    )
}

/// As [`crate::Hub::resolve`], but it looks nowhere else.
pub fn cached(cache: &Path, model: &str, revision: &str) -> Option<PathBuf> {
    let (repo, variant) = split_name(model).ok().filter(|_| is_relative_name(revision))?;
    Some(
        RepoCache::new(cache, repo)
            .complete_snapshot(revision, &Wanted { kind: crate::selection::Kind::Model, variant, weights: true })
            .ok()?
            .path,
    )
}
