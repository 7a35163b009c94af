//! The order in which sequences run, so that a batch of many does not shut other batches out.
//!
//! A batch has a quota of places in the queue, all at its time of arrival. Its first sequences, the *leaders*, hold
//! them, and when one ends, its place moves to the back. The rest are *surplus*: they use only spare capacity, and are
//! preempted for any leader of their priority.
//!
//! The quota is a quarter of a step's sequences, or as many as fit in a quarter of the KV cache if that is fewer.

use std::collections::{BTreeSet, HashMap, VecDeque};

use crate::{Scheduler, Sequence, SequenceId};

const SURPLUS: u64 = u64::MAX;

/// A sequence's sort key in the queues. The smallest runs first and is preempted last.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Rank {
    priority: i64,
    place: u64,
    pub id: SequenceId,
}

impl Rank {
    pub fn surplus(id: SequenceId) -> Self {
        Self { priority: id.priority, place: SURPLUS, id }
    }

    pub fn is_surplus(&self) -> bool {
        self.place == SURPLUS
    }
}

struct Batch {
    sequences: BTreeSet<SequenceId>,
    arrival: u64,
    /// The places that have moved to the back, oldest first.
    moved: VecDeque<u64>,
}

pub(crate) struct Batches {
    quota: usize,
    next_place: u64,
    by_id: HashMap<u64, Batch>,
}

impl Batches {
    /// A quota of a quarter leaves most of a step to others, and keeps the samples of a usual request together.
    pub fn new(max_sequences: usize) -> Self {
        Self { quota: (max_sequences / 4).max(1), next_place: 0, by_id: HashMap::new() }
    }

    pub fn add(&mut self, id: SequenceId) {
        let batch = self.by_id.entry(id.batch).or_insert_with(|| {
            self.next_place += 1;
            Batch { sequences: BTreeSet::new(), arrival: self.next_place, moved: VecDeque::new() }
        });
        batch.sequences.insert(id);
    }

    pub fn remove(&mut self, id: SequenceId) {
        let batch = self.by_id.get_mut(&id.batch).expect("the sequence was added");
        batch.sequences.remove(&id);
        if batch.sequences.is_empty() {
            self.by_id.remove(&id.batch);
            return;
        }
        if batch.moved.len() == self.quota {
            batch.moved.pop_front();
        }
        self.next_place += 1;
        batch.moved.push_back(self.next_place);
    }

    /// The sequences of a batch whose ranks may change: those within the quota, and the next one.
    fn front(&self, batch: u64) -> impl Iterator<Item = SequenceId> {
        self.by_id.get(&batch).into_iter().flat_map(|batch| &batch.sequences).copied().take(self.quota + 1)
    }

    /// The ranks of a batch's [`Self::front`], if only its first `leaders` sequences hold places.
    fn ranks(&self, batch: u64, leaders: usize) -> Vec<Rank> {
        let Some(Batch { arrival, moved, .. }) = self.by_id.get(&batch) else { return Vec::new() };
        let places = std::iter::repeat_n(arrival, self.quota - moved.len()).chain(moved);
        // The latest places are kept, so that a batch with few leaders still moves back as each one ends.
        let places = places.skip(self.quota - leaders).chain(std::iter::repeat(&SURPLUS));
        self.front(batch).zip(places).map(|(id, &place)| Rank { priority: id.priority, place, id }).collect()
    }
}

impl Scheduler {
    pub(crate) fn update_ranks(&mut self, batch: u64) {
        for rank in self.batches.ranks(batch, self.count_leaders(batch)) {
            self.running.set_rank(rank);
            self.waiting.set_rank(rank);
        }
    }

    /// Running sequences grow, which may take their batches past the quota of blocks.
    pub(crate) fn update_running_ranks(&mut self) {
        let leaders = self.running.ranks().filter(|rank| !rank.is_surplus());
        let batches: BTreeSet<_> = leaders.map(|rank| rank.id.batch).collect();
        for batch in batches {
            self.update_ranks(batch);
        }
    }

    /// The work that is left of the prompts of a batch's leaders.
    pub(crate) fn leaders_work(&self, batch: u64) -> f64 {
        let leaders = self.batches.front(batch).take(self.count_leaders(batch));
        let prompts = leaders.map(|id| self.sequence(id).uncomputed()).filter(|uncomputed| uncomputed.len() > 1);
        prompts.map(|uncomputed| self.config.work(uncomputed)).sum()
    }

    /// How many of a batch's first sequences are within its quota. The very first always is, so that none starves.
    ///
    /// A sequence counts by its length even while it waits. Otherwise a preemption would make it a leader again.
    fn count_leaders(&self, batch: u64) -> usize {
        let mut leaders = 0;
        let mut blocks = 0;
        let mut previous: Option<&Sequence> = None;
        for id in self.batches.front(batch).take(self.batches.quota) {
            let sequence = self.sequence(id);
            let shared = previous.map_or(0, |previous| previous.common_blocks(sequence));
            blocks += self.config.unshared_blocks(sequence.tokens().len(), shared);
            if leaders > 0 && blocks > self.config.blocks / 4 {
                break;
            }
            leaders += 1;
            previous = Some(sequence);
        }
        leaders
    }
}
