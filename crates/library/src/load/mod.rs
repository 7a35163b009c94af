//! From one model's configuration to its service.

mod executor;
mod inspect;
mod replicas;

use std::sync::Arc;
use std::time::Instant;

use anyhow::{Result, ensure};
use tokenmill_common::byte_size;
use tokenmill_engine::{EngineInfo, EngineOptions, Machine, MemoryShare, Quantizer};
use tokenmill_service::observe::python_literal;
use tokenmill_service::{AdapterOptions, Service, ServiceOptions, VLLM_VERSION};
use tracing::info;

use self::executor::LoadedModel;
use crate::config::{Config, openmp_threads};

pub use self::inspect::{Inspection, Size};

/// Where a model stands among those of its process.
#[derive(Default)]
pub struct Placement {
    pub index: usize,
    pub machine: Option<Machine>,
    pub memory_share: Option<MemoryShare>,
    /// It takes no memory until it is woken.
    pub asleep: bool,
}

impl Config {
    /// Downloads what is missing, and starts the engine.
    pub fn load(&self) -> Result<Arc<Service>> {
        self.load_at(&Placement::default())
    }

    /// All that is known without the model's files.
    pub fn service_options(&self, index: usize) -> Result<ServiceOptions> {
        Ok(ServiceOptions {
            engine_index: index,
            ranks: self.engine.ranks(),
            chat: self.chat.options()?,
            images: self.media.images()?,
            media: self.media.sources()?,
            fixed_json_whitespace: self.chat.fixed_json_whitespace()?,
            honour_priority: self.engine.honours_priority(),
            prefix_caching: self.engine.options()?.prefix_caching,
            returns_routed_experts: self.engine.enable_return_routed_experts,
            cache_events: self.kv_cache.events()?,
            traces_endpoint: self.log.otlp_traces_endpoint.clone(),
            tinker: self.tinker.options()?,
            adapters: AdapterOptions { hub: Some(self.model.hub()), ..self.adapters.options()? },
            truncate_prompt_tokens: self.pooling.truncate_prompt_tokens,
            ..self.api.options(self.model.name()?, &self.log)?
        })
    }

    fn engine_options(&self, placement: &Placement) -> Result<EngineOptions> {
        Ok(EngineOptions {
            max_adapters: self.adapters.max_loras.map_or(usize::MAX, usize::from),
            tower: self.media.tower()?,
            weight_cache: self.cache.options()?,
            disk_cache: self.kv_cache.disk()?,
            cache_events: self.kv_cache.events()?.is_some(),
            machine: placement.machine.clone(),
            memory_share: placement.memory_share,
            trim_heap: Some(crate::memory::trim_heap),
            ..self.engine.options()?
        })
    }

    pub fn load_at(&self, placement: &Placement) -> Result<Arc<Service>> {
        let began = Instant::now();
        let mut options = self.service_options(placement.index)?;
        let mut engine_options = self.engine_options(placement)?;
        if let Some(threads) = openmp_threads().filter(|_| self.engine.threads.is_none()) {
            tracing::warn!(
                "OMP_NUM_THREADS holds the CPU to {threads} thread(s). Unset it, or pass --threads, for more."
            );
        }
        if self.engine.data_parallel_size.get() > 1 {
            self.place_replicas(&mut engine_options)?;
        } else {
            engine_options.machine = Some(engine_options.machine()?);
            engine_options.device = match self.engine.ranks() {
                1 => self.device.open(&engine_options)?,
                _ => Some(crate::ranks::start(&self.engine, &self.device)?),
            };
        }
        let LoadedModel { executor, text, quantization } =
            self.start_executor(engine_options.clone(), placement.asleep, &mut options)?;
        engine_options.prefix_caching = options.prefix_caching;
        let quantization = quantization
            .or(self.model.quantizer().map(|quantizer| if quantizer == Quantizer::Int8 { "int8" } else { "fp8" }));
        log_engine(placement.index, self.model.name()?, quantization, &engine_options, executor.lifecycle().info());
        info!("init engine (profile, create kv cache, warmup model) took {:.2} s", began.elapsed().as_secs_f64());
        info!("Supported tasks: {}", python_literal(&executor.tasks().iter().map(|task| task.name()).collect()));
        Service::new(executor, text, options)
    }

    /// Downloads all that loading would, and packs a decoder's weights into the cache. Returns whether it is a decoder.
    pub fn pull(&self) -> Result<bool> {
        let options = EngineOptions { disk_cache: None, ..self.engine_options(&Placement::default())? };
        ensure!(
            options.weight_cache.is_some(),
            "the weight cache is off; see --weight-cache-size and --weight-cache-dir"
        );
        self.adapters.locate(self.model.hub())?;
        let loaded = self.start_executor(options, true, &mut ServiceOptions::named(self.model.name()?))?;
        loaded.executor.engine().map_or(Ok(false), |engine| engine.save_weights().map(|()| true))
    }
}

fn log_engine(index: usize, name: &str, quantization: Option<&str>, options: &EngineOptions, info: &EngineInfo) {
    let gib = |bytes: usize| bytes as f64 / f64::from(1 << 30);
    let seconds = info.load_time.as_secs_f64();
    info!(
        "Initializing a V1 LLM engine (v{VLLM_VERSION}) with config: model={}, dtype={}, max_seq_len={}, quantization={}, \
         kv_cache_dtype={}, enable_prefix_caching={}, device_config={}, isa={}, threads={}",
        python_literal(&name.into()),
        format!("{:?}", options.precision).to_lowercase(),
        info.limits.max_model_len,
        quantization.unwrap_or("None"),
        if info.cache_format == tokenmill_engine::CacheFormat::Fp8 { "fp8" } else { "auto" },
        python_literal(&options.prefix_caching.into()),
        info.device,
        info.isa,
        info.threads,
    );
    if info.load_time.is_zero() {
        info!("Engine {index:03}: its weights take {} while it is awake.", byte_size(info.weight_bytes));
    } else {
        info!("Loading weights took {seconds:.2} seconds");
        info!("Model loading took {:.2} GiB memory and {seconds:.6} seconds", gib(info.weight_bytes));
    }
    if info.blocks == 0 {
        return;
    }
    info!("Available KV cache memory: {:.2} GiB", gib(info.cache_bytes));
    info!(
        "GPU KV cache size: {} tokens, Maximum concurrency for {} tokens per request: {:.2}x",
        with_commas(info.cache_tokens()),
        with_commas(info.limits.max_model_len),
        info.max_concurrency
    );
    tracing::debug!(
        "Engine {index:03}: vllm cache_config_info with initialization after num_gpu_blocks is: {}",
        info.blocks
    );
}

fn with_commas(number: usize) -> String {
    if number < 1000 { number.to_string() } else { format!("{},{:03}", with_commas(number / 1000), number % 1000) }
}
