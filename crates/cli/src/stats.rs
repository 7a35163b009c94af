//! `tokenmill stats`.

use std::collections::HashSet;
use std::fs::File;
use std::io::{self, BufWriter, ErrorKind, IsTerminal, Read, Write};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use clap::Args;
use signal_hook::consts::{SIGINT, SIGTERM};
use tokenmill_bench::duration;
use tokenmill_fleet::logs::Logs;
use tokenmill_fleet::poll::Fleet;
use tokenmill_fleet::{Stop, Table, Window};

const STANDARD_INPUT: &str = "-";
/// As a shell reports Ctrl-C.
const INTERRUPTED: u8 = 130;

#[derive(Args)]
pub struct StatsFlags {
    /// Logs of vLLM or Tokenmill, plain or gzipped, or the URLs of running workers. `-` or nothing is standard input
    #[arg(value_name = "LOG|URL")]
    sources: Vec<PathBuf>,
    /// The time that a row covers, such as 10s or 5m
    #[arg(short, long, default_value = "5s", value_parser = |text: &str| Window::new(duration(text)?))]
    window: Window,
    /// Write the CSV to this file, and not to standard output
    #[arg(short, long, value_name = "FILE")]
    output: Option<PathBuf>,
    /// Replace what --output holds, once there is a row
    #[arg(long, requires = "output")]
    overwrite: bool,
    /// Poll URLs for this long, and not until Ctrl-C
    #[arg(short, long, value_parser = duration)]
    duration: Option<Duration>,
    /// A bearer token, for workers whose /metrics is behind a proxy that wants one
    #[arg(long, value_name = "KEY")]
    api_key: Option<String>,
}

pub fn run(mut flags: StatsFlags) -> Result<ExitCode> {
    if flags.sources.is_empty() {
        ensure!(!io::stdin().is_terminal(), "name a log or a worker's URL, or pipe a log in");
        flags.sources.push(STANDARD_INPUT.into());
    }
    let urls: Vec<_> = flags.sources.iter().filter_map(|source| url(source)).collect();
    ensure!(urls.is_empty() || urls.len() == flags.sources.len(), "give either logs or URLs, and not both");
    ensure!(!urls.is_empty() || flags.duration.is_none(), "--duration is for polling URLs");

    let stop = Stop::default();
    for signal in [SIGINT, SIGTERM] {
        // A second signal ends the process at once.
        signal_hook::flag::register_conditional_default(signal, stop.0.clone())?;
        signal_hook::flag::register(signal, stop.0.clone())?;
    }
    let outcome = if urls.is_empty() { read_logs(&flags, &stop) } else { poll(&flags, &urls, &stop) };
    match outcome {
        // As after `| head`.
        Err(error) if error.downcast_ref().is_some_and(|error: &io::Error| error.kind() == ErrorKind::BrokenPipe) => {
            Ok(ExitCode::SUCCESS)
        }
        other => other,
    }
}

fn url(source: &Path) -> Option<String> {
    source.to_str().filter(|text| text.starts_with("http://") || text.starts_with("https://")).map(str::to_owned)
}

fn warn(message: &str) {
    eprintln!("warning: {message}");
}

fn poll(flags: &StatsFlags, urls: &[String], stop: &Stop) -> Result<ExitCode> {
    let fleet = Fleet::new(urls, flags.api_key.as_deref(), flags.window)?;
    fleet.watch(flags.duration, &mut Table::new(Output::open(flags)?), stop, &mut warn)?;
    Ok(ExitCode::SUCCESS)
}

fn read_logs(flags: &StatsFlags, stop: &Stop) -> Result<ExitCode> {
    let paths = distinct_logs(flags)?;
    let mut table = Table::new(Output::open(flags)?);
    let mut logs = Logs::default();
    let mut warnings = Vec::new();
    let mut errors = Vec::new();
    for path in paths.into_iter().take_while(|_| !stop.is_set()) {
        let (name, log): (_, Box<dyn Read + Send>) = match path == Path::new(STANDARD_INPUT) {
            true => ("standard input".to_owned(), Box::new(io::stdin())),
            false => (path.display().to_string(), Box::new(File::open(path).with_context(|| cannot_read(path))?)),
        };
        let findings = logs.read(log, stop)?;
        warnings.extend(findings.warnings().iter().map(|warning| format!("{name}: {warning}")));
        errors.extend(findings.error().filter(|_| !stop.is_set()).map(|error| format!("{name}: {error}")));
    }
    let interrupted = stop.is_set();
    // Messages come after the rows, where a terminal still shows them.
    let written = logs.write(flags.window, &mut table);
    for warning in warnings.iter().chain(written.iter().flatten()) {
        warn(warning);
    }
    for error in errors.iter() {
        eprintln!("error: {error}");
    }
    if interrupted {
        warn("interrupted: the rows cover only what had been read");
    }
    written?;
    Ok(if interrupted { INTERRUPTED } else { u8::from(!errors.is_empty()) }.into())
}

fn cannot_read(path: &Path) -> String {
    let is_address = path.to_string_lossy().rsplit_once(':').is_some_and(|(_, port)| port.parse::<u16>().is_ok());
    format!("cannot read {}{}", path.display(), if is_address { " (a URL starts with http://)" } else { "" })
}

/// Finds a mistyped name before the reading starts. A log that is named twice must not count as two engines.
fn distinct_logs(flags: &StatsFlags) -> Result<Vec<&Path>> {
    let identity = |file: std::fs::Metadata| (file.dev(), file.ino());
    let output =
        flags.output.as_ref().and_then(|path| path.metadata().ok()).filter(|file| file.is_file()).map(identity);
    let mut seen = HashSet::new();
    let mut paths = Vec::new();
    for path in &flags.sources {
        let file = if path == Path::new(STANDARD_INPUT) { Path::new("/dev/stdin") } else { path };
        let file = file.metadata().with_context(|| cannot_read(path))?;
        ensure!(!file.is_dir(), "{} is a folder: name the logs in it", path.display());
        let file = identity(file);
        ensure!(output != Some(file), "--output would overwrite the log {}", path.display());
        if seen.insert(file) {
            paths.push(path.as_path());
        }
    }
    Ok(paths)
}

/// A file that keeps what it holds until there is a row to replace it.
struct Output {
    file: File,
    is_stale: bool,
}

impl Output {
    fn open(flags: &StatsFlags) -> Result<BufWriter<Box<dyn Write>>> {
        let Some(path) = flags.output.as_deref().filter(|path| *path != Path::new("-")) else {
            return Ok(BufWriter::with_capacity(1 << 16, Box::new(io::stdout())));
        };
        let file = File::options().write(true).create(true).truncate(false).open(path);
        let file = file.with_context(|| format!("cannot write {}", path.display()))?;
        let is_stale = file.metadata().map(|about| about.is_file() && about.len() > 0)?;
        ensure!(flags.overwrite || !is_stale, "{} exists; name another file, or pass --overwrite", path.display());
        Ok(BufWriter::with_capacity(1 << 16, Box::new(Self { file, is_stale })))
    }
}

impl Write for Output {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        if std::mem::take(&mut self.is_stale) {
            self.file.set_len(0)?;
        }
        self.file.write(bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        self.file.flush()
    }
}
