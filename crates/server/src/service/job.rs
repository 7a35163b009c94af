//! A validated request, and its way into the engine.

use std::sync::Arc;
use std::time::Instant;

use schemars::JsonSchema;
use serde::Deserialize;
use serde_json::{Value, json};
use tokenmill_engine::{Constraint, Request, SamplingParams, Sink};
use tokenmill_text::TextOptions;
use tokenmill_text::parse::OutputParser;

use super::sink::TextSink;
use super::{Generation, NamedAdapter, Sampling, Service, Task};
use crate::error::{ApiError, ApiResult, require};
use crate::models::Lease;

/// Over all of a request's prompts.
const MAX_CHOICES: usize = 16_384;

/// The fields that say where a request goes and how its answer comes back.
#[derive(Default, Deserialize, JsonSchema)]
#[serde(default)]
pub struct Envelope {
    /// An adapter's name, or the served model's. Empty for the served model.
    pub model: String,
    pub stream: bool,
    /// Steps between a stream's chunks.
    pub stream_interval: Option<usize>,
    /// Replaces the random part of the response's id.
    pub request_id: Option<String>,
    /// Lower runs sooner, with `--scheduling-policy priority`.
    pub priority: i64,
    /// Requests share cached prompts only if their salts are equal.
    pub cache_salt: Option<String>,
}

/// An envelope that was checked.
pub struct Order {
    pub id: String,
    pub arrival: Instant,
    pub adapter: Option<Arc<NamedAdapter>>,
    pub envelope: Envelope,
    pub lease: Option<Arc<Lease>>,
}

pub struct Job {
    pub prompts: Vec<Vec<u32>>,
    pub params: SamplingParams,
    pub text: TextOptions,
    pub constraint: Option<Box<dyn Constraint>>,
    pub parser: Option<OutputParser>,
    /// Drops the reasoning, and the tokens that would give it away.
    pub hide_reasoning: bool,
}

/// Refuses fields that would change the answer and that we lack, unless they have a value that changes nothing.
pub fn refuse_unsupported(body: &Value) -> ApiResult<()> {
    const FIELDS: [&str; 19] = [
        "use_beam_search",
        "suffix",
        "prompt_embeds",
        "logits_processors",
        "logprob_token_ids",
        "prompt_logprob_token_ids",
        "prompt_logprob_start",
        "trace_decode_token_ids",
        "repetition_detection",
        "watermarking",
        "kv_transfer_params",
        "mm_processor_kwargs",
        "media_io_kwargs",
        "vllm_xargs",
        "extra_args",
        "guided_decoding",
        "functions",
        "audio",
        "web_search_options",
    ];
    let is_set =
        |field: &&str| ![json!(null), json!(false), json!(0), json!(""), json!([]), json!({})].contains(&body[field]);
    let picks_best = body["best_of"].as_f64().is_some_and(|count| count != body["n"].as_f64().unwrap_or(1.0));
    match FIELDS.into_iter().find(is_set).or(picks_best.then_some("best_of")) {
        Some(field) => Err(ApiError::unsupported(field)),
        None => Ok(()),
    }
}

impl Order {
    pub fn new(service: &Service, prefix: &str, envelope: Envelope, arrival: Instant) -> ApiResult<Self> {
        let adapter = service.resolve_model(&envelope.model)?;
        let salted = envelope.cache_salt.as_ref().is_none_or(|salt| (1..=1024).contains(&salt.len()));
        require(salted, "cache_salt", "cache_salt must have from 1 to 1024 bytes.")?;
        require(envelope.stream_interval != Some(0), "stream_interval", "stream_interval must be at least 1.")?;
        let own_id = envelope.request_id.as_ref().filter(|id| !id.is_empty());
        require(own_id.is_none_or(|id| id.len() <= 1024), "request_id", "request_id may have at most 1024 bytes.")?;
        Ok(Self {
            id: format!("{prefix}{}", own_id.cloned().unwrap_or_else(crate::random_hex)),
            arrival,
            adapter,
            envelope,
            lease: None,
        })
    }

    /// Gives an engine's request this order's terms.
    pub(super) fn request(&self, service: &Service, request: Request) -> Request {
        Request {
            adapter: self.adapter.as_ref().map(|named| named.adapter.clone()),
            cache_salt: self.envelope.cache_salt.clone(),
            priority: service.priority_of(self),
            arrival: self.arrival,
            ..request
        }
    }
}

impl Job {
    pub fn new(
        service: &Service,
        prompts: Vec<Vec<u32>>,
        sampling: &Sampling,
        defaults: SamplingParams,
    ) -> ApiResult<Self> {
        service.require(Task::Generate)?;
        Ok(Self {
            prompts,
            params: sampling.params(service, defaults)?,
            text: sampling.text_options(service)?,
            constraint: None,
            parser: None,
            hide_reasoning: false,
        })
    }

    pub fn start(self, service: &Arc<Service>, order: Order) -> ApiResult<Generation> {
        let Order { envelope, lease, .. } = &order;
        self.params.check(service.limits())?;
        let few = self.prompts.len() * self.params.n <= MAX_CHOICES;
        require(few, "n", format!("A request may have at most {MAX_CHOICES} choices over all of its prompts."))?;

        let (sender, receiver) = super::events::channel();
        let text = Arc::new(self.text.clone());
        let interval = envelope.stream.then(|| envelope.stream_interval.unwrap_or(service.options.stream_interval));
        let request = |(index, prompt): (usize, &Vec<u32>)| {
            let constraint = self.constraint.as_ref().map(|constraint| constraint.fork());
            let request =
                order.request(service, Request { constraint, ..Request::new(prompt.clone(), self.params.clone()) });
            let tokenizer = service.tokenizer().cloned();
            let sink = TextSink::new(index, self.params.n, tokenizer, &text, interval, sender.clone(), lease.clone());
            (request, Box::new(sink) as Box<dyn Sink>)
        };
        let requests = self.prompts.iter().enumerate().map(request).collect();
        let submission = service.count_rejection(service.generator()?.submit(requests))?;
        crate::observe::log_request(&service.options, service.tokenizer(), &order, &self);
        Ok(Generation::new(service.clone(), order, self, submission, receiver))
    }
}
