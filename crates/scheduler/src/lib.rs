//! Decides what each step computes. It knows no tensors, no clock and no I/O.
//!
//! As in vLLM, there are no prefill and decode phases. Each step shares a budget among the tokens that are not yet
//! computed, and chunked prefill follows from that.

mod adapters;
mod admission;
mod budget;
mod config;
mod fairness;
mod images;
mod imports;
mod journal;
mod key;
mod lookahead;
mod pool;
mod prefills;
mod queue;
mod recurrence;
mod sequence;

use std::ops::Range;

pub use config::Config;
pub use images::ImageSpan;
pub use journal::{CacheChange, CacheEntry, Part};
pub use key::BlockKey;
pub use prefills::may_overtake;
pub use recurrence::States;
pub use sequence::Sequence;

use crate::fairness::{Batches, Rank};
use crate::pool::BlockPool;
use crate::queue::Queue;

/// Stands in a block table for a block behind the window.
pub const NO_BLOCK: u32 = u32::MAX;
/// About how many snapshots a sequence leaves besides those at the interval.
const SNAPSHOTS_PER_SEQUENCE: usize = 3;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct SequenceId {
    /// Lower runs sooner.
    pub priority: i64,
    /// Shared by the requests that a client sent together. Batches take turns.
    pub batch: u64,
    /// Rises with the time of arrival.
    pub request: u64,
    pub sample: usize,
}

/// One step's decisions.
#[derive(Debug, Default)]
pub struct Schedule {
    /// The positions to compute. The sequences' tables cover them.
    pub scheduled: Vec<(SequenceId, Range<usize>)>,
    /// Sequences that began to run, each with the number of tokens that it found in the cache.
    pub admitted: Vec<(SequenceId, usize)>,
    /// Sequences that lost their blocks and wait again.
    pub preempted: Vec<SequenceId>,
}

pub struct Scheduler {
    config: Config,
    pool: BlockPool,
    running: Queue,
    waiting: Queue,
    batches: Batches,
    /// Sequences that may hold lookahead blocks, which the next schedule takes back.
    with_lookahead: Vec<SequenceId>,
    max_adapters: usize,
    /// The cap on the prefix cache, in blocks of one group.
    max_idle: usize,
}

impl Scheduler {
    pub fn new(config: Config) -> Self {
        assert!(!config.windows.is_empty() && config.max_sequences > 0 && config.max_step_tokens > 0);
        assert!(config.snapshot_interval > 0);
        Self {
            pool: BlockPool::new(config.blocks),
            batches: Batches::new(config.max_sequences.min(config.max_step_tokens)),
            config,
            running: Queue::default(),
            waiting: Queue::default(),
            with_lookahead: Vec::new(),
            max_adapters: usize::MAX,
            max_idle: usize::MAX,
        }
    }

    pub fn config(&self) -> &Config {
        &self.config
    }

    pub fn running(&self) -> usize {
        self.running.len()
    }

    pub fn waiting(&self) -> usize {
        self.waiting.len()
    }

    /// Blocks that sequences hold. Those that are only cached do not count.
    pub fn used_blocks(&self) -> usize {
        self.config.blocks - self.pool.free()
    }

    pub fn sequence(&self, id: SequenceId) -> &Sequence {
        self.running.get(id).or_else(|| self.waiting.get(id)).expect("the sequence exists")
    }

    /// The recurrent states for a chunk of this step: scheduled positions, lookahead ones, or both.
    pub fn states(&self, id: SequenceId, positions: Range<usize>) -> States {
        self.sequence(id).recurrence.states(positions, &self.pool)
    }

    pub fn is_running(&self, id: SequenceId) -> bool {
        self.running.get(id).is_some()
    }

    /// Queues a sequence, which must never outgrow the cache. It shares cached blocks with those of the same `scope`.
    pub fn add(&mut self, id: SequenceId, tokens: Vec<u32>, scope: Option<BlockKey>) {
        self.add_with_images(id, tokens, Vec::new(), scope);
    }

    pub fn add_with_images(
        &mut self,
        id: SequenceId,
        tokens: Vec<u32>,
        images: Vec<ImageSpan>,
        scope: Option<BlockKey>,
    ) {
        assert!(!tokens.is_empty() && self.config.blocks_for(tokens.len()) <= self.config.blocks);
        assert!(self.running.get(id).or(self.waiting.get(id)).is_none(), "sequence ids are unique");
        self.waiting.insert(Rank::surplus(id), Sequence::new(id.request, tokens, images, scope, &self.config));
        self.batches.add(id);
        self.update_ranks(id.batch);
    }

    /// Lengthens a sequence, running or waiting, by final tokens that were chosen elsewhere.
    pub fn append(&mut self, id: SequenceId, tokens: &[u32]) {
        let sequence = self.running.get_mut(id).or(self.waiting.get_mut(id)).expect("the sequence exists");
        sequence.append(tokens, &self.config);
    }

    /// Makes a sequence compute the positions from `limit` on even if they are cached, for the sake of their logits.
    pub fn limit_reuse(&mut self, id: SequenceId, limit: usize) {
        self.running.get_mut(id).or(self.waiting.get_mut(id)).expect("the sequence exists").reuse_limit = limit;
    }

    /// Records a step's result: the keys and values of `computed` positions are final and finite, and `new_tokens`
    /// follow. A sequence with nothing left to compute is not scheduled until [`Self::append`] lengthens it.
    ///
    /// For a recurrent model, `computed` is the end of the scheduled chunk, or of a lookahead position.
    pub fn advance(&mut self, id: SequenceId, computed: usize, new_tokens: &[u32]) {
        let sequence = self.running.get_mut(id).expect("only a running sequence is scheduled");
        sequence.advance(computed, new_tokens, &mut self.pool, &self.config);
    }

    /// Ends a sequence, if it exists. Its full blocks stay in the prefix cache.
    pub fn remove(&mut self, id: SequenceId) {
        if let Some((_, mut sequence)) = self.running.remove(id).or_else(|| self.waiting.remove(id)) {
            sequence.release(&mut self.pool, &self.config);
            self.batches.remove(id);
            self.update_ranks(id.batch);
        }
    }

    /// Caps the prefix cache at about `tokens` that no sequence holds. Past that it evicts, and commits no more memory.
    pub fn cap_idle_cache(&mut self, tokens: usize) {
        self.max_idle = tokens.div_ceil(self.config.block_size).max(1);
    }

    /// The running sequences' own snapshots come on top of the cap, or they would push out a prefix that all share.
    fn max_idle_blocks(&self) -> usize {
        let Config { windows, state_blocks, snapshot_interval, .. } = &self.config;
        let recent = SNAPSHOTS_PER_SEQUENCE * (self.running.len() + 1);
        let snapshots = (self.max_idle / snapshot_interval).saturating_add(recent);
        self.max_idle.saturating_mul(windows.len()).saturating_add(snapshots.saturating_mul(*state_blocks))
    }

    pub fn reset_prefix_cache(&mut self) {
        self.pool.clear_index();
    }

    /// Moves a sequence, if it exists, to another scope, right after [`Self::reset_prefix_cache`].
    pub fn set_scope(&mut self, id: SequenceId, scope: BlockKey) {
        if let Some(sequence) = self.running.get_mut(id).or(self.waiting.get_mut(id)) {
            sequence.set_scope(scope, &self.config);
        }
    }

    /// Makes [`Self::take_changes`] report from now on.
    pub fn keep_journal(&mut self) {
        self.pool.journal.get_or_insert_default();
    }

    /// What has happened to the prefix cache since the last call, in order.
    pub fn take_changes(&mut self) -> Vec<CacheChange> {
        self.pool.journal.as_mut().map(std::mem::take).unwrap_or_default()
    }

    /// Resizes the cache, right after [`Self::restart`]. Every sequence must still fit.
    pub fn set_blocks(&mut self, blocks: usize) {
        assert_eq!(self.running.len(), 0, "no sequence holds a block");
        self.pool.reset(blocks);
        self.config.blocks = blocks;
    }

    /// Forgets all that was computed: running sequences wait again, and nothing is left in the cache.
    pub fn restart(&mut self) {
        for rank in Vec::from_iter(self.running.ranks()) {
            self.preempt(rank.id);
        }
        self.pool.clear_index();
    }

    /// Plans a step. Each decoding sequence gets its token, and the prefills share about `budget` work.
    pub fn schedule(&mut self, budget: f64) -> Schedule {
        let schedule = self.begin_schedule(budget);
        self.finish_schedule(budget, schedule)
    }

    /// The first half of [`Self::schedule`], which admits sequences. Those may then be paused.
    pub fn begin_schedule(&mut self, budget: f64) -> Schedule {
        let mut schedule = Schedule::default();
        self.release_lookahead();
        self.update_running_ranks();
        self.admit(budget, &mut schedule);
        schedule
    }

    pub fn finish_schedule(&mut self, budget: f64, mut schedule: Schedule) -> Schedule {
        self.pool.max_idle = self.max_idle_blocks();
        for (id, positions) in self.divide_budget(budget) {
            // Preempt from the back of the queue, where nothing has been scheduled yet.
            while let Some(sequence) = self.running.get_mut(id) {
                if sequence.begin_chunk(positions.end, &mut self.pool, &self.config) {
                    schedule.scheduled.push((id, positions));
                    break;
                }
                let victim = self.running.ranks().next_back().expect("a sequence is running").id;
                self.preempt(victim);
                schedule.preempted.push(victim);
            }
        }
        // Snapshots come last, so that they take only what no sequence needs.
        if self.config.is_recurrent() {
            for (id, positions) in &schedule.scheduled {
                let sequence = self.running.get_mut(*id).expect("a scheduled sequence runs");
                sequence.add_snapshots(positions.clone(), &mut self.pool, &self.config);
            }
        }
        schedule
    }

    fn preempt(&mut self, id: SequenceId) {
        let (rank, mut sequence) = self.running.remove(id).expect("the sequence runs");
        sequence.was_preempted = true;
        self.put_back(rank, sequence);
    }

    /// Makes a sequence wait, and returns how many blocks that freed.
    fn put_back(&mut self, rank: Rank, mut sequence: Sequence) -> usize {
        let before = self.pool.free();
        sequence.release(&mut self.pool, &self.config);
        self.waiting.insert(rank, sequence);
        self.pool.free() - before
    }
}
