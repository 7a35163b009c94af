//! Any file on the web that a user names. It carries none of the Hub's credentials.

use std::io::Read;

use anyhow::{Result, ensure};

use crate::client::{MAX_REDIRECTS, USUAL_PATIENCE, agent};

pub fn fetch(url: &str, follow_redirects: bool) -> Result<impl Read + use<>> {
    let redirects = if follow_redirects { MAX_REDIRECTS as u32 } else { 0 };
    let response = agent(redirects, USUAL_PATIENCE).get(url).call()?;
    ensure!(response.status().is_success(), "its server answered {}", response.status());
    Ok(response.into_body().into_reader())
}
