//! Runs one step: sends requests for its duration, then waits for those in flight.
//!
//! Leaving out the replies that come after the end would leave out the slowest.

use std::collections::{HashSet, VecDeque};
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use tokio::sync::mpsc;
use tokio::task::{Id, JoinSet};
use tokio::time::{Instant, sleep, sleep_until};

use super::progress::Progress;
use super::step::{Load, Step};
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
        // Users' first requests. While a busy server works on one, those that it turns away go on asking.
        let mut opening = HashSet::new();
        for user in 0..if is_closed { step.users as u32 } else { 0 } {
            opening.insert(self.send(&mut users, tally, STAGGER * user).await?);
        }
        loop {
            let arrival = arrivals.peek().copied();
            if users.busy.is_empty() && arrival.is_none() && Instant::now() >= end {
                return Ok(());
            }
            tokio::select! {
                // A user that is free by now must not be taken for busy.
                biased;
                Some(joined) = users.busy.join_next_with_id() => {
                    let (request, (outcome, conversation)) = joined?;
                    opening.remove(&request);
                    let pause = if outcome.is_ok() { Duration::ZERO } else { PAUSE_AFTER_FAILURE };
                    users.waiting.extend((outcome.is_ok() && conversation.goes_on()).then_some(conversation));
                    tally.record(outcome);
                    let keeps_failing = tally.failures() >= HOPELESS_FAILURES * step.users as u64;
                    let is_hopeless = keeps_failing && tally.replies.is_empty() && opening.is_empty();
                    if is_hopeless && users.busy.is_empty() {
                        return Ok(());
                    }
                    // Without hope users wait for the last requests, and all go on if one of those succeeds.
                    while is_closed && !is_hopeless && users.busy.len() < step.users && Instant::now() + pause < end {
                        self.send(&mut users, tally, pause).await?;
                    }
                }
                () = sleep_until(arrival.unwrap_or(end)), if arrival.is_some() => {
                    arrivals.next();
                    match users.busy.len() < step.users {
                        true => _ = self.send(&mut users, tally, Duration::ZERO).await?,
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

    async fn send(&mut self, users: &mut Users, tally: &mut Tally, pause: Duration) -> Result<Id> {
        let asked = Instant::now();
        let mut conversation = match users.waiting.pop_front() {
            Some(conversation) => conversation,
            // Having to yield to other tasks is not a wait for prompts.
            None => Conversation::new(tokio::task::unconstrained(self.prompts.next()).await?),
        };
        tally.prompt_wait += asked.elapsed();
        let sender = self.sender.clone();
        let request = users.busy.spawn(async move {
            if !pause.is_zero() {
                sleep(pause).await;
            }
            (sender.send(&mut conversation).await, conversation)
        });
        tally.count_sent();
        Ok(request.id())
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
