//! The side of the engine that other threads hold.

use std::ops::Range;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::mpsc::{Receiver, Sender, channel};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use crate::assembly::Assembly;
use crate::core::Core;
use crate::{Adapter, AdapterWeights, EngineInfo, PauseMode, Refusal, Request, SharedModel, Sink, StepStats};

type Command = Box<dyn FnOnce(&mut Core) + Send>;

/// Dropping it aborts every request and waits for the thread.
pub struct Engine {
    pub(crate) info: EngineInfo,
    pub(crate) assembly: Arc<Assembly>,
    /// Whether the thread has its parts. Held through a sleep, a wake or an update, so that they go one at a time.
    pub(crate) is_loaded: Mutex<bool>,
    commands: Sender<Option<Command>>,
    thread: Option<JoinHandle<()>>,
    next_request: AtomicU64,
    queue: Arc<Mutex<Queue>>,
    step_began: Arc<Mutex<Option<Instant>>>,
}

/// Requests that were taken and have not started.
#[derive(Default)]
struct Queue {
    requests: usize,
    tokens: usize,
}

/// A request's place in the queue, given up on drop.
pub(crate) struct Ticket {
    queue: Arc<Mutex<Queue>>,
    tokens: usize,
}

/// Dropping it aborts whichever of its requests have not ended.
#[must_use]
pub struct Submission {
    requests: Range<u64>,
    commands: Sender<Option<Command>>,
}

pub(crate) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

impl Engine {
    pub(crate) fn spawn(core: Core, info: EngineInfo) -> std::io::Result<Self> {
        let ((commands, inbox), assembly) = (channel(), core.assembly.clone());
        let step_began = Arc::new(Mutex::new(None));
        let clock = step_began.clone();
        let thread = std::thread::Builder::new().name("engine".into()).spawn(move || run(core, &inbox, &clock))?;
        Ok(Self {
            info,
            assembly,
            is_loaded: Mutex::new(false),
            commands,
            thread: Some(thread),
            next_request: AtomicU64::new(0),
            queue: Arc::default(),
            step_began,
        })
    }

    pub fn info(&self) -> &EngineInfo {
        &self.info
    }

    pub fn model(&self) -> &SharedModel {
        &self.assembly.target
    }

    /// Checks and packs an adapter on the calling thread, while requests go on.
    pub fn load_adapter(&self, weights: &AdapterWeights) -> anyhow::Result<Adapter> {
        let model = self.model();
        match model.device() {
            Some(device) => device.load_adapter(weights, model.weights().modules()),
            None => model.load_adapter(weights),
        }
    }

    /// Whether the engine's thread lives, has its device, and has not spent longer than `patience` on one step.
    pub fn is_healthy(&self, patience: Duration) -> bool {
        let alive = self.thread.as_ref().is_some_and(|thread| !thread.is_finished());
        let has_device = self.model().device().is_none_or(|device| device.check().is_ok());
        alive && has_device && lock(&self.step_began).is_none_or(|began| began.elapsed() <= patience)
    }

    /// Takes all of the requests or none.
    pub fn submit(&self, requests: Vec<(Request, Box<dyn Sink>)>) -> Result<Submission, Refusal> {
        requests
            .iter()
            .try_for_each(|(request, _)| self.info.limits.check_request(&request.prompt, &request.params))?;
        let tickets = self.enqueue(requests.iter().map(|(request, _)| request.prompt.len()).collect())?;
        let first = self.next_request.fetch_add(requests.len() as u64, Relaxed);
        let submission = Submission { requests: first..first + requests.len() as u64, commands: self.commands.clone() };
        self.send(move |core| {
            for (((request, sink), ticket), id) in requests.into_iter().zip(tickets).zip(first..) {
                core.take(id, request, sink, ticket);
            }
        })?;
        Ok(submission)
    }

    /// An empty queue takes any batch, so that none is refused for ever.
    fn enqueue(&self, prompt_lens: Vec<usize>) -> Result<Vec<Ticket>, Refusal> {
        let (mut queue, limits) = (lock(&self.queue), &self.info.limits);
        let after = Queue {
            requests: queue.requests + prompt_lens.len(),
            tokens: queue.tokens + prompt_lens.iter().sum::<usize>(),
        };
        if queue.requests > 0 && after.requests > limits.max_queued_requests {
            return Err(Refusal::QueueFull { limit: "max_num_queued_reqs" });
        }
        if queue.requests > 0 && after.tokens > limits.max_queued_tokens {
            return Err(Refusal::QueueFull { limit: "max_num_queued_tokens" });
        }
        *queue = after;
        Ok(prompt_lens.into_iter().map(|tokens| Ticket { queue: self.queue.clone(), tokens }).collect())
    }

    /// Calls `observer` on the engine's thread after every step, before that step's output is flushed.
    pub fn observe(&self, observer: impl FnMut(&StepStats) + Send + 'static) -> Result<(), Refusal> {
        self.send(|core| core.observers.push(Box::new(observer)))
    }

    /// Makes requests submitted from now on find nothing that was cached before.
    pub fn reset_prefix_cache(&self) -> Result<(), Refusal> {
        self.send(Core::reset_prefix_cache)
    }

    /// Keeps the cache from growing for the sake of more than about `tokens` that no running request holds.
    pub fn cap_idle_cache(&self, tokens: usize) -> Result<(), Refusal> {
        self.send(move |core| core.cap_idle_cache(tokens))
    }

    /// Ends every request submitted so far with [`crate::Finish::Abort`].
    pub fn abort_all(&self) -> Result<(), Refusal> {
        self.send(|core| core.abort(0..u64::MAX))
    }

    /// As [`Self::abort_all`], but for those that a pause or a sleep holds back.
    pub fn abort_running(&self) -> Result<(), Refusal> {
        self.send(|core| core.abort_started(0..u64::MAX))
    }

    /// Ends every request submitted so far with [`crate::Finish::Error`].
    pub fn fail_all(&self, cause: String) -> Result<(), Refusal> {
        self.send(|core| {
            core.release(0..u64::MAX);
            core.fail_all(cause);
        })
    }

    /// Holds later requests in the queue. `when_quiet` is called once nothing runs, or dropped if the engine resumes first.
    pub fn pause(&self, mode: PauseMode, when_quiet: impl FnOnce() + Send + 'static) -> Result<(), Refusal> {
        self.send(move |core| core.pause(mode, Box::new(when_quiet)))
    }

    pub fn resume(&self) -> Result<(), Refusal> {
        self.send(Core::resume)
    }

    /// Makes `id` the first end-of-sequence token. It is the tokenizer's to name, and that loads beside the weights.
    pub fn set_primary_eos(&mut self, id: u32) -> Result<(), Refusal> {
        self.info.limits.check_ids(None, [id])?;
        self.info.eos_token_ids.retain(|&other| other != id);
        self.info.eos_token_ids.insert(0, id);
        let ids = self.info.eos_token_ids.clone();
        self.send(|core| core.eos_token_ids = ids)
    }

    pub(crate) fn send(&self, command: impl FnOnce(&mut Core) + Send + 'static) -> Result<(), Refusal> {
        self.commands.send(Some(Box::new(command))).map_err(|_| Refusal::Stopped)
    }

    /// Sends a command, and waits until it has run.
    pub(crate) fn call(&self, command: impl FnOnce(&mut Core) + Send + 'static) -> Result<(), Refusal> {
        let (announce, done) = channel();
        self.send(move |core| {
            command(core);
            announce.send(()).unwrap_or_default();
        })?;
        done.recv().map_err(|_| Refusal::Stopped)
    }
}

/// `None` in the inbox ends the loop.
fn run(mut core: Core, inbox: &Receiver<Option<Command>>, step_began: &Mutex<Option<Instant>>) {
    loop {
        let awaited = core.is_idle().then(|| inbox.recv().unwrap_or(None));
        *lock(step_began) = Some(Instant::now());
        for command in awaited.into_iter().chain(inbox.try_iter()) {
            let Some(command) = command else {
                core.abort(0..u64::MAX);
                return core.step();
            };
            command(&mut core);
        }
        core.step();
        *lock(step_began) = None;
    }
}

// A send only fails once the thread is gone, and then there is nothing left to stop.
impl Drop for Engine {
    fn drop(&mut self) {
        let _ = self.commands.send(None);
        let _ = self.thread.take().map(JoinHandle::join);
    }
}

impl Drop for Submission {
    fn drop(&mut self) {
        let requests = self.requests.clone();
        let _ = self.commands.send(Some(Box::new(|core| core.abort(requests))));
    }
}

impl Drop for Ticket {
    fn drop(&mut self) {
        let mut queue = lock(&self.queue);
        queue.requests -= 1;
        queue.tokens -= self.tokens;
    }
}
