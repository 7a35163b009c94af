//! Runs a file in OpenAI's batch format: a request on each line, and a result for each, in the same order.

pub(crate) mod fields;
mod input;
mod output;
mod record;

use std::collections::BTreeMap;
use std::fs::File;
use std::os::fd::AsFd;
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use blake3::Hash;
use tokenmill_server::LocalApi;
use tokenmill_service::Service;
use tokio::sync::{Semaphore, mpsc};
use tokio::task::JoinSet;

use self::input::{Line, Lines};
use self::output::Output;
use self::record::{Answer, Answerer};

/// Requests that run, and results that wait for an earlier one. No line starts while they take more than this.
const MAX_HELD_BYTES: usize = 64 << 20;
/// Lines whose recordings are in memory at once, which a short line does not show.
const MAX_RECORDINGS: usize = 16;
const LOGGED_FAILURES: u64 = 10;

#[derive(Clone, Debug, Default)]
pub struct BatchOptions {
    /// Whatever decides the results, besides the requests. A run goes on only from one whose settings were the same.
    pub settings: String,
    /// Seeds each request that has no seed, by its place in the file.
    pub seed: Option<u64>,
    /// Starts from the first line, whatever the output holds.
    pub overwrite: bool,
    /// Requests in flight at once.
    pub concurrency: usize,
    /// How much of the finished requests the prefix cache may grow for, from this run on. `None` lets it fill up.
    pub idle_cache_tokens: Option<usize>,
}

/// In requests, those of earlier runs included.
#[derive(Clone, Copy, Debug, Default)]
pub struct Progress {
    /// Unknown for a pipe.
    pub total: Option<u64>,
    /// Those whose records are written, failed or not.
    pub done: u64,
    pub failed: u64,
}

pub struct Batch {
    lines: Lines,
    output: Output,
    options: BatchOptions,
    progress: Progress,
}

impl Batch {
    /// Finds where an earlier run stopped. It needs no model, and changes no result. `-` is standard input or output.
    pub fn open(input: &Path, output: &Path, options: BatchOptions) -> Result<Self> {
        let cannot_read = || format!("cannot read {}", input.display());
        let is_standard = input == Path::new("-") || input == Path::new("/dev/stdin");
        let source = match is_standard {
            true => std::io::stdin().as_fd().try_clone_to_owned()?.into(),
            false => File::open(input).with_context(cannot_read)?,
        };
        let about = source.metadata()?;
        ensure!(!about.is_dir(), "{} is a folder, and not a file of requests", input.display());
        let count = || Lines::new(File::open(input)?).count();
        let total = (about.is_file() && !is_standard).then(count).transpose().with_context(cannot_read)?;

        let mut output = Output::open(output)?;
        let target = output.file.metadata()?;
        let is_same = about.is_file() && (about.dev(), about.ino()) == (target.dev(), target.ino());
        ensure!(!is_same, "the input and the output are the same file");
        let mut lines = Lines::new(source);
        let mut progress = Progress { total, ..Progress::default() };
        if !options.overwrite {
            let advice = format!("cannot go on from {} (name another file, or pass --overwrite)", output.name);
            output.resume(&mut lines, &options.settings, &mut progress).context(advice)?;
        }
        Ok(Self { lines, output, options, progress })
    }

    pub fn progress(&self) -> Progress {
        self.progress
    }

    /// Fails if the earlier results name other files than those of `fingerprint`.
    pub fn check_model(&self, fingerprint: impl FnOnce() -> Result<Hash>) -> Result<()> {
        let Some(earlier) = &self.output.model else { return Ok(()) };
        ensure!(
            *earlier == model_id(fingerprint()?),
            "the results in {} are from other files of this model, its adapters or its template; name another file, or \
             pass --overwrite",
            self.output.name
        );
        Ok(())
    }

    /// Calls `report` whenever records were written. It blocks its thread to write them, so give it to `block_on`.
    ///
    /// `model` is a fingerprint of the files that `service` was loaded from.
    pub async fn run(self, service: &Arc<Service>, model: Hash, mut report: impl FnMut(Progress)) -> Result<Progress> {
        self.check_model(|| Ok(model))?;
        let Self { lines, mut output, options, progress } = self;
        output.begin()?;
        if let (Some(engine), Some(tokens)) = (service.decoder(), options.idle_cache_tokens) {
            engine.cap_idle_cache(tokens)?;
        }
        let mut lines = read_ahead(lines)?;
        let mut has_more = true;
        let answerer = Arc::new(Answerer {
            service: service.clone(),
            api: LocalApi::new(service)?,
            options,
            model: model_id(model),
            recordings: Semaphore::new(MAX_RECORDINGS),
        });
        let mut running = JoinSet::new();
        let mut window = Window { progress, ..Window::default() };
        loop {
            let has_capacity =
                running.len() < answerer.options.concurrency.max(1) && window.held_bytes < MAX_HELD_BYTES;
            tokio::select! {
                line = lines.recv(), if has_more && has_capacity => {
                    let Some(line) = line.transpose().context("cannot read the input")? else {
                        has_more = false;
                        continue;
                    };
                    let answerer = answerer.clone();
                    let len = line.bytes.as_ref().map_or(0, Vec::len);
                    window.held_bytes += len;
                    running.spawn(async move { (line.index, len, answerer.answer(line).await) });
                }
                Some(first) = running.join_next() => {
                    for ended in [first].into_iter().chain(std::iter::from_fn(|| running.try_join_next())) {
                        let (index, len, answer) = ended?;
                        window.finish(index, len, answer?);
                    }
                    output.append(&window.take_ready())?;
                    report(window.progress);
                }
                else => return output.sync().map(|()| window.progress),
            }
        }
    }
}

/// Ends each record's `request_id`.
fn model_id(fingerprint: Hash) -> String {
    fingerprint.to_hex()[..8].to_owned()
}

/// A file of results from which a batch of these requests can go on, with empty settings.
#[cfg(any(test, feature = "fuzzing"))]
pub fn results_for(requests: &'static [u8]) -> Vec<u8> {
    let mut lines = Lines::new(requests);
    let result = |line| format!("{{\"id\":\"{}\",\"error\":null}}\n", record::record_id("", &line)).into_bytes();
    std::iter::from_fn(|| lines.read().unwrap()).flat_map(result).collect()
}

/// On a thread of its own, since a pipe may keep it waiting while results are due.
fn read_ahead(mut lines: Lines) -> Result<mpsc::Receiver<std::io::Result<Line>>> {
    let (sender, receiver) = mpsc::channel(4);
    std::thread::Builder::new().name("batch-input".into()).spawn(move || {
        std::iter::from_fn(|| lines.read().transpose()).all(|line| sender.blocking_send(line).is_ok())
    })?;
    Ok(receiver)
}

/// Puts results back into the input's order.
#[derive(Default)]
struct Window {
    finished: BTreeMap<u64, Answer>,
    held_bytes: usize,
    progress: Progress,
}

impl Window {
    fn finish(&mut self, index: u64, request_bytes: usize, answer: Answer) {
        self.held_bytes = self.held_bytes - request_bytes + answer.text.capacity();
        self.finished.insert(index, answer);
    }

    fn take_ready(&mut self) -> Vec<u8> {
        let mut records = Vec::new();
        while let Some(Answer { text, failure }) = self.finished.remove(&self.progress.done) {
            self.held_bytes -= text.capacity();
            self.progress.done += 1;
            self.progress.failed += u64::from(failure.is_some());
            if let Some((number, cause)) = failure.filter(|_| self.progress.failed <= LOGGED_FAILURES) {
                tracing::warn!("The request on line {number} failed: {cause}");
            }
            records.extend(text);
        }
        records
    }
}
