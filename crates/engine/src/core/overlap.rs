//! Overlapped scheduling keeps a device busy. While all sequences only decode, the next step is submitted before this
//! one's tokens have reached the host. If the scheduler then decides on another step, that work is dropped.

use tokenmill_backend::{PENDING_TOKEN, Step};
use tokenmill_scheduler::SequenceId;

use super::EngineCore;
use super::compute::ScheduledSequence;
use crate::chunk::push_chunk;
use crate::loader::OverlapRow;
use crate::pause::StepLoop;

impl EngineCore {
    fn overlap_row(&self, id: SequenceId, position: usize) -> OverlapRow {
        let block = position / self.scheduler.config().block_size;
        let blocks = self.scheduler.sequence(id).tables().iter().map(|table| table[block]).collect();
        OverlapRow { id, position, blocks, states: self.scheduler.states(id, position..position + 1) }
    }

    /// Predicts the next step, in which each of `scheduled` decodes the token that the device is about to sample.
    pub(super) fn plan_next_step(&mut self, scheduled: &[&mut ScheduledSequence]) -> Option<(Step, Vec<OverlapRow>)> {
        let runner = self.runner.as_mut()?;
        let is_steady = self.scheduler.waiting() == 0 && self.scheduler.running() == scheduled.len();
        if !is_steady || runner.speculator.is_some() || !runner.model.has_sampler() {
            return None;
        }
        let mut step = Step::default();
        let mut rows = Vec::new();
        for (seq, token) in scheduled.iter().zip(PENDING_TOKEN..) {
            let request = &self.requests[&seq.id.request];
            let position = seq.positions.end;
            if !request.prompt_done || request.expert_shape.is_some() {
                return None;
            }
            if position + 1 - request.prompt_len < request.params.max_tokens {
                if self.scheduler.reserve_lookahead(seq.id, 1) == 0 {
                    return None;
                }
                push_chunk(&mut step, &self.scheduler, seq.id, &[token], position, request.adapter.as_ref());
                step.set_images(self.chunk_images(seq.id, position..position + 1));
                rows.push(self.overlap_row(seq.id, position));
            }
        }
        (!rows.is_empty()).then_some((step, rows))
    }

    /// Whether the step that was submitted early covers all of `scheduled`. If so, each gets its row in that step.
    pub(super) fn reuse_overlapped_step(&mut self, scheduled: &mut [ScheduledSequence]) -> bool {
        let overlap_rows = std::mem::take(&mut self.runner.as_mut().expect("a step has its runner").overlap_rows);
        let mut unclaimed = overlap_rows.iter().enumerate();
        for seq in scheduled {
            let Some((index, row)) = unclaimed.find(|(_, row)| row.id == seq.id) else { return false };
            if seq.positions.len() != 1 || *row != self.overlap_row(seq.id, seq.positions.start) {
                return false;
            }
            seq.row = index;
        }
        true
    }

    /// Releases the last step's adapters, unless an overlapped step still uses them.
    pub(super) fn end_step(&mut self) {
        let is_idle = self.is_idle();
        if let Some(runner) = &mut self.runner
            && (is_idle || runner.overlap_rows.is_empty())
        {
            runner.overlap_rows.clear();
            runner.model.release_adapters();
        }
    }
}
