//! vLLM's Prometheus metrics, under their current and their older names.

use std::collections::BTreeMap;

use prometheus::core::Collector;
use prometheus::proto::MetricFamily;
use prometheus::{Counter, CounterVec, Gauge, GaugeVec, Histogram, HistogramOpts, Opts, Registry, Result};
use tokenmill_engine::{CacheFormat, EngineInfo, Finish, StepStats};

use super::adapters::AdapterMetric;
use super::steps::{FinishedRequestStats, seconds, sums};
use crate::ServiceOptions;

const FIRST_TOKEN_EDGES: &[f64] = &[
    0.001, 0.005, 0.01, 0.02, 0.04, 0.06, 0.08, 0.1, 0.25, 0.5, 0.75, 1., 2.5, 5., 7.5, 10., 20., 40., 80., 160., 640.,
    2560.,
];
const TOKEN_GAP_EDGES: &[f64] =
    &[0.01, 0.025, 0.05, 0.075, 0.1, 0.15, 0.2, 0.3, 0.4, 0.5, 0.75, 1., 2.5, 5., 7.5, 10., 20., 40., 80.];
const REQUEST_EDGES: &[f64] =
    &[0.3, 0.5, 0.8, 1., 1.5, 2., 2.5, 5., 10., 15., 20., 30., 40., 50., 60., 120., 240., 480., 960., 1920., 7680.];
const STEP_EDGES: &[f64] = &[1., 8., 16., 32., 64., 128., 256., 512., 1024., 2048., 4096., 8192., 16384.];

type Recorder = Box<dyn Fn(&StepStats) + Send + Sync>;

pub struct Metrics {
    registry: Registry,
    /// One for each replica.
    engines: Vec<EngineMetrics>,
    rejections: CounterVec,
}

struct EngineMetrics {
    recorders: Vec<Recorder>,
    adapters: Option<AdapterMetric>,
    sleep_state: GaugeVec,
    waiting: Waiting,
}

/// The requests in the engine's queue, those that have yet to get there, and their sum.
struct Waiting {
    queued: Gauge,
    deferred: Gauge,
    all: Gauge,
}

/// Counts as a deferred request while it lives.
pub struct Deferred(Gauge);

impl Drop for Deferred {
    fn drop(&mut self) {
        self.0.dec();
    }
}

/// Declares each of the engine's metrics together with how a step changes it.
struct Builder<'a> {
    registry: Registry,
    engine: &'a str,
    model: &'a str,
    recorders: Vec<Recorder>,
}

impl Builder<'_> {
    fn options(&self, name: &str, help: &str, label: Option<(&str, &str)>) -> Opts {
        let labels = [("engine", self.engine), ("model_name", self.model)].into_iter().chain(label);
        labels.fold(Opts::new(format!("vllm:{name}"), help), |options, (key, value)| options.const_label(key, value))
    }

    fn register<C: Collector + Clone + 'static>(&self, collector: C) -> Result<C> {
        self.registry.register(Box::new(collector.clone())).map(|()| collector)
    }

    fn gauge(&mut self, options: Opts, read: fn(&StepStats) -> f64) -> Result<()> {
        let gauge = self.register(Gauge::with_opts(options)?)?;
        gauge.set(read(&StepStats::default()));
        self.recorders.push(Box::new(move |step| gauge.set(read(step))));
        Ok(())
    }

    fn counter(&mut self, options: Opts, read: impl Fn(&StepStats) -> usize + Send + Sync + 'static) -> Result<()> {
        let counter = self.register(Counter::with_opts(options)?)?;
        self.recorders.push(Box::new(move |step| counter.inc_by(read(step) as f64)));
        Ok(())
    }

    fn histogram(
        &mut self,
        (name, help): (&str, &str),
        edges: &[f64],
        read: impl Fn(&StepStats) -> Vec<f64> + Send + Sync + 'static,
    ) -> Result<()> {
        let options = HistogramOpts::from(self.options(name, help, None)).buckets(edges.to_vec());
        let histogram = self.register(Histogram::with_opts(options)?)?;
        self.recorders.push(Box::new(move |step| read(step).into_iter().for_each(|value| histogram.observe(value))));
        Ok(())
    }

    fn waiting(&self) -> Result<Waiting> {
        let by_reason =
            |reason| self.options("num_requests_waiting_by_reason", "The queue, by cause.", Some(("reason", reason)));
        Ok(Waiting {
            queued: Gauge::with_opts(by_reason("capacity"))?,
            deferred: Gauge::with_opts(by_reason("deferred"))?,
            all: Gauge::with_opts(self.options("num_requests_waiting", "Sequences in the queue.", None))?,
        })
    }

    fn state(&mut self, waiting: &Waiting) -> Result<()> {
        self.gauge(self.options("num_requests_running", "Sequences in the batch.", None), |step| step.running as f64)?;
        for gauge in [&waiting.all, &waiting.queued, &waiting.deferred] {
            self.register(gauge.clone())?;
        }
        for name in ["kv_cache_usage_perc", "gpu_cache_usage_perc"] {
            self.gauge(self.options(name, "The share of the KV cache in use, from 0 to 1.", None), |step| {
                step.cache_usage
            })?;
        }
        Ok(())
    }

    fn totals(&mut self) -> Result<()> {
        type Read = fn(&StepStats) -> usize;
        let plain: [(&[&str], &str, Read); _] = [
            (&["prefix_cache_queries_total", "gpu_prefix_cache_queries_total"], "Tokens looked up.", |step| {
                sums(&step.cache_lookups).0
            }),
            (&["prefix_cache_hits_total", "gpu_prefix_cache_hits_total"], "Tokens found.", |step| {
                sums(&step.cache_lookups).1
            }),
            (&["mm_cache_queries_total"], "Crops of images in prompts.", |step| step.images),
            (&["mm_cache_hits_total"], "Crops that were not encoded again.", |step| step.cached_images),
            (&["num_preemptions_total"], "Sequences put back in the queue.", |step| step.preemptions),
            (&["prompt_tokens_total"], "Prompt tokens, cached or not.", |step| sums(&step.prompts).0),
            (&["prompt_tokens_cached_total"], "Prompt tokens from the cache.", |step| sums(&step.prompts).1),
            (&["generation_tokens_total"], "Generated tokens.", |step| step.generated_tokens),
            (&["external_prefix_cache_queries_total"], "Tokens looked up on disk.", |step| sums(&step.disk_lookups).0),
            (&["external_prefix_cache_hits_total"], "Tokens found there.", |step| sums(&step.disk_lookups).1),
        ];
        for (names, help, read) in plain {
            names.iter().try_for_each(|name| self.counter(self.options(name, help, None), read))?;
        }
        let sources: [(&str, Read); _] = [
            ("local_compute", |step| sums(&step.prompts).0 - sums(&step.prompts).1),
            ("local_cache_hit", |step| sums(&step.prompts).1 - step.imported_tokens),
            ("external_kv_transfer", |step| step.imported_tokens),
        ];
        for (source, read) in sources {
            let options = self.options("prompt_tokens_by_source_total", "Prompt tokens.", Some(("source", source)));
            self.counter(options, read)?;
        }
        for reason in Finish::REASONS.into_iter().chain(["repetition"]) {
            let options =
                self.options("request_success_total", "Samples that ended.", Some(("finished_reason", reason)));
            self.counter(options, move |step| step.finished_samples.iter().filter(|end| end.reason == reason).count())?;
        }
        Ok(())
    }

    fn distributions(&mut self, max_model_len: usize) -> Result<()> {
        let steps = (0..10).flat_map(|power| [1., 2., 5.].map(|digit| digit * 10f64.powi(power)));
        let lengths: &[f64] = &steps.take_while(|&edge| edge <= max_model_len as f64).collect::<Vec<_>>();

        let about = ("time_to_first_token_seconds", "From arrival to the first token.");
        self.histogram(about, FIRST_TOKEN_EDGES, |step| seconds(&step.first_token_latencies))?;
        for name in ["inter_token_latency_seconds", "time_per_output_token_seconds"] {
            self.histogram((name, "Between two tokens."), TOKEN_GAP_EDGES, |step| seconds(&step.token_gaps))?;
        }
        self.histogram(("iteration_tokens_total", "Tokens in a step."), STEP_EDGES, |step| {
            Some((step.computed_prompt_tokens + step.generated_tokens) as f64)
                .into_iter()
                .filter(|&n| n > 0.0)
                .collect()
        })?;
        self.histogram(("request_params_n", "Samples asked for."), &[1., 2., 5., 10., 20.], |step| {
            step.finished_requests.iter().map(|request| request.0 as f64).collect()
        })?;
        self.histogram(("request_max_num_generation_tokens", "A request's longest sample."), lengths, |step| {
            step.finished_requests.iter().map(|request| request.1 as f64).collect()
        })?;

        type Read = fn(FinishedRequestStats) -> f64;
        let at_end: [(&str, &str, &[f64], Read); _] = [
            ("e2e_request_latency_seconds", "From arrival to the end.", REQUEST_EDGES, |end| end.e2e_latency),
            ("request_queue_time_seconds", "From arrival to the first step.", REQUEST_EDGES, |end| end.queued_time),
            ("request_inference_time_seconds", "From the first step to the end.", REQUEST_EDGES, |end| {
                end.inference_time
            }),
            ("request_prefill_time_seconds", "From the first step to the first token.", REQUEST_EDGES, |end| {
                end.prefill_time
            }),
            ("request_decode_time_seconds", "From the first token to the end.", REQUEST_EDGES, |end| end.decode_time),
            ("request_time_per_output_token_seconds", "A sample's mean gap.", TOKEN_GAP_EDGES, |end| {
                end.mean_time_per_output_token
            }),
            ("request_prompt_tokens", "The prompt's length.", lengths, |end| end.num_prompt_tokens as f64),
            ("request_generation_tokens", "A sample's length.", lengths, |end| end.num_generation_tokens as f64),
            ("request_params_max_tokens", "The output limit.", lengths, |end| end.max_tokens_param as f64),
        ];
        for (name, help, edges, read) in at_end {
            let values = move |step: &StepStats| step.finished_samples.iter().map(|end| read(end.into())).collect();
            self.histogram((name, help), edges, values)?;
        }
        self.histogram(("request_prefill_kv_computed_tokens", "Prompt tokens not cached."), lengths, |step| {
            step.finished_samples.iter().map(|end| end.computed_tokens as f64).collect()
        })?;
        let about = ("request_num_preemptions", "A sample's preemptions.");
        self.histogram(about, &[1., 2., 3., 4., 5., 10., 20.], |step| {
            step.finished_samples.iter().map(|end| end.preemptions as f64).collect()
        })
    }

    fn speculation(&mut self, positions: usize) -> Result<()> {
        let options = |name, help| self.options(&format!("spec_decode_num_{name}_total"), help, None);
        let [drafts, drafted, accepted] = [
            options("drafts", "Drafts that the model checked."),
            options("draft_tokens", "Their tokens."),
            options("accepted_tokens", "Those that were right."),
        ];
        self.counter(drafts, |step| step.speculation.drafts)?;
        self.counter(drafted, |step| step.speculation.draft_tokens)?;
        self.counter(accepted, |step| step.speculation.accepted_tokens)?;
        (0..positions).try_for_each(|at| {
            let name = "spec_decode_num_accepted_tokens_per_pos_total";
            let position = at.to_string();
            let options = self.options(name, "Accepted tokens, by place in the draft.", Some(("position", &position)));
            self.counter(options, move |step| step.speculation.accepted_per_position.get(at).copied().unwrap_or(0))
        })
    }

    fn cache_config(&self, info: &EngineInfo, prefix_caching: bool) -> Result<()> {
        let labels = [
            ("engine", self.engine.to_owned()),
            ("block_size", info.block_size.to_string()),
            ("num_gpu_blocks", info.blocks.to_string()),
            ("cache_dtype", if info.cache_format == CacheFormat::Fp8 { "fp8" } else { "auto" }.into()),
            ("enable_prefix_caching", super::python_literal(&prefix_caching.into())),
            ("kv_cache_memory_bytes", info.cache_bytes.to_string()),
            ("kv_cache_size_tokens", info.cache_tokens().to_string()),
            ("kv_cache_max_concurrency", info.max_concurrency.to_string()),
        ];
        let options = Opts::new("vllm:cache_config_info", "The KV cache's settings, as labels.");
        let options = labels.into_iter().fold(options, |options, (name, value)| options.const_label(name, value));
        self.register(Gauge::with_opts(options)?)?.set(1.0);
        Ok(())
    }
}

impl EngineMetrics {
    fn new(registry: &Registry, options: &ServiceOptions, info: &EngineInfo, index: usize) -> Result<Self> {
        let engine = &index.to_string();
        let has_stats = options.stats_interval.is_some();
        let mut builder =
            Builder { registry: registry.clone(), engine, model: &options.names[0], recorders: Vec::new() };
        let sleep_state = builder.options("engine_sleep_state", "1 for the current state.", None);
        let sleep_state = GaugeVec::new(sleep_state, &["sleep_state"])?;
        let waiting = builder.waiting()?;
        if has_stats {
            builder.register(sleep_state.clone())?;
            builder.state(&waiting)?;
            builder.totals()?;
            builder.distributions(info.limits.max_model_len)?;
            if options.draft_tokens > 0 {
                builder.speculation(options.draft_tokens)?;
            }
            builder.cache_config(info, options.prefix_caching)?;
        }
        let adapters = (has_stats && options.adapters.enabled).then(|| AdapterMetric::new(index, info.max_adapters));
        Ok(Self { adapters, sleep_state, waiting, recorders: builder.recorders })
    }
}

impl Metrics {
    pub fn new(options: &ServiceOptions, info: &EngineInfo) -> Result<Self> {
        let registry = Registry::new();
        let rejections = Opts::new("vllm:admission_rejections_total", "Requests refused by a full queue.");
        let rejections = CounterVec::new(rejections.const_label("model_name", &options.names[0]), &["reason"])?;
        if options.stats_interval.is_some() {
            registry.register(Box::new(rejections.clone()))?;
            for reason in ["max_num_queued_reqs", "max_num_queued_tokens"] {
                rejections.with_label_values(&[reason]);
            }
        }
        let engines = (0..info.replicas)
            .map(|replica| EngineMetrics::new(&registry, options, info, options.engine_index + replica));
        Ok(Self { engines: engines.collect::<Result<_>>()?, rejections, registry })
    }

    pub fn record_step(&self, step: &StepStats) {
        let engine = &self.engines[step.replica];
        for record in &engine.recorders {
            record(step);
        }
        engine.waiting.queued.set(step.waiting as f64);
        if let Some(adapters) = &engine.adapters {
            adapters.record(step);
        }
    }

    /// Such a request has no replica yet, and counts for the first.
    pub fn count_deferred(&self) -> Deferred {
        let deferred = self.engines[0].waiting.deferred.clone();
        deferred.inc();
        Deferred(deferred)
    }

    pub fn deferred(&self) -> usize {
        self.engines[0].waiting.deferred.get() as usize
    }

    pub fn record_sleep(&self, level: Option<u8>) {
        for (state, holds) in [("awake", None), ("weights_offloaded", Some(1)), ("discard_all", Some(2))] {
            for engine in &self.engines {
                engine.sleep_state.with_label_values(&[state]).set(f64::from(level == holds));
            }
        }
    }

    pub fn record_rejection(&self, limit: &str) {
        self.rejections.with_label_values(&[limit]).inc();
    }

    /// `adapters` has the name of each version that is in use.
    pub fn gather(&self, adapters: &BTreeMap<u64, String>) -> Result<Vec<MetricFamily>> {
        for EngineMetrics { waiting, .. } in &self.engines {
            waiting.all.set(waiting.queued.get() + waiting.deferred.get());
        }
        let mut families = self.registry.gather();
        for metric in self.engines.iter().filter_map(|engine| engine.adapters.as_ref()) {
            families.extend(metric.collect(adapters)?);
        }
        Ok(families)
    }
}
