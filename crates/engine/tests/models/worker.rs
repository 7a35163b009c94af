//! The worker, on a runner that counts.

use std::sync::mpsc::{Receiver, channel};
use std::sync::{Arc, Mutex};
use std::time::Instant;

use tokenmill_engine::{
    Control, EngineOptions, Finish, Lifecycle, MemoryShare, PauseMode, Runner, Running, Submission, Worker, WorkerSpec,
};

use crate::support::options;

const PANICS: usize = 13;
const ONE_AT_A_TIME: usize = 4;
const ENDLESS: usize = usize::MAX;

type Steps = Arc<Mutex<Vec<Vec<usize>>>>;
type Replies = Receiver<(usize, Result<usize, Finish>)>;

/// A job takes as many steps as it says, from the start each time that it is admitted. It notes each step's jobs.
struct Counter(Steps);

impl Runner for Counter {
    type Job = usize;
    type State = usize;
    type Output = usize;

    fn prompt_tokens(_: &usize) -> usize {
        1
    }

    fn admit(&mut self, job: &usize, running: &[Running<Self>]) -> Option<usize> {
        (*job != ONE_AT_A_TIME || running.iter().all(|other| other.job != *job)).then_some(0)
    }

    fn step(&mut self, running: &mut [Running<Self>]) {
        self.0.lock().unwrap().push(running.iter().map(|running| running.job).collect());
        for Running { job, state, outcome, .. } in running {
            *state += 1;
            assert_ne!(*job, PANICS, "unlucky");
            *outcome = (state == job).then_some(Ok(*state));
        }
    }
}

fn asleep(options: &EngineOptions) -> anyhow::Result<(Worker<Counter>, Steps)> {
    let spec = WorkerSpec { vocab_size: 1, max_model_len: 1, weight_bytes: 600, working_bytes: 500 };
    let steps = Steps::default();
    let noted = steps.clone();
    Ok((Worker::start_asleep(spec, options, options.machine()?, move || Ok(Counter(noted.clone())))?, steps))
}

fn submit(worker: &Worker<Counter>, jobs: &[usize], priority: i64) -> (Submission, Replies) {
    let (sender, replies) = channel();
    let reply = move |index, result| sender.send((index, result)).unwrap_or_default();
    (worker.submit(jobs.to_vec(), priority, Instant::now(), reply).unwrap(), replies)
}

#[test]
fn jobs_join_by_priority_as_others_end() {
    let (worker, steps) = asleep(&EngineOptions { max_num_seqs: 2, ..options() }).unwrap();
    let (later, sooner) = (submit(&worker, &[1, 2], 5), submit(&worker, &[3], 0));
    worker.wake().unwrap();
    assert_eq!(Vec::from_iter(later.1.iter().chain(&sooner.1)), [(0, Ok(1)), (1, Ok(2)), (0, Ok(3))]);
    assert_eq!(*steps.lock().unwrap(), [[3, 1], [3, 2], [3, 2]]);
}

#[test]
fn only_jobs_as_urgent_pass_one_that_the_runner_refuses() {
    let (worker, steps) = asleep(&options()).unwrap();
    let submitted = [(&[ONE_AT_A_TIME, ONE_AT_A_TIME, 1][..], 0), (&[2], 1)]
        .map(|(jobs, priority)| submit(&worker, jobs, priority));
    worker.wake().unwrap();
    assert_eq!(submitted.iter().flat_map(|(_, replies)| replies).count(), 4);
    assert_eq!(steps.lock().unwrap()[..5], [&[4, 1][..], &[4], &[4], &[4], &[4, 2]]);
}

#[test]
fn a_panic_fails_only_the_job_at_fault() {
    let (worker, _) = asleep(&options()).unwrap();
    let (_submission, replies) = submit(&worker, &[2, PANICS, 3], 0);
    worker.wake().unwrap();
    let results: Vec<_> = replies.iter().map(|reply| reply.1).collect();
    assert!(
        matches!(&results[..], [Ok(2), Err(Finish::Error(cause)), Ok(3)] if cause.contains("unlucky")),
        "{results:?}"
    );
}

#[test]
fn a_sleep_keeps_or_aborts_running_jobs_and_drops_the_runner() {
    let (worker, steps) = asleep(&options()).unwrap();
    let (_submission, replies) = submit(&worker, &[ENDLESS, 1], 0);
    worker.wake().unwrap();
    assert_eq!(replies.recv(), Ok((1, Ok(1))));
    let awake = Arc::strong_count(&steps);
    worker.sleep(PauseMode::Keep).unwrap();
    assert_eq!((Arc::strong_count(&steps), worker.is_asleep()), (awake - 1, true));

    let (_held, answer) = submit(&worker, &[2], 0);
    worker.wake().unwrap();
    assert_eq!(answer.recv(), Ok((0, Ok(2))));
    assert!(steps.lock().unwrap().contains(&vec![ENDLESS, 2]));
    worker.sleep(PauseMode::Abort).unwrap();
    assert_eq!(replies.recv(), Ok((0, Err(Finish::Abort))));
}

#[test]
fn held_jobs_end_when_they_are_dropped_or_failed() {
    let (worker, _) = asleep(&options()).unwrap();
    let (dropped, failed) = (submit(&worker, &[1], 0).1, submit(&worker, &[1], 0));
    worker.control(Control::FailAll("no weights".into())).unwrap();
    assert_eq!(dropped.recv(), Ok((0, Err(Finish::Abort))));
    assert_eq!(failed.1.recv(), Ok((0, Err(Finish::Error("no weights".into())))));
}

#[test]
fn a_model_beyond_the_budget_is_refused() {
    let within = |most| asleep(&EngineOptions { memory_share: Some(MemoryShare { most, fair: 0 }), ..options() }).err();
    assert!(within(1100).is_none());
    assert!(within(1099).unwrap().to_string().contains("--memory-budget"));
}
