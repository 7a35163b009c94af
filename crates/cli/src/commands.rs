//! The subcommands, and the way from a command line to one of them.

use std::ffi::OsString;
use std::process::ExitCode;

use clap::Command;
use clap::error::ErrorKind;
use tokenmill_library::config::refuse_for;

use crate::subcommand::Subcommand;
use crate::{argv, serve};

/// In the order of the help.
fn table() -> Vec<Subcommand> {
    vec![
        // Each one's flags are the first argument of its function.
        Subcommand::serving("serve", "Serve models over HTTP", crate::serve::run),
        Subcommand::serving(
            "pull",
            "Download and pack what `serve` would load with the same flags",
            crate::serve::pull::run,
        ),
        Subcommand::serving(
            "inspect",
            "Say whether a model runs here, and its memory and speed",
            crate::serve::inspect::run,
        ),
        Subcommand::plain("list", "List the downloaded models, and which of them load", crate::list::run),
        Subcommand::plain("cache", "List or clear the packed weights on disk", crate::cache::run),
        Subcommand::loading("run-batch", "Answer a file of requests", crate::offline::batch::run),
        Subcommand::loading("chat", "Talk to a model in the terminal", crate::terminal::chat),
        Subcommand::loading("complete", "Have a model continue texts in the terminal", crate::terminal::complete),
        Subcommand::plain("completions", "Print a script that completes commands in a shell", |flags| {
            crate::completions::run(flags, &command())
        }),
        Subcommand::plain("bench", "Measure an OpenAI-compatible server under load", tokenmill_bench::bench),
        Subcommand::plain("bench-serve", "As `vllm bench serve`", tokenmill_bench::bench_serve).respelt(),
        Subcommand::loading("bench-throughput", "As `vllm bench throughput`", crate::offline::throughput::run),
        Subcommand::plain("report", "Compare benchmark results in an HTML file", tokenmill_bench::report),
        Subcommand::plain("stats", "Turn a fleet's logs or metrics into CSV", crate::stats::run),
        Subcommand::plain("rank", "Be one rank of --tensor-parallel-size", tokenmill_library::ranks::run).hidden(),
        Subcommand::plain(
            tokenmill_library::own_command::SANDBOX_COMMAND,
            "Try grammars and templates for a server",
            crate::sandbox::run,
        )
        .hidden(),
    ]
}

pub fn command() -> Command {
    Command::new("tokenmill")
        .about(env!("CARGO_PKG_DESCRIPTION"))
        .version(env!("CARGO_PKG_VERSION"))
        .subcommand_required(true)
        .arg_required_else_help(true)
        .infer_long_args(true)
        .args_override_self(true)
        .term_width(0)
        .subcommands(table().into_iter().map(|subcommand| subcommand.definition))
}

/// Does what the `tokenmill` binary does with these arguments, of which the first is the program's name.
/// Like the binary, it ends the process after `--help` or a mistake in the flags.
pub fn run_command(mut arguments: Vec<OsString>) -> ExitCode {
    // Uncaught, it ends the process when a file reaches `ulimit -f`. Caught, the write fails as on a full disk.
    signal_hook::flag::register(
        signal_hook::consts::SIGXFSZ,
        std::sync::Arc::<std::sync::atomic::AtomicBool>::default(),
    )
    .expect("the signal may be caught");
    if let [_, bench, kind, ..] = &arguments[..]
        && bench == "bench"
        && let Some(kind @ ("serve" | "throughput")) = kind.to_str()
    {
        let joined = format!("bench-{kind}").into();
        arguments.splice(1..3, [joined]);
    }
    let mut command = command();
    let table = table();
    let find = |name: &str| table.iter().find(|subcommand| subcommand.definition.get_name() == name);
    let named = arguments.get(1).and_then(|word| find(word.to_str()?));
    let (matches, line) = if named.is_none_or(|subcommand| subcommand.respelt) {
        let line = argv::standardize(arguments, &command, serve::is_server_wide)
            .unwrap_or_else(|error| command.error(ErrorKind::InvalidValue, format!("{error:#}")).exit());
        let matches = command.try_get_matches_from_mut(&line.words).unwrap_or_else(|first| {
            match argv::all_faults(&self::command(), line.words.clone()) {
                causes if causes.len() < 2 => first.exit(),
                causes => command.error(ErrorKind::InvalidValue, refuse_for(causes).unwrap_err()).exit(),
            }
        });
        (matches, line)
    } else {
        (command.get_matches_from(arguments), Default::default())
    };
    let (name, matches) = matches.subcommand().expect("a subcommand is required");
    find(name).expect("it was matched").run(matches, &line).unwrap_or_else(|error| {
        tokenmill_library::log_writer::report(&error);
        ExitCode::FAILURE
    })
}

/// Reads the words after the program's name as [`run_command`] does, and runs nothing.
#[cfg(feature = "fuzzing")]
pub fn parse_only(words: Vec<String>) -> anyhow::Result<()> {
    let command = command();
    let line = argv::standardize(
        ["tokenmill".into()].into_iter().chain(words.into_iter().map(Into::into)).collect(),
        &command,
        serve::is_server_wide,
    )?;
    let matches = command.clone().try_get_matches_from(line.words)?;
    let (name, matches) = matches.subcommand().expect("a subcommand is required");
    argv::given_flags(command.find_subcommand(name).expect("it was matched"), matches);
    Ok(())
}

#[test]
fn the_flags_are_consistent() {
    command().debug_assert();
}
