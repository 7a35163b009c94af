use std::time::Instant;

use crate::{Adapter, SamplingParams};

pub struct Request {
    pub prompt: Vec<u32>,
    pub params: SamplingParams,
    pub constraint: Option<Box<dyn Constraint>>,
    /// From [`crate::Engine::load_adapter`].
    pub adapter: Option<Adapter>,
    /// Requests share cached blocks only if their salts are equal.
    pub cache_salt: Option<String>,
    /// Lower runs sooner.
    pub priority: i64,
    /// What latencies are measured from.
    pub arrival: Instant,
}

/// Limits the output to a language, such as a grammar's.
pub trait Constraint: Send + Sync {
    /// A bit for each token, lowest first, set if that token may come next. Tokens past the end may not.
    fn allowed(&mut self) -> Result<Vec<u32>, String>;
    fn accept(&mut self, token: u32) -> Result<(), String>;
    /// An independent copy, for another sample.
    fn fork(&self) -> Box<dyn Constraint>;
}

/// Why a request was not taken.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Refusal {
    #[error("{message}")]
    Invalid { param: Option<&'static str>, message: String },
    #[error("The queue is full (see --{}). Try again shortly.", limit.replace('_', "-"))]
    QueueFull { limit: &'static str },
    #[error("The engine has stopped.")]
    Stopped,
}

impl Refusal {
    pub fn invalid(param: &'static str, message: impl Into<String>) -> Self {
        Self::Invalid { param: Some(param), message: message.into() }
    }
}

/// What an engine accepts.
#[derive(Clone, Debug)]
pub struct Limits {
    pub vocab_size: usize,
    pub max_model_len: usize,
    pub max_logprobs: usize,
    pub max_samples: usize,
    pub max_queued_requests: usize,
    pub max_queued_tokens: usize,
}

impl Limits {
    /// What no model goes beyond.
    pub const WIDEST: Self = Self {
        vocab_size: usize::MAX,
        max_model_len: usize::MAX,
        max_logprobs: usize::MAX,
        max_samples: 16_384,
        max_queued_requests: usize::MAX,
        max_queued_tokens: usize::MAX,
    };

    pub fn check_request(&self, prompt: &[u32], params: &SamplingParams) -> Result<(), Refusal> {
        let (len, context) = (prompt.len(), self.max_model_len);
        if len == 0 {
            return Err(Refusal::invalid("prompt", "The prompt is empty: it must have at least one token."));
        }
        if len > context {
            return Err(self.prompt_too_long("input_tokens", len));
        }
        if len + params.min_tokens.max(1) > context && params.max_tokens > 0 {
            let message = format!(
                "This model's maximum context length is {context} tokens. However, your prompt contains {len} input tokens, \
                 which leaves no room for {} output tokens. Please reduce the length of the input prompt.",
                params.min_tokens.max(1)
            );
            return Err(Refusal::invalid("input_tokens", message));
        }
        self.check_ids(None, prompt.iter().copied())?;
        params.check(self)
    }

    pub fn check_ids(&self, param: Option<&'static str>, ids: impl IntoIterator<Item = u32>) -> Result<(), Refusal> {
        match ids.into_iter().find(|&id| id as usize >= self.vocab_size) {
            Some(id) => Err(Refusal::Invalid { param, message: format!("Token id {id} is out of vocabulary") }),
            None => Ok(()),
        }
    }

    /// Agents match this wording to trim their prompts and retry.
    pub fn prompt_too_long(&self, param: &'static str, count: impl std::fmt::Display) -> Refusal {
        let message = format!(
            "This model's maximum context length is {} tokens. However, your prompt contains {count} input tokens, which \
             exceeds this limit even without any output tokens. Please reduce the length of the input prompt.",
            self.max_model_len
        );
        Refusal::invalid(param, message)
    }
}

impl Request {
    pub fn new(prompt: Vec<u32>, params: SamplingParams) -> Self {
        Self { prompt, params, constraint: None, adapter: None, cache_salt: None, priority: 0, arrival: Instant::now() }
    }
}
