//! SIGTERM and Ctrl-C.

use tokio::signal::unix::{Signal, SignalKind, signal};

pub struct Signals([Signal; 2]);

impl Signals {
    /// Call it inside the runtime.
    pub fn listen() -> std::io::Result<Self> {
        Ok(Self([signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?]))
    }

    pub(super) async fn next(&mut self) {
        let [terminate, interrupt] = &mut self.0;
        tokio::select! {
            _ = terminate.recv() => {}
            _ = interrupt.recv() => {}
        }
    }

    /// Ends the process if a signal comes before `ready` does. A container's first process would otherwise ignore it.
    pub async fn exit_until(mut self, ready: impl Future) -> Self {
        tokio::select! {
            () = self.next() => {
                tracing::info!("[shutdown] API server: stopping before the model has loaded.");
                std::process::exit(0)
            }
            _ = ready => self,
        }
    }
}
