//! Prompt logprobs by block, so that scoring a cached prompt again needs no logits.
//!
//! A score belongs to the block of the token that it scores, whose key covers all that it depends on.

use std::collections::{HashMap, VecDeque};

use tokenmill_scheduler::BlockKey;

use crate::{Logprob, Scores};

const MAX_BYTES: usize = 64 << 20;

struct Entry {
    alternatives: usize,
    scores: Vec<Scores>,
}

impl Entry {
    fn bytes(&self) -> usize {
        self.scores.len() * (size_of::<Scores>() + self.alternatives * size_of::<Logprob>())
    }
}

/// A prompt's scores start at its second token, so `scores[i]` is for position `i + 1`.
pub struct ScoreCache {
    block_size: usize,
    entries: HashMap<BlockKey, Entry>,
    oldest_first: VecDeque<BlockKey>,
    bytes: usize,
}

impl ScoreCache {
    pub fn new(block_size: usize) -> Self {
        Self { block_size, entries: HashMap::new(), oldest_first: VecDeque::new(), bytes: 0 }
    }

    pub fn clear(&mut self) {
        *self = Self::new(self.block_size);
    }

    /// Continues `scores` for as long as the blocks of `keys` are known with enough alternatives.
    pub fn extend(&self, scores: &mut Vec<Scores>, keys: &[BlockKey], alternatives: usize) {
        for (block, key) in keys.iter().enumerate().skip((scores.len() + 1) / self.block_size) {
            let Some(entry) = self.entries.get(key).filter(|entry| entry.alternatives >= alternatives) else { return };
            let missing = (block + 1) * self.block_size - 1 - scores.len();
            scores.extend(entry.scores[entry.scores.len() - missing..].iter().map(|known| Scores {
                chosen: known.chosen,
                top: known.top.iter().take(alternatives).copied().collect(),
            }));
        }
    }

    /// Caches the blocks that `scores` completed after its first `known` entries.
    pub fn insert(&mut self, scores: &[Scores], known: usize, keys: &[BlockKey], alternatives: usize) {
        let size = self.block_size;
        for (block, &key) in keys.iter().enumerate().take((scores.len() + 1) / size).skip((known + 1) / size) {
            let entry = Entry {
                alternatives,
                scores: scores[(block * size).saturating_sub(1)..(block + 1) * size - 1].to_vec(),
            };
            self.add(key, entry);
        }
    }

    /// As words: the alternatives, and then for each position its number of logprobs and those.
    pub fn export(&self, key: &BlockKey) -> Option<Vec<u8>> {
        let entry = self.entries.get(key)?;
        let mut words = vec![entry.alternatives as u32];
        for Scores { chosen, top } in &entry.scores {
            words.push(1 + top.len() as u32);
            words.extend([chosen].into_iter().chain(top).flat_map(|one| [one.id, one.logprob.to_bits(), one.rank]));
        }
        Some(words.into_iter().flat_map(u32::to_le_bytes).collect())
    }

    pub fn import(&mut self, key: BlockKey, bytes: &[u8]) {
        let mut words = bytes.as_chunks().0.iter().map(|&word| u32::from_le_bytes(word));
        let alternatives = words.next().unwrap_or(0) as usize;
        let position = || {
            let count = words.next()?;
            let mut logprob =
                || Some(Logprob { id: words.next()?, logprob: f32::from_bits(words.next()?), rank: words.next()? });
            Some(Scores { chosen: logprob()?, top: (1..count).map(|_| logprob()).collect::<Option<_>>()? })
        };
        let scores = Vec::from_iter(std::iter::from_fn(position));
        if self.entries.get(&key).is_none_or(|known| known.alternatives < alternatives) {
            self.add(key, Entry { alternatives, scores });
        }
    }

    fn add(&mut self, key: BlockKey, entry: Entry) {
        self.bytes += entry.bytes();
        match self.entries.insert(key, entry) {
            Some(old) => self.bytes -= old.bytes(),
            None => self.oldest_first.push_back(key),
        }
        while self.bytes > MAX_BYTES {
            let oldest = self.oldest_first.pop_front().and_then(|key| self.entries.remove(&key));
            self.bytes -= oldest.expect("the bytes belong to entries").bytes();
        }
    }
}
