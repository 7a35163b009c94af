//! Recurrent states. Each is a set of the pool's blocks that is allocated, shared and evicted whole.
//!
//! A state in the index is a *snapshot*. It has the key of the block that it follows.

use super::{BlockPool, Cached};
use crate::BlockKey;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct StateId(usize);

#[derive(Default)]
pub(super) struct State {
    blocks: Vec<u32>,
    ref_count: u32,
    key: Option<BlockKey>,
    /// Whether [`BlockPool::discard_snapshot`] must leave it to eviction.
    is_kept: bool,
    /// The pool's clock when `ref_count` fell to zero.
    released: u64,
}

impl BlockPool {
    /// Takes `blocks` of the [`Self::free`] ones.
    pub fn allocate_state(&mut self, blocks: usize) -> StateId {
        let state = State { blocks: self.take_empty(blocks).collect(), ref_count: 1, ..State::default() };
        let Some(id) = self.vacant_states.pop() else {
            self.states.push(state);
            return StateId(self.states.len() - 1);
        };
        self.states[id.0] = state;
        id
    }

    pub fn state_blocks(&self, id: StateId) -> &[u32] {
        &self.states[id.0].blocks
    }

    pub fn is_shared(&self, id: StateId) -> bool {
        self.states[id.0].ref_count > 1
    }

    pub fn has_snapshot(&self, key: &BlockKey) -> bool {
        self.snapshots.contains_key(key)
    }

    pub fn keeps_snapshot(&self, key: &BlockKey) -> bool {
        self.snapshots.get(key).is_some_and(|id| self.states[id.0].is_kept)
    }

    /// Takes a reference to a snapshot, and keeps it from being discarded.
    pub fn take_snapshot(&mut self, key: &BlockKey) -> Option<StateId> {
        let id = *self.snapshots.get(key)?;
        self.add_state_ref(id);
        self.states[id.0].is_kept = true;
        Some(id)
    }

    /// Keeps a snapshot from being discarded, and makes it the last to be evicted.
    pub fn touch_snapshot(&mut self, key: &BlockKey) {
        if let Some(id) = self.take_snapshot(key) {
            self.release_state(id);
        }
    }

    /// Indexes a state, unless an equal one already is.
    pub fn publish_state(&mut self, id: StateId, key: BlockKey, is_kept: bool) {
        let indexed = *self.snapshots.entry(key).or_insert(id);
        let snapshot = &mut self.states[indexed.0];
        snapshot.key = Some(key);
        snapshot.is_kept |= is_kept;
    }

    /// Takes a snapshot out of the index, unless it is kept.
    pub fn discard_snapshot(&mut self, key: &BlockKey) {
        if let Some(&id) = self.snapshots.get(key)
            && !self.states[id.0].is_kept
        {
            self.evict_snapshot(id);
        }
    }

    /// Sequences that hold the state go on using it.
    pub(super) fn evict_snapshot(&mut self, id: StateId) {
        self.add_state_ref(id);
        let key = self.states[id.0].key.take().expect("a snapshot has a key");
        self.snapshots.remove(&key);
        self.release_state(id);
    }

    pub(super) fn evict_snapshots(&mut self) {
        for id in (0..self.states.len()).map(StateId) {
            if self.states[id.0].key.is_some() {
                self.evict_snapshot(id);
            }
        }
    }

    fn add_state_ref(&mut self, id: StateId) {
        let state = &mut self.states[id.0];
        if state.ref_count == 0 {
            self.evictable.remove(&state.released);
            self.idle -= state.blocks.len();
        }
        state.ref_count += 1;
    }

    pub fn release_state(&mut self, id: StateId) {
        let state = &mut self.states[id.0];
        state.ref_count = state.ref_count.checked_sub(1).expect("a released state has a reference");
        if state.ref_count > 0 {
            return;
        }
        if state.key.is_none() {
            self.empty.append(&mut state.blocks);
            self.vacant_states.push(id);
            return;
        }
        self.clock += 1;
        state.released = self.clock;
        self.evictable.insert(self.clock, Cached::Snapshot(id));
        self.idle += state.blocks.len();
    }
}
