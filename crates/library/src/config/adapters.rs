//! LoRA adapters.

use std::num::NonZeroUsize;

use anyhow::{Context, Result};
use clap::ArgAction::Set;
use tokenmill_service::{AdapterOptions, AdapterSource};

use crate::environment;

#[derive(clap::Args)]
#[command(next_help_heading = "Adapters")]
pub struct AdapterConfig {
    /// Report adapters in the metrics; --lora-modules implies it
    #[arg(long)]
    pub enable_lora: bool,
    /// PEFT folders or Hub names, each served under its name
    #[arg(long, num_args = 1.., action = Set, value_name = "NAME=DIR")]
    pub lora_modules: Vec<String>,
    /// Distinct adapters in one step [default: no cap]
    #[arg(long, value_name = "N")]
    pub max_loras: Option<NonZeroUsize>,
    /// Refuse adapters of a higher rank [default: any rank]
    #[arg(long, value_name = "N")]
    pub max_lora_rank: Option<NonZeroUsize>,
    /// Adapt only these modules, such as o_proj or qkv_proj [default: all]
    #[arg(long, num_args = 1.., action = Set, value_name = "NAME")]
    pub lora_target_modules: Vec<String>,
}

fn source(item: &str) -> Result<AdapterSource> {
    if item.trim_start().starts_with('{') {
        return Ok(serde_json::from_str(item)?);
    }
    let (name, path) = item.split_once('=').context("it must be NAME=DIR, or JSON with `name` and `path`")?;
    Ok(AdapterSource { name: name.into(), path: path.into(), base_model_name: None })
}

impl AdapterConfig {
    /// The folders of `--lora-modules`. It downloads what is missing.
    pub(crate) fn locate(&self, hub: tokenmill_hub::Hub) -> Result<Vec<std::path::PathBuf>> {
        let options = AdapterOptions { hub: Some(hub), ..self.options()? };
        options.initial.iter().map(|adapter| Ok(options.locate(&adapter.path)?)).collect()
    }

    pub fn options(&self) -> Result<AdapterOptions> {
        let routes = environment::is_on("VLLM_ALLOW_RUNTIME_LORA_UPDATING");
        let read = |item: &String| source(item).with_context(|| format!("cannot use --lora-modules {item}"));
        let initial: Vec<_> =
            self.lora_modules.iter().filter(|item| !item.is_empty()).map(read).collect::<Result<_>>()?;
        Ok(AdapterOptions {
            enabled: self.enable_lora || routes || !initial.is_empty(),
            routes,
            max_rank: self.max_lora_rank.map(NonZeroUsize::get),
            target_modules: crate::values::words(&self.lora_target_modules),
            hub: None,
            initial,
        })
    }
}
