//! Fetching one worker's `/metrics`.

use std::io::ErrorKind;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use tokenmill_common::{basic_authorization, split_credentials};
use ureq::Agent;
use ureq::config::RedirectAuthHeaders::{Never, SameHost};
use ureq::http::Uri;
use ureq::tls::{RootCerts, TlsConfig};

use super::exposition::Page;

const LARGEST_PAGE: u64 = 64 << 20;

#[derive(Clone)]
pub struct Worker {
    url: String,
    /// The URL without its query.
    pub name: String,
    pub host: String,
    agent: Agent,
    authorization: Option<String>,
}

pub struct Answer {
    pub at: Instant,
    pub page: Result<Page>,
    /// Nothing listens there.
    pub refused: bool,
}

impl Worker {
    /// `address` is the server's root, its `/v1` or its `/metrics`.
    pub fn new(address: &str, api_key: Option<&str>, timeout: Duration) -> Result<Self> {
        let uri: Uri = address.parse()?;
        let (scheme, authority) = uri.scheme_str().zip(uri.authority()).context("it has no host")?;
        let path = uri.path().trim_end_matches('/');
        let root = path.strip_suffix("/metrics").or(path.strip_suffix("/v1")).unwrap_or(path);
        let query = uri.query().map(|query| format!("?{query}")).unwrap_or_default();

        let origin = format!("{scheme}://{authority}");
        let (origin, credentials) = split_credentials(&origin);

        let crypto = Arc::new(rustls::crypto::aws_lc_rs::default_provider());
        let tls = TlsConfig::builder().root_certs(RootCerts::PlatformVerifier);
        let config = Agent::config_builder()
            .tls_config(tls.unversioned_rustls_crypto_provider(crypto).build())
            .proxy(None)
            .redirect_auth_headers(if api_key.is_some() { Never } else { SameHost })
            .timeout_global(Some(timeout))
            // uvicorn closes a connection after 5 idle seconds, just as the next poll would use it.
            .max_idle_connections(0);
        Ok(Self {
            url: format!("{origin}{root}/metrics{query}"),
            name: format!("{origin}{root}/metrics"),
            host: authority.host().to_ascii_lowercase(),
            agent: config.build().into(),
            authorization: api_key.map(|key| format!("Bearer {key}")).or_else(|| credentials.map(basic_authorization)),
        })
    }

    pub fn is_same(&self, other: &Self) -> bool {
        self.url == other.url
    }

    pub fn ask(&self) -> Answer {
        let mut request = self.agent.get(&self.url);
        if let Some(authorization) = &self.authorization {
            request = request.header("authorization", authorization);
        }
        let response = request.call();
        let at = Instant::now();
        let text = response.and_then(|mut page| page.body_mut().with_config().limit(LARGEST_PAGE).read_to_string());
        let refused = matches!(&text, Err(ureq::Error::Io(error)) if error.kind() == ErrorKind::ConnectionRefused);
        let text = text.map_err(|error| match error {
            ureq::Error::Io(error) => error.into(),
            ureq::Error::Timeout(_) => anyhow::anyhow!("it did not answer within the window"),
            ureq::Error::StatusCode(status) => anyhow::anyhow!("it answered HTTP {status}"),
            other => other.into(),
        });
        Answer { at, refused, page: text.and_then(|text| Page::parse(&text)) }
    }
}
