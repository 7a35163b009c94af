//! The few requests that we make of the Hub.

use std::collections::HashSet;
use std::time::Duration;

use anyhow::{Context, Error, Result, bail, ensure};
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use serde::Deserialize;
use serde::de::DeserializeOwned;
use tokenmill_common::{basic_authorization, split_credentials};
use ureq::http::{HeaderMap, Response, Uri};
use ureq::{Agent, Body};

use crate::Hub;
use crate::cache::{is_hex, is_relative_name};
use crate::http::{self, MAX_REDIRECTS, READ_TIMEOUT};
use crate::listing::{RemoteFile, next_query};
use crate::retry::{Busy, Refused, requested_wait, retrying};

const SEGMENT: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'_').remove(b'.');
const PATH: &AsciiSet = &SEGMENT.remove(b'/');
/// The Hub lists a thousand files on each.
const MAX_PAGES: usize = 1000;
/// How long a cached model's start waits to hear of a newer commit.
const QUICK_TIMEOUT: Duration = Duration::from_secs(2);
/// For a 429 that names no time.
const RATE_LIMIT_WAIT: Duration = Duration::from_secs(3);

pub struct Client<'a> {
    hub: &'a Hub,
    endpoint: String,
    credentials: Option<&'a str>,
    repo: &'a str,
    agent: Agent,
}

/// What a branch, tag or commit stands for.
#[derive(Deserialize)]
pub struct Revision {
    #[serde(rename = "sha")]
    pub commit: String,
    #[serde(default)]
    siblings: Vec<Sibling>,
}

#[derive(Deserialize)]
struct Sibling {
    rfilename: String,
}

impl Revision {
    pub fn file_names(&self) -> Vec<String> {
        self.siblings.iter().map(|file| file.rfilename.clone()).filter(|name| is_relative_name(name)).collect()
    }
}

#[derive(Clone, Copy)]
enum Ask {
    /// The body from this offset on.
    From(u64),
    /// The body, within this time.
    Within(Duration),
    Headers,
}

impl<'a> Client<'a> {
    pub fn new(hub: &'a Hub, repo: &'a str) -> Self {
        let (endpoint, credentials) = split_credentials(hub.endpoint.trim_end_matches('/'));
        let agent = http::config(timeout("HF_HUB_DOWNLOAD_TIMEOUT", READ_TIMEOUT)).build().into();
        Self { hub, endpoint, credentials, repo, agent }
    }

    pub fn endpoint(&self) -> &str {
        &self.endpoint
    }

    /// With `quick` there is one attempt, and a short one.
    pub fn revision(&self, revision: &str, quick: bool) -> Result<Revision> {
        let endpoint = self.endpoint();
        let repo = self.repo;
        let url = format!("{endpoint}/api/models/{repo}/revision/{}", utf8_percent_encode(revision, SEGMENT));
        let found = match quick {
            true => self.json(&url, Ask::Within(timeout("HF_HUB_ETAG_TIMEOUT", QUICK_TIMEOUT))),
            false => retrying(|| self.json(&url, Ask::From(0))),
        };
        let (found, _): (Revision, _) = found.map_err(|error| match refusal_status(&error) {
            Some(401 | 403 | 404) => error.context(format!("cannot find `{repo}` at `{revision}` here or on the Hub")),
            _ => error,
        })?;
        ensure!(is_hex(&found.commit, 40), "{url} names no commit");
        Ok(found)
    }

    /// Every file with its size and digest.
    pub fn tree(&self, commit: &str) -> Result<Vec<RemoteFile>> {
        let tree = format!("{}/api/models/{}/tree/{commit}", self.endpoint(), self.repo);
        let mut next = Some(format!("{tree}?recursive=true"));
        let mut seen = HashSet::new();
        let mut files = Vec::new();
        while let Some(url) = next {
            ensure!(seen.len() < MAX_PAGES && seen.insert(url.clone()), "the listing at {tree} never ends");
            let (page, headers): (Vec<RemoteFile>, _) = retrying(|| self.json(&url, Ask::From(0)))?;
            let query = headers.get_all("link").iter().find_map(|link| next_query(link.to_str().ok()?));
            // Keep to our endpoint, whatever host a mirror's link names.
            next = query.map(|query| format!("{tree}?{query}"));
            files.extend(page);
        }
        files.retain(RemoteFile::is_usable);
        Ok(files)
    }

    /// One file's size and digest, or `None` if the endpoint lacks it.
    pub fn describe(&self, commit: &str, path: &str) -> Result<Option<RemoteFile>> {
        let url = self.file_url(commit, path);
        let response = match retrying(|| self.request(&url, Ask::Headers)) {
            Err(error) if refusal_status(&error) == Some(404) => return Ok(None),
            response => response?,
        };
        let header = |names: [&str; 2]| names.iter().find_map(|&name| response.headers().get(name)?.to_str().ok());
        let digest = header(["x-linked-etag", "etag"]).map(|tag| tag.trim_start_matches("W/").trim_matches('"'));
        let size = header(["x-linked-size", "content-length"]).and_then(|size| size.parse().ok());
        let (digest, size) = digest.zip(size).with_context(|| format!("{url} has no ETag or no length"))?;
        Ok(Some(RemoteFile::new(path, size, digest)))
    }

    /// A file's contents from `offset` on, or from the start if the status is not 206.
    pub fn contents(&self, commit: &str, path: &str, offset: u64) -> Result<Response<Body>> {
        self.request(&self.file_url(commit, path), Ask::From(offset))
    }

    fn file_url(&self, commit: &str, path: &str) -> String {
        format!("{}/{}/resolve/{commit}/{}", self.endpoint(), self.repo, utf8_percent_encode(path, PATH))
    }

    fn json<T: DeserializeOwned>(&self, url: &str, ask: Ask) -> Result<(T, HeaderMap)> {
        let (head, mut body) = self.request(url, ask)?.into_parts();
        let value = serde_json::from_slice(&body.read_to_vec()?).map_err(|error| Refused {
            status: head.status.as_u16(),
            message: format!("the answer from {url} is not the Hub's: {error}"),
        })?;
        Ok((value, head.headers))
    }

    fn authorization(&self) -> Option<String> {
        let bearer = self.hub.token.as_ref().map(|token| format!("Bearer {token}"));
        bearer.or_else(|| self.credentials.map(basic_authorization))
    }

    /// Follows redirects. The token and the password only go to the endpoint's own host and port, and never from HTTPS to HTTP.
    fn follow(&self, url: &str, ask: Ask) -> Result<Response<Body>> {
        let home: Uri = url.parse()?;
        let mut url = home.clone();
        for _ in 0..MAX_REDIRECTS {
            let as_secure = url.scheme() == home.scheme() || url.scheme_str() == Some("https");
            let is_home = as_secure && url.authority() == home.authority();
            let target = url.to_string();
            let mut request = match ask {
                Ask::Headers => self.agent.head(target),
                Ask::Within(limit) => self.agent.get(target).config().timeout_global(Some(limit)).build(),
                Ask::From(0) => self.agent.get(target),
                Ask::From(offset) => self.agent.get(target).header("range", format!("bytes={offset}-")),
            };
            if let Some(authorization) = self.authorization().filter(|_| is_home) {
                request = request.header("authorization", authorization);
            }
            let response = request.config().proxy(http::proxy_for(&url)?).build().call()?;
            // A large file's digest is on the redirect to its storage.
            let describes = matches!(ask, Ask::Headers) && response.headers().contains_key("x-linked-size");
            match http::redirect(&url, &response)? {
                Some(next) if !describes => url = next,
                _ => return Ok(response),
            }
        }
        bail!("it redirects more than {MAX_REDIRECTS} times")
    }

    fn request(&self, url: &str, ask: Ask) -> Result<Response<Body>> {
        let repo = self.repo;
        let endpoint = self.endpoint();
        let mut response = self.follow(url, ask).with_context(|| format!("cannot reach {endpoint} for `{repo}`"))?;
        let status = response.status().as_u16();
        let headers = response.headers().clone();
        if response.status().is_success() || headers.contains_key("x-linked-size") && matches!(ask, Ask::Headers) {
            return Ok(response);
        }
        let body = response.body_mut().read_to_string().unwrap_or_default();
        let reply = format!("HTTP {status}: {:?}", body.chars().take(300).collect::<String>());
        let access = match self.hub.token {
            None => "set HF_TOKEN to the token of an account that has access",
            Some(_) => "check that HF_TOKEN is valid and that its account has access",
        };
        let message = match (status, headers.get("x-error-code").and_then(|code| code.to_str().ok())) {
            (_, Some("GatedRepo")) => format!("`{repo}` is gated: accept its terms at {endpoint}/{repo}, and {access}"),
            (_, Some("RevisionNotFound")) => format!("`{repo}` has no such revision ({reply})"),
            (401 | 403, _) | (_, Some("RepoNotFound")) => {
                format!("{url} is refused ({reply}); if `{repo}` is private or gated, {access}")
            }
            (429, _) => bail!(Busy { reply, wait: requested_wait(&headers).or(Some(RATE_LIMIT_WAIT)) }),
            (408 | 500 | 502.., _) => bail!(Busy { reply, wait: requested_wait(&headers) }),
            _ => format!("{url} is refused ({reply})"),
        };
        bail!(Refused { status, message })
    }
}

fn refusal_status(error: &Error) -> Option<u16> {
    error.downcast_ref::<Refused>().map(|refused| refused.status)
}

fn timeout(variable: &str, default: Duration) -> Duration {
    let setting = std::env::var_os(variable).unwrap_or_default();
    parse_timeout(&setting.to_string_lossy(), default).unwrap_or_else(|| {
        tracing::warn!("{variable} is {setting:?}, which is no number of seconds, so {} is used.", default.as_secs());
        default
    })
}

fn parse_timeout(setting: &str, default: Duration) -> Option<Duration> {
    /// As good as for ever, and no clock overflows with it.
    const LONGEST: f64 = 1e9;
    match setting.trim() {
        "" => Some(default),
        seconds => {
            seconds.parse().ok().filter(|&seconds| seconds > 0.0).map(|s| Duration::from_secs_f64(LONGEST.min(s)))
        }
    }
}

#[test]
fn a_timeout_is_any_positive_number_of_seconds() {
    let parse = |setting| parse_timeout(setting, READ_TIMEOUT);
    assert_eq!(["", " 5 ", "0.5", "1e30"].map(|setting| parse(setting).unwrap().as_secs_f64()), [60.0, 5.0, 0.5, 1e9]);
    assert_eq!(["5m", "0", "-1", "nan"].map(parse), [None; 4]);
}
