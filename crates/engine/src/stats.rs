use std::collections::BTreeSet;
use std::time::{Duration, Instant};

use tokenmill_scheduler::BlockKey;

/// What one step did, and the state that it left.
#[derive(Clone, Debug, Default)]
pub struct StepStats {
    /// Which of the engine's replicas took the step.
    pub replica: usize,
    pub running: usize,
    pub waiting: usize,
    /// The versions of the running sequences' adapters.
    pub running_adapters: BTreeSet<u64>,
    /// The share of blocks that sequences hold, from 0 to 1.
    pub cache_usage: f64,
    /// For each request that started: its prompt's length, and how much of that the cache had.
    pub cache_lookups: Vec<(usize, usize)>,
    /// The same for each prompt that was completed.
    pub prompts: Vec<(usize, usize)>,
    /// The same for each sequence that went on after a preemption.
    pub preempted_lookups: Vec<(usize, usize)>,
    /// For each prompt that was looked up on disk: the tokens that memory lacked, and how many of them the disk had.
    pub disk_lookups: Vec<(usize, usize)>,
    /// The cached tokens of `prompts` that came from the disk.
    pub imported_tokens: usize,
    pub cache_reset: bool,
    /// With [`crate::EngineOptions::cache_events`].
    pub cache_events: Vec<CacheEvent>,
    /// The crops of images in the prompts that were completed, and how many of them were not encoded again.
    pub images: usize,
    pub cached_images: usize,
    /// Prompt tokens that went through the model.
    pub computed_prompt_tokens: usize,
    pub generated_tokens: usize,
    pub preemptions: usize,
    /// The time to first token of each sample that got one.
    pub first_token_latencies: Vec<Duration>,
    /// The inter-token latency of each sample that got a further token.
    pub token_gaps: Vec<Duration>,
    pub finished_samples: Vec<FinishedSample>,
    /// For each request that ended: its number of samples, and the length of the longest.
    pub finished_requests: Vec<(usize, usize)>,
    pub speculation: DraftStats,
}

/// A change to the prefix cache in memory. A group is some layers that share their blocks.
#[derive(Clone, Debug)]
pub enum CacheEvent {
    Stored(StoredBlocks),
    Removed { keys: Vec<BlockKey>, group: usize },
    Cleared,
}

/// Consecutive blocks of one sequence.
#[derive(Clone, Debug)]
pub struct StoredBlocks {
    pub keys: Vec<BlockKey>,
    pub parent: Option<BlockKey>,
    pub tokens: Vec<u32>,
    /// For each block: its images' digests, and where they start relative to it.
    pub images: Vec<Vec<([u8; 32], i64)>>,
    pub group: usize,
    pub window: Option<usize>,
    /// Its version and its name.
    pub adapter: Option<(u64, Option<String>)>,
    /// Only where the first block is among them.
    pub salt: Option<String>,
}

/// The drafts that the model checked.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct DraftStats {
    pub drafts: usize,
    pub draft_tokens: usize,
    pub accepted_tokens: usize,
    /// How many drafts had their first token accepted, how many their second, and so on while any had.
    pub accepted_per_position: Vec<usize>,
}

impl DraftStats {
    pub(crate) fn record(&mut self, drafted: usize, accepted: usize) {
        self.drafts += 1;
        self.draft_tokens += drafted;
        self.accepted_tokens += accepted;
        let counts = &mut self.accepted_per_position;
        counts.resize(counts.len().max(accepted), 0);
        for count in &mut counts[..accepted] {
            *count += 1;
        }
    }
}

#[derive(Clone, Debug)]
pub struct FinishedSample {
    /// One of [`crate::Finish::REASONS`].
    pub reason: &'static str,
    pub prompt_tokens: usize,
    pub cached_tokens: usize,
    /// Of a prompt that was completed. They count for its first sample alone.
    pub computed_tokens: usize,
    pub generated_tokens: usize,
    pub max_tokens: usize,
    pub preemptions: usize,
    /// From arrival to the first step, from there to the first token, and from there to the end.
    pub queue_time: Duration,
    pub prefill_time: Duration,
    pub decode_time: Duration,
}

/// When a sample's first and its latest output came.
#[derive(Default)]
pub(crate) struct OutputTimes(Option<(Instant, Instant)>);

impl OutputTimes {
    pub fn is_empty(&self) -> bool {
        self.0.is_none()
    }

    pub fn record(&mut self, arrival: Instant, now: Instant, stats: &mut StepStats) {
        match &mut self.0 {
            Some((_, latest)) => {
                stats.token_gaps.push(now - *latest);
                *latest = now;
            }
            None => {
                stats.first_token_latencies.push(now - arrival);
                self.0 = Some((now, now));
            }
        }
    }

    /// The queue, prefill and decode times of a [`FinishedSample`].
    pub fn phases(&self, arrival: Instant, started: Option<Instant>, end: Instant) -> [Duration; 3] {
        let started = started.unwrap_or(end);
        let first_output = self.0.map_or(end, |times| times.0);
        [started - arrival, first_output - started, end - first_output]
    }
}

#[test]
fn a_samples_phases_and_gaps_add_up_to_its_time() {
    let arrival = Instant::now();
    let mut times = OutputTimes::default();
    let mut stats = StepStats::default();
    let (seconds, at) = (Duration::from_secs, |seconds| arrival + Duration::from_secs(seconds));
    assert_eq!(times.phases(arrival, None, at(9)), [9, 0, 0].map(seconds));
    assert_eq!(times.phases(arrival, Some(at(1)), at(9)), [1, 8, 0].map(seconds));
    for now in [3, 4, 8] {
        times.record(arrival, at(now), &mut stats);
    }
    assert_eq!((stats.first_token_latencies, stats.token_gaps), (vec![seconds(3)], vec![seconds(1), seconds(4)]));
    assert_eq!(times.phases(arrival, Some(at(1)), at(9)), [1, 2, 6].map(seconds));
}
