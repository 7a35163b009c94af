//! `tokenmill bench` and `tokenmill report`. They know a server only by its HTTP API, so they measure vLLM as well.

mod client;
#[cfg(feature = "fuzzing")]
pub mod fuzzing;
mod load;
mod openai;
mod output;
mod prompts;
mod report;
mod results;
mod rollout;
mod signals;
mod table;
mod target;
mod values;

use std::process::ExitCode;

use anyhow::Result;
#[doc(hidden)]
pub use tokenmill_common::printable;

#[cfg(feature = "fuzzing")]
pub use crate::load::events::Events;
pub use crate::report::{ReportFlags, report};
pub use crate::values::duration;

#[derive(clap::Args)]
#[command(args_conflicts_with_subcommands = true)]
pub struct BenchFlags {
    #[command(subcommand)]
    other: Option<OtherBench>,
    #[command(flatten)]
    load: load::TrafficFlags,
}

#[derive(clap::Subcommand)]
enum OtherBench {
    /// Time batches as an RL trainer sends them: prompts x samples x prompt logprobs x same or unique prompts
    Rollout(rollout::RolloutFlags),
}

pub fn bench(flags: BenchFlags) -> Result<ExitCode> {
    // One thread holds every stream, which leaves the other cores to a server on the same machine.
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let ended = runtime.block_on(async {
        match flags.other {
            Some(OtherBench::Rollout(flags)) => rollout::run(flags).await,
            None => load::run(flags.load).await,
        }
    });
    runtime.shutdown_background();
    // An error may quote the server.
    ended.map_err(|error| anyhow::anyhow!(printable(&format!("{error:#}"))))
}
