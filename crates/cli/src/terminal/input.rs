//! Messages, from a person or a pipe.

use std::io::{ErrorKind, IsTerminal, stdin};
use std::path::Path;

use anyhow::{Context, Result};
use encoding_rs_io::DecodeReaderBytes;
use rustyline::error::ReadlineError;
use rustyline::{Behavior, Config, DefaultEditor};

/// `cat notes.txt | tokenmill chat --quick "Summarise this."` asks about the notes.
pub fn with_piped_input(message: &str) -> Result<String> {
    let mut piped = String::new();
    if !stdin().is_terminal() {
        piped = std::io::read_to_string(DecodeReaderBytes::new(stdin())).context("cannot read the piped text")?;
    }
    let piped = piped.replace("\r\n", "\n");
    Ok(if piped.trim().is_empty() { message.into() } else { format!("{}\n\n{message}", piped.trim_end()) })
}

pub fn script_lines() -> impl Iterator<Item = Result<String>> {
    stdin().lines().map(|line| Ok(line.context("cannot read the message")?.trim_start_matches('\u{FEFF}').into()))
}

pub struct Editor<'a> {
    lines: DefaultEditor,
    history_file: Option<&'a Path>,
}

impl<'a> Editor<'a> {
    pub fn open(history_file: Option<&'a Path>) -> Result<Self> {
        // Standard output is for replies, and may be a file.
        let config = Config::builder().behavior(Behavior::PreferTerm).auto_add_history(true).max_history_size(1000)?;
        let mut lines = DefaultEditor::with_config(config.build())?;
        if let Some(path) = history_file.filter(|path| path.exists()) {
            lines.load_history(path).with_context(|| format!("cannot read {}", path.display()))?;
        }
        Ok(Self { lines, history_file })
    }

    /// `None` at the end of input. Ctrl-C drops the line.
    pub fn read(&mut self) -> Result<Option<String>> {
        loop {
            eprintln!();
            match self.lines.readline("> ") {
                Ok(message) => {
                    if let Some(path) = self.history_file {
                        self.lines.append_history(path).with_context(|| format!("cannot write {}", path.display()))?;
                    }
                    return Ok(Some(message));
                }
                Err(ReadlineError::Eof) => return Ok(None),
                Err(ReadlineError::Interrupted) => eprintln!("Ctrl-D or /exit leaves."),
                Err(ReadlineError::Io(error)) if error.kind() == ErrorKind::InvalidData => {
                    eprintln!("error: cannot read the message: it is not UTF-8");
                }
                Err(error) => return Err(error).context("cannot read the terminal"),
            }
        }
    }
}
