//! Ctrl-C, SIGTERM and a closed terminal, each of which ends a run with its results saved.

use std::process::ExitCode;

use tokio::signal::unix::{Signal, SignalKind, signal};

pub struct Signals([Signal; 3]);

#[derive(Clone, Copy)]
pub struct Interrupted(SignalKind);

impl Signals {
    pub fn listen() -> std::io::Result<Self> {
        Ok(Self([signal(SignalKind::interrupt())?, signal(SignalKind::terminate())?, signal(SignalKind::hangup())?]))
    }

    pub async fn next(&mut self) -> Interrupted {
        let [interrupt, terminate, hangup] = &mut self.0;
        Interrupted(tokio::select! {
            _ = interrupt.recv() => SignalKind::interrupt(),
            _ = terminate.recv() => SignalKind::terminate(),
            _ = hangup.recv() => SignalKind::hangup(),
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
