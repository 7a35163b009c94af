//! Holding new requests back, and with them perhaps the running ones.

use std::collections::BTreeMap;
use std::ops::Range;

use super::Core;
use crate::assembly::Parts;
use crate::handle::Ticket;
use crate::{Request, Sink};

/// What a pause does to the requests that were already taken.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum PauseMode {
    Abort,
    /// They run to their end.
    Wait,
    /// They stand still until the engine resumes.
    Keep,
}

/// A pause and a halt are alike, but each lasts until its own end.
#[derive(Default)]
pub(super) struct Pause {
    paused: Option<Stop>,
    halted: Option<Stop>,
    held: BTreeMap<u64, (Request, Box<dyn Sink>, Ticket)>,
}

type Call = Box<dyn FnOnce() + Send>;

#[derive(Default)]
struct Stop {
    frozen: bool,
    when_quiet: Vec<Call>,
}

impl Pause {
    pub fn asleep() -> Self {
        Self { halted: Some(Stop { frozen: true, ..Stop::default() }), ..Self::default() }
    }

    pub fn is_frozen(&self) -> bool {
        self.paused.iter().chain(&self.halted).any(|stop| stop.frozen)
    }

    fn holds(&self) -> bool {
        self.paused.is_some() || self.halted.is_some()
    }

    pub fn held(&self) -> usize {
        self.held.len()
    }
}

impl Core {
    pub fn take(&mut self, id: u64, request: Request, sink: Box<dyn Sink>, ticket: Ticket) {
        match self.pause.holds() {
            true => drop(self.pause.held.insert(id, (request, sink, ticket))),
            false => self.add(id, request, sink, ticket),
        }
    }

    pub fn pause(&mut self, mode: PauseMode, when_quiet: Call) {
        self.stop(|pause| &mut pause.paused, mode, when_quiet);
    }

    pub fn resume(&mut self) {
        self.go_on(|pause| &mut pause.paused);
    }

    pub fn halt(&mut self, mode: PauseMode, when_quiet: Call) {
        self.stop(|pause| &mut pause.halted, mode, when_quiet);
        // With no weights, requests that an earlier sleep kept cannot be waited for.
        self.pause.halted.get_or_insert_default().frozen |= self.parts.is_none();
    }

    /// Call it after a halt. From then on nothing runs, even if a pause that had frozen the requests ends.
    pub fn unload(&mut self) {
        self.pause.halted.get_or_insert_default().frozen = true;
        self.replace_parts(None);
    }

    /// `parts` are needed after an unload.
    pub fn wake(&mut self, parts: Option<Parts>) {
        if parts.is_some() {
            self.replace_parts(parts);
        }
        self.go_on(|pause| &mut pause.halted);
    }

    fn stop(&mut self, which: fn(&mut Pause) -> &mut Option<Stop>, mode: PauseMode, when_quiet: Call) {
        if mode == PauseMode::Abort {
            self.abort_started(0..u64::MAX);
        }
        let stop = which(&mut self.pause).get_or_insert_default();
        stop.frozen = mode == PauseMode::Keep;
        stop.when_quiet.push(when_quiet);
    }

    fn go_on(&mut self, which: fn(&mut Pause) -> &mut Option<Stop>) {
        *which(&mut self.pause) = None;
        if !self.pause.holds() {
            self.release(0..u64::MAX);
        }
    }

    pub fn release(&mut self, requests: Range<u64>) {
        let released: Vec<_> = self.pause.held.extract_if(requests, |_, _| true).collect();
        released.into_iter().for_each(|(id, (request, sink, ticket))| self.add(id, request, sink, ticket));
    }

    pub(super) fn announce_quiet(&mut self) {
        if self.is_idle() {
            let stops = self.pause.paused.iter_mut().chain(&mut self.pause.halted);
            stops.flat_map(|stop| stop.when_quiet.drain(..)).for_each(|call| call());
        }
    }
}
