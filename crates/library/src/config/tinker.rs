//! Training through the Tinker API.

use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result};
use tokenmill_service::TinkerOptions;

use crate::{environment, values};

#[derive(clap::Args)]
#[command(next_help_heading = "Training")]
pub struct TinkerConfig {
    /// Serve the Tinker API, to train and sample adapters
    #[arg(long)]
    pub enable_tinker: bool,
    /// For checkpoints [default: ~/.local/state/tokenmill]
    #[arg(long, value_name = "DIR", value_parser = crate::values::local_path())]
    pub state_dir: Option<PathBuf>,
    /// Silence that ends a session
    #[arg(long, default_value = "600", value_parser = values::seconds, value_name = "SECONDS")]
    pub tinker_session_timeout: Duration,
}

impl TinkerConfig {
    pub fn options(&self) -> Result<Option<TinkerOptions>> {
        if !self.enable_tinker {
            return Ok(None);
        }
        let usual = environment::own_folder("XDG_STATE_HOME", ".local/state");
        let state_dir = self.state_dir.clone().or(usual).context("there is no home folder; give --state-dir")?;
        Ok(Some(TinkerOptions { state_dir, session_timeout: self.tinker_session_timeout }))
    }
}
