//! A service's statistics, step by step and as metrics.

use std::ops::ControlFlow;

use prometheus::proto::MetricFamily;
use tokenmill_engine::{Control, Refusal};

use super::Service;
use crate::observe::{Recorder, StepRecord};

impl Service {
    /// Calls `subscriber` with the record of every step from now on, until it breaks.
    ///
    /// It runs on the engine's thread, so it must be quick and must neither block nor panic: send the record elsewhere.
    /// A step's record comes before its output does, so whoever has an answer has been given all of its records.
    pub fn on_step(
        &self,
        subscriber: impl FnMut(StepRecord) -> ControlFlow<()> + Send + 'static,
    ) -> Result<(), Refusal> {
        let recorder =
            |replica| Recorder::new(self.options.engine_index + replica, self.name().into(), self.options.draft_tokens);
        let mut recorders = Vec::from_iter((0..self.lifecycle().info().replicas).map(recorder));
        let mut subscriber = Some(subscriber);
        self.lifecycle().control(Control::Observe(Box::new(move |step| {
            subscriber
                .take_if(|call| recorders[step.replica].record(step).is_some_and(|record| call(record).is_break()));
        })))
    }

    pub fn metric_families(&self) -> prometheus::Result<Vec<MetricFamily>> {
        self.metrics.gather(&self.in_flight.adapters())
    }
}
