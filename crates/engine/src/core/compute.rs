//! Executing a schedule: the forward pass, prompt logprobs, sampling, and recording the results.

use std::ops::Range;

use anyhow::{Result, ensure};
use tokenmill_backend::Step;
use tokenmill_scheduler::SequenceId;

use super::EngineCore;
use super::runner::model;
use super::sampler::SamplerOutput;
use crate::chunk::push_chunk;
use crate::disk::Extra;
use crate::guard::{guard_model, model_error};
use crate::{Finish, guarded, sampling};

/// Logits are computed for this many rows at a time, which bounds their memory.
pub(super) const SLICE_ROWS: usize = 64;

pub(super) struct ScheduledSequence {
    pub id: SequenceId,
    pub positions: Range<usize>,
    /// Speculative tokens. Each has a row after those of `positions`.
    pub draft: Vec<u32>,
    /// The row in the step of the first of `positions`.
    pub row: usize,
    /// Set once its result is recorded, so that a retry of the step skips it.
    recorded: bool,
}

impl ScheduledSequence {
    /// The rows to sample from: the last of `positions`, and the draft's.
    pub fn logit_rows(&self) -> Range<usize> {
        let end = self.row + self.positions.len();
        end - 1..end + self.draft.len()
    }
}

impl EngineCore {
    /// Runs a step. If it fails or panics, each sequence is retried alone, so that only the request at fault fails.
    pub(super) fn compute(&mut self, scheduled: Vec<(SequenceId, Range<usize>)>) {
        let mut scheduled: Vec<_> = scheduled
            .into_iter()
            .map(|(id, positions)| ScheduledSequence { id, positions, draft: Vec::new(), row: 0, recorded: false })
            .collect();
        self.add_drafts(&mut scheduled);
        if scheduled.is_empty() || guard_model(|| self.run(&mut scheduled)).is_ok() {
            return;
        }
        for seq in &mut scheduled {
            // Retry without the draft: a token that might have been rejected must not fail the request.
            seq.draft.clear();
            if self.is_pending(seq)
                && let Err(cause) = guard_model(|| self.run(std::slice::from_mut(seq)))
            {
                self.end_request(seq.id.request, &Finish::Error(cause));
            }
        }
    }

    fn is_pending(&self, seq: &ScheduledSequence) -> bool {
        !seq.recorded && !self.requests[&seq.id.request].samples[seq.id.sample].finished
    }

    /// Runs the forward pass, and tells for each row whether it may have stayed finite.
    fn forward(&mut self, scheduled: &mut [ScheduledSequence]) -> Result<Vec<bool>> {
        if self.reuse_overlapped_step(scheduled) {
            // Each row is sampled, and a draw fails if its row is not finite. Not waiting keeps the host a step ahead.
            return Ok(vec![true; scheduled.last().map_or(0, |seq| seq.row + 1)]);
        }
        let mut step = Step::default();
        for seq in scheduled.iter_mut() {
            let sequence = self.scheduler.sequence(seq.id);
            seq.row = step.tokens().len();
            let tokens = [&sequence.tokens()[seq.positions.clone()], &seq.draft].concat();
            let adapter = self.requests[&seq.id.request].adapter.as_ref();
            push_chunk(&mut step, &self.scheduler, seq.id, &tokens, seq.positions.start, adapter);
            step.set_images(self.chunk_images(seq.id, seq.positions.clone()));
        }
        step.records_experts = scheduled.iter().any(|seq| self.wants_experts(seq.id));
        let model = model(&mut self.runner);
        model.submit(&step)?;
        model.wait()
    }

    fn run(&mut self, scheduled: &mut [ScheduledSequence]) -> Result<()> {
        let finite = self.forward(scheduled)?;
        // A GPU multiplies a draft's masked values by zero, so one that overflows reaches the rows before it.
        let blames_draft = |seq: &ScheduledSequence| !seq.draft.is_empty() && !finite[seq.logit_rows().start];
        ensure!(!scheduled.iter().any(blames_draft), "the model produced NaN or infinite values beside a draft");
        self.collect_experts(scheduled)?;
        for seq in scheduled.iter_mut() {
            let (own_rows, drafted) = finite[seq.row..].split_at(seq.positions.len());
            let finite_drafts = drafted.iter().take(seq.draft.len()).take_while(|&&finite| finite).count();
            seq.draft.truncate(finite_drafts);
            let result = match own_rows.contains(&false) {
                true => Err("the model produced NaN or infinite values".to_owned()),
                false => self.score_prompt(seq).and_then(|()| self.send_hidden_states(seq)),
            };
            if let Err(cause) = result {
                self.end_request(seq.id.request, &Finish::Error(cause));
            }
        }

        let mut sampling = Vec::new();
        let mut prefilling = Vec::new();
        for seq in scheduled.iter_mut() {
            if !self.is_pending(seq) {
                continue;
            }
            let wants_tokens = self.requests[&seq.id.request].params.max_tokens > 0;
            if wants_tokens && seq.positions.end == self.scheduler.sequence(seq.id).tokens().len() {
                sampling.push(seq);
            } else {
                prefilling.push(seq);
            }
        }
        self.confirm(&prefilling, &[]);
        for seq in prefilling {
            self.record(seq, Vec::new());
        }
        let most_rows = sampling.iter().map(|seq| seq.logit_rows().len()).max().unwrap_or(1);
        for slice in sampling.chunks_mut(SLICE_ROWS.div_ceil(most_rows)) {
            let outputs = self.sample(slice)?;
            self.confirm(slice, &outputs);
            let mut outputs = outputs.into_iter().peekable();
            for (index, seq) in slice.iter_mut().enumerate() {
                let own_outputs = std::iter::from_fn(|| outputs.next_if(|output| output.index == index)).collect();
                // Catch the panic here: replaying the step would advance other sequences' grammars twice.
                if let Err(panic) = guarded(|| self.record(seq, own_outputs)) {
                    self.end_request(seq.id.request, &Finish::Error(panic));
                }
            }
        }
        Ok(())
    }

    /// Computes the prompt logprobs that this chunk's logits give, if the request still needs them.
    fn score_prompt(&mut self, seq: &ScheduledSequence) -> Result<(), String> {
        let request = self.requests.get_mut(&seq.id.request).expect("the request is active");
        let Some(first) = request.first_unscored() else { return Ok(()) };
        let Some(k) = request.params.prompt_logprobs else { return Ok(()) };
        let sequence = self.scheduler.sequence(seq.id);
        let isa = self.machine.isa;
        let mode = self.logprobs_mode;
        let end = seq.positions.end.min(request.prompt_len - 1);
        for start in (first..end).step_by(SLICE_ROWS) {
            let rows: Vec<_> =
                (start..end.min(start + SLICE_ROWS)).map(|at| seq.row + at - seq.positions.start).collect();
            let targets = &sequence.tokens()[start + 1..];
            let outputs =
                sampling::fetch_for_scoring(model(&mut self.runner), &rows, targets, k).map_err(model_error)?;
            let mut scores = vec![Err(String::new()); rows.len()];
            self.machine.pool.for_each(&mut scores, |i, out| *out = outputs[i].score(isa, mode, targets[i], k));
            request.prompt_scores.extend(scores.into_iter().collect::<Result<Vec<_>, _>>()?);
        }
        self.score_cache.insert(&request.prompt_scores, first, sequence.keys(), k);
        let size = self.scheduler.config().block_size;
        let completed = (first + 1) / size..(request.prompt_scores.len() + 1) / size;
        self.offer_extras(seq.id, Extra::Scores(mode), completed, true);
        Ok(())
    }

    /// Advances a sequence, and emits its sampled tokens. The end of a prompt also starts the request's other samples.
    fn record(&mut self, seq: &mut ScheduledSequence, outputs: Vec<SamplerOutput>) {
        if !self.is_pending(seq) {
            return;
        }
        seq.recorded = true;
        let id = seq.id;
        let end = seq.positions.end;
        // The row of a draw that failed may not be finite, so its block must not be published.
        if let Some(Err(finish)) = outputs.first().map(|output| &output.tokens[0])
            && self.requests[&id.request].prompt_done
        {
            return self.end_request(id.request, finish);
        }
        let next_token = outputs.first().and_then(|output| output.tokens[0].as_ref().ok()).map(|token| token.id);
        self.scheduler.advance(id, end, next_token.as_slice());
        self.cache_experts(id, seq.positions.clone());
        let request = self.requests.get_mut(&id.request).expect("the request is active");
        if !request.prompt_done {
            self.stats.computed_prompt_tokens += seq.positions.len();
            if end < request.prompt_len {
                return request.report_prefill(end);
            }
            if let Err(panic) = request.finish_prompt(&mut self.stats) {
                return self.end_request(id.request, &Finish::Error(panic));
            }
            if request.params.max_tokens == 0 {
                let finish = if request.sink().wanted_states().is_some() { Finish::Stopped } else { Finish::Length };
                return self.end_request(id.request, &finish);
            }
        }

        self.updated.insert(id.request);
        let mut from_draft = Vec::new();
        for SamplerOutput { sample, constraint, mut tokens, .. } in outputs {
            let token = match tokens.remove(0) {
                Ok(token) => token,
                Err(finish) => return self.end_request(id.request, &finish),
            };
            from_draft.append(&mut tokens);
            let first = token.id;
            request.samples[sample].constraint = constraint;
            request.emit(sample, token, &self.eos_token_ids, &mut self.stats);
            if sample != id.sample && !request.samples[sample].finished {
                let prompt = &self.scheduler.sequence(id).tokens()[..request.prompt_len];
                request.enqueue(sample, [prompt, &[first]].concat(), &mut self.scheduler);
            }
        }
        self.accept_draft(seq, from_draft);
        if !seq.draft.is_empty() && self.scheduler.is_running(id) {
            self.cache_experts(id, end..self.scheduler.sequence(id).uncomputed().start);
        }
        if self.requests[&id.request].samples[id.sample].finished {
            self.scheduler.remove(id);
        }
    }
}
