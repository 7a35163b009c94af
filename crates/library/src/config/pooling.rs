//! Whether a model generates text, makes embeddings or classifies.

use std::path::Path;

use anyhow::{Result, bail, ensure};
use clap::ValueEnum;
use tokenmill_model::{PoolerConfig, Purpose};

use crate::values::{self, Object};

#[derive(clap::Args)]
#[command(next_help_heading = "Embeddings and classification")]
pub struct PoolingConfig {
    /// `pooling` makes a text generator give embeddings; by default the checkpoint decides
    #[arg(long, default_value = "auto")]
    pub runner: Runner,
    /// What a pooling model is to do, if not what it was saved for
    #[arg(long, default_value = "auto")]
    pub convert: Convert,
    #[arg(long, hide = true, default_value = "auto")]
    pub task: Task,
    /// `pooling_type` (CLS, MEAN, MAX, LAST), `use_activation`, `dimensions` and `use_prompts`
    #[arg(long, alias = "override-pooler-config", value_parser = values::object, value_name = "JSON")]
    pub pooler_config: Option<Object>,
    /// Cut inputs to this many tokens, unless a request says otherwise; -1 is as many as fit [default: refuse long ones]
    #[arg(long, value_name = "N", allow_negative_numbers = true)]
    pub truncate_prompt_tokens: Option<i64>,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub enum Runner {
    Auto,
    Generate,
    Pooling,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub enum Convert {
    Auto,
    None,
    Embed,
    Classify,
}

/// The older flag that stood for both.
#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub enum Task {
    Auto,
    #[value(alias = "transcription")]
    Generate,
    #[value(alias = "embedding")]
    Embed,
    Classify,
    Score,
}

impl PoolingConfig {
    /// What the model at `path` is served for. `None` is generating text.
    pub fn purpose(&self, path: &Path, overrides: &Object) -> Result<Option<Purpose>> {
        let asked = match (self.convert, self.task) {
            (Convert::Embed, Task::Classify) | (Convert::Classify, Task::Embed) => {
                bail!("--convert and --task disagree")
            }
            (Convert::Embed, _) | (_, Task::Embed) => Some(Purpose::Embed),
            (Convert::Classify, _) | (_, Task::Classify) => Some(Purpose::Classify),
            _ => None,
        };
        let pools = asked.is_some() || self.runner == Runner::Pooling || self.task == Task::Score;
        let purpose = if self.runner == Runner::Generate || self.task == Task::Generate {
            ensure!(!pools, "--runner, --convert and --task disagree: a model either generates or pools");
            None
        } else {
            asked.or(Purpose::of(path, overrides)?).or(pools.then_some(Purpose::Embed))
        };
        let is_configured = self.pooler_config.as_ref().is_some_and(|config| !config.is_empty());
        ensure!(
            purpose.is_some() || !is_configured,
            "--pooler-config needs --runner pooling, since this model generates"
        );
        Ok(purpose)
    }

    pub fn settings(&self) -> Result<PoolerConfig> {
        let mut config = self.pooler_config.clone().unwrap_or_default();
        config.retain(|_, value| !value.is_null());
        serde_json::from_value(config.into()).map_err(|error| anyhow::anyhow!("cannot use --pooler-config: {error}"))
    }
}
