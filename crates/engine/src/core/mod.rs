//! The state that the engine's thread owns, and the outline of a step.

mod compute;
mod drafts;
mod hidden_states;
mod images;
mod overlap;
mod request_state;
mod runner;
mod sampler;
mod score_cache;
mod step_loop;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Instant;

use tokenmill_backend::ImageMask;
use tokenmill_cpu::{Machine, Turn};
use tokenmill_scheduler::{BlockKey, Config, Schedule, Scheduler, SequenceId};

use self::request_state::{RequestState, Sample};
use self::score_cache::ScoreCache;
use self::step_loop::Submitted;
use crate::guard::{guarded, ignore_panic};
use crate::loader::{ModelLoader, ModelRunner};
use crate::pause::{Observer, Pause};
use crate::queue::QueuePermit;
use crate::sampling::Noise;
use crate::step_budget::StepBudget;
use crate::{Adapter, EngineInfo, EngineOptions, Finish, Image, LogprobsMode, Request, Sink, StepStats};

pub struct EngineCore {
    observers: Vec<Observer>,
    pub loader: Arc<ModelLoader>,
    /// `None` while the engine sleeps.
    runner: Option<ModelRunner>,
    machine: Machine,
    /// This engine's time slice on the shared cores. It spans steps, so that short steps get as much time as long ones.
    turn: Option<Turn>,
    scheduler: Scheduler,
    step_budget: StepBudget,
    pause: Pause<Submitted>,
    score_cache: ScoreCache,
    requests: BTreeMap<u64, RequestState>,
    /// Requests that still need prompt logprobs.
    scoring: BTreeSet<u64>,
    with_images: BTreeSet<u64>,
    image_mask: ImageMask,
    /// Requests that got output in this step.
    updated: BTreeSet<u64>,
    stats: StepStats,
    seeds: fastrand::Rng,
    /// Counts resets of the prefix cache. It is in every block key, so later sequences miss older ones' blocks.
    cache_epoch: u64,
    prefix_caching: bool,
    max_model_len: usize,
    pub eos_token_ids: Vec<u32>,
    logprobs_mode: LogprobsMode,
}

impl EngineCore {
    /// The engine starts asleep.
    pub fn new(loader: Arc<ModelLoader>, config: Config, info: &EngineInfo, options: &EngineOptions) -> Self {
        let score_cache = ScoreCache::new(config.block_size);
        let mut scheduler = Scheduler::new(config);
        scheduler.cap_adapters(options.max_adapters);
        Self {
            observers: Vec::new(),
            runner: None,
            machine: loader.target.devices.cpu.machine.clone(),
            turn: None,
            step_budget: StepBudget::new(loader.target.spec.token_multiplies(), info.threads),
            image_mask: info.tower.as_ref().map(|tower| tower.mask).unwrap_or_default(),
            with_images: BTreeSet::new(),
            loader,
            pause: Pause::asleep(),
            score_cache,
            scheduler,
            requests: BTreeMap::new(),
            scoring: BTreeSet::new(),
            updated: BTreeSet::new(),
            stats: StepStats::default(),
            seeds: options.seed.map_or_else(fastrand::Rng::new, fastrand::Rng::with_seed),
            cache_epoch: 0,
            prefix_caching: options.prefix_caching,
            max_model_len: info.limits.max_model_len,
            eos_token_ids: info.eos_token_ids.clone(),
            logprobs_mode: options.logprobs_mode,
        }
    }

    fn add_request(&mut self, id: u64, submitted: Request, sink: Box<dyn Sink>, permit: QueuePermit) {
        let Request { prompt, images, mut params, constraint, adapter, cache_salt, priority, arrival } = submitted;
        params.max_tokens = params.max_tokens.min(self.max_model_len - prompt.len());
        let (salt, epoch) = (cache_salt.unwrap_or_default(), self.cache_epoch.to_le_bytes());
        let keyed = |image: Image| {
            let key = BlockKey::scope(&[&image.digest, &epoch, salt.as_bytes()]);
            (image, key)
        };
        let scope = match self.prefix_caching {
            true => {
                let versions = [self.cache_epoch, adapter.as_ref().map_or(0, Adapter::version)].map(u64::to_le_bytes);
                Some(BlockKey::scope(&[versions.as_flattened(), salt.as_bytes()]))
            }
            // Without prefix caching, a scope of the request's own still lets its samples share the prompt.
            false => (params.n > 1).then(|| BlockKey::scope(&[&id.to_le_bytes()])),
        };
        let mut samples: Vec<_> = (0..params.n).map(|_| Sample::default()).collect();
        samples[0].constraint = constraint;
        let mut request = RequestState {
            first_sequence: SequenceId { priority, batch: permit.batch, request: id, sample: 0 },
            scope,
            adapter,
            prompt_len: prompt.len(),
            images: images.into_iter().map(keyed).collect(),
            encoded_images: 0,
            noise: Noise::new(params.seed.map_or_else(|| self.seeds.u64(..), |seed| seed as u64)),
            samples,
            prompt_scores: Vec::new(),
            prompt_done: false,
            cached_tokens: 0,
            arrival,
            started: None,
            permit: Some(permit),
            unfinished: params.n,
            sink: sink.into(),
            params,
        };
        request.enqueue(0, prompt, &mut self.scheduler);
        if let Some(position) = request.first_wanted_state() {
            self.scheduler.limit_reuse(request.first_sequence, position);
        }
        if request.needs_prompt_logprobs() {
            self.scoring.insert(id);
        }
        if !request.images.is_empty() {
            self.with_images.insert(id);
        }
        self.requests.insert(id, request);
    }

    pub fn cap_idle_cache(&mut self, tokens: usize) {
        self.scheduler.cap_idle_cache(tokens);
    }

    pub fn reset_prefix_cache(&mut self) {
        self.cache_epoch += 1;
        self.stats.cache_reset = true;
        self.scheduler.reset_prefix_cache();
        self.score_cache.clear();
        self.forget_images();
    }

    fn end_request(&mut self, id: u64, finish: &Finish) {
        if let Finish::Error(cause) = finish {
            tracing::error!("A request failed: {cause}");
        }
        let request = self.requests.get_mut(&id).expect("the request is active");
        for sample in 0..request.samples.len() {
            if !request.samples[sample].finished {
                request.end(sample, finish.clone(), &mut self.stats);
            }
            self.scheduler.remove(request.id(sample));
        }
        self.scoring.remove(&id);
        self.updated.insert(id);
    }

    fn advance(&mut self) {
        match &mut self.turn {
            Some(turn) => turn.share(),
            None => self.turn = Some(self.machine.turns.take()),
        }
        self.load_cached_scores();
        let is_alone =
            self.scheduler.running() + self.scheduler.waiting() == 1 && !self.machine.turns.has_waiting_jobs();
        let work = if is_alone { self.step_budget.work_alone() } else { self.step_budget.work() };
        let Schedule { scheduled, admitted, preempted } = self.scheduler.schedule(work);
        let began = Instant::now();
        for (id, cached) in admitted {
            let request = self.requests.get_mut(&id.request).expect("the request is active");
            if request.permit.take().is_some() {
                request.started = Some(began);
                request.cached_tokens = cached;
                if self.prefix_caching {
                    self.stats.cache_lookups.push((request.prompt_len, cached));
                }
            } else if self.prefix_caching && request.samples[id.sample].preemptions > 0 {
                self.stats.preempted_lookups.push((self.scheduler.sequence(id).tokens().len(), cached));
            }
        }
        self.stats.preemptions += preempted.len();
        for id in preempted {
            self.requests.get_mut(&id.request).expect("the request is active").preempt(id.sample);
        }

        let config = self.scheduler.config();
        let chunks = || scheduled.iter().map(|(_, positions)| positions.clone());
        let total_work = chunks().map(|chunk| config.work(chunk)).sum();
        let prefill_work = chunks().filter(|chunk| chunk.len() > 1).map(|chunk| config.work(chunk)).sum();
        self.compute(scheduled);
        self.end_step();
        self.step_budget.record(prefill_work, total_work, began.elapsed());
    }

    /// Takes prompt logprobs from the score cache. The rest need logits, so a prefix cache hit must stop before them.
    fn load_cached_scores(&mut self) {
        self.scoring.retain(|id| {
            let Some(request) = self.requests.get_mut(id).filter(|request| !request.samples[0].finished) else {
                return false;
            };
            if request.needs_prompt_logprobs()
                && let Some(alternatives) = request.params.prompt_logprobs
            {
                let keys = self.scheduler.sequence(request.first_sequence).keys();
                self.score_cache.extend(&mut request.prompt_scores, keys, alternatives);
            }
            let needed = request.first_wanted_state().into_iter().chain(request.first_unscored());
            self.scheduler.limit_reuse(request.first_sequence, needed.min().unwrap_or(usize::MAX));
            request.needs_prompt_logprobs()
        });
    }

    /// Sends statistics before output, so that a client that has its answer also finds it in the metrics.
    fn report(&mut self) {
        let stats = StepStats {
            running: self.scheduler.running(),
            waiting: self.scheduler.waiting() + self.pause.held(),
            running_adapters: self.scheduler.running_adapters().collect(),
            cache_usage: self.scheduler.used_blocks() as f64 / self.scheduler.config().blocks as f64,
            ..std::mem::take(&mut self.stats)
        };
        for observer in &mut self.observers {
            ignore_panic(|| observer(&stats));
        }
        for id in std::mem::take(&mut self.updated) {
            let request = self.requests.get_mut(&id).expect("the request is active");
            let done = request.unfinished == 0;
            let flushed = guarded(|| request.sink().flush(done));
            if done {
                self.with_images.remove(&id);
                ignore_panic(|| drop(self.requests.remove(&id)));
            } else if let Err(panic) = flushed {
                self.end_request(id, &Finish::Error(panic));
            }
        }
    }
}
