//! Drafts from the model's own multi-token prediction head.
//!
//! The head is one more layer in the target's cache. Its entry for a position joins the target's hidden state there
//! with the next token, so it is written after sampling, and before the scheduler may share the block. A block's key
//! does not cover that token for its last entry, so a cache hit may bring one that was computed for another
//! continuation. That can only make a draft wrong.

use std::collections::HashMap;

use anyhow::{Context, Result};
use tokenmill_backend::Step;
use tokenmill_cpu::{Machine, Matrix};
use tokenmill_model::{HiddenRows, MtpHead};
use tokenmill_scheduler::SequenceId;

use super::partial::PartialDraft;
use super::policy::ROW_COST;
use super::{Candidate, Confirmed, Drafter, Target};
use crate::SharedModel;
use crate::sampling::RowOutput;

pub struct Mtp {
    machine: Machine,
    /// The row of each sequence's last entry in the head's last pass. A draft starts from there.
    last_rows: HashMap<SequenceId, usize>,
    token_cost: f64,
    /// Of the passes that have not been reported.
    cost: f64,
}

impl Mtp {
    pub fn new(target: &SharedModel) -> Result<Self> {
        let machine = target.devices.cpu.machine.clone();
        Ok(Self { machine, last_rows: HashMap::new(), token_cost: token_cost(target)?, cost: 0.0 })
    }

    /// Samples a token for each draft, and runs the head for the drafts that go on.
    fn extend(&mut self, drafts: &mut Vec<PartialDraft>, target: &mut Target) -> Result<()> {
        self.cost += self.token_cost * (1.0 + ROW_COST * (drafts.len() - 1) as f64);
        let rows = Vec::from_iter(drafts.iter().map(|draft| draft.row));
        let logits = head(target)?.draft_logits(&rows)?;
        self.machine.pool.for_each(drafts, |index, draft| draft.draw(&RowOutput::Logits(logits[index])));
        drafts.retain(|draft| !draft.is_done());
        if drafts.is_empty() {
            return Ok(());
        }

        // The head's own output stands in for the hidden state that the target has yet to compute.
        let mut step = Step::default();
        let mut rows = Vec::new();
        for (row, draft) in drafts.iter_mut().enumerate() {
            let sequence = target.scheduler.sequence(draft.candidate.id);
            let last = draft.tokens.len() - 1;
            let position = sequence.tokens().len() - 1 + last;
            step.push(&draft.tokens[last..], position, sequence.tables());
            rows.push(std::mem::replace(&mut draft.row, row));
        }
        head(target)?.submit_entries(&step, HiddenRows::Head(&rows))
    }
}

/// The time to draft a token, as a share of the target's step, by the bytes that each reads.
///
/// Most of it is the output layer, which often has more bits than the other weights.
fn token_cost(target: &SharedModel) -> Result<f64> {
    let spec = &target.spec;
    let layers = target.layers()?;
    let output_bytes = layers.head.matrix.bytes();
    let table_bytes = output_bytes + layers.tables().map(Matrix::bytes).sum::<usize>();
    let layer_weights = spec.weights() + spec.mtp_multiplies() - (spec.vocab_size * spec.hidden_size) as f64;
    let bytes_per_weight = (target.weights().served.bytes() - table_bytes) as f64 / layer_weights;
    let read = |multiplies: f64| multiplies * bytes_per_weight + output_bytes as f64;
    Ok(read(spec.mtp_multiplies()) / read(spec.token_multiplies()))
}

fn head<'a>(target: &'a mut Target) -> Result<&'a mut dyn MtpHead> {
    target.model.mtp_head().context("the model has no MTP head")
}

impl Drafter for Mtp {
    fn token_cost(&self) -> f64 {
        self.token_cost
    }

    fn take_cost(&mut self) -> f64 {
        std::mem::take(&mut self.cost)
    }

    fn max_draft_len(&mut self, candidate: &Candidate) -> usize {
        if self.last_rows.contains_key(&candidate.id) { usize::MAX } else { 0 }
    }

    fn draft(&mut self, wanted: &[(&Candidate, usize)], target: &mut Target) -> Result<Vec<Vec<u32>>> {
        let last_rows = std::mem::take(&mut self.last_rows);
        let mut drafts = vec![Vec::new(); wanted.len()];
        let mut partial = Vec::new();
        for (&(candidate, len), tokens) in wanted.iter().zip(&mut drafts) {
            partial.extend(PartialDraft::new(candidate, tokens, len, last_rows[&candidate.id]));
        }
        while !partial.is_empty() {
            self.extend(&mut partial, target)?;
        }
        Ok(drafts)
    }

    fn follows_steps(&self) -> bool {
        true
    }

    fn follow(&mut self, chunks: &[Confirmed], target: &mut Target) -> Result<()> {
        self.last_rows.clear();
        let mut step = Step::default();
        let mut rows = Vec::new();
        for chunk in chunks {
            let tables = target.scheduler.sequence(chunk.id).tables();
            step.push(&chunk.next_tokens, chunk.position, tables);
            rows.extend(chunk.row..chunk.row + chunk.next_tokens.len());
            self.last_rows.insert(chunk.id, rows.len() - 1);
        }
        head(target)?.submit_entries(&step, HiddenRows::Target(&rows))
    }

    fn forget(&mut self, id: SequenceId) {
        self.last_rows.remove(&id);
    }
}
