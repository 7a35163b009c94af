//! Carries out the standby plan, and `/sleep` and `/wake_up`.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Instant;

use anyhow::{Context, Result};
use tokenmill_common::{byte_size, lock};
use tokenmill_engine::{Control, PauseMode};
use tokenmill_service::Service;
use tokenmill_service::error::{ApiError, ApiResult};
use tokio::sync::MutexGuard;
use tokio::task::JoinSet;

use super::plan::{Action, Phase, plan};
use super::registry::{ModelEntry, Need, State};
use super::{Models, Opened};

/// What a wake-up may be limited to. A model wakes once all have been named.
pub const TAGS: [&str; 2] = ["weights", "kv_cache"];

fn enter(entry: &mut ModelEntry, index: usize, state: State, reason: String) {
    let line = format!("Engine {index:03}: {} is now {state:?}: {reason}.", entry.name);
    match state {
        State::Failed => tracing::error!("{line}"),
        _ => tracing::info!("{line}"),
    }
    entry.enter(state, reason);
}

fn fail(entry: &mut ModelEntry, index: usize, cause: String) {
    entry.status.phase = Phase::Failed;
    entry.failed_at = Some(Instant::now());
    enter(entry, index, State::Failed, cause);
}

impl Models {
    /// Runs for ever, and only when something changes or a model's idle time is up.
    pub(crate) async fn supervise(self: Arc<Self>) {
        let mut changes = self.registry.changes();
        for (index, slot) in self.slots.iter().enumerate() {
            if let Some(service) = slot.service() {
                self.install(index, service);
            }
        }
        loop {
            match self.registry.change_quietly(|entries| self.begin_actions(entries)) {
                Some(deadline) => drop(tokio::time::timeout_at(deadline.into(), changes.changed()).await),
                None => drop(changes.changed().await),
            }
        }
    }

    /// Returns when to call it again.
    fn begin_actions(self: &Arc<Self>, entries: &mut [ModelEntry]) -> Option<Instant> {
        for (index, entry) in entries.iter_mut().enumerate() {
            entry.count_waiters();
            if entry.status.phase == Phase::Failed && entry.status.wanted_since.is_some() {
                let (phase, state) =
                    if entry.is_open { (Phase::Parked, State::Standby) } else { (Phase::Unopened, State::Loading) };
                entry.status.phase = phase;
                entry.status.fresh = false;
                enter(entry, index, state, "a request is trying again".into());
            }
        }
        let mut statuses: Vec<_> = entries.iter().map(|entry| entry.status.clone()).collect();
        let plan = plan(&mut statuses, self.options.memory_budget, Instant::now());
        for (entry, status) in entries.iter_mut().zip(statuses) {
            entry.status = status;
        }
        for (index, next) in plan.actions {
            let models = self.clone();
            let status = entries[index].status.clone();
            match next {
                Action::Open => drop(tokio::spawn(async move { models.open(index).await })),
                Action::Wake => {
                    if !status.fresh {
                        enter(&mut entries[index], index, State::Resuming, "it was asked for".into());
                    }
                    tokio::spawn(async move { models.resume(index, status.fresh).await });
                }
                Action::ParkIdle | Action::ParkFor(_) => {
                    let reason = match next {
                        Action::ParkFor(other) => format!("{} needs the memory", entries[other].name),
                        _ => format!("it was idle for {:?}", status.standby_after.unwrap_or_default()),
                    };
                    tokio::spawn(async move { models.park(index, 1, PauseMode::Wait, reason).await });
                }
                Action::StayParked => {
                    enter(&mut entries[index], index, State::Standby, "it waits to be asked for".into())
                }
                Action::Refuse(pinned) => {
                    let [own, pinned, budget] = [status.bytes, pinned, self.options.memory_budget].map(byte_size);
                    let cause =
                        format!("it needs {own}, and pinned models hold {pinned} of the {budget} --memory-budget");
                    // It may have been sized before the pinned ones had opened.
                    if status.active == 0 {
                        self.close(&mut entries[index], index);
                    }
                    fail(&mut entries[index], index, cause);
                }
            }
        }
        plan.again_at
    }

    /// Starts the tasks that last as long as the service does.
    fn install(&self, index: usize, service: Arc<Service>) {
        let mut tasks = JoinSet::new();
        if let Some(interval) = service.options.stats_interval {
            let stats_log = service.stats_log.clone();
            let metrics = service.metrics.clone();
            tasks.spawn(async move { stats_log.run(index, interval, || metrics.deferred()).await });
        }
        if service.options.tinker.is_some()
            && let Some(tinker) = self.tinker()
        {
            tasks.spawn(tinker.clone().tidy());
        }
        *lock(&self.slots[index].opened) = Some(Opened { service, _tasks: tasks });
    }

    async fn open(self: Arc<Self>, index: usize) {
        let models = self.clone();
        let pinned = self.registry.read(|entries| {
            let stays_awake = |entry: &&ModelEntry| entry.is_open && entry.status.pinned && !entry.status.told_to_sleep;
            entries.iter().filter(stays_awake).map(|entry| entry.status.bytes).sum()
        });
        let open = move || {
            let slot = &models.slots[index];
            let opener = slot.open.as_ref().context("it cannot be opened again")?;
            let service = opener(pinned)?;
            if let Some(state) = lock(&slot.client_state).take() {
                service.restore(state)?;
            }
            models.start_tinker(&service)?;
            anyhow::Ok(service)
        };
        let opened = tokio::task::spawn_blocking(open).await.unwrap_or_else(|panic| Err(panic.into()));
        let bytes =
            opened.inspect(|service| self.install(index, service.clone())).map(|service| service.memory_bytes());
        self.registry.change(|entries| match (&mut entries[index], bytes) {
            (entry, Err(error)) => fail(entry, index, format!("{error:#}")),
            (ModelEntry { status, is_open, .. }, Ok(bytes)) => {
                status.phase = Phase::Parked;
                status.bytes = bytes;
                status.fresh = true;
                *is_open = true;
            }
        });
    }

    /// Makes the next try start from the files as they are then. Returns false if that would lose the model, or what clients gave it.
    fn close(&self, entry: &mut ModelEntry, index: usize) -> bool {
        let slot = &self.slots[index];
        let is_replaceable = |opened: &mut Opened| slot.open.is_some() && !opened.service.is_altered.load(Relaxed);
        let Some(closed) = lock(&slot.opened).take_if(is_replaceable) else { return false };
        *lock(&slot.client_state) = Some(closed.service.take_client_state());
        entry.is_open = false;
        // Dropping it waits for its engine's thread, and the caller holds the registry.
        tokio::task::spawn_blocking(move || drop(closed));
        true
    }

    async fn resume(&self, index: usize, is_first: bool) {
        let slot = &self.slots[index];
        let began = Instant::now();
        let service = slot.service().expect("a parked model is open");
        let woken = service.wake().await;
        if woken.is_ok() && !is_first {
            self.metrics.record_resume(index, service.name(), began.elapsed());
        }
        // Requests that a sleep kept would wait for ever, and an engine that has stopped has none.
        let woken = woken
            .map_err(|error| format!("{error:#}"))
            .inspect_err(|cause| drop(service.lifecycle().control(Control::FailAll(cause.clone()))));
        self.registry.change(|entries| {
            let entry = &mut entries[index];
            let Err(mut cause) = woken else {
                entry.status.phase = Phase::Awake;
                entry.status.fresh = false;
                entry.status.last_used = Instant::now();
                let reason = if is_first { "it has loaded".into() } else { format!("it took {:.1?}", began.elapsed()) };
                return enter(entry, index, State::Ready, reason);
            };
            if slot.open.is_some() && !self.close(entry, index) {
                cause += "; it is not opened afresh, since clients changed its adapters or weights";
            }
            fail(entry, index, cause);
        });
    }

    async fn park(&self, index: usize, level: u8, mode: PauseMode, reason: String) -> Result<()> {
        let slept = self.slots[index].service().expect("an awake model is open").sleep(level, mode).await;
        self.registry.change(|entries| match (&mut entries[index], &slept) {
            (entry, Err(error)) => fail(entry, index, format!("{error:#}")),
            (entry, Ok(())) => {
                entry.status.phase = Phase::Parked;
                enter(entry, index, State::Standby, reason);
            }
        });
        if !self.registry.read(|entries| entries.iter().any(|entry| entry.status.holds_memory()))
            && let Some(trim) = self.options.when_all_parked
        {
            trim();
        }
        slept
    }

    async fn lock_sleep_state(&self, index: usize) -> ApiResult<MutexGuard<'_, BTreeSet<&'static str>>> {
        let locked = tokio::time::timeout(self.options.resume_timeout, self.slots[index].missing_tags.lock()).await;
        locked.map_err(|_| ApiError::unavailable("An earlier sleep or wake of this model has not ended yet."))
    }

    /// From now until [`Self::wake_up`], requests for the model wait.
    pub(crate) async fn sleep(self: Arc<Self>, index: usize, level: u8, mode: PauseMode) -> ApiResult<()> {
        let service = self.admit(index, Need::Open).await?.0;
        let mut changes = self.registry.changes();
        // Otherwise an earlier sleep that waits for a long answer would hold this one up.
        if mode == PauseMode::Abort && self.slots[index].missing_tags.try_lock().is_err() {
            service.lifecycle().control(Control::AbortRunning)?;
        }
        let mut missing_tags = self.lock_sleep_state(index).await?;
        self.registry.change(|entries| entries[index].status.told_to_sleep = true);
        if level > 0 {
            *missing_tags = TAGS.into();
        }
        let begin_parking = |entries: &mut [ModelEntry]| match &mut entries[index].status.phase {
            Phase::Waking | Phase::Parking => None,
            phase @ Phase::Awake if level > 0 => {
                *phase = Phase::Parking;
                Some(true)
            }
            _ => Some(false),
        };
        let slept = loop {
            match self.registry.change_quietly(begin_parking) {
                None => drop(changes.changed().await),
                Some(true) => break self.park(index, level, mode, "it was told to sleep".into()).await,
                Some(false) => break service.sleep(level, mode).await,
            }
        };
        slept.map_err(|error| ApiError::internal(format!("{error:#}")))
    }

    /// No `tags` stand for all. Returns whether the model is now awake.
    pub(crate) async fn wake_up(self: Arc<Self>, index: usize, tags: Vec<String>) -> ApiResult<bool> {
        let mut missing_tags = self.lock_sleep_state(index).await?;
        missing_tags.retain(|missing| !tags.is_empty() && !tags.iter().any(|tag| tag == missing));
        if !missing_tags.is_empty() {
            return Ok(false);
        }
        // Whoever asks has presumably mended what made the last try fail.
        self.registry.change(|entries| (entries[index].status.told_to_sleep, entries[index].failed_at) = (false, None));
        let (service, _wake_guard) = self.admit(index, Need::InMemory).await?;
        // After level 0 the model was awake all along, and only its engine has halted.
        service.wake().await.map_err(|error| ApiError::internal(format!("{error:#}")))?;
        Ok(true)
    }
}
