//! Speculative decoding.

use anyhow::{Context, Result, bail, ensure};
use serde::Deserialize;
use tokenmill_engine::{DraftMethod, Speculation};

use crate::config::ModelConfig;
use crate::values::{self, Object};

#[derive(clap::Args)]
#[command(next_help_heading = "Engine")]
pub struct SpeculativeConfig {
    /// {"method": "ngram"}, {"method": "mtp"} or {"model": DRAFT}, with num_speculative_tokens
    #[arg(long, value_parser = values::object, value_name = "JSON")]
    pub speculative_config: Option<Object>,
    #[arg(long, hide = true)]
    pub spec_method: Option<String>,
    #[arg(long, alias = "speculative-model", hide = true)]
    pub spec_model: Option<String>,
    #[arg(long, alias = "num-speculative-tokens", hide = true)]
    pub spec_tokens: Option<usize>,
}

#[derive(Deserialize)]
struct Fields {
    method: Option<String>,
    model: Option<String>,
    revision: Option<String>,
    num_speculative_tokens: Option<usize>,
    prompt_lookup_min: Option<usize>,
    prompt_lookup_max: Option<usize>,
    /// None of these can change the output.
    #[serde(flatten)]
    others: Object,
}

fn is_mtp(method: &str) -> bool {
    // vLLM also has a name for each family's head, such as `qwen3_next_mtp`.
    method == "mtp" || method.ends_with("_mtp")
}

impl SpeculativeConfig {
    fn fields(&self) -> Result<Option<Fields>> {
        let mut given = self.speculative_config.clone().unwrap_or_default();
        given.extend(self.spec_method.clone().map(|method| ("method".into(), method.into())));
        given.extend(self.spec_model.clone().map(|model| ("model".into(), model.into())));
        given.extend(self.spec_tokens.map(|count| ("num_speculative_tokens".into(), count.into())));
        let fields = (!given.is_empty()).then(|| serde_json::from_value(given.into()));
        fields.transpose().context("cannot use --speculative-config")
    }

    pub fn is_on(&self) -> bool {
        self.fields().is_ok_and(|fields| fields.is_some())
    }

    pub(super) fn check(&self, source: &ModelConfig, ranks: usize) -> Result<()> {
        let Some(Fields { method: Some(method), model, .. }) = self.fields()? else { return Ok(()) };
        if !is_mtp(&method) {
            let is_known = ["ngram", "ngram_gpu", "draft_model"].contains(&&*method);
            ensure!(
                is_known,
                "the speculation method `{method}` is not supported; `ngram`, `mtp` and `draft_model` are"
            );
            return Ok(());
        }
        ensure!(
            model.is_none_or(|model| source.name().is_ok_and(|name| name == model)),
            "the speculation method `{method}` drafts with the served model's own head; leave out `model`"
        );
        ensure!(
            ranks == 1,
            "the speculation method `{method}` cannot run with --tensor-parallel-size; leave one out, or use `ngram`"
        );
        Ok(())
    }

    /// Downloads a draft model as `source` does the main one.
    pub fn resolve(&self, source: &ModelConfig) -> Result<Option<Speculation>> {
        self.check(source, 1)?;
        let Some(config) = self.fields()? else { return Ok(None) };
        for key in config.others.keys() {
            tracing::warn!("`{key}` in --speculative-config does nothing here.");
        }

        let (method, usual_tokens) = match (config.method.as_deref(), config.model.as_deref()) {
            (Some("ngram" | "ngram_gpu"), _) | (None, Some("ngram" | "[ngram]")) => {
                let max_match = config.prompt_lookup_max.unwrap_or(config.prompt_lookup_min.unwrap_or(0).max(4));
                (DraftMethod::Ngram { min_match: config.prompt_lookup_min.unwrap_or(max_match.min(2)), max_match }, 7)
            }
            (Some(method), _) if is_mtp(method) => (DraftMethod::Mtp, 3),
            (_, Some(model)) => {
                let opened = source.open_named(model, config.revision.as_deref(), Object::new());
                (DraftMethod::Model(opened.context("cannot use the draft model")?.1.into()), 4)
            }
            (_, None) => bail!("--speculative-config needs the `method` ngram or mtp, or a draft `model`"),
        };
        Ok(Some(Speculation::new(method, config.num_speculative_tokens.unwrap_or(usual_tokens))))
    }
}
