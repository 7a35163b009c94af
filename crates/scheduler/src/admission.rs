//! Which waiting sequences begin to run.

use crate::adapters::LoraSlots;
use crate::fairness::Rank;
use crate::prefills::{Prefills, may_overtake};
use crate::{Schedule, Scheduler, SequenceId};

/// How many waiting sequences one step may pass over.
const MAX_PASSED_OVER: usize = 64;
/// How many more it may pass over since they wait for an adapter's slot, which is quick to see.
const MAX_WITHOUT_SLOT: usize = 4096;
/// A preempted sequence waits until each one ahead could grow by an eighth of its length. More would leave memory idle.
const HEADROOM_DIVISOR: usize = 8;
const MAX_HEADROOM_TOKENS: usize = 128;

/// One step's round of admission.
struct Round {
    max_running: usize,
    /// The running sequences that a leader may displace, by rank.
    surplus: Vec<Rank>,
    /// The blocks that the running sequences still need, and the cached prefix of one that is `blocked`.
    needed: usize,
    /// The first sequence that waits for memory.
    blocked: Option<Rank>,
    prefills: Prefills,
    /// What is left of the step's half for prompts that it can finish.
    short_prompt_budget: f64,
}

impl Round {
    /// The last surplus sequence, if `rank` may displace it.
    fn victim_of(&self, rank: Rank) -> Option<Rank> {
        self.surplus.last().copied().filter(|victim| !rank.is_surplus() && *victim > rank)
    }
}

enum Verdict {
    Runs,
    Waits,
    /// It waits, and so do all behind it.
    EndsRound,
}

impl Scheduler {
    /// Admits waiting sequences in order, while the cache can hold their prompts and those of the running ones.
    pub(crate) fn admit(&mut self, budget: f64, schedule: &mut Schedule) {
        let max_running = self.config.max_sequences.min(self.config.max_step_tokens);
        let surplus: Vec<_> = self.running.ranks().filter(Rank::is_surplus).collect();
        let openings = max_running - self.running.len() + surplus.len();
        if openings == 0 || self.waiting.len() == 0 {
            return;
        }
        let mut round = Round {
            max_running,
            surplus,
            needed: self.running.sequences().map(|sequence| sequence.blocks_needed(&self.config)).sum(),
            blocked: None,
            prefills: Prefills::running(self),
            short_prompt_budget: budget / 2.0,
        };
        let mut lora_slots = LoraSlots::new(self);
        let front = self.waiting.ranks().take(openings + MAX_PASSED_OVER + MAX_WITHOUT_SLOT);
        let candidates = front.filter(|rank| lora_slots.claim(self.waiting.get(rank.id).expect("the candidate waits")));
        for rank in Vec::from_iter(candidates.take(openings + MAX_PASSED_OVER)) {
            let has_slot = self.running.len() < max_running || round.victim_of(rank).is_some();
            // Blocks that a preemption has just freed are not for surplus sequences.
            if !has_slot || rank.is_surplus() && !schedule.preempted.is_empty() {
                return;
            }
            if let Verdict::EndsRound = self.consider(rank, budget, &mut round, schedule) {
                return;
            }
        }
    }

    /// Once the prefills ahead of a prompt fill `budget`, it is admitted only if it is short enough to overtake them.
    fn consider(&mut self, rank: Rank, budget: f64, round: &mut Round, schedule: &mut Schedule) -> Verdict {
        if round.blocked.is_some_and(|blocked| !self.may_pass(rank, blocked)) {
            return Verdict::Waits;
        }
        let Some(cached) = self.blocks_to_reuse(rank.id) else { return Verdict::Waits };
        let cached_tokens = cached * self.config.block_size;
        let work = self.config.work(cached_tokens..self.sequence(rank.id).tokens().len());
        let overtakes = round.prefills.work_ahead_of(rank) >= budget;
        let shares_steps = overtakes && work > round.short_prompt_budget;
        if shares_steps && !round.prefills.has_share_for(rank, work, budget / 2.0) {
            return Verdict::Waits;
        }
        let verdict = self.start(rank, cached, shares_steps || round.blocked.is_some(), round, schedule);
        if let Verdict::Runs = verdict {
            if overtakes && !shares_steps {
                round.short_prompt_budget -= work;
            }
            round.prefills.add(self, rank, work);
            schedule.admitted.push((rank.id, cached_tokens));
        }
        verdict
    }

    /// Finds memory for a sequence, and runs it from its `cached` blocks. If it `is_early`, it preempts none for memory.
    fn start(
        &mut self,
        rank: Rank,
        cached: usize,
        is_early: bool,
        round: &mut Round,
        schedule: &mut Schedule,
    ) -> Verdict {
        let headroom = self.headroom(rank);
        let (_, mut sequence) = self.waiting.remove(rank.id).expect("the candidate waits");
        sequence.reuse(cached, &mut self.pool, &self.config);
        let new_blocks = sequence.blocks_needed(&self.config);
        let lacking =
            |this: &Self, round: &Round| (round.needed + new_blocks + headroom).saturating_sub(this.pool.free());
        if is_early && lacking(self, round) > 0 {
            self.put_back(rank, sequence);
            // Memory is then full, and looking up every further prompt at each step would cost much.
            return if round.blocked.is_some() { Verdict::EndsRound } else { Verdict::Waits };
        }
        while let lacking = lacking(self, round)
            && (lacking > 0 || self.running.len() == round.max_running)
        {
            let Some(victim) = round.victim_of(rank).or_else(|| self.passer_in_the_way(rank, lacking)) else {
                // Those that pass must not evict its cached prefix.
                round.needed += self.put_back(rank, sequence);
                round.blocked = Some(rank);
                // Once only later sequences may be in its way, no more of them start.
                return if lacking <= self.blocks_behind(rank) { Verdict::EndsRound } else { Verdict::Waits };
            };
            round.surplus.pop_if(|last| *last == victim);
            round.needed -= self.sequence(victim.id).blocks_needed(&self.config);
            self.preempt(victim.id);
            schedule.preempted.push(victim.id);
        }
        round.needed += new_blocks;
        sequence.has_passed = round.blocked.is_some();
        self.running.insert(rank, sequence);
        Verdict::Runs
    }

    /// The blocks that a preempted sequence leaves for those ahead to grow into, or they would soon preempt it again.
    fn headroom(&self, rank: Rank) -> usize {
        let sequence = self.sequence(rank.id);
        if !sequence.was_preempted {
            return 0;
        }
        let tokens = (sequence.tokens().len() / HEADROOM_DIVISOR).min(MAX_HEADROOM_TOKENS);
        let full_groups = self.config.windows.iter().filter(|window| window.is_none()).count();
        let ahead = self.running.ranks().take_while(|other| *other < rank).count();
        (ahead * full_groups * tokens / self.config.block_size).saturating_sub(self.blocks_behind(rank))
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
