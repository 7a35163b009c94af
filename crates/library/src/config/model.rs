//! Which model to load, and from where.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use clap::ValueEnum;
use tokenmill_common::files::read_json;
use tokenmill_engine::{Checkpoint, CheckpointOptions, Limits, Quantizer};
use tokenmill_hub::{Hub, Refresh};
use tokenmill_service::SamplingDefaults;
use tokenmill_service::observe::python_literal;
use tokenmill_text::ModelText;

use crate::values::{self, Object};

#[derive(clap::Args)]
#[command(next_help_heading = "Model")]
pub struct ModelConfig {
    /// A Hub name, a folder or a GGUF file
    #[arg(value_name = "MODEL", required_unless_present = "model")]
    pub model_tag: Option<String>,
    #[arg(long, hide = true)]
    pub model: Option<String>,
    /// A branch, tag or commit on the Hub
    #[arg(long)]
    pub revision: Option<String>,
    /// Where downloads go, in place of the Hugging Face cache
    #[arg(long, value_name = "DIR", value_parser = crate::values::local_path())]
    pub download_dir: Option<PathBuf>,
    #[arg(long, hide = true, num_args = 0..=1)]
    pub hf_token: Option<Option<String>>,
    #[arg(skip)]
    pub refresh: Refresh,
    /// Take the tokenizer and chat template from another model
    #[arg(long, value_name = "MODEL")]
    pub tokenizer: Option<String>,
    #[arg(long, hide = true)]
    pub tokenizer_revision: Option<String>,
    /// Take and give token ids only
    #[arg(long)]
    pub skip_tokenizer_init: bool,
    /// `int8` and `fp8` quantise while loading; a checkpoint's own method is detected
    #[arg(long, short, value_name = "METHOD")]
    pub quantization: Option<String>,
    /// `dummy` makes up the weights, for timing
    #[arg(long, default_value = "auto", value_name = "FORMAT", hide_possible_values = true)]
    pub load_format: LoadFormat,
    /// Changes to the model's config.json
    #[arg(long, value_parser = values::object, value_name = "JSON")]
    pub hf_overrides: Option<Object>,
    #[arg(long, hide = true, value_parser = values::object)]
    pub rope_scaling: Option<Object>,
    #[arg(long, hide = true)]
    pub rope_theta: Option<f64>,
    /// Sampling defaults: `auto` for the model's, `vllm` for none, or a folder
    #[arg(long, default_value = "auto", value_name = "SOURCE")]
    pub generation_config: String,
    /// Changes to the sampling defaults
    #[arg(long, value_parser = values::object, value_name = "JSON")]
    pub override_generation_config: Option<Object>,
    /// Tokens that are never drawn
    #[arg(long, num_args = 1.., action = clap::ArgAction::Set, value_name = "ID")]
    pub masked_token_ids: Vec<u32>,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub enum LoadFormat {
    #[value(aliases = ["hf", "safetensors", "gguf", "fastsafetensors", "runai_streamer"])]
    Auto,
    Dummy,
}

impl ModelConfig {
    pub fn name(&self) -> Result<&str> {
        self.model_tag.as_deref().or(self.model.as_deref()).context("name a model to serve")
    }

    pub fn rename(&mut self, name: &str) {
        self.model_tag = Some(name.to_owned());
    }

    pub fn hub(&self) -> Hub {
        let usual = Hub::from_env();
        Hub {
            cache: self.download_dir.clone().unwrap_or(usual.cache),
            // Without a value the flag asks for the saved token.
            token: self.hf_token.clone().map_or(usual.token, |given| given.or_else(Hub::saved_token)),
            refresh: self.refresh,
            ..usual
        }
    }

    /// Downloads what is missing.
    fn locate_named(
        &self,
        name: &str,
        revision: Option<&str>,
        overrides: Object,
    ) -> Result<(PathBuf, CheckpointOptions)> {
        let dummy_weights = self.load_format == LoadFormat::Dummy;
        let options = CheckpointOptions { overrides, dummy_weights, quantizer: self.quantizer() };
        Ok((self.hub().resolve(name, revision, !dummy_weights)?, options))
    }

    /// Downloads what is missing.
    pub fn open_named(&self, name: &str, revision: Option<&str>, overrides: Object) -> Result<(PathBuf, Checkpoint)> {
        let (path, options) = self.locate_named(name, revision, overrides)?;
        Checkpoint::open(&path, &options).map(|checkpoint| (path, checkpoint))
    }

    fn overrides(&self) -> Object {
        let mut overrides = self.hf_overrides.clone().unwrap_or_default();
        overrides.extend(self.rope_scaling.clone().map(|scaling| ("rope_scaling".into(), scaling.into())));
        overrides.extend(self.rope_theta.map(|theta| ("rope_theta".into(), theta.into())));
        overrides
    }

    /// Downloads what is missing, and returns where the model is and how to read it.
    pub fn locate(&self) -> Result<(PathBuf, CheckpointOptions)> {
        self.locate_named(self.name()?, self.revision.as_deref(), self.overrides())
    }

    /// As [`Self::locate`], but weights that are not on disk are made up.
    pub fn locate_description(&self) -> Result<(PathBuf, CheckpointOptions)> {
        let hub = self.hub();
        let name = self.name()?;
        let revision = self.revision.as_deref();
        let path = hub.resolve_description(name, revision)?;
        let is_weights =
            |file: std::fs::DirEntry| file.path().extension().is_some_and(|end| end == "safetensors" || end == "gguf");
        let is_whole = Hub { offline: true, ..hub }.resolve(name, revision, true).is_ok_and(|whole| whole == path);
        let has_weights = is_whole && path.read_dir().map_or(true, |files| files.flatten().any(is_weights));
        Ok((
            path,
            CheckpointOptions { overrides: self.overrides(), dummy_weights: !has_weights, quantizer: self.quantizer() },
        ))
    }

    pub fn quantizer(&self) -> Option<Quantizer> {
        match self.quantization.as_deref()? {
            "int8" | "int8_per_channel_weight_only" => Some(Quantizer::Int8),
            "fp8" | "fp8_per_tensor" | "fp8_per_channel" | "fp8_per_block" => Some(Quantizer::Fp8),
            _ => None,
        }
    }

    /// Refuses the methods that no checkpoint can have here.
    pub(super) fn check_method(&self) -> Result<()> {
        const FOREIGN: [&str; 7] = ["bitsandbytes", "experts_int8", "inc", "mxfp8", "quark", "torchao", "tpu_int8"];
        match self.quantization.as_deref().filter(|asked| FOREIGN.contains(asked)) {
            Some(asked) => {
                bail!("--quantization {asked} is not supported; use int8, fp8, or a GGUF, AWQ or GPTQ checkpoint")
            }
            None => Ok(()),
        }
    }

    pub fn check_quantization(&self, own: Option<&str>) -> Result<()> {
        if self.quantizer().is_some_and(|quantizer| quantizer == Quantizer::Int8 || own.is_none()) {
            return Ok(());
        }
        let Some(asked) = self.quantization.as_deref().filter(|asked| !["none", "None", "auto"].contains(asked)) else {
            return Ok(());
        };
        // The suffix names one of vLLM's kernels for the same format.
        match (asked.trim_end_matches("_marlin").replace('_', "-").as_str(), own) {
            (method, Some(own)) if method == own => Ok(()),
            ("moe-wna16", Some("awq" | "gptq")) | ("fp8", Some("compressed-tensors")) => Ok(()),
            (_, Some(own)) => {
                bail!("--quantization {asked} does not match the checkpoint, which uses {own}; leave it out")
            }
            (_, None) => {
                bail!(
                    "--quantization {asked} needs a checkpoint that was saved that way, and this one was not; try int8 or fp8"
                )
            }
        }
    }

    /// `path` and `gguf_metadata` are the model's.
    pub fn text(&self, path: &Path, gguf_metadata: Option<&Object>) -> Result<Option<ModelText>> {
        if self.skip_tokenizer_init {
            return Ok(None);
        }
        match (self.locate_tokenizer()?, gguf_metadata) {
            (Some(folder), _) => ModelText::from_folder(&folder),
            (None, Some(metadata)) => ModelText::from_gguf(metadata),
            (None, None) => ModelText::from_folder(path),
        }
        .map(Some)
    }

    /// Downloads what is missing. `None` if the tokenizer is the model's own.
    pub(super) fn locate_tokenizer(&self) -> Result<Option<PathBuf>> {
        let other = self.tokenizer.as_deref().or(self.tokenizer_revision.as_ref().and(self.name().ok()));
        let Some(other) = other.filter(|_| !self.skip_tokenizer_init) else { return Ok(None) };
        let models_revision = self.revision.as_deref().filter(|_| self.name().is_ok_and(|name| name == other));
        let folder = self.hub().resolve(other, self.tokenizer_revision.as_deref().or(models_revision), false)?;
        ensure!(folder.is_dir(), "--tokenizer needs a Hub name or a folder, and {} is a file", folder.display());
        Ok(Some(folder))
    }

    pub fn sampling_defaults(&self, generation_config: &Object, limits: &Limits) -> Result<SamplingDefaults> {
        let (model, mut operator) = match self.generation_config.as_str() {
            "auto" => (generation_config.clone(), Object::new()),
            "vllm" => Default::default(),
            folder => (
                Object::new(),
                read_json(&tokenmill_common::files::expand_home(folder).join("generation_config.json"))?,
            ),
        };
        for key in ["mirostat", "xtc_probability"] {
            ensure!(
                model.get(key).and_then(|value| value.as_f64()).is_none_or(|value| value == 0.0),
                "the model's sampling defaults have `{key}`, which is not supported; drop them with --generation-config vllm"
            );
        }
        for (key, value) in self.override_generation_config.iter().flatten() {
            let known = SamplingDefaults::KEYS;
            ensure!(
                known.contains(&&**key),
                "--override-generation-config takes {}, and not `{key}`",
                known.join(", ")
            );
            operator.insert(key.clone(), value.clone());
        }
        // The model's own length is a default, and the operator's is also a cap.
        let caps = operator.contains_key("max_new_tokens");
        let mut config: Object = model.into_iter().chain(operator).collect();
        config.retain(|key, value| SamplingDefaults::KEYS.contains(&&**key) && !value.is_null());
        let mut defaults = SamplingDefaults::read(&config, limits)
            .context("cannot use the sampling defaults; see --generation-config")?;
        let masked = limits.check_ids(None, self.masked_token_ids.iter().copied());
        masked.map_err(|refusal| anyhow::anyhow!("cannot use --masked-token-ids: {refusal}"))?;
        defaults.suppress_tokens.extend(&self.masked_token_ids);
        // Whisper suppresses some ninety tokens, and no request can choose otherwise.
        config.shift_remove("suppress_tokens");
        if !config.is_empty() {
            tracing::warn!(
                "Default vLLM sampling parameters have been overridden by the generation config: `{}`. \
                 `--generation-config vllm` turns off the model's own.",
                python_literal(&config.into())
            );
        }
        Ok(SamplingDefaults { output_cap: defaults.max_new_tokens.filter(|_| caps), ..defaults })
    }
}
