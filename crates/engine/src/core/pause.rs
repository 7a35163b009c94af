//! Holding new requests back, and with them perhaps the running ones.

use std::collections::BTreeMap;
use std::ops::Range;

use super::Core;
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

#[derive(Default)]
pub(super) struct Pause {
    mode: Option<PauseMode>,
    held: BTreeMap<u64, (Request, Box<dyn Sink>, Ticket)>,
    when_quiet: Vec<Box<dyn FnOnce() + Send>>,
}

impl Pause {
    pub fn is_frozen(&self) -> bool {
        self.mode == Some(PauseMode::Keep)
    }

    pub fn held(&self) -> usize {
        self.held.len()
    }
}

impl Core {
    pub fn take(&mut self, id: u64, request: Request, sink: Box<dyn Sink>, ticket: Ticket) {
        match self.pause.mode {
            Some(_) => drop(self.pause.held.insert(id, (request, sink, ticket))),
            None => self.add(id, request, sink, ticket),
        }
    }

    pub fn pause(&mut self, mode: PauseMode, when_quiet: Box<dyn FnOnce() + Send>) {
        if mode == PauseMode::Abort {
            self.abort_started(0..u64::MAX);
        }
        self.pause.mode = Some(mode);
        self.pause.when_quiet.push(when_quiet);
    }

    pub fn resume(&mut self) {
        self.release(0..u64::MAX);
        self.pause = Pause::default();
    }

    pub(super) fn release(&mut self, requests: Range<u64>) {
        let released: Vec<_> = self.pause.held.extract_if(requests, |_, _| true).collect();
        released.into_iter().for_each(|(id, (request, sink, ticket))| self.add(id, request, sink, ticket));
    }

    pub(super) fn announce_quiet(&mut self) {
        if self.is_idle() {
            self.pause.when_quiet.drain(..).for_each(|call| call());
        }
    }
}
