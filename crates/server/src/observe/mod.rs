//! Metrics and log lines, in the forms that vLLM's dashboards and scrapers read.

mod adapters;
mod loggers;
mod metrics;
mod process;
mod requests;
mod server;
mod step_log;
mod steps;
mod timing;

pub use loggers::StatsLog;
pub use metrics::Metrics;
pub use requests::{log_output, log_pooling, log_recording, log_request, python_literal};
pub use server::{ServerMetrics, metrics_page, service_page};
pub use step_log::StepLog;
pub use steps::{
    FinishedRequestStats, IterationStats, PrefixCacheStats, PromptTokenStats, SchedulerStats, SpecDecodingStats,
    StepRecord,
};
pub use timing::Timing;

/// The log target of lines that carry a level and no time or place, as Uvicorn's do.
pub const PLAIN_LINE: &str = "uvicorn";
