//! Ctrl-C and SIGTERM, which end a run with its results saved. A handler for SIGHUP would defeat `nohup`.

use std::process::ExitCode;

use tokio::signal::unix::{Signal, SignalKind, signal};

pub struct Signals([Signal; 2]);

#[derive(Clone, Copy)]
pub struct Interrupted(SignalKind);

impl Signals {
    pub fn listen() -> std::io::Result<Self> {
        Ok(Self([signal(SignalKind::interrupt())?, signal(SignalKind::terminate())?]))
    }

    pub async fn next(&mut self) -> Interrupted {
        let [interrupt, terminate] = &mut self.0;
        Interrupted(tokio::select! {
            _ = interrupt.recv() => SignalKind::interrupt(),
            _ = terminate.recv() => SignalKind::terminate(),
        })
    }

    /// What `work` gives, unless a signal comes first.
    pub async fn during<T>(&mut self, work: impl Future<Output = T>) -> Result<T, Interrupted> {
        tokio::select! {
            biased;
            interrupted = self.next() => Err(interrupted),
            done = work => Ok(done),
        }
    }
}

impl From<Interrupted> for ExitCode {
    /// As a shell reports a process that the signal killed.
    fn from(Interrupted(kind): Interrupted) -> Self {
        Self::from(128 + kind.as_raw_value() as u8)
    }
}
