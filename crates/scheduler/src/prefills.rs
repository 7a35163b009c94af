//! Which prompts may overtake others.

use crate::Scheduler;
use crate::fairness::Rank;

/// Whether a job with so much `work` left may share its time with a `longer` one ahead of it.
///
/// At half the length it would gain nothing, since it runs at half the speed.
pub fn may_overtake(work: f64, longer: f64) -> bool {
    4.0 * work <= longer
}

struct Prefill {
    rank: Rank,
    work: f64,
    /// Of all its batch's leaders, running or waiting. Another batch's prompt would wait for them all.
    batch_work: f64,
}

/// The running sequences that have a prompt to compute.
pub(crate) struct Prefills(Vec<Prefill>);

impl Prefills {
    pub fn running(scheduler: &Scheduler) -> Self {
        let mut prefills = Self(Vec::new());
        for rank in scheduler.running.ranks() {
            let ready = scheduler.sequence(rank.id).ready();
            if ready.len() > 1 {
                prefills.add(scheduler, rank, scheduler.config.work(ready));
            }
        }
        prefills
    }

    pub fn add(&mut self, scheduler: &Scheduler, rank: Rank, work: f64) {
        let sibling = self.0.iter().rfind(|other| other.rank.id.batch == rank.id.batch);
        let batch_work = sibling.map_or_else(|| scheduler.leaders_work(rank.id.batch), |other| other.batch_work);
        self.0.push(Prefill { rank, work, batch_work });
    }

    /// Only those ahead count, or a stream of short prompts that overtook a sequence could keep it waiting for ever.
    fn ahead_of(&self, rank: Rank) -> impl Iterator<Item = &Prefill> {
        self.0.iter().filter(move |other| other.rank < rank)
    }

    pub fn work_ahead_of(&self, rank: Rank) -> f64 {
        self.ahead_of(rank).map(|other| other.work).sum()
    }

    /// Whether a prompt is much shorter than what it waits for, and as urgent as any.
    pub fn lets_overtake(&self, rank: Rank, work: f64) -> bool {
        let wait = |other: &Prefill| if other.rank.id.batch == rank.id.batch { other.work } else { other.batch_work };
        self.0.iter().all(|other| other.rank.id.priority >= rank.id.priority)
            && self.ahead_of(rank).any(|other| may_overtake(work, wait(other)))
    }

    /// Whether it would also get some of the `reserved` part of a step, which goes to the shortest first.
    pub fn has_share_for(&self, rank: Rank, work: f64, reserved: f64) -> bool {
        let is_shorter = |other: &&Prefill| other.work <= work && other.rank.id.priority == rank.id.priority;
        let shorter = self.0.iter().filter(is_shorter);
        let served = shorter.filter(|other| other.work <= reserved || self.lets_overtake(other.rank, other.work));
        self.lets_overtake(rank, work) && served.map(|other| other.work).sum::<f64>() < reserved
    }
}
