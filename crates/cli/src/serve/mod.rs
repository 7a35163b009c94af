//! `tokenmill serve`.

mod adapter_flags;
mod api_flags;
mod chat_flags;
mod engine_flags;
mod http_flags;
mod inert;
mod load;
mod model_flags;
mod speculation_flags;
mod tinker_flags;

use std::path::PathBuf;

use anyhow::{Context, Result};
pub use inert::{account_for as account_for_inert_flags, flags as inert_flags};
pub use load::LoadFlags;
use tokenmill_server::{Listener, Signals, VERSION, VLLM_VERSION, python_literal};
use tracing::{info, warn};

use self::http_flags::HttpFlags;
use crate::values::Object;

#[derive(clap::Args)]
#[command(after_help = "Flags may be spelt with underscores, switches take --no-, and JSON flags take dotted keys\n\
                        (--hf-overrides.rope_theta 1e6). vLLM's GPU tuning flags are accepted and do nothing.")]
pub struct ServeFlags {
    /// A YAML file of flags; the command line wins
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,
    #[command(flatten)]
    http: HttpFlags,
    #[command(flatten)]
    load: LoadFlags,
}

/// `given` has the flags that differ from their defaults.
pub fn run(flags: ServeFlags, given: &Object, warnings: &[String]) -> Result<()> {
    flags.load.log.init();
    info!("Tokenmill {VERSION}, in place of vLLM API server version {VLLM_VERSION}");
    info!("non-default args: {}", python_literal(&given.clone().into()));
    warnings.iter().for_each(|warning| warn!("{warning}"));
    inert::account_for(given)?;

    // Streams need little of a core each, and the model needs all the rest.
    let workers = std::thread::available_parallelism().map_or(1, |cores| (cores.get() / 8).clamp(1, 8));
    let runtime = tokio::runtime::Builder::new_multi_thread()
        .worker_threads(workers)
        .max_blocking_threads(64)
        .thread_name("http")
        .enable_all()
        .build()
        .context("cannot start the HTTP threads")?;
    // Before the model loads, so that a port in use costs no wait.
    let (options, listener) =
        (flags.http.options()?, runtime.block_on(async { Listener::bind(&flags.http.address()) })?);
    let (loading, loaded) = tokio::sync::oneshot::channel::<()>();
    let signals = runtime.spawn(runtime.block_on(async { Signals::listen() })?.exit_until(loaded));
    let service = flags.load.load()?;
    drop(loading);
    let signals = runtime.block_on(signals)?;
    let served = runtime.block_on(tokenmill_server::serve(listener, service.clone(), options, signals));

    // The process is ending: there is no point in waiting for a step, or in freeing memory piece by piece.
    std::mem::forget(service);
    runtime.shutdown_background();
    served
}
