//! The flags of `tokenmill serve`, for programs that load a model themselves.

use std::sync::Once;

use anyhow::Result;
use clap::{Args, Command};
use serde_json::Value;

use crate::config::{Config, inert};
use crate::llm::Llm;
use crate::settings;
use crate::settings::Setting;
use crate::values::Object;

/// The library lifts the queue limits, since it has no client that would retry after a 503.
const NO_LIMIT: usize = 1 << 48;

/// Which model to load, and how.
#[derive(Clone)]
pub struct Options {
    settings: Object,
    log: bool,
}

impl Options {
    /// `model` is a Hub name, a folder or a GGUF file.
    pub fn new(model: &str) -> Self {
        let plain = Self { settings: Object::new(), log: false };
        plain.set("model", model).set("trust_request_chat_template", true).set("trust_request_mm_kwargs", true)
    }

    /// Sets one of `tokenmill serve`'s flags, as a `--config` file does: `set("max_model_len", 4096)`.
    pub fn set(mut self, flag: &str, value: impl Into<Value>) -> Self {
        self.settings.insert(flag.replace('-', "_"), value.into());
        self
    }

    /// Prints the log on standard output, as the process's `tracing` subscriber. The first model's flags shape it.
    pub fn print_log(self) -> Self {
        Self { log: true, ..self }
    }

    /// Whether [`Self::set`] knows this flag.
    pub fn has_flag(flag: &str) -> bool {
        Setting::read(flag, &Value::Null, &schema()).is_ok()
    }

    /// The typed configuration, with the defaults for all that was not set. [`Llm::load`] takes it.
    pub fn config(&self) -> Result<Config> {
        let (mut config, given): (Config, _) = settings::fill(schema(), &self.settings)?;
        config.media.is_embedded = true;
        config.engine.max_num_queued_reqs = NO_LIMIT;
        config.engine.max_num_queued_tokens = Some(NO_LIMIT);
        // The log starts here, so that it has the warning about flags that do nothing.
        if self.log {
            static LOG: Once = Once::new();
            LOG.call_once(|| config.log.clone().embedded().init());
        }
        config.check(&given)?;
        Ok(config)
    }

    /// Downloads what is missing, and starts the engine.
    pub fn load(&self) -> Result<Llm> {
        Llm::load(&self.config()?)
    }
}

fn schema() -> Command {
    Config::augment_args(Command::new("load")).args(inert::flags())
}
