//! How the running sequences share a step.
//!
//! Up to half of it is reserved for short prompts, so that they do not wait for long ones. The rest goes by rank, so that
//! no prompt starves.

use std::ops::Range;

use crate::prefills::Prefills;
use crate::{Scheduler, SequenceId};

/// A sequence, and the positions that it computes in this step.
type Chunk = (SequenceId, Range<usize>);

/// What is left of a step, or of a part of it.
#[derive(Clone, Copy)]
struct Allowance {
    tokens: usize,
    work: f64,
}

impl Scheduler {
    pub(crate) fn divide_budget(&self, budget: f64) -> Vec<Chunk> {
        let mut chunks: Vec<_> = self.running.ranks().map(|rank| (rank.id, self.sequence(rank.id).ready())).collect();
        let mut prompts: Vec<_> = chunks.iter_mut().filter(|(_, uncomputed)| uncomputed.len() > 1).collect();
        let tokens = self.config.max_step_tokens - (self.running.len() - prompts.len());

        let mut left = Allowance { tokens: tokens / 2, work: budget / 2.0 };
        prompts.retain(|(_, uncomputed)| {
            let work = self.config.work(uncomputed.clone());
            let completes = uncomputed.len() <= left.tokens && work <= left.work;
            if completes {
                left.tokens -= uncomputed.len();
                left.work -= work;
            }
            !completes
        });
        for chunk in self.take_overtaking(&mut prompts) {
            self.shorten(chunk, &mut left, false);
        }

        left.tokens += tokens.div_ceil(2);
        left.work += budget / 2.0;
        for (index, chunk) in prompts.into_iter().enumerate() {
            if !self.shorten(chunk, &mut left, index == 0) {
                left.work = 0.0;
            }
        }
        chunks.retain(|(_, positions)| !positions.is_empty());
        chunks
    }

    /// Removes the prompts that may overtake, shortest first.
    fn take_overtaking<'a>(&self, prompts: &mut Vec<&'a mut Chunk>) -> Vec<&'a mut Chunk> {
        if prompts.is_empty() {
            return Vec::new();
        }
        let work_of = |(_, uncomputed): &Chunk| self.config.work(uncomputed.clone());
        let prefills = Prefills::running(self);
        let overtakes = |chunk: &mut &mut Chunk| prefills.lets_overtake(self.running.rank(chunk.0), work_of(chunk));
        let mut overtaking = Vec::from_iter(prompts.extract_if(.., overtakes));
        overtaking.sort_by(|a, b| work_of(a).total_cmp(&work_of(b)));
        overtaking
    }

    /// Cuts a prompt's chunk to what is `left`, and takes it from that. Returns whether the chunk stayed whole.
    ///
    /// The first prompt always gets a token, or an image that cannot be cut, however little is left.
    fn shorten(&self, (id, positions): &mut Chunk, left: &mut Allowance, is_first: bool) -> bool {
        let within = self.config.tokens_within(positions.start, left.work).max(is_first.into());
        let mut end = positions.end.min(positions.start + within.min(left.tokens));
        if let Some(image) = self.sequence(*id).whole_image_at(end, &self.config) {
            end = if is_first && image.start == positions.start { image.end } else { image.start };
        }
        let is_whole = end == positions.end;
        positions.end = end;
        left.tokens = left.tokens.saturating_sub(positions.len());
        left.work -= self.config.work(positions.clone());
        is_whole
    }
}
