//! Where results go.

use std::fs;
use std::io::Write;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use tokenmill_common::printable;

/// `results/NAME_TIME.EXTENSION`, as inference-benchmarker has it, and numbered if that is taken.
pub fn default_path(name: &str, extension: &str) -> PathBuf {
    let plain = |c: char| if c.is_ascii_alphanumeric() || c == '-' { c } else { '_' };
    let name: String = name.chars().map(plain).collect();
    let stem =
        format!("{}_{}", &name[name.len().saturating_sub(150)..], jiff::Timestamp::now().strftime("%F-%H-%M-%S"));
    let numbered = (2..).map(|number| format!("{stem}_{number}"));
    let mut paths = [stem.clone()].into_iter().chain(numbered).map(|stem| format!("results/{stem}.{extension}"));
    paths.find(|path| !Path::new(path).exists()).expect("the numbers do not run out").into()
}

/// Replaces a file in one move, so that a reader or a crash never meets half of it.
pub fn replace(path: &Path, text: &str) -> Result<()> {
    let write = || {
        // A link, a pipe or a device is written through, and stays what it is.
        if path.symlink_metadata().is_ok_and(|found| !found.is_file()) {
            return fs::write(path, text);
        }
        path.parent().map_or(Ok(()), fs::create_dir_all)?;
        let draft = draft_of(path);
        fs::write(&draft, text).and_then(|()| fs::rename(&draft, path)).inspect_err(|_| drop(fs::remove_file(&draft)))
    };
    write().with_context(|| format!("cannot write {}", path.display()))
}

fn draft_of(path: &Path) -> PathBuf {
    path.with_added_extension(format!("{}.part", std::process::id()))
}

/// Whether writing there would lose something.
pub fn is_taken(path: &Path) -> bool {
    path.metadata().is_ok_and(|found| found.is_file() && found.len() > 0)
}

/// Fails if [`replace`] would, and leaves the file as it is.
pub fn check_replaceable(path: &Path) -> Result<()> {
    let tried = match path.is_symlink() {
        true => fs::File::options().append(true).open(path).map(drop),
        false => fs::write(draft_of(path), "").and_then(|()| fs::remove_file(draft_of(path))),
    };
    tried.with_context(|| format!("cannot write {}", path.display()))
}

pub fn tell_place(path: &Path, is_spared: bool) {
    tell(&match is_spared {
        true => format!("No request succeeded, so {} keeps what it held.", path.display()),
        false => format!("The results are in {}.", path.display()),
    });
}

/// A line for the person at the terminal. A terminal that has gone must not cost the results.
pub fn tell(line: &str) {
    let _ = writeln!(std::io::stderr(), "{}", printable(line));
}

/// Prints to standard output, whose reader may have seen enough.
pub fn print(text: &str) -> Result<()> {
    match std::io::stdout().write_all(text.as_bytes()) {
        Err(error) if error.kind() != std::io::ErrorKind::BrokenPipe => Err(error).context("cannot print the results"),
        _ => Ok(()),
    }
}
