//! A sequence's recurrent states, and the choice of those that stay in the prefix cache as snapshots.
//!
//! A step reads the current state and writes others, and only [`Recurrence::advance`] switches to one of them. So a
//! step can be dropped or run again, and a rejected draft needs no undoing.
//!
//! A cache hit must end at a snapshot. A sequence leaves one every [`Config::snapshot_interval`] blocks, at each of its
//! *marks*, where another sequence is likely to branch off, and at its last full block, which rolls on as it decodes.

use std::collections::{BTreeSet, VecDeque};
use std::ops::Range;

use crate::pool::{BlockPool, StateId};
use crate::{BlockKey, Config};

/// A chat's next turn may lack this many of the prompt's last tokens, such as those that open the reasoning, or of the
/// answer's, such as a stop string.
pub(crate) const REWRITTEN_TOKENS: usize = 8;

/// The blocks of the states that a chunk reads and writes.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct States {
    /// Empty at the start of a sequence.
    pub initial: Vec<u32>,
    /// Each with the number of tokens that it follows, in ascending order.
    pub outputs: Vec<(usize, Vec<u32>)>,
}

#[derive(Default)]
pub(crate) struct Recurrence {
    /// The state after the computed tokens, if there are any.
    current: Option<StateId>,
    /// Whether `current` is a snapshot that another sequence already held, so that leaving it may free nothing.
    is_borrowed: bool,
    /// The states that this step writes, by the number of tokens that they follow, in ascending order.
    outputs: Vec<(usize, StateId)>,
    /// In blocks, as is `rolling`.
    marks: BTreeSet<usize>,
    /// Its latest snapshots, which later ones replace.
    pub rolling: VecDeque<usize>,
}

impl Recurrence {
    /// Starts from the snapshot that follows the last of `cached`, or from nothing.
    pub fn resume(&mut self, cached: &[BlockKey], pool: &mut BlockPool) {
        self.current = cached.last().map(|key| pool.take_snapshot(key).expect("a hit ends at a snapshot"));
        self.is_borrowed = self.current.is_some_and(|state| pool.is_shared(state));
        self.mark(cached.len());
    }

    /// Asks for a snapshot after so many blocks.
    pub fn mark(&mut self, blocks: usize) {
        if blocks > 0 {
            self.marks.insert(blocks);
        }
    }

    /// Marks where the same prompt, or the chat's next turn, could start.
    pub fn mark_prompt(&mut self, len: usize, is_scored: bool, config: &Config) {
        self.mark((len - 1) / config.block_size);
        self.mark(len.saturating_sub(REWRITTEN_TOKENS) / config.block_size);
        if is_scored {
            // The first token past the full blocks has no cached score, and needs the logits of the token before it.
            self.mark((len / config.block_size).saturating_sub(1));
        }
    }

    fn keeps(&self, blocks: usize, config: &Config) -> bool {
        blocks.is_multiple_of(config.snapshot_interval) || self.marks.contains(&blocks)
    }

    /// How many more blocks it takes to hold a state to read and one to write.
    pub fn blocks_needed(&self, config: &Config) -> usize {
        let held = usize::from(self.current.is_some() && !self.is_borrowed) + self.outputs.len();
        config.working_state_blocks().saturating_sub(held * config.state_blocks)
    }

    /// How many more blocks [`Self::begin_chunk`] takes.
    pub fn chunk_blocks(&self, config: &Config) -> usize {
        if self.outputs.is_empty() { config.state_blocks } else { 0 }
    }

    /// Provides the state at the `end` of this step's chunk.
    pub fn begin_chunk(&mut self, end: usize, pool: &mut BlockPool, config: &Config) {
        let state = self.outputs.pop().map_or_else(|| pool.allocate_state(config.state_blocks), |output| output.1);
        self.outputs.push((end, state));
    }

    /// Adds the snapshots within a chunk that the cache lacks, as far as blocks are free. The last ones save the most.
    pub fn add_snapshots(&mut self, chunk: Range<usize>, keys: &[BlockKey], pool: &mut BlockPool, config: &Config) {
        let inside = chunk.start / config.block_size + 1..chunk.end.div_ceil(config.block_size).min(keys.len() + 1);
        for blocks in inside.rev() {
            let is_wanted = self.keeps(blocks, config) || blocks == keys.len();
            if is_wanted && !pool.has_snapshot(&keys[blocks - 1]) && config.state_blocks <= pool.free() {
                self.outputs.insert(0, (blocks * config.block_size, pool.allocate_state(config.state_blocks)));
            }
        }
    }

    /// The counts of tokens in `len + 1..=end` that have no state to be written yet.
    pub fn missing(&self, len: usize, end: usize) -> Range<usize> {
        self.outputs.last().map_or(len, |output| output.0.max(len)) + 1..end + 1
    }

    /// Provides a state after each token from `len` to `end`, since any of them may be the last that is accepted.
    pub fn look_ahead(&mut self, len: usize, end: usize, pool: &mut BlockPool, config: &Config) {
        for count in self.missing(len, end) {
            self.outputs.push((count, pool.allocate_state(config.state_blocks)));
        }
    }

    /// Frees all but the first `kept` of the states that the last step wrote in vain.
    pub fn release_outputs(&mut self, kept: usize, pool: &mut BlockPool) {
        for (_, state) in self.outputs.drain(kept.min(self.outputs.len())..) {
            pool.release_state(state);
        }
    }

    pub fn states(&self, chunk: Range<usize>, pool: &BlockPool) -> States {
        let written = self.outputs.iter().find(|output| output.0 == chunk.start).map(|output| output.1);
        let initial = written.or(self.current).map_or(&[][..], |state| pool.state_blocks(state));
        let outputs = self.outputs.iter().filter(|output| chunk.start < output.0 && output.0 <= chunk.end);
        States {
            initial: initial.to_vec(),
            outputs: outputs.map(|&(count, state)| (count, pool.state_blocks(state).to_vec())).collect(),
        }
    }

    /// Switches to the state after `computed` tokens, and publishes those up to it that follow a full block.
    pub fn advance(&mut self, computed: usize, keys: &[BlockKey], pool: &mut BlockPool, config: &Config) {
        let last = self.outputs.iter().position(|output| output.0 == computed).expect("the step wrote this state");
        for (count, state) in Vec::from_iter(self.outputs.drain(..=last)) {
            if let Some(previous) = self.current.replace(state) {
                pool.release_state(previous);
            }
            let blocks = count / config.block_size;
            if count.is_multiple_of(config.block_size) && blocks <= keys.len() {
                pool.publish_state(state, keys[blocks - 1], self.keeps(blocks, config));
                self.rolling.push_back(blocks);
            }
        }
        while self.rolling.get(1).is_some_and(|next| next * config.block_size + REWRITTEN_TOKENS <= computed) {
            pool.discard_snapshot(&keys[self.rolling[0] - 1]);
            self.rolling.pop_front();
        }
        self.is_borrowed = false;
    }

    /// Its marked and latest snapshots become the most recently used, but for the keys that they follow.
    pub fn release(&mut self, keys: &[BlockKey], pool: &mut BlockPool) {
        self.release_outputs(0, pool);
        let Self { current, marks, rolling, .. } = std::mem::take(self);
        if let Some(state) = current {
            pool.release_state(state);
        }
        for key in marks.into_iter().chain(rolling).filter_map(|blocks| keys.get(blocks - 1)) {
            pool.touch_snapshot(key);
        }
    }
}
