//! The engine's side of [`StepLoop`], which its thread calls.

use std::ops::Range;

use super::EngineCore;
use crate::loader::ModelRunner;
use crate::pause::{ALL, Observer, Pause, StepLoop};
use crate::queue::QueuePermit;
use crate::router::Load;
use crate::{Finish, Request, Sink};

pub struct Submitted {
    pub request: Request,
    pub sink: Box<dyn Sink>,
    pub permit: QueuePermit,
    /// Set if there are several replicas.
    pub load: Option<Load>,
    pub replica: usize,
}

impl Submitted {
    /// Settles which adapter it uses.
    fn begin(mut self, was_held: bool) -> Self {
        let replacement = self.request.group.take().and_then(|group| group.begin(was_held));
        self.request.adapter = replacement.or(self.request.adapter).map(|adapter| adapter.on_device(self.replica));
        self
    }
}

impl EngineCore {
    fn end_requests(&mut self, requests: Range<u64>, finish: &Finish) {
        let ids: Vec<_> = self.requests.range(requests).map(|(&id, _)| id).collect();
        for id in ids {
            self.end_request(id, finish);
        }
    }
}

impl StepLoop for EngineCore {
    type Request = Submitted;
    type Runner = ModelRunner;

    fn pause_state(&mut self) -> &mut Pause<Submitted> {
        &mut self.pause
    }

    fn observers(&mut self) -> &mut Vec<Observer> {
        &mut self.observers
    }

    fn has_runner(&self) -> bool {
        self.runner.is_some()
    }

    fn replace_runner(&mut self, runner: Option<ModelRunner>) {
        self.replace_runner(runner);
    }

    fn add(&mut self, id: u64, submitted: Submitted) {
        self.add_request(id, submitted.begin(false));
    }

    fn add_held(&mut self, id: u64, submitted: Submitted) {
        self.add_request(id, submitted.begin(true));
    }

    fn is_continuation(submitted: &Submitted) -> bool {
        submitted.request.is_continuation
    }

    fn abort_started(&mut self, requests: Range<u64>) {
        self.end_requests(requests, &Finish::Abort);
    }

    fn fail_started(&mut self, cause: String) {
        self.end_requests(ALL, &Finish::Error(cause));
    }

    fn is_idle(&self) -> bool {
        self.requests.is_empty() || self.pause.is_frozen()
    }

    fn has_background_work(&self) -> bool {
        !self.exports.is_empty()
    }

    fn finish_background_work(&mut self) {
        self.flush_exports();
    }

    fn step(&mut self) {
        if !self.is_idle() && self.ensure_runner() {
            self.advance();
        }
        self.free_drafts();
        self.report();
        // After the report, so that this step's tokens do not wait for these.
        self.advance_exports();
        if !self.pause.is_frozen() {
            self.encode_images();
        }
        if self.is_idle() {
            self.end_step();
            self.turn = None;
        }
    }
}
