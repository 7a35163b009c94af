//! How a service behaves, as its flags decide.

use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Result, anyhow};
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};
use tokenmill_engine::{Limits, SamplingParams};
use tokenmill_text::format::{ReasoningFormat, ToolFormat};
use tokenmill_text::{ContentFormat, Parser};

use super::{AdapterOptions, EventOptions, ImageOptions, MediaOptions};

/// [`Self::named`] gives the usual values.
#[derive(Clone, Debug, Default)]
pub struct ServiceOptions {
    /// The names that requests may use. Responses carry the first.
    pub names: Vec<String>,
    /// Tells this model's engine from the others in the process. Its further replicas have the next numbers.
    pub engine_index: usize,
    /// The number of processes that hold the model.
    pub ranks: usize,
    /// Where the model came from.
    pub root: String,
    pub accept_any_model: bool,
    pub sampling: SamplingDefaults,
    pub chat: ChatOptions,
    pub images: ImageOptions,
    pub media: MediaOptions,
    /// The first model's hold for all.
    pub audio: AudioLimits,
    pub tinker: Option<TinkerOptions>,
    pub adapters: AdapterOptions,
    /// JSON output has one space after each comma and colon, and no other whitespace.
    pub fixed_json_whitespace: bool,
    /// What pooling requests get if they have no `truncate_prompt_tokens`.
    pub truncate_prompt_tokens: Option<i64>,
    pub max_tokenize_tokens: Option<usize>,
    pub honour_priority: bool,
    pub prefix_caching: bool,
    /// The longest speculative draft, or 0.
    pub draft_tokens: usize,
    pub returns_routed_experts: bool,
    pub prompt_tokens_details: bool,
    pub force_include_usage: bool,
    pub tokens_as_ids: bool,
    pub per_request_metrics: bool,
    pub fingerprint: Option<String>,
    /// Steps between a stream's chunks.
    pub stream_interval: usize,
    /// Zero is never. Without it, each dialect has its own.
    pub stream_keep_alive: Option<Duration>,
    pub token_routes: bool,
    pub tokenizer_info_route: bool,
    pub control_routes: bool,
    pub sleep_routes: bool,
    pub store_responses: bool,
    /// How long one step may take before the engine counts as stuck.
    pub step_timeout: Duration,
    /// `None` turns off the statistics line and the engine's metrics.
    pub stats_interval: Option<Duration>,
    /// A file that gets each step's record as a line of JSON.
    pub step_log: Option<PathBuf>,
    pub traces_endpoint: Option<String>,
    pub cache_events: Option<EventOptions>,
    pub log_requests: bool,
    pub log_outputs: bool,
    pub log_timings: bool,
    /// Characters or ids of each prompt and output that the log may have.
    pub max_log_len: usize,
}

impl ServiceOptions {
    pub fn named(name: &str) -> Self {
        Self {
            names: vec![name.to_owned()],
            ranks: 1,
            root: name.to_owned(),
            prefix_caching: true,
            stream_interval: 1,
            step_timeout: Duration::from_secs(120),
            stats_interval: Some(Duration::from_secs(10)),
            max_log_len: usize::MAX,
            ..Self::default()
        }
    }
}

#[derive(Clone, Debug)]
pub struct TinkerOptions {
    pub state_dir: PathBuf,
    /// A session ends after this long with no heartbeat and no request.
    pub session_timeout: Duration,
}

#[derive(Clone, Copy, Debug)]
pub struct AudioLimits {
    pub max_file_bytes: usize,
    pub max_seconds: f64,
}

impl Default for AudioLimits {
    fn default() -> Self {
        Self { max_file_bytes: 25 << 20, max_seconds: 600.0 }
    }
}

#[derive(Clone, Debug, Default)]
pub struct ChatOptions {
    /// The source of a template that replaces the model's.
    pub template: Option<String>,
    pub content_format: ContentFormat,
    pub template_variables: Map<String, Value>,
    /// From a request's reasoning effort to the one that the template gets.
    pub effort_map: Map<String, Value>,
    pub trust_request_template: bool,
    /// `assistant` by default.
    pub response_role: Option<String>,
    pub tool_parser: Parser<ToolFormat>,
    pub reasoning_parser: Parser<ReasoningFormat>,
    /// Each demands the parser that the model's `response_template` describes.
    pub own_tool_parser: bool,
    pub own_reasoning_parser: bool,
    /// Holds calls to the tools' schemas even when the model is free not to call.
    pub strict_tools: bool,
    pub hide_tools_when_unused: bool,
}

/// What a request gets for the fields that it leaves out.
#[derive(Clone, Debug, Default, Deserialize, Serialize)]
pub struct SamplingDefaults {
    pub temperature: Option<f32>,
    pub top_p: Option<f32>,
    pub top_k: Option<i64>,
    pub min_p: Option<f32>,
    pub presence_penalty: Option<f32>,
    pub frequency_penalty: Option<f32>,
    pub repetition_penalty: Option<f32>,
    pub max_new_tokens: Option<usize>,
    #[serde(skip_serializing)]
    pub skip_special_tokens: Option<bool>,
    /// Ids that no request may draw.
    #[serde(default, skip_serializing)]
    pub suppress_tokens: Vec<u32>,
    /// No request gets more output tokens than this.
    #[serde(skip)]
    pub output_cap: Option<usize>,
}

impl SamplingDefaults {
    pub const KEYS: [&str; 10] = [
        "temperature",
        "top_p",
        "top_k",
        "min_p",
        "presence_penalty",
        "frequency_penalty",
        "repetition_penalty",
        "max_new_tokens",
        "skip_special_tokens",
        "suppress_tokens",
    ];

    /// Reads a generation config, and refuses values that would fail every request.
    pub fn read(config: &Map<String, Value>, limits: &Limits) -> Result<Self> {
        let defaults: Self = crate::lenient::read("generation_config", &config.clone().into())
            .map_err(|error| anyhow!("{}", error.message.lines().last().unwrap_or_default().trim()))?;
        defaults.params().check(limits).map_err(|refusal| anyhow!("in the generation config, {refusal}"))?;
        Ok(defaults)
    }

    pub fn params(&self) -> SamplingParams {
        let plain = SamplingParams::default();
        SamplingParams {
            temperature: self.temperature.unwrap_or(plain.temperature),
            top_p: self.top_p.unwrap_or(plain.top_p),
            top_k: self.top_k.map_or(plain.top_k, |k| k.max(0) as usize),
            min_p: self.min_p.unwrap_or(plain.min_p),
            presence_penalty: self.presence_penalty.unwrap_or(plain.presence_penalty),
            frequency_penalty: self.frequency_penalty.unwrap_or(plain.frequency_penalty),
            repetition_penalty: self.repetition_penalty.unwrap_or(plain.repetition_penalty),
            max_tokens: self.max_new_tokens.unwrap_or(usize::MAX),
            bad_sequences: self.suppress_tokens.iter().map(|&id| vec![id]).collect(),
            ..plain
        }
    }
}
