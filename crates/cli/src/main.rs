//! The `tokenmill` command.

mod argv;
mod environment;
mod loggers;
mod serve;
mod values;

use std::process::ExitCode;

use clap::error::ErrorKind;
use clap::{Args, Command, FromArgMatches};

use crate::serve::ServeFlags;

/// glibc's heap grows without end when adapters come and go between small things that stay.
#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

fn command() -> Command {
    let serve = ServeFlags::augment_args(Command::new("serve")).args(serve::inert_flags());
    Command::new("tokenmill")
        .about(env!("CARGO_PKG_DESCRIPTION"))
        .version(env!("CARGO_PKG_VERSION"))
        .subcommand_required(true)
        .arg_required_else_help(true)
        .infer_long_args(true)
        .args_override_self(true)
        .term_width(0)
        .subcommand(serve.about("Serve a model over HTTP").allow_negative_numbers(true))
}

fn main() -> ExitCode {
    let mut command = command();
    let line = argv::standardize(std::env::args_os().collect(), &command)
        .unwrap_or_else(|error| command.error(ErrorKind::InvalidValue, format!("{error:#}")).exit());
    let matches = command.clone().get_matches_from(&line.words);
    let (name, matches) = matches.subcommand().expect("a subcommand is required");
    let flags = ServeFlags::from_arg_matches(matches).unwrap_or_else(|error| error.exit());
    let given = argv::given_flags(command.find_subcommand(name).expect("it was matched"), matches);
    match serve::run(flags, &given, &line.warnings) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("error: {error:#}");
            ExitCode::FAILURE
        }
    }
}

#[test]
fn the_flags_are_consistent() {
    command().debug_assert();
}
