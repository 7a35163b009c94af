//! Holding new requests back at an operator's word.

use tokenmill_common::lock;
use tokenmill_engine::{Control, PauseMode};

use super::Service;
use crate::error::{ApiError, ApiResult};

impl Service {
    /// Returns once nothing runs. `mode` is for the requests that did.
    pub async fn pause(&self, mode: PauseMode) -> ApiResult<()> {
        let (announce, quiet) = tokio::sync::oneshot::channel();
        // The caller may have hung up by then.
        self.set_pause(Some(mode), Control::Pause(mode, Box::new(move || announce.send(()).unwrap_or_default())))?;
        if mode == PauseMode::Abort {
            // A search's later steps pass the pause, and would keep the engine busy.
            self.settle_searches(mode, true).await;
        }
        let is_quiet = quiet.await.is_ok();
        if is_quiet {
            // Only now has the engine begun every search that came before the pause.
            self.settle_searches(mode, true).await;
        }
        match is_quiet && self.pause_mode().is_some() {
            true => Ok(()),
            false => Err(ApiError::new(409u16, "Conflict", "The server resumed before it was quiet.")),
        }
    }

    pub fn resume(&self) -> ApiResult<()> {
        self.set_pause(None, Control::Resume)
    }

    pub fn pause_mode(&self) -> Option<PauseMode> {
        *lock(&self.pause_mode)
    }

    pub(super) fn set_pause(&self, mode: Option<PauseMode>, control: Control) -> ApiResult<()> {
        let mut current = lock(&self.pause_mode);
        self.lifecycle().control(control)?;
        *current = mode;
        Ok(())
    }
}
