//! How the running sequences share a step.

use std::ops::Range;

use crate::{Scheduler, SequenceId};

impl Scheduler {
    /// Divides a step among the running sequences. Up to half goes to prefills that it can complete, so that a short
    /// prompt does not wait for a long one, and the rest goes by rank.
    pub(crate) fn divide_budget(&self, budget: f64) -> Vec<(SequenceId, Range<usize>)> {
        let config = &self.config;
        let mut chunks: Vec<_> = self.running.ranks().map(|rank| (rank.id, self.sequence(rank.id).ready())).collect();
        let mut prompts: Vec<_> = chunks.iter_mut().filter(|(_, uncomputed)| uncomputed.len() > 1).collect();
        let mut tokens = config.max_step_tokens - (self.running.len() - prompts.len());
        let mut work = budget;

        let kept_tokens = tokens.div_ceil(2);
        let kept_work = work / 2.0;
        prompts.retain(|(_, uncomputed)| {
            let cost = config.work(uncomputed.clone());
            let completes = uncomputed.len() + kept_tokens <= tokens && cost + kept_work <= work;
            if completes {
                tokens -= uncomputed.len();
                work -= cost;
            }
            !completes
        });
        for (index, (id, uncomputed)) in prompts.into_iter().enumerate() {
            // The first prompt always gets a token, however small the budget.
            let least = usize::from(index == 0);
            let mut len = config.tokens_within(uncomputed.start, work).max(least).min(uncomputed.len()).min(tokens);
            if let Some(image) = self.sequence(*id).whole_image_at(uncomputed.start + len, config) {
                // The same goes for an image that cannot be cut.
                len = if index == 0 && image.start == uncomputed.start {
                    image.len()
                } else {
                    image.start - uncomputed.start
                };
            }
            let completes = len == uncomputed.len();
            uncomputed.end = uncomputed.start + len;
            tokens = tokens.saturating_sub(len);
            work = if completes { work - config.work(uncomputed.clone()) } else { 0.0 };
        }
        chunks.retain(|(_, positions)| !positions.is_empty());
        chunks
    }
}
