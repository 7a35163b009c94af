//! Downloads that resume, and that take their final name only once their digest is right.

use std::fs::{self, File};
use std::io::{self, Read, Seek};
use std::path::Path;

use anyhow::{Context, Result, ensure};
use aws_lc_rs::digest::{self, Algorithm, SHA1_FOR_LEGACY_USE_ONLY, SHA256};
use indicatif::{ProgressBar, ProgressStyle};
use tokenmill_common::byte_size;

use crate::cache::{RepoCache, is_hex};
use crate::client::Client;
use crate::listing::RemoteFile;
use crate::retry::back_off;

pub fn has_size(path: &Path, size: u64) -> bool {
    path.metadata().is_ok_and(|found| found.len() == size)
}

pub fn fetch(client: &Client, cache: &RepoCache, commit: &str, file: &RemoteFile) -> Result<()> {
    let digest = file.digest();
    // The Hub hides a gated file's digest. Asking for the file tells why.
    if !is_hex(digest, 40) && !is_hex(digest, 64) {
        client.contents(commit, &file.path, 0)?;
        anyhow::bail!("the Hub gave no digest for it");
    }
    let _lock = cache.lock(digest)?;
    if has_size(&cache.snapshot(commit).join(&file.path), file.size) {
        return Ok(());
    }
    let blob = cache.blob(digest);
    if !has_size(&blob, file.size) {
        let partial = blob.with_extension("incomplete");
        let resumed = partial.exists();
        tracing::info!("Downloading {} ({})", file.path, byte_size(file.size as usize));
        let whole = download(client, commit, file, &partial)? || (resumed && download(client, commit, file, &partial)?);
        ensure!(whole, "what arrived does not match its checksum");
        fs::rename(&partial, &blob)?;
    }
    cache.link(commit, &file.path, digest)
}

/// Completes `path`, and removes it again unless its digest is right.
fn download(client: &Client, commit: &str, file: &RemoteFile, path: &Path) -> Result<bool> {
    let out = File::options().read(true).append(true).create(true).open(path);
    let mut out = out.with_context(|| format!("cannot write {}", path.display()))?;
    let style = ProgressStyle::with_template("{msg} [{bar:30}] {bytes}/{total_bytes} {bytes_per_sec} {eta}")?
        .progress_chars("=> ");
    let bar = ProgressBar::new(file.size).with_style(style).with_message(file.path.clone());

    let mut failures = 0;
    let mut furthest = out.metadata()?.len();
    while out.metadata()?.len() < file.size {
        let Err(error) = append(client, commit, file, &mut out, &bar) else { break };
        let len = out.metadata()?.len();
        failures = if len > furthest { 0 } else { failures + 1 };
        furthest = furthest.max(len);
        back_off(error, failures)
            .with_context(|| format!("it stopped after {len} of {} bytes; run again to resume", file.size))?;
    }
    bar.finish_and_clear();

    out.sync_all()?;
    out.rewind()?;
    let found = match file.digest().len() {
        64 => hex_digest(&SHA256, "", out)?,
        _ => hex_digest(&SHA1_FOR_LEGACY_USE_ONLY, &format!("blob {}\0", file.size), out)?,
    };
    if found != file.digest() {
        fs::remove_file(path)?;
    }
    Ok(found == file.digest())
}

fn append(client: &Client, commit: &str, file: &RemoteFile, out: &mut File, bar: &ProgressBar) -> Result<()> {
    let response = client.contents(commit, &file.path, out.metadata()?.len())?;
    if response.status() != 206 {
        out.set_len(0)?;
    }
    let offset = out.metadata()?.len();
    bar.set_position(offset);
    let body = bar.wrap_read(response.into_body().into_reader().take(file.size - offset));
    let copied = io::copy(&mut io::BufReader::with_capacity(1 << 20, body), out)?;
    ensure!(offset + copied == file.size, "the connection closed early");
    Ok(())
}

fn hex_digest(algorithm: &'static Algorithm, prefix: &str, mut file: File) -> Result<String> {
    let mut hasher = digest::Context::new(algorithm);
    let mut buffer = vec![0; 1 << 20];
    hasher.update(prefix.as_bytes());
    while let len @ 1.. = file.read(&mut buffer)? {
        hasher.update(&buffer[..len]);
    }
    Ok(hasher.finish().as_ref().iter().map(|byte| format!("{byte:02x}")).collect())
}
