//! Drafts that repeat an earlier part of the sequence.

use std::collections::HashMap;
use std::ops::RangeInclusive;

use anyhow::Result;
use tokenmill_scheduler::SequenceId;

use super::{Candidate, Drafter, Target};

pub struct Ngrams {
    lengths: RangeInclusive<usize>,
    indexes: HashMap<SequenceId, Index>,
}

/// One sequence's n-grams. A token costs one entry for each length, however long the sequence is.
#[derive(Default)]
struct Index {
    /// By an n-gram's hash, the position after its latest occurrence. A collision only costs a wrong draft.
    continuations: HashMap<u64, usize>,
    /// How many tokens it covers.
    len: usize,
    /// The position to copy from: just after the last earlier match of the longest suffix.
    source: Option<usize>,
}

impl Index {
    fn catch_up(&mut self, tokens: &[u32], lengths: &RangeInclusive<usize>) {
        for end in self.len + 1..=tokens.len() {
            let hashes = tokens[..end].iter().rev().scan(0u64, |hash, &token| {
                *hash = (hash.rotate_left(26) ^ (u64::from(token) + 1)).wrapping_mul(0x9E37_79B9_7F4A_7C15);
                Some(*hash)
            });
            self.source = None;
            for hash in hashes.take(*lengths.end()).skip(lengths.start() - 1) {
                self.source = self.continuations.insert(hash, end).or(self.source);
            }
        }
        self.len = tokens.len();
    }

    /// The tokens from `source` on. They repeat at the end of the sequence, which continues a short cycle.
    fn continuation(&self, tokens: &[u32]) -> impl Iterator<Item = u32> {
        tokens[self.source.unwrap_or(tokens.len())..].iter().copied().cycle()
    }
}

impl Ngrams {
    pub fn new(lengths: RangeInclusive<usize>) -> Self {
        Self { lengths, indexes: HashMap::new() }
    }
}

impl Drafter for Ngrams {
    fn token_cost(&self) -> f64 {
        0.0
    }

    fn max_draft_len(&mut self, candidate: &Candidate) -> usize {
        let index = self.indexes.entry(candidate.id).or_default();
        index.catch_up(candidate.context.history, &self.lengths);
        index.source.map_or(0, |_| usize::MAX)
    }

    fn draft(&mut self, wanted: &[(&Candidate, usize)], _: &mut Target) -> Result<Vec<Vec<u32>>> {
        let copy = |&(candidate, len): &(&Candidate, usize)| {
            let tokens = self.indexes[&candidate.id].continuation(candidate.context.history);
            tokens.take(len).take_while(|&token| candidate.may_draft(token)).collect()
        };
        Ok(wanted.iter().map(copy).collect())
    }

    fn forget(&mut self, id: SequenceId) {
        self.indexes.remove(&id);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn scan(tokens: &[u32], lengths: &RangeInclusive<usize>) -> Option<usize> {
        lengths.clone().rev().filter(|&len| len < tokens.len()).find_map(|len| {
            (len..tokens.len()).rev().find(|&end| tokens[..end].ends_with(&tokens[tokens.len() - len..]))
        })
    }

    #[test]
    fn the_index_finds_the_latest_of_the_longest_matches() {
        let mut rng = fastrand::Rng::with_seed(1);
        for lengths in [1..=1, 1..=4, 3..=3, 2..=9] {
            let mut index = Index::default();
            let mut tokens = Vec::new();
            for _ in 0..200 {
                tokens.extend((0..rng.usize(..4)).map(|_| rng.u32(..4)));
                index.catch_up(&tokens, &lengths);
                assert_eq!(index.source, scan(&tokens, &lengths), "{lengths:?} in {tokens:?}");
            }
        }
    }

    #[test]
    fn a_short_cycle_goes_on() {
        let mut index = Index::default();
        let tokens = [9, 1, 2, 3, 1, 2];
        index.catch_up(&tokens, &(2..=3));
        assert_eq!(index.continuation(&tokens).take(5).collect::<Vec<_>>(), [3, 1, 2, 3, 1]);
    }
}
