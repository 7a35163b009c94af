//! Speculative decoding: a step also computes rows for guessed tokens, and keeps those whose guess was right.
//!
//! Every token is drawn from the model's own logits with its position's own noise, as in plain decoding. A draft only
//! decides how many positions have logits in one step.

mod draft_model;
mod mtp;
mod ngram;
mod options;
mod partial;
mod policy;

use std::collections::BTreeMap;

use anyhow::Result;
pub use draft_model::{DraftConfig, DraftModel};
pub use options::{DraftMethod, Speculation};
pub use policy::Budget;
use tokenmill_model::Model;
use tokenmill_scheduler::{BlockKey, Scheduler, SequenceId};

use self::mtp::Mtp;
use self::ngram::Ngrams;
use self::policy::{Acceptance, DraftProposal};
use crate::sampling::{RowOutput, SamplingContext};
use crate::{Constraint, Finish, SharedModel, Token};

/// A sequence that is about to draw its next token.
pub struct Candidate<'a> {
    pub id: SequenceId,
    pub scope: Option<BlockKey>,
    pub context: SamplingContext<'a>,
    pub constraint: Option<&'a dyn Constraint>,
}

/// The model that checks the drafts, and the scheduler that has its block tables.
pub struct Target<'a> {
    pub model: &'a mut dyn Model,
    pub scheduler: &'a Scheduler,
}

/// The rows of a sequence in the last step that it is going to keep.
pub struct Confirmed {
    pub id: SequenceId,
    /// Of the first, as is `row`.
    pub position: usize,
    pub row: usize,
    /// The token that follows each.
    pub next_tokens: Vec<u32>,
}

impl Candidate<'_> {
    /// EOS is never drafted: the row before it samples it anyway, and nothing follows it.
    fn may_draft(&self, token: u32) -> bool {
        !self.context.eos_token_ids.contains(&token)
    }
}

/// A source of drafts.
trait Drafter: Send {
    /// The time to draft a token, as a share of a step of one row.
    fn token_cost(&self) -> f64;
    /// The most tokens that it could draft for a sequence now.
    fn max_draft_len(&mut self, candidate: &Candidate) -> usize;
    /// Drafts up to the given length for each candidate. That length is from 1 to [`Self::max_draft_len`].
    fn draft(&mut self, wanted: &[(&Candidate, usize)], target: &mut Target) -> Result<Vec<Vec<u32>>>;
    /// Whether it needs [`Self::follow`].
    fn follows_steps(&self) -> bool {
        false
    }
    /// Reads the target's last step, before the scheduler records it.
    fn follow(&mut self, _: &[Confirmed], _: &mut Target) -> Result<()> {
        Ok(())
    }
    fn forget(&mut self, id: SequenceId);
    /// The time to read what it has not seen of a sequence, in steps of one row.
    fn catch_up_cost(&self, _: &Candidate) -> f64 {
        0.0
    }
    /// The time that drafting has taken since the last call, in steps of one row.
    fn take_cost(&mut self) -> f64 {
        0.0
    }
}

/// Decides who gets a draft and how long, and has a drafter write it.
pub struct Speculator {
    drafter: Box<dyn Drafter>,
    max_tokens: usize,
    adaptive: bool,
    budget: Budget,
    /// An entry for each sequence that the drafter has seen, so it also lists those to forget.
    acceptance: BTreeMap<SequenceId, Acceptance>,
}

impl Speculator {
    /// `draft_model` is the loaded form of the checkpoint that `options` name, if they name one.
    pub fn new(
        options: &Speculation,
        budget: Budget,
        target: &SharedModel,
        draft_model: Option<DraftModel>,
    ) -> Result<Self> {
        let drafter: Box<dyn Drafter> = match options.method {
            DraftMethod::Ngram { min_match, max_match } => Box::new(Ngrams::new(min_match..=max_match)),
            DraftMethod::Model(_) => Box::new(draft_model.expect("the draft model is loaded")),
            DraftMethod::Mtp => Box::new(Mtp::new(target)?),
        };
        Ok(Self {
            drafter,
            max_tokens: options.max_tokens,
            adaptive: options.adaptive,
            budget,
            acceptance: BTreeMap::new(),
        })
    }

    /// Begins a step of `rows`, and returns how many rows drafts may add to it.
    pub fn begin_step(&mut self, rows: usize, max_rows: usize) -> usize {
        let most = if self.budget.begin_step(rows) { max_rows.min(policy::CHEAP_ROWS) } else { 0 };
        (if self.adaptive { most } else { max_rows }).saturating_sub(rows)
    }

    /// How many tokens to draft for each candidate, with at most `spare_rows` in all.
    pub fn lengths(&mut self, candidates: &[Candidate], spare_rows: usize) -> Vec<usize> {
        let proposals: Vec<_> = candidates.iter().map(|candidate| self.propose(candidate)).collect();
        policy::divide_rows(&proposals, spare_rows)
    }

    /// A draft of up to its length for each candidate. The target has lookahead for those lengths.
    pub fn draft(&mut self, candidates: &[Candidate], lengths: &[usize], target: &mut Target) -> Result<Vec<Vec<u32>>> {
        let wanted: Vec<_> = candidates.iter().zip(lengths.iter().copied()).filter(|&(_, len)| len > 0).collect();
        let drafts = if wanted.is_empty() { Vec::new() } else { self.drafter.draft(&wanted, target)? };
        self.budget.spend(self.drafter.take_cost());
        let mut drafts = drafts.into_iter();
        let draft_of =
            |&len: &usize| if len > 0 { drafts.next().expect("the drafter answers each request") } else { Vec::new() };
        Ok(lengths.iter().map(draft_of).collect())
    }

    fn propose(&mut self, candidate: &Candidate) -> DraftProposal {
        let acceptance = self.acceptance.entry(candidate.id).or_default();
        acceptance.decay();
        // Leave one token of `max_tokens` for the bonus token, which the draft's last row gives.
        let left = candidate.context.params.max_tokens - candidate.context.generated() - 1;
        let most = self.max_tokens.min(left).min(self.drafter.max_draft_len(candidate));
        let rate = acceptance.rate();
        let token_cost = self.budget.row_cost + self.drafter.token_cost();
        // Where rows cost more than the prior promises, as with experts, only a trial can show that they pay.
        let trial = usize::from(acceptance.is_unknown() && self.drafter.token_cost() == 0.0).min(most);
        let len = match self.adaptive {
            false => most,
            // A part of a prompt that was read would be wasted.
            true if !self.budget.covers(self.drafter.catch_up_cost(candidate)) => 0,
            true => policy::best_length(rate, token_cost, most).max(trial),
        };
        DraftProposal { rate, len }
    }

    pub fn follows_steps(&self) -> bool {
        self.drafter.follows_steps()
    }

    pub fn follow(&mut self, chunks: &[Confirmed], target: &mut Target) -> Result<()> {
        self.drafter.follow(chunks, target)
    }

    pub fn record_acceptance(&mut self, id: SequenceId, drafted: usize, accepted: usize) {
        self.budget.record(drafted, accepted);
        self.acceptance.get_mut(&id).expect("the sequence had a draft").record(drafted, accepted);
    }

    pub fn retain(&mut self, keep: impl Fn(SequenceId) -> bool) {
        for (id, _) in self.acceptance.extract_if(.., |&id, _| !keep(id)) {
            self.drafter.forget(id);
        }
    }
}

/// Samples the token at `context`, and then the next for as long as the sampled tokens equal `draft`.
///
/// `outputs` has a row for `context` and one for each drafted token. Only the last result can be an error.
pub fn verify(
    context: SamplingContext,
    draft: &[u32],
    outputs: &[RowOutput],
    constraint: &mut Option<Box<dyn Constraint>>,
) -> Vec<Result<Token, Finish>> {
    let mut tokens = Vec::with_capacity(outputs.len());
    for (index, row_output) in outputs.iter().enumerate() {
        let token = SamplingContext { drafted: &draft[..index], ..context }.choose_from(row_output, constraint);
        let accepted = token.as_ref().is_ok_and(|token| draft.get(index) == Some(&token.id));
        tokens.push(token);
        if !accepted {
            break;
        }
    }
    tokens
}
