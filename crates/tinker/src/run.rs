//! A training run. Its requests may arrive in any order, and take effect in the order of their numbers.

use std::collections::BTreeMap;
use std::sync::Mutex;
use std::sync::mpsc::{Receiver, RecvTimeoutError, Sender, channel};
use std::time::Duration;

use anyhow::Result;
use tokenmill_common::lock;
use tokenmill_train::{LoraConfig, Trainer};

use crate::futures::Promise;
use crate::outcome::Outcome;

/// The SDK gives up on a submission after five minutes.
const GAP_TIMEOUT: Duration = Duration::from_secs(330);

pub type Work<T> = Box<dyn FnOnce(&mut T) -> Result<Outcome> + Send>;

struct Operation<T> {
    /// Without one it runs as it arrives.
    number: Option<u64>,
    work: Work<T>,
    promise: Promise,
}

/// What a run's requests work on.
pub struct RunState {
    pub trainer: Trainer,
    /// Whether the latest `forward_backward` failed, and no `optim_step` has come since.
    pub lacks_gradients: bool,
}

impl From<Trainer> for RunState {
    fn from(trainer: Trainer) -> Self {
        Self { trainer, lacks_gradients: false }
    }
}

/// Dropping it lets the operations that are next in sequence finish, and then frees the trainer.
pub struct Run {
    pub config: LoraConfig,
    pub last_request: Mutex<jiff::Timestamp>,
    operations: Sender<Operation<RunState>>,
}

impl Run {
    /// `promise` gets `created` once `create` has succeeded.
    pub fn start(
        config: LoraConfig,
        create: impl FnOnce() -> Result<Trainer> + Send + 'static,
        (promise, created): (Promise, Outcome),
    ) -> std::io::Result<Self> {
        let (operations, inbox) = channel();
        std::thread::Builder::new().name("trainer".into()).spawn(move || match create() {
            Ok(trainer) => {
                promise.resolve(created);
                work_in_order(RunState::from(trainer), &inbox, GAP_TIMEOUT);
            }
            Err(error) => promise.resolve(error.into()),
        })?;
        Ok(Self { config, last_request: jiff::Timestamp::now().into(), operations })
    }

    pub fn submit(&self, number: Option<u64>, work: Work<RunState>, promise: Promise) {
        *lock(&self.last_request) = jiff::Timestamp::now();
        if let Err(refused) = self.operations.send(Operation { number, work, promise }) {
            refused.0.promise.resolve(Outcome::fault("This model could not be created, or its trainer has failed."));
        }
    }
}

fn work_in_order<T>(mut state: T, inbox: &Receiver<Operation<T>>, gap_timeout: Duration) {
    let mut perform = |Operation { work, promise, .. }| promise.resolve(work(&mut state).unwrap_or_else(Outcome::from));
    let mut next = 1;
    let mut early = BTreeMap::new();
    loop {
        match inbox.recv_timeout(if early.is_empty() { Duration::MAX } else { gap_timeout }) {
            Ok(operation) => match operation.number {
                None => perform(operation),
                Some(number) if number >= next => drop(early.insert(number, operation)),
                Some(number) => {
                    operation.promise.resolve(anyhow::anyhow!("the turn of request {number} has passed").into())
                }
            },
            // Going on could step the optimizer on part of a batch.
            Err(RecvTimeoutError::Timeout) => {
                let missing = next;
                for (number, Operation { promise, .. }) in std::mem::take(&mut early) {
                    promise.resolve(
                        anyhow::anyhow!("request {missing} never came, so request {number} did not run").into(),
                    );
                    next = number.saturating_add(1);
                }
            }
            Err(RecvTimeoutError::Disconnected) => return,
        }
        while let Some(operation) = early.remove(&next) {
            perform(operation);
            next = next.saturating_add(1);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::super::futures::{Futures, Poll};
    use super::super::quota::QuotaClass;
    use super::*;

    /// Each result is the numbers that had run by then, or the failure.
    struct TestRun(Futures, Sender<Operation<Vec<u64>>>);

    impl TestRun {
        fn new(gap_timeout: Duration) -> Self {
            let (sender, inbox) = channel();
            std::thread::spawn(move || work_in_order(Vec::new(), &inbox, gap_timeout));
            Self(Futures::default(), sender)
        }

        fn submit(&self, number: u64) {
            let work = Box::new(move |seen: &mut Vec<u64>| {
                seen.push(number);
                Ok(Outcome::Plain(seen.clone().into()))
            });
            let promise = self.0.open(&number.to_string(), QuotaClass::Training).unwrap().unwrap();
            self.1.send(Operation { number: Some(number), work, promise }).unwrap();
        }

        async fn result(&self, number: u64) -> String {
            let Poll::Ready(outcome) = self.0.poll(&number.to_string(), Duration::from_secs(60)).await else {
                panic!()
            };
            match &*outcome {
                Outcome::Plain(seen) => seen.to_string(),
                Outcome::Failed { message, .. } => message.clone(),
                _ => unreachable!(),
            }
        }
    }

    #[tokio::test]
    async fn any_order_of_arrival_runs_in_order() {
        let (mut rng, mut numbers) = (fastrand::Rng::with_seed(1), [1, 2, 3, 4, 5, 6]);
        for _ in 0..50 {
            rng.shuffle(&mut numbers);
            let run = TestRun::new(GAP_TIMEOUT);
            numbers.iter().for_each(|&number| run.submit(number));
            assert_eq!(run.result(6).await, "[1,2,3,4,5,6]");
        }
    }

    /// The trainer may be half changed, so it must not go on.
    #[tokio::test]
    async fn a_panic_ends_its_own_run_and_leaves_nobody_waiting() {
        let (run, other) = (TestRun::new(GAP_TIMEOUT), TestRun::new(GAP_TIMEOUT));
        run.submit(2);
        let (work, promise) = (
            Box::new(|_: &mut Vec<u64>| panic!("a planted fault")),
            run.0.open("1", QuotaClass::Training).unwrap().unwrap(),
        );
        run.1.send(Operation { number: Some(1), work, promise }).unwrap();
        assert_eq!([run.result(1).await, run.result(2).await], ["The work ended without a result; see the log."; 2]);
        other.submit(1);
        assert_eq!(other.result(1).await, "[1]");
    }

    #[tokio::test]
    async fn a_gap_fails_what_waits_on_it_and_the_run_goes_on() {
        let run = TestRun::new(Duration::from_millis(1));
        [1, 3].into_iter().for_each(|number| run.submit(number));
        assert_eq!(run.result(3).await, "request 2 never came, so request 3 did not run");
        [2, 4].into_iter().for_each(|number| run.submit(number));
        assert_eq!([run.result(2).await, run.result(4).await], ["the turn of request 2 has passed", "[1,4]"]);
    }
}
