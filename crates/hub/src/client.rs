//! The few requests that we make of the Hub.

use std::collections::HashSet;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use serde::Deserialize;
use ureq::http::{Response, Uri};
use ureq::tls::{RootCerts, TlsConfig};
use ureq::{Agent, Body};

use crate::Hub;
use crate::cache::is_hex;
use crate::listing::{RemoteFile, next_query};

const SEGMENT: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'_').remove(b'.');
const PATH: &AsciiSet = &SEGMENT.remove(b'/');
pub const MAX_REDIRECTS: usize = 10;
pub const USUAL_PATIENCE: Duration = Duration::from_secs(60);
/// The Hub lists a thousand files on each.
const MAX_PAGES: usize = 1000;

pub struct Client<'a> {
    hub: &'a Hub,
    repo: &'a str,
    agent: Agent,
}

/// A refusal by the Hub, which trying again will not mend.
#[derive(Debug)]
pub struct Refused(String);

impl std::fmt::Display for Refused {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        f.write_str(&self.0)
    }
}

impl std::error::Error for Refused {}

/// `patience` is for each read.
pub fn agent(max_redirects: u32, patience: Duration) -> Agent {
    let crypto = Arc::new(rustls::crypto::aws_lc_rs::default_provider());
    let tls = TlsConfig::builder().root_certs(RootCerts::PlatformVerifier).unversioned_rustls_crypto_provider(crypto);
    let config = Agent::config_builder()
        .tls_config(tls.build())
        .http_status_as_error(false)
        .max_redirects(max_redirects)
        .user_agent(concat!("tokenmill/", env!("CARGO_PKG_VERSION")))
        .timeout_connect(Some(Duration::from_secs(20)))
        .timeout_per_read(Some(patience));
    config.build().into()
}

impl<'a> Client<'a> {
    pub fn new(hub: &'a Hub, repo: &'a str) -> Self {
        let setting = std::env::var_os("HF_HUB_DOWNLOAD_TIMEOUT").unwrap_or_default();
        let patience = patience(&setting.to_string_lossy()).unwrap_or_else(|| {
            let seconds = USUAL_PATIENCE.as_secs();
            tracing::warn!(
                "HF_HUB_DOWNLOAD_TIMEOUT is {setting:?}, which is no number of seconds, so {seconds} is used."
            );
            USUAL_PATIENCE
        });
        Self { hub, repo, agent: agent(0, patience) }
    }

    fn endpoint(&self) -> &str {
        self.hub.endpoint.trim_end_matches('/')
    }

    pub fn commit(&self, revision: &str) -> Result<String> {
        #[derive(Deserialize)]
        struct Info {
            sha: String,
        }
        let url =
            format!("{}/api/models/{}/revision/{}", self.endpoint(), self.repo, utf8_percent_encode(revision, SEGMENT));
        let Info { sha } = json(self.get(&url, 0)?, &url)?;
        ensure!(is_hex(&sha, 40), "{url} names no commit");
        Ok(sha)
    }

    pub fn files(&self, commit: &str) -> Result<Vec<RemoteFile>> {
        let tree = format!("{}/api/models/{}/tree/{commit}", self.endpoint(), self.repo);
        let (mut next, mut seen, mut files) = (Some(format!("{tree}?recursive=true")), HashSet::new(), Vec::new());
        while let Some(url) = next {
            ensure!(seen.len() < MAX_PAGES && seen.insert(url.clone()), "the listing at {tree} never ends");
            let response = self.get(&url, 0)?;
            let query = response.headers().get_all("link").iter().find_map(|link| next_query(link.to_str().ok()?));
            // Keep to our endpoint, whatever host a mirror's link names.
            next = query.map(|query| format!("{tree}?{query}"));
            files.extend(json::<Vec<RemoteFile>>(response, &url)?);
        }
        files.retain(RemoteFile::is_usable);
        Ok(files)
    }

    /// A file's contents from `offset` on, or from the start if the status is not 206.
    pub fn contents(&self, commit: &str, path: &str, offset: u64) -> Result<Response<Body>> {
        self.get(
            &format!("{}/{}/resolve/{commit}/{}", self.endpoint(), self.repo, utf8_percent_encode(path, PATH)),
            offset,
        )
    }

    /// Follows redirects. The token only goes to the endpoint's own host and port, and never from HTTPS to HTTP.
    fn follow(&self, url: &str, offset: u64) -> Result<Response<Body>> {
        let home: Uri = url.parse()?;
        let mut url = home.clone();
        for _ in 0..MAX_REDIRECTS {
            let mut request = self.agent.get(&url);
            let as_secure = url.scheme() == home.scheme() || url.scheme_str() == Some("https");
            if let Some(token) = self.hub.token.as_ref().filter(|_| as_secure && url.authority() == home.authority()) {
                request = request.header("authorization", format!("Bearer {token}"));
            }
            if offset > 0 {
                request = request.header("range", format!("bytes={offset}-"));
            }
            let response = request.call()?;
            let Some(location) = response.headers().get("location").filter(|_| response.status().is_redirection())
            else {
                return Ok(response);
            };
            url = redirected(&url, location.to_str()?)?;
        }
        bail!("it redirects more than {MAX_REDIRECTS} times")
    }

    fn get(&self, url: &str, offset: u64) -> Result<Response<Body>> {
        let mut response = self
            .follow(url, offset)
            .with_context(|| format!("cannot reach {} for `{}`", self.endpoint(), self.repo))?;
        let status = response.status().as_u16();
        if response.status().is_success() {
            return Ok(response);
        }
        let code =
            response.headers().get("x-error-code").and_then(|code| code.to_str().ok()).unwrap_or_default().to_owned();
        let said = response.body_mut().read_to_string().unwrap_or_default();
        let said = format!("HTTP {status}: {:?}", said.chars().take(300).collect::<String>());
        let (repo, page) = (self.repo, format!("{}/{}", self.endpoint(), self.repo));
        let access = match self.hub.token {
            None => "set HF_TOKEN to the token of an account that has access",
            Some(_) => "check that HF_TOKEN is valid and that its account has access",
        };
        bail!(Refused(match (status, code.as_str()) {
            (_, "GatedRepo") => format!("`{repo}` is gated: accept its terms at {page}, and {access}"),
            (_, "RevisionNotFound") => format!("`{repo}` has no such revision ({said})"),
            (401 | 403 | 404, _) => format!(
                "`{repo}` is not a local path, and the Hub does not offer it ({said}); if it is private or gated, {access}"
            ),
            (408 | 429 | 500.., _) => bail!("the Hub is not answering properly ({said})"),
            _ => format!("the Hub refused {url} ({said})"),
        }))
    }
}

fn patience(setting: &str) -> Option<Duration> {
    /// As good as for ever, and no clock overflows with it.
    const LONGEST: f64 = 1e9;
    match setting.trim() {
        "" => Some(USUAL_PATIENCE),
        seconds => {
            seconds.parse().ok().filter(|&seconds| seconds > 0.0).map(|s| Duration::from_secs_f64(LONGEST.min(s)))
        }
    }
}

fn redirected(from: &Uri, location: &str) -> Result<Uri> {
    let (scheme, host) = (from.scheme_str().unwrap_or_default(), from.authority().map_or("", |host| host.as_str()));
    let url = match location {
        _ if location.starts_with("http://") || location.starts_with("https://") => location.to_owned(),
        _ if location.starts_with("//") => format!("{scheme}:{location}"),
        _ if location.starts_with('/') => format!("{scheme}://{host}{location}"),
        _ => format!("{scheme}://{host}{}/{location}", from.path().rsplit_once('/').map_or("", |parts| parts.0)),
    };
    Ok(url.parse()?)
}

fn json<T: serde::de::DeserializeOwned>(mut response: Response<Body>, url: &str) -> Result<T> {
    serde_json::from_slice(&response.body_mut().read_to_vec()?)
        .with_context(|| format!("the answer from {url} is not the Hub's"))
}

#[test]
fn a_timeout_is_any_positive_number_of_seconds() {
    let seconds = ["", " 5 ", "0.5", "1e30"].map(|setting| patience(setting).unwrap().as_secs_f64());
    assert_eq!(seconds, [60.0, 5.0, 0.5, 1e9]);
    assert_eq!(["5m", "0", "-1", "nan"].map(patience), [None; 4]);
}
