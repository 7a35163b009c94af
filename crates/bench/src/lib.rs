//! `tokenmill bench` and `tokenmill report`. They know a server only by its HTTP API, so they measure vLLM as well.

mod client;
#[cfg(feature = "fuzzing")]
pub mod fuzzing;
mod load;
mod openai;
mod output;
mod prompts;
mod remote;
mod report;
mod results;
mod rollout;
mod serving;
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
pub use crate::output::print;
pub use crate::remote::Remote;
pub use crate::report::{ReportFlags, report};
pub use crate::serving::{DatasetFlags, Sample, ServingFlags};
pub use crate::table::columns;
pub use crate::values::duration;

#[derive(clap::Args)]
#[command(args_conflicts_with_subcommands = true)]
#[command(after_help = "`bench serve` and `bench throughput` take the flags of vLLM's commands.")]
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
    match flags.other {
        Some(OtherBench::Rollout(flags)) => run(rollout::run(flags)),
        None => run(load::run(flags.load)),
    }
}

pub fn bench_serve(flags: ServingFlags) -> Result<ExitCode> {
    run(serving::run(flags))
}

fn run(benchmark: impl Future<Output = Result<ExitCode>>) -> Result<ExitCode> {
    // One thread holds every stream, which leaves the other cores to a server on the same machine.
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let ended = runtime.block_on(benchmark);
    runtime.shutdown_background();
    // An error may quote the server.
    ended.map_err(|error| anyhow::anyhow!(printable(&format!("{error:#}"))))
}
