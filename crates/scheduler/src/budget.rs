//! How the running sequences share a step.
//!
//! Up to half of it is reserved for short prompts, so that they do not wait for long ones. The rest goes by rank, so that
//! no prompt starves.

use std::ops::Range;

use crate::{Scheduler, SequenceId};

/// A sequence, and the positions that it computes in this step.
type Chunk = (SequenceId, Range<usize>);

/// Whether a prompt with so much `work` left may share its steps with a `longer` one ahead of it.
///
/// At half the length it would gain nothing, since it runs at half the speed.
pub(crate) fn may_overtake(work: f64, longer: f64) -> bool {
    4.0 * work <= longer
}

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

    /// Removes the prompts that are much shorter than one ahead of them and as urgent as the first, shortest first.
    fn take_overtaking<'a>(&self, prompts: &mut Vec<&'a mut Chunk>) -> Vec<&'a mut Chunk> {
        let work_of = |(_, uncomputed): &Chunk| self.config.work(uncomputed.clone());
        let priority = prompts.first().map(|(id, _)| id.priority);
        let mut longest = 0.0f64;
        let mut overtaking = Vec::from_iter(prompts.extract_if(.., |chunk| {
            longest = longest.max(work_of(chunk));
            Some(chunk.0.priority) == priority && may_overtake(work_of(chunk), longest)
        }));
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
