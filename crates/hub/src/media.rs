//! The image or the recording that a request names by a URL.

use std::io::Read;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use base64::Engine;
use base64::engine::general_purpose::STANDARD_PAD_INDIFFERENT;
use percent_encoding::percent_decode_str;

use crate::fetch::fetch;

/// Where requests may take those from, besides data URLs.
#[derive(Clone, Debug, Default)]
pub struct MediaOptions {
    /// `None` allows no local file.
    pub folder: Option<PathBuf>,
    /// Empty allows every public address.
    pub domains: Vec<String>,
}

impl MediaOptions {
    /// Reads a file or a download no further than one byte past `limit`, and downloads for no longer than `timeout`.
    pub fn read(&self, url: &str, limit: usize, timeout: Option<Duration>) -> Result<Vec<u8>> {
        match url.split_once(':').map(|(scheme, rest)| (scheme.to_lowercase(), rest)) {
            Some((scheme, rest)) if scheme == "data" => {
                let (_, data) = rest.split_once(";base64,").context("a data URL must be in base64")?;
                let data: Vec<_> = data.bytes().filter(|byte| !byte.is_ascii_whitespace()).collect();
                STANDARD_PAD_INDIFFERENT.decode(data).context("the data is not valid base64")
            }
            Some((scheme, _)) if scheme == "http" || scheme == "https" => {
                let deadline = timeout.map(|timeout| Instant::now() + timeout);
                let bytes = fetch(url, &self.domains, deadline).and_then(|source| read_past(source, limit));
                let is_late = bytes.is_err() && deadline.is_some_and(|deadline| deadline <= Instant::now());
                ensure!(!is_late, "it did not arrive within {:.1?}", timeout.unwrap_or_default());
                bytes
            }
            Some((scheme, rest)) if scheme == "file" => {
                let path = percent_decode_str(rest.strip_prefix("//").unwrap_or(rest)).decode_utf8()?;
                read_past(self.open(Path::new(&*path))?, limit)
            }
            _ => bail!("it must start with data:, http:, https: or file:"),
        }
    }

    /// A relative path starts at the folder.
    fn open(&self, path: &Path) -> Result<std::fs::File> {
        let folder = self.folder.as_ref().context("local files need --allowed-local-media-path")?;
        let real = |path: &Path| path.canonicalize().with_context(|| format!("cannot open {}", path.display()));
        let file = real(&folder.join(path))?;
        ensure!(file.starts_with(real(folder)?), "{} is outside --allowed-local-media-path", path.display());
        ensure!(file.is_file(), "{} is not a file", path.display());
        std::fs::File::open(&file).with_context(|| format!("cannot open {}", path.display()))
    }
}

fn read_past(source: impl Read, limit: usize) -> Result<Vec<u8>> {
    let mut bytes = Vec::new();
    source.take((limit as u64).saturating_add(1)).read_to_end(&mut bytes)?;
    Ok(bytes)
}
