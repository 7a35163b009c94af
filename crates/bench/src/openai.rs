//! What streamed and whole replies of OpenAI's routes have in common.

use anyhow::{Result, bail};
use serde::Deserialize;

#[derive(Default, Deserialize)]
pub struct Usage {
    pub prompt_tokens: Option<usize>,
    pub completion_tokens: Option<usize>,
    prompt_tokens_details: Option<PromptDetails>,
}

#[derive(Deserialize)]
struct PromptDetails {
    cached_tokens: Option<usize>,
}

impl Usage {
    pub fn cached_tokens(&self) -> Option<usize> {
        self.prompt_tokens_details.as_ref()?.cached_tokens
    }
}

/// A server may give a reply up after it has sent its status.
pub fn require_success(finish_reason: Option<&str>) -> Result<()> {
    match finish_reason {
        Some(reason @ ("abort" | "error")) => bail!("the server ended the reply with the reason `{reason}`"),
        _ => Ok(()),
    }
}
