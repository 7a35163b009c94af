//! `tokenmill serve`.

mod adapter_flags;
mod api_flags;
mod chat_flags;
mod engine_flags;
mod http_flags;
mod inert;
mod model_flags;
mod speculation_flags;
mod tinker_flags;

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Instant;

use anyhow::{Context, Result};
pub use inert::flags as inert_flags;
use tokenmill_engine::{Engine, EngineInfo, EngineOptions};
use tokenmill_server::{Listener, Service, Signals, VERSION, VLLM_VERSION, python_literal};
use tracing::{info, warn};

use self::adapter_flags::AdapterFlags;
use self::api_flags::{ApiFlags, LogFlags};
use self::chat_flags::ChatFlags;
use self::engine_flags::EngineFlags;
use self::http_flags::HttpFlags;
use self::model_flags::ModelFlags;
use self::speculation_flags::SpeculationFlags;
use self::tinker_flags::TinkerFlags;
use crate::values::Object;

#[derive(clap::Args)]
#[command(after_help = "Flags may be spelt with underscores, switches take --no-, and JSON flags take dotted keys\n\
                        (--hf-overrides.rope_theta 1e6). vLLM's GPU tuning flags are accepted and do nothing.")]
pub struct ServeFlags {
    /// A YAML file of flags; the command line wins
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,
    #[command(flatten)]
    model: ModelFlags,
    #[command(flatten)]
    http: HttpFlags,
    #[command(flatten)]
    engine: EngineFlags,
    #[command(flatten)]
    speculation: SpeculationFlags,
    #[command(flatten)]
    adapters: AdapterFlags,
    #[command(flatten)]
    tinker: TinkerFlags,
    #[command(flatten)]
    chat: ChatFlags,
    #[command(flatten)]
    api: ApiFlags,
    #[command(flatten)]
    log: LogFlags,
}

/// `given` has the flags that differ from their defaults.
pub fn run(flags: ServeFlags, given: &Object, warnings: &[String]) -> Result<()> {
    flags.log.init();
    info!("Tokenmill {VERSION}, in place of vLLM API server version {VLLM_VERSION}");
    info!("non-default args: {}", python_literal(&given.clone().into()));
    warnings.iter().for_each(|warning| warn!("{warning}"));
    inert::account_for(given)?;

    // Streams need little of a core each, and the model needs all the rest.
    let workers = std::thread::available_parallelism().map_or(1, |cores| (cores.get() / 8).clamp(1, 8));
    let runtime = tokio::runtime::Builder::new_multi_thread()
        .worker_threads(workers)
        .max_blocking_threads(64)
        .thread_name("http")
        .enable_all()
        .build()
        .context("cannot start the HTTP threads")?;
    // Before the model loads, so that a port in use costs no wait.
    let (options, listener) =
        (flags.http.options()?, runtime.block_on(async { Listener::bind(&flags.http.address()) })?);
    let (loading, loaded) = tokio::sync::oneshot::channel::<()>();
    let signals = runtime.spawn(runtime.block_on(async { Signals::listen() })?.exit_until(loaded));
    let service = load(&flags)?;
    drop(loading);
    let signals = runtime.block_on(signals)?;
    let served = runtime.block_on(tokenmill_server::serve(listener, service.clone(), options, signals));

    // The process is ending: there is no point in waiting for a step, or in freeing memory piece by piece.
    std::mem::forget(service);
    runtime.shutdown_background();
    served
}

fn load(flags: &ServeFlags) -> Result<Arc<Service>> {
    let (began, name) = (Instant::now(), flags.model.name()?);
    let mut options = flags.api.options(name, &flags.log)?;
    (options.chat, options.fixed_json_whitespace) = (flags.chat.options()?, flags.chat.fixed_json_whitespace()?);
    let mut engine_options = flags.engine.options()?;
    (options.honour_priority, options.prefix_caching) =
        (flags.engine.honours_priority(), engine_options.prefix_caching);
    options.tinker = flags.tinker.options()?;
    options.adapters = flags.adapters.options()?;
    engine_options.max_adapters = flags.adapters.max_loras.map_or(usize::MAX, usize::from);

    let (path, checkpoint) = flags.model.open()?;
    engine_options.speculation = flags.speculation.resolve(&flags.model)?;
    options.draft_tokens = engine_options.speculation.as_ref().map_or(0, |speculation| speculation.max_tokens);
    info!("Chunked prefill is enabled with max_num_batched_tokens={}.", engine_options.max_num_batched_tokens);
    info!("Starting to load model {name}...");
    let (engine, text) = std::thread::scope(|scope| {
        let text = scope.spawn(|| (!flags.api.tokens_only).then(|| flags.model.text(&path, &checkpoint)).transpose());
        let engine = Engine::start(&checkpoint, &engine_options);
        anyhow::Ok((engine?, text.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))?.flatten()))
    })?;
    log_engine(name, checkpoint.quantization, &engine_options, engine.info());
    info!("init engine (profile, create kv cache, warmup model) took {:.2} s", began.elapsed().as_secs_f64());
    info!("Supported tasks: ['generate']");

    options.sampling = flags.model.sampling_defaults(&checkpoint, &engine.info().limits)?;
    Service::new(engine, text, options)
}

fn log_engine(name: &str, quantization: Option<&str>, options: &EngineOptions, info: &EngineInfo) {
    let (gib, seconds) = (|bytes: usize| bytes as f64 / f64::from(1 << 30), info.load_time.as_secs_f64());
    info!(
        "Initializing a V1 LLM engine (v{VLLM_VERSION}) with config: model={}, dtype={}, max_seq_len={}, quantization={}, \
         kv_cache_dtype={}, enable_prefix_caching={}, device_config=cpu, isa={}, threads={}",
        python_literal(&name.into()),
        format!("{:?}", options.precision).to_lowercase(),
        info.limits.max_model_len,
        quantization.unwrap_or("None"),
        if info.cache_format == tokenmill_engine::CacheFormat::Fp8 { "fp8" } else { "auto" },
        python_literal(&options.prefix_caching.into()),
        info.isa,
        info.threads,
    );
    info!("Loading weights took {seconds:.2} seconds");
    info!("Model loading took {:.2} GiB memory and {seconds:.6} seconds", gib(info.weight_bytes));
    info!("Available KV cache memory: {:.2} GiB", gib(info.cache_bytes));
    info!(
        "GPU KV cache size: {} tokens, Maximum concurrency for {} tokens per request: {:.2}x",
        with_commas(info.cache_tokens()),
        with_commas(info.limits.max_model_len),
        info.max_concurrency
    );
    tracing::debug!("Engine 000: vllm cache_config_info with initialization after num_gpu_blocks is: {}", info.blocks);
}

fn with_commas(number: usize) -> String {
    if number < 1000 { number.to_string() } else { format!("{},{:03}", with_commas(number / 1000), number % 1000) }
}
