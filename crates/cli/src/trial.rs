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
        trial::set_command([words, &[NAME.into()]].concat());
    }
}
