//! Which waiting sequences begin to run.

use crate::adapters::LoraSlots;
use crate::fairness::Rank;
use crate::{Schedule, Scheduler, Sequence, SequenceId};

/// How many waiting sequences one step may pass over.
const MAX_PASSED_OVER: usize = 64;

impl Scheduler {
    /// Admits waiting sequences in order, while the cache can hold their prompts and those of the running ones.
    ///
    /// Once the running prefills fill `budget`, only short prompts are admitted, so they need not wait for long ones.
    pub(crate) fn admit(&mut self, budget: f64, schedule: &mut Schedule) {
        let max_running = self.config.max_sequences.min(self.config.max_step_tokens);
        let mut surplus: Vec<_> = self.running.ranks().filter(Rank::is_surplus).collect();
        let openings = max_running - self.running.len() + surplus.len();
        if openings == 0 || self.waiting.len() == 0 {
            return;
        }
        let mut lora_slots = LoraSlots::new(self);
        let mut needed: usize = self.running.sequences().map(|sequence| sequence.blocks_needed(&self.config)).sum();
        let prompts = self.running.sequences().map(Sequence::ready).filter(|uncomputed| uncomputed.len() > 1);
        let mut backlog: f64 = prompts.map(|uncomputed| self.config.work(uncomputed)).sum();
        let mut short_prompt_budget = budget / 2.0;

        for rank in Vec::from_iter(self.waiting.ranks().take(openings + MAX_PASSED_OVER)) {
            let may_displace = |victim: &Rank| !rank.is_surplus() && *victim > rank;
            let is_full = self.running.len() == max_running;
            if is_full && !surplus.last().is_some_and(may_displace) {
                break;
            }
            // Blocks that a preemption has just freed are not for surplus sequences.
            if rank.is_surplus() && !schedule.preempted.is_empty() {
                break;
            }
            let sequence = self.waiting.get(rank.id).expect("the candidate waits");
            if !lora_slots.claim(sequence) {
                continue;
            }
            let Some(cached) = self.blocks_to_reuse(rank.id) else { continue };
            let sequence = self.sequence(rank.id);
            let work = self.config.work(cached * self.config.block_size..sequence.tokens().len());
            if backlog >= budget && work > short_prompt_budget {
                continue;
            }

            let (_, mut sequence) = self.waiting.remove(rank.id).expect("the candidate waits");
            sequence.reuse(cached, &mut self.pool, &self.config);
            needed += sequence.blocks_needed(&self.config);
            while self.running.len() == max_running || needed > self.pool.free() {
                let Some(victim) = surplus.pop_if(|victim| may_displace(victim)) else {
                    sequence.release(&mut self.pool, &self.config);
                    self.waiting.insert(rank, sequence);
                    return;
                };
                needed -= self.sequence(victim.id).blocks_needed(&self.config);
                self.preempt(victim.id);
                schedule.preempted.push(victim.id);
            }
            if backlog >= budget {
                short_prompt_budget -= work;
            }
            backlog += work;
            schedule.admitted.push((rank.id, cached * self.config.block_size));
            self.running.insert(rank, sequence);
        }
    }

    /// How many cached blocks a sequence can start from. `None` if it should wait for a running one to compute more.
    fn blocks_to_reuse(&mut self, id: SequenceId) -> Option<usize> {
        let Self { config, pool, running, waiting, .. } = self;
        let sequence = waiting.get(id).expect("the candidate waits");
        let cached = sequence.cached_blocks(usize::MAX, pool, config);
        if cached < sequence.reusable_blocks(config)
            && running.sequences_mut().any(|other| sequence.wait_for(other, cached, config))
        {
            return None;
        }
        let limit = sequence.reuse_limit / config.block_size;
        Some(if limit < cached { sequence.cached_blocks(limit, pool, config) } else { cached })
    }
}
