//! A run's figures under vLLM's labels and keys, which people's scripts read.

use serde_json::{Map, Value, json};

use super::ServingFlags;
use crate::load::stream::Reply;
use crate::results::quantile;

pub struct Outcome {
    /// Seconds after the run began.
    pub start: f64,
    pub reply: Result<Reply, String>,
}

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
pub enum Latency {
    Ttft,
    Tpot,
    Itl,
    E2el,
}

#[derive(Default)]
pub struct Summary {
    pub text: String,
    pub fields: Map<String, Value>,
}

impl Latency {
    fn of(self, reply: &Reply) -> Vec<f64> {
        match self {
            Self::Ttft => vec![reply.first_token_ms],
            Self::Tpot => Vec::from_iter(
                (reply.tokens > 1).then(|| (reply.last_token_ms - reply.first_token_ms) / (reply.tokens - 1) as f64),
            ),
            Self::Itl => reply.gaps_ms.iter().copied().map(f64::from).collect(),
            Self::E2el => vec![reply.last_token_ms],
        }
    }
}

fn input_tokens(reply: &Reply) -> usize {
    reply.usage.prompt_tokens.unwrap_or(reply.prompt_tokens)
}

/// The most output chunks in one second of the run, and the most requests that were open during one.
fn peaks(outcomes: &[Outcome], seconds: f64) -> [usize; 2] {
    let mut counts = vec![[0; 2]; seconds as usize + 1];
    let last = counts.len() - 1;
    for (start, reply) in outcomes.iter().filter_map(|outcome| Some((outcome.start, outcome.reply.as_ref().ok()?))) {
        let second = |ms: f64| ((start + ms / 1e3) as usize).min(last);
        let mut ms = reply.first_token_ms;
        for gap in [0.0].iter().chain(&reply.gaps_ms) {
            ms += f64::from(*gap);
            counts[second(ms)][0] += 1;
        }
        counts[second(0.0)..=second(reply.last_token_ms)].iter_mut().for_each(|count| count[1] += 1);
    }
    [0, 1].map(|kind| counts.iter().map(|count| count[kind]).max().unwrap_or(0))
}

impl Summary {
    fn add(&mut self, key: &str, label: &str, value: impl Into<Value>) {
        let value = value.into();
        let shown =
            value.as_f64().filter(|_| value.is_f64()).map_or_else(|| value.to_string(), |value| format!("{value:.2}"));
        if !value.is_null() {
            self.text += &format!("{:<40} {shown:<10}\n", format!("{label}:"));
        }
        if !key.is_empty() {
            self.fields.insert(key.into(), value);
        }
    }

    pub fn of(outcomes: &[Outcome], seconds: f64, flags: &ServingFlags) -> Self {
        let replies = Vec::from_iter(outcomes.iter().filter_map(|outcome| outcome.reply.as_ref().ok()));
        let input: usize = replies.iter().map(|reply| input_tokens(reply)).sum();
        let output: usize = replies.iter().map(|reply| reply.tokens).sum();
        let good = replies.iter().filter(|reply| flags.goodput.iter().all(|goal| goal.is_met_by(reply))).count();
        let ([most_tokens, most_requests], rate) = (peaks(outcomes, seconds), |count: usize| count as f64 / seconds);

        let mut summary = Self { text: format!("{:=^50}\n", " Serving Benchmark Result "), ..Self::default() };
        summary.add("completed", "Successful requests", replies.len());
        summary.add("failed", "Failed requests", outcomes.len() - replies.len());
        summary.add("", "Maximum request concurrency", flags.max_concurrency);
        summary.add("", "Request rate configured (RPS)", flags.request_rate);
        summary.add("duration", "Benchmark duration (s)", seconds);
        summary.add("total_input_tokens", "Total input tokens", input);
        summary.add("total_output_tokens", "Total generated tokens", output);
        summary.add("request_throughput", "Request throughput (req/s)", rate(replies.len()));
        summary.add("request_goodput", "Request goodput (req/s)", (!flags.goodput.is_empty()).then(|| rate(good)));
        summary.add("output_throughput", "Output token throughput (tok/s)", rate(output));
        summary.add("max_output_tokens_per_s", "Peak output token throughput (tok/s)", most_tokens as f64);
        summary.add("max_concurrent_requests", "Peak concurrent requests", most_requests);
        summary.add("total_token_throughput", "Total token throughput (tok/s)", rate(input + output));
        let latencies = [
            (Latency::Ttft, "TTFT", "Time to First Token"),
            (Latency::Tpot, "TPOT", "Time per Output Token (excl. 1st token)"),
            (Latency::Itl, "ITL", "Inter-token Latency"),
            (Latency::E2el, "E2EL", "End-to-end Latency"),
        ];
        for (latency, name, heading) in latencies.into_iter().filter(|row| flags.percentile_metrics.contains(&row.0)) {
            summary.text += &format!("{heading:-^50}\n");
            summary.add_latency(
                name,
                replies.iter().flat_map(|reply| latency.of(reply)).collect(),
                &flags.metric_percentiles,
            );
        }
        summary.text += &format!("{:=^50}\n", "");
        if flags.save_detailed {
            summary.add_details(outcomes);
        }
        summary
    }

    /// Without values each figure is 0, as in vLLM.
    fn add_latency(&mut self, name: &str, mut values: Vec<f64>, percentiles: &[f64]) {
        values.sort_unstable_by(f64::total_cmp);
        let count = values.len().max(1) as f64;
        let mean = values.iter().sum::<f64>() / count + 0.0;
        let deviation = (values.iter().map(|value| (value - mean).powi(2)).sum::<f64>() / count + 0.0).sqrt();
        let at = |percent: f64| quantile(&values, percent / 100.0).unwrap_or(0.0);
        let usual = [("Mean".to_owned(), mean), ("Median".to_owned(), at(50.0))];
        for (figure, value) in
            usual.into_iter().chain(percentiles.iter().map(|&percent| (format!("P{percent}"), at(percent))))
        {
            self.add(&format!("{figure}_{name}_ms").to_lowercase(), &format!("{figure} {name} (ms)"), value);
        }
        self.fields.insert(format!("std_{}_ms", name.to_lowercase()), deviation.into());
    }

    fn add_details(&mut self, outcomes: &[Outcome]) {
        let failed = Reply::default();
        let mut add = |key: &str, read: fn(&Outcome, &Reply) -> Value| {
            let values = outcomes.iter().map(|outcome| read(outcome, outcome.reply.as_ref().unwrap_or(&failed)));
            self.fields.insert(key.into(), values.collect());
        };
        add("input_lens", |_, reply| json!(input_tokens(reply)));
        add("output_lens", |_, reply| json!(reply.tokens));
        add("ttfts", |_, reply| json!(reply.first_token_ms / 1e3));
        add("itls", |_, reply| reply.gaps_ms.iter().map(|ms| ms / 1e3).collect());
        add("latencies", |_, reply| json!(reply.last_token_ms / 1e3));
        add("start_times", |outcome, _| json!(outcome.start));
        add("errors", |outcome, _| json!(outcome.reply.as_ref().err().map_or("", String::as_str)));
    }
}
