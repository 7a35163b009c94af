//! Inference in this process, with no HTTP. Requests take the server's own path, and so give the same bits.

mod error;
mod output;
mod pooling;
mod request;
mod session;

use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;

use serde_json::{Map, Value};
use tokenmill_engine::{Limits, PauseMode};
use tokenmill_service::{AdapterSource, SamplingDefaults, Service};
use tokenmill_text::{ChatTemplate, Tokenizer};
use tokio::runtime::{Builder, Runtime};

use crate::config::Config;

pub use error::Error;
pub use output::{Output, Prompted, Sample, Timings};
pub use pooling::{CheckedPooling, PoolingRequest};
pub use request::{Checked, Params, Request};
pub use session::Session;

pub use tokenmill_service::prompt::Prompt;
pub use tokenmill_service::{
    BeamSearchParams, ImagePrompt, Input, Piece, Pooled, PoolingParams, PoolingTask, Sampling, ScoreParams, StopReason,
    Strings, StructuredOutputs, Templating as Chat, TruncationSide,
};

/// A loaded model. Its clones share it, and it is freed with the last of them.
#[derive(Clone)]
pub struct Llm(Arc<Shared>);

struct Shared {
    service: Arc<Service>,
    runtime: Option<Runtime>,
    next_request: AtomicU64,
}

impl Llm {
    /// Downloads what is missing, and starts the engine.
    pub fn load(config: &Config) -> anyhow::Result<Self> {
        crate::own_command::enable_sandbox();
        let service = config.load();
        // The program's own output is to come after these lines.
        crate::log_writer::flush();
        let service = service?;
        let runtime = Builder::new_multi_thread().worker_threads(1).thread_name("offline").enable_time().build()?;
        Ok(Self(Arc::new(Shared { service, runtime: Some(runtime), next_request: AtomicU64::new(0) })))
    }

    /// Runs the requests together, and returns their whole outputs in order. If any is refused, none runs.
    ///
    /// It blocks, also until a sleeping model is woken. Async code uses a [`Session`].
    pub fn generate(&self, requests: impl IntoIterator<Item = Request>) -> Result<Vec<Output>, Error> {
        let check = |request| self.check(Request { stream: false, ..request });
        let checked = requests.into_iter().map(check).collect::<Result<Vec<_>, _>>()?;
        let mut session = self.session();
        let mut outputs = Vec::with_capacity(checked.len());
        session.start(checked);
        self.runtime().block_on(async {
            while let Some(output) = session.next().await {
                outputs.push(output);
            }
        });
        outputs.sort_by_key(|output| output.id);
        Ok(outputs)
    }

    /// For requests that come and go while others run, and for streams.
    pub fn session(&self) -> Session {
        Session::new(self.clone())
    }

    /// Reads a PEFT folder, for requests to use by `name`. It replaces any adapter of that name.
    pub fn load_adapter(&self, name: &str, folder: impl Into<PathBuf>) -> Result<(), Error> {
        let source = AdapterSource { name: name.into(), path: folder.into(), base_model_name: None };
        Ok(self.service().load_adapter(source, true)?)
    }

    /// Requests that were checked before keep it until they end.
    pub fn unload_adapter(&self, name: &str) -> Result<(), Error> {
        Ok(self.service().adapters.remove(name)?)
    }

    /// Makes later requests find nothing that was cached before.
    pub fn reset_prefix_cache(&self) -> Result<(), Error> {
        Ok(self.service().forget_prefixes(true)?)
    }

    /// As [`Self::reset_prefix_cache`], but the cache on disk stays.
    pub fn reset_prefix_cache_in_memory(&self) -> Result<(), Error> {
        Ok(self.service().forget_prefixes(false)?)
    }

    /// Level 0 only holds requests back, and 1 and 2 also return the model's memory to the system.
    ///
    /// `mode` is for the requests that run; later ones wait for [`Self::wake`]. It blocks, so async code uses
    /// [`Service::sleep`].
    pub fn sleep(&self, level: u8, mode: PauseMode) -> Result<(), Error> {
        self.runtime().block_on(self.service().sleep(level, mode)).map_err(Error::failed)
    }

    /// It blocks, so async code uses [`Service::wake`].
    pub fn wake(&self) -> Result<(), Error> {
        self.runtime().block_on(self.service().wake()).map_err(Error::failed)
    }

    pub fn is_sleeping(&self) -> bool {
        self.service().is_sleeping()
    }

    /// Fails when the server's `/health` would.
    pub fn check_health(&self) -> Result<(), Error> {
        self.service().check_health().map_err(Error::failed)
    }

    /// The server's `/metrics` page.
    pub fn metrics(&self) -> Result<String, Error> {
        self.service().metric_families().and_then(tokenmill_service::observe::render_page).map_err(Error::failed)
    }

    /// Starts the server's periodic statistics line, which goes to `tracing`.
    pub fn log_statistics(&self) {
        if let Some(interval) = self.service().options.stats_interval {
            let log = self.service().stats_log.clone();
            let index = self.service().options.engine_index;
            self.runtime().spawn(async move { log.run(index, interval, || 0).await });
        }
    }

    pub fn limits(&self) -> &Limits {
        self.service().limits()
    }

    /// What a request gets for the fields that it leaves out.
    pub fn sampling_defaults(&self) -> &SamplingDefaults {
        &self.service().options.sampling
    }

    /// `None` with `skip_tokenizer_init`.
    pub fn tokenizer(&self) -> Option<&Arc<Tokenizer>> {
        self.service().tokenizer()
    }

    /// `eos_token` and the like.
    pub fn special_tokens(&self) -> Map<String, Value> {
        self.service().text("").map(|text| text.special_tokens.clone()).unwrap_or_default()
    }

    pub fn chat_template(&self) -> Option<&str> {
        self.service().text("").ok()?.template.as_ref().map(ChatTemplate::source)
    }

    /// The prompt that a conversation becomes.
    pub fn render(&self, chat: Chat) -> Result<String, Error> {
        Ok(chat.render(self.service())?.text())
    }

    /// For each step's statistics, through [`Service::on_step`], and for async sleep and wake-up.
    pub fn service(&self) -> &Arc<Service> {
        &self.0.service
    }

    fn runtime(&self) -> &Runtime {
        self.0.runtime.as_ref().expect("only dropping takes it")
    }
}

impl Drop for Shared {
    fn drop(&mut self) {
        // A runtime's own drop waits, and so panics in async code.
        if let Some(runtime) = self.runtime.take() {
            runtime.shutdown_background();
        }
    }
}
