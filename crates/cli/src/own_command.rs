//! How this program starts itself.

use std::ffi::OsString;
use std::sync::OnceLock;

static OWN_COMMAND: OnceLock<Vec<OsString>> = OnceLock::new();

/// Says which words run `tokenmill`, for starting ranks and a server's trials of grammars.
/// By default ranks are looked for in `PATH`, and there are no trials.
pub fn set_own_command(words: Vec<OsString>) {
    OWN_COMMAND.get_or_init(|| words);
}

pub fn own_command() -> Option<&'static [OsString]> {
    OWN_COMMAND.get().map(Vec::as_slice)
}
