//! Which models to open, wake and park. It has no clock, no lock and no I/O.

use std::time::{Duration, Instant};

/// How long a request waits for some model to fall idle, before a busy one is made to.
const DRAIN_AFTER: Duration = Duration::from_secs(1);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Phase {
    Unopened,
    /// Downloading, and reading all but the weights.
    Opening,
    Parked,
    Waking,
    Awake,
    Parking,
    Failed,
}

/// What the plan needs to know of a model.
#[derive(Clone, Debug)]
pub struct ModelStatus {
    pub phase: Phase,
    /// The memory that it may take while awake. Known once it is open.
    pub bytes: usize,
    pub pinned: bool,
    pub standby_after: Option<Duration>,
    /// Requests that it has taken and not finished.
    pub active: usize,
    pub last_used: Instant,
    /// When the oldest request that waits for it came.
    pub wanted_since: Option<Instant>,
    /// It was opened and has been neither ready nor on standby since.
    pub fresh: bool,
    /// It was told to sleep, and no request may wake it.
    pub told_to_sleep: bool,
    /// It takes no new requests, since its memory is needed.
    pub draining: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Action {
    Open,
    Wake,
    ParkIdle,
    /// To free memory for that model.
    ParkFor(usize),
    /// It was opened, and there is no free memory to wake it.
    StayParked,
    /// It can never fit beside this much pinned memory.
    Refuse(usize),
}

#[derive(Debug, Default)]
pub struct Plan {
    pub actions: Vec<(usize, Action)>,
    /// When to plan again, even if nothing happens.
    pub again_at: Option<Instant>,
}

impl ModelStatus {
    pub fn new(pinned: bool, standby_after: Option<Duration>, now: Instant) -> Self {
        Self {
            phase: Phase::Unopened,
            bytes: 0,
            pinned,
            standby_after,
            active: 0,
            last_used: now,
            wanted_since: None,
            fresh: false,
            told_to_sleep: false,
            draining: false,
        }
    }

    pub fn holds_memory(&self) -> bool {
        matches!(self.phase, Phase::Waking | Phase::Awake | Phase::Parking)
    }

    /// Since when a parked model should be awake. Requests that a sleep kept count too.
    fn needed_since(&self) -> Option<Instant> {
        let own = (self.pinned || self.active > 0).then_some(self.last_used);
        self.wanted_since.or(own).filter(|_| self.phase == Phase::Parked && !self.told_to_sleep)
    }
}

struct Planner<'a> {
    statuses: &'a mut [ModelStatus],
    now: Instant,
    budget: usize,
    /// Memory that is promised to nobody: now, and once the models that are on their way out have gone.
    free: usize,
    freeing: usize,
    was_draining: Vec<bool>,
    plan: Plan,
}

/// Also puts each model in the phase that its action begins.
pub fn plan(statuses: &mut [ModelStatus], budget: usize, now: Instant) -> Plan {
    let was_draining = statuses.iter_mut().map(|status| std::mem::take(&mut status.draining)).collect();
    let mut planner = Planner { statuses, now, budget, free: 0, freeing: 0, was_draining, plan: Plan::default() };
    planner.park_idle();
    planner.free = budget.saturating_sub(planner.bytes_of(ModelStatus::holds_memory));
    planner.freeing = planner.bytes_of(|status| status.phase == Phase::Parking);
    planner.wake_needed();
    planner.place_fresh();
    planner.open();
    planner.plan
}

impl Planner<'_> {
    fn bytes_of(&self, chosen: impl Fn(&ModelStatus) -> bool) -> usize {
        self.statuses.iter().filter(|status| chosen(status)).map(|status| status.bytes).sum()
    }

    fn those(&self, chosen: impl Fn(&ModelStatus) -> bool) -> Vec<usize> {
        (0..self.statuses.len()).filter(|&index| chosen(&self.statuses[index])).collect()
    }

    fn begin(&mut self, index: usize, next: Action) {
        let status = &mut self.statuses[index];
        status.phase = match next {
            Action::Open => Phase::Opening,
            Action::Wake => Phase::Waking,
            Action::ParkIdle | Action::ParkFor(_) => Phase::Parking,
            Action::StayParked => Phase::Parked,
            Action::Refuse(_) => Phase::Failed,
        };
        status.fresh &= next != Action::StayParked;
        self.free -= if next == Action::Wake { status.bytes } else { 0 };
        self.plan.actions.push((index, next));
    }

    /// Asks to plan again then, if `wait` has not passed `since`.
    fn has_passed(&mut self, since: Instant, wait: Duration) -> bool {
        let Some(end) = since.checked_add(wait) else { return false };
        if end > self.now {
            self.plan.again_at = Some(self.plan.again_at.map_or(end, |at| at.min(end)));
        }
        end <= self.now
    }

    fn park_idle(&mut self) {
        let is_idle =
            |status: &ModelStatus| status.phase == Phase::Awake && status.active == 0 && status.wanted_since.is_none();
        for index in self.those(|status| is_idle(status) && !status.pinned) {
            let ModelStatus { last_used, standby_after, .. } = self.statuses[index];
            if standby_after.is_some_and(|wait| self.has_passed(last_used, wait)) {
                self.begin(index, Action::ParkIdle);
            }
        }
    }

    /// The model that has been needed longest goes first, so that no model starves.
    fn wake_needed(&mut self) {
        let mut needed: Vec<_> = self
            .statuses
            .iter()
            .enumerate()
            .filter_map(|(index, status)| Some((status.needed_since()?, index)))
            .collect();
        needed.sort();
        for (since, index) in needed {
            let pinned = self.bytes_of(|status| status.pinned && status.holds_memory() && !status.told_to_sleep);
            match self.statuses[index].bytes {
                bytes if bytes + pinned > self.budget => self.begin(index, Action::Refuse(pinned)),
                bytes if bytes <= self.free => self.begin(index, Action::Wake),
                _ => self.evict_for(index, since),
            }
        }
    }

    fn evict_for(&mut self, needed: usize, since: Instant) {
        let bytes = self.statuses[needed].bytes;
        let insists = self.has_passed(since, DRAIN_AFTER);
        let may_go = |status: &ModelStatus| status.phase == Phase::Awake && !status.pinned && !status.draining;
        let mut victims = self.those(|status| may_go(status) && (insists || status.active == 0));
        victims.sort_by_key(|&at| (self.statuses[at].active > 0, !self.was_draining[at], self.statuses[at].last_used));
        let missing = bytes.saturating_sub(self.free + self.freeing);
        let chosen = match self.enough_of(&victims, missing) {
            Some(chosen) => chosen,
            // Others are still waking or leaving. It only keeps the free memory from later models.
            None if insists => Vec::new(),
            None => return,
        };
        for &victim in &chosen {
            self.freeing += self.statuses[victim].bytes;
            match self.statuses[victim].active {
                0 => self.begin(victim, Action::ParkFor(needed)),
                _ => self.statuses[victim].draining = true,
            }
        }
        self.drain_alternatives(victims, chosen, missing, since);
        self.free = self.free.saturating_sub(bytes.saturating_sub(self.freeing));
        self.freeing = self.freeing.saturating_sub(bytes);
    }

    /// The first of `victims` that together free `missing`, without those that a later one makes unnecessary.
    fn enough_of(&self, victims: &[usize], missing: usize) -> Option<Vec<usize>> {
        let all: usize = victims.iter().map(|&at| self.statuses[at].bytes).sum();
        let mut surplus = all.checked_sub(missing)?;
        let mut chosen = Vec::new();
        for &victim in victims.iter().rev() {
            match surplus.checked_sub(self.statuses[victim].bytes) {
                Some(rest) => surplus = rest,
                None => chosen.insert(0, victim),
            }
        }
        Some(chosen)
    }

    /// The chosen victims may be in long answers. After each further wait, drains others that could take the place of one.
    fn drain_alternatives(&mut self, mut victims: Vec<usize>, mut chosen: Vec<usize>, missing: usize, since: Instant) {
        for waits in 2.. {
            let without = |&busy: &usize| {
                let others = Vec::from_iter(victims.iter().copied().filter(|&at| at != busy));
                Some((self.enough_of(&others, missing)?, others))
            };
            let alternative = chosen.iter().filter(|&&at| self.statuses[at].active > 0).find_map(without);
            let Some(alternative) = alternative.filter(|_| self.has_passed(since, DRAIN_AFTER * waits)) else { return };
            (chosen, victims) = alternative;
            for &victim in &chosen {
                self.statuses[victim].draining = self.statuses[victim].phase == Phase::Awake;
            }
        }
    }

    /// A model that nobody has asked for takes only memory that is free.
    fn place_fresh(&mut self) {
        for index in
            self.those(|status| status.phase == Phase::Parked && status.fresh && status.needed_since().is_none())
        {
            let fits = self.statuses[index].bytes <= self.free && !self.statuses[index].told_to_sleep;
            self.begin(index, if fits { Action::Wake } else { Action::StayParked });
        }
    }

    /// Opens requested models at once. The others open one at a time, the pinned ones first.
    fn open(&mut self) {
        for index in self.those(|status| status.phase == Phase::Unopened && status.wanted_since.is_some()) {
            self.begin(index, Action::Open);
        }
        let is_loading =
            |status: &ModelStatus| status.phase == Phase::Opening || (status.phase == Phase::Waking && status.fresh);
        let next = self
            .those(|status| status.phase == Phase::Unopened)
            .into_iter()
            .min_by_key(|&at| !self.statuses[at].pinned);
        if let Some(index) = next.filter(|_| !self.statuses.iter().any(is_loading)) {
            self.begin(index, Action::Open);
        }
    }
}

#[cfg(test)]
mod tests;
