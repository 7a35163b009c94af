//! Bounds what a request takes before it reaches an engine's queue: memory for its body, and a core to parse it on.
//!
//! Without these bounds, a flood would be parsed and tokenised in full before any of it was refused.

use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use tokenmill_service::blocking::off_thread;
use tokenmill_service::error::{ApiError, ApiResult};
use tokio::sync::Semaphore;

const LEAST_BUDGET: usize = 256 << 20;
/// As many recordings of the largest kind as may be decoded or wait for that.
const RECORDINGS_HELD: usize = 32;
/// A body up to this size is never refused for memory, and waits behind no longer one.
pub const SHORT_BYTES: usize = 16 << 10;
/// However short the queue is, a burst of this many may wait to be prepared.
const MIN_WAITING: usize = 64;
/// For each lane. A server has 64, and control routes and replies need some of them at all times.
const MOST_THREADS: usize = 20;
const DOWNLOADING_THREADS: usize = 12;
const MAX_WAITING_TO_DOWNLOAD: usize = 4096;

pub struct Preprocessor {
    budget: usize,
    held: Arc<AtomicUsize>,
    short: Lane,
    long: Lane,
    /// For requests that wait for other servers.
    downloading: Lane,
}

/// Short and long bodies queue apart, so that long ones never delay short ones.
struct Lane {
    slots: Arc<Semaphore>,
    threads: Arc<Semaphore>,
    /// Slower work gives up its slot and keeps running, so that a few slow requests cannot block the lane.
    slot_timeout: Duration,
    /// Each request that waits for a slot holds a clone, so the reference count is their number.
    waiting: Arc<()>,
}

/// A body's bytes, which count for as long as this lives.
pub struct BodyReservation {
    budget: usize,
    held: Arc<AtomicUsize>,
    bytes: usize,
    growth: tokenmill_memory::Growth,
}

impl Preprocessor {
    pub fn new(largest_file: usize) -> Self {
        let budget = LEAST_BUDGET.max(largest_file.saturating_mul(RECORDINGS_HELD));
        let slots = std::thread::available_parallelism().map_or(1, usize::from).clamp(2, 16);
        let lane = |threads, slot_timeout| Lane {
            slots: Semaphore::new(slots).into(),
            threads: Semaphore::new(threads).into(),
            slot_timeout,
            waiting: Arc::default(),
        };
        Self {
            budget,
            held: Arc::default(),
            short: lane(MOST_THREADS, Duration::from_millis(100)),
            long: lane(MOST_THREADS, Duration::from_secs(1)),
            downloading: lane(DOWNLOADING_THREADS, Duration::from_millis(20)),
        }
    }

    pub fn reserve_body(&self) -> BodyReservation {
        BodyReservation { budget: self.budget, held: self.held.clone(), bytes: 0, growth: Default::default() }
    }

    fn lane(&self, bytes: usize) -> &Lane {
        if bytes > SHORT_BYTES { &self.long } else { &self.short }
    }

    /// Whether a body of this size would wait behind as many requests as a queue takes.
    pub fn is_full(&self, bytes: usize, max_queued: usize) -> bool {
        Arc::strong_count(&self.lane(bytes).waiting) > max_queued.max(MIN_WAITING)
    }

    /// As [`Self::prepare`], for a control request or a poll. A short one skips the lanes.
    pub async fn prepare_urgent<T: Send + 'static>(
        &self,
        bytes: usize,
        work: impl FnOnce() -> T + Send + 'static,
    ) -> ApiResult<T> {
        if bytes > SHORT_BYTES { self.prepare(bytes, work).await } else { off_thread(work).await }
    }

    /// As [`off_thread`], for work on a body of this size. A request that is dropped while it waits costs nothing.
    pub async fn prepare<T: Send + 'static>(
        &self,
        bytes: usize,
        work: impl FnOnce() -> T + Send + 'static,
    ) -> ApiResult<T> {
        self.lane(bytes).run(work).await
    }

    /// As [`Self::prepare`], for a request whose images must be downloaded.
    pub async fn prepare_downloading<T: Send + 'static>(
        &self,
        work: impl FnOnce() -> T + Send + 'static,
    ) -> ApiResult<T> {
        if Arc::strong_count(&self.downloading.waiting) > MAX_WAITING_TO_DOWNLOAD {
            return Err(ApiError::unavailable("Too many requests wait to download their images. Try again shortly."));
        }
        self.downloading.run(work).await
    }
}

impl Lane {
    async fn run<T: Send + 'static>(&self, work: impl FnOnce() -> T + Send + 'static) -> ApiResult<T> {
        let &Self { ref slots, ref threads, slot_timeout, ref waiting } = self;
        let waiter = waiting.clone();
        let thread = threads.clone().acquire_owned().await.expect("it is never closed");
        let slot = slots.clone().acquire_owned().await.expect("it is never closed");
        drop(waiter);
        // A hang-up does not stop the work, and so must not free its slot.
        let task = tokio::spawn(async move {
            let mut work = pin!(off_thread(move || {
                let _held = thread;
                work()
            }));
            let in_time = tokio::time::timeout(slot_timeout, &mut work).await;
            drop(slot);
            if let Ok(outcome) = in_time { outcome } else { work.await }
        });
        task.await.map_err(|error| ApiError::failed(error.to_string()))?
    }
}

impl BodyReservation {
    pub fn bytes(&self) -> usize {
        self.bytes
    }

    /// A body of any size is accepted while the other bodies use at most half of the budget.
    pub fn grow(&mut self, more: usize) -> ApiResult<()> {
        let all = self.held.fetch_add(more, Relaxed) + more;
        self.bytes += more;
        if all > self.budget && self.bytes > SHORT_BYTES && all.saturating_sub(self.bytes) > self.budget / 2 {
            let most = self.budget >> 20;
            return Err(ApiError::unavailable(format!("The server holds {most} MiB of requests. Try again shortly.")));
        }
        Ok(self.growth.grow_to(self.bytes, "a request's body")?)
    }
}

impl Drop for BodyReservation {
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
    fn only_long_bodies_are_refused_and_only_while_others_fill_the_budget() {
        let preprocessor = Preprocessor::new(0);
        let mut giant = preprocessor.reserve_body();
        let mut small = preprocessor.reserve_body();
        small.grow(1).unwrap();
        giant.grow(2 * LEAST_BUDGET).unwrap();
        preprocessor.reserve_body().grow(SHORT_BYTES).unwrap();
        assert_eq!(preprocessor.reserve_body().grow(SHORT_BYTES + 1).unwrap_err().code, 503);
        drop((giant, small));
        assert_eq!(preprocessor.held.load(Relaxed), 0);
    }

    #[tokio::test]
    async fn slow_work_keeps_its_slot_through_a_hang_up_but_not_for_ever() {
        let (preprocessor, long) = (Preprocessor::new(0), SHORT_BYTES + 1);
        let start_and_hang_up = |_| {
            let (hold, released) = channel::<()>();
            assert!(preprocessor.prepare(long, move || released.recv()).now_or_never().is_none());
            hold
        };
        let _stuck = Vec::from_iter((0..preprocessor.long.slots.available_permits()).map(start_and_hang_up));
        assert_eq!(
            [&preprocessor.short, &preprocessor.long].map(|lane| lane.slots.available_permits() > 0),
            [true, false]
        );
        assert_eq!(preprocessor.prepare(long, || 7).await.unwrap(), 7);
    }

    #[tokio::test]
    async fn slow_work_never_takes_every_thread() {
        let mut preprocessor = Preprocessor::new(0);
        preprocessor.long.slot_timeout = Duration::ZERO;
        let mut holds = Vec::new();
        for _ in 0..MOST_THREADS {
            let ((hold, released), (started, has_started)) = (channel::<()>(), tokio::sync::oneshot::channel());
            tokio::select! {
                _ = preprocessor.prepare(usize::MAX, move || (started.send(()), released.recv())) => unreachable!(),
                _ = has_started => holds.push(hold),
            }
        }
        preprocessor.long.slots.add_permits(1);
        let mut next = pin!(preprocessor.prepare(usize::MAX, || 7));
        assert!((&mut next).now_or_never().is_none() && Arc::strong_count(&preprocessor.long.waiting) == 2);
        holds.pop();
        assert_eq!(next.await.unwrap(), 7);
    }

    #[test]
    fn as_many_may_wait_as_the_queue_takes() {
        let preprocessor = Preprocessor::new(0);
        preprocessor.short.slots.forget_permits(usize::MAX);
        let mut waiting = Vec::new();
        while !preprocessor.is_full(0, 100) {
            waiting.push(Box::pin(preprocessor.prepare(0, || ())));
            assert!(waiting.last_mut().unwrap().now_or_never().is_none() && waiting.len() <= 100);
        }
        assert!(waiting.len() == 100 && !preprocessor.is_full(SHORT_BYTES + 1, 100));
        waiting.pop();
        assert!(!preprocessor.is_full(0, 100));
    }

    #[tokio::test]
    async fn a_short_urgent_request_needs_no_slot() {
        let preprocessor = Preprocessor::new(0);
        preprocessor.short.slots.forget_permits(usize::MAX);
        assert_eq!(preprocessor.prepare_urgent(SHORT_BYTES, || 7).await.unwrap(), 7);
    }

    #[tokio::test]
    async fn a_panic_fails_its_request_and_frees_its_slot() {
        let preprocessor = Preprocessor::new(0);
        let slots = preprocessor.short.slots.available_permits();
        let error = preprocessor.prepare(0, || panic!("a planted fault")).await.unwrap_err();
        assert!(error.code == 500 && error.message.contains("a planted fault"));
        assert_eq!(preprocessor.short.slots.available_permits(), slots);
    }
}
