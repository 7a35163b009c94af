//! The child process in which a server or a batch tries its requests' grammars and templates.

use anyhow::Result;
use tokenmill_text::trial;

use crate::own_command::own_command;

pub const NAME: &str = "trial";

#[derive(clap::Args)]
pub struct TrialFlags {}

pub fn run(_: TrialFlags) -> Result<()> {
    trial::serve()
}

pub fn turn_on() {
    let Some(words) = own_command() else {
        return tracing::warn!("Grammars and templates run with no limit on time or memory: no child can be started.");
    };
    // The file may have been replaced by the time that a child is needed.
    let is_this_program = std::env::current_exe().is_ok_and(|program| words == [program.into_os_string()]);
    let itself = ["/proc/self/exe".into()];
    trial::set_command([if is_this_program { &itself[..] } else { words }, &[NAME.into()]].concat());
}
