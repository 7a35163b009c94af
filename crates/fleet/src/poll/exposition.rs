//! What a worker's `/metrics` page says of its engines.

use std::collections::BTreeMap;

use anyhow::{Context, Result, ensure};
use tokenmill_common::MetricSample;

/// One engine's series, each summed over its other labels.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Series {
    pub prompt_tokens: f64,
    pub cached_tokens: f64,
    pub generated_tokens: f64,
    pub queries: f64,
    pub hits: f64,
    pub running: f64,
    pub waiting: f64,
    /// Both from 0 to 1. Only the V0 engine gives a hit rate.
    pub cache_usage: f64,
    pub hit_rate: Option<f64>,
}

impl Series {
    pub fn counters(&self) -> [f64; 5] {
        [self.prompt_tokens, self.cached_tokens, self.generated_tokens, self.queries, self.hits]
    }
}

#[derive(Debug, Default)]
pub struct Page {
    /// By their `engine` and `model_name` labels.
    pub engines: BTreeMap<[String; 2], Series>,
    /// Two witnesses of a restart.
    pub started: Option<f64>,
    pub http_requests: f64,
}

const GENERATED: &str = "generation_tokens_total";
const PROMPT: &str = "prompt_tokens_total";
/// Each under its current name, then under older ones. A server may give both.
const NAMES: [&[&str]; 9] = [
    &[GENERATED],
    &[PROMPT],
    &["prompt_tokens_cached_total"],
    &["prefix_cache_queries_total", "gpu_prefix_cache_queries_total"],
    &["prefix_cache_hits_total", "gpu_prefix_cache_hits_total"],
    &["num_requests_running"],
    &["num_requests_waiting"],
    &["kv_cache_usage_perc", "gpu_cache_usage_perc"],
    &["gpu_prefix_cache_hit_rate"],
];

impl Page {
    pub fn parse(text: &str) -> Result<Self> {
        let mut page = Self::default();
        let mut sums = BTreeMap::<[String; 2], BTreeMap<&str, f64>>::new();
        for line in text.lines() {
            let name = MetricSample::name_of(line);
            let read = || MetricSample::parse(line).with_context(|| format!("its line for {name} is garbled"));
            match name.strip_prefix("vllm:") {
                Some(name) if NAMES.iter().any(|names| names.contains(&name)) => {
                    let sample = read()?;
                    let engine = ["engine", "model_name"].map(|label| sample.label(label).to_owned());
                    *sums.entry(engine).or_default().entry(name).or_default() += sample.value;
                }
                None if name == "process_start_time_seconds" => page.started = Some(read()?.value),
                None if name == "http_requests_total" => page.http_requests += read()?.value,
                _ => {}
            }
        }
        for counter in [GENERATED, PROMPT] {
            ensure!(
                sums.values().any(|engine| engine.contains_key(counter)),
                "it has no vllm:{counter}. Is the server run with --disable-log-stats?"
            );
        }
        for (engine, sums) in sums {
            // V0 gives -1 when the cache is off.
            let values = NAMES.map(|names| names.iter().find_map(|name| sums.get(name).copied().filter(|&v| v >= 0.0)));
            let [generated_tokens, prompt_tokens, cached_tokens, queries, hits, running, waiting, cache_usage, _] =
                values.map(Option::unwrap_or_default);
            let [.., hit_rate] = values;
            let series = Series {
                prompt_tokens,
                cached_tokens,
                generated_tokens,
                queries,
                hits,
                running,
                waiting,
                cache_usage,
                hit_rate,
            };
            page.engines.insert(engine, series);
        }
        Ok(page)
    }
}
