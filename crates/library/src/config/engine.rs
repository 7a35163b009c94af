//! How the engine computes, batches and caches.

use std::num::NonZeroUsize;

use anyhow::Result;
use clap::ValueEnum;
use tokenmill_engine::{CacheFormat, EngineOptions, Isa, LogprobsMode, MaxModelLen, Pool, Precision};

use crate::{environment, values};

#[derive(clap::Args)]
#[command(next_help_heading = "Engine")]
pub struct EngineConfig {
    /// Prompt plus output, such as 32k [default: the model's, or what fits]
    #[arg(long, value_parser = values::context_length, value_name = "TOKENS")]
    pub max_model_len: Option<MaxModelLen>,
    /// `auto` is 16-bit; `float32` is the slow yardstick
    #[arg(long, default_value = "auto", hide_possible_values = true)]
    pub dtype: Dtype,
    /// Compute threads of each rank or copy [default: OMP_NUM_THREADS, or its share of the cores]
    #[arg(long, value_name = "N")]
    pub threads: Option<NonZeroUsize>,
    /// The instruction set [default: the fastest here]
    #[arg(long)]
    pub isa: Option<Isa>,
    /// Split the model over this many processes, through MPI
    #[arg(long, default_value = "1", value_name = "N")]
    pub tensor_parallel_size: NonZeroUsize,
    /// Run this many copies of the model, each on its own cores or GPU
    #[arg(long, default_value = "1", value_name = "N")]
    pub data_parallel_size: NonZeroUsize,
    /// Let mpirun listen on every address where it cannot have a network of its own
    #[arg(long)]
    pub allow_unconfined_mpirun: bool,
    /// Sequences that run at once
    #[arg(long, default_value = "256", value_parser = values::size, value_name = "N")]
    pub max_num_seqs: usize,
    #[arg(long, hide = true, value_parser = values::size)]
    pub max_num_active_seqs: Option<usize>,
    /// A ceiling on the tokens in one step [2048; 8192 on a CUDA card of 70 GiB or more, without tensor parallelism]
    #[arg(long, alias = "max-num-scheduled-tokens", value_parser = values::size, value_name = "N")]
    pub max_num_batched_tokens: Option<usize>,
    /// Waiting requests, past which the answer is 503
    #[arg(long, default_value = "4096", value_parser = values::size, value_name = "N")]
    pub max_num_queued_reqs: usize,
    /// Waiting prompt tokens, past which the answer is 503
    #[arg(long, value_parser = values::size, value_name = "N")]
    pub max_num_queued_tokens: Option<usize>,
    /// `priority` honours requests' priorities
    #[arg(long, default_value = "fcfs", value_name = "POLICY", hide_possible_values = true)]
    pub scheduling_policy: Policy,
    /// Seeds requests that have no seed [default: random]
    #[arg(long, value_name = "N")]
    pub seed: Option<u64>,
    /// Alternatives that a request may ask for; -1 is all
    #[arg(long, default_value = "20", value_parser = values::limit, value_name = "N")]
    pub max_logprobs: usize,
    /// raw_ or processed_, and logprobs or logits
    #[arg(long, default_value = "raw_logprobs", value_name = "MODE", hide_possible_values = true)]
    pub logprobs_mode: Reported,
    /// Give each token's experts with every choice
    #[arg(long)]
    pub enable_return_routed_experts: bool,

    /// The cache's size, such as 4G [default: half of the free memory]
    #[arg(long, value_parser = values::size, value_name = "SIZE", help_heading = "KV cache")]
    pub kv_cache_memory_bytes: Option<usize>,
    /// The share of the free memory for weights and cache
    #[arg(long, alias = "device-memory-utilization", value_name = "SHARE", help_heading = "KV cache")]
    pub gpu_memory_utilization: Option<f64>,
    /// The cache's size in blocks
    #[arg(long, value_parser = values::size, value_name = "N", help_heading = "KV cache")]
    pub num_gpu_blocks_override: Option<usize>,
    /// Tokens in a block: a multiple of 16
    #[arg(long, default_value = "16", value_name = "N", help_heading = "KV cache")]
    pub block_size: usize,
    /// `fp8` holds twice the tokens
    #[arg(long, default_value = "auto", value_name = "DTYPE", hide_possible_values = true, help_heading = "KV cache")]
    pub kv_cache_dtype: CacheDtype,
    /// Do not reuse prompts across requests
    #[arg(long, overrides_with = "enable_prefix_caching", help_heading = "KV cache")]
    pub no_enable_prefix_caching: bool,
    #[arg(long, hide = true)]
    pub enable_prefix_caching: bool,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub enum Dtype {
    #[value(aliases = ["half", "float16", "bfloat16"])]
    Auto,
    #[value(alias = "float")]
    Float32,
}

#[derive(Clone, Copy, ValueEnum)]
pub enum CacheDtype {
    Auto,
    #[value(alias = "bfloat16")]
    Float16,
    #[value(aliases = ["fp8_e4m3", "fp8_e5m2"])]
    Fp8,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub enum Policy {
    Fcfs,
    Priority,
}

#[derive(Clone, Copy, ValueEnum)]
#[value(rename_all = "snake_case")]
pub enum Reported {
    RawLogprobs,
    RawLogits,
    ProcessedLogprobs,
    ProcessedLogits,
}

/// `OMP_NUM_THREADS`, if it is below the number of cores. Like OpenMP, it ignores a value that is no count.
pub(crate) fn openmp_threads() -> Option<NonZeroUsize> {
    let outermost = |text: &str| Ok(text.split(',').next().unwrap_or_default().trim().parse()?);
    environment::read("OMP_NUM_THREADS", outermost).ok()?.filter(|&threads| threads < Pool::default_threads())
}

impl EngineConfig {
    pub fn honours_priority(&self) -> bool {
        self.scheduling_policy == Policy::Priority
    }

    pub fn ranks(&self) -> usize {
        self.tensor_parallel_size.get()
    }

    /// The flags that say what to compute on, to hand on to ranks.
    #[cfg(feature = "mpi")]
    pub fn hardware_words(&self) -> impl Iterator<Item = String> {
        let dtype = (self.dtype == Dtype::Float32).then(|| "--dtype=float32".into());
        let threads = self.threads.map(|n| format!("--threads={n}"));
        let isa = self.isa.map(|isa| format!("--isa={isa}"));
        [dtype, threads, isa].into_iter().flatten()
    }

    pub fn options(&self) -> Result<EngineOptions> {
        let cpu_cache = environment::read("VLLM_CPU_KVCACHE_SPACE", |gib| values::size(&format!("{gib}G")))?;
        Ok(EngineOptions {
            precision: if self.dtype == Dtype::Float32 { Precision::F32 } else { Precision::Int16 },
            isa: self.isa,
            threads: self.threads.or_else(openmp_threads),
            max_model_len: self.max_model_len.unwrap_or_default(),
            allow_long_context: environment::is_on("VLLM_ALLOW_LONG_MAX_MODEL_LEN"),
            max_num_seqs: self.max_num_seqs.min(self.max_num_active_seqs.unwrap_or(usize::MAX)),
            max_num_batched_tokens: self
                .max_num_batched_tokens
                .unwrap_or(EngineOptions::default().max_num_batched_tokens),
            block_size: self.block_size,
            cache_format: match self.kv_cache_dtype {
                CacheDtype::Auto => None,
                CacheDtype::Float16 => Some(CacheFormat::Native),
                CacheDtype::Fp8 => Some(CacheFormat::Fp8),
            },
            num_blocks: self.num_gpu_blocks_override,
            cache_bytes: cpu_cache.filter(|&bytes| bytes > 0).or(self.kv_cache_memory_bytes),
            memory_utilization: self.gpu_memory_utilization,
            prefix_caching: !self.no_enable_prefix_caching,
            max_queued_requests: self.max_num_queued_reqs,
            max_queued_tokens: self.max_num_queued_tokens.unwrap_or(usize::MAX),
            max_logprobs: self.max_logprobs,
            logprobs_mode: match self.logprobs_mode {
                Reported::RawLogprobs => LogprobsMode::RawLogprobs,
                Reported::RawLogits => LogprobsMode::RawLogits,
                Reported::ProcessedLogprobs => LogprobsMode::ProcessedLogprobs,
                Reported::ProcessedLogits => LogprobsMode::ProcessedLogits,
            },
            seed: self.seed,
            ..EngineOptions::default()
        })
    }
}
