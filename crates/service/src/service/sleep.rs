//! vLLM's sleep levels. Weights come back from disk either way, so levels 1 and 2 differ only in the metrics.

use std::sync::{Arc, Mutex};
use std::time::Instant;

use anyhow::{Result, ensure};
use tokenmill_common::lock;
use tokenmill_engine::PauseMode;

use super::Service;

#[derive(Default)]
pub struct Sleep {
    /// Held through a change, so that `level` follows the engine.
    changing: Mutex<()>,
    level: Mutex<Option<u8>>,
}

impl Service {
    /// Level 0 only holds requests back, and 1 and 2 also return the model's memory to the system.
    ///
    /// `mode` is for the requests that run. Later ones wait for [`Self::wake`].
    pub async fn sleep(self: &Arc<Self>, level: u8, mode: PauseMode) -> Result<()> {
        ensure!(level <= 2, "the sleep level must be 0, 1 or 2, not {level}");
        // What an earlier sleep kept stays kept.
        let mode = if mode == PauseMode::Wait && self.is_sleeping() { PauseMode::Keep } else { mode };
        self.settle_searches(mode, false).await;
        self.change_sleep(move |service| {
            if level == 0 {
                service.lifecycle().halt(mode)?;
            } else {
                if let Some(text) = &service.text {
                    text.shrink();
                }
                service.lifecycle().sleep(mode)?;
                service.pixels.clear();
                service.stats_log.forget_hits();
            }
            let deepest = lock(&service.sleep.level).max(Some(level));
            Ok(deepest)
        })
        .await
    }

    /// Restores everything. It does no harm to a service that is awake.
    pub async fn wake(self: &Arc<Self>) -> Result<()> {
        self.change_sleep(|service| service.lifecycle().wake().map(|()| None)).await
    }

    pub fn is_sleeping(&self) -> bool {
        lock(&self.sleep.level).is_some()
    }

    pub(super) fn note_sleep(&self, level: Option<u8>) {
        *lock(&self.sleep.level) = level;
        self.metrics.record_sleep(level);
    }

    /// It runs to its end even if the caller stops waiting.
    async fn change_sleep(
        self: &Arc<Self>,
        change: impl FnOnce(&Self) -> Result<Option<u8>> + Send + 'static,
    ) -> Result<()> {
        let service = self.clone();
        let work = move || {
            let _changing = lock(&service.sleep.changing);
            let began = Instant::now();
            let slept = service.is_sleeping();
            let level = change(&service)?;
            service.note_sleep(level);
            if slept != level.is_some() {
                let seconds = began.elapsed().as_secs_f64();
                let what = if slept { "wake up" } else { "fall asleep" };
                tracing::info!("Engine {:03}: It took {seconds:.6} seconds to {what}.", service.options.engine_index);
            }
            Ok(())
        };
        tokio::task::spawn_blocking(work).await?
    }
}
