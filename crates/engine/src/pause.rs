//! Holding new requests back, and with them perhaps the running ones.

use std::collections::BTreeMap;
use std::ops::Range;

use crate::StepStats;

pub const ALL: Range<u64> = 0..u64::MAX;

pub type Observer = Box<dyn FnMut(&StepStats) + Send>;
pub type Callback = Box<dyn FnOnce() + Send>;

/// What a pause does to the requests that were already taken.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum PauseMode {
    Abort,
    /// They run to their end.
    Wait,
    /// They are frozen until the engine resumes.
    Keep,
}

/// A pause and a halt both hold requests back. They are independent: `resume` ends the one, and `wake` the other.
pub struct Pause<R> {
    paused: Option<Hold>,
    halted: Option<Hold>,
    held: BTreeMap<u64, R>,
    /// Set once no resume can come, and true if no wake can either.
    closed: Option<bool>,
}

#[derive(Default)]
struct Hold {
    frozen: bool,
    on_idle: Vec<Callback>,
}

impl<R> Pause<R> {
    pub fn asleep() -> Self {
        let halted = Some(Hold { frozen: true, ..Hold::default() });
        Self { paused: None, halted, held: BTreeMap::new(), closed: None }
    }

    pub fn is_frozen(&self) -> bool {
        self.paused.iter().chain(&self.halted).any(|hold| hold.frozen)
    }

    fn holds(&self) -> bool {
        self.paused.is_some() || self.halted.is_some()
    }

    pub fn held(&self) -> usize {
        self.held.len()
    }
}

/// The state that a model's thread owns: its requests, and its runner while it is awake.
pub trait StepLoop: Send + Sized + 'static {
    type Request: Send + 'static;
    type Runner: Send + 'static;

    fn pause_state(&mut self) -> &mut Pause<Self::Request>;
    fn observers(&mut self) -> &mut Vec<Observer>;
    fn has_runner(&self) -> bool;
    /// Requests that have started compute everything again with the new runner.
    fn replace_runner(&mut self, runner: Option<Self::Runner>);
    fn add(&mut self, id: u64, request: Self::Request);
    /// Aborts the requests that were added, and not those that are held back.
    fn abort_started(&mut self, requests: Range<u64>);
    fn fail_started(&mut self, cause: String);
    fn is_idle(&self) -> bool;
    /// Runs one step unless idle, and then reports statistics and output.
    fn step(&mut self);

    /// Whether it needs steps now and then although it is idle.
    fn has_background_work(&self) -> bool {
        false
    }

    fn finish_background_work(&mut self) {}

    fn is_continuation(_request: &Self::Request) -> bool {
        false
    }

    /// As [`Self::add`], for a request that was held back.
    fn add_held(&mut self, id: u64, request: Self::Request) {
        self.add(id, request);
    }

    fn take(&mut self, id: u64, request: Self::Request) {
        if self.pause_state().holds() && !Self::is_continuation(&request) {
            self.pause_state().held.insert(id, request);
            if let Some(counts_halt) = self.pause_state().closed {
                self.abort_blocked(counts_halt);
            }
        } else {
            self.add(id, request);
        }
    }

    fn abort(&mut self, requests: Range<u64>) {
        self.release(requests.clone());
        self.abort_started(requests);
    }

    /// From now on, aborts the requests that only the end of a pause could finish, or with `counts_halt` that of a halt.
    fn abort_blocked(&mut self, counts_halt: bool) {
        let Pause { paused, halted, held, closed } = self.pause_state();
        *closed = Some(counts_halt);
        let holds = paused.iter().chain(halted.iter().filter(|_| counts_halt));
        match holds.map(|hold| hold.frozen).max() {
            Some(true) => self.abort(ALL),
            Some(false) => {
                for id in Vec::from_iter(held.keys().copied()) {
                    self.abort(id..id + 1);
                }
            }
            None => {}
        }
    }

    fn fail_all(&mut self, cause: String) {
        self.release(ALL);
        self.fail_started(cause);
    }

    fn pause(&mut self, mode: PauseMode, on_idle: Callback) {
        hold(self, |pause| &mut pause.paused, mode, on_idle);
    }

    fn resume(&mut self) {
        lift_hold(self, |pause| &mut pause.paused);
    }

    fn halt(&mut self, mode: PauseMode, on_idle: Callback) {
        hold(self, |pause| &mut pause.halted, mode, on_idle);
        // Without weights, requests that an earlier sleep kept can never finish, so freeze them rather than wait.
        let is_unloaded = !self.has_runner();
        self.pause_state().halted.get_or_insert_default().frozen |= is_unloaded;
    }

    /// Drops the runner, after a halt. Requests stay frozen until the wake, even if a pause ends first.
    fn unload(&mut self) {
        self.pause_state().halted.get_or_insert_default().frozen = true;
        self.replace_runner(None);
    }

    /// Ends a halt. After an unload, `runner` must be given.
    fn wake(&mut self, runner: Option<Self::Runner>) {
        if runner.is_some() {
            self.replace_runner(runner);
        }
        lift_hold(self, |pause| &mut pause.halted);
    }

    fn release(&mut self, requests: Range<u64>) {
        let released: Vec<_> = self.pause_state().held.extract_if(requests, |_, _| true).collect();
        for (id, request) in released {
            self.add_held(id, request);
        }
    }

    fn notify_idle(&mut self) {
        if self.is_idle() {
            let Pause { paused, halted, .. } = self.pause_state();
            for hold in paused.iter_mut().chain(halted) {
                for callback in hold.on_idle.drain(..) {
                    callback();
                }
            }
        }
    }
}

type HoldField<R> = fn(&mut Pause<R>) -> &mut Option<Hold>;

fn hold<S: StepLoop>(step_loop: &mut S, field: HoldField<S::Request>, mode: PauseMode, on_idle: Callback) {
    if mode == PauseMode::Abort {
        step_loop.abort_started(ALL);
    }
    let hold = field(step_loop.pause_state()).get_or_insert_default();
    hold.frozen = mode == PauseMode::Keep;
    hold.on_idle.push(on_idle);
}

fn lift_hold<S: StepLoop>(step_loop: &mut S, field: HoldField<S::Request>) {
    *field(step_loop.pause_state()) = None;
    if !step_loop.pause_state().holds() {
        step_loop.release(ALL);
    }
}
