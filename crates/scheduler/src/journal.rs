//! The changes to the prefix cache, for those who copy it or tell others of it.

use crate::BlockKey;

/// What the cache can hold for one block of tokens.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Part {
    /// The keys and values of a cache group.
    Keys(usize),
    /// The recurrent state that follows the block.
    State,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct CacheEntry {
    pub key: BlockKey,
    /// The block's place in its sequence.
    pub index: usize,
    pub part: Part,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum CacheChange {
    /// A state may be reported more than once, and is not until it is meant to stay.
    Stored {
        entry: CacheEntry,
        request: u64,
        parent: Option<BlockKey>,
        tokens: Vec<u32>,
    },
    /// A block's keys and values in one group.
    Evicted(BlockKey, usize),
    Cleared,
}
