//! `--tensor-parallel-size`.

#[cfg_attr(feature = "mpi", path = "mpi.rs")]
#[cfg_attr(not(feature = "mpi"), path = "absent.rs")]
mod support;

use std::ffi::OsString;
use std::path::PathBuf;
use std::sync::OnceLock;

pub use support::{around_command, run, start};

use crate::serve::{DeviceFlags, EngineFlags};

static OWN_COMMAND: OnceLock<Vec<OsString>> = OnceLock::new();

/// Says which words run `tokenmill`, for starting ranks and a server's trials of grammars.
/// By default ranks are looked for in `PATH`, and there are no trials.
pub fn set_own_command(words: Vec<OsString>) {
    OWN_COMMAND.get_or_init(|| words);
}

pub fn own_command() -> Option<&'static [OsString]> {
    OWN_COMMAND.get().map(Vec::as_slice)
}

/// Of the hidden subcommand that a server has `mpirun` run.
#[derive(clap::Args)]
pub struct RankFlags {
    #[command(flatten)]
    hardware: HardwareFlags,
    /// Where the engine listens
    socket: PathBuf,
}

/// Among these are the flags that say what a rank computes on.
#[derive(clap::Args)]
struct HardwareFlags {
    #[command(flatten)]
    engine: EngineFlags,
    #[command(flatten)]
    device: DeviceFlags,
}
