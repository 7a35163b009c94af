//! The Tinker API: remote LoRA training and sampling, in sessions.
//!
//! A session owns its training runs, samplers and futures, whose ids all start with its own. Only checkpoints outlive it.

mod batch;
mod checkpoints;
mod futures;
#[cfg(feature = "fuzzing")]
pub mod fuzzing;
mod management;
mod outcome;
mod passes;
mod proto;
mod room;
mod routes;
mod run;
mod sampling;
mod saving;
mod session;
mod snapshots;
mod training;

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
pub use routes::routes;
use tokio::sync::Semaphore;

use self::checkpoints::Checkpoints;
use self::session::Sessions;
use self::snapshots::Snapshots;
use crate::Service;

const MAX_QUEUED_BYTES: usize = 1 << 30;

#[derive(Clone, Debug)]
pub struct TinkerOptions {
    pub state_dir: PathBuf,
    /// A session ends after this long with no heartbeat and no request.
    pub session_timeout: Duration,
}

pub struct Tinker {
    sessions: Sessions,
    snapshots: Snapshots,
    checkpoints: Checkpoints,
    /// Bytes left for training batches that wait for their turn.
    queue_room: Arc<Semaphore>,
    session_timeout: Duration,
}

impl Tinker {
    pub fn new(options: &TinkerOptions) -> Result<Self> {
        let folder = &options.state_dir;
        let snapshots = Snapshots::new(&folder.join("spilled"))
            .with_context(|| format!("cannot write to {}; name another folder with --state-dir", folder.display()))?;
        tracing::info!("The Tinker API keeps its checkpoints in {}.", folder.display());
        Ok(Self {
            sessions: Sessions::default(),
            snapshots,
            checkpoints: Checkpoints::new(folder.join("checkpoints")),
            queue_room: Semaphore::new(MAX_QUEUED_BYTES).into(),
            session_timeout: options.session_timeout,
        })
    }

    /// Ends every session, which takes their samplers off the disk.
    pub fn close(&self) {
        self.sessions.all().iter().for_each(|session| self.sessions.end(&session.id));
    }

    /// Drops what has expired, for ever.
    pub async fn tidy(service: Arc<Service>) {
        let Some(timeout) = service.tinker.as_ref().map(|tinker| tinker.session_timeout) else { return };
        loop {
            tokio::time::sleep((timeout / 4).clamp(Duration::from_millis(50), Duration::from_secs(30))).await;
            let service = service.clone();
            // The panic hook has logged any failure, and the next round tries again.
            let _ = tokio::task::spawn_blocking(move || {
                service.tinker().sessions.expire(timeout);
                service.tinker().checkpoints.expire();
            })
            .await;
        }
    }
}

impl Service {
    fn tinker(&self) -> &Tinker {
        self.tinker.as_ref().expect("the routes exist only with the Tinker API")
    }
}
