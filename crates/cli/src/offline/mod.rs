//! The commands that load a model and serve nobody else.

pub mod batch;
pub mod throughput;

use std::path::PathBuf;

use anyhow::{Context, Result};
use tokenmill_library::config::Config;
use tokenmill_library::values::Object;
use tokio::runtime::Runtime;
use tokio::signal::unix::{SignalKind, signal};
use tokio::task::JoinHandle;

#[derive(clap::Args)]
pub struct OfflineFlags {
    /// A YAML file of flags; the command line wins
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,
    #[command(flatten)]
    pub load: Config,
}

impl OfflineFlags {
    /// Standard output is for results, so the log goes to standard error.
    pub fn begin(&self, given: &Object, warnings: &[String]) -> Result<Runtime> {
        self.load.log.init_on_stderr();
        for warning in warnings.iter() {
            tracing::warn!("{warning}");
        }
        self.load.check(given)?;
        tokenmill_library::own_command::enable_sandbox();
        // More threads for templates and tokenising would only take turns with the model's.
        let cores = std::thread::available_parallelism().map_or(1, usize::from);
        let mut builder = tokio::runtime::Builder::new_multi_thread();
        builder.worker_threads(cores.div_ceil(8)).max_blocking_threads(cores).thread_name("requests").enable_all();
        builder.build().context("cannot start the threads for requests")
    }
}

/// Gives a signal its usual effect even in a container's first process, which would otherwise ignore it.
pub fn exit_on(runtime: &Runtime, kind: SignalKind, before_exit: fn()) -> Result<JoinHandle<()>> {
    let mut signals = runtime.block_on(async { signal(kind) })?;
    Ok(runtime.spawn(async move {
        signals.recv().await;
        before_exit();
        std::process::exit(128 + kind.as_raw_value())
    }))
}
