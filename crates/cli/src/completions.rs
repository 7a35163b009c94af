//! `tokenmill completions`.

use std::io::Write;

use anyhow::{Context, Result};
use clap::builder::Resettable;
use clap::{Arg, Command};
use clap_complete::Shell;

#[derive(clap::Args)]
#[command(after_help = "For example, in ~/.bashrc: source <(tokenmill completions bash)")]
pub struct CompletionFlags {
    shell: Shell,
}

pub fn run(flags: CompletionFlags, command: &Command) -> Result<()> {
    let mut script = Vec::new();
    clap_complete::generate(flags.shell, &mut visible(command), "tokenmill", &mut script);
    std::io::stdout().write_all(&script).context("cannot write the script")
}

/// The generators would also offer the hidden flags, most of which do nothing.
fn visible(command: &Command) -> Command {
    let flags = command.get_arguments().filter(|flag| !flag.is_hide_set()).map(unrelated);
    Command::new(lasting(command.get_name()))
        .about(Resettable::from(command.get_about().cloned()))
        .version(command.get_version().map(lasting))
        .args(flags)
        .subcommands(command.get_subcommands().map(visible))
}

/// Without its rules about other flags, which may be gone.
fn unrelated(flag: &Arg) -> Arg {
    let copy = Arg::new(flag.get_id().clone())
        .long(flag.get_long().map(lasting))
        .short(flag.get_short())
        .help(Resettable::from(flag.get_help().cloned()))
        .action(flag.get_action().clone());
    match flag.get_action().takes_values() {
        true => copy.value_parser(flag.get_value_parser().clone()).value_hint(flag.get_value_hint()),
        false => copy,
    }
}

fn lasting(name: &str) -> &'static str {
    name.to_owned().leak()
}
