//! A persistent pool for short parallel regions.
//!
//! Each thread starts on its own run of consecutive tasks, which keeps its reads sequential, and then steals from the
//! far end of the others'. A region ends when its tasks are counted as done, so nobody waits for a thread that the
//! system has not scheduled.

use std::any::Any;
use std::cell::UnsafeCell;
use std::num::NonZeroUsize;
use std::ops::Range;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize};
use std::sync::{Arc, Mutex, PoisonError};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use crate::numa::{self, Node};
use crate::simd::prefetch_all;

/// How long a worker looks for the next region before it sleeps. It outlasts the gap between two steps.
const SPIN: Duration = Duration::from_micros(500);
/// Looks between offers of the core to another thread.
const LOOKS_PER_YIELD: usize = 256;
/// What a waiting thread prefetches between two looks.
const BYTES_PER_LOOK: usize = 1024;
/// The most that it prefetches in one wait, which leaves most of its second-level cache alone.
const MAX_EXPECTED_BYTES: usize = 256 << 10;
/// A claim of even tasks takes one in this many of a run. With all of it, a slow thread would delay the region.
const CLAIMED_SHARE: usize = 2;

type Job<'a> = dyn Fn(Range<usize>) + Sync + 'a;

pub struct Pool {
    shared: Arc<Shared>,
    workers: Vec<JoinHandle<()>>,
    /// Held for a region: callers on different threads take turns.
    turn: Mutex<()>,
    nodes: Vec<Node>,
}

#[derive(Default)]
#[repr(align(128))]
struct Padded<T>(T);

/// One thread's work.
#[derive(Default)]
struct Run {
    /// Its unclaimed tasks: the first in the low half, the end in the high half.
    tasks: AtomicU64,
    /// The address and length of what it may prefetch while it waits.
    expected: [AtomicUsize; 2],
}

struct Shared {
    job: UnsafeCell<&'static Job<'static>>,
    runs: Box<[Padded<Run>]>,
    /// Whether a claim may take several tasks.
    are_even: AtomicBool,
    unfinished: Padded<AtomicUsize>,
    regions: Padded<AtomicUsize>,
    sleepers: AtomicUsize,
    closed: AtomicBool,
    panic: Mutex<Option<Box<dyn Any + Send>>>,
}

// SAFETY: `job` is written only while no task is unfinished, and read only by a thread that holds an unfinished task.
unsafe impl Sync for Shared {}

impl Pool {
    /// The cores that CPU affinity and the container's quota leave to this process.
    pub fn default_threads() -> NonZeroUsize {
        thread::available_parallelism().unwrap_or(NonZeroUsize::MIN)
    }

    /// The thread that calls [`Self::run`] counts as one of `threads`.
    pub fn new(threads: NonZeroUsize) -> std::io::Result<Self> {
        Self::on_nodes(threads, numa::nodes(threads.get()))
    }

    pub(crate) fn on_nodes(threads: NonZeroUsize, nodes: Vec<Node>) -> std::io::Result<Self> {
        let shared = Arc::new(Shared {
            job: UnsafeCell::new(&|_| ()),
            runs: (0..threads.get()).map(|_| Padded::default()).collect(),
            are_even: AtomicBool::new(false),
            unfinished: Padded::default(),
            regions: Padded::default(),
            sleepers: AtomicUsize::new(0),
            closed: AtomicBool::new(false),
            panic: Mutex::new(None),
        });
        let mut pool = Self { shared, workers: Vec::new(), turn: Mutex::new(()), nodes };
        for me in 1..threads.get() {
            let shared = pool.shared.clone();
            let node = pool.nodes.iter().find(|node| node.threads.contains(&me) && !node.cores.is_empty()).cloned();
            let serve = move || {
                node.inspect(|node| tokenmill_common::cores::bind(&node.cores));
                shared.serve(me)
            };
            pool.workers.push(thread::Builder::new().name(format!("worker-{me}")).spawn(serve)?);
        }
        Ok(pool)
    }

    pub(crate) fn nodes(&self) -> &[Node] {
        &self.nodes
    }

    pub fn threads(&self) -> usize {
        self.shared.runs.len()
    }

    /// Calls `job` once with each of `0..tasks`, and passes on a panic once all are done. Regions do not nest.
    pub fn run(&self, tasks: usize, job: &(dyn Fn(usize) + Sync)) {
        self.run_region(tasks, false, &|claimed| claimed.for_each(job));
    }

    /// As [`Self::run`] for short tasks of nearly one length. Threads claim several at once, since a claim stalls them.
    pub fn run_even(&self, tasks: usize, job: &Job) {
        self.run_region(tasks, true, job);
    }

    fn run_region(&self, tasks: usize, are_even: bool, job: &Job) {
        if tasks <= 1 || self.workers.is_empty() {
            return job(0..tasks);
        }
        assert!(u32::try_from(tasks).is_ok(), "too many tasks");
        let _turn = self.turn.lock().unwrap_or_else(PoisonError::into_inner);
        let shared = &*self.shared;
        // SAFETY: no task is unfinished, so nobody reads `job`; and this call outlives every task, so the borrow does.
        unsafe { *shared.job.get() = std::mem::transmute::<&Job, &'static Job<'static>>(job) };
        shared.unfinished.0.store(tasks, Relaxed);
        shared.are_even.store(are_even, Relaxed);
        let border = |thread: usize| self.first_task(tasks, thread) as u64;
        for (thread, run) in shared.runs.iter().enumerate() {
            run.0.tasks.store(border(thread) | border(thread + 1) << 32, Release);
        }
        self.announce();
        shared.work(0);
        let mut expected = shared.take_expected(0).unwrap_or_default();
        while !look_for(|| shared.unfinished.0.load(Acquire) == 0, &mut expected) {
            thread::yield_now();
        }
        let panic = shared.panic.lock().unwrap_or_else(PoisonError::into_inner).take();
        if let Some(payload) = panic {
            resume_unwind(payload);
        }
    }

    /// Where a thread starts in a region of that many tasks.
    pub(crate) fn first_task(&self, tasks: usize, thread: usize) -> usize {
        (tasks * thread).div_ceil(self.threads())
    }

    /// Gives each thread addresses that it may prefetch whenever it waits, from the end of its work in the next region on.
    pub(crate) fn expect(&self, addresses: impl Iterator<Item = Range<usize>>) {
        for (Padded(Run { expected: [start, len], .. }), addresses) in self.shared.runs.iter().zip(addresses) {
            len.store(addresses.len().min(MAX_EXPECTED_BYTES), Relaxed);
            start.store(addresses.start, Release);
        }
    }

    /// Calls `job` on every item, with its index.
    pub fn for_each<T: Send>(&self, items: &mut [T], job: impl Fn(usize, &mut T) + Sync) {
        let first = SharedMut::new(items.as_mut_ptr());
        // SAFETY: each index is in bounds and goes to one task.
        self.run(items.len(), &|index| job(index, unsafe { &mut *first.get().add(index) }));
    }

    /// Calls `job` on the caller's thread, and on every worker that the system runs within a millisecond or so.
    pub fn on_each_thread(&self, job: &(dyn Fn() + Sync)) {
        let (arrived, began) = (AtomicUsize::new(0), Instant::now());
        self.run(self.threads(), &|_| {
            arrived.fetch_add(1, Relaxed);
            job();
            // Otherwise this thread would steal the others' tasks.
            while arrived.load(Relaxed) < self.threads() && began.elapsed() < 2 * SPIN {
                thread::yield_now();
            }
        });
    }

    fn announce(&self) {
        self.shared.regions.0.fetch_add(1, SeqCst);
        if self.shared.sleepers.load(SeqCst) > 0 {
            self.workers.iter().for_each(|worker| worker.thread().unpark());
        }
    }
}

/// A pointer through which the tasks of a region write to disjoint places.
pub struct SharedMut<T>(*mut T);

impl<T> Clone for SharedMut<T> {
    fn clone(&self) -> Self {
        *self
    }
}
impl<T> Copy for SharedMut<T> {}
// SAFETY: using the pointer is itself unsafe, and each use says why the tasks do not overlap.
unsafe impl<T: Send> Sync for SharedMut<T> {}

impl<T> SharedMut<T> {
    pub fn new(pointer: *mut T) -> Self {
        Self(pointer)
    }

    #[inline(always)]
    pub fn get(self) -> *mut T {
        self.0
    }
}

impl Drop for Pool {
    fn drop(&mut self) {
        self.shared.closed.store(true, SeqCst);
        self.announce();
        for worker in self.workers.drain(..) {
            // Workers catch their tasks' panics, so there is no error to report.
            let _ = worker.join();
        }
    }
}

/// Between two looks it prefetches the start of `expected`, and drops it from that.
fn look_for(condition: impl Fn() -> bool, expected: &mut Range<usize>) -> bool {
    for _ in 0..LOOKS_PER_YIELD {
        if condition() {
            return true;
        }
        let bytes = expected.len().min(BYTES_PER_LOOK);
        prefetch_all(std::ptr::without_provenance(expected.start), bytes);
        expected.start += bytes;
        if bytes == 0 {
            std::hint::spin_loop();
        }
    }
    false
}

impl Shared {
    fn take_expected(&self, me: usize) -> Option<Range<usize>> {
        let [start, len] = &self.runs[me].0.expected;
        let first = start.load(Acquire);
        (first > 0).then(|| {
            start.store(0, Relaxed);
            first..first + len.load(Relaxed)
        })
    }

    fn serve(&self, me: usize) {
        let mut expected = 0..0;
        loop {
            let seen = self.regions.0.load(SeqCst);
            if self.closed.load(SeqCst) {
                return;
            }
            self.work(me);
            expected = self.take_expected(me).unwrap_or(expected);
            let announced = || self.regions.0.load(SeqCst) != seen;
            let idle_since = Instant::now();
            while !look_for(announced, &mut expected) {
                if idle_since.elapsed() < SPIN {
                    thread::yield_now();
                    continue;
                }
                self.sleepers.fetch_add(1, SeqCst);
                while !announced() {
                    thread::park();
                }
                self.sleepers.fetch_sub(1, SeqCst);
            }
        }
    }

    fn work(&self, me: usize) {
        let mut done = 0;
        for owner in (me..self.runs.len()).chain(0..me) {
            while let Some(tasks) = self.claim(owner, owner == me) {
                done += tasks.len();
                // SAFETY: the region cannot end, nor `job` change, until these tasks are counted below.
                let job = unsafe { *self.job.get() };
                if let Err(payload) = catch_unwind(AssertUnwindSafe(|| job(tasks))) {
                    *self.panic.lock().unwrap_or_else(PoisonError::into_inner) = Some(payload);
                }
            }
        }
        if done > 0 {
            self.unfinished.0.fetch_sub(done, Release);
        }
    }

    fn claim(&self, owner: usize, from_front: bool) -> Option<Range<usize>> {
        let mut claimed = 0..0;
        let shorten = |run: u64| {
            let (first, end) = (run as u32 as usize, (run >> 32) as usize);
            // A share of what is left, so that the last claims are small and the threads end together.
            let count = if self.are_even.load(Relaxed) { (end - first).div_ceil(CLAIMED_SHARE) } else { 1 };
            (first < end).then(|| {
                claimed = if from_front { first..first + count } else { end - count..end };
                if from_front { run + count as u64 } else { run - ((count as u64) << 32) }
            })
        };
        self.runs[owner].0.tasks.fetch_update(AcqRel, Acquire, shorten).ok()?;
        Some(claimed)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn pool(threads: usize) -> Pool {
        Pool::new(NonZeroUsize::new(threads).unwrap()).unwrap()
    }

    #[test]
    fn every_task_runs_once() {
        for threads in [1, 2, 7] {
            let pool = pool(threads);
            for tasks in (0..2000).map(|round| round % 41) {
                let mut counts = vec![0; tasks];
                pool.for_each(&mut counts, |index, count| *count += index + 1);
                assert!(counts.into_iter().eq(1..=tasks));
                let counts = Vec::from_iter((0..tasks).map(|_| AtomicUsize::new(0)));
                pool.run_even(tasks, &|claimed| claimed.for_each(|task| _ = counts[task].fetch_add(1, Relaxed)));
                assert!(counts.into_iter().all(|count| count.into_inner() == 1));
            }
        }
    }

    #[test]
    fn a_thread_expects_only_the_first_part_of_long_weights() {
        let pool = pool(1);
        for (given, kept) in [(64..usize::MAX, 64..64 + MAX_EXPECTED_BYTES), (64..128, 64..128)] {
            pool.expect([given].into_iter());
            assert_eq!(pool.shared.take_expected(0), Some(kept));
        }
    }

    #[test]
    fn a_worker_keeps_to_its_nodes_cores() {
        use tokenmill_common::cores;
        let core = cores::allowed()[0];
        let nodes = numa::divide([(0, core), (1, core)].into_iter(), 2);
        let pool = Pool::on_nodes(NonZeroUsize::new(2).unwrap(), nodes).unwrap();
        let barrier = std::sync::Barrier::new(2);
        let mut allowed = [Vec::new(), Vec::new()];
        pool.for_each(&mut allowed, |_, allowed| {
            barrier.wait();
            *allowed = cores::allowed();
        });
        assert_eq!(allowed, [cores::allowed(), vec![core]]);
    }

    #[test]
    fn a_panic_reaches_the_caller_and_the_pool_goes_on() {
        let pool = pool(3);
        let caught = catch_unwind(AssertUnwindSafe(|| pool.run(9, &|task| assert_ne!(task, 7, "seven"))));
        assert!(caught.unwrap_err().downcast_ref::<String>().unwrap().contains("seven"));
        let mut items = [0; 9];
        pool.for_each(&mut items, |_, item| *item = 1);
        assert_eq!(items, [1; 9]);
    }

    #[test]
    fn idle_workers_sleep_and_wake_for_work() {
        let pool = pool(3);
        while pool.shared.sleepers.load(SeqCst) < 2 {
            thread::sleep(Duration::from_millis(1));
        }
        // Passes only if all three threads take a task.
        let barrier = std::sync::Barrier::new(3);
        let mut leaders = [false; 3];
        pool.for_each(&mut leaders, |_, leader| *leader = barrier.wait().is_leader());
        assert_eq!(leaders.iter().filter(|&&leader| leader).count(), 1);
    }
}
