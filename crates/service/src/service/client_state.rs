//! What clients left with a service, and expect to find in the one that replaces it.

use tokenmill_engine::{Control, PauseMode};

use super::{ResponseStore, Service};
use crate::error::ApiResult;

pub struct ClientState {
    pub responses: ResponseStore,
    pause_mode: Option<PauseMode>,
}

impl Service {
    pub fn take_client_state(&self) -> ClientState {
        ClientState { responses: self.store.take(), pause_mode: self.pause_mode() }
    }

    /// For a service that has taken no request yet.
    pub fn restore(&self, state: ClientState) -> ApiResult<()> {
        self.store.replace(state.responses);
        state.pause_mode.map_or(Ok(()), |mode| self.set_pause(Some(mode), Control::Pause(mode, Box::new(|| ()))))
    }
}
