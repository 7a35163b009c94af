//! The jobs that a worker's thread owns, and its step.

use std::collections::BTreeMap;
use std::ops::Range;
use std::time::Instant;

use tokenmill_cpu::{Turn, Turns};
use tokenmill_scheduler::may_overtake;

use super::Runner;
use crate::guard::{guarded, ignore_panic};
use crate::pause::{ALL, Observer, Pause, StepLoop};
use crate::queue::QueuePermit;
use crate::stats::OutputTimes;
use crate::{Finish, FinishedSample, StepStats};

/// How many waiting jobs a shorter one may pass.
const MAX_PASSED_OVER: usize = 64;

type Reply<T> = Box<dyn FnOnce(Result<T, Finish>) + Send>;
type Ended<T> = (JobRecord<T>, Result<T, Finish>);

pub struct Running<R: Runner> {
    pub job: R::Job,
    pub state: R::State,
    /// The runner adds to it, for the statistics.
    pub generated_tokens: usize,
    pub outcome: Option<Result<R::Output, String>>,
    /// The runner sets it in a step after which dropping `state` loses no work.
    pub can_yield: bool,
    record: JobRecord<R::Output>,
}

pub struct Waiting<R: Runner> {
    pub job: R::Job,
    pub record: JobRecord<R::Output>,
}

/// A job's sort key in the queue. Each round has one job of every submission, so that submissions take turns.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct QueueKey {
    priority: i64,
    round: u64,
    id: u64,
}

/// What the worker keeps of a job.
pub struct JobRecord<T> {
    key: QueueKey,
    prompt_tokens: usize,
    generated_tokens: usize,
    arrival: Instant,
    started: Option<Instant>,
    output_times: OutputTimes,
    /// Set after a step with this job panicked. It then runs alone, to find the job at fault.
    runs_alone: bool,
    permit: Option<QueuePermit>,
    reply: Reply<T>,
}

pub struct WorkerLoop<R: Runner> {
    waiting: BTreeMap<QueueKey, Waiting<R>>,
    /// The latest round that a job has started in.
    round: u64,
    running: Vec<Running<R>>,
    /// Jobs whose replies wait until the step's statistics are out.
    ended: Vec<Ended<R::Output>>,
    /// `None` while the worker sleeps.
    runner: Option<R>,
    max_running: usize,
    turns: Turns,
    turn: Option<Turn>,
    pause: Pause<Waiting<R>>,
    observers: Vec<Observer>,
    stats: StepStats,
}

impl<T> JobRecord<T> {
    /// `index` is the job's position in its submission.
    pub fn new(
        prompt_tokens: usize,
        priority: i64,
        index: usize,
        arrival: Instant,
        permit: QueuePermit,
        reply: Reply<T>,
    ) -> Self {
        let key = QueueKey { priority, round: index as u64, id: 0 };
        Self {
            key,
            prompt_tokens,
            generated_tokens: 0,
            arrival,
            started: None,
            output_times: OutputTimes::default(),
            runs_alone: false,
            permit: Some(permit),
            reply,
        }
    }

    /// Records that a step gave the job `tokens` more tokens, or its result.
    fn advance(&mut self, tokens: usize, now: Instant, stats: &mut StepStats) {
        self.generated_tokens += tokens;
        stats.generated_tokens += tokens;
        let is_first = self.output_times.is_empty();
        if is_first {
            stats.prompts.push((self.prompt_tokens, 0));
            stats.computed_prompt_tokens += self.prompt_tokens;
        }
        if is_first || tokens > 0 {
            self.output_times.record(self.arrival, now, stats);
        }
    }

    fn close(&self, finish: &Finish, stats: &mut StepStats) {
        if let Finish::Error(cause) = finish {
            tracing::error!("A request failed: {cause}");
        }
        let [queue_time, prefill_time, decode_time] =
            self.output_times.phases(self.arrival, self.started, Instant::now());
        stats.finished_samples.push(FinishedSample {
            reason: finish.reason(),
            prompt_tokens: self.prompt_tokens,
            cached_tokens: 0,
            computed_tokens: if self.started.is_some() { self.prompt_tokens } else { 0 },
            generated_tokens: self.generated_tokens,
            max_tokens: self.generated_tokens,
            preemptions: 0,
            queue_time,
            prefill_time,
            decode_time,
        });
        stats.finished_requests.push((1, self.generated_tokens));
    }
}

impl<R: Runner> WorkerLoop<R> {
    /// The worker starts asleep.
    pub fn new(turns: Turns, max_running: usize) -> Self {
        Self {
            waiting: BTreeMap::new(),
            round: 0,
            running: Vec::new(),
            ended: Vec::new(),
            runner: None,
            max_running,
            turns,
            turn: None,
            pause: Pause::asleep(),
            observers: Vec::new(),
            stats: StepStats::default(),
        }
    }

    fn advance(&mut self) {
        match &mut self.turn {
            Some(turn) => turn.share(),
            None => self.turn = Some(self.turns.take()),
        }
        self.admit();
        let runner = self.runner.as_mut().expect("a step has its runner");
        let running = &mut self.running;
        let panic = if running.is_empty() { None } else { guarded(|| runner.step(running)).err() };
        let now = Instant::now();
        if let ([only], Some(panic)) = (&mut running[..], &panic) {
            only.outcome = Some(Err(panic.clone()));
        }
        for Running { generated_tokens, outcome, record, .. } in running.iter_mut() {
            let tokens = generated_tokens.saturating_sub(record.generated_tokens);
            if tokens > 0 || matches!(outcome, Some(Ok(_))) {
                record.advance(tokens, now, &mut self.stats);
            }
            record.runs_alone |= panic.is_some();
        }
        for Running { outcome, record, .. } in running.extract_if(.., |running| running.outcome.is_some()) {
            let outcome = outcome.expect("the job has ended");
            self.ended.push((record, outcome.map_err(Finish::Error)));
        }
        if panic.is_some() {
            self.requeue();
        }
        for index in (0..self.running.len()).rev() {
            if std::mem::take(&mut self.running[index].can_yield) {
                self.yield_to_shorter(index);
            }
        }
    }

    /// Gives a job's slot to one with at most a quarter of its work. It keeps its place in the queue.
    fn yield_to_shorter(&mut self, index: usize) {
        let Running { job, record, .. } = &self.running[index];
        let is_shorter = |other: &&Waiting<R>| {
            let may_share = !record.runs_alone && !other.record.runs_alone;
            may_share
                && other.record.key.priority <= record.key.priority
                && may_overtake(R::work_left(&other.job) as f64, R::work_left(job) as f64)
        };
        let Some(shorter) = self.waiting.values().take(MAX_PASSED_OVER).find(is_shorter) else { return };
        let key = shorter.record.key;
        let Running { job, record, .. } = self.running.remove(index);
        self.waiting.insert(record.key, Waiting { job, record });
        self.start(key);
    }

    /// Jobs of the same priority may pass one that the runner refuses, as short inputs pass a long one.
    fn admit(&mut self) {
        let mut refused = None::<QueueKey>;
        let openings = self.max_running - self.running.len();
        for key in Vec::from_iter(self.waiting.keys().copied().take(openings.saturating_add(MAX_PASSED_OVER))) {
            let runs_alone = self.waiting[&key].record.runs_alone;
            if self.running.len() == self.max_running
                || self.running.first().is_some_and(|first| first.record.runs_alone || runs_alone)
                || refused.is_some_and(|refused| refused.priority < key.priority)
            {
                return;
            }
            if !self.start(key) {
                refused = Some(key);
            }
        }
    }

    /// Returns false if the job must wait for others to end.
    fn start(&mut self, key: QueueKey) -> bool {
        let runner = self.runner.as_mut().expect("a step has its runner");
        let state = match guarded(|| runner.admit(&self.waiting[&key].job, &self.running)) {
            Ok(None) if !self.running.is_empty() => return false,
            admitted => admitted.and_then(|state| state.ok_or("the model has no capacity for this request".into())),
        };
        let Waiting { job, mut record } = self.waiting.remove(&key).expect("the job waits");
        self.round = self.round.max(record.key.round);
        record.started.get_or_insert_with(Instant::now);
        record.permit = None;
        let generated_tokens = record.generated_tokens;
        match state {
            Ok(state) => {
                self.running.push(Running { job, state, generated_tokens, outcome: None, can_yield: false, record })
            }
            Err(cause) => self.ended.push((record, Err(Finish::Error(cause)))),
        }
        true
    }

    fn requeue(&mut self) {
        for Running { job, record, .. } in self.running.drain(..) {
            self.waiting.insert(record.key, Waiting { job, record });
        }
    }

    fn end(&mut self, ids: Range<u64>, finish: &Finish) {
        let running = self.running.extract_if(.., |running| ids.contains(&running.record.key.id));
        let waiting = self.waiting.extract_if(.., |key, _| ids.contains(&key.id));
        let records = running.map(|running| running.record).chain(waiting.map(|(_, waiting)| waiting.record));
        self.ended.extend(records.map(|record| (record, Err(finish.clone()))));
    }

    /// Sends statistics before results, so that a client that has its answer also finds it in the metrics.
    fn report(&mut self) {
        let running = self.running.len();
        let waiting = self.waiting.len() + self.pause.held();
        let mut stats = StepStats { running, waiting, ..std::mem::take(&mut self.stats) };
        for (record, result) in &self.ended {
            record.close(result.as_ref().err().unwrap_or(&Finish::Stopped), &mut stats);
        }
        for observer in &mut self.observers {
            ignore_panic(|| observer(&stats));
        }
        for (JobRecord { reply, permit, .. }, result) in self.ended.drain(..) {
            drop(permit);
            ignore_panic(|| reply(result));
        }
    }
}

impl<R: Runner> StepLoop for WorkerLoop<R> {
    type Request = Waiting<R>;
    type Runner = R;

    fn pause_state(&mut self) -> &mut Pause<Waiting<R>> {
        &mut self.pause
    }

    fn observers(&mut self) -> &mut Vec<Observer> {
        &mut self.observers
    }

    fn has_runner(&self) -> bool {
        self.runner.is_some()
    }

    fn replace_runner(&mut self, runner: Option<R>) {
        self.requeue();
        self.runner = runner;
    }

    fn add(&mut self, id: u64, mut waiting: Waiting<R>) {
        waiting.record.key.id = id;
        waiting.record.key.round += self.round + 1;
        self.waiting.insert(waiting.record.key, waiting);
    }

    fn abort_started(&mut self, jobs: Range<u64>) {
        self.end(jobs, &Finish::Abort);
    }

    fn fail_started(&mut self, cause: String) {
        self.end(ALL, &Finish::Error(cause));
    }

    fn is_idle(&self) -> bool {
        (self.waiting.is_empty() && self.running.is_empty()) || self.pause.is_frozen()
    }

    fn step(&mut self) {
        if !self.is_idle() {
            self.advance();
        }
        self.report();
        if self.is_idle() {
            self.turn = None;
        }
    }
}
