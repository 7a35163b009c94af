//! How much prefill work a step may take on, learnt from how long steps take. It affects timing and never results.

use std::time::Duration;

use crate::shared::SharedModel;

/// Streams and cancellations wait about this long for another request's prompt.
const STEP_SECONDS: f64 = 0.2;
/// Below this many tokens a step is mostly spent reading weights.
const MIN_WORK: f64 = 32.0;
/// How many times longer a step may be while no other request waits for it.
const MAX_STRETCH: f64 = 4.0;
/// A guess for the first step, in multiply-adds a second on each thread.
const FIRST_RATE: f64 = 60e9;

pub struct StepBudget {
    work_per_second: f64,
    /// Up to this many tokens, a longer step computes each of them faster.
    efficient_work: f64,
}

impl StepBudget {
    pub fn new(model: &SharedModel, threads: usize) -> Self {
        Self {
            work_per_second: FIRST_RATE * threads as f64 / model.spec.token_multiplies(),
            efficient_work: model.devices.serving.efficient_step_tokens() as f64,
        }
    }

    pub fn work(&self) -> f64 {
        (self.work_per_second * STEP_SECONDS).max(MIN_WORK)
    }

    /// For a request that has the device to itself.
    pub fn work_alone(&self) -> f64 {
        self.efficient_work.min(MAX_STRETCH * STEP_SECONDS * self.work_per_second).max(self.work())
    }

    pub fn record(&mut self, prefill_work: f64, total_work: f64, took: Duration) {
        // Skip steps with little prefill: memory bandwidth limits those, not arithmetic.
        if prefill_work >= self.work() / 4.0 {
            self.work_per_second = self.work_per_second.midpoint(total_work / took.as_secs_f64().max(1e-6));
        }
    }
}
