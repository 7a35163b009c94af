//! Requests' spans, with vLLM's attributes.

use std::time::Instant;

use tokenmill_engine::SamplingParams;
use tokenmill_telemetry::RequestSpan;

use super::{Generation, RequestContext, Service};

impl Service {
    pub(super) fn begin_span(&self, context: &RequestContext) -> RequestSpan {
        let Some(tracer) = &self.tracer else { return RequestSpan::default() };
        let mut span = tracer.begin(&context.trace_headers, context.arrival);
        span.set("gen_ai.request.id", context.id.clone());
        span.set("gen_ai.response.model", self.answering_name(context.adapter.as_deref()).to_owned());
        span
    }
}

/// As it was written: 0.7, and not 0.699999988.
fn widened(value: f32) -> f64 {
    value.to_string().parse().unwrap_or(value.into())
}

pub(super) fn describe_request(span: &mut RequestSpan, params: &SamplingParams) {
    if span.is_recording() {
        span.set("gen_ai.request.temperature", widened(params.temperature));
        span.set("gen_ai.request.top_p", widened(params.top_p));
        span.set("gen_ai.request.max_tokens", params.max_tokens as i64);
        span.set("gen_ai.request.n", params.n as i64);
    }
}

/// Counts are sums over the choices, and times run from the first of them to the last.
pub(super) fn describe_outcome(span: &mut RequestSpan, generation: &Generation) {
    let Generation { prompts, choices, arrival, .. } = generation;
    span.set("gen_ai.usage.prompt_tokens", prompts.iter().map(|prompt| prompt.ids.len() as i64).sum::<i64>());
    span.set("gen_ai.usage.completion_tokens", choices.iter().map(|choice| choice.tokens as i64).sum::<i64>());
    let started = prompts.iter().filter_map(|prompt| prompt.started).min();
    let times = || choices.iter().filter(|choice| choice.tokens > 0).filter_map(|choice| choice.times);
    let first = times().map(|times| times.0).min();
    let last = times().map(|times| times.1).max();
    let intervals: [(_, Option<Instant>, _); _] = [
        ("gen_ai.latency.time_in_queue", Some(*arrival), started),
        ("gen_ai.latency.time_to_first_token", Some(*arrival), first),
        ("gen_ai.latency.time_in_model_prefill", started, first),
        ("gen_ai.latency.time_in_model_decode", first, last),
        ("gen_ai.latency.time_in_model_inference", started, last),
    ];
    for (name, start, end) in intervals {
        if let Some((start, end)) = start.zip(end) {
            span.set(name, (end - start).as_secs_f64());
        }
    }
}
