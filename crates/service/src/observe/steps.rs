//! Each step's statistics, under vLLM's names. Counts are for that step alone, and times are in seconds.

use std::time::Duration;

use serde::Serialize;
use tokenmill_engine::{DraftStats, FinishedSample, StepStats};

#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct StepRecord {
    /// The `engine` label of this model's metrics.
    pub engine: usize,
    pub model_name: String,
    pub scheduler_stats: SchedulerStats,
    pub iteration_stats: IterationStats,
}

/// The state that the step left.
#[derive(Clone, Debug, Default, PartialEq, Serialize)]
pub struct SchedulerStats {
    pub num_running_reqs: usize,
    pub num_waiting_reqs: usize,
    /// Counts a subscription's records from 0.
    pub step_counter: u64,
    /// From 0 to 1.
    pub kv_cache_usage: f64,
    pub prefix_cache_stats: PrefixCacheStats,
    /// If any draft was checked.
    pub spec_decoding_stats: Option<SpecDecodingStats>,
}

/// The lookups of requests that started, and apart from those, of sequences that went on after a preemption.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize)]
pub struct PrefixCacheStats {
    pub reset: bool,
    pub requests: usize,
    /// In tokens, as are the hits.
    pub queries: usize,
    pub hits: usize,
    pub preempted_requests: usize,
    pub preempted_queries: usize,
    pub preempted_hits: usize,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct SpecDecodingStats {
    pub num_spec_tokens: usize,
    pub num_drafts: usize,
    pub num_draft_tokens: usize,
    pub num_accepted_tokens: usize,
    pub num_accepted_tokens_per_pos: Vec<usize>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize)]
pub struct IterationStats {
    /// Unix time.
    pub iteration_timestamp: f64,
    /// A prompt counts once, in the step that completes it.
    pub num_prompt_tokens: usize,
    pub prompt_token_stats: PromptTokenStats,
    pub num_generation_tokens: usize,
    pub num_preempted_reqs: usize,
    /// One for each sample that ended.
    pub finished_requests: Vec<FinishedRequestStats>,
    pub time_to_first_tokens_iter: Vec<f64>,
    pub inter_token_latencies_iter: Vec<f64>,
    /// For each request that ended, as is the next.
    pub n_params_iter: Vec<usize>,
    pub max_num_generation_tokens_iter: Vec<usize>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize)]
pub struct PromptTokenStats {
    pub computed: usize,
    pub local_cache_hit: usize,
    /// From the disk.
    pub external_kv_transfer: usize,
    pub cached_tokens: usize,
    pub total: usize,
}

#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct FinishedRequestStats {
    pub finish_reason: &'static str,
    pub e2e_latency: f64,
    pub num_prompt_tokens: usize,
    pub num_generation_tokens: usize,
    pub max_tokens_param: usize,
    pub queued_time: f64,
    pub prefill_time: f64,
    pub inference_time: f64,
    pub decode_time: f64,
    pub mean_time_per_output_token: f64,
    pub num_cached_tokens: usize,
}

#[derive(Default)]
pub struct Recorder {
    engine: usize,
    model_name: String,
    draft_tokens: usize,
    steps: u64,
    /// The last record's running and waiting sequences.
    load: (usize, usize),
}

impl Recorder {
    pub fn new(engine: usize, model_name: String, draft_tokens: usize) -> Self {
        Self { engine, model_name, draft_tokens, ..Self::default() }
    }

    /// The engine also reports after a mere message, which makes no record.
    pub fn record(&mut self, step: &StepStats) -> Option<StepRecord> {
        let before = std::mem::replace(&mut self.load, (step.running, step.waiting));
        let work = step.computed_prompt_tokens + step.generated_tokens + step.finished_samples.len();
        if work + step.preemptions + step.preempted_lookups.len() == 0 && !step.cache_reset && before == self.load {
            return None;
        }
        let (queries, hits) = sums(&step.cache_lookups);
        let (preempted_queries, preempted_hits) = sums(&step.preempted_lookups);
        let scheduler_stats = SchedulerStats {
            num_running_reqs: step.running,
            num_waiting_reqs: step.waiting,
            step_counter: self.steps,
            kv_cache_usage: step.cache_usage,
            prefix_cache_stats: PrefixCacheStats {
                reset: step.cache_reset,
                requests: step.cache_lookups.len(),
                queries,
                hits,
                preempted_requests: step.preempted_lookups.len(),
                preempted_queries,
                preempted_hits,
            },
            spec_decoding_stats: (step.speculation.drafts > 0).then(|| self.speculation(&step.speculation)),
        };
        self.steps += 1;
        let model_name = self.model_name.clone();
        Some(StepRecord { engine: self.engine, model_name, scheduler_stats, iteration_stats: step.into() })
    }

    fn speculation(&self, drafts: &DraftStats) -> SpecDecodingStats {
        let accepted = |position| drafts.accepted_per_position.get(position).copied().unwrap_or(0);
        SpecDecodingStats {
            num_spec_tokens: self.draft_tokens,
            num_drafts: drafts.drafts,
            num_draft_tokens: drafts.draft_tokens,
            num_accepted_tokens: drafts.accepted_tokens,
            num_accepted_tokens_per_pos: (0..self.draft_tokens).map(accepted).collect(),
        }
    }
}

pub(super) fn seconds(times: &[Duration]) -> Vec<f64> {
    times.iter().map(Duration::as_secs_f64).collect()
}

pub(super) fn sums(pairs: &[(usize, usize)]) -> (usize, usize) {
    (pairs.iter().map(|pair| pair.0).sum(), pairs.iter().map(|pair| pair.1).sum())
}

impl From<&StepStats> for IterationStats {
    fn from(step: &StepStats) -> Self {
        let (total, cached) = sums(&step.prompts);
        let (n_params_iter, max_num_generation_tokens_iter) = step.finished_requests.iter().copied().unzip();
        Self {
            iteration_timestamp: jiff::Timestamp::now().as_microsecond() as f64 / 1e6,
            num_prompt_tokens: total,
            prompt_token_stats: PromptTokenStats {
                computed: total - cached,
                local_cache_hit: cached - step.imported_tokens,
                external_kv_transfer: step.imported_tokens,
                cached_tokens: cached,
                total,
            },
            num_generation_tokens: step.generated_tokens,
            num_preempted_reqs: step.preemptions,
            finished_requests: step.finished_samples.iter().map(Into::into).collect(),
            time_to_first_tokens_iter: seconds(&step.first_token_latencies),
            inter_token_latencies_iter: seconds(&step.token_gaps),
            n_params_iter,
            max_num_generation_tokens_iter,
        }
    }
}

impl From<&FinishedSample> for FinishedRequestStats {
    fn from(end: &FinishedSample) -> Self {
        let inference = end.prefill_time + end.decode_time;
        let decode_time = end.decode_time.as_secs_f64();
        Self {
            finish_reason: end.reason,
            e2e_latency: (end.queue_time + inference).as_secs_f64(),
            num_prompt_tokens: end.prompt_tokens,
            num_generation_tokens: end.generated_tokens,
            max_tokens_param: end.max_tokens,
            queued_time: end.queue_time.as_secs_f64(),
            prefill_time: end.prefill_time.as_secs_f64(),
            inference_time: inference.as_secs_f64(),
            decode_time,
            mean_time_per_output_token: decode_time / end.generated_tokens.saturating_sub(1).max(1) as f64,
            num_cached_tokens: end.cached_tokens,
        }
    }
}
