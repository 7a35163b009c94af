//! A file on the web that a request names. It carries none of the Hub's credentials.

use std::io::Read;
use std::net::{IpAddr, ToSocketAddrs};
use std::time::Instant;

use anyhow::{Context, Result, bail, ensure};
use ureq::Agent;
use ureq::config::Config;
use ureq::http::Uri;
use ureq::unversioned::resolver::{DefaultResolver, ResolvedSocketAddrs, Resolver};
use ureq::unversioned::transport::{DefaultConnector, NextTimeout};

use crate::http::{self, MAX_REDIRECTS, READ_TIMEOUT};

/// Downloads from `allowed_hosts`, or if that is empty from any public address. Redirects are held to the same rule.
pub fn fetch(url: &str, allowed_hosts: &[String], deadline: Option<Instant>) -> Result<impl Read + use<>> {
    let mut url: Uri = http::escape(url.as_bytes()).parse()?;
    for _ in 0..MAX_REDIRECTS {
        let host = url.host().unwrap_or_default().trim_matches(['[', ']']);
        let proxy = http::proxy_for(&url)?;
        let time_left = deadline.map(|deadline| deadline.saturating_duration_since(Instant::now()));
        let config = http::config(READ_TIMEOUT).timeout_global(time_left).proxy(proxy.clone()).build();
        let agent = if !allowed_hosts.is_empty() {
            let is_listed =
                allowed_hosts.iter().any(|allowed| allowed.trim_matches(['[', ']']).eq_ignore_ascii_case(host));
            ensure!(is_listed, "{host} is not among --allowed-media-domains");
            config.into()
        } else if proxy.is_some() {
            // The proxy may be private itself, and it resolves the host on its own.
            let addresses = (host, 0).to_socket_addrs();
            let addresses = addresses.with_context(|| format!("cannot tell whether {host} is public; {ADVICE}"))?;
            require_public(host, addresses.map(|address| address.ip()))?;
            config.into()
        } else {
            Agent::with_parts(config, DefaultConnector::default(), PublicResolver)
        };
        let response = agent.get(&url).call().map_err(|error| match error {
            ureq::Error::Other(cause) => anyhow::Error::from_boxed(cause),
            error => error.into(),
        })?;
        match http::redirect(&url, &response)? {
            Some(next) => url = next,
            None if response.status().is_success() => return Ok(response.into_body().into_reader()),
            None => bail!("its server answered {}", response.status()),
        }
    }
    bail!("it redirects more than {MAX_REDIRECTS} times")
}

const ADVICE: &str = "name it in --allowed-media-domains to allow it";

/// Checks the very addresses that the connection will use, so a name cannot change its answer in between.
#[derive(Debug)]
struct PublicResolver;

impl Resolver for PublicResolver {
    fn resolve(&self, url: &Uri, config: &Config, timeout: NextTimeout) -> Result<ResolvedSocketAddrs, ureq::Error> {
        let addresses = DefaultResolver::default().resolve(url, config, timeout)?;
        require_public(url.host().unwrap_or_default(), addresses.iter().map(|address| address.ip()))
            .map_err(|error| ureq::Error::Other(error.into()))?;
        Ok(addresses)
    }
}

fn require_public(host: &str, mut addresses: impl Iterator<Item = IpAddr>) -> Result<()> {
    ensure!(addresses.all(is_public), "{host} is not a public address; {ADVICE}");
    Ok(())
}

/// By IANA's registries of special addresses. `IpAddr::is_global` is not stable yet.
fn is_public(address: IpAddr) -> bool {
    match address.to_canonical() {
        IpAddr::V4(v4) => {
            let is_special =
                matches!(v4.octets(), [0 | 224.., ..] | [100, 64..128, ..] | [192, 0, 0, _] | [198, 18 | 19, ..]);
            !(is_special || v4.is_private() || v4.is_loopback() || v4.is_link_local() || v4.is_documentation())
        }
        IpAddr::V6(v6) => match v6.segments() {
            // NAT64 and 6to4 carry an IPv4 address.
            [0x64, 0xff9b, 0, 0, 0, 0, high, low] | [0x2002, high, low, ..] => {
                is_public(IpAddr::V4((u32::from(high) << 16 | u32::from(low)).into()))
            }
            [0x2001, ..0x200 | 0xdb8, ..] => false,
            [first, ..] => (0x2000..0x3fff).contains(&first),
        },
    }
}

#[test]
fn only_addresses_of_the_open_internet_are_public() {
    let private = "127.0.0.1 0.0.0.0 10.1.2.3 172.31.0.1 192.168.0.1 169.254.1.1 100.100.1.1 198.18.0.1 224.0.0.1 \
                   255.255.255.255 :: ::1 ::ffff:10.0.0.1 fd00::1 fe80::1 ff02::1 64:ff9b::7f00:1 2002:a00:1:: 2001::1";
    let public = "1.2.3.4 100.128.0.1 172.32.0.1 ::ffff:1.2.3.4 2600::1 2001:4000::1 64:ff9b::102:304";
    for (addresses, expected) in [(private, false), (public, true)] {
        for address in addresses.split_whitespace() {
            assert_eq!(is_public(address.parse().unwrap()), expected, "{address}");
        }
    }
}
