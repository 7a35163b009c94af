//! A row of the table of subcommands.

use std::process::{ExitCode, Termination};

use anyhow::Result;
use clap::error::ErrorKind;
use clap::{ArgMatches, Args, Command};
use tokenmill_library::config::inert;
use tokenmill_library::values::Object;

use crate::argv::{self, CommandLine};
use crate::serve::{ServeFlags, ServeLine};

type Action = Box<dyn Fn(&Command, &ArgMatches, &CommandLine) -> Result<ExitCode>>;

pub struct Subcommand {
    pub definition: Command,
    /// Whether it takes vLLM's spellings: underscores, `--no-` before a switch, dotted keys and `--config`.
    pub respelt: bool,
    action: Action,
}

impl Subcommand {
    /// One whose words go to clap as they are. `run` returns `()` or an [`ExitCode`].
    pub fn plain<Flags: Args, End: Termination>(
        name: &'static str,
        about: &'static str,
        run: impl Fn(Flags) -> Result<End> + 'static,
    ) -> Self {
        Self {
            definition: Flags::augment_args(Command::new(name)).about(about),
            respelt: false,
            action: Box::new(move |_, matches, _| Ok(run(read(matches))?.report())),
        }
    }

    pub fn respelt(self) -> Self {
        Self { respelt: true, definition: self.definition.allow_negative_numbers(true), ..self }
    }

    pub fn hidden(self) -> Self {
        Self { definition: self.definition.hide(true), ..self }
    }

    /// One that loads a model, and so takes vLLM's spellings and its idle flags too.
    /// `run` also gets the flags that differ from their defaults, and warnings about the command line.
    pub fn loading<Flags: Args, End: Termination>(
        name: &'static str,
        about: &'static str,
        run: impl Fn(Flags, &Object, &[String]) -> Result<End> + 'static,
    ) -> Self {
        let declared = Self::plain(name, about, |_: Flags| Ok(()));
        Self {
            definition: declared.definition.args(inert::flags()).allow_negative_numbers(true),
            action: Box::new(move |definition, matches, line| {
                Ok(run(read(matches), &argv::given_flags(definition, matches), &line.warnings)?.report())
            }),
            respelt: true,
        }
    }

    /// One that takes `serve`'s flags, and so any number of models.
    pub fn serving(name: &'static str, about: &'static str, run: fn(ServeLine) -> Result<()>) -> Self {
        Self {
            action: Box::new(move |definition, _, line| {
                let refuse = |error| definition.clone().error(ErrorKind::InvalidValue, format!("{error:#}")).exit();
                Ok(run(ServeLine::read(definition, line).unwrap_or_else(refuse))?.report())
            }),
            ..Self::loading(name, about, |_: ServeFlags, _, _| Ok(()))
        }
    }

    pub fn run(&self, matches: &ArgMatches, line: &CommandLine) -> Result<ExitCode> {
        tokenmill_library::ranks::around_command(matches, || (self.action)(&self.definition, matches, line))
    }
}

fn read<Flags: Args>(matches: &ArgMatches) -> Flags {
    Flags::from_arg_matches(matches).unwrap_or_else(|error| error.exit())
}
