//! Commands to a model's thread.

use crate::driver::Driver;
use crate::pause::{ALL, StepLoop};
use crate::{PauseMode, Refusal, StepStats};

/// A command that the model's thread carries out between two steps.
pub enum Control {
    /// Calls the observer on that thread after every step, before the step's output is flushed.
    Observe(Box<dyn FnMut(&StepStats) + Send>),
    /// Holds later requests in the queue. The callback runs once nothing does, or is dropped by an earlier resume.
    Pause(PauseMode, Box<dyn FnOnce() + Send>),
    Resume,
    /// Ends every request submitted so far with [`crate::Finish::Abort`].
    AbortAll,
    /// As [`Self::AbortAll`], but spares the requests that a pause or a sleep holds back.
    AbortRunning,
    /// For a shutdown. Aborts the requests that wait, now or later, for a resume, or with `counts_sleep` for a wake.
    AbortBlocked {
        counts_sleep: bool,
    },
    /// Ends every request submitted so far with [`crate::Finish::Error`].
    FailAll(String),
}

impl<S: StepLoop> Driver<S> {
    pub fn control(&self, control: Control) -> Result<(), Refusal> {
        self.send(|step_loop| match control {
            Control::Observe(observer) => step_loop.observers().push(observer),
            Control::Pause(mode, on_idle) => step_loop.pause(mode, on_idle),
            Control::Resume => step_loop.resume(),
            Control::AbortAll => step_loop.abort(ALL),
            Control::AbortRunning => step_loop.abort_started(ALL),
            Control::AbortBlocked { counts_sleep } => step_loop.abort_blocked(counts_sleep),
            Control::FailAll(cause) => step_loop.fail_all(cause),
        })
    }
}
