//! The flags of `vllm bench serve`.

use std::path::PathBuf;

use anyhow::{Result, bail};
use serde_json::{Map, Value, json};

use super::dataset::DatasetFlags;
use super::summary::Latency;
use crate::load::goodput::Goal;
use crate::load::stream::Route;
use crate::target::TargetFlags;
use crate::values;

#[derive(clap::Args)]
#[command(next_help_heading = "Server")]
pub struct ServingFlags {
    /// openai-chat sends conversations, and the others texts
    #[arg(long, alias = "endpoint-type", default_value = "openai", value_parser = ["openai", "vllm", "openai-chat"])]
    pub backend: String,
    /// In place of --host and --port
    #[arg(long, value_name = "URL")]
    base_url: Option<String>,
    /// The server's host
    #[arg(long, default_value = "127.0.0.1")]
    host: String,
    /// Its port
    #[arg(long, default_value = "8000")]
    port: u16,
    /// The back end's route, perhaps after a prefix
    #[arg(long, value_name = "PATH")]
    endpoint: Option<String>,
    /// Its key
    #[arg(long, env = "OPENAI_API_KEY", hide_env_values = true, value_name = "KEY")]
    api_key: Option<String>,
    /// The model [default: the server's first]
    #[arg(long)]
    pub model: Option<String>,
    /// Its name in requests, if that differs
    #[arg(long, value_name = "NAME")]
    served_model_name: Option<String>,
    /// A Hub name, a folder or a GGUF file [default: the model's]
    #[arg(long, value_name = "MODEL")]
    tokenizer: Option<String>,
    #[arg(long, hide = true)]
    trust_remote_code: bool,

    /// Requests a second
    #[arg(long, default_value = "inf", value_parser = above_zero, value_name = "RATE", help_heading = "Load")]
    pub request_rate: f64,
    /// The shape of the gaps' gamma distribution: 1 is Poisson, less is burstier, inf is even
    #[arg(long, default_value = "1", value_parser = above_zero, value_name = "SHAPE", help_heading = "Load")]
    pub burstiness: f64,
    /// The most requests in flight; the others wait [default: no limit]
    #[arg(long, value_parser = values::count, value_name = "N", help_heading = "Load")]
    pub max_concurrency: Option<usize>,
    /// Seconds to wait for the server to start
    #[arg(long, default_value = "0", value_name = "N", help_heading = "Load")]
    pub ready_check_timeout_sec: u32,

    #[command(flatten)]
    pub dataset: DatasetFlags,
    /// Of prompts and arrivals. A server that saw a seed has its prompts cached
    #[arg(long, default_value = "0", value_name = "N", help_heading = "Prompts")]
    pub seed: u64,
    /// Have every reply reach its length, as those to random prompts always do
    #[arg(long, help_heading = "Prompts")]
    ignore_eos: bool,
    /// For every request, as are --top-p, --top-k, --min-p and the penalties [default: the server's]
    #[arg(long, value_name = "T", help_heading = "Prompts")]
    temperature: Option<f64>,
    #[arg(long, hide = true)]
    top_p: Option<f64>,
    #[arg(long, hide = true)]
    top_k: Option<i64>,
    #[arg(long, hide = true)]
    min_p: Option<f64>,
    #[arg(long, hide = true)]
    frequency_penalty: Option<f64>,
    #[arg(long, hide = true)]
    presence_penalty: Option<f64>,
    #[arg(long, hide = true)]
    repetition_penalty: Option<f64>,
    /// JSON fields for every request
    #[arg(long, value_parser = values::object, value_name = "JSON", help_heading = "Prompts")]
    extra_body: Option<Map<String, Value>>,

    /// Which latencies to report
    #[arg(
        long,
        value_delimiter = ',',
        default_value = "ttft,tpot,itl",
        value_name = "NAMES",
        help_heading = "Results"
    )]
    pub percentile_metrics: Vec<Latency>,
    /// Which of their percentiles
    #[arg(long, value_delimiter = ',', default_value = "99", value_parser = percentile, value_name = "LIST", help_heading = "Results")]
    pub metric_percentiles: Vec<f64>,
    /// Latency targets in milliseconds, such as ttft:500 tpot:50 e2el:10000
    #[arg(long, num_args = 1.., value_name = "NAME:MS", help_heading = "Results")]
    pub goodput: Vec<Goal>,
    /// Write the result as JSON
    #[arg(long, help_heading = "Results")]
    pub save_result: bool,
    /// With each request's lengths, times and error
    #[arg(long, help_heading = "Results")]
    pub save_detailed: bool,
    /// Add it to the file as a line
    #[arg(long, help_heading = "Results")]
    pub append_result: bool,
    /// The file's folder
    #[arg(long, default_value = ".", value_name = "DIR", help_heading = "Results")]
    pub result_dir: PathBuf,
    /// Its name [default: from the label, the load, the model and the time]
    #[arg(long, value_name = "NAME", help_heading = "Results")]
    pub result_filename: Option<PathBuf>,
    /// The run's name
    #[arg(long, help_heading = "Results")]
    pub label: Option<String>,
    /// To keep with the result
    #[arg(long, num_args = 1.., value_parser = pair, value_name = "KEY=VALUE", help_heading = "Results")]
    pub metadata: Vec<(String, String)>,
    /// No progress bar
    #[arg(long, help_heading = "Results")]
    pub disable_tqdm: bool,
}

fn above_zero(text: &str) -> Result<f64, &'static str> {
    text.parse().ok().filter(|value| *value >= 1e-4).ok_or("expected a number of at least 0.0001, or inf")
}

fn percentile(text: &str) -> Result<f64, &'static str> {
    text.trim().parse().ok().filter(|value| (0.0..=100.0).contains(value)).ok_or("expected a number from 0 to 100")
}

fn pair(text: &str) -> Result<(String, String), &'static str> {
    text.split_once('=').map(|(key, value)| (key.trim().into(), value.trim().into())).ok_or("expected KEY=VALUE")
}

impl ServingFlags {
    pub(super) fn route(&self) -> Route {
        if self.backend == "openai-chat" { Route::Chat } else { Route::Completions }
    }

    pub(super) fn target(&self) -> Result<TargetFlags> {
        let path = self.route().path();
        let Some(prefix) = self.endpoint.as_deref().unwrap_or(path).strip_suffix(path) else {
            bail!("with --backend {}, --endpoint must end in {path}", self.backend)
        };
        let host = if self.host.contains(':') && !self.host.starts_with('[') {
            format!("[{}]", self.host)
        } else {
            self.host.clone()
        };
        let base = self.base_url.clone().unwrap_or_else(|| format!("http://{host}:{}", self.port));
        Ok(TargetFlags {
            url: format!("{}{prefix}", base.trim_end_matches('/')),
            api_key: self.api_key.clone().unwrap_or_default(),
            model_name: self.served_model_name.clone().or(self.model.clone()),
            tokenizer_name: self.tokenizer.clone().or(self.model.clone().filter(|_| self.served_model_name.is_some())),
        })
    }

    /// A null leaves the field to the server.
    pub(super) fn fields(&self) -> Map<String, Value> {
        let own = json!({
            "temperature": self.temperature, "top_p": self.top_p, "top_k": self.top_k, "min_p": self.min_p,
            "frequency_penalty": self.frequency_penalty, "presence_penalty": self.presence_penalty,
            "repetition_penalty": self.repetition_penalty,
            "ignore_eos": (self.ignore_eos || self.dataset.is_random()).then_some(true),
        });
        own.as_object().into_iter().chain(&self.extra_body).flat_map(Map::clone).collect()
    }
}
