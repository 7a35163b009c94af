//! An engine's options, and the values that they resolve to.

use std::num::NonZeroUsize;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use tokenmill_backend::{CacheFormat, CacheLayout};
use tokenmill_cpu::{CpuDevice, Isa, Machine, Pool, Precision};
use tokenmill_model::{Device, ExpertShape, TowerSpec};

use crate::devices::Devices;
use crate::{DiskCache, Limits, LogprobsMode, Speculation, TowerSource, WeightCache};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum MaxModelLen {
    /// The model's own, or the longest that fits in memory.
    #[default]
    Auto,
    Exactly(usize),
}

/// An engine's part of a memory budget, for its weights and KV cache together.
#[derive(Clone, Copy, Debug)]
pub struct MemoryShare {
    /// The budget, less what pinned models hold, which then stands for the free memory.
    pub most: usize,
    /// An equal share for each engine. The KV cache's default size is derived from it.
    pub fair: usize,
}

impl MemoryShare {
    /// What is left beside models that never leave the memory.
    pub fn beside(self, pinned_bytes: usize) -> Self {
        let most = self.most.saturating_sub(pinned_bytes);
        Self { most, fair: self.fair.min(most) }
    }
}

/// Where one of several copies of the model runs.
#[derive(Clone, Debug)]
pub struct ReplicaOptions {
    pub device: Option<Arc<dyn Device>>,
    pub machine: Machine,
    /// Those that the machine's threads are bound to.
    pub cores: Vec<usize>,
}

#[derive(Clone, Debug)]
pub struct EngineOptions {
    /// For data parallelism. If there are none, `device` and `machine` are those of the only one.
    pub replicas: Vec<ReplicaOptions>,
    /// What runs the model, by default this process's CPU. Each engine needs a value of its own.
    pub device: Option<Arc<dyn Device>>,
    pub precision: Precision,
    pub isa: Option<Isa>,
    pub threads: Option<NonZeroUsize>,
    pub max_model_len: MaxModelLen,
    /// Allows a context beyond the model's own.
    pub allow_long_context: bool,
    pub max_num_seqs: usize,
    /// The most distinct adapters in a step.
    pub max_adapters: usize,
    /// A ceiling: steps are usually shorter, to keep streams flowing.
    pub max_num_batched_tokens: usize,
    pub block_size: usize,
    /// By default FP8 if the checkpoint was calibrated for it.
    pub cache_format: Option<CacheFormat>,
    /// The first of these three that is set decides the cache's size. By default it gets half of the free memory.
    pub num_blocks: Option<usize>,
    pub cache_bytes: Option<usize>,
    /// The share of the free memory for weights and cache together, or of all memory on a device that has its own.
    pub memory_utilization: Option<f64>,
    pub prefix_caching: bool,
    pub disk_cache: Option<DiskCache>,
    /// Fills [`crate::StepStats::cache_events`].
    pub cache_events: bool,
    pub max_queued_requests: usize,
    pub max_queued_tokens: usize,
    pub max_logprobs: usize,
    pub logprobs_mode: LogprobsMode,
    /// Seeds the requests that have no seed of their own. By default they differ from run to run.
    pub seed: Option<u64>,
    pub speculation: Option<Speculation>,
    pub tower: TowerSource,
    /// Keeps packed weights on disk, from where they are mapped.
    pub weight_cache: Option<WeightCache>,
    /// Threads to share with other engines, in place of `threads` of its own.
    pub machine: Option<Machine>,
    pub memory_share: Option<MemoryShare>,
    /// Makes the process's allocator return the calling thread's free memory to the system. Sleeping calls it.
    pub trim_heap: Option<fn()>,
}

impl Default for EngineOptions {
    fn default() -> Self {
        Self {
            replicas: Vec::new(),
            device: None,
            precision: Precision::Int16,
            isa: None,
            threads: None,
            max_model_len: MaxModelLen::Auto,
            allow_long_context: false,
            max_num_seqs: 256,
            max_adapters: usize::MAX,
            max_num_batched_tokens: 2048,
            block_size: 16,
            cache_format: None,
            num_blocks: None,
            cache_bytes: None,
            memory_utilization: None,
            prefix_caching: true,
            disk_cache: None,
            cache_events: false,
            max_queued_requests: 4096,
            max_queued_tokens: usize::MAX,
            max_logprobs: 20,
            logprobs_mode: LogprobsMode::default(),
            seed: None,
            speculation: None,
            tower: TowerSource::Model,
            weight_cache: None,
            machine: None,
            memory_share: None,
            trim_heap: None,
        }
    }
}

impl EngineOptions {
    pub fn check(&self) -> Result<()> {
        let size = self.block_size;
        let unit = CacheLayout::BLOCK_UNIT;
        ensure!(
            (1..=4096).contains(&size) && size.is_multiple_of(unit),
            "--block-size must be a multiple of {unit} up to 4096, not {size}"
        );
        ensure!(self.max_num_seqs > 0, "--max-num-seqs must be at least 1");
        ensure!(self.max_adapters > 0, "--max-loras must be at least 1");
        ensure!(self.max_num_batched_tokens > 0, "--max-num-batched-tokens must be at least 1");
        ensure!(self.max_queued_requests > 0, "--max-num-queued-reqs must be at least 1");
        ensure!(self.threads.is_none_or(|threads| threads.get() <= 4096), "--threads must be at most 4096");
        ensure!(
            self.prefix_caching || (self.disk_cache.is_none() && !self.cache_events),
            "--kv-cache-dir and --kv-events-config need prefix caching; leave out --no-enable-prefix-caching"
        );
        let share = self.memory_utilization.unwrap_or(1.0);
        ensure!(share > 0.0 && share <= 1.0, "--gpu-memory-utilization must be above 0 and at most 1, not {share}");
        Ok(())
    }

    /// The shared threads, or else new ones.
    pub fn machine(&self) -> Result<Machine> {
        let isa = self.isa.unwrap_or_else(Isa::best);
        match &self.machine {
            Some(shared) => Ok(Machine { isa, ..shared.clone() }),
            None => Machine::new(isa, self.threads.unwrap_or_else(Pool::default_threads))
                .context("cannot start the worker threads"),
        }
    }

    pub(crate) fn cpu(&self) -> Result<CpuDevice> {
        Ok(CpuDevice { machine: self.machine()?, precision: self.precision, weight_cache: self.weight_cache.clone() })
    }

    pub(crate) fn devices(&self) -> Result<Devices> {
        let cpu = self.cpu()?;
        let serving = self.device.clone().unwrap_or_else(|| Arc::new(cpu.clone()));
        Ok(Devices { serving, cpu })
    }

    pub(crate) fn wanted_context(&self, own: usize) -> Result<usize> {
        let MaxModelLen::Exactly(len) = self.max_model_len else { return Ok(own) };
        ensure!((2..=u32::MAX as usize).contains(&len), "--max-model-len must be from 2 to {}, not {len}", u32::MAX);
        ensure!(
            len <= own || self.allow_long_context,
            "--max-model-len {len} is beyond this model's {own} positions; lower it, add RoPE scaling with --hf-overrides, \
             or set VLLM_ALLOW_LONG_MAX_MODEL_LEN=1 to accept poorer answers"
        );
        Ok(len)
    }
}

/// What the options resolved to on this machine. Sizes are those of one replica.
#[derive(Clone, Debug)]
pub struct EngineInfo {
    pub replicas: usize,
    pub expert_shape: Option<ExpertShape>,
    pub has_disk_cache: bool,
    pub limits: Limits,
    pub eos_token_ids: Vec<u32>,
    /// Or the reason why it takes no images.
    pub tower: Result<Arc<TowerSpec>, String>,
    pub logprobs_mode: LogprobsMode,
    /// The most distinct adapters that can run at once.
    pub max_adapters: usize,
    pub precision: Precision,
    /// The device's name in `--device`.
    pub device: &'static str,
    pub isa: Isa,
    pub threads: usize,
    /// Includes the draft model, as `cache_bytes` does.
    pub weight_bytes: usize,
    /// For reading and packing the weights. Zero if it started asleep.
    pub load_time: Duration,
    pub cache_format: CacheFormat,
    pub cache_bytes: usize,
    pub block_size: usize,
    pub blocks: usize,
    /// How many sequences of the longest length the cache holds.
    pub max_concurrency: f64,
}

impl EngineInfo {
    /// How many tokens the cache holds, in sequences of the longest length.
    pub fn cache_tokens(&self) -> usize {
        (self.max_concurrency * self.limits.max_model_len.next_multiple_of(self.block_size) as f64).round() as usize
    }
}
