//! What a server does to any model, whatever the model computes.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use tokenmill_common::lock;

use crate::handle::Replica;
use crate::{Control, Engine, EngineInfo, PauseMode, Refusal, StepStats};

pub trait Lifecycle: Send + Sync {
    fn info(&self) -> &EngineInfo;
    /// Whether its thread lives, has its device, and has not spent longer than `timeout` on one step.
    fn is_healthy(&self, timeout: Duration) -> bool;
    /// Fails if the queue would now refuse even the shortest request, which is then not worth preparing.
    fn check_capacity(&self) -> Result<(), Refusal>;
    /// Whether it has given up its memory. This waits for any sleep, wake or update to end.
    fn is_asleep(&self) -> bool;
    /// Holds later requests in the queue until [`Self::wake`], and returns once nothing runs. All memory stays.
    fn halt(&self, mode: PauseMode) -> Result<(), Refusal>;
    /// As [`Self::halt`], and then gives up the weights, the KV cache and all buffers. Adapters stay valid.
    ///
    /// Requests that are kept compute their tokens again after the wake, to the same bits.
    fn sleep(&self, mode: PauseMode) -> Result<(), Refusal>;
    /// Ends a halt or a sleep, but not a pause. If it fails, the model stays as it was.
    fn wake(&self) -> anyhow::Result<()>;
    fn control(&self, control: Control) -> Result<(), Refusal>;
}

impl Lifecycle for Engine {
    fn info(&self) -> &EngineInfo {
        self.info()
    }

    fn is_healthy(&self, timeout: Duration) -> bool {
        let is_healthy = |replica: &Replica| {
            replica.loader.target.devices.serving.check().is_ok() && replica.driver.is_healthy(timeout)
        };
        self.replicas.iter().all(is_healthy)
    }

    fn check_capacity(&self) -> Result<(), Refusal> {
        self.queue().check_capacity(&self.info.limits)
    }

    fn is_asleep(&self) -> bool {
        self.replicas.iter().any(|replica| !*replica.driver.is_loaded())
    }

    fn halt(&self, mode: PauseMode) -> Result<(), Refusal> {
        self.at_once(|replica| replica.driver.halt(mode))
    }

    fn sleep(&self, mode: PauseMode) -> Result<(), Refusal> {
        self.at_once(|Replica { driver, loader }| {
            driver.sleep(mode, || {
                loader.release();
                driver.trim_heap(loader.trim_heap, &loader.target.devices.cpu.machine)
            })
        })?;
        self.router.forget_prefixes();
        Ok(())
    }

    fn wake(&self) -> anyhow::Result<()> {
        let woken = self.at_once(|replica| replica.driver.wake(|| replica.loader.build()));
        if woken.is_err() && self.replicas.len() > 1 {
            self.sleep(PauseMode::Keep)?;
        }
        woken
    }

    fn control(&self, control: Control) -> Result<(), Refusal> {
        let to_all = |copy: &dyn Fn(usize) -> Control| {
            self.replicas.iter().enumerate().try_for_each(|(index, replica)| replica.driver.control(copy(index)))
        };
        match control {
            sole if self.replicas.len() == 1 => self.replicas[0].driver.control(sole),
            Control::Observe(observer) => {
                let observer = Arc::new(Mutex::new(observer));
                to_all(&|replica| {
                    let observer = observer.clone();
                    Control::Observe(Box::new(move |step| lock(&observer)(&StepStats { replica, ..step.clone() })))
                })
            }
            Control::Pause(mode, on_idle) => {
                let countdown = Arc::new(Mutex::new((self.replicas.len(), Some(on_idle))));
                to_all(&|_| {
                    let countdown = countdown.clone();
                    let count = move || {
                        let (busy, on_idle) = &mut *lock(&countdown);
                        *busy -= 1;
                        if let Some(on_idle) = on_idle.take_if(|_| *busy == 0) {
                            on_idle();
                        }
                    };
                    Control::Pause(mode, Box::new(count))
                })
            }
            Control::Resume => to_all(&|_| Control::Resume),
            Control::AbortAll => to_all(&|_| Control::AbortAll),
            Control::AbortRunning => to_all(&|_| Control::AbortRunning),
            Control::AbortBlocked { counts_sleep } => to_all(&|_| Control::AbortBlocked { counts_sleep }),
            Control::FailAll(cause) => to_all(&|_| Control::FailAll(cause.clone())),
        }
    }
}

impl Engine {
    /// Does `work` for all replicas side by side, and returns the first error once all are done.
    pub(crate) fn at_once<E: Send>(&self, work: impl Fn(&Replica) -> Result<(), E> + Sync) -> Result<(), E> {
        std::thread::scope(|scope| {
            let others = Vec::from_iter(self.replicas[1..].iter().map(|replica| scope.spawn(|| work(replica))));
            let joined =
                others.into_iter().map(|other| other.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)));
            joined.fold(work(&self.replicas[0]), Result::and)
        })
    }
}
