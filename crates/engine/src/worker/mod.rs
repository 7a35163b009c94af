//! The engine's counterpart for models that need no paged cache and no sampling: a queue of jobs, run in batches.

mod worker_loop;

use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use tokenmill_common::byte_size;

pub use self::worker_loop::Running;
use self::worker_loop::{JobRecord, Waiting, WorkerLoop};
use crate::driver::Driver;
use crate::{
    CacheFormat, Control, EngineInfo, EngineOptions, Finish, Lifecycle, Limits, Machine, PauseMode, Refusal, Submission,
};

/// A model's weights and buffers. Waking builds it, and sleeping drops it.
pub trait Runner: Send + Sized + 'static {
    /// An input, and any progress that outlasts a sleep.
    type Job: Send + 'static;
    /// What a running job holds. A sleep or a panic drops it, and the job is then admitted again.
    type State: Send;
    type Output: Send + 'static;

    fn prompt_tokens(job: &Self::Job) -> usize;
    /// In any unit.
    fn work_left(job: &Self::Job) -> usize {
        Self::prompt_tokens(job)
    }
    /// Starts a job, or makes it wait with `None`. A job must be admitted if nothing else runs.
    ///
    /// Later jobs may pass one that waits, so they must not take what it waits for.
    fn admit(&mut self, job: &Self::Job, running: &[Running<Self>]) -> Option<Self::State>;
    /// Works for a short while, and sets the outcome of each job that has ended.
    fn step(&mut self, running: &mut [Running<Self>]);
}

/// What is known of a model before it is loaded.
pub struct WorkerSpec {
    pub vocab_size: usize,
    pub max_model_len: usize,
    pub weight_bytes: usize,
    /// The most that its running jobs hold.
    pub working_bytes: usize,
}

/// Dropping it aborts every job and waits for the thread.
pub struct Worker<R: Runner> {
    driver: Driver<WorkerLoop<R>>,
    info: EngineInfo,
    build: Box<dyn Fn() -> Result<R> + Send + Sync>,
    machine: Machine,
    trim_heap: Option<fn()>,
}

impl<R: Runner> Worker<R> {
    /// Checks that the model will fit, but takes no memory until it is woken. `build` has the cores to itself.
    pub fn start_asleep(
        WorkerSpec { vocab_size, max_model_len, weight_bytes, working_bytes }: WorkerSpec,
        options: &EngineOptions,
        machine: Machine,
        build: impl Fn() -> Result<R> + Send + Sync + 'static,
    ) -> Result<Self> {
        options.check()?;
        let available = options.free_host_bytes()?;
        ensure!(
            weight_bytes.saturating_add(working_bytes) <= available,
            "the model is too large: its weights take {} and its work {}, and {} of memory is available{}",
            byte_size(weight_bytes),
            byte_size(working_bytes),
            byte_size(available),
            if options.memory_share.is_some() { crate::budget::WITHIN_BUDGET } else { "" }
        );
        let max_queued_requests = options.max_queued_requests;
        let max_queued_tokens = options.max_queued_tokens;
        let info = EngineInfo {
            replicas: 1,
            expert_shape: None,
            has_disk_cache: false,
            limits: Limits { vocab_size, max_model_len, max_queued_requests, max_queued_tokens, ..Limits::WIDEST },
            eos_token_ids: Vec::new(),
            tower: Err("it has no vision tower".into()),
            logprobs_mode: options.logprobs_mode,
            max_adapters: 0,
            precision: options.precision,
            device: "cpu",
            isa: machine.isa,
            threads: machine.pool.threads(),
            weight_bytes,
            load_time: Duration::ZERO,
            cache_format: CacheFormat::Native,
            cache_bytes: working_bytes,
            block_size: options.block_size,
            blocks: 0,
            max_concurrency: 0.0,
        };
        let worker_loop = WorkerLoop::new(machine.turns.clone(), options.max_num_seqs);
        let driver = Driver::spawn(worker_loop).context("cannot start the engine's thread")?;
        let build = Box::new(build);
        let trim_heap = options.trim_heap;
        Ok(Self { driver, info, build, machine, trim_heap })
    }

    /// Wakes the worker for the first time, and notes how long that took.
    pub fn loaded(mut self) -> Result<Self> {
        let began = Instant::now();
        self.wake()?;
        self.info.load_time = began.elapsed();
        Ok(self)
    }

    /// Takes all of the jobs or none. A lower `priority` runs sooner, and latencies are measured from `arrival`.
    ///
    /// `reply` gets each job's index and result on the worker's thread, so it must be quick. A job that did not
    /// succeed was aborted or has an error.
    pub fn submit(
        &self,
        jobs: Vec<R::Job>,
        priority: i64,
        arrival: Instant,
        reply: impl Fn(usize, Result<R::Output, Finish>) + Send + Sync + 'static,
    ) -> Result<Submission, Refusal> {
        let lens: Vec<_> = jobs.iter().map(R::prompt_tokens).collect();
        let permits = self.driver.queue.enqueue(&lens, &self.info.limits)?;
        let reply = Arc::new(reply);
        let waiting = jobs.into_iter().zip(permits).enumerate().map(|(index, (job, permit))| {
            let reply = reply.clone();
            let reply = Box::new(move |result| reply(index, result));
            Waiting { record: JobRecord::new(lens[index], priority, index, arrival, permit, reply), job }
        });
        self.driver.submit(waiting.collect())
    }
}

impl<R: Runner> Lifecycle for Worker<R> {
    fn info(&self) -> &EngineInfo {
        &self.info
    }

    fn is_healthy(&self, timeout: Duration) -> bool {
        self.driver.is_healthy(timeout)
    }

    fn check_capacity(&self) -> Result<(), Refusal> {
        self.driver.queue.check_capacity(&self.info.limits)
    }

    fn is_asleep(&self) -> bool {
        !*self.driver.is_loaded()
    }

    fn halt(&self, mode: PauseMode) -> Result<(), Refusal> {
        self.driver.halt(mode)
    }

    fn sleep(&self, mode: PauseMode) -> Result<(), Refusal> {
        self.driver.sleep(mode, || self.driver.trim_heap(self.trim_heap, &self.machine))
    }

    fn wake(&self) -> Result<()> {
        self.driver.wake(|| {
            let _turn = self.machine.turns.take();
            (self.build)()
        })
    }

    fn control(&self, control: Control) -> Result<(), Refusal> {
        self.driver.control(control)
    }
}
