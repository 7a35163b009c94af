//! A request from the moment that it is taken until its last sample ends.

use std::sync::{Arc, Mutex, OnceLock, PoisonError};
use std::time::{Duration, Instant, SystemTime};

use tokenmill_backend::TokenSet;
use tokenmill_scheduler::{BlockKey, ImageSpan, Scheduler, SequenceId};

use crate::guard::{guarded, ignore_panic};
use crate::queue::QueuePermit;
use crate::router::Load;
use crate::sampling::{Noise, SamplingContext};
use crate::stats::OutputTimes;
use crate::{
    Adapter, Constraint, ExpertShape, Finish, FinishedSample, Image, Isa, LogprobsMode, PromptReport, RoutedExperts,
    SampleReport, SamplingParams, Scores, Sink, StepStats, Token, WeightVersionSpan,
};

const PROGRESS_INTERVAL: Duration = Duration::from_secs(10);

pub struct RequestState {
    /// The first sample's sequence. It computes the prompt, and the others are queued once they have a first token.
    pub first_sequence: SequenceId,
    pub scope: Option<BlockKey>,
    /// Whether later requests can find its blocks.
    pub shares_blocks: bool,
    /// Whether its scope means the same in every process.
    pub is_storable: bool,
    /// Set once a file has failed it. Later ones may be damaged too, and would be found one at a time.
    pub overwrites_files: bool,
    pub awaits_disk: bool,
    pub taken: SystemTime,
    pub cache_salt: Option<String>,
    pub adapter: Option<Adapter>,
    pub adapter_name: Option<String>,
    pub weight_version: Arc<str>,
    /// Set if it wants its routed experts.
    pub expert_shape: Option<ExpertShape>,
    pub load: Option<Load>,
    pub params: SamplingParams,
    pub prompt_len: usize,
    /// For [`SamplingContext::prompt_set`].
    pub prompt_set: OnceLock<TokenSet>,
    /// Each with the key of its embeddings.
    pub images: Vec<(Image, BlockKey)>,
    /// How many of them the tower has encoded for this request.
    pub encoded_images: usize,
    pub noise: Noise,
    pub samples: Vec<Sample>,
    pub prompt_scores: Vec<Scores>,
    pub prompt_done: bool,
    pub cached_tokens: usize,
    /// Those of them that came from the disk.
    pub imported_tokens: usize,
    pub arrival: Instant,
    pub started: Option<Instant>,
    pub progress_logged: Option<Instant>,
    pub permit: Option<QueuePermit>,
    pub unfinished: usize,
    /// Never locked: the mutex only makes the struct `Sync`, so that sampling tasks can read the other fields.
    pub sink: Mutex<Box<dyn Sink>>,
}

#[derive(Default)]
pub struct Sample {
    pub constraint: Option<Box<dyn Constraint>>,
    pub preemptions: usize,
    pub finished: bool,
    /// Those of the prompt too. The last may be a rejected draft's.
    pub experts: Vec<u16>,
    weight_versions: Vec<WeightVersionSpan>,
    generated: usize,
    token_times: OutputTimes,
}

/// The part of a [`SamplingContext`] that is the same for every request.
#[derive(Clone, Copy)]
pub struct SamplingSettings<'a> {
    pub isa: Isa,
    pub mode: LogprobsMode,
    pub eos_token_ids: &'a [u32],
}

impl RequestState {
    pub fn id(&self, sample: usize) -> SequenceId {
        SequenceId { sample, ..self.first_sequence }
    }

    /// Those that the scheduler has.
    pub fn sequences(&self) -> impl Iterator<Item = SequenceId> {
        let begun = if self.prompt_done { self.samples.len() } else { 1 };
        (0..begun).filter(|&sample| !self.samples[sample].finished).map(|sample| self.id(sample))
    }

    /// `None` if it does not want them.
    pub fn positions_with_experts(&self, sample: usize) -> Option<usize> {
        self.expert_shape.map(|shape| self.samples[sample].experts.len() / shape.width())
    }

    /// Deeper blocks count as older, so that eviction from the disk shortens a prefix from its end.
    pub fn time_of_use(&self, block: usize) -> SystemTime {
        self.taken - Duration::from_micros(block as u64)
    }

    /// Passes on its last output.
    pub fn answer(mut self) {
        ignore_panic(move || self.sink().flush(true));
    }

    /// Queues one of its samples.
    pub fn enqueue(&self, sample: usize, tokens: Vec<u32>, scheduler: &mut Scheduler) {
        let span = |(image, _): &(Image, _)| ImageSpan { positions: image.positions.clone(), digest: image.digest };
        scheduler.add_with_images(self.id(sample), tokens, self.images.iter().map(span).collect(), self.scope);
        scheduler.set_adapter(self.id(sample), self.adapter.as_ref().map(Adapter::version));
    }

    /// How many of its images end by `position`.
    pub fn images_before(&self, position: usize) -> usize {
        self.images.partition_point(|(image, _)| image.positions.end <= position)
    }

    pub fn sink(&mut self) -> &mut dyn Sink {
        &mut **self.sink.get_mut().unwrap_or_else(PoisonError::into_inner)
    }

    /// The first position whose hidden state the sink wants. A panic is ignored, since it recurs in the step.
    pub fn first_wanted_state(&mut self) -> Option<usize> {
        guarded(|| self.sink().wanted_states()).ok()?.map(|wanted| wanted.start)
    }

    /// The context in which a sample chooses the token after `history`.
    pub fn context<'a>(
        &'a self,
        sample: usize,
        history: &'a [u32],
        settings: SamplingSettings<'a>,
    ) -> SamplingContext<'a> {
        let SamplingSettings { isa, mode, eos_token_ids } = settings;
        SamplingContext {
            isa,
            mode,
            params: &self.params,
            eos_token_ids,
            logprobs: self.params.logprobs,
            noise: self.noise.keyed(sample as u64),
            history,
            drafted: &[],
            prompt_len: self.prompt_len,
            prompt_set: &self.prompt_set,
        }
    }

    /// The first position whose logits are still needed for prompt logprobs.
    pub fn first_unscored(&self) -> Option<usize> {
        let next = self.prompt_scores.len();
        let is_scoring = self.params.prompt_logprobs.is_some() && !self.prompt_done;
        (is_scoring && next + 1 < self.prompt_len).then_some(next)
    }

    pub fn needs_prompt_logprobs(&self) -> bool {
        self.first_unscored().is_some()
    }

    pub fn report_prefill(&mut self, tokens: usize) {
        let cached_tokens = self.cached_tokens;
        let started = self.started.unwrap_or(self.arrival);
        ignore_panic(|| {
            self.sink().started(started);
            self.sink().prefilled(tokens, cached_tokens);
        });
        if self.progress_logged.unwrap_or(started).elapsed() >= PROGRESS_INTERVAL {
            self.progress_logged = Some(Instant::now());
            tracing::info!("Prefilled {tokens} of a prompt's {} tokens.", self.prompt_len);
        }
    }

    pub fn finish_prompt(&mut self, stats: &mut StepStats) -> Result<(), String> {
        self.prompt_done = true;
        stats.prompts.push((self.prompt_len, self.cached_tokens));
        stats.imported_tokens += self.imported_tokens;
        if let Some(load) = &mut self.load {
            load.finish_prompt();
        }
        let (first, others) = self.samples.split_first_mut().expect("a request has a sample");
        for sample in others {
            sample.experts.clone_from(&first.experts);
        }
        stats.images += self.images.len();
        stats.cached_images += self.images.len().saturating_sub(self.encoded_images);
        let scores = self.params.prompt_logprobs.map(|_| std::mem::take(&mut self.prompt_scores));
        let report = PromptReport { cached_tokens: self.cached_tokens, scores };
        let started = self.started.unwrap_or(self.arrival);
        guarded(|| {
            self.sink().started(started);
            self.sink().prompt(report);
        })
    }

    /// Sends a token to the sink, and ends the sample if that token is its last.
    pub fn emit(&mut self, index: usize, token: Token, eos_token_ids: &[u32], stats: &mut StepStats) {
        let params = &self.params;
        let sample = &mut self.samples[index];
        WeightVersionSpan::add_token(&mut sample.weight_versions, &self.weight_version);
        sample.generated += 1;
        stats.generated_tokens += 1;
        sample.token_times.record(self.arrival, Instant::now(), stats);

        // A constraint overrides `ignore_eos`, since it allows nothing but EOS once its text is complete.
        let ends = if params.ignore_eos && sample.constraint.is_none() { &[] } else { eos_token_ids };
        let finish = match token.id {
            id if ends.first() == Some(&id) => Some(Finish::EndOfSequence),
            id if ends.contains(&id) || params.stop_token_ids.contains(&id) => Some(Finish::StopToken(id)),
            _ => (sample.generated == params.max_tokens).then_some(Finish::Length),
        };
        let sent = guarded(|| self.sink().output(index, Some(token), finish.clone()));
        match (sent, finish) {
            (Err(panic), _) => self.end(index, Finish::Error(panic), stats),
            (Ok(flow), _) if flow.is_break() => self.close(index, &Finish::Stopped, stats),
            (Ok(_), Some(finish)) => self.close(index, &finish, stats),
            (Ok(_), None) => {}
        }
    }

    pub fn preempt(&mut self, index: usize) {
        self.samples[index].preemptions += 1;
        ignore_panic(|| self.sink().preempted(index));
    }

    /// Ends a sample without a token.
    pub fn end(&mut self, index: usize, finish: Finish, stats: &mut StepStats) {
        ignore_panic(|| _ = self.sink().output(index, None, Some(finish.clone())));
        self.close(index, &finish, stats);
    }

    fn routed_experts(&self, index: usize) -> Option<RoutedExperts> {
        let shape = self.expert_shape?;
        let sample = &self.samples[index];
        // The last token has passed no layer.
        let end = self.positions_with_experts(index)?.min(self.prompt_len + sample.generated.saturating_sub(1));
        let start = self.params.routed_experts?.min(end);
        self.prompt_done
            .then(|| RoutedExperts { shape, ids: sample.experts[start * shape.width()..end * shape.width()].to_vec() })
    }

    fn close(&mut self, index: usize, finish: &Finish, stats: &mut StepStats) {
        let weight_versions = std::mem::take(&mut self.samples[index].weight_versions);
        let report = SampleReport { weight_versions, routed_experts: self.routed_experts(index) };
        ignore_panic(|| self.sink().ended(index, report));
        let sample = &mut self.samples[index];
        let [queue_time, prefill_time, decode_time] =
            sample.token_times.phases(self.arrival, self.started, Instant::now());
        sample.finished = true;
        stats.finished_samples.push(FinishedSample {
            reason: finish.reason(),
            prompt_tokens: self.prompt_len,
            cached_tokens: self.cached_tokens,
            computed_tokens: if index == 0 && self.prompt_done { self.prompt_len - self.cached_tokens } else { 0 },
            generated_tokens: sample.generated,
            max_tokens: self.params.max_tokens,
            preemptions: sample.preemptions,
            queue_time,
            prefill_time,
            decode_time,
        });
        self.unfinished -= 1;
        if self.unfinished == 0 {
            self.permit = None;
            let longest = self.samples.iter().map(|sample| sample.generated).max().unwrap_or(0);
            stats.finished_requests.push((self.samples.len(), longest));
        }
    }
}
