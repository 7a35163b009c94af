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
pub struct Seat {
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
pub enum Move {
    Open,
    Wake,
    ParkIdle,
    /// To make room for that model.
    ParkFor(usize),
    /// It was opened, and there is no room to wake it.
    Shelve,
    /// It can never fit beside this much pinned memory.
    Refuse(usize),
}

#[derive(Debug, Default)]
pub struct Plan {
    pub moves: Vec<(usize, Move)>,
    /// When to plan again, even if nothing happens.
    pub again_at: Option<Instant>,
}

impl Seat {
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
    fn claim(&self) -> Option<Instant> {
        let own = (self.pinned || self.active > 0).then_some(self.last_used);
        self.wanted_since.or(own).filter(|_| self.phase == Phase::Parked && !self.told_to_sleep)
    }
}

struct Planner<'a> {
    seats: &'a mut [Seat],
    now: Instant,
    budget: usize,
    /// Memory that is promised to nobody: now, and once the models that are on their way out have gone.
    free: usize,
    freeing: usize,
    was_draining: Vec<bool>,
    plan: Plan,
}

/// Also puts each seat in the phase that its move begins.
pub fn plan(seats: &mut [Seat], budget: usize, now: Instant) -> Plan {
    let was_draining = seats.iter_mut().map(|seat| std::mem::take(&mut seat.draining)).collect();
    let mut planner = Planner { seats, now, budget, free: 0, freeing: 0, was_draining, plan: Plan::default() };
    planner.park_idle();
    planner.free = budget.saturating_sub(planner.bytes_of(Seat::holds_memory));
    planner.freeing = planner.bytes_of(|seat| seat.phase == Phase::Parking);
    planner.serve_claims();
    planner.place_fresh();
    planner.open();
    planner.plan
}

impl Planner<'_> {
    fn bytes_of(&self, chosen: impl Fn(&Seat) -> bool) -> usize {
        self.seats.iter().filter(|seat| chosen(seat)).map(|seat| seat.bytes).sum()
    }

    fn those(&self, chosen: impl Fn(&Seat) -> bool) -> Vec<usize> {
        (0..self.seats.len()).filter(|&index| chosen(&self.seats[index])).collect()
    }

    fn begin(&mut self, index: usize, next: Move) {
        let seat = &mut self.seats[index];
        seat.phase = match next {
            Move::Open => Phase::Opening,
            Move::Wake => Phase::Waking,
            Move::ParkIdle | Move::ParkFor(_) => Phase::Parking,
            Move::Shelve => Phase::Parked,
            Move::Refuse(_) => Phase::Failed,
        };
        seat.fresh &= next != Move::Shelve;
        self.free -= if next == Move::Wake { seat.bytes } else { 0 };
        self.plan.moves.push((index, next));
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
        let is_idle = |seat: &Seat| seat.phase == Phase::Awake && seat.active == 0 && seat.wanted_since.is_none();
        for index in self.those(|seat| is_idle(seat) && !seat.pinned) {
            let Seat { last_used, standby_after, .. } = self.seats[index];
            if standby_after.is_some_and(|wait| self.has_passed(last_used, wait)) {
                self.begin(index, Move::ParkIdle);
            }
        }
    }

    /// The oldest claim goes first, so that no model starves.
    fn serve_claims(&mut self) {
        let mut claims: Vec<_> =
            self.seats.iter().enumerate().filter_map(|(index, seat)| Some((seat.claim()?, index))).collect();
        claims.sort();
        for (since, index) in claims {
            let pinned = self.bytes_of(|seat| seat.pinned && seat.holds_memory() && !seat.told_to_sleep);
            match self.seats[index].bytes {
                bytes if bytes + pinned > self.budget => self.begin(index, Move::Refuse(pinned)),
                bytes if bytes <= self.free => self.begin(index, Move::Wake),
                _ => self.make_room(index, since),
            }
        }
    }

    fn make_room(&mut self, claimant: usize, since: Instant) {
        let (bytes, insists) = (self.seats[claimant].bytes, self.has_passed(since, DRAIN_AFTER));
        let may_go = |seat: &Seat| seat.phase == Phase::Awake && !seat.pinned && !seat.draining;
        let mut victims = self.those(|seat| may_go(seat) && (insists || seat.active == 0));
        victims.sort_by_key(|&at| (self.seats[at].active > 0, !self.was_draining[at], self.seats[at].last_used));
        let within_reach = self.free + self.freeing + victims.iter().map(|&at| self.seats[at].bytes).sum::<usize>();
        if within_reach < bytes && !insists {
            return;
        }
        let mut victims = victims.into_iter();
        while let Some(victim) = (self.free + self.freeing < bytes).then(|| victims.next()).flatten() {
            self.freeing += self.seats[victim].bytes;
            match self.seats[victim].active {
                0 => self.begin(victim, Move::ParkFor(claimant)),
                _ => self.seats[victim].draining = true,
            }
        }
        // The chosen ones may be in the middle of long answers, so with each further wait another may get there first.
        for (victim, waits) in victims.zip(2..) {
            let waits_for_busy = self.seats.iter().any(|seat| seat.draining);
            self.seats[victim].draining = waits_for_busy && self.has_passed(since, DRAIN_AFTER * waits);
        }
        self.free = self.free.saturating_sub(bytes.saturating_sub(self.freeing));
        self.freeing = self.freeing.saturating_sub(bytes);
    }

    /// A model that nobody has asked for takes only memory that is free.
    fn place_fresh(&mut self) {
        for index in self.those(|seat| seat.phase == Phase::Parked && seat.fresh && seat.claim().is_none()) {
            let fits = self.seats[index].bytes <= self.free && !self.seats[index].told_to_sleep;
            self.begin(index, if fits { Move::Wake } else { Move::Shelve });
        }
    }

    /// Those that are asked for at once, and the others one at a time, the pinned first.
    fn open(&mut self) {
        for index in self.those(|seat| seat.phase == Phase::Unopened && seat.wanted_since.is_some()) {
            self.begin(index, Move::Open);
        }
        let is_loading = |seat: &Seat| seat.phase == Phase::Opening || (seat.phase == Phase::Waking && seat.fresh);
        let next =
            self.those(|seat| seat.phase == Phase::Unopened).into_iter().min_by_key(|&at| !self.seats[at].pinned);
        if let Some(index) = next.filter(|_| !self.seats.iter().any(is_loading)) {
            self.begin(index, Move::Open);
        }
    }
}

#[cfg(test)]
mod tests;
