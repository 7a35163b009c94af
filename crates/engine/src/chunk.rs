//! From a scheduler's sequences to a step's chunks.

use tokenmill_backend::{ChunkStates, Step};
use tokenmill_scheduler::{Scheduler, SequenceId, States};

use crate::Adapter;

/// Adds `tokens` of a running sequence, from `position` on, with its blocks and recurrent states.
pub fn push_chunk(
    step: &mut Step,
    scheduler: &Scheduler,
    id: SequenceId,
    tokens: &[u32],
    position: usize,
    adapter: Option<&Adapter>,
) {
    let States { initial, outputs } = scheduler.states(id, position..position + tokens.len());
    step.push_adapted(tokens, position, scheduler.sequence(id).tables(), adapter);
    step.set_states(ChunkStates { initial, outputs });
}
