//! Lookahead slots for drafted tokens. They use blocks that the step left free, and are released before the next is
//! planned, so a draft neither preempts a sequence nor keeps one waiting.

use crate::{Scheduler, SequenceId};

impl Scheduler {
    /// Makes a running sequence's tables cover up to `wanted` positions past its last token, and returns how many.
    ///
    /// For a recurrent model, each of them also takes a state.
    ///
    /// The sequence keeps the positions that [`Self::advance`] reaches before the next schedule. It also keeps the one
    /// after them, since a device may already be writing there.
    pub fn reserve_lookahead(&mut self, id: SequenceId, wanted: usize) -> usize {
        let sequence = self.running.get_mut(id).expect("only a running sequence drafts");
        let len = sequence.tokens().len();
        let fits = |&end: &usize| {
            let states = sequence.recurrence.missing(len, end).len();
            sequence.growth(end, &self.config) + states * self.config.state_blocks <= self.pool.free()
        };
        let reserved = (len + 1..=len + wanted).take_while(fits).count();
        if reserved > 0 {
            sequence.grow(len + reserved, &mut self.pool, &self.config);
            if self.config.is_recurrent() {
                sequence.recurrence.look_ahead(len, len + reserved, &mut self.pool, &self.config);
            }
            self.with_lookahead.push(id);
        }
        reserved
    }

    pub(crate) fn release_lookahead(&mut self) {
        for id in self.with_lookahead.drain(..) {
            if let Some(sequence) = self.running.get_mut(id) {
                let kept = sequence.uncomputed().end.min(sequence.uncomputed().start + 1);
                sequence.shrink(kept.div_ceil(self.config.block_size), &mut self.pool);
            }
        }
        for sequence in self.running.sequences_mut() {
            let kept = sequence.uncomputed().len().min(1);
            sequence.recurrence.release_outputs(kept, &mut self.pool);
        }
    }
}
