//! Sharing the cores between long jobs, such as sampling and training.
//!
//! A step is hundreds of short parallel regions. If jobs took turns by the region, each of those would wait for a long
//! one of the other job. So jobs take turns of many regions, in the order in which they ask.

use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

/// The longest that [`Turn::share`] keeps another job waiting to even out their time.
const LONGEST_TURN: Duration = Duration::from_millis(250);

/// Clones share one queue.
#[derive(Clone, Default)]
pub struct Turns(Arc<(Mutex<Queue>, Condvar)>);

#[derive(Default)]
struct Queue {
    issued: u64,
    finished: u64,
    last_turn: Duration,
}

/// The right to the cores, until it is dropped.
pub struct Turn {
    turns: Turns,
    began: Instant,
}

impl Turns {
    /// Waits for everyone who asked earlier.
    pub fn take(&self) -> Turn {
        self.wait(self.queue());
        Turn { turns: self.clone(), began: Instant::now() }
    }

    fn queue(&self) -> MutexGuard<'_, Queue> {
        self.0.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn wait(&self, mut queue: MutexGuard<Queue>) {
        let ticket = queue.issued;
        queue.issued += 1;
        drop(self.0.1.wait_while(queue, |queue| queue.finished != ticket));
    }
}

impl Turn {
    /// Lets waiting jobs go first, once this turn has lasted as long as the one before it.
    pub fn share(&mut self) {
        let mut queue = self.turns.queue();
        if queue.issued > queue.finished + 1 && self.began.elapsed() >= queue.last_turn.min(LONGEST_TURN) {
            self.finish(&mut queue);
            self.turns.wait(queue);
            self.began = Instant::now();
        }
    }

    fn finish(&self, queue: &mut Queue) {
        queue.finished += 1;
        queue.last_turn = self.began.elapsed();
        self.turns.0.1.notify_all();
    }
}

impl Drop for Turn {
    fn drop(&mut self) {
        self.finish(&mut self.turns.queue());
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_shared_turn_comes_back_after_those_who_waited_in_their_order() {
        let (turns, order) = (Turns::default(), Mutex::new(Vec::new()));
        std::thread::scope(|scope| {
            let mut turn = turns.take();
            for waiter in 1..=3 {
                let (turns, order) = (&turns, &order);
                scope.spawn(move || {
                    let _turn = turns.take();
                    order.lock().unwrap().push(waiter);
                });
                while turns.queue().issued <= waiter {
                    std::thread::yield_now();
                }
            }
            order.lock().unwrap().push(0);
            turn.share();
            order.lock().unwrap().push(4);
        });
        assert_eq!(order.into_inner().unwrap(), [0, 1, 2, 3, 4]);
    }
}
