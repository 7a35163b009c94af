//! The child processes in which grammars and templates run under limits.
//!
//! Both are programs, and the libraries that run them can be made to take any time, memory or stack. A thread cannot
//! be stopped, and its stack overflow ends the server. A process can be, and ends alone.

use std::ffi::OsString;
use std::io::{self, BufRead, BufReader, Write};
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::process::{Child, ChildStdout, Command, ExitStatus, Stdio};
use std::sync::{Mutex, OnceLock};

use anyhow::{Result, anyhow};
use serde::{Deserialize, Serialize};

use crate::limiter::{Busy, ConcurrencyLimiter, MAX_WAITING};
use crate::lock;

/// How a process ends that has run out of stack or memory.
const SIGABRT: i32 = 6;
const SIGSEGV: i32 = 11;

static COMMAND: OnceLock<Vec<OsString>> = OnceLock::new();
/// For the grammars and templates that clients send.
pub(crate) static CLIENTS: ConcurrencyLimiter = ConcurrencyLimiter::new(MAX_WAITING);
/// For finished outputs, which are never turned away.
pub(crate) static CHECKS: ConcurrencyLimiter = ConcurrencyLimiter::new(usize::MAX);
/// Children that wait for more work.
static IDLE: Mutex<Vec<Worker>> = Mutex::new(Vec::new());

/// A line of JSON. The child answers with an empty line once it has read that, and then with a [`TaskResult`].
#[derive(Serialize, Deserialize)]
pub(crate) enum Task {
    Grammar {
        sources: Vec<(String, String)>,
        vocab_size: usize,
    },
    /// The work is JSON of its own, since that may be nested as deeply as JSON is read.
    Template {
        source: String,
        work: String,
    },
    Check {
        schema: String,
        json: Option<String>,
    },
}

#[derive(Serialize, Deserialize)]
pub(crate) enum TaskResult {
    /// With what a template wrote.
    Passed(String),
    Invalid(String),
    /// A template that is valid has refused the conversation.
    Failed(String),
    /// The limit that it went past.
    Exceeded(String),
}

/// Turns the sandbox on for this process. `words` start a program that calls [`serve`](crate::sandbox::serve).
pub fn set_command(words: Vec<OsString>) {
    COMMAND.get_or_init(|| words);
}

pub(crate) fn is_on() -> bool {
    COMMAND.get().is_some()
}

/// Call it only if children [are on](is_on). Work that no child can do is refused, and never runs without limits.
pub(crate) fn run(task: &Task, limiter: &ConcurrencyLimiter) -> Result<TaskResult, Busy> {
    let words = COMMAND.get().expect("children are on");
    let _permit = limiter.acquire()?;
    let line = serde_json::to_string(task).expect("a task has string keys") + "\n";
    // A child may have been killed through no fault of its task's, but hardly two in a row.
    for _ in 0..2 {
        let mut worker = give_to_a_child(words, &line).map_err(|error| {
            tracing::error!("No child process can run a grammar or a template: {error:#}");
            Busy("This grammar or template runs in a child process, and the server cannot start one.".into())
        })?;
        if let Some(result) = worker.read_line().ok().and_then(|line| serde_json::from_str(&line).ok()) {
            if !matches!(result, TaskResult::Exceeded(_)) {
                lock(&IDLE).push(worker);
            }
            return Ok(result);
        }
        match worker.end() {
            Ok(status) if matches!(status.signal(), Some(SIGABRT | SIGSEGV)) => break,
            Ok(status) => tracing::warn!("The sandbox of a grammar or a template ended with {status}."),
            Err(error) => tracing::warn!("The sandbox of a grammar or a template was lost: {error}"),
        }
    }
    Ok(TaskResult::Exceeded("it ran out of stack or memory".into()))
}

/// Ends the children that wait for work, and so frees their memory.
pub(crate) fn end_idle() {
    lock(&IDLE).retain(|worker| worker.parent != std::process::id());
}

fn give_to_a_child(words: &[OsString], line: &str) -> Result<Worker> {
    // A fork of this process must leave its parent's children alone.
    let waiting = lock(&IDLE).pop_if(|worker| worker.parent == std::process::id());
    // One that waited may have ended since.
    waiting.and_then(|worker| worker.give(line).ok()).map_or_else(|| Worker::start(words)?.give(line), Ok)
}

struct Worker {
    process: Child,
    parent: u32,
    output: BufReader<ChildStdout>,
}

impl Worker {
    fn start(words: &[OsString]) -> Result<Self> {
        let mut command = Command::new(&words[0]);
        command.args(&words[1..]).stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::null());
        // Ctrl-C is for the server, which lets requests finish. Python must import nothing from the current folder.
        command.process_group(0).env("PYTHONSAFEPATH", "1");
        let mut process = command.spawn().map_err(|error| anyhow!("cannot start {:?}: {error}", words[0]))?;
        let output = BufReader::new(process.stdout.take().expect("it is piped"));
        Ok(Self { process, parent: std::process::id(), output })
    }

    fn give(mut self, line: &str) -> Result<Self> {
        self.process.stdin.as_ref().expect("it is piped").write_all(line.as_bytes())?;
        anyhow::ensure!(self.read_line()? == "\n", "the child process did not take it");
        Ok(self)
    }

    fn read_line(&mut self) -> io::Result<String> {
        let mut line = String::new();
        self.output.read_line(&mut line).map(|_| line)
    }

    /// A child that is already on its way out keeps its own status.
    fn end(&mut self) -> io::Result<ExitStatus> {
        self.process.kill().and_then(|()| self.process.wait())
    }
}

impl Drop for Worker {
    fn drop(&mut self) {
        // This fails only for a process that is gone.
        let _ = self.end();
    }
}
