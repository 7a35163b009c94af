//! Waiting that Ctrl-C can end.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc::{Receiver, RecvTimeoutError};
use std::time::{Duration, Instant};

const GLANCE: Duration = Duration::from_millis(50);

/// Once the flag is set, work ends with the results so far.
#[derive(Clone, Default)]
pub struct Stop(pub Arc<AtomicBool>);

impl Stop {
    pub fn is_set(&self) -> bool {
        self.0.load(Ordering::Relaxed)
    }

    /// `None` after a stop, or once the senders have gone.
    pub(crate) fn receive<T>(&self, channel: &Receiver<T>) -> Option<T> {
        while !self.is_set() {
            match channel.recv_timeout(GLANCE) {
                Err(RecvTimeoutError::Timeout) => {}
                other => return other.ok(),
            }
        }
        None
    }

    pub(crate) fn sleep_until(&self, moment: Instant) {
        while let Some(left) = moment.checked_duration_since(Instant::now()).filter(|_| !self.is_set()) {
            std::thread::sleep(left.min(GLANCE));
        }
    }
}
