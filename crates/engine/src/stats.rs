use std::collections::BTreeSet;
use std::time::Duration;

/// What one step did, and the state that it left.
#[derive(Clone, Debug, Default)]
pub struct StepStats {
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
    pub cache_reset: bool,
    /// Prompt tokens that went through the model.
    pub computed_prompt_tokens: usize,
    pub generated_tokens: usize,
    pub preemptions: usize,
    /// From arrival, for each sample that got its first token.
    pub first_token_latencies: Vec<Duration>,
    /// Since the last one, for each sample that got a further token.
    pub token_gaps: Vec<Duration>,
    pub finished_samples: Vec<FinishedSample>,
    /// For each request that ended: its number of samples, and the length of the longest.
    pub finished_requests: Vec<(usize, usize)>,
    pub speculation: DraftStats,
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
        counts[..accepted].iter_mut().for_each(|count| *count += 1);
    }
}

#[derive(Clone, Debug)]
pub struct FinishedSample {
    /// One of [`crate::Finish::REASONS`].
    pub reason: &'static str,
    pub prompt_tokens: usize,
    pub cached_tokens: usize,
    pub generated_tokens: usize,
    pub max_tokens: usize,
    pub preemptions: usize,
    /// From arrival to the first step, from there to the first token, and from there to the end.
    pub queue_time: Duration,
    pub prefill_time: Duration,
    pub decode_time: Duration,
}
