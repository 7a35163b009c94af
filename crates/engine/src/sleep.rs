//! Giving a model's memory back to the system, and taking it again.

use anyhow::Result;
use tokenmill_common::lock;

use crate::assembly::Parts;
use crate::pause::Stepper;
use crate::{Engine, PauseMode, Refusal};

impl Engine {
    /// Holds later requests in the queue until [`Self::wake`], and returns once nothing runs. All memory stays.
    pub fn halt(&self, mode: PauseMode) -> Result<(), Refusal> {
        let _change = lock(&self.is_loaded);
        self.driver.quieten(mode)
    }

    /// As [`Self::halt`], and then gives up the weights, the KV cache and all buffers. Adapters stay valid.
    ///
    /// Requests that are kept compute their tokens again after the wake, to the same bits.
    pub fn sleep(&self, mode: PauseMode) -> Result<(), Refusal> {
        let mut is_loaded = lock(&self.is_loaded);
        self.driver.quieten(mode)?;
        if std::mem::take(&mut *is_loaded) {
            self.driver.call(|core| core.unload())?;
            self.assembly.release();
            self.driver.trim_heap(self.assembly.trim_heap, &self.model().machine)?;
        }
        Ok(())
    }

    /// Whether it has given up its memory. This waits for any sleep, wake or update to end.
    pub fn is_asleep(&self) -> bool {
        !*lock(&self.is_loaded)
    }

    /// Ends a halt or a sleep, but not a pause. If it fails, the engine stays as it was.
    pub fn wake(&self) -> Result<()> {
        self.wake_with(|parts| parts)
    }

    pub(crate) fn wake_with(&self, change: impl FnOnce(Parts) -> Parts) -> Result<()> {
        let mut is_loaded = lock(&self.is_loaded);
        let parts = if *is_loaded { None } else { Some(change(self.assembly.build()?)) };
        self.driver.send(|core| core.wake(parts))?;
        *is_loaded = true;
        Ok(())
    }
}
