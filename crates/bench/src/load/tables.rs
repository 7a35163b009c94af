//! What a run prints: inference-benchmarker's two tables, then what those leave out.

use super::flags::TrafficFlags;
use crate::results::{Distribution, StepResult};
use crate::table::{ABSENT, boxed, figure, percent};

pub fn parameters(flags: &TrafficFlags, tokenizer: &str) -> String {
    let given = |text: Option<String>| text.unwrap_or(ABSENT.into());
    let [prompt, decode] = flags.lengths().map(|lengths| given(lengths.map(|lengths| lengths.to_string())));
    let meta =
        flags.extra_meta.iter().flatten().map(|(key, value)| format!("{key}={}", value.as_str().unwrap_or_default()));
    let rows = [
        ("Max VUs", flags.max_vus().to_string()),
        ("Duration", flags.duration.as_secs_f64().to_string()),
        ("Warmup Duration", flags.warmup.as_secs_f64().to_string()),
        ("Benchmark Kind", format!("{:?}", flags.benchmark_kind)),
        ("Rates", given((!flags.rates.is_empty()).then(|| format!("{:?}", flags.rates)))),
        ("Num Rates", flags.num_rates.to_string()),
        ("Prompt Options", prompt),
        ("Decode Options", decode),
        ("Tokenizer", tokenizer.to_owned()),
        ("Extra Metadata", given(meta.reduce(|all, pair| format!("{all},{pair}")))),
    ];
    boxed(["Parameter", "Value"], rows.map(|(name, value)| [name.to_owned(), value]))
}

pub fn averages(steps: &[StepResult]) -> String {
    let headings = [
        "Benchmark",
        "QPS",
        "E2E Latency (avg)",
        "TTFT (avg)",
        "ITL (avg)",
        "Throughput",
        "Error Rate",
        "Successful Requests",
        "Prompt tokens per req (avg)",
        "Decoded tokens per req (avg)",
    ];
    let row = |step: &StepResult| {
        [
            step.id.clone(),
            figure(step.request_rate, " req/s"),
            figure(step.e2e_latency_ms.avg.map(|ms| ms / 1e3), " sec"),
            figure(step.time_to_first_token_ms.avg, " ms"),
            figure(step.inter_token_latency_ms.avg, " ms"),
            figure(step.token_throughput_secs, " tokens/sec"),
            percent(step.error_rate()),
            format!("{}/{}", step.successful_requests, step.total_requests),
            figure(step.per_request(step.total_tokens_sent), ""),
            figure(step.per_request(step.total_tokens), ""),
        ]
    };
    boxed(headings, steps.iter().map(row))
}

pub fn details(steps: &[StepResult]) -> String {
    let headings = [
        "Benchmark",
        "E2E p50 / p90 / p99",
        "TTFT p50 / p90 / p99",
        "ITL p50 / p90 / p99",
        "Longest Gap",
        "Goodput",
        "Dropped",
        "Cache Hit Rate",
    ];
    let percentiles = |times: &Distribution, ms_in_unit: f64, unit: &str| {
        let shown = [times.p50, times.p90, times.p99].map(|ms| Some(format!("{:.2}", ms? / ms_in_unit)));
        shown.into_iter().collect::<Option<Vec<_>>>().map_or(ABSENT.into(), |shown| shown.join(" / ") + unit)
    };
    let row = |step: &StepResult| {
        [
            step.id.clone(),
            percentiles(&step.e2e_latency_ms, 1e3, " sec"),
            percentiles(&step.time_to_first_token_ms, 1.0, " ms"),
            percentiles(&step.inter_token_latency_ms, 1.0, " ms"),
            figure(step.stream_gap_ms.max, " ms"),
            figure(step.goodput, &format!(" req/s ({})", percent(step.goodput_share))),
            step.dropped_requests.unwrap_or(0).to_string(),
            percent(step.cache_hit_rate),
        ]
    };
    boxed(headings, steps.iter().map(row))
}
