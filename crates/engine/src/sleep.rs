//! Giving a model's memory back to the system, and taking it again.

use std::sync::mpsc::channel;

use anyhow::Result;

use crate::assembly::Parts;
use crate::handle::lock;
use crate::{Engine, PauseMode, Refusal};

impl Engine {
    /// Holds later requests in the queue until [`Self::wake`], and returns once nothing runs. All memory stays.
    pub fn halt(&self, mode: PauseMode) -> Result<(), Refusal> {
        let _change = lock(&self.is_loaded);
        self.quieten(mode)
    }

    /// As [`Self::halt`], and then gives up the weights, the KV cache and all buffers. Adapters stay valid.
    ///
    /// Requests that are kept compute their tokens again after the wake, to the same bits.
    pub fn sleep(&self, mode: PauseMode) -> Result<(), Refusal> {
        let mut is_loaded = lock(&self.is_loaded);
        self.quieten(mode)?;
        if std::mem::take(&mut *is_loaded) {
            self.call(|core| core.unload())?;
            self.assembly.release();
            self.trim_heap()?;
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
        self.send(|core| core.wake(parts))?;
        *is_loaded = true;
        Ok(())
    }

    fn quieten(&self, mode: PauseMode) -> Result<(), Refusal> {
        let (announce, quiet) = channel();
        self.send(move |core| core.halt(mode, Box::new(move || announce.send(()).unwrap_or_default())))?;
        quiet.recv().map_err(|_| Refusal::Stopped)
    }

    /// An allocator keeps freed memory with the thread that took it.
    fn trim_heap(&self) -> Result<(), Refusal> {
        let Some(trim) = self.assembly.trim_heap else { return Ok(()) };
        self.call(move |_| trim())?;
        self.model().machine.pool.on_each_thread(&trim);
        Ok(())
    }
}
