//! The metrics that belong to no one engine, and the page that has them all.

use std::collections::BTreeMap;
use std::time::Duration;

use prometheus::core::Collector;
use prometheus::proto::MetricFamily;
use prometheus::{CounterVec, Gauge, GaugeVec, HistogramOpts, HistogramVec, Opts, Result, TextEncoder};

use crate::Service;
use crate::models::{Models, State, Status};

const RESUME_EDGES: &[f64] = &[0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1., 2.5, 5., 10., 30., 60., 120.];
const MODEL_LABELS: [&str; 2] = ["engine", "model_name"];

pub struct ServerMetrics {
    http_requests: CounterVec,
    http_seconds: HistogramVec,
    resume_seconds: HistogramVec,
}

impl ServerMetrics {
    pub fn new() -> Result<Self> {
        let requests = Opts::new("http_requests_total", "HTTP requests.");
        let seconds = HistogramOpts::new("http_request_duration_seconds", "Until the response begins.");
        let resumes = HistogramOpts::new("tokenmill:model_resume_seconds", "From Resuming to Ready.");
        Ok(Self {
            http_requests: CounterVec::new(requests, &["handler", "method", "status"])?,
            http_seconds: HistogramVec::new(seconds.buckets(vec![0.1, 0.5, 1.]), &["handler", "method"])?,
            resume_seconds: HistogramVec::new(resumes.buckets(RESUME_EDGES.into()), &MODEL_LABELS)?,
        })
    }

    pub fn record_http(&self, route: &str, method: &str, status: u16, took: Duration) {
        self.http_requests.with_label_values(&[route, method, &format!("{}xx", status / 100)]).inc();
        self.http_seconds.with_label_values(&[route, method]).observe(took.as_secs_f64());
    }

    pub fn record_resume(&self, engine: usize, model: &str, took: Duration) {
        self.resume_seconds.with_label_values(&[&engine.to_string(), model]).observe(took.as_secs_f64());
    }
}

fn states(statuses: &[Status], budget: Option<usize>) -> Result<Vec<MetricFamily>> {
    let gauges = |name: &str, help, more: &[&str]| {
        GaugeVec::new(Opts::new(format!("tokenmill:{name}"), help), &[&MODEL_LABELS, more].concat())
    };
    let states = gauges("model_state", "1 for the current state.", &["state"])?;
    let waiting = gauges("model_waiting_requests", "Requests that wait for the model to be ready.", &[])?;
    let reserved = gauges("model_reserved_bytes", "The model's part of the memory budget, or 0 if parked.", &[])?;
    for (engine, status) in statuses.iter().enumerate() {
        let (engine, name) = (&engine.to_string(), &status.name);
        for state in State::ALL {
            let holds = state == status.latest().state;
            states.with_label_values(&[engine, name, &format!("{state:?}")]).set(holds.into());
        }
        waiting.with_label_values(&[engine, name]).set(status.waiting() as f64);
        reserved.with_label_values(&[engine, name]).set(status.reserved_bytes() as f64);
    }
    let mut families = [states, waiting, reserved].map(|gauges| gauges.collect()).concat();
    if let Some(bytes) = budget {
        let gauge = Gauge::new("tokenmill:memory_budget_bytes", "For the weights and KV caches of all models.")?;
        gauge.set(bytes as f64);
        families.extend(gauge.collect());
    }
    Ok(families)
}

pub fn metrics_page(models: &Models) -> Result<String> {
    let own = &models.metrics;
    let mut all = [own.http_requests.collect(), own.http_seconds.collect(), own.resume_seconds.collect()].concat();
    all.extend(super::process::collect()?);
    all.extend(models.board.read(|statuses| states(statuses, models.budget()))?);
    for service in models.services() {
        all.extend(service.metrics.gather(&service.in_flight.adapters())?);
    }
    render(all)
}

/// The page of a model that has no server around it.
pub fn service_page(service: &Service) -> Result<String> {
    render(service.metrics.gather(&service.in_flight.adapters())?)
}

fn render(all: Vec<MetricFamily>) -> Result<String> {
    // A name may stand only once on the page, with every engine's series under it.
    let mut families = BTreeMap::<String, MetricFamily>::new();
    for mut family in all.into_iter().filter(|family| !family.get_metric().is_empty()) {
        match families.get_mut(family.name()) {
            Some(known) => known.mut_metric().extend(family.take_metric()),
            None => drop(families.insert(family.name().to_owned(), family)),
        }
    }
    let page = TextEncoder::new().encode_to_string(&Vec::from_iter(families.into_values()))?;
    Ok(page.lines().map(|line| with_python_floats(line) + "\n").collect())
}

/// Python's client writes `1.0` for 1, and dashboards select buckets by that spelling.
fn with_python_floats(line: &str) -> String {
    let float =
        |number: &str| if number.bytes().all(|c| c.is_ascii_digit()) { format!("{number}.0") } else { number.into() };
    let Some((series, value)) = line.rsplit_once(' ').filter(|_| !line.starts_with('#')) else { return line.into() };
    match series.strip_suffix("\"}").and_then(|labels| labels.rsplit_once(",le=\"")) {
        Some((others, edge)) => format!("{others},le=\"{}\"}} {}", float(edge), float(value)),
        None => format!("{series} {}", float(value)),
    }
}
