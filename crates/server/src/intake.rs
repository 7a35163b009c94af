//! What a request takes before it reaches a queue: memory for its body, and a core on which to be prepared.
//!
//! Both are bounded here. Otherwise a flood would be paid for in full before any of it was refused.

use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::Duration;

use tokio::sync::Semaphore;

use crate::api::off_thread;
use crate::error::{ApiError, ApiResult};

const MAX_HELD_BYTES: usize = 256 << 20;
/// A body up to this size is never refused for memory, and waits behind no longer one.
const SHORT_BYTES: usize = 16 << 10;
/// Work that takes longer goes on beside the next, so that a few slow requests hold up nobody for long.
const LONGEST_TURNS: [Duration; 2] = [Duration::from_millis(100), Duration::from_secs(1)];

pub struct Intake {
    held: Arc<AtomicUsize>,
    /// For short bodies, and for long ones.
    turns: [Arc<Semaphore>; 2],
}

/// A body's bytes, which count for as long as this lives.
pub struct Holding {
    held: Arc<AtomicUsize>,
    bytes: usize,
}

impl Default for Intake {
    fn default() -> Self {
        let turns = std::thread::available_parallelism().map_or(1, usize::from).clamp(2, 16);
        Self { held: Arc::default(), turns: [(); 2].map(|()| Semaphore::new(turns).into()) }
    }
}

impl Intake {
    pub fn hold(&self) -> Holding {
        Holding { held: self.held.clone(), bytes: 0 }
    }

    /// As [`off_thread`], for work on a body of this size. A request that is dropped before its turn costs nothing.
    pub async fn prepare<T: Send + 'static>(
        &self,
        bytes: usize,
        work: impl FnOnce() -> T + Send + 'static,
    ) -> ApiResult<T> {
        let lane = usize::from(bytes > SHORT_BYTES);
        let turn = self.turns[lane].clone().acquire_owned().await.expect("it is never closed");
        // A hang-up does not stop the work, and so must not end its turn.
        let task = tokio::spawn(async move {
            let mut work = pin!(off_thread(work));
            let in_time = tokio::time::timeout(LONGEST_TURNS[lane], &mut work).await;
            drop(turn);
            if let Ok(outcome) = in_time { outcome } else { work.await }
        });
        task.await.map_err(|error| ApiError::failed(error.to_string()))?
    }
}

impl Holding {
    pub fn bytes(&self) -> usize {
        self.bytes
    }

    /// A body of any size is taken while the others leave half of the room.
    pub fn grow(&mut self, more: usize) -> ApiResult<()> {
        let all = self.held.fetch_add(more, Relaxed) + more;
        self.bytes += more;
        if all > MAX_HELD_BYTES && self.bytes > SHORT_BYTES && all.saturating_sub(self.bytes) > MAX_HELD_BYTES / 2 {
            let most = MAX_HELD_BYTES >> 20;
            return Err(ApiError::unavailable(format!("The server holds {most} MiB of requests. Try again shortly.")));
        }
        Ok(())
    }
}

impl Drop for Holding {
    fn drop(&mut self) {
        self.held.fetch_sub(self.bytes, Relaxed);
    }
}

#[cfg(test)]
mod tests {
    use std::sync::mpsc::channel;

    use futures_util::FutureExt;

    use super::*;

    #[test]
    fn only_long_bodies_are_refused_and_only_while_others_fill_the_room() {
        let intake = Intake::default();
        let mut giant = intake.hold();
        giant.grow(2 * MAX_HELD_BYTES).unwrap();
        intake.hold().grow(SHORT_BYTES).unwrap();
        assert_eq!(intake.hold().grow(SHORT_BYTES + 1).unwrap_err().code, 503);
        drop(giant);
        assert_eq!(intake.held.load(Relaxed), 0);
    }

    #[tokio::test]
    async fn slow_work_keeps_its_turn_through_a_hang_up_but_not_for_ever() {
        let (intake, long) = (Intake::default(), SHORT_BYTES + 1);
        let start_and_hang_up = |_| {
            let (hold, released) = channel::<()>();
            assert!(intake.prepare(long, move || released.recv()).now_or_never().is_none());
            hold
        };
        let _stuck = Vec::from_iter((0..intake.turns[1].available_permits()).map(start_and_hang_up));
        assert_eq!(intake.turns.each_ref().map(|turns| turns.available_permits() > 0), [true, false]);
        assert_eq!(intake.prepare(long, || 7).await.unwrap(), 7);
    }

    #[tokio::test]
    async fn a_panic_fails_its_request_and_frees_its_turn() {
        let intake = Intake::default();
        let turns = intake.turns[0].available_permits();
        let error = intake.prepare(0, || panic!("a planted fault")).await.unwrap_err();
        assert!(error.code == 500 && error.message.contains("a planted fault"));
        assert_eq!(intake.turns[0].available_permits(), turns);
    }
}
