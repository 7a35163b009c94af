//! Each model's state, the requests that hold it awake, and those that wait for it.

use std::collections::{BTreeSet, VecDeque};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use schemars::JsonSchema;
use serde::Serialize;
use tokenmill_common::lock;
use tokenmill_service::WakeGuard;
use tokenmill_service::error::{ApiError, ApiResult};
use tokio::sync::{oneshot, watch};

use super::plan::{ModelStatus, Phase};

const HISTORY_LEN: usize = 100;
/// For this long after a failure, requests get its cause at once. The next one tries again.
const RETRY_AFTER: Duration = Duration::from_secs(5);
/// As many as an engine's own queue takes by default.
const MAX_WAITERS: usize = 4096;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, JsonSchema)]
pub enum State {
    Loading,
    Ready,
    Standby,
    Resuming,
    Failed,
}

impl State {
    pub const ALL: [Self; 5] = [Self::Loading, Self::Ready, Self::Standby, Self::Resuming, Self::Failed];
}

#[derive(Clone, Serialize, JsonSchema)]
pub struct Transition {
    pub state: State,
    /// Unix time, in seconds.
    pub time: f64,
    pub reason: String,
}

/// What a request needs of its model.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Need {
    /// Its tokenizer and settings, which a parked model has.
    Open,
    Awake,
    /// As `Awake`, but also while it drains: a halted model never would.
    InMemory,
}

/// What a [`WakeGuard`] holds. It keeps a model from being parked, other than by `/sleep`.
struct ActiveRequest {
    registry: Arc<ModelRegistry>,
    index: usize,
}

pub type Admission = ApiResult<Option<WakeGuard>>;

struct Waiter {
    need: Need,
    /// Those by which it can be aborted.
    ids: Vec<String>,
    since: Instant,
    reply: oneshot::Sender<Admission>,
}

pub struct ModelEntry {
    pub name: String,
    pub status: ModelStatus,
    pub is_open: bool,
    /// Then no `/wake_up` can come.
    pub is_shutting_down: bool,
    /// The latest last. Never empty.
    pub history: VecDeque<Transition>,
    pub failed_at: Option<Instant>,
    waiters: Vec<Waiter>,
}

/// It holds no service, so that a wake guard may be dropped on an engine's own thread.
pub struct ModelRegistry {
    entries: Mutex<Vec<ModelEntry>>,
    changes: watch::Sender<()>,
}

fn shutting_down() -> ApiError {
    ApiError::unavailable("The server is shutting down.")
}

impl ModelEntry {
    pub fn new(name: String, status: ModelStatus) -> Self {
        let history = VecDeque::from([Transition::now(State::Loading, "the server started".into())]);
        Self { name, status, is_open: false, is_shutting_down: false, history, failed_at: None, waiters: Vec::new() }
    }

    pub fn latest(&self) -> &Transition {
        self.history.back().expect("a model has a state from the start")
    }

    pub fn enter(&mut self, state: State, reason: String) {
        self.history.drain(..(self.history.len() + 1).saturating_sub(HISTORY_LEN));
        self.history.push_back(Transition::now(state, reason));
    }

    pub fn reserved_bytes(&self) -> usize {
        if self.status.holds_memory() { self.status.bytes } else { 0 }
    }

    pub fn waiting(&self) -> usize {
        self.waiters.len()
    }

    /// Forgets the requests that have left, and records since when the others have waited.
    pub fn count_waiters(&mut self) {
        self.waiters.retain(|waiter| !waiter.reply.is_closed());
        let counts = |waiter: &&Waiter| waiter.need != Need::Open || !self.is_open;
        self.status.wanted_since = self.waiters.iter().find(counts).map(|waiter| waiter.since);
    }

    /// `None` if the request has to wait. True if it now counts as active.
    fn decide(&mut self, need: Need) -> Option<ApiResult<bool>> {
        let status = &mut self.status;
        let is_ready =
            status.phase == Phase::Awake && !status.told_to_sleep && (!status.draining || need == Need::InMemory);
        match need {
            Need::Open if self.is_open => Some(Ok(false)),
            Need::Awake | Need::InMemory if is_ready => {
                status.active += 1;
                status.last_used = Instant::now();
                Some(Ok(true))
            }
            _ if status.told_to_sleep && self.is_shutting_down => Some(Err(shutting_down())),
            _ if status.phase == Phase::Failed && self.failed_at.is_some_and(|at| at.elapsed() < RETRY_AFTER) => {
                Some(Err(ApiError::unavailable(format!("The model `{}` failed: {}", self.name, self.latest().reason))))
            }
            _ => None,
        }
    }

    /// Why a request is still waiting.
    fn obstacle(&self) -> &'static str {
        match self.status.phase {
            _ if self.status.told_to_sleep => "it is asleep until a POST to /wake_up",
            Phase::Unopened | Phase::Opening | Phase::Failed => "it is still loading",
            Phase::Waking => "its weights are still loading",
            Phase::Awake => "it is finishing its requests, since another model needs its memory",
            Phase::Parked | Phase::Parking => "other models still hold the memory that it needs",
        }
    }
}

impl Transition {
    fn now(state: State, reason: String) -> Self {
        Self { state, time: jiff::Timestamp::now().as_duration().as_secs_f64(), reason }
    }
}

impl ModelRegistry {
    pub fn new(entries: Vec<ModelEntry>) -> Arc<Self> {
        Arc::new(Self { entries: Mutex::new(entries), changes: watch::Sender::new(()) })
    }

    pub fn changes(&self) -> watch::Receiver<()> {
        self.changes.subscribe()
    }

    pub fn read<T>(&self, read: impl FnOnce(&[ModelEntry]) -> T) -> T {
        read(&lock(&self.entries))
    }

    /// Makes a change, and answers the requests that it lets through before anyone can make another.
    pub fn change<T>(self: &Arc<Self>, change: impl FnOnce(&mut [ModelEntry]) -> T) -> T {
        let changed = self.change_quietly(change);
        self.changes.send_replace(());
        changed
    }

    /// As [`Self::change`], without telling those who watch.
    pub fn change_quietly<T>(self: &Arc<Self>, change: impl FnOnce(&mut [ModelEntry]) -> T) -> T {
        let mut entries = lock(&self.entries);
        let mut answers = Vec::new();
        let changed = change(&mut entries);
        for (index, entry) in entries.iter_mut().enumerate() {
            for waiter in std::mem::take(&mut entry.waiters) {
                match entry.decide(waiter.need) {
                    Some(decision) => answers.push((waiter.reply, self.admission(index, decision))),
                    None => entry.waiters.push(waiter),
                }
            }
        }
        // Unlock first: if a waiter has left, its wake guard is dropped below, and that takes the lock.
        drop(entries);
        for (reply, answer) in answers {
            drop(reply.send(answer));
        }
        changed
    }

    fn admission(self: &Arc<Self>, index: usize, decision: ApiResult<bool>) -> Admission {
        Ok(decision?.then(|| Arc::new(ActiveRequest { registry: self.clone(), index }) as WakeGuard))
    }

    /// `None` if the request would have to wait.
    pub fn try_admit(self: &Arc<Self>, index: usize, need: Need) -> Option<Admission> {
        let decision = lock(&self.entries)[index].decide(need)?;
        Some(self.admission(index, decision))
    }

    pub async fn admit(self: &Arc<Self>, index: usize, need: Need, ids: Vec<String>, timeout: Duration) -> Admission {
        /// Wakes the supervisor when the request stops waiting, since its model may no longer be needed.
        struct Leaving<'a>(&'a ModelRegistry);
        impl Drop for Leaving<'_> {
            fn drop(&mut self) {
                self.0.changes.send_replace(());
            }
        }

        let _leaving = Leaving(self);
        let (reply, answer) = oneshot::channel();
        self.change(|entries| match &mut entries[index] {
            entry if entry.waiters.len() >= MAX_WAITERS => {
                Err(ApiError::unavailable(format!("{MAX_WAITERS} requests already wait for `{}`.", entry.name)))
            }
            entry => {
                entry.waiters.push(Waiter { need, ids, since: Instant::now(), reply });
                Ok(())
            }
        })?;
        match tokio::time::timeout(timeout, answer).await {
            Ok(answer) => answer.unwrap_or_else(|_| Err(shutting_down())),
            Err(_) => Err(self.read(|entries| {
                let name = &entries[index].name;
                let obstacle = entries[index].obstacle();
                ApiError::unavailable(format!("The model `{name}` was not ready within {timeout:?}: {obstacle}."))
            })),
        }
    }

    /// Ends the requests that wait to run on a model and have one of `ids`, or all. Returns how many that was.
    pub fn abort_waiters(self: &Arc<Self>, index: usize, ids: Option<&BTreeSet<String>>) -> usize {
        let is_named = |waiter: &mut Waiter| {
            waiter.need == Need::Awake && ids.is_none_or(|ids| waiter.ids.iter().any(|id| ids.contains(id)))
        };
        let aborted = self.change(|entries| Vec::from_iter(entries[index].waiters.extract_if(.., is_named)));
        let error = || ApiError::cancelled("The request was aborted while it waited for its model.");
        aborted.into_iter().filter_map(|waiter| waiter.reply.send(Err(error())).ok()).count()
    }

    pub fn reject_waiters(self: &Arc<Self>) {
        self.change(|entries| entries.iter_mut().for_each(|entry| entry.waiters.clear()));
    }
}

impl Drop for ActiveRequest {
    fn drop(&mut self) {
        let status = &mut lock(&self.registry.entries)[self.index].status;
        status.active -= 1;
        status.last_used = Instant::now();
        if status.active == 0 {
            self.registry.changes.send_replace(());
        }
    }
}
