//! A validated request, and its way into the engine.

use std::sync::Arc;
use std::time::Instant;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use tokenmill_engine::{Constraint, Image, Request, RequestGroup, SamplingParams, Sink};
use tokenmill_telemetry::TraceHeaders;
use tokenmill_text::TextOptions;
use tokenmill_text::format::Thinking;
use tokenmill_text::parse::Expected;

use super::beams::BeamSearch;
use super::checks::Checks;
use super::sink::TextSink;
use super::{Generation, NamedAdapter, Sampling, Service, Structure, Task};
use crate::error::{ApiError, ApiResult, require};
use crate::lenient::Lenient;
use crate::limits::{CHOICE_TOKENS, CHOICES, ID_BYTES, LISTED_IDS, Limit, ReplyBound};

/// The fields that say where a request goes and how its answer comes back.
#[derive(Clone, Default, Deserialize, JsonSchema)]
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
    /// From a router that has one server prefill for another, through `--kv-cache-dir`.
    pub kv_transfer_params: Option<KvTransfer>,
}

/// A router's further fields say where blocks are, which their keys already do.
#[derive(Clone, Copy, Default, Deserialize, Serialize, JsonSchema)]
#[serde(default)]
pub struct KvTransfer {
    /// The answer waits until the prompt's blocks are on disk.
    pub do_remote_decode: bool,
    pub do_remote_prefill: bool,
}

impl Envelope {
    pub fn prefills_for_another(&self) -> bool {
        self.kv_transfer_params.is_some_and(|transfer| transfer.do_remote_decode)
    }
}

/// Keeps the model awake for as long as a clone of it lives.
pub type WakeGuard = Arc<dyn Send + Sync>;

/// What a request carries besides its job: its id, its adapter and its validated [`Envelope`].
#[derive(Clone)]
pub struct RequestContext {
    pub id: String,
    pub arrival: Instant,
    pub adapter: Option<Arc<NamedAdapter>>,
    pub group: Arc<RequestGroup>,
    pub envelope: Envelope,
    pub wake_guard: Option<WakeGuard>,
    pub reply_limit: Limit,
    /// The data-parallel rank that the client chose.
    pub replica: Option<usize>,
    pub trace_headers: TraceHeaders,
}

pub struct Job {
    pub prompts: Vec<Vec<u32>>,
    /// Of its only prompt.
    pub images: Vec<Image>,
    pub params: SamplingParams,
    pub text: TextOptions,
    pub constraint: Option<Box<dyn Constraint>>,
    /// Without it, all of the output is content.
    pub expected: Option<Expected>,
    pub checks: Checks,
    /// The reader gets the text as it was written, and the parser serves only the checks.
    pub is_raw: bool,
    /// The output starts an assistant's turn, and so has the marks that the model puts around an answer.
    pub starts_a_turn: bool,
    /// Drops the reasoning, and the tokens that would give it away.
    pub hide_reasoning: bool,
    /// Whether a stream tells how far its prefill has come.
    pub reports_progress: bool,
    /// Set for a beam search.
    pub length_penalty: Option<f64>,
}

/// Refuses fields that would change the answer and that we lack, unless they have a value that changes nothing.
/// `taken` names those of them that this route does have.
pub fn refuse_unsupported(body: &Value, taken: &[&str]) -> ApiResult<()> {
    const FIELDS: [&str; 17] = [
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
        "media_io_kwargs",
        "vllm_xargs",
        "extra_args",
        "guided_decoding",
        "functions",
        "audio",
        "web_search_options",
    ];
    let is_set = |field: &&str| {
        let is_empty = [json!(null), json!(""), json!([]), json!({})].contains(&body[field]);
        // A form has only strings, but a suffix of "0" is text.
        let is_off = Lenient(&body[field]).boolean() == Some(false) && !(*field == "suffix" && body[field].is_string());
        !is_empty && !is_off && !taken.contains(field)
    };
    let picks_best = body["best_of"].as_f64().is_some_and(|count| count != body["n"].as_f64().unwrap_or(1.0));
    match FIELDS.into_iter().find(is_set).or(picks_best.then_some("best_of")) {
        Some(field) => Err(ApiError::unsupported(field)),
        None => Ok(()),
    }
}

impl RequestContext {
    pub fn new(service: &Service, prefix: &str, envelope: Envelope, arrival: Instant) -> ApiResult<Self> {
        let adapter = service.resolve_model(&envelope.model)?;
        require(envelope.cache_salt.as_deref() != Some(""), "cache_salt", "cache_salt cannot be empty.")?;
        ID_BYTES.check("cache_salt", envelope.cache_salt.as_ref().map_or(0, String::len))?;
        require(envelope.stream_interval != Some(0), "stream_interval", "stream_interval must be at least 1.")?;
        let transfers = envelope.kv_transfer_params.is_some_and(|own| own.do_remote_decode || own.do_remote_prefill);
        let message = "kv_transfer_params needs a --kv-cache-dir that this server shares with the other.";
        require(!transfers || service.lifecycle().info().has_disk_cache, "kv_transfer_params", message)?;
        let own_id = envelope.request_id.as_ref().filter(|id| !id.is_empty());
        ID_BYTES.check("request_id", own_id.map_or(0, String::len))?;
        Ok(Self {
            id: format!("{prefix}{}", own_id.cloned().unwrap_or_else(crate::random_hex)),
            arrival,
            group: adapter.as_ref().map_or_else(Arc::default, |named| service.adapters.group_for(named).into()),
            adapter,
            envelope,
            wake_guard: None,
            replica: None,
            trace_headers: TraceHeaders::new(),
            reply_limit: ReplyBound::None.limit(service.limits()),
        })
    }

    /// Completes an engine's request.
    pub(super) fn request(&self, service: &Service, request: Request) -> Request {
        Request {
            adapter: self.adapter.as_ref().map(|named| named.adapter.clone()),
            adapter_name: self.adapter.as_ref().map(|named| named.source.name.clone()),
            awaits_disk: self.envelope.prefills_for_another(),
            replica: self.replica,
            cache_salt: self.envelope.cache_salt.clone(),
            priority: service.priority_of(self),
            arrival: self.arrival,
            group: Some(self.group.clone()),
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
            images: Vec::new(),
            params: sampling.params(service, defaults)?,
            text: sampling.text_options(service)?,
            constraint: None,
            expected: None,
            checks: Checks::default(),
            is_raw: false,
            starts_a_turn: false,
            hide_reasoning: false,
            reports_progress: false,
            length_penalty: None,
        })
    }

    pub fn choices(&self) -> usize {
        self.prompts.len().saturating_mul(self.params.n)
    }

    fn prompt_tokens(&self) -> usize {
        self.prompts.iter().map(Vec::len).sum()
    }

    /// Holds the output to whatever structure the request demands.
    pub fn constrain(&mut self, service: &Service, structure: Structure) -> ApiResult<()> {
        if let Some(requested) = structure.requested(service)? {
            self.hold_to(service, &requested, Thinking::Closed)?;
        }
        Ok(())
    }

    pub(super) fn check(&self, service: &Service) -> ApiResult<()> {
        let params = &self.params;
        let can_check = self.checks.is_empty() || !self.text.skip_text;
        require(can_check, "detokenize", "This schema is checked on the output's text, so detokenize must be true.")?;
        params.check(service.limits())?;
        CHOICES.check("n", self.choices())?;
        CHOICE_TOKENS.check("n", self.prompt_tokens() * params.n)?;
        let lists = params.allowed_token_ids.iter().chain([&params.stop_token_ids]).chain(&params.bad_sequences);
        LISTED_IDS.check("prompt", (params.logit_bias.len() + lists.map(Vec::len).sum::<usize>()) * self.prompts.len())
    }

    /// Starts a job whose reply goes to a client, and has each prompt's scores this many times.
    pub fn start_for_client(
        self,
        service: &Arc<Service>,
        context: RequestContext,
        copies: usize,
    ) -> ApiResult<Generation> {
        self.check(service)?;
        let per_token = self.params.prompt_logprobs.map_or(0, |alternatives| alternatives.saturating_add(1));
        let scores = self.prompt_tokens().saturating_mul(per_token).saturating_mul(copies);
        context.reply_limit.check("prompt_logprobs", scores)?;
        let bytes = scores.saturating_mul(size_of::<tokenmill_engine::Logprob>());
        // Each sample's ids are in the engine, in its report and in Base64.
        let shape = service.lifecycle().info().expert_shape.filter(|_| self.params.routed_experts.is_some());
        let experts =
            shape.map_or(0, |shape| 3 * size_of::<u16>() * shape.width() * self.prompt_tokens() * self.params.n);
        let purpose = if experts > bytes { "the prompts' routed experts" } else { "the prompts' logprobs" };
        let reserved = tokenmill_memory::reserve_unless_small(bytes.saturating_add(experts), purpose)?;
        Ok(self.start(service, context)?.counting(scores).holding(reserved))
    }

    pub fn start(self, service: &Arc<Service>, context: RequestContext) -> ApiResult<Generation> {
        let RequestContext { envelope, wake_guard, .. } = &context;
        self.check(service)?;

        let (sender, receiver) = super::events::channel();
        if let Some(length_penalty) = self.length_penalty {
            // A pause must find the search registered, and on every replica before it or after it.
            let _pause_mode = tokenmill_common::lock(&service.pause_mode);
            let (search, owner) = BeamSearch::start(service, (&self, length_penalty), &context, sender)?;
            super::request_log::log_request(&service.options, service.tokenizer(), &context, &self);
            return Ok(Generation::new(service.clone(), context, self, owner, receiver).searching(search));
        }
        let copy_bytes = self.constraint.as_ref().map_or(0, |constraint| constraint.bytes());
        let purpose = "each choice's copy of the grammar";
        let for_copies = tokenmill_memory::reserve_unless_small(copy_bytes * self.choices(), purpose)?;
        let text = Arc::new(self.text.clone());
        let interval = envelope.stream.then(|| envelope.stream_interval.unwrap_or(service.options.stream_interval));
        let request = |(index, prompt): (usize, &Vec<u32>)| {
            let constraint = self.constraint.as_ref().map(|constraint| constraint.fork());
            let plain = Request::new(prompt.clone(), self.params.clone());
            let request = context.request(service, Request { constraint, images: self.images.clone(), ..plain });
            let tokenizer = service.tokenizer().cloned();
            let mut sink =
                TextSink::new(index, self.params.n, tokenizer, &text, interval, sender.clone(), wake_guard.clone());
            sink.progress_of = (self.reports_progress && envelope.stream).then_some(prompt.len());
            (request, Box::new(sink) as Box<dyn Sink>)
        };
        let requests = self.prompts.iter().enumerate().map(request).collect();
        // Each prompt now has its first copy.
        for_copies.resize(for_copies.bytes().saturating_sub(copy_bytes * self.prompts.len()));
        let submission = service.count_rejection(service.generator()?.submit(requests))?;
        super::request_log::log_request(&service.options, service.tokenizer(), &context, &self);
        Ok(Generation::new(service.clone(), context, self, submission, receiver).holding(for_copies))
    }
}
