//! The periodic statistics line.

use std::collections::VecDeque;
use std::sync::Mutex;
use std::time::{Duration, Instant};

use tokenmill_common::lock;
use tokenmill_engine::StepStats;

/// The hit rate covers this many of the latest requests.
const RECENT_REQUESTS: usize = 1000;

/// With a line for each replica.
pub struct StatsLog(Vec<Mutex<Window>>);

#[derive(Default)]
struct Window {
    prompt_tokens: usize,
    generated_tokens: usize,
    running: usize,
    waiting: usize,
    cache_usage: f64,
    lookups: VecDeque<(usize, usize)>,
}

impl StatsLog {
    pub fn new(replicas: usize) -> Self {
        Self((0..replicas).map(|_| Mutex::default()).collect())
    }

    pub fn record(&self, step: &StepStats) {
        let mut window = lock(&self.0[step.replica]);
        window.prompt_tokens += step.computed_prompt_tokens;
        window.generated_tokens += step.generated_tokens;
        window.running = step.running;
        window.waiting = step.waiting;
        window.cache_usage = step.cache_usage;
        window.lookups.extend(&step.cache_lookups);
        let excess = window.lookups.len().saturating_sub(RECENT_REQUESTS);
        window.lookups.drain(..excess);
    }

    pub fn forget_hits(&self) {
        for window in &self.0 {
            lock(window).lookups.clear();
        }
    }

    /// Logs for ever. After one idle line, further ones are for debugging only.
    ///
    /// `deferred` counts the requests that wait to join the engine's queue.
    pub async fn run(&self, first_engine: usize, interval: Duration, deferred: impl Fn() -> usize) {
        let mut since = Instant::now();
        let mut were_busy = vec![false; self.0.len()];
        loop {
            tokio::time::sleep(interval).await;
            let elapsed = std::mem::replace(&mut since, Instant::now()).elapsed();
            for (replica, was_busy) in were_busy.iter_mut().enumerate() {
                let (line, busy) = self.take_line(replica, elapsed, if replica == 0 { deferred() } else { 0 });
                let engine = first_engine + replica;
                if busy || *was_busy {
                    tracing::info!("Engine {engine:03}: {line}");
                } else {
                    tracing::debug!("Engine {engine:03}: {line}");
                }
                *was_busy = busy;
            }
        }
    }

    /// The line, and whether there was any work.
    fn take_line(&self, replica: usize, elapsed: Duration, deferred: usize) -> (String, bool) {
        let mut window = lock(&self.0[replica]);
        let prompt = std::mem::take(&mut window.prompt_tokens);
        let generated = std::mem::take(&mut window.generated_tokens);
        let (queried, hit) = window.lookups.iter().fold((0, 0), |sum, lookup| (sum.0 + lookup.0, sum.1 + lookup.1));
        let line = format!(
            "Avg prompt throughput: {:.1} tokens/s, Avg generation throughput: {:.1} tokens/s, \
             Running: {} reqs, Waiting: {} reqs, GPU KV cache usage: {:.1}%, Prefix cache hit rate: {:.1}%",
            prompt as f64 / elapsed.as_secs_f64(),
            generated as f64 / elapsed.as_secs_f64(),
            window.running,
            window.waiting + deferred,
            window.cache_usage * 100.0,
            hit as f64 * 100.0 / queried.max(1) as f64,
        );
        (line, prompt + generated + window.running + window.waiting + deferred > 0)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn rates_cover_the_interval_and_the_hit_rate_outlasts_it() {
        let log = StatsLog::new(1);
        log.record(&StepStats { cache_lookups: vec![(100, 0); RECENT_REQUESTS], ..Default::default() });
        log.record(&StepStats {
            computed_prompt_tokens: 10_028,
            generated_tokens: 388,
            running: 1,
            cache_usage: 0.034,
            cache_lookups: vec![(100, 25); RECENT_REQUESTS],
            ..Default::default()
        });
        let expected = "Avg prompt throughput: 1002.8 tokens/s, Avg generation throughput: 38.8 tokens/s, \
                        Running: 1 reqs, Waiting: 2 reqs, GPU KV cache usage: 3.4%, Prefix cache hit rate: 25.0%";
        assert_eq!(log.take_line(0, Duration::from_secs(10), 2), (expected.to_owned(), true));
        log.record(&StepStats::default());
        let (line, busy) = log.take_line(0, Duration::from_secs(10), 0);
        assert!(!busy && line.contains("prompt throughput: 0.0 ") && line.ends_with("25.0%"), "{line}");
    }
}
