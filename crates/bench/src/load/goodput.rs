//! Latency targets, written as `vllm bench serve` takes them.

use std::str::FromStr;

use anyhow::{Context, Result, bail};
use serde::Serialize;

use super::stream::Reply;

/// The most milliseconds that a good request takes.
#[derive(Clone, Copy, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Goal {
    Ttft(f64),
    Itl(f64),
    E2e(f64),
}

impl Goal {
    pub fn is_met_by(self, reply: &Reply) -> bool {
        match self {
            Self::Ttft(most) => reply.first_token_ms <= most,
            Self::Itl(most) => reply.inter_token_ms().is_none_or(|latency| latency <= most),
            Self::E2e(most) => reply.total_ms <= most,
        }
    }
}

impl FromStr for Goal {
    type Err = anyhow::Error;

    fn from_str(text: &str) -> Result<Self> {
        let (name, limit) = text.split_once([':', '=']).context("expected a name and milliseconds, as in ttft:500")?;
        let limit =
            limit.trim().trim_end_matches("ms").parse().ok().filter(|limit: &f64| limit.is_normal() && *limit > 0.0);
        let limit = limit.context("expected milliseconds above zero, as in ttft:500")?;
        Ok(match name.trim().to_lowercase().as_str() {
            "ttft" => Self::Ttft(limit),
            "itl" | "tpot" => Self::Itl(limit),
            "e2e" | "e2el" => Self::E2e(limit),
            other => bail!("`{other}` is none of ttft, itl and e2e"),
        })
    }
}
