//! What responses contain.

use std::num::NonZeroUsize;
use std::time::Duration;

use anyhow::{Context, Result};
use clap::ArgAction::Set;
use clap::ValueEnum;
use tokenmill_service::{AudioLimits, ServiceOptions, VERSION, VLLM_VERSION};

use super::LogConfig;
use crate::{environment, values};

#[derive(clap::Args)]
#[command(next_help_heading = "API")]
pub struct ApiConfig {
    /// Names that clients use for the model
    #[arg(long, num_args = 1.., action = Set, value_name = "NAME")]
    pub served_model_name: Vec<String>,
    /// Report cached tokens in usage
    #[arg(long)]
    pub enable_prompt_tokens_details: bool,
    /// Put usage in every chunk
    #[arg(long)]
    pub enable_force_include_usage: bool,
    /// Report each request's timings
    #[arg(long)]
    pub enable_per_request_metrics: bool,
    /// Write tokens beside logprobs as token_id:N
    #[arg(long)]
    pub return_tokens_as_token_ids: bool,
    /// Steps between a stream's chunks
    #[arg(long, default_value = "1", value_name = "N")]
    pub stream_interval: NonZeroUsize,
    /// Send keep-alives while a stream is silent; 0 is never [default: 10 for Responses and Messages]
    #[arg(long, value_parser = values::seconds, value_name = "SECONDS")]
    pub sse_keep_alive_interval: Option<Duration>,
    /// Serve /inference/v1/generate
    #[arg(long)]
    pub enable_scale_out: bool,
    #[arg(long, hide = true)]
    pub tokens_only: bool,
    /// Serve /sleep, /wake_up and /is_sleeping
    #[arg(long)]
    pub enable_sleep_mode: bool,
    /// Serve /tokenizer_info
    #[arg(long)]
    pub enable_tokenizer_info_endpoint: bool,
    /// The most tokens for /tokenize, /detokenize and count_tokens [default: no limit]
    #[arg(long, value_name = "N")]
    pub max_tokenize_tokens: Option<i64>,
    #[arg(long, hide = true, default_value = "full")]
    pub fingerprint_mode: Fingerprint,
    #[arg(long, hide = true)]
    pub fingerprint_value: Option<String>,
}

#[derive(Clone, Copy, ValueEnum)]
pub enum Fingerprint {
    Full,
    Hash,
    Custom,
    None,
}

impl ApiConfig {
    fn fingerprint(&self, model: &str) -> Result<Option<String>> {
        let hash = &blake3::hash(format!("{VERSION} {model}").as_bytes()).to_hex()[..8];
        Ok(match self.fingerprint_mode {
            Fingerprint::Full | Fingerprint::Hash => Some(format!("vllm-{VLLM_VERSION}-{hash}")),
            Fingerprint::Custom => {
                Some(self.fingerprint_value.clone().context("a custom fingerprint needs --fingerprint-value")?)
            }
            Fingerprint::None => None,
        })
    }

    pub fn options(&self, model: &str, log: &LogConfig) -> Result<ServiceOptions> {
        let usual = ServiceOptions::named(model);
        let seconds = |name| anyhow::Ok(environment::read(name, values::seconds)?.filter(|time| !time.is_zero()));
        let mebibytes = environment::read("VLLM_MAX_AUDIO_CLIP_FILESIZE_MB", |text| Ok(text.parse::<u32>()?))?;
        Ok(ServiceOptions {
            audio: AudioLimits {
                max_file_bytes: mebibytes.map_or(usual.audio.max_file_bytes, |size| (size as usize) << 20),
                max_seconds: seconds("VLLM_MAX_AUDIO_DECODE_DURATION_S")?
                    .map_or(usual.audio.max_seconds, |time| time.as_secs_f64()),
            },
            names: if self.served_model_name.is_empty() { vec![model.into()] } else { self.served_model_name.clone() },
            accept_any_model: environment::is_on("VLLM_SKIP_MODEL_NAME_VALIDATION"),
            prompt_tokens_details: self.enable_prompt_tokens_details,
            force_include_usage: self.enable_force_include_usage,
            tokens_as_ids: self.return_tokens_as_token_ids,
            per_request_metrics: self.enable_per_request_metrics,
            fingerprint: self.fingerprint(model)?,
            stream_interval: self.stream_interval.get(),
            stream_keep_alive: self.sse_keep_alive_interval,
            token_routes: self.enable_scale_out || self.tokens_only,
            tokenizer_info_route: self.enable_tokenizer_info_endpoint,
            max_tokenize_tokens: self.max_tokenize_tokens.filter(|&most| most > 0).map(|most| most as usize),
            control_routes: environment::is_on("VLLM_SERVER_DEV_MODE"),
            sleep_routes: self.enable_sleep_mode,
            store_responses: environment::is_on("VLLM_ENABLE_RESPONSES_API_STORE"),
            step_timeout: seconds("VLLM_ENGINE_ITERATION_TIMEOUT_S")?.unwrap_or(usual.step_timeout),
            stats_interval: seconds("VLLM_LOG_STATS_INTERVAL")?
                .or(usual.stats_interval)
                .filter(|_| !log.disable_log_stats),
            step_log: log.step_stats_file.clone(),
            log_requests: log.enable_log_requests,
            log_outputs: log.enable_log_outputs,
            log_timings: log.enable_log_timings,
            max_log_len: log.max_log_len.unwrap_or(usize::MAX),
            ..usual
        })
    }
}
