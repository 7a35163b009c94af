//! The JSON file of a run. It has inference-benchmarker's fields and more, so that either program's files can be read.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

/// The generator's own delay, at the 99th percentile, above which its figures deserve doubt.
const TOLERATED_DELAY_MS: f64 = 20.0;

#[derive(Serialize, Deserialize)]
pub struct Run {
    pub config: Map<String, Value>,
    pub results: Vec<StepResult>,
    #[serde(default)]
    pub status: Status,
    pub error: Option<String>,
    pub start_time: Option<String>,
    pub end_time: Option<String>,
    /// The generator's machine.
    #[serde(default)]
    pub system: Value,
}

#[derive(Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Status {
    #[default]
    Complete,
    /// Still going, or killed.
    Running,
    Interrupted,
    Failed,
}

#[derive(Default, Serialize, Deserialize)]
pub struct StepResult {
    pub id: String,
    pub executor_type: String,
    pub config: StepConfig,
    /// Those that ended, well or badly.
    pub total_requests: u64,
    pub successful_requests: u64,
    pub failed_requests: u64,
    /// Generated.
    pub total_tokens: u64,
    pub total_tokens_sent: u64,
    pub token_throughput_secs: Option<f64>,
    pub request_rate: Option<f64>,
    pub duration_ms: u64,
    pub time_to_first_token_ms: Distribution,
    pub inter_token_latency_ms: Distribution,
    pub e2e_latency_ms: Distribution,

    /// Arrivals that found every user busy.
    pub dropped_requests: Option<u64>,
    /// In flight when the run was interrupted.
    pub unfinished_requests: Option<u64>,
    pub max_concurrent_requests: Option<u64>,
    /// Between one piece of a reply and the next, over all replies.
    #[serde(default)]
    pub stream_gap_ms: Distribution,
    /// Requests a second that met every target, and their share of all arrivals.
    pub goodput: Option<f64>,
    pub goodput_share: Option<f64>,
    pub cache_hit_rate: Option<f64>,
    /// `usage` or `metrics`.
    pub cache_hit_source: Option<String>,
    /// How late the generator's own timers fired.
    #[serde(default)]
    pub generator_delay_ms: Distribution,
    pub prompt_wait_ms: Option<f64>,
    /// How many requests failed, by cause.
    #[serde(default)]
    pub errors: BTreeMap<String, u64>,
}

#[derive(Default, Serialize, Deserialize)]
pub struct StepConfig {
    pub max_vus: u64,
    pub duration_secs: f64,
    pub rate: Option<f64>,
}

/// All null if there were no values.
#[derive(Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Distribution {
    pub p50: Option<f64>,
    pub p60: Option<f64>,
    pub p70: Option<f64>,
    pub p80: Option<f64>,
    pub p90: Option<f64>,
    pub p95: Option<f64>,
    pub p99: Option<f64>,
    pub avg: Option<f64>,
    pub max: Option<f64>,
}

impl Distribution {
    pub fn of(values: impl IntoIterator<Item = f64>) -> Self {
        let mut values: Vec<_> = values.into_iter().collect();
        values.sort_unstable_by(f64::total_cmp);
        let [p50, p60, p70, p80, p90, p95, p99, max] =
            [0.5, 0.6, 0.7, 0.8, 0.9, 0.95, 0.99, 1.0].map(|share| quantile(&values, share));
        Self { p50, p60, p70, p80, p90, p95, p99, max, avg: ratio(values.iter().sum(), values.len() as f64) }
    }
}

/// It interpolates linearly.
pub fn quantile(sorted: &[f64], share: f64) -> Option<f64> {
    let place = share * sorted.len().checked_sub(1)? as f64;
    let (below, above) = (sorted[place as usize], sorted[place.ceil() as usize]);
    Some(below + (above - below) * place.fract())
}

pub fn ratio(part: f64, whole: f64) -> Option<f64> {
    (whole > 0.0).then(|| part / whole)
}

impl StepResult {
    pub fn error_rate(&self) -> Option<f64> {
        ratio(self.failed_requests as f64, self.total_requests as f64)
    }

    pub fn per_request(&self, total: u64) -> Option<f64> {
        ratio(total as f64, self.successful_requests as f64)
    }

    pub fn is_warmup(&self) -> bool {
        self.id == "warmup"
    }

    pub fn notes(&self) -> Vec<String> {
        let failed = |(cause, count)| format!("{count} of {} requests failed: {cause}", self.total_requests);
        let mut notes: Vec<_> = self.errors.iter().map(failed).collect();
        if let Some(dropped @ 1..) = self.dropped_requests {
            let users = self.config.max_vus;
            notes.push(format!(
                "{dropped} arrivals were dropped with all {users} users busy, so the rate was not offered."
            ));
        }
        if let Some(unfinished @ 1..) = self.unfinished_requests {
            notes.push(format!("{unfinished} requests were cut off by the interruption, and are in no figure."));
        }
        let (seconds, planned) = (self.duration_ms as f64 / 1e3, self.config.duration_secs);
        if seconds > planned * 1.05 && !self.is_warmup() {
            let tail = seconds - planned;
            notes.push(format!(
                "the last replies came {tail:.1} s after its end, which lowers its rates; use a longer --duration."
            ));
        }
        if self.inter_token_latency_ms.avg.is_none() && self.total_tokens > self.successful_requests {
            notes.push("every reply came in one piece, so there is no ITL, and no ITL target can be missed.".into());
        }
        if let Some(delay) = self.generator_delay_ms.p99.filter(|delay| *delay > TOLERATED_DELAY_MS) {
            notes.push(format!("the generator itself ran {delay:.0} ms late (p99), which latencies include."));
        }
        if let Some(wait) = self.prompt_wait_ms.filter(|wait| *wait > self.duration_ms as f64 * 0.02) {
            notes.push(format!("requests waited {wait:.0} ms in all for prompts to be made, so the load was lighter."));
        }
        notes.iter().map(|note| format!("{}: {note}", self.id)).collect()
    }
}

impl Run {
    /// Whatever a reader must know before trusting the figures.
    pub fn notes(&self) -> Vec<String> {
        let ending = match self.status {
            Status::Complete => None,
            Status::Running => Some("The run had not ended when this was saved.".to_owned()),
            Status::Interrupted => Some("The run was interrupted.".to_owned()),
            Status::Failed => Some(format!("The run stopped: {}", self.error.as_deref().unwrap_or("no cause given"))),
        };
        self.results.iter().flat_map(StepResult::notes).chain(ending).collect()
    }
}

#[test]
fn percentiles_interpolate_between_neighbours() {
    let found = Distribution::of([40.0, 10.0, 30.0, 120.0, 20.0]);
    let rounded =
        [found.p50, found.p60, found.p90, found.p99, found.max, found.avg].map(|p| format!("{:.3}", p.unwrap()));
    assert_eq!(rounded, ["30.000", "34.000", "88.000", "116.800", "120.000", "44.000"]);
    assert_eq!(Distribution::of([7.0]).p99, Some(7.0));
    assert_eq!(Distribution::of([]), Distribution::default());
}

#[test]
fn draining_is_pointed_out_from_a_twentieth_of_the_step() {
    let notes = |duration_ms| {
        let config = StepConfig { duration_secs: 10.0, ..StepConfig::default() };
        StepResult { config, duration_ms, ..StepResult::default() }.notes().concat()
    };
    assert_eq!(notes(10_400), "");
    assert!(notes(10_600).contains("0.6 s after its end"));
}
