//! The engine's end of the socket to the first rank.

use std::io::ErrorKind;
use std::net::Shutdown;
use std::os::unix::net::UnixStream;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex, OnceLock};
use std::time::Duration;

use anyhow::{Result, anyhow, bail};
use serde::de::DeserializeOwned;
use tokenmill_common::lock;

use crate::protocol::{Command, Id, Outcome, Query, decode, encode, receive, send};

/// Starting and reading weights may take as long as this many steps may.
const STEPS_TO_LOAD: u32 = 12;

/// What to do about ranks that fail.
#[derive(Clone, Copy)]
pub struct FailurePolicy {
    /// How long a step may take before the ranks count as lost.
    pub step_timeout: Duration,
    /// Called once, on any thread, when they are lost. Every later step fails with the cause, which is in the log.
    pub on_loss: fn(),
    /// Called after that, once ending this process would leave no rank behind.
    pub on_end: fn(),
}

impl FailurePolicy {
    pub(super) fn load_timeout(&self) -> Duration {
        self.step_timeout.saturating_mul(STEPS_TO_LOAD)
    }
}

pub struct Link {
    socket: UnixStream,
    policy: FailurePolicy,
    /// Held from a command until its answer.
    calling: Mutex<()>,
    /// Held only while a command is written, so that one with no answer never waits for a call.
    writing: Mutex<()>,
    next_id: AtomicU64,
    loss: OnceLock<String>,
}

/// Weights, a decoder or an adapter on the ranks. Dropping the handle frees it there.
pub struct RemoteHandle {
    pub link: Arc<Link>,
    pub id: Id,
}

impl Drop for RemoteHandle {
    fn drop(&mut self) {
        self.link.post(&Command::Drop(self.id));
    }
}

impl Link {
    pub fn new(socket: UnixStream, policy: FailurePolicy) -> Arc<Self> {
        Arc::new(Self {
            socket,
            policy,
            calling: Mutex::default(),
            writing: Mutex::default(),
            next_id: AtomicU64::new(0),
            loss: OnceLock::new(),
        })
    }

    pub fn check(&self) -> Result<()> {
        self.loss.get().map_or(Ok(()), |cause| Err(anyhow!("{cause}")))
    }

    pub fn mark_lost(&self, cause: &str) {
        let cause = format!("the ranks are lost: {cause}");
        if self.loss.set(cause.clone()).is_ok() {
            tracing::error!("The engine cannot go on, since {cause}.");
            self.socket.shutdown(Shutdown::Both).unwrap_or_default();
            (self.policy.on_loss)();
            (self.policy.on_end)();
        }
    }

    /// Sends a command that has no answer. A failure shows in the next call.
    pub fn post(&self, command: &Command) {
        let message = encode(command);
        let _guard = lock(&self.writing);
        send(&self.socket, &[&message]).unwrap_or_default();
    }

    fn call<T: bytemuck::Pod>(&self, command: &Command, timeout: Duration, answer: &mut Vec<T>) -> Result<()> {
        let _guard = lock(&self.calling);
        let mut exchange = || {
            self.socket.set_read_timeout(Some(timeout))?;
            self.socket.set_write_timeout(Some(timeout))?;
            self.post(command);
            receive(&self.socket, answer)
        };
        match exchange().map_err(|error| error.kind()) {
            Ok(()) => {}
            Err(ErrorKind::WouldBlock | ErrorKind::TimedOut) => self.mark_lost(&format!(
                "no answer came in {timeout:?} (VLLM_EXECUTE_MODEL_TIMEOUT_SECONDS), so a rank or its host has stalled"
            )),
            Err(_) => self.mark_lost(super::launch::RANK_ENDED),
        }
        self.check()
    }

    /// Runs a part of a step, and reads the first rank's answer.
    pub fn run<T: bytemuck::Pod>(&self, command: &Command, answer: &mut Vec<T>) -> Result<()> {
        self.call(command, self.policy.step_timeout, answer)
    }

    /// Each rank's answer, or the first error.
    pub fn query<T: DeserializeOwned>(&self, query: Query) -> Result<Vec<T>> {
        let mut answer = Vec::new();
        let is_slow = matches!(query, Query::Info | Query::Survey { .. } | Query::Load { .. });
        let timeout = if is_slow { self.policy.load_timeout() } else { self.policy.step_timeout };
        self.call(&Command::Query(query), timeout, &mut answer)?;
        let outcomes: Vec<Outcome<Vec<u8>>> =
            decode::<Vec<Vec<u8>>>(&answer).iter().map(|bytes| decode(bytes)).collect();
        let read = |(rank, outcome): (usize, &Outcome<Vec<u8>>)| match outcome {
            Ok(bytes) => Ok(decode(bytes)),
            Err(cause) if outcomes.iter().all(|other| other == outcome) => bail!("{cause}"),
            Err(cause) => bail!("on rank {rank}: {cause}"),
        };
        outcomes.iter().enumerate().map(read).collect()
    }

    /// Creates an object on every rank, and also returns the first rank's answer. If any rank fails, all drop theirs.
    pub fn create<T: DeserializeOwned>(self: &Arc<Self>, query: impl FnOnce(Id) -> Query) -> Result<(RemoteHandle, T)> {
        let handle = RemoteHandle { link: self.clone(), id: self.next_id.fetch_add(1, Relaxed) };
        let answer = self.query(query(handle.id))?.swap_remove(0);
        Ok((handle, answer))
    }
}
