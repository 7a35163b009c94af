//! Reference-counted blocks, and the index that finds them again by content.

mod states;

use std::collections::{BTreeMap, BTreeSet, HashMap};

use self::states::State;
pub use self::states::StateId;
use crate::{BlockKey, CacheChange, CacheEntry, Part};

/// A block's key, and the cache group whose layers it holds.
pub type Entry = (BlockKey, usize);

#[derive(Default)]
struct Block {
    ref_count: u32,
    entry: Option<Entry>,
    /// The pool's clock when `ref_count` fell to zero.
    released: u64,
}

/// What the index holds and no sequence does.
#[derive(Clone, Copy)]
enum Cached {
    Block(u32),
    Snapshot(StateId),
}

pub struct BlockPool {
    capacity: usize,
    /// With this many evictable blocks, the pool evicts one rather than grow.
    pub max_idle: usize,
    /// Grows as blocks are first needed, so that memory is only committed then.
    blocks: Vec<Block>,
    /// Free blocks that are not in the index.
    empty: Vec<u32>,
    /// Least recently used first.
    evictable: BTreeMap<u64, Cached>,
    /// The keys in `evictable` of blocks that few hits would need.
    unlikely: BTreeSet<u64>,
    /// How many blocks are evictable, those of snapshots included.
    idle: usize,
    index: HashMap<Entry, u32>,
    states: Vec<State>,
    vacant_states: Vec<StateId>,
    snapshots: HashMap<BlockKey, StateId>,
    clock: u64,
    /// `None` if nobody reads it.
    pub journal: Option<Vec<CacheChange>>,
}

impl BlockPool {
    pub fn new(capacity: usize) -> Self {
        assert!(capacity < crate::NO_BLOCK as usize, "block ids are 32 bits");
        Self {
            capacity,
            max_idle: usize::MAX,
            blocks: Vec::new(),
            empty: Vec::new(),
            evictable: BTreeMap::new(),
            unlikely: BTreeSet::new(),
            idle: 0,
            index: HashMap::new(),
            states: Vec::new(),
            vacant_states: Vec::new(),
            snapshots: HashMap::new(),
            clock: 0,
            journal: None,
        }
    }

    /// Starts again from block 0, so that a new cache commits no more memory than it uses. No block may be held.
    pub fn reset(&mut self, capacity: usize) {
        *self = Self { max_idle: self.max_idle, journal: self.journal.take(), ..Self::new(capacity) };
    }

    pub fn note(&mut self, change: impl FnOnce() -> CacheChange) {
        if let Some(journal) = &mut self.journal {
            journal.push(change());
        }
    }

    pub fn blocks_of(&self, entry: CacheEntry) -> Option<&[u32]> {
        match entry.part {
            Part::Keys(group) => self.index.get(&(entry.key, group)).map(std::slice::from_ref),
            Part::State => self.snapshots.get(&entry.key).map(|&state| self.state_blocks(state)),
        }
    }

    pub fn free(&self) -> usize {
        self.capacity - self.blocks.len() + self.empty.len() + self.idle
    }

    pub fn find(&self, entry: Entry) -> Option<u32> {
        self.index.get(&entry).copied()
    }

    pub fn is_held_once(&self, id: u32) -> bool {
        self.blocks[id as usize].ref_count == 1
    }

    /// Takes one of the [`Self::free`] blocks.
    pub fn allocate(&mut self) -> u32 {
        let id = self.take_empty(1).next().expect("one block was taken");
        self.blocks[id as usize].ref_count = 1;
        id
    }

    /// Evicts only when nothing else is left or too many blocks are idle.
    fn take_empty(&mut self, count: usize) -> impl Iterator<Item = u32> {
        while self.empty.len() < count {
            if self.blocks.len() < self.capacity && self.idle < self.max_idle {
                self.empty.push(self.blocks.len() as u32);
                self.blocks.push(Block::default());
            } else {
                self.evict_oldest();
            }
        }
        self.empty.drain(self.empty.len() - count..)
    }

    /// Unlikely blocks go first once they are a quarter of the idle ones, so that they cannot flush the rest.
    fn evict_oldest(&mut self) {
        let unlikely = self.unlikely.first().filter(|_| 4 * self.unlikely.len() > self.idle);
        let &oldest = unlikely.or(self.evictable.keys().next()).expect("a block is free");
        match self.evictable[&oldest] {
            Cached::Snapshot(id) => self.evict_snapshot(id),
            Cached::Block(id) => {
                self.evictable.remove(&oldest);
                self.unlikely.remove(&oldest);
                self.idle -= 1;
                let entry = self.blocks[id as usize].entry.take().expect("an evictable block has an entry");
                self.index.remove(&entry);
                self.note(|| CacheChange::Evicted(entry.0, entry.1));
                self.empty.push(id);
            }
        }
    }

    /// Takes a reference to a block that [`Self::find`] gave.
    pub fn add_ref(&mut self, id: u32) {
        let block = &mut self.blocks[id as usize];
        if block.ref_count == 0 {
            self.evictable.remove(&block.released);
            self.unlikely.remove(&block.released);
            self.idle -= 1;
        }
        block.ref_count += 1;
    }

    pub fn release(&mut self, id: u32) {
        let block = &mut self.blocks[id as usize];
        block.ref_count = block.ref_count.checked_sub(1).expect("a released block has a reference");
        if block.ref_count > 0 {
            return;
        }
        match block.entry {
            None => self.empty.push(id),
            Some(_) => {
                self.clock += 1;
                block.released = self.clock;
                self.evictable.insert(self.clock, Cached::Block(id));
                self.idle += 1;
            }
        }
    }

    /// As [`Self::release`], for a block that few hits would need.
    pub fn release_unlikely(&mut self, id: u32) {
        let before = self.clock;
        self.release(id);
        if self.clock > before {
            self.unlikely.insert(self.clock);
        }
    }

    /// Indexes a full block, and returns the block to use from now on: an equal one, if there already is one.
    pub fn publish(&mut self, id: u32, entry: Entry) -> u32 {
        if let Some(equal) = self.find(entry) {
            self.add_ref(equal);
            self.release(id);
            return equal;
        }
        self.index.insert(entry, id);
        self.blocks[id as usize].entry = Some(entry);
        id
    }

    /// Empties the index. Sequences keep the blocks that they hold.
    pub fn clear_index(&mut self) {
        if self.free() == self.capacity {
            self.reset(self.capacity);
        }
        let journal = self.journal.take();
        self.evict_snapshots();
        while self.idle > 0 {
            self.evict_oldest();
        }
        self.index.clear();
        for block in &mut self.blocks {
            block.entry = None;
        }
        self.journal = journal;
        self.note(|| CacheChange::Cleared);
    }
}
