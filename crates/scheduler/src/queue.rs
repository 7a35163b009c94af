//! Sequences that can be found by id, and walked by rank.

use std::collections::{BTreeMap, BTreeSet};

use crate::fairness::Rank;
use crate::{Sequence, SequenceId};

#[derive(Default)]
pub(crate) struct Queue {
    sequences: BTreeMap<SequenceId, (Rank, Sequence)>,
    order: BTreeSet<Rank>,
}

impl Queue {
    pub fn len(&self) -> usize {
        self.order.len()
    }

    pub fn get(&self, id: SequenceId) -> Option<&Sequence> {
        self.sequences.get(&id).map(|(_, sequence)| sequence)
    }

    pub fn get_mut(&mut self, id: SequenceId) -> Option<&mut Sequence> {
        self.sequences.get_mut(&id).map(|(_, sequence)| sequence)
    }

    pub fn rank(&self, id: SequenceId) -> Rank {
        self.sequences[&id].0
    }

    pub fn ranks(&self) -> impl DoubleEndedIterator<Item = Rank> {
        self.order.iter().copied()
    }

    /// In no particular order.
    pub fn sequences(&self) -> impl Iterator<Item = &Sequence> {
        self.sequences.values().map(|(_, sequence)| sequence)
    }

    pub fn sequences_mut(&mut self) -> impl Iterator<Item = &mut Sequence> {
        self.as_urgent_mut(i64::MAX)
    }

    /// Those that are at least as urgent as `priority`.
    pub fn as_urgent_mut(&mut self, priority: i64) -> impl Iterator<Item = &mut Sequence> {
        self.sequences.iter_mut().take_while(move |(id, _)| id.priority <= priority).map(|(_, (_, sequence))| sequence)
    }

    pub fn insert(&mut self, rank: Rank, sequence: Sequence) {
        self.order.insert(rank);
        self.sequences.insert(rank.id, (rank, sequence));
    }

    pub fn remove(&mut self, id: SequenceId) -> Option<(Rank, Sequence)> {
        let (rank, sequence) = self.sequences.remove(&id)?;
        self.order.remove(&rank);
        Some((rank, sequence))
    }

    /// Does nothing if the sequence is not here.
    pub fn set_rank(&mut self, rank: Rank) {
        if let Some((old, _)) = self.sequences.get_mut(&rank.id).filter(|(old, _)| *old != rank) {
            self.order.remove(old);
            self.order.insert(rank);
            *old = rank;
        }
    }
}
