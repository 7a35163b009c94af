//! Orders to a model's thread.

use crate::driver::Driver;
use crate::pause::{ALL, Stepper};
use crate::{PauseMode, Refusal, StepStats};

/// An order that the model's thread carries out between two steps. Each is as [`crate::Engine`]'s method of that name.
pub enum Control {
    Observe(Box<dyn FnMut(&StepStats) + Send>),
    Pause(PauseMode, Box<dyn FnOnce() + Send>),
    Resume,
    AbortAll,
    AbortRunning,
    FailAll(String),
}

impl<S: Stepper> Driver<S> {
    pub fn control(&self, control: Control) -> Result<(), Refusal> {
        self.send(|stepper| match control {
            Control::Observe(observer) => stepper.observers().push(observer),
            Control::Pause(mode, when_quiet) => stepper.pause(mode, when_quiet),
            Control::Resume => stepper.resume(),
            Control::AbortAll => stepper.abort(ALL),
            Control::AbortRunning => stepper.abort_started(ALL),
            Control::FailAll(cause) => stepper.fail_all(cause),
        })
    }
}
