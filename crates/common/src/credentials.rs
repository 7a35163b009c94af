//! The user and password in a URL.

use base64::prelude::{BASE64_STANDARD, Engine};
use percent_encoding::percent_decode_str;

/// A URL without its user and password, which no message may show, and those if it has any.
pub fn split_credentials(url: &str) -> (String, Option<&str>) {
    let parts = url.split_once("://").and_then(|(scheme, rest)| {
        let (credentials, _) = rest.split('/').next()?.rsplit_once('@')?;
        Some((format!("{scheme}://{}", &rest[credentials.len() + 1..]), Some(credentials)))
    });
    parts.unwrap_or((url.into(), None))
}

/// The `Authorization` header for them. ureq would send their percent escapes as they are.
pub fn basic_authorization(credentials: &str) -> String {
    let (user, password) = credentials.split_once(':').unwrap_or((credentials, ""));
    let decoded = Vec::from_iter(percent_decode_str(&format!("{user}:{password}")));
    format!("Basic {}", BASE64_STANDARD.encode(decoded))
}
