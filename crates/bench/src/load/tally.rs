//! What happened in a step, and the figures that follow from it.

use std::collections::BTreeMap;
use std::time::Duration;

use anyhow::Result;

use super::goodput::Goal;
use super::step::{Load, Step};
use super::stream::Reply;
use crate::results::{Distribution, StepConfig, StepResult, ratio};

/// A server's message can differ for every request.
const MOST_CAUSES: usize = 10;

#[derive(Default)]
pub struct Tally {
    pub replies: Vec<Reply>,
    pub errors: BTreeMap<String, u64>,
    pub dropped: u64,
    pub in_flight: u64,
    most_in_flight: u64,
    pub own_delays_ms: Vec<f64>,
    pub prompt_wait: Duration,
}

impl Tally {
    pub fn count_sent(&mut self) {
        self.in_flight += 1;
        self.most_in_flight = self.most_in_flight.max(self.in_flight);
    }

    pub fn record(&mut self, outcome: Result<Reply>) {
        self.in_flight -= 1;
        match outcome.map_err(|error| format!("{error:#}")) {
            Ok(reply) => self.replies.push(reply),
            Err(cause) => {
                let fits = self.errors.len() < MOST_CAUSES || self.errors.contains_key(&cause);
                *self.errors.entry(if fits { cause } else { "other causes".into() }).or_default() += 1;
            }
        }
    }

    pub fn failures(&self) -> u64 {
        self.errors.values().sum()
    }

    /// Some servers leave out a count of zero, so one reply that has it speaks for all.
    fn cache_hit_rate(&self) -> Option<f64> {
        let cached = self.replies.iter().filter_map(|reply| reply.usage.cached_tokens()).reduce(|a, b| a + b)?;
        ratio(cached as f64, self.replies.iter().filter_map(|reply| reply.usage.prompt_tokens).sum::<usize>() as f64)
    }

    /// `counted_hit_rate` is the server's own, over the same time.
    pub fn result(self, step: &Step, took: Duration, goals: &[Goal], counted_hit_rate: Option<f64>) -> StepResult {
        let (executor, rate) = match step.load {
            Load::Closed => ("ConstantVUs", None),
            Load::Constant(rate) => ("ConstantArrivalRate", Some(rate)),
            Load::Poisson(rate) => ("PoissonArrivalRate", Some(rate)),
        };
        let (replies, seconds) = (|| self.replies.iter(), took.as_secs_f64());
        let (successes, failures) = (self.replies.len() as u64, self.failures());
        let total_tokens = replies().map(|reply| reply.tokens as u64).sum();
        let is_good = |reply: &&Reply| goals.iter().all(|goal| goal.is_met_by(reply));
        let good = (!goals.is_empty()).then(|| replies().filter(is_good).count() as f64);
        let sources = [(self.cache_hit_rate(), "usage"), (counted_hit_rate, "metrics")];
        let hits = sources.into_iter().find_map(|(rate, source)| Some((rate?, source.to_owned())));
        let (cache_hit_rate, cache_hit_source) = hits.unzip();
        StepResult {
            id: step.id.clone(),
            executor_type: executor.into(),
            config: StepConfig { max_vus: step.users as u64, duration_secs: step.duration.as_secs_f64(), rate },
            total_requests: successes + failures,
            successful_requests: successes,
            failed_requests: failures,
            total_tokens,
            total_tokens_sent: replies().map(|reply| reply.prompt_tokens as u64).sum(),
            token_throughput_secs: ratio(total_tokens as f64, seconds),
            request_rate: ratio(successes as f64, seconds),
            duration_ms: took.as_millis() as u64,
            time_to_first_token_ms: Distribution::of(replies().map(|reply| reply.first_token_ms)),
            inter_token_latency_ms: Distribution::of(replies().filter_map(Reply::inter_token_ms)),
            e2e_latency_ms: Distribution::of(replies().map(|reply| reply.total_ms)),
            dropped_requests: Some(self.dropped),
            unfinished_requests: Some(self.in_flight),
            max_concurrent_requests: Some(self.most_in_flight),
            stream_gap_ms: Distribution::of(replies().flat_map(|reply| &reply.gaps_ms).map(|&gap| gap.into())),
            goodput: good.and_then(|good| ratio(good, seconds)),
            goodput_share: good.and_then(|good| ratio(good, (successes + failures + self.dropped) as f64)),
            cache_hit_rate,
            cache_hit_source,
            generator_delay_ms: Distribution::of(self.own_delays_ms),
            prompt_wait_ms: Some(self.prompt_wait.as_secs_f64() * 1e3),
            errors: self.errors,
        }
    }
}

#[test]
fn failures_and_drops_count_against_goodput_and_stay_out_of_latencies() {
    let mut tally = Tally { dropped: 3, ..Tally::default() };
    (0..6).for_each(|_| tally.count_sent());
    for (first_token_ms, last_token_ms, tokens) in
        [(100., 300., 11), (200., 800., 11), (900., 1000., 11), (50., 50., 1)]
    {
        let total_ms = last_token_ms + 5.0;
        tally.record(Ok(Reply {
            first_token_ms,
            last_token_ms,
            total_ms,
            tokens,
            gaps_ms: vec![(last_token_ms - first_token_ms) as f32],
            prompt_tokens: 7,
            ..Reply::default()
        }));
    }
    tally.record(Err(anyhow::anyhow!("HTTP 503")));
    let step = Step { id: "a".into(), users: 6, duration: Duration::from_secs(1), load: Load::Constant(9.0) };
    let found = tally.result(&step, Duration::from_secs(2), &[Goal::Ttft(500.0), Goal::Itl(20.0)], Some(0.5));

    let counts = [found.total_requests, found.failed_requests, found.total_tokens, found.total_tokens_sent];
    assert_eq!((counts, found.unfinished_requests, found.max_concurrent_requests), ([5, 1, 34, 28], Some(1), Some(6)));
    let rates =
        [found.request_rate, found.token_throughput_secs, found.goodput, found.goodput_share, found.cache_hit_rate];
    assert_eq!(rates, [2.0, 17.0, 1.0, 0.25, 0.5].map(Some));
    let means = [found.time_to_first_token_ms.avg, found.inter_token_latency_ms.avg, found.e2e_latency_ms.avg];
    assert_eq!(means, [312.5, 30.0, 542.5].map(Some));
}
