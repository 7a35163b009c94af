//! Decides what each step computes. It knows no tensors, no clock and no I/O.
//!
//! There are no phases: a sequence has a computed length and a target, and a step spends a budget on the gaps.

mod adapters;
mod config;
mod key;
mod lending;
mod pool;
mod sequence;

use std::collections::BTreeMap;
use std::ops::Range;

pub use config::Config;
pub use key::BlockKey;
pub use sequence::Sequence;

use crate::adapters::AdapterSeats;
use crate::pool::BlockPool;

/// Stands in a block table for a block behind the window.
pub const NO_BLOCK: u32 = u32::MAX;
/// How many waiting sequences one step may pass over.
const MAX_PASSED_OVER: usize = 64;

/// Also a sequence's rank: the smallest runs first and is preempted last.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct SequenceId {
    pub priority: i64,
    /// Rises with the time of arrival.
    pub request: u64,
    pub sample: usize,
}

/// One step's decisions.
#[derive(Debug, Default)]
pub struct Schedule {
    /// The positions to compute. The sequences' tables cover them.
    pub grants: Vec<(SequenceId, Range<usize>)>,
    /// Sequences that began to run, each with the number of tokens that it found in the cache.
    pub admitted: Vec<(SequenceId, usize)>,
    /// Sequences that lost their blocks and wait again.
    pub preempted: Vec<SequenceId>,
}

pub struct Scheduler {
    config: Config,
    pool: BlockPool,
    running: BTreeMap<SequenceId, Sequence>,
    waiting: BTreeMap<SequenceId, Sequence>,
    /// Sequences that may hold blocks for drafted tokens.
    borrowers: Vec<SequenceId>,
    max_adapters: usize,
}

impl Scheduler {
    pub fn new(config: Config) -> Self {
        assert!(!config.windows.is_empty() && config.max_sequences > 0 && config.max_step_tokens > 0);
        Self {
            pool: BlockPool::new(config.blocks),
            config,
            running: BTreeMap::new(),
            waiting: BTreeMap::new(),
            borrowers: Vec::new(),
            max_adapters: usize::MAX,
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
        self.running.get(&id).unwrap_or_else(|| &self.waiting[&id])
    }

    pub fn is_running(&self, id: SequenceId) -> bool {
        self.running.contains_key(&id)
    }

    /// Queues a sequence. It shares blocks with those of the same `scope`, and must never outgrow the cache.
    pub fn add(&mut self, id: SequenceId, tokens: Vec<u32>, scope: Option<BlockKey>) {
        assert!(!tokens.is_empty() && self.config.blocks_for(tokens.len()) <= self.config.blocks);
        assert!(!self.running.contains_key(&id) && !self.waiting.contains_key(&id), "sequence ids are unique");
        self.waiting.insert(id, Sequence::new(tokens, scope, &self.config));
    }

    /// Lengthens a sequence, running or waiting, by final tokens that were chosen elsewhere.
    pub fn append(&mut self, id: SequenceId, tokens: &[u32]) {
        let sequence = self.running.get_mut(&id).or(self.waiting.get_mut(&id)).expect("the sequence exists");
        sequence.append(tokens, &self.config);
    }

    /// Makes a sequence compute the positions from `limit` on even if they are cached, for the sake of their logits.
    pub fn limit_reuse(&mut self, id: SequenceId, limit: usize) {
        self.running.get_mut(&id).or(self.waiting.get_mut(&id)).expect("the sequence exists").reuse_limit = limit;
    }

    /// Records a grant's result: the keys and values of `computed` positions are final and finite, and `new_tokens`
    /// follow. A sequence with nothing left to compute gets no grant until [`Self::append`] lengthens it.
    pub fn advance(&mut self, id: SequenceId, computed: usize, new_tokens: &[u32]) {
        let sequence = self.running.get_mut(&id).expect("only a running sequence has a grant");
        sequence.advance(computed, new_tokens, &mut self.pool, &self.config);
    }

    /// Ends a sequence, if it exists. Its published blocks stay findable.
    pub fn remove(&mut self, id: SequenceId) {
        if let Some(mut sequence) = self.running.remove(&id).or_else(|| self.waiting.remove(&id)) {
            sequence.release(&mut self.pool);
        }
    }

    /// Commits no more memory while the cache has about `tokens` that no sequence holds, but reuses the oldest of those.
    pub fn cap_idle_cache(&mut self, tokens: usize) {
        self.pool.max_idle = tokens.div_ceil(self.config.block_size).max(1).saturating_mul(self.config.windows.len());
    }

    pub fn reset_prefix_cache(&mut self) {
        self.pool.forget_all();
    }

    /// Forgets all that was computed: running sequences wait again, and nothing is left in the cache.
    pub fn restart(&mut self) {
        self.running.values_mut().for_each(|sequence| sequence.release(&mut self.pool));
        self.waiting.append(&mut self.running);
        self.pool.forget_all();
    }

    /// Plans a step. Every sequence that is one token behind gets that token, and the others share about `budget` work.
    pub fn schedule(&mut self, budget: f64) -> Schedule {
        let mut schedule = Schedule::default();
        self.recall_loans();
        self.admit(budget, &mut schedule);
        for (id, positions) in self.share(budget) {
            // Victims come from the far end, where nothing has been granted yet.
            while let Some(sequence) = self.running.get_mut(&id) {
                if sequence.grow(positions.end, &mut self.pool, &self.config) {
                    schedule.grants.push((id, positions));
                    break;
                }
                let (victim, mut sequence) = self.running.pop_last().expect("a sequence is running");
                sequence.release(&mut self.pool);
                self.waiting.insert(victim, sequence);
                schedule.preempted.push(victim);
            }
        }
        schedule
    }

    /// Starts waiting sequences, in order, while there is room for all that they and the running ones have to compute.
    fn admit(&mut self, budget: f64, schedule: &mut Schedule) {
        let mut adapter_seats = AdapterSeats::new(self);
        let Self { config, pool, running, waiting, .. } = self;
        let seats = config.max_sequences.min(config.max_step_tokens).saturating_sub(running.len());
        if seats == 0 || waiting.is_empty() {
            return;
        }
        let mut owed: usize = running.values().map(|sequence| sequence.blocks_owed(config)).sum();
        let prompt_work =
            |sequence: &Sequence| if sequence.gap().len() > 1 { config.work(sequence.gap()) } else { 0.0 };
        let mut backlog: f64 = running.values().map(prompt_work).sum();
        let mut express = budget / 2.0;

        let candidates: Vec<_> = waiting.keys().copied().take(seats + MAX_PASSED_OVER).collect();
        for id in candidates {
            let sequence = waiting.get_mut(&id).expect("the candidate waits");
            if !adapter_seats.claim(sequence) {
                continue;
            }
            let cached = sequence.cached_blocks(usize::MAX, pool, config);
            // Rather than compute a block twice, wait for whoever is on the way to it.
            let leads = |other: &Sequence| other.will_compute(cached, &sequence.keys()[cached], config);
            if cached < sequence.reusable_blocks(config) && running.values().any(leads) {
                continue;
            }
            let limit = sequence.reuse_limit / config.block_size;
            let cached = if limit < cached { sequence.cached_blocks(limit, pool, config) } else { cached };
            let work = config.work(cached * config.block_size..sequence.tokens().len());
            if backlog >= budget && work > express {
                continue;
            }
            sequence.reuse(cached, pool, config);
            owed += sequence.blocks_owed(config);
            if owed > pool.free() {
                sequence.release(pool);
                break;
            }
            if backlog >= budget {
                express -= work;
            }
            backlog += work;
            schedule.admitted.push((id, cached * config.block_size));
            running.extend(waiting.remove_entry(&id));
            if schedule.admitted.len() == seats {
                break;
            }
        }
    }

    /// Divides a step among the running sequences. Up to half of it goes to gaps that it can close, so that a short
    /// prompt does not wait for a long one, and the rest goes by rank.
    fn share(&self, budget: f64) -> Vec<(SequenceId, Range<usize>)> {
        let config = &self.config;
        let mut shares: Vec<_> = self.running.iter().map(|(&id, sequence)| (id, sequence.gap())).collect();
        let mut prompts: Vec<_> = shares.iter_mut().map(|share| &mut share.1).filter(|gap| gap.len() > 1).collect();
        let mut tokens = config.max_step_tokens - (self.running.len() - prompts.len());
        let mut work = budget;

        let (kept_tokens, kept_work) = (tokens.div_ceil(2), work / 2.0);
        prompts.retain(|gap| {
            let cost = config.work((*gap).clone());
            let closes = gap.len() + kept_tokens <= tokens && cost + kept_work <= work;
            if closes {
                (tokens, work) = (tokens - gap.len(), work - cost);
            }
            !closes
        });
        for (rank, gap) in prompts.into_iter().enumerate() {
            let len = config.tokens_within(gap.start, work).max(usize::from(rank == 0)).min(gap.len()).min(tokens);
            let closes = len == gap.len();
            gap.end = gap.start + len;
            (tokens, work) = (tokens - len, if closes { work - config.work(gap.clone()) } else { 0.0 });
        }
        shares.retain(|(_, positions)| !positions.is_empty());
        shares
    }
}
