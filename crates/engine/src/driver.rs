//! A model's thread, and the commands that reach it.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::mpsc::{Receiver, RecvTimeoutError, Sender, channel};
use std::sync::{Arc, Mutex, MutexGuard};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use tokenmill_common::lock;

use crate::pause::{ALL, StepLoop};
use crate::queue::Queue;
use crate::{Machine, PauseMode, Refusal};

const BACKGROUND_INTERVAL: Duration = Duration::from_millis(1);

type Command<S> = Box<dyn FnOnce(&mut S) + Send>;

/// Dropping it aborts every request and waits for the thread.
pub struct Driver<S> {
    commands: Sender<Option<Command<S>>>,
    thread: Option<JoinHandle<()>>,
    next_request: AtomicU64,
    pub queue: Queue,
    step_began: Arc<Mutex<Option<Instant>>>,
    is_loaded: Mutex<bool>,
}

/// Dropping it aborts whichever of its requests have not ended.
#[must_use]
pub struct Submission {
    abort: Box<dyn Fn() + Send + Sync>,
}

impl<S: StepLoop> Driver<S> {
    /// Starts the thread. `step_loop` must be asleep.
    pub fn spawn(step_loop: S) -> std::io::Result<Self> {
        let (commands, inbox) = channel();
        let step_began = Arc::new(Mutex::new(None));
        let clock = step_began.clone();
        let thread = std::thread::Builder::new().name("engine".into()).spawn(move || run(step_loop, &inbox, &clock))?;
        Ok(Self {
            commands,
            thread: Some(thread),
            next_request: AtomicU64::new(0),
            queue: Queue::default(),
            step_began,
            is_loaded: Mutex::new(false),
        })
    }

    pub fn is_healthy(&self, timeout: Duration) -> bool {
        let alive = self.thread.as_ref().is_some_and(|thread| !thread.is_finished());
        alive && lock(&self.step_began).is_none_or(|began| began.elapsed() <= timeout)
    }

    pub fn submit(&self, requests: Vec<S::Request>) -> Result<Submission, Refusal> {
        let count = requests.len() as u64;
        let commands = self.commands.clone();
        let first = self.next_request.fetch_add(count, Relaxed);
        self.send(move |step_loop| {
            for (request, id) in requests.into_iter().zip(first..) {
                step_loop.take(id, request);
            }
        })?;
        // A send only fails once the thread is gone, and then there is nothing left to stop.
        let abort = move || {
            let command: Command<S> = Box::new(move |step_loop| step_loop.abort(first..first + count));
            let _ = commands.send(Some(command));
        };
        Ok(Submission { abort: Box::new(abort) })
    }

    pub fn send(&self, command: impl FnOnce(&mut S) + Send + 'static) -> Result<(), Refusal> {
        self.commands.send(Some(Box::new(command))).map_err(|_| Refusal::Stopped)
    }

    /// Sends a command, and waits until it has run.
    pub fn call(&self, command: impl FnOnce(&mut S) + Send + 'static) -> Result<(), Refusal> {
        let (notify, done) = channel();
        self.send(move |step_loop| {
            command(step_loop);
            let _ = notify.send(());
        })?;
        done.recv().map_err(|_| Refusal::Stopped)
    }

    /// Whether the thread has its runner. The guard is held through a sleep, a wake or an update, to serialise them.
    pub fn is_loaded(&self) -> MutexGuard<'_, bool> {
        lock(&self.is_loaded)
    }

    pub fn halt(&self, mode: PauseMode) -> Result<(), Refusal> {
        let _change = self.is_loaded();
        self.halt_and_wait(mode)
    }

    /// `release` frees what remains once the runner is dropped. It is not called if the model is already asleep.
    pub fn sleep(&self, mode: PauseMode, release: impl FnOnce() -> Result<(), Refusal>) -> Result<(), Refusal> {
        let mut is_loaded = self.is_loaded();
        self.halt_and_wait(mode)?;
        if std::mem::take(&mut *is_loaded) {
            self.call(S::unload)?;
            release()?;
        }
        Ok(())
    }

    /// `build` is called only after a sleep. If it fails, nothing has changed.
    pub fn wake(&self, build: impl FnOnce() -> anyhow::Result<S::Runner>) -> anyhow::Result<()> {
        let mut is_loaded = self.is_loaded();
        let runner = if *is_loaded { None } else { Some(build()?) };
        self.send(|step_loop| step_loop.wake(runner))?;
        *is_loaded = true;
        Ok(())
    }

    /// Halts, and waits until nothing runs.
    fn halt_and_wait(&self, mode: PauseMode) -> Result<(), Refusal> {
        let (notify, idle) = channel();
        let on_idle = Box::new(move || _ = notify.send(()));
        self.send(move |step_loop| step_loop.halt(mode, on_idle))?;
        idle.recv().map_err(|_| Refusal::Stopped)
    }

    /// Calls `trim` on every thread, since an allocator keeps freed memory with the thread that allocated it.
    pub fn trim_heap(&self, trim: Option<fn()>, machine: &Machine) -> Result<(), Refusal> {
        let Some(trim) = trim else { return Ok(()) };
        self.call(move |_| trim())?;
        machine.pool.on_each_thread(&trim);
        Ok(())
    }
}

/// `None` in the inbox ends the loop.
fn run<S: StepLoop>(mut step_loop: S, inbox: &Receiver<Option<Command<S>>>, step_began: &Mutex<Option<Instant>>) {
    loop {
        let awaited = match step_loop.is_idle() {
            false => None,
            true if !step_loop.has_background_work() => Some(inbox.recv().unwrap_or(None)),
            true => match inbox.recv_timeout(BACKGROUND_INTERVAL) {
                Err(RecvTimeoutError::Timeout) => None,
                command => Some(command.unwrap_or(None)),
            },
        };
        *lock(step_began) = Some(Instant::now());
        for command in awaited.into_iter().chain(inbox.try_iter()) {
            let Some(command) = command else {
                step_loop.abort(ALL);
                step_loop.step();
                return step_loop.finish_background_work();
            };
            command(&mut step_loop);
        }
        step_loop.step();
        step_loop.notify_idle();
        *lock(step_began) = None;
    }
}

impl<S> Drop for Driver<S> {
    fn drop(&mut self) {
        let _ = self.commands.send(None);
        if let Some(thread) = self.thread.take() {
            let _ = thread.join();
        }
    }
}

impl Submission {
    pub(crate) fn join(parts: Vec<Self>) -> Self {
        // The parts abort as the closure is dropped.
        Self { abort: Box::new(move || _ = &parts) }
    }
}

impl Drop for Submission {
    fn drop(&mut self) {
        (self.abort)();
    }
}
