//! Which waiting sequences begin to run.

use crate::adapters::LoraSlots;
use crate::budget::may_overtake;
use crate::fairness::Rank;
use crate::{Schedule, Scheduler, SequenceId};

/// How many waiting sequences one step may pass over.
const MAX_PASSED_OVER: usize = 64;
/// How many more it may pass over since they wait for an adapter's slot, which is quick to see.
const MAX_WITHOUT_SLOT: usize = 4096;

/// The prefills that run, each with the work that it has left.
struct Prefills(Vec<(Rank, f64)>);

impl Prefills {
    /// Only those ahead count, or a stream of short prompts that overtook a sequence could keep it waiting for ever.
    fn ahead_of(&self, rank: Rank) -> impl Iterator<Item = f64> {
        self.0.iter().filter(move |(other, _)| *other < rank).map(|&(_, work)| work)
    }

    /// Whether a prompt of this much work would get some of the `reserved` part of a step.
    fn lets_overtake(&self, rank: Rank, work: f64, reserved: f64) -> bool {
        if self.0.iter().any(|(other, _)| other.id.priority < rank.id.priority) {
            return false;
        }
        let peers = self.0.iter().filter(|(other, _)| other.id.priority == rank.id.priority);
        let shorter: f64 = peers.map(|&(_, other)| other).filter(|&other| other <= work).sum();
        shorter < reserved && self.ahead_of(rank).any(|longer| may_overtake(work, longer))
    }
}

impl Scheduler {
    /// Admits waiting sequences in order, while the cache can hold their prompts and those of the running ones.
    ///
    /// Once the prefills ahead of a prompt fill `budget`, it is admitted only if it is short enough to overtake them.
    pub(crate) fn admit(&mut self, budget: f64, schedule: &mut Schedule) {
        let max_running = self.config.max_sequences.min(self.config.max_step_tokens);
        let mut surplus: Vec<_> = self.running.ranks().filter(Rank::is_surplus).collect();
        let openings = max_running - self.running.len() + surplus.len();
        if openings == 0 || self.waiting.len() == 0 {
            return;
        }
        let mut lora_slots = LoraSlots::new(self);
        let mut needed: usize = self.running.sequences().map(|sequence| sequence.blocks_needed(&self.config)).sum();
        let prompts = self.running.ranks().map(|rank| (rank, self.sequence(rank.id).ready()));
        let prompts = prompts.filter(|(_, uncomputed)| uncomputed.len() > 1);
        let mut prefills = Prefills(prompts.map(|(rank, uncomputed)| (rank, self.config.work(uncomputed))).collect());
        let mut short_prompt_budget = budget / 2.0;
        // The first sequence that waits for memory.
        let mut blocked = None;

        let front = self.waiting.ranks().take(openings + MAX_PASSED_OVER + MAX_WITHOUT_SLOT);
        let candidates = front.filter(|rank| lora_slots.claim(self.waiting.get(rank.id).expect("the candidate waits")));
        'candidates: for rank in Vec::from_iter(candidates.take(openings + MAX_PASSED_OVER)) {
            let may_displace = |victim: &Rank| !rank.is_surplus() && *victim > rank;
            let is_full = self.running.len() == max_running;
            if is_full && !surplus.last().is_some_and(may_displace) {
                break;
            }
            // Blocks that a preemption has just freed are not for surplus sequences.
            if rank.is_surplus() && !schedule.preempted.is_empty() {
                break;
            }
            if blocked.is_some_and(|blocked| !self.may_pass(rank, blocked)) {
                continue;
            }
            let Some(cached) = self.blocks_to_reuse(rank.id) else { continue };
            let sequence = self.sequence(rank.id);
            let work = self.config.work(cached * self.config.block_size..sequence.tokens().len());
            let overtakes = prefills.ahead_of(rank).sum::<f64>() >= budget;
            let shares_steps = overtakes && work > short_prompt_budget;
            if shares_steps && !prefills.lets_overtake(rank, work, budget / 2.0) {
                continue;
            }

            let (_, mut sequence) = self.waiting.remove(rank.id).expect("the candidate waits");
            sequence.reuse(cached, &mut self.pool, &self.config);
            let new_blocks = sequence.blocks_needed(&self.config);
            // Until its turn comes, it takes only what is free.
            if (shares_steps || blocked.is_some()) && needed + new_blocks > self.pool.free() {
                self.put_back(rank, sequence);
                // Memory is then full, and looking up every further prompt at each step would cost much.
                if blocked.is_some() {
                    return;
                }
                continue;
            }
            needed += new_blocks;
            while self.running.len() == max_running || needed > self.pool.free() {
                let lacking = needed.saturating_sub(self.pool.free());
                let victim =
                    surplus.pop_if(|victim| may_displace(victim)).or_else(|| self.passer_in_the_way(rank, lacking));
                let Some(victim) = victim else {
                    let hit_blocks = self.put_back(rank, sequence);
                    // Once only later sequences may be in its way, no more of them start.
                    if lacking <= self.blocks_behind(rank) {
                        return;
                    }
                    // Those that pass must not evict its cached prefix.
                    needed = needed - new_blocks + hit_blocks;
                    blocked = Some(rank);
                    continue 'candidates;
                };
                needed -= self.sequence(victim.id).blocks_needed(&self.config);
                self.preempt(victim.id);
                schedule.preempted.push(victim.id);
            }
            if overtakes && !shares_steps {
                short_prompt_budget -= work;
            }
            prefills.0.push((rank, work));
            schedule.admitted.push((rank.id, cached * self.config.block_size));
            sequence.has_passed = blocked.is_some();
            self.running.insert(rank, sequence);
        }
    }

    /// The last of the sequences that passed a blocked one, if preempting them all is sure to free what `rank` is `lacking`.
    fn passer_in_the_way(&self, rank: Rank, lacking: usize) -> Option<Rank> {
        let is_passer = |other: &Rank| !rank.is_surplus() && *other > rank && self.sequence(other.id).has_passed;
        let passers = Vec::from_iter(self.running.ranks().filter(is_passer));
        let blocks = passers.iter().map(|other| self.sequence(other.id).own_blocks(&self.pool, &self.config)).sum();
        passers.last().copied().filter(|_| (1..=blocks).contains(&lacking))
    }

    /// Whether a sequence may take memory that is too little for a `blocked` one ahead of it.
    fn may_pass(&self, rank: Rank, blocked: Rank) -> bool {
        let [len, longer] = [rank, blocked].map(|rank| self.sequence(rank.id).tokens().len() as f64);
        !rank.is_surplus() && rank.id.priority == blocked.id.priority && may_overtake(len, longer)
    }

    /// At least as many blocks as the running sequences behind `rank` hold or need.
    fn blocks_behind(&self, rank: Rank) -> usize {
        let behind = self.running.ranks().filter(|other| *other > rank);
        behind.map(|other| self.config.blocks_for(self.sequence(other.id).tokens().len())).sum()
    }

    /// How many cached blocks a sequence can start from. `None` if it should wait for a running one to compute more.
    ///
    /// It waits for none that is less urgent, since that may get no share of a step.
    fn blocks_to_reuse(&mut self, id: SequenceId) -> Option<usize> {
        let Self { config, pool, running, waiting, .. } = self;
        let sequence = waiting.get(id).expect("the candidate waits");
        let cached = sequence.cached_blocks(usize::MAX, pool, config);
        if cached < sequence.reusable_blocks(config)
            && running.as_urgent_mut(id.priority).any(|other| sequence.wait_for(other, cached, config))
        {
            return None;
        }
        let limit = sequence.reuse_limit / config.block_size;
        Some(if limit < cached { sequence.cached_blocks(limit, pool, config) } else { cached })
    }
}
