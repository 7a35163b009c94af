//! What the log contains, and its format.

use crate::log_writer::LogWriter;
use crate::{loggers, values};

pub use crate::loggers::{LogFormat, LogLevel};

#[derive(Clone, clap::Args)]
#[command(next_help_heading = "Logs")]
pub struct LogConfig {
    /// debug, info, warning or error
    #[arg(long, env = "VLLM_LOGGING_LEVEL", default_value = "info", ignore_case = true, value_name = "LEVEL")]
    #[arg(hide_possible_values = true, hide_env = true)]
    pub log_level: LogLevel,
    #[arg(long, hide = true, default_value = "info", ignore_case = true)]
    pub uvicorn_log_level: LogLevel,
    /// text or json
    #[arg(long, default_value = "text", value_name = "FORMAT", hide_possible_values = true)]
    pub log_format: LogFormat,
    /// Log each request's parameters, and at debug level its prompt
    #[arg(long, overrides_with = "disable_log_requests")]
    pub enable_log_requests: bool,
    #[arg(long, hide = true)]
    pub disable_log_requests: bool,
    /// Log each output
    #[arg(long)]
    pub enable_log_outputs: bool,
    /// Log each request's queue, first-token and total seconds
    #[arg(long)]
    pub enable_log_timings: bool,
    /// Append each step's statistics to this file, as JSON lines
    #[arg(long, value_name = "FILE", value_parser = crate::values::local_path())]
    pub step_stats_file: Option<std::path::PathBuf>,
    /// Send a span for each request to this OpenTelemetry collector
    #[arg(long, value_name = "URL")]
    pub otlp_traces_endpoint: Option<String>,
    /// Cut logged prompts and outputs to this length
    #[arg(long, value_parser = values::limit, value_name = "N")]
    pub max_log_len: Option<usize>,
    /// No statistics line, and no vllm: metrics
    #[arg(long)]
    pub disable_log_stats: bool,
}

impl LogConfig {
    /// For the log of a program that is no server.
    pub fn embedded(self) -> Self {
        Self {
            log_format: if self.log_format == LogFormat::Text { LogFormat::Embedded } else { self.log_format },
            ..self
        }
    }

    pub fn init(&self) {
        loggers::init(self.log_format, self.log_level, self.uvicorn_log_level, LogWriter::Stdout);
    }

    pub fn init_on_stderr(&self) {
        loggers::init(self.log_format, self.log_level, self.uvicorn_log_level, LogWriter::Stderr);
    }
}
