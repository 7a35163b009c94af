//! What every dialect has in common: a request becomes a [`Job`], and a job becomes a [`Generation`].

mod adapters;
mod beams;
mod chat;
mod checks;
mod client_state;
mod events;
mod executor;
mod experts;
mod generation;
mod images;
mod in_flight;
mod job;
mod options;
mod pause;
mod pooling;
pub mod prompt;
pub mod request_log;
mod results;
mod sampling;
mod sink;
mod sleep;
mod spans;
mod stats;
mod store;
mod structure;
mod templating;
mod text;
mod tools;

use std::sync::atomic::AtomicBool;
use std::sync::{Arc, Mutex};

use anyhow::{Result, anyhow};
use tokenmill_engine::{Control, Limits, PauseMode};
use tokenmill_telemetry::{EventPublisher, Tracer};
use tokenmill_text::{ModelText, Tokenizer};

use self::images::PixelCache;
use self::in_flight::InFlight;
use self::sleep::Sleep;
use self::text::Text;
use crate::error::{ApiError, ApiResult, require};
use crate::observe::{Metrics, StatsLog, StepLog};

pub use adapters::{AdapterOptions, AdapterSource, NamedAdapter};
pub use beams::BeamSearchParams;
pub use chat::{ChatJob, ChatRequest};
pub use events::Backlog;
pub use executor::{Executor, Task};
pub use experts::experts_as_npy;
pub use generation::{Generation, Output, Prompt, StopReason, entries_of};
pub use images::{Encoded, ImageOptions, ImagePrompt, Outline, Piece, names_remote_images};
pub use job::{Envelope, Job, KvTransfer, RequestContext, WakeGuard, refuse_unsupported};
pub use options::{AudioLimits, ChatOptions, SamplingDefaults, ServiceOptions, TinkerOptions};
pub use pooling::{Input, Pooled, PoolingJob, PoolingParams, PoolingTask, ScoreParams};
pub use results::Results;
pub use sampling::{Sampling, Strings, TruncationSide};
pub use structure::{ResponseFormat, Structure, StructuredOutputs};
pub use templating::{Effort, Templating};
pub use tokenmill_hub::MediaOptions;
pub use tokenmill_telemetry::EventOptions;
pub use tools::{Calling, ToolChoice};

pub use self::adapters::Adapters;
pub use self::client_state::ClientState;
pub use self::store::{ResponseStore, Stored};

/// One model behind the API.
pub struct Service {
    pub executor: Executor,
    pub options: ServiceOptions,
    pub metrics: Arc<Metrics>,
    pub stats_log: Arc<StatsLog>,
    pub store: ResponseStore,
    pub adapters: Adapters,
    pub in_flight: InFlight,
    pause_mode: Mutex<Option<PauseMode>>,
    /// Whether clients have given it weights or adapters, which loading it again would lose.
    pub is_altered: AtomicBool,
    pixels: Arc<PixelCache>,
    sleep: Sleep,
    text: Option<Text>,
    step_log: Option<StepLog>,
    tracer: Option<Tracer>,
    _event_publisher: Option<EventPublisher>,
}

impl Service {
    /// Without `text`, it takes and gives token ids only.
    pub fn new(mut executor: Executor, text: Option<ModelText>, options: ServiceOptions) -> Result<Arc<Self>> {
        anyhow::ensure!(!options.names.is_empty(), "the model needs a name to be served under");
        if let Executor::Decoder(engine) | Executor::EmbeddingGenerator(engine, _) = &mut executor {
            let vocab_size = engine.info().limits.vocab_size;
            if let Some(id) = text.as_ref().and_then(ModelText::eos_token_id).filter(|&id| (id as usize) < vocab_size) {
                engine.set_primary_eos(id)?;
            }
        } else {
            anyhow::ensure!(options.tinker.is_none(), "--enable-tinker needs a model that generates text");
        }
        let engine = executor.lifecycle();
        anyhow::ensure!(
            !options.returns_routed_experts || engine.info().expert_shape.is_some(),
            "--enable-return-routed-experts needs a mixture of experts, and this model is none"
        );
        let start_publisher = |events| EventPublisher::start(events, engine.info(), options.engine_index);
        let event_publisher = options.cache_events.as_ref().map(start_publisher).transpose()?;
        if let Some(publisher) = &event_publisher {
            engine.control(Control::Observe(Box::new(publisher.observer())))?;
        }
        let metrics = Arc::new(Metrics::new(&options, engine.info())?);
        let stats_log = Arc::new(StatsLog::new(engine.info().replicas));
        if options.stats_interval.is_some() {
            let metrics = metrics.clone();
            let stats_log = stats_log.clone();
            engine.control(Control::Observe(Box::new(move |step| {
                metrics.record_step(step);
                stats_log.record(step);
            })))?;
        }
        let service = Self {
            is_altered: options.tinker.is_some().into(),
            text: text.map(|text| Text::new(text, &options.chat)).transpose()?,
            step_log: options.step_log.as_deref().map(StepLog::open).transpose()?,
            tracer: options.traces_endpoint.as_deref().map(Tracer::start).transpose()?,
            _event_publisher: event_publisher,
            executor,
            options,
            metrics,
            stats_log,
            store: ResponseStore::default(),
            adapters: Adapters::default(),
            in_flight: InFlight::default(),
            pause_mode: Mutex::default(),
            pixels: Arc::default(),
            sleep: Sleep::default(),
        };
        if let Some(keep) = service.options.truncate_prompt_tokens {
            anyhow::ensure!(keep == -1 || keep > 0, "--truncate-prompt-tokens must be -1 or above 0, not {keep}");
        }
        let processor = service.image_processor(&Default::default());
        processor.map(drop).map_err(|error| anyhow!("in --mm-processor-kwargs, {}", error.message))?;
        if let Some(text) = service.text.as_ref().filter(|text| text.template.is_some() && service.generator().is_ok())
        {
            text.log_parsers();
        }
        if let Some(log) = &service.step_log {
            service.on_step(log.subscriber())?;
        }
        service.note_sleep(service.lifecycle().is_asleep().then_some(1));
        for source in &service.options.adapters.initial {
            let loaded = service.load_adapter(source.clone(), false);
            loaded.map_err(|error| anyhow!("cannot load the adapter `{}`: {}", source.name, error.message))?;
        }
        Ok(Arc::new(service))
    }

    /// For a process that is about to end without dropping the service.
    pub fn flush(&self) {
        if let Some(engine) = self.decoder() {
            // An engine that has stopped has nothing left to write.
            let _ = engine.flush_disk_cache();
        }
        if let Some(log) = &self.step_log {
            log.flush();
        }
        if let Some(tracer) = &self.tracer {
            tracer.shut_down();
        }
    }

    /// Fails with the cause, for a probe.
    pub fn check_health(&self) -> ApiResult<()> {
        let name = self.name();
        let timeout = self.options.step_timeout;
        let cause = || {
            format!("The engine of {name} has stopped, has lost its device, or has spent over {timeout:?} on one step.")
        };
        if self.lifecycle().is_healthy(timeout) { Ok(()) } else { Err(ApiError::unavailable(cause())) }
    }

    /// Makes later requests find nothing that memory had cached, and perhaps nothing that the disk had.
    pub fn forget_prefixes(&self, clears_disk: bool) -> ApiResult<()> {
        self.stats_log.forget_hits();
        Ok(self.decoder().map_or(Ok(()), |engine| engine.forget_prefixes(clears_disk))?)
    }

    pub fn name(&self) -> &str {
        &self.options.names[0]
    }

    pub fn memory_bytes(&self) -> usize {
        let info = self.lifecycle().info();
        info.replicas * (info.weight_bytes + info.cache_bytes)
    }

    pub fn limits(&self) -> &Limits {
        &self.lifecycle().info().limits
    }

    /// What a response gives as its `model`.
    pub fn answering_name<'a>(&'a self, adapter: Option<&'a NamedAdapter>) -> &'a str {
        adapter.map_or(self.name(), |adapter| &adapter.source.name)
    }

    /// The adapter that `model` names, or `None` for the base model.
    pub fn resolve_model(&self, model: &str) -> ApiResult<Option<Arc<NamedAdapter>>> {
        let names = &self.options.names;
        let adapter = self.adapters.find(model);
        if adapter.is_some()
            || model.is_empty()
            || self.options.accept_any_model
            || names.iter().any(|name| name == model)
        {
            return Ok(adapter);
        }
        let message = format!("The model `{model}` does not exist. Valid aliases: {}.", names.join(", "));
        Err(ApiError::not_found(message).about("model"))
    }

    /// `param` is the field that needs it.
    pub fn text(&self, param: &str) -> ApiResult<&Text> {
        self.text.as_ref().ok_or_else(|| {
            ApiError::invalid(param, format!("`{param}` needs a tokenizer, and this server was started without one."))
        })
    }

    /// For the routes that only tokenise or count.
    pub fn check_tokenized(&self, param: &str, tokens: usize) -> ApiResult<()> {
        let most = self.options.max_tokenize_tokens.unwrap_or(usize::MAX);
        require(tokens <= most, param, format!("{param} has {tokens} tokens, and --max-tokenize-tokens is {most}."))
    }

    /// The size of the text that these ids spell.
    pub fn spelt_bytes(&self, ids: &[u32]) -> usize {
        self.tokenizer().map_or(0, |tokenizer| ids.iter().map(|&id| tokenizer.bytes_of(id).len()).sum())
    }

    pub fn tokenizer(&self) -> Option<&Arc<Tokenizer>> {
        self.text.as_ref().map(|text| &text.tokenizer)
    }
}
