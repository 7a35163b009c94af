//! Runs a grammar, a template or a schema in a child process: one thread works, and the other watches what that takes.

use std::io::{Write, stdin, stdout};
use std::sync::mpsc::{RecvTimeoutError, channel};
use std::time::Duration;

use anyhow::Result;
use tokenmill_common::ProcessStats;

pub use crate::children::set_command;
use crate::children::{Task, TaskResult};
pub use crate::limiter::Busy;
use crate::template::{self, TemplateFault};
use crate::{grammar, schema};

/// Of the processor's time, so that a busy machine refuses no more than an idle one.
const MAX_SECONDS: f64 = 5.0;
const MAX_BYTES: u64 = 512 << 20;
/// A child that holds more than this after a task ends, which returns it.
const MAX_IDLE_BYTES: u64 = 64 << 20;
const STACK_BYTES: usize = 16 << 20;
const WATCH_INTERVAL: Duration = Duration::from_millis(5);

/// Does the tasks on standard input until that ends, or until one goes past a limit. Then the process must end.
pub fn serve() -> Result<()> {
    // A crash is an answer here, and worth no core file.
    rlimit::setrlimit(rlimit::Resource::CORE, 0, 0)?;
    for line in stdin().lines() {
        let task = serde_json::from_str(&line?)?;
        let before = ProcessStats::now()?;
        let (sender, receiver) = channel();
        writeln!(stdout())?;
        std::thread::Builder::new().stack_size(STACK_BYTES).spawn(move || sender.send(perform(task)))?;
        let result = loop {
            match receiver.recv_timeout(WATCH_INTERVAL) {
                Ok(result) => break result,
                Err(RecvTimeoutError::Disconnected) => break TaskResult::Invalid("it made the library panic".into()),
                Err(RecvTimeoutError::Timeout) => {}
            }
            if let Some(limit) = exceeded_limit(&before, &ProcessStats::now()?) {
                break TaskResult::Exceeded(limit);
            }
        };
        writeln!(stdout(), "{}", serde_json::to_string(&result)?)?;
        if matches!(result, TaskResult::Exceeded(_)) || ProcessStats::now()?.resident_bytes > MAX_IDLE_BYTES {
            break;
        }
    }
    Ok(())
}

fn perform(task: Task) -> TaskResult {
    let invalid = |error: anyhow::Error| TaskResult::Invalid(format!("{error:#}"));
    match task {
        Task::Grammar { sources, vocab_size } => match grammar::try_out(sources, vocab_size) {
            Ok(()) => TaskResult::Passed(String::new()),
            Err(error) if error.is::<grammar::TooCostly>() => TaskResult::Exceeded(error.to_string()),
            Err(error) => invalid(error),
        },
        Task::Template { source, work } => match template::perform(&source, &work) {
            Ok(text) => TaskResult::Passed(text),
            Err(TemplateFault::Conversation(error)) => TaskResult::Failed(format!("{error:#}")),
            Err(TemplateFault::Template(error)) => invalid(error),
        },
        Task::Check { schema, json } => {
            let check = |schema| schema::check_here(&schema, json.as_deref());
            serde_json::from_str(&schema)
                .map_err(Into::into)
                .and_then(check)
                .map_or_else(invalid, |()| TaskResult::Passed(String::new()))
        }
    }
}

fn exceeded_limit(before: &ProcessStats, now: &ProcessStats) -> Option<String> {
    if now.resident_bytes.saturating_sub(before.resident_bytes) > MAX_BYTES {
        return Some(format!("it may take at most {} MiB of memory", MAX_BYTES >> 20));
    }
    let is_late = now.cpu_seconds - before.cpu_seconds > MAX_SECONDS;
    is_late.then(|| format!("it may take at most {MAX_SECONDS} seconds of processor time"))
}
