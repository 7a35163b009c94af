//! The state that the engine's thread owns, and the outline of a step.

mod compute;
mod drafts;
mod experts;
mod exports;
mod hidden_states;
mod images;
mod imports;
mod journal;
mod overlap;
mod request_state;
mod runner;
mod sampler;
mod score_cache;
mod step_loop;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::{Instant, SystemTime};

use tokenmill_backend::ImageMask;
use tokenmill_cpu::{Machine, Turn};
use tokenmill_scheduler::{BlockKey, Config, Schedule, Scheduler, SequenceId};

use self::experts::ExpertCache;
use self::exports::Exports;
use self::imports::Import;
use self::request_state::{RequestState, Sample};
use self::score_cache::ScoreCache;
pub use self::step_loop::Submitted;
use crate::guard::{guarded, ignore_panic};
use crate::loader::{ModelLoader, ModelRunner};
use crate::pause::{Observer, Pause};
use crate::sampling::Noise;
use crate::step_budget::StepBudget;
use crate::{EngineInfo, EngineOptions, Finish, Image, LogprobsMode, Request, StepStats};

pub const FIRST_WEIGHT_VERSION: &str = "default";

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
    expert_cache: ExpertCache,
    imports: Vec<Import>,
    exports: Exports,
    requests: BTreeMap<u64, RequestState>,
    /// Requests that still need prompt logprobs.
    scoring: BTreeSet<u64>,
    with_experts: BTreeSet<u64>,
    with_images: BTreeSet<u64>,
    image_mask: ImageMask,
    /// Requests that got output in this step.
    updated: BTreeSet<u64>,
    stats: StepStats,
    seeds: fastrand::Rng,
    /// Counts resets of the prefix cache.
    cache_epoch: u64,
    reports_cache_events: bool,
    weight_version: Arc<str>,
    prefix_caching: bool,
    max_model_len: usize,
    pub eos_token_ids: Vec<u32>,
    logprobs_mode: LogprobsMode,
}

impl EngineCore {
    /// The engine starts asleep.
    pub fn new(loader: Arc<ModelLoader>, config: Config, info: &EngineInfo, options: &EngineOptions) -> Self {
        let score_cache = ScoreCache::new(config.block_size);
        let expert_cache = ExpertCache::new(config.block_size * info.expert_shape.map_or(0, |shape| shape.width()));
        let mut scheduler = Scheduler::new(config);
        if options.cache_events || options.disk_cache.is_some() {
            scheduler.keep_journal();
        }
        scheduler.cap_adapters(options.max_adapters);
        Self {
            observers: Vec::new(),
            runner: None,
            machine: loader.target.devices.cpu.machine.clone(),
            turn: None,
            step_budget: StepBudget::new(&loader.target, info.threads),
            image_mask: info.tower.as_ref().map(|tower| tower.mask).unwrap_or_default(),
            with_images: BTreeSet::new(),
            loader,
            pause: Pause::asleep(),
            score_cache,
            expert_cache,
            imports: Vec::new(),
            exports: Exports::default(),
            with_experts: BTreeSet::new(),
            scheduler,
            requests: BTreeMap::new(),
            scoring: BTreeSet::new(),
            updated: BTreeSet::new(),
            stats: StepStats::default(),
            seeds: options.seed.map_or_else(fastrand::Rng::new, fastrand::Rng::with_seed),
            cache_epoch: 0,
            reports_cache_events: options.cache_events,
            weight_version: FIRST_WEIGHT_VERSION.into(),
            prefix_caching: options.prefix_caching,
            max_model_len: info.limits.max_model_len,
            eos_token_ids: info.eos_token_ids.clone(),
            logprobs_mode: options.logprobs_mode,
        }
    }

    fn add_request(&mut self, id: u64, Submitted { request, sink, permit, load, .. }: Submitted) {
        let scope = match self.prefix_caching {
            true => Some(request.scope()),
            // Without prefix caching, a scope of the request's own still lets its samples share the prompt.
            false => (request.params.n > 1).then(|| BlockKey::scope(&[&id.to_le_bytes()])),
        };
        let Request { prompt, images, mut params, constraint, adapter, cache_salt, priority, arrival, .. } = request;
        params.max_tokens = params.max_tokens.min(self.max_model_len - prompt.len());
        let salt = cache_salt.as_deref().unwrap_or_default();
        let epoch = self.cache_epoch.to_le_bytes();
        let keyed = |image: Image| {
            let key = BlockKey::scope(&[&image.digest, &epoch, salt.as_bytes()]);
            (image, key)
        };
        let images = images.into_iter().map(keyed).collect();
        let mut samples: Vec<_> = (0..params.n).map(|_| Sample::default()).collect();
        samples[0].constraint = constraint;
        let mut request = RequestState {
            first_sequence: SequenceId { priority, batch: permit.batch, request: id, sample: 0 },
            scope,
            shares_blocks: self.prefix_caching,
            is_storable: self.prefix_caching && adapter.as_ref().is_none_or(|adapter| adapter.digest.is_some()),
            overwrites_files: false,
            awaits_disk: request.awaits_disk,
            taken: SystemTime::now(),
            cache_salt,
            adapter,
            adapter_name: request.adapter_name,
            weight_version: self.weight_version.clone(),
            expert_shape: params.routed_experts.and(self.loader.target.spec.expert_shape()),
            load,
            imported_tokens: 0,
            prompt_len: prompt.len(),
            images,
            encoded_images: 0,
            progress_logged: None,
            prompt_set: Default::default(),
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
        if request.expert_shape.is_some() {
            self.with_experts.insert(id);
        }
        if !request.images.is_empty() {
            self.with_images.insert(id);
        }
        self.requests.insert(id, request);
    }

    pub fn cap_idle_cache(&mut self, tokens: usize) {
        self.scheduler.cap_idle_cache(tokens);
    }

    pub fn reset_prefix_cache(&mut self, clears_disk: bool) {
        self.end_imports();
        self.drain_journal();
        self.cache_epoch += 1;
        self.stats.cache_reset = true;
        self.scheduler.reset_prefix_cache();
        self.score_cache.clear();
        self.expert_cache.clear();
        self.forget_images();
        // Requests that have begun move to scopes of this epoch, so that later ones miss their blocks.
        for request in self.requests.values_mut() {
            let Some(old) = request.scope else { continue };
            let scope = BlockKey::scope(&[old.bytes(), &self.cache_epoch.to_le_bytes()]);
            (request.scope, request.shares_blocks, request.is_storable) = (Some(scope), false, false);
            for sample in 0..request.samples.len() {
                self.scheduler.set_scope(request.id(sample), scope);
            }
        }
        if let Some(store) = self.loader.target.weights().store.as_ref().filter(|_| clears_disk) {
            store.clear();
        }
    }

    /// Labels the tokens that are sampled from now on.
    pub fn set_weight_version(&mut self, version: Arc<str>) {
        for request in self.requests.values_mut() {
            request.weight_version = version.clone();
        }
        self.weight_version = version;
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
        self.drop_stale_imports();
        self.limit_all_reuse();
        let is_alone =
            self.scheduler.running() + self.scheduler.waiting() == 1 && !self.machine.turns.has_waiting_jobs();
        let work = if is_alone { self.step_budget.work_alone() } else { self.step_budget.work() };
        let schedule = self.scheduler.begin_schedule(work);
        for &(id, cached) in &schedule.admitted {
            let request = self.requests.get_mut(&id.request).expect("the request is active");
            let is_first = request.permit.take().is_some();
            if is_first {
                request.started = Some(Instant::now());
                request.cached_tokens = cached;
                if self.prefix_caching {
                    self.stats.cache_lookups.push((request.prompt_len, cached));
                }
            } else if self.prefix_caching && request.samples[id.sample].preemptions > 0 {
                self.stats.preempted_lookups.push((self.scheduler.sequence(id).tokens().len(), cached));
            }
            // A further sample that finds its whole prompt has nothing to add or to gain.
            let is_follower = id.sample > 0 && request.samples[id.sample].preemptions == 0;
            if !is_follower || cached + self.scheduler.config().block_size <= request.prompt_len {
                self.begin_import(id, is_first);
            }
        }
        self.advance_imports();
        let Schedule { scheduled, preempted, .. } = self.scheduler.finish_schedule(work, schedule);
        let began = Instant::now();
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

    /// Takes a sequence's prompt logprobs and experts from their caches. A hit must stop where those end.
    fn limit_reuse(&mut self, id: SequenceId) {
        let request = self.requests.get_mut(&id.request).expect("the request is active");
        let keys = self.scheduler.sequence(id).keys();
        if let Some(alternatives) = request.params.prompt_logprobs.filter(|_| request.needs_prompt_logprobs()) {
            self.score_cache.extend(&mut request.prompt_scores, keys, alternatives);
        }
        if request.expert_shape.is_some() {
            self.expert_cache.extend(&mut request.samples[id.sample].experts, keys);
        }
        let needed =
            [request.first_wanted_state(), request.first_unscored(), request.positions_with_experts(id.sample)];
        self.scheduler.limit_reuse(id, needed.into_iter().flatten().min().unwrap_or(usize::MAX));
    }

    fn limit_all_reuse(&mut self) {
        self.scoring.retain(|id| self.requests.get(id).is_some_and(|request| !request.samples[0].finished));
        let mut ids = Vec::from_iter(self.scoring.iter().map(|id| self.requests[id].first_sequence));
        let unfinished = self.with_experts.iter().flat_map(|id| self.requests[id].sequences());
        ids.extend(unfinished.filter(|&id| !self.scheduler.is_running(id)));
        for id in ids {
            self.limit_reuse(id);
        }
        self.scoring.retain(|id| self.requests[id].needs_prompt_logprobs());
    }

    /// Sends statistics before output, so that a client that has its answer also finds it in the metrics.
    fn report(&mut self) {
        self.drain_journal();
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
            if request.unfinished == 0 {
                self.with_images.remove(&id);
                self.with_experts.remove(&id);
                let mut request = self.requests.remove(&id).expect("the request is active");
                request.load = None;
                if request.awaits_disk {
                    self.exports.answer_once_written(request);
                } else {
                    request.answer();
                }
            } else if let Err(panic) = guarded(|| request.sink().flush(false)) {
                self.end_request(id, &Finish::Error(panic));
            }
        }
    }
}
