//! `tokenmill serve`.

mod http_flags;
pub mod inspect;
mod line;
pub mod pull;
mod standby_flags;

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use tokenmill_engine::MemoryShare;
use tokenmill_library::Placement;
use tokenmill_library::config::Config;
use tokenmill_server::{Listener, Models, ServedModel, Signals};

use self::http_flags::HttpFlags;
use self::standby_flags::StandbyFlags;

pub use line::{ServeLine, is_server_wide};

#[derive(clap::Args)]
#[command(after_help = "Flags may be spelt with underscores, switches take --no-, and JSON flags take dotted keys\n\
                        (--hf-overrides.rope_theta 1e6). vLLM's GPU tuning flags are accepted and do nothing.")]
#[command(mut_args(allow_listed_models))]
pub struct ServeFlags {
    /// A YAML file of flags, and perhaps of `models` with their own; the command line beats its shared ones
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,
    #[command(flatten)]
    load: Config,
    #[command(flatten)]
    http: HttpFlags,
    #[command(flatten)]
    standby: StandbyFlags,
}

impl ServeFlags {
    /// For each of so many models.
    fn memory_share(&self, models: usize) -> Result<Option<MemoryShare>> {
        let budget = self.standby.budget(models, || self.load.device.memory(&self.load.engine.options()?))?;
        Ok(budget.map(|most| MemoryShare { most, fair: most / models }))
    }
}

/// With `--with-model`, or `models` in a file, no other model need be named.
fn allow_listed_models(flag: clap::Arg) -> clap::Arg {
    if flag.get_id() == "model_tag" { flag.required_unless_present("with_model") } else { flag }
}

pub fn run(line: ServeLine) -> Result<()> {
    line.announce()?;
    let ServeLine { server: flags, models, .. } = line;

    tokenmill_library::own_command::enable_sandbox();
    // Streams need little of a core each, and the model needs all the rest.
    let workers = std::thread::available_parallelism().map_or(1, |cores| (cores.get() / 8).clamp(1, 8));
    let runtime = tokio::runtime::Builder::new_multi_thread()
        .worker_threads(workers)
        .max_blocking_threads(64)
        // Each thread keeps megabytes of free memory, so those of a burst end soon and hand it back.
        .thread_keep_alive(Duration::from_secs(1))
        .on_thread_stop(tokenmill_library::memory::trim_heap)
        .thread_name("http")
        .enable_all()
        .build()
        .context("cannot start the HTTP threads")?;
    // Before the model loads, so that a port in use costs no wait.
    let options = flags.http.options()?;
    let listener = runtime.block_on(async { Listener::bind(&flags.http.address()) })?;
    let (loading, loaded) = tokio::sync::oneshot::channel::<()>();
    let signals = runtime.spawn(runtime.block_on(async { Signals::listen() })?.exit_until(loaded));
    let models = prepare(&flags, models)?;
    drop(loading);
    let signals = runtime.block_on(signals)?;
    let served = runtime.block_on(tokenmill_server::serve(listener, models.clone(), options, signals));

    // The process is ending: there is no point in waiting for a step, or in freeing memory piece by piece.
    std::mem::forget(models);
    runtime.shutdown_background();
    served
}

/// A sole model is loaded now, so that its failure is the command's. Several load while the server listens.
fn prepare(server: &ServeFlags, models: Vec<ServeFlags>) -> Result<Arc<Models>> {
    let memory_share = server.memory_share(models.len())?;
    let options = server.standby.options(memory_share.map(|share| share.most));
    if let [sole] = &models[..] {
        let service = sole.load.load_at(&Placement { memory_share, ..Placement::default() })?;
        return Models::single(service, sole.standby.parking(), options);
    }
    let machine = server.load.engine.options()?.machine()?;
    let spec = |(index, ServeFlags { load, standby, .. })| {
        let options = load.service_options(index)?;
        let machine = Some(machine.clone());
        let open = move |pinned| {
            let memory_share = memory_share.map(|share| share.beside(pinned));
            load.load_at(&Placement { index, machine: machine.clone(), memory_share, asleep: true })
        };
        Ok(ServedModel { options, parking: standby.parking(), open: Box::new(open) })
    };
    Models::new(models.into_iter().enumerate().map(spec).collect::<Result<_>>()?, options)
}
