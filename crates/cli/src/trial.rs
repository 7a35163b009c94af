//! The child process in which a server tries its clients' grammars and templates.

use anyhow::Result;
use tokenmill_text::trial;

pub const NAME: &str = "trial";

#[derive(clap::Args)]
pub struct TrialFlags {}

pub fn run(_: TrialFlags) -> Result<()> {
    trial::serve()
}

pub fn turn_on() {
    if let Some(words) = crate::ranks::own_command() {
        // The file may have been replaced by the time that a child is needed.
        let is_this_program = std::env::current_exe().is_ok_and(|program| words == [program.into_os_string()]);
        let itself = ["/proc/self/exe".into()];
        trial::set_command([if is_this_program { &itself[..] } else { words }, &[NAME.into()]].concat());
    }
}
