//! From options and a checkpoint to a running engine.

use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use tokenmill_model::{Checkpoint, Device, Model};

use crate::budget::Sizes;
use crate::core::EngineCore;
use crate::disk_identity::open_store;
use crate::driver::Driver;
use crate::handle::Replica;
use crate::loader::{ModelLoader, ModelRunner, draft_error_context};
use crate::plan::ModelPlan;
use crate::{DraftMethod, Engine, EngineInfo, EngineOptions, Lifecycle, Limits, Speculation};

impl Engine {
    /// Loads the weights and starts the engine's thread.
    pub fn start(checkpoint: &Checkpoint, options: &EngineOptions) -> Result<Self> {
        Self::start_wrapped(checkpoint, options, |model| model)
    }

    /// As [`Self::start`], but `wrap` may decorate the first replica's model. Tests inject faults this way.
    pub fn start_wrapped(
        checkpoint: &Checkpoint,
        options: &EngineOptions,
        wrap: impl FnOnce(Box<dyn Model>) -> Box<dyn Model>,
    ) -> Result<Self> {
        let mut engine = Self::start_asleep(checkpoint, options)?;
        let began = Instant::now();
        let Replica { driver, loader } = &engine.replicas[0];
        driver.wake(|| loader.build().map(|runner| ModelRunner { model: wrap(runner.model), ..runner }))?;
        engine.wake()?;
        engine.info.load_time = began.elapsed();
        Ok(engine)
    }

    /// Checks the checkpoint and shares out the memory, but takes none until [`crate::Lifecycle::wake`].
    pub fn start_asleep(checkpoint: &Checkpoint, options: &EngineOptions) -> Result<Self> {
        options.check()?;
        if let Some(speculation) = &options.speculation {
            speculation.check(checkpoint)?;
        }
        let started = options.by_replica()?.into_iter().map(|own| Replica::start_asleep(checkpoint, &own));
        let (replicas, infos): (Vec<_>, Vec<_>) = started.collect::<Result<_>>()?;
        for (replica, placement) in replicas.iter().zip(&options.replicas) {
            let cores = placement.cores.clone();
            replica.driver.send(move |_| tokenmill_common::cores::bind(&cores))?;
        }
        let smallest = infos.into_iter().min_by_key(|info| info.blocks).expect("there is a replica");
        let info = EngineInfo { replicas: replicas.len(), ..smallest };
        let cached_tokens = if options.prefix_caching { info.cache_tokens() } else { 0 };
        Ok(Self::new(replicas, info, cached_tokens))
    }

    /// Packs the weights into the cache unless they are there, and returns when that is done.
    pub fn save_weights(&self) -> Result<()> {
        self.replicas[0].loader.models().try_for_each(|model| model.weights().cpu.save())
    }
}

impl Replica {
    fn start_asleep(checkpoint: &Checkpoint, options: &EngineOptions) -> Result<(Self, EngineInfo)> {
        let devices = options.devices()?;
        let tower = options.tower.open(checkpoint, &devices)?;
        let with_head = mtp_checkpoint(checkpoint, &*devices.serving, options)?;
        let checkpoint = with_head.as_ref().unwrap_or(checkpoint);
        let machine = &devices.cpu.machine;
        let model = &checkpoint.spec;

        let mut target = ModelPlan::measure(checkpoint, tower.clone().ok(), &devices, options)?;
        let draft = options.speculation.as_ref().and_then(Speculation::draft_checkpoint);
        let draft = draft
            .map(|draft| ModelPlan::measure(draft, None, &devices, options).with_context(|| draft_error_context(draft)))
            .transpose()?;
        let weight_bytes = target.weight_bytes + draft.as_ref().map_or(0, |draft| draft.weight_bytes);
        let block_bytes = target.block_bytes + draft.as_ref().map_or(0, |draft| draft.bytes_per_block_of(&target));
        let wanted = options.wanted_context(model.max_positions)?;
        let draft_states = draft.as_ref().map_or(0, |draft| draft.draft_state_blocks(options) * draft.block_bytes);
        let sizes = Sizes { weight_bytes: weight_bytes + draft_states, block_bytes, max_blocks: target.max_blocks };
        target.config.blocks =
            options.cache_blocks(options.memory_budget(&*devices.serving)?, sizes, target.config.blocks_for(wanted))?;
        let max_model_len = options.fit_context(wanted, &target.config, block_bytes)?;

        let loader = ModelLoader {
            target: target.model(wanted),
            blocks: target.config.blocks,
            min_blocks: match options.sizes_cache() {
                true => target.config.blocks,
                false => target.config.blocks_for(max_model_len),
            },
            speculation: options.speculation.as_ref().map(Speculation::weights_only),
            draft: draft.map(|draft| draft.into_draft(&target, options, wanted, max_model_len)),
            trim_heap: options.trim_heap,
        };
        if let Some(disk_cache) = &options.disk_cache {
            let weights = loader.target.weights();
            let store = Arc::new(open_store(disk_cache, &loader.target, &weights)?);
            loader.target.replace_weights(weights.with_store(store).into());
        }
        let ModelPlan { layout, config, .. } = target;
        let info = EngineInfo {
            replicas: 1,
            expert_shape: model.expert_shape(),
            has_disk_cache: options.disk_cache.is_some(),
            limits: Limits {
                vocab_size: model.vocab_size,
                max_model_len,
                max_logprobs: options.max_logprobs.min(model.vocab_size),
                max_samples: Limits::WIDEST.max_samples,
                max_queued_requests: options.max_queued_requests,
                max_queued_tokens: options.max_queued_tokens,
            },
            eos_token_ids: model.eos_token_ids.clone(),
            tower: tower.map(|tower| tower.checkpoint.spec.clone()),
            logprobs_mode: options.logprobs_mode,
            max_adapters: options.max_adapters.min(options.max_num_seqs),
            precision: options.precision,
            device: devices.serving.kind(),
            isa: machine.isa,
            threads: machine.pool.threads(),
            weight_bytes,
            load_time: Duration::ZERO,
            cache_format: layout.format,
            cache_bytes: config.blocks * block_bytes + draft_states,
            block_size: config.block_size,
            blocks: config.blocks,
            max_concurrency: config.blocks as f64 / config.blocks_for(max_model_len) as f64,
        };
        let loader = Arc::new(loader);
        let core = EngineCore::new(loader.clone(), config, &info, options);
        Ok((Self { driver: Driver::spawn(core).context("cannot start the engine's thread")?, loader }, info))
    }
}

/// The checkpoint with its MTP head, if that is to draft.
fn mtp_checkpoint(checkpoint: &Checkpoint, device: &dyn Device, options: &EngineOptions) -> Result<Option<Checkpoint>> {
    let Some(Speculation { method: DraftMethod::Mtp, .. }) = options.speculation else { return Ok(None) };
    ensure!(
        device.runs_mtp_heads(),
        "the speculation method `mtp` cannot run on {device}: it needs the CPU, without --tensor-parallel-size; use \
         the ngram method or a draft model"
    );
    checkpoint.with_mtp_head().map(Some)
}
