//! Lengthening a sequence's cache hit with blocks from elsewhere, such as a disk.
//!
//! The sequence is paused right after its admission, so the blocks that arrive take memory that was counted for it.
//! They enter the prefix cache and are pinned there. It then resumes from its longest hit, whatever has arrived.

use crate::pool::{BlockPool, StateId};
use crate::{CacheEntry, Part, Scheduler, SequenceId};

#[derive(Default)]
pub(crate) struct Pins {
    blocks: Vec<u32>,
    state: Option<StateId>,
}

impl Pins {
    pub fn blocks(&self, state_blocks: usize) -> usize {
        self.blocks.len() + self.state.map_or(0, |_| state_blocks)
    }

    /// Returns false if the cache lacks it.
    fn add(&mut self, entry: CacheEntry, pool: &mut BlockPool) -> bool {
        let Part::Keys(group) = entry.part else {
            self.state = pool.take_snapshot(&entry.key);
            return self.state.is_some();
        };
        let Some(block) = pool.find((entry.key, group)) else { return false };
        pool.add_ref(block);
        self.blocks.push(block);
        true
    }

    pub fn release(self, pool: &mut BlockPool) {
        for block in self.blocks.into_iter().rev() {
            pool.release(block);
        }
        if let Some(state) = self.state {
            pool.release_state(state);
        }
    }
}

impl Scheduler {
    /// The blocks that hold an entry, if the prefix cache has it.
    pub fn blocks_of(&self, entry: CacheEntry) -> Option<&[u32]> {
        self.pool.blocks_of(entry)
    }

    /// What the prefix cache has of a running sequence's computed blocks.
    pub fn cached_entries(&self, id: SequenceId) -> Vec<CacheEntry> {
        let sequence = self.sequence(id);
        let entries = sequence.entries(0..sequence.uncomputed().start / self.config.block_size, &self.config);
        entries.filter(|&entry| self.blocks_of(entry).is_some()).collect()
    }

    /// What it lacks of the blocks that could lengthen the sequence's hit, in order.
    pub fn missing_entries(&self, id: SequenceId) -> Vec<CacheEntry> {
        let sequence = self.sequence(id);
        let blocks = sequence.uncomputed().start / self.config.block_size..sequence.reusable_blocks(&self.config);
        sequence.entries(blocks, &self.config).filter(|&entry| self.blocks_of(entry).is_none()).collect()
    }

    /// Holds back a sequence that was just admitted, until [`Self::resume`] or its preemption.
    pub fn pause(&mut self, id: SequenceId) {
        self.running.get_mut(id).expect("only a running sequence is paused").pins = Some(Pins::default());
    }

    pub fn is_paused(&self, id: SequenceId) -> bool {
        self.running.get(id).is_some_and(|sequence| sequence.pins.is_some())
    }

    /// Chooses a paused sequence's longest hit among what is cached or `is_offered`. Returns what must be imported.
    pub fn plan_import(&mut self, id: SequenceId, is_offered: impl Fn(CacheEntry) -> bool) -> Vec<CacheEntry> {
        let Self { running, pool, config, .. } = self;
        let sequence = running.get_mut(id).expect("the sequence is paused");
        let has = |entry| pool.blocks_of(entry).is_some() || is_offered(entry);
        let blocks = sequence.longest_hit(sequence.reuse_limit / config.block_size, config.is_recurrent(), has, config);
        if blocks * config.block_size <= sequence.uncomputed().start {
            return Vec::new();
        }
        let is_needed = |entry: &CacheEntry| match entry.part {
            Part::Keys(group) => {
                entry.index >= config.first_visible_block(config.windows[group], blocks * config.block_size)
            }
            Part::State => entry.index + 1 == blocks,
        };
        let mut pins = Pins::default();
        let needed = sequence.entries(0..blocks, config).filter(is_needed);
        let missing = needed.filter(|&entry| !pins.add(entry, pool)).collect();
        // Its old window and state would be more than was counted for it.
        sequence.release(pool, config);
        sequence.pins = Some(pins);
        missing
    }

    /// Has `write` fill the blocks of one of those entries. Returns false if that fails, or no blocks are free.
    pub fn import(&mut self, id: SequenceId, entry: CacheEntry, write: impl FnOnce(&[u32]) -> bool) -> bool {
        let Self { running, pool, config, .. } = self;
        let sequence = running.get_mut(id).expect("the sequence is paused");
        let pins = sequence.pins.as_mut().expect("the sequence is paused");
        if pins.add(entry, pool) {
            return true;
        }
        match entry.part {
            Part::Keys(group) if pool.free() > 0 => {
                let block = pool.allocate();
                if !write(&[block]) {
                    pool.release(block);
                    return false;
                }
                pins.blocks.push(pool.publish(block, (entry.key, group)));
                sequence.note_stored(entry.index, entry.part, pool, config);
            }
            Part::State if pool.free() >= config.state_blocks => {
                let state = pool.allocate_state(config.state_blocks);
                if !write(pool.state_blocks(state)) {
                    pool.release_state(state);
                    return false;
                }
                pool.publish_state(state, entry.key, true);
                pins.state = Some(state);
            }
            _ => return false,
        }
        true
    }

    /// Lets a paused sequence run, and returns how many of its tokens it need not compute.
    pub fn resume(&mut self, id: SequenceId) -> usize {
        let Self { running, pool, config, .. } = self;
        let sequence = running.get_mut(id).expect("the sequence is paused");
        let pins = sequence.pins.take().expect("the sequence is paused");
        if sequence.uncomputed().start == 0 {
            let blocks = sequence.cached_blocks(sequence.reuse_limit / config.block_size, pool, config);
            sequence.reuse(blocks, pool, config);
        }
        pins.release(pool);
        sequence.uncomputed().start
    }
}
