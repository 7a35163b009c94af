//! What the Tinker API keeps, for remote LoRA training and sampling. Its routes are in the server, under `api/tinker`.
//!
//! A session owns its training runs, samplers and futures, whose ids all start with its own. Only checkpoints outlive it.

pub mod batch;
pub mod checkpoints;
pub mod futures;
#[cfg(feature = "fuzzing")]
pub mod fuzzing;
pub mod outcome;
pub mod proto;
pub mod quota;
pub mod run;
pub mod saves;
pub mod session;
pub mod snapshots;

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use tokenmill_engine::Engine;
use tokenmill_service::blocking::off_thread;
use tokenmill_service::error::{ApiResult, require};
use tokenmill_service::{Service, TinkerOptions};
use tokio::sync::Semaphore;

use self::checkpoints::{Address, Checkpoints, FINGERPRINT};
use self::saves::PendingSaves;
use self::session::Sessions;
use self::snapshots::Snapshots;

pub const MAX_QUEUED_BYTES: usize = 1 << 30;

pub struct Tinker {
    /// The base model.
    pub service: Arc<Service>,
    pub sessions: Sessions,
    pub snapshots: Snapshots,
    pub checkpoints: Checkpoints,
    pub saves: PendingSaves,
    /// Bytes left for training batches that wait to run.
    pub queue_quota: Arc<Semaphore>,
    session_timeout: Duration,
}

impl Tinker {
    pub fn new(service: Arc<Service>, options: &TinkerOptions) -> Result<Self> {
        let engine = service.decoder().expect("only a service that generates text can turn Tinker on");
        tokenmill_train::supports(&engine.model().spec)
            .with_context(|| format!("cannot train `{}`; serve it without --enable-tinker", service.name()))?;
        let folder = &options.state_dir;
        let snapshots = Snapshots::new(&folder.join("spilled"))
            .with_context(|| format!("cannot write to {}; name another folder with --state-dir", folder.display()))?;
        tracing::info!("The Tinker API keeps its checkpoints in {}.", folder.display());
        let checkpoints = Checkpoints::new(folder.join("checkpoints"));
        checkpoints.remove_unfinished();
        Ok(Self {
            service,
            sessions: Sessions::default(),
            snapshots,
            checkpoints,
            saves: PendingSaves::default(),
            queue_quota: Semaphore::new(MAX_QUEUED_BYTES).into(),
            session_timeout: options.session_timeout,
        })
    }

    pub fn engine(&self) -> &Engine {
        self.service.decoder().expect("only a service that generates text can turn Tinker on")
    }

    /// The folder of a checkpoint that was trained on the served model. A client that `names_base` vouches for that.
    pub fn find_checkpoint(&self, path: &str, names_base: bool) -> Result<PathBuf> {
        let options = &self.service.options;
        let address = Address::parse(path)?;
        let folder = self.checkpoints.existing(&address)?;
        if let Some(other) = self.checkpoints.base_model(&address).filter(|base| !names_base && *base != options.root) {
            bail!(
                "{path} was trained on `{other}`, and this is `{}`; if they are one model, give `base_model`",
                options.root
            );
        }
        let fingerprint = std::fs::read_to_string(folder.join(FINGERPRINT)).ok();
        let served = self.engine().model().fingerprint()?;
        ensure!(
            names_base || fingerprint.is_none_or(|saved| saved == served),
            "{path} was trained on other weights of `{}`; serve those, or give `base_model` to use these",
            options.root
        );
        Ok(folder)
    }

    pub fn check_base_model(&self, name: Option<&str>) -> ApiResult<()> {
        let options = &self.service.options;
        let is_ours = |name: &str| {
            options.accept_any_model || name == options.root || options.names.iter().any(|ours| ours == name)
        };
        let message = format!(
            "This server has the base model `{}`, and not `{}`.",
            self.service.name(),
            name.unwrap_or_default()
        );
        require(name.is_none_or(is_ours), "base_model", message)
    }

    /// Returns once every save that was accepted has run. Call it when no more requests can come.
    pub async fn finish_saves(&self) {
        // A run then stops waiting for requests that are missing from its series.
        self.end_sessions();
        if let count @ 1.. = self.saves.names().len() {
            tracing::info!("[shutdown] Tinker: finishing {count} accepted saves, and the training ahead of them.");
        }
        self.saves.wait_for_all().await;
    }

    /// For a process that is about to end.
    pub fn close(&self) {
        self.end_sessions();
        for name in self.saves.names() {
            tracing::error!("The checkpoint {name} was not saved before the server stopped.");
        }
    }

    /// This also takes their samplers off the disk.
    fn end_sessions(&self) {
        for session in self.sessions.all() {
            self.sessions.end(&session.id);
        }
    }

    /// Drops what has expired, for ever.
    pub async fn tidy(self: Arc<Self>) {
        loop {
            let pause = (self.session_timeout / 4).clamp(Duration::from_millis(50), Duration::from_secs(30));
            tokio::time::sleep(pause).await;
            let tinker = self.clone();
            // The panic hook has logged any failure, and the next round tries again.
            let _ = off_thread(move || {
                tinker.sessions.expire(tinker.session_timeout);
                tinker.checkpoints.expire();
            })
            .await;
        }
    }
}
