//! Ranks come about in two ways. An engine has `mpirun` start them beside it. Or the user's `mpirun` starts the same
//! command everywhere: the first process then runs the command, with its rank on a thread, and the others only ranks.

use std::ffi::OsString;
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::process::ExitCode;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use clap::{ArgMatches, FromArgMatches};
use tokenmill_common::{catch_panic, lock};
use tokenmill_engine::Device;
use tokenmill_ranks::{FailurePolicy, Group, Mpi, Ranks};

use super::{HardwareFlags, RankFlags};
use crate::config::{DeviceConfig, EngineConfig};
use crate::own_command::own_command;
use crate::{environment, values};

#[path = "hardware.rs"]
mod hardware;

/// vLLM's default.
const STEP_TIMEOUT: Duration = Duration::from_secs(300);
/// For the requests that failed to tell their clients.
const ABORT_GRACE: Duration = Duration::from_secs(2);
/// How long ranks get to end in good order once their engine has gone.
const ORPHANS_GRACE: Duration = Duration::from_secs(3);

/// Whether the process is a command of ours, which ends with its ranks, and not a program that uses the library.
static IS_COMMAND: AtomicBool = AtomicBool::new(false);
static ARE_LOST: AtomicBool = AtomicBool::new(false);
/// The way to the user's ranks, until an engine takes it.
static GIVEN_RANKS: Mutex<Option<UnixStream>> = Mutex::new(None);

pub fn start(flags: &EngineConfig, device: &DeviceConfig) -> Result<Arc<dyn Device>> {
    if cfg!(not(any(feature = "cuda", feature = "gpu"))) {
        // It has nothing to open, and says so if a GPU was wanted.
        device.open(&flags.options()?)?;
    }
    let step_timeout = environment::read("VLLM_EXECUTE_MODEL_TIMEOUT_SECONDS", values::seconds)?;
    let step_timeout = step_timeout.filter(|timeout| !timeout.is_zero()).unwrap_or(STEP_TIMEOUT);
    let policy = FailurePolicy { step_timeout, on_loss: || ARE_LOST.store(true, Relaxed), on_end: end_command };
    let Some((_, size)) = Mpi::launched_as() else {
        let own = own_command().map_or_else(|| vec!["tokenmill".into()], Vec::from);
        let words =
            ["rank".to_owned()].into_iter().chain(flags.hardware_words()).chain(device.words()).map(OsString::from);
        let command: Vec<_> = own.into_iter().chain(words).collect();
        return Ok(Arc::new(Ranks::launch(flags.ranks(), &command, policy, flags.allow_unconfined_mpirun)?));
    };
    require_size(flags, size)?;
    let socket = lock(&GIVEN_RANKS).take().context(
        "under mpirun, --tensor-parallel-size is for the `tokenmill` command with one model, and mpirun's ranks are taken",
    )?;
    Ok(Arc::new(Ranks::connect(socket, policy)?))
}

fn require_size(flags: &EngineConfig, size: usize) -> Result<()> {
    let ranks = flags.ranks();
    ensure!(ranks == size, "--tensor-parallel-size is {ranks}, and mpirun started {size} processes; use -n {ranks}");
    Ok(())
}

fn end_command() {
    if IS_COMMAND.load(Relaxed) {
        std::thread::spawn(|| {
            std::thread::sleep(ABORT_GRACE);
            std::process::exit(1)
        });
    }
}

pub fn run(flags: RankFlags) -> Result<()> {
    // Joining waits for every rank, and the engine times the wait once the first has connected.
    let is_first = Mpi::launched_as().is_some_and(|(rank, _)| rank == 0);
    let engine = is_first.then(|| connect(&flags.socket).unwrap_or_else(|error| abandon(&error)));
    let group = Mpi::join()?;
    // The engine talks to whichever connects first, so the others wait.
    <dyn Group>::count(&group, true);
    if !is_first {
        connect(&flags.socket).unwrap_or_else(|error| abandon(&error));
    }
    serve(group, engine, &flags.hardware);
    Ok(())
}

/// Also ends the process after the engine, since this rank may be waiting for one that has stalled.
fn connect(socket: &Path) -> Result<UnixStream> {
    let engine = UnixStream::connect(socket).context("cannot reach the engine")?;
    let watched = engine.try_clone()?;
    std::thread::spawn(move || {
        tokenmill_ranks::await_hang_up(&watched);
        std::thread::sleep(ORPHANS_GRACE);
        abandon(&anyhow::anyhow!("the engine has gone, and a rank does not answer"))
    });
    Ok(engine)
}

/// Runs `command`, unless this process is only a rank.
pub fn around_command(matches: &ArgMatches, command: impl FnOnce() -> Result<ExitCode>) -> Result<ExitCode> {
    IS_COMMAND.store(true, Relaxed);
    let command = || command().map(|status| if ARE_LOST.load(Relaxed) { ExitCode::FAILURE } else { status });
    let splits = matches
        .try_get_one::<std::num::NonZeroUsize>("tensor_parallel_size")
        .is_ok_and(|n| n.is_some_and(|n| n.get() > 1));
    let Some((rank, size)) = Mpi::launched_as().filter(|_| splits) else { return command() };
    let flags = HardwareFlags::from_arg_matches(matches)?;
    require_size(&flags.engine, size)?;
    if rank > 0 {
        serve(Mpi::join()?, None, &flags);
        return Ok(ExitCode::SUCCESS);
    }
    let (near, far) = UnixStream::pair()?;
    *lock(&GIVEN_RANKS) = Some(near.try_clone()?);
    let rank = std::thread::Builder::new()
        .name("rank".into())
        .spawn(move || serve(Mpi::join().unwrap_or_else(|error| abandon(&error)), Some(far), &flags))?;
    // `mpirun` ends the others when a process fails.
    let status = command()?;
    near.shutdown(std::net::Shutdown::Write)?;
    rank.join().expect("a rank's panic ends the process");
    Ok(status)
}

fn serve(group: Mpi, engine: Option<UnixStream>, flags: &HardwareFlags) {
    let group = Arc::new(group);
    match catch_panic(|| hardware::serve(group.clone(), engine, flags)) {
        Ok(Ok(())) => {}
        Ok(Err(error)) => abandon(&error),
        Err(cause) => abandon(&anyhow::anyhow!("rank {} has failed: {cause}", group.rank())),
    }
}

/// Leaving MPI in good order would wait for ranks that wait for this one. `mpirun` ends them when it sees this.
fn abandon(error: &anyhow::Error) -> ! {
    crate::log_writer::report(error);
    std::process::exit(1)
}
