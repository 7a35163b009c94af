//! Runs one step: sends requests for its duration, then waits for those in flight.
//!
//! Leaving out the replies that come after the end would leave out the slowest.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use tokio::sync::mpsc;
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep, sleep_until};

use super::progress::Progress;
use super::stream::{Conversation, Reply, Sender};
use super::tally::Tally;
use crate::prompts::Prompts;

/// A user whose request failed waits this long, or a server that is down would be asked without pause.
const PAUSE_AFTER_FAILURE: Duration = Duration::from_millis(100);
/// A step ends early if this many requests have failed for each user, and none has succeeded or still may.
const HOPELESS_FAILURES: u64 = 3;
/// Between users' first requests. Opening all connections at once would add our own queue to their latency.
const STAGGER: Duration = Duration::from_millis(1);
const PULSE: Duration = Duration::from_millis(10);

#[derive(Clone, Copy)]
pub enum Load {
    /// Each user sends again as soon as it has its reply.
    Closed,
    /// Requests a second.
    Constant(f64),
    Poisson(f64),
}

pub struct Step {
    pub id: String,
    pub users: usize,
    pub duration: Duration,
    pub load: Load,
}

impl Step {
    /// When requests arrive whatever the server does, from the start of the step.
    fn arrivals(&self, mut random: fastrand::Rng) -> impl Iterator<Item = Duration> {
        let (load, mut clock) = (self.load, 0.0);
        let seconds = (0u64..).map_while(move |number| match load {
            Load::Closed => None,
            Load::Constant(rate) => Some(number as f64 / rate),
            Load::Poisson(rate) => {
                let next = clock - (1.0 - random.f64()).ln() / rate;
                Some(std::mem::replace(&mut clock, next))
            }
        });
        seconds.map_while(|seconds| Duration::try_from_secs_f64(seconds).ok()).take_while(|at| *at < self.duration)
    }
}

pub struct Traffic {
    pub sender: Arc<Sender>,
    pub prompts: Prompts,
    pub random: fastrand::Rng,
}

/// The requests of one step. Dropping it hangs up on those in flight.
#[derive(Default)]
struct Users {
    busy: JoinSet<(Result<Reply>, Conversation)>,
    /// Conversations with a turn to come, which go before new ones.
    waiting: VecDeque<Conversation>,
}

impl Traffic {
    /// `tally` is right at every moment, so this may be dropped half way.
    pub async fn run(&mut self, step: &Step, tally: &mut Tally, progress: &Progress) -> Result<()> {
        let (began, is_closed) = (Instant::now(), matches!(step.load, Load::Closed));
        let end = began + step.duration;
        let mut arrivals = step.arrivals(self.random.fork()).map(|at| began + at).peekable();
        let (mut users, mut delays) = (Users::default(), own_delays());
        for user in 0..if is_closed { step.users as u32 } else { 0 } {
            self.send(&mut users, tally, STAGGER * user).await?;
        }
        loop {
            let arrival = arrivals.peek().copied();
            if users.busy.is_empty() && arrival.is_none() && Instant::now() >= end {
                return Ok(());
            }
            tokio::select! {
                // A user that is free by now must not be taken for busy.
                biased;
                Some(joined) = users.busy.join_next() => {
                    let (outcome, conversation) = joined?;
                    let pause = if outcome.is_ok() { Duration::ZERO } else { PAUSE_AFTER_FAILURE };
                    users.waiting.extend((outcome.is_ok() && conversation.goes_on()).then_some(conversation));
                    tally.record(outcome);
                    let has_hope = !tally.replies.is_empty() || !users.busy.is_empty();
                    if !has_hope && tally.failures() >= HOPELESS_FAILURES * step.users as u64 {
                        return Ok(());
                    }
                    if is_closed && Instant::now() + pause < end {
                        self.send(&mut users, tally, pause).await?;
                    }
                }
                () = sleep_until(arrival.unwrap_or(end)), if arrival.is_some() => {
                    arrivals.next();
                    match users.busy.len() < step.users {
                        true => self.send(&mut users, tally, Duration::ZERO).await?,
                        false => tally.dropped += 1,
                    }
                }
                Some(delay) = delays.recv() => {
                    tally.own_delays_ms.push(delay.as_secs_f64() * 1e3);
                    progress.show(began.elapsed(), tally);
                }
            }
        }
    }

    async fn send(&mut self, users: &mut Users, tally: &mut Tally, pause: Duration) -> Result<()> {
        let asked = Instant::now();
        let mut conversation = match users.waiting.pop_front() {
            Some(conversation) => conversation,
            // Having to yield to other tasks is not a wait for prompts.
            None => Conversation::new(tokio::task::unconstrained(self.prompts.next()).await?),
        };
        tally.prompt_wait += asked.elapsed();
        let sender = self.sender.clone();
        users.busy.spawn(async move {
            if !pause.is_zero() {
                sleep(pause).await;
            }
            (sender.send(&mut conversation).await, conversation)
        });
        tally.count_sent();
        Ok(())
    }
}

/// How late a task wakes that queues with the streams, which is how late they see their tokens.
fn own_delays() -> mpsc::UnboundedReceiver<Duration> {
    let (sender, receiver) = mpsc::unbounded_channel();
    tokio::spawn(async move {
        while !sender.is_closed() {
            let due = Instant::now() + PULSE;
            sleep_until(due).await;
            let _ = sender.send(due.elapsed());
        }
    });
    receiver
}

#[cfg(test)]
mod tests {
    use super::*;

    fn arrivals(load: Load, seconds: u64) -> Vec<f64> {
        let step = Step { id: String::new(), users: 1, duration: Duration::from_secs(seconds), load };
        step.arrivals(fastrand::Rng::with_seed(1)).map(|at| at.as_secs_f64()).collect()
    }

    #[test]
    fn constant_arrivals_start_at_once_and_do_not_drift() {
        assert_eq!(arrivals(Load::Constant(2.0), 2), [0.0, 0.5, 1.0, 1.5]);
        assert_eq!(arrivals(Load::Constant(0.1), 2), [0.0]);
        assert_eq!(arrivals(Load::Constant(30.0), 1000).len(), 30_000);
        assert!(arrivals(Load::Closed, 2).is_empty());
    }

    #[test]
    fn poisson_gaps_are_exponential() {
        let times = arrivals(Load::Poisson(50.0), 1000);
        assert!(times.len().abs_diff(50_000) < 700, "{}", times.len());
        for means in [0.1, 1.0, 3.0] {
            let longer = times.windows(2).filter(|pair| pair[1] - pair[0] > means / 50.0).count();
            assert!((longer as f64 / times.len() as f64 - f64::exp(-means)).abs() < 0.01);
        }
    }
}
