//! Drafts from a smaller model.
//!
//! It has a cache and a scheduler of its own, and computes a sequence only while drafts are wanted for it. So it costs
//! nothing in a busy step or before a first token, and catches up in chunks.

use std::collections::HashSet;
use std::ops::Range;
use std::time::Instant;

use anyhow::Result;
use tokenmill_backend::Step;
use tokenmill_cpu::Machine;
use tokenmill_model::Model;
use tokenmill_scheduler::{Config, Scheduler, SequenceId};

use super::partial::PartialDraft;
use super::policy::ROW_COST;
use super::{Candidate, Drafter, Target};
use crate::SharedModel;
use crate::chunk::push_chunk;
use crate::sampling::fetch_for_sampling;
use crate::step_budget::StepBudget;

pub struct DraftConfig {
    pub model: SharedModel,
    pub max_model_len: usize,
    pub config: Config,
    /// The time to draft a token, as a share of the target's step.
    pub token_cost: f64,
}

pub struct DraftModel {
    model: Box<dyn Model>,
    machine: Machine,
    scheduler: Scheduler,
    step_budget: StepBudget,
    tracked: HashSet<SequenceId>,
    /// The longest sequence that the model and its cache can take.
    max_len: usize,
    token_cost: f64,
    /// Of the passes that have not been reported.
    cost: f64,
}

impl DraftModel {
    pub fn new(model: Box<dyn Model>, draft: &DraftConfig) -> Self {
        let machine = &draft.model.devices.cpu.machine;
        Self {
            model,
            machine: machine.clone(),
            scheduler: Scheduler::new(draft.config.clone()),
            step_budget: StepBudget::new(&draft.model, machine.pool.threads()),
            tracked: HashSet::new(),
            max_len: draft.config.longest_sequence(draft.max_model_len),
            token_cost: draft.token_cost,
            cost: 0.0,
        }
    }

    fn track(&mut self, candidate: &Candidate) {
        let id = candidate.id;
        let history = candidate.context.history;
        match self.tracked.insert(id) {
            true => self.scheduler.add(id, history.to_vec(), candidate.scope),
            false => self.scheduler.append(id, &history[self.scheduler.sequence(id).tokens().len()..]),
        }
    }

    /// Computes a step's worth of accepted tokens. Returns the sequences that have caught up, each with its last row.
    fn catch_up(&mut self) -> Result<Vec<(SequenceId, usize)>> {
        let scheduled = self.scheduler.schedule(self.step_budget.work()).scheduled;
        let began = Instant::now();
        let mut step = Step::default();
        let mut caught_up = Vec::new();
        for (id, Range { start, end }) in scheduled.iter().cloned() {
            let sequence = self.scheduler.sequence(id);
            push_chunk(&mut step, &self.scheduler, id, &sequence.tokens()[start..end], start, None);
            if end == sequence.tokens().len() {
                caught_up.push((id, step.tokens().len() - 1));
            }
        }
        self.forward(&step)?;
        let work = scheduled.iter().map(|(_, positions)| self.scheduler.config().work(positions.clone())).sum();
        self.step_budget.record(work, work, began.elapsed());
        for (id, positions) in scheduled {
            self.scheduler.advance(id, positions.end, &[]);
        }
        Ok(caught_up)
    }

    /// Samples a token for each draft, and runs the forward pass for the drafts that go on.
    fn extend(&mut self, drafts: &mut Vec<PartialDraft>) -> Result<()> {
        if self.model.has_sampler() {
            self.machine.pool.for_each(drafts, |_, draft| draft.compute_mask());
        }
        let rows: Vec<_> = drafts.iter().map(|draft| draft.row).collect();
        let requests: Vec<_> = drafts.iter().enumerate().map(|(index, draft)| draft.request(index)).collect();
        let outputs = fetch_for_sampling(&mut *self.model, &rows, &requests, |_| Ok(()))?;
        self.machine.pool.for_each(drafts, |index, draft| draft.draw(&outputs[index]));
        drafts.retain(|draft| !draft.is_done());

        let mut step = Step::default();
        for (row, draft) in drafts.iter_mut().enumerate() {
            let id = draft.candidate.id;
            let last = draft.tokens.len() - 1;
            let position = self.scheduler.sequence(id).tokens().len() + last;
            push_chunk(&mut step, &self.scheduler, id, &draft.tokens[last..], position, None);
            draft.row = row;
        }
        self.forward(&step)
    }

    /// Values that are not finite need no check: they reach the logits, and so end the draft.
    fn forward(&mut self, step: &Step) -> Result<()> {
        if !step.tokens().is_empty() {
            self.cost += self.token_cost * (1.0 + ROW_COST * (step.tokens().len() - 1) as f64);
            self.model.submit(step)?;
            self.model.wait()?;
        }
        Ok(())
    }
}

impl Drafter for DraftModel {
    fn token_cost(&self) -> f64 {
        self.token_cost
    }

    fn catch_up_cost(&self, candidate: &Candidate) -> f64 {
        let is_tracked = self.tracked.contains(&candidate.id);
        let computed = if is_tracked { self.scheduler.sequence(candidate.id).uncomputed().start } else { 0 };
        self.token_cost * ROW_COST * (candidate.context.history.len() - computed) as f64
    }

    fn take_cost(&mut self) -> f64 {
        std::mem::take(&mut self.cost)
    }

    fn max_draft_len(&mut self, candidate: &Candidate) -> usize {
        self.max_len.saturating_sub(candidate.context.history.len())
    }

    fn draft(&mut self, wanted: &[(&Candidate, usize)], _: &mut Target) -> Result<Vec<Vec<u32>>> {
        for (candidate, _) in wanted {
            self.track(candidate);
        }
        let caught_up = self.catch_up()?;
        let mut drafts = vec![Vec::new(); wanted.len()];
        let mut partial = Vec::new();
        for (&(candidate, len), tokens) in wanted.iter().zip(&mut drafts) {
            let Some(&(id, row)) = caught_up.iter().find(|(id, _)| *id == candidate.id) else { continue };
            // A draft's last token is never computed.
            let len = 1 + self.scheduler.reserve_lookahead(id, len - 1);
            partial.extend(PartialDraft::new(candidate, tokens, len, row));
        }
        while !partial.is_empty() {
            self.extend(&mut partial)?;
        }
        Ok(drafts)
    }

    fn forget(&mut self, id: SequenceId) {
        self.tracked.remove(&id);
        self.scheduler.remove(id);
    }
}
