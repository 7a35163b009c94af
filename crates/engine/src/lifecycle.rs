//! What a server does to any model, whatever the model computes.

use std::time::Duration;

use crate::driver::Driver;
use crate::pause::{ALL, Stepper};
use crate::{Engine, EngineInfo, PauseMode, Refusal, StepStats};

/// Each method is as [`Engine`]'s of that name.
pub trait Lifecycle: Send + Sync {
    fn info(&self) -> &EngineInfo;
    fn is_healthy(&self, patience: Duration) -> bool;
    fn check_room(&self) -> Result<(), Refusal>;
    fn is_asleep(&self) -> bool;
    fn halt(&self, mode: PauseMode) -> Result<(), Refusal>;
    fn sleep(&self, mode: PauseMode) -> Result<(), Refusal>;
    fn wake(&self) -> anyhow::Result<()>;
    fn control(&self, control: Control) -> Result<(), Refusal>;
}

/// An order that the model's thread carries out between two steps. Each is as [`Engine`]'s method of that name.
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

impl Lifecycle for Engine {
    fn info(&self) -> &EngineInfo {
        self.info()
    }

    fn is_healthy(&self, patience: Duration) -> bool {
        self.is_healthy(patience)
    }

    fn check_room(&self) -> Result<(), Refusal> {
        self.check_room()
    }

    fn is_asleep(&self) -> bool {
        self.is_asleep()
    }

    fn halt(&self, mode: PauseMode) -> Result<(), Refusal> {
        self.halt(mode)
    }

    fn sleep(&self, mode: PauseMode) -> Result<(), Refusal> {
        self.sleep(mode)
    }

    fn wake(&self) -> anyhow::Result<()> {
        self.wake()
    }

    fn control(&self, control: Control) -> Result<(), Refusal> {
        self.driver.control(control)
    }
}
