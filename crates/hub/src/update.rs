//! Brings the cached snapshot of one commit up to what a server needs.

use std::path::PathBuf;

use anyhow::{Context, Result, bail, ensure};

use crate::cache::RepoCache;
use crate::client::{Client, Revision};
use crate::download;
use crate::listing::RemoteFile;
use crate::retry::Refused;
use crate::selection::{Choice, Kind, Wanted, is_redundant};

/// The files to have, of all those in a commit.
pub struct Plan {
    names: Vec<String>,
    choice: Choice,
    files: Vec<RemoteFile>,
}

impl Plan {
    pub fn new(client: &Client, revision: &Revision, wanted: &Wanted) -> Result<Self> {
        let (mut names, tree) = match client.tree(&revision.commit) {
            Ok(tree) => (tree.iter().map(|file| file.path.clone()).collect(), tree),
            // Some mirrors have no tree route.
            Err(error) if error.is::<Refused>() && !revision.file_names().is_empty() => (Vec::new(), Vec::new()),
            Err(error) => return Err(error),
        };
        names.extend(revision.file_names());
        names.sort();
        names.dedup();

        let mut choice = wanted.choose(&names)?;
        let mut files = Vec::new();
        ensure!(
            !(choice.is_gguf && wanted.kind == Kind::Description),
            "only a GGUF file's own header describes it; name the model that it was made from, or pull it first"
        );
        for name in &choice.files {
            let listed = tree.iter().find(|file| file.path == *name).cloned();
            match if listed.is_some() { listed } else { client.describe(&revision.commit, name)? } {
                Some(file) => files.push(file),
                None if is_redundant(name, &names) => names.retain(|other| other != name),
                None => bail!("{} lists {name} but does not have it", client.endpoint()),
            }
        }
        choice.files.retain(|name| names.contains(name));
        Ok(Self { names, choice, files })
    }

    pub fn download(&self, client: &Client, cache: &RepoCache, commit: &str) -> Result<PathBuf> {
        let snapshot = cache.snapshot(commit);
        let is_present = |file: &&RemoteFile| download::has_size(&snapshot.join(&file.path), file.size);
        let missing: Vec<_> = self.files.iter().filter(|file| !is_present(file)).collect();
        // The listing shows an interrupted download for what it is. A whole snapshot may lie in a read-only cache.
        cache.set_listing(commit, &self.names).or_else(|error| if missing.is_empty() { Ok(()) } else { Err(error) })?;
        for file in missing {
            download::fetch(client, cache, commit, file).with_context(|| format!("cannot download {}", file.path))?;
        }
        Ok(self.choice.path_in(snapshot))
    }
}
