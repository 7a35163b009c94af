//! The HTTP client under every download: TLS, proxies and redirects.

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use percent_encoding::{AsciiSet, CONTROLS, percent_encode};
use ureq::config::ConfigBuilder;
use ureq::http::{Response, Uri};
use ureq::tls::{RootCerts, TlsConfig};
use ureq::typestate::AgentScope;
use ureq::{Agent, Body, Proxy};

pub const MAX_REDIRECTS: usize = 10;
pub const READ_TIMEOUT: Duration = Duration::from_secs(60);

/// Callers follow redirects themselves, since each hop needs its own proxy and checks.
pub fn config(read_timeout: Duration) -> ConfigBuilder<AgentScope> {
    let crypto = Arc::new(rustls::crypto::aws_lc_rs::default_provider());
    let tls = TlsConfig::builder().root_certs(RootCerts::PlatformVerifier).unversioned_rustls_crypto_provider(crypto);
    Agent::config_builder()
        .tls_config(tls.build())
        .http_status_as_error(false)
        .max_redirects(0)
        .user_agent(concat!("tokenmill/", env!("CARGO_PKG_VERSION")))
        .timeout_connect(Some(Duration::from_secs(20)))
        .timeout_per_read(Some(read_timeout))
}

/// The proxy that the environment names for `url`. ureq's own choice skips a value that it cannot parse.
pub fn proxy_for(url: &Uri) -> Result<Option<Proxy>> {
    choose_proxy(url, |name| std::env::var(name).ok())
}

fn choose_proxy(url: &Uri, variable: impl Fn(&str) -> Option<String>) -> Result<Option<Proxy>> {
    let setting = |prefix: &str| {
        let name = format!("{prefix}_proxy");
        [name.clone(), name.to_uppercase()].into_iter().find_map(|name| {
            let value = variable(&name)?.trim().to_owned();
            (!value.is_empty()).then_some((name, value))
        })
    };
    let Some((name, value)) = setting(url.scheme_str().unwrap_or("http")).or_else(|| setting("all")) else {
        return Ok(None);
    };
    // The value may hold a password, so the error leaves it out.
    let proxy = Proxy::new(&value).with_context(|| format!("{name} is not an HTTP, HTTPS or SOCKS proxy's URL"))?;
    let mut exempt = Proxy::builder(proxy.protocol());
    for host in setting("no").unwrap_or_default().1.split(',').map(str::trim).filter(|host| !host.is_empty()) {
        let domain = host.trim_start_matches('.');
        exempt = exempt.no_proxy(domain).no_proxy(&format!(".{domain}"));
    }
    Ok((!exempt.build()?.is_no_proxy(url)).then_some(proxy))
}

/// People and servers write spaces and accents as they are, and browsers escape them.
pub fn escape(url: &[u8]) -> String {
    const UNSAFE: &AsciiSet = &CONTROLS.add(b' ').add(b'"').add(b'<').add(b'>').add(b'`');
    percent_encode(url.trim_ascii(), UNSAFE).to_string()
}

/// Where `response` sends a request for `from`, if it is a redirect.
pub fn redirect(from: &Uri, response: &Response<Body>) -> Result<Option<Uri>> {
    let Some(location) = response.headers().get("location").filter(|_| response.status().is_redirection()) else {
        return Ok(None);
    };
    let location = &escape(location.as_bytes());
    let scheme = from.scheme_str().unwrap_or_default();
    let host = from.authority().map_or("", |host| host.as_str());
    let url = match location {
        _ if location.starts_with("http://") || location.starts_with("https://") => location.to_owned(),
        _ if location.starts_with("//") => format!("{scheme}:{location}"),
        _ if location.starts_with('/') => format!("{scheme}://{host}{location}"),
        _ => format!("{scheme}://{host}{}/{location}", from.path().rsplit_once('/').map_or("", |parts| parts.0)),
    };
    Ok(Some(url.parse()?))
}

#[test]
fn the_schemes_own_proxy_comes_first_and_a_wrong_one_is_an_error() {
    let chosen = |settings: &[(&str, &str)]| {
        let variable = |name: &str| settings.iter().find(|setting| setting.0 == name).map(|found| found.1.to_owned());
        let proxy = choose_proxy(&Uri::from_static("https://files.hub.example/a"), variable);
        proxy.map(|proxy| proxy.map(|proxy| proxy.port())).map_err(|error| format!("{error:#}"))
    };
    let all = ("ALL_PROXY", "socks5://localhost:1");
    assert_eq!(chosen(&[]), Ok(None));
    assert_eq!(chosen(&[all, ("http_proxy", "localhost:2"), ("https_proxy", " ")]), Ok(Some(1)));
    assert_eq!(chosen(&[all, ("HTTPS_PROXY", "localhost:3")]), Ok(Some(3)));
    for exempt in ["*", "a, hub.example", ".hub.example", "files.hub.example"] {
        assert_eq!(chosen(&[all, ("NO_PROXY", exempt)]), Ok(None), "{exempt}");
    }
    assert_eq!(chosen(&[all, ("no_proxy", "b.example,")]), Ok(Some(1)));
    let error = chosen(&[("all_proxy", "gopher://user:secret@localhost")]).unwrap_err();
    assert!(error.contains("all_proxy") && !error.contains("secret"), "{error}");
}

#[test]
fn a_redirect_is_escaped_once() {
    let response = Response::builder().status(302).header("location", "my café%21.png".as_bytes());
    let next = redirect(&Uri::from_static("http://host/a/b"), &response.body(Body::builder().data("")).unwrap());
    assert_eq!(next.unwrap().unwrap(), "http://host/a/my%20caf%C3%A9%21.png");
}
