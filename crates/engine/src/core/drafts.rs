//! Speculative decoding within a step: drafts are added before the forward pass, and accepted or rejected after it.

use std::collections::BTreeMap;

use anyhow::Result;
use tokenmill_scheduler::{Scheduler, SequenceId};

use super::EngineCore;
use super::compute::ScheduledSequence;
use super::request_state::{RequestState, SamplingSettings};
use super::runner::{model, speculator};
use super::sampler::SamplerOutput;
use crate::guard::guard_model;
use crate::speculation::{Candidate, Confirmed, Speculator, Target};
use crate::{Finish, Token};

impl EngineCore {
    /// Adds drafts to the decoding sequences, as far as the step has spare rows and the cache has free blocks.
    pub(super) fn add_drafts(&mut self, scheduled: &mut [ScheduledSequence]) {
        self.speculate(|core, speculator| {
            let rows = scheduled.iter().map(|seq| seq.positions.len()).sum();
            let spare_rows = speculator.begin_step(rows, core.scheduler.config().max_step_tokens);
            if spare_rows == 0 {
                return Ok(());
            }
            let decoding = Vec::from_iter(scheduled.iter_mut().filter(|seq| core.is_decoding(seq)));
            let ids = Vec::from_iter(decoding.iter().map(|seq| seq.id));
            for (seq, draft) in decoding.into_iter().zip(core.draft(speculator, &ids, spare_rows)?) {
                seq.draft = draft;
            }
            Ok(())
        });
    }

    /// A failure fails no request, and only ends speculation.
    fn speculate(&mut self, work: impl FnOnce(&mut Self, &mut Speculator) -> Result<()>) {
        let Some(mut speculator) = self.runner.as_mut().and_then(|runner| runner.speculator.take()) else { return };
        match guard_model(|| work(self, &mut speculator)) {
            Ok(()) => self.runner.as_mut().expect("a step has its runner").speculator = Some(speculator),
            Err(cause) => tracing::error!("Speculative decoding is off from here on: {cause}"),
        }
    }

    fn is_decoding(&self, seq: &ScheduledSequence) -> bool {
        let len = self.scheduler.sequence(seq.id).tokens().len();
        self.requests[&seq.id.request].prompt_done && seq.positions.start + 1 == len
    }

    fn draft(&mut self, speculator: &mut Speculator, ids: &[SequenceId], spare_rows: usize) -> Result<Vec<Vec<u32>>> {
        let Self { requests, scheduler, runner, machine, logprobs_mode, eos_token_ids, .. } = self;
        let settings = SamplingSettings { isa: machine.isa, mode: *logprobs_mode, eos_token_ids };
        let mut lengths = speculator.lengths(&candidates(ids, requests, scheduler, settings), spare_rows);
        for (&id, len) in ids.iter().zip(&mut lengths) {
            *len = scheduler.reserve_lookahead(id, *len);
        }
        let mut target = Target { model: model(runner), scheduler };
        speculator.draft(&candidates(ids, requests, scheduler, settings), &lengths, &mut target)
    }

    /// Shows a drafter that reads the target's hidden states the rows that are about to be recorded.
    pub(super) fn confirm(&mut self, scheduled: &[&mut ScheduledSequence], outputs: &[SamplerOutput]) {
        if scheduled.is_empty() || !speculator(&mut self.runner).is_some_and(|speculator| speculator.follows_steps()) {
            return;
        }
        self.speculate(|core, speculator| {
            let mut chunks = Vec::new();
            for (index, seq) in scheduled.iter().enumerate() {
                let own_output = outputs.iter().find(|output| output.index == index);
                let sampled = own_output.iter().flat_map(|output| &output.tokens).flatten().map(|token| token.id);
                let known = core.scheduler.sequence(seq.id).tokens()[seq.positions.start + 1..].iter().copied();
                let mut next_tokens = Vec::from_iter(known.take(seq.positions.len()).chain(sampled));
                // Where nothing follows, any token will do. Without an entry, the cache would keep what it held before.
                next_tokens.resize(next_tokens.len().max(seq.positions.len()), 0);
                chunks.push(Confirmed { id: seq.id, position: seq.positions.start, row: seq.row, next_tokens });
            }
            speculator.follow(&chunks, &mut Target { model: model(&mut core.runner), scheduler: &core.scheduler })
        });
    }

    /// Emits the `tokens` that were sampled from a draft's rows. The token before them is already recorded.
    ///
    /// They are appended one at a time, since any of them may end the sample.
    pub(super) fn accept_draft(&mut self, seq: &ScheduledSequence, tokens: Vec<Result<Token, Finish>>) {
        if seq.draft.is_empty() {
            return;
        }
        let Some(speculator) = speculator(&mut self.runner) else { return };
        let id = seq.id;
        let end = seq.positions.end;
        let request = self.requests.get_mut(&id.request).expect("the request is active");
        for (token, computed) in tokens.into_iter().zip(end + 1..) {
            if request.samples[id.sample].finished {
                break;
            }
            match token {
                Ok(token) => {
                    self.scheduler.advance(id, computed, &[token.id]);
                    request.emit(id.sample, token, &self.eos_token_ids, &mut self.stats);
                }
                Err(finish) => return self.end_request(id.request, &finish),
            }
        }
        let output = &self.scheduler.sequence(id).tokens()[end..];
        let accepted = output.iter().zip(&seq.draft).take_while(|(sampled, drafted)| sampled == drafted).count();
        speculator.record_acceptance(id, seq.draft.len(), accepted);
        self.stats.speculation.record(seq.draft.len(), accepted);
    }

    /// Frees the drafter's state for sequences that have ended or were preempted.
    pub(super) fn free_drafts(&mut self) {
        if let Some(speculator) = speculator(&mut self.runner) {
            speculator.retain(|id| self.scheduler.is_running(id));
        }
    }
}

fn candidates<'a>(
    ids: &[SequenceId],
    requests: &'a BTreeMap<u64, RequestState>,
    scheduler: &'a Scheduler,
    settings: SamplingSettings<'a>,
) -> Vec<Candidate<'a>> {
    let candidate = |&id: &SequenceId| {
        let request = &requests[&id.request];
        Candidate {
            id,
            scope: request.scope,
            context: request.context(id.sample, scheduler.sequence(id).tokens(), settings),
            constraint: request.samples[id.sample].constraint.as_deref(),
        }
    };
    ids.iter().map(candidate).collect()
}
