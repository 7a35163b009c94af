//! What to generate, and its validation.

use std::sync::Arc;

use serde::Deserialize;
use tokenmill_service::error::{ApiError, ApiResult, require};
use tokenmill_service::{
    BeamSearchParams, Calling, ChatJob, ChatRequest, Encoded, Envelope, Job, Outline, Piece, RequestContext, Service,
    Structure, Task, ToolChoice,
};

use super::{Error, Llm, Prompt, Sampling, StructuredOutputs};

/// What is left out comes from the model's generation config. `max_tokens` is cut to what the context leaves.
#[derive(Clone, Default, Deserialize)]
#[serde(default)]
pub struct Params {
    pub sampling: Sampling,
    /// Alternatives to report beside each token. -1 is all.
    pub logprobs: Option<i64>,
    pub structured_outputs: Option<StructuredOutputs>,
    /// Only for chats. -1 is no limit.
    pub thinking_token_budget: Option<i64>,
    /// Whether a text gets the tokens that the model expects around it. By default it does, and a chat does not.
    pub add_special_tokens: Option<bool>,
    /// Steps between a stream's outputs.
    pub stream_interval: Option<usize>,
    pub beam_search: BeamSearchParams,
}

#[derive(Clone, Deserialize)]
pub struct Request {
    pub prompt: Prompt,
    pub params: Params,
    /// The name of a loaded adapter.
    pub adapter: Option<String>,
    /// Lower runs sooner, if the `scheduling_policy` is `priority`.
    pub priority: i64,
    /// Requests share cached prompts only if their salts are equal.
    pub cache_salt: Option<String>,
    /// Whether a [`super::Session`] gives its output piece by piece.
    pub stream: bool,
    /// What the log calls it, before its id.
    pub label: Option<String>,
}

impl Request {
    pub fn new(prompt: impl Into<Prompt>, params: Params) -> Self {
        Self { prompt: prompt.into(), params, adapter: None, priority: 0, cache_salt: None, stream: false, label: None }
    }
}

impl From<Sampling> for Params {
    fn from(sampling: Sampling) -> Self {
        Self { sampling, ..Self::default() }
    }
}

/// A request that the model will take.
pub struct Checked {
    pub(super) context: RequestContext,
    pub(super) work: Work,
    pub(super) samples: usize,
}

pub(super) enum Work {
    Ready(Box<Plan>),
    /// A compiled grammar is large, so a request that may wait long is compiled again when it starts.
    Deferred(Box<(Prompt, Params)>),
}

pub(super) struct Plan {
    pub job: Job,
    pub text: Option<String>,
}

impl Llm {
    /// Tokenises and validates a request, and starts nothing.
    pub fn check(&self, request: Request) -> Result<Checked, Error> {
        let Request { prompt, params, adapter, priority, cache_salt, stream, label } = request;
        let service = self.service();
        service.require(Task::Generate)?;
        let envelope =
            Envelope { priority, cache_salt, stream, stream_interval: params.stream_interval, ..Envelope::default() };
        let context = RequestContext {
            id: label.map(|label| label + "-").unwrap_or_default(),
            ..self.context(adapter, envelope)?
        };
        let again = params.structured_outputs.is_some().then(|| Box::new((prompt.clone(), params.clone())));
        let plan = Plan::new(service, prompt, params)?;
        let samples = plan.job.params.n;
        Ok(Checked { context, samples, work: again.map_or_else(|| Work::Ready(Box::new(plan)), Work::Deferred) })
    }

    pub(super) fn context(&self, adapter: Option<String>, envelope: Envelope) -> ApiResult<RequestContext> {
        let find = |name: String| {
            let unknown = || ApiError::invalid("adapter", format!("No adapter named `{name}` is loaded."));
            self.service().adapters.find(&name).ok_or_else(unknown)
        };
        let context = RequestContext::new(self.service(), "", envelope, std::time::Instant::now())?;
        Ok(RequestContext { adapter: adapter.map(find).transpose()?, ..context })
    }
}

impl Work {
    pub fn plan(self, service: &Arc<Service>) -> ApiResult<Plan> {
        match self {
            Self::Ready(plan) => Ok(*plan),
            Self::Deferred(parts) => Plan::new(service, parts.0, parts.1),
        }
    }
}

impl Plan {
    fn new(service: &Service, prompt: Prompt, params: Params) -> ApiResult<Self> {
        let Params {
            mut sampling,
            logprobs,
            structured_outputs,
            thinking_token_budget,
            add_special_tokens,
            beam_search,
            ..
        } = params;
        sampling.max_tokens = sampling.max_tokens.map(|asked| asked.min(service.limits().max_model_len as i64));
        let logprobs = service.alternatives("logprobs", logprobs)?;
        let structure = Structure::of(structured_outputs);
        let completion = |ids, text, structure: Structure| {
            let message = "thinking_token_budget needs a chat, whose template shows where the reasoning starts.";
            require(thinking_token_budget.is_none_or(|budget| budget == -1), "thinking_token_budget", message)?;
            let mut job = Job::new(service, vec![ids], &sampling, service.options.sampling.params())?;
            job.params.logprobs = logprobs;
            job.constrain(service, structure)?;
            ApiResult::Ok(Self { job, text })
        };
        let mut plan = match prompt {
            Prompt::Text(text) => {
                completion(sampling.encode(service, &text, add_special_tokens.unwrap_or(true))?, Some(text), structure)?
            }
            Prompt::Tokens(ids) => completion(sampling.truncate(service, ids)?, None, structure)?,
            Prompt::Images(prompt) => {
                let text = if let Piece::Text(text) = &prompt.prompt { Some(text.clone()) } else { None };
                let outline = Outline::of_prompt(service, *prompt)?;
                let Encoded { ids, images } =
                    sampling.encode_outline(service, outline, add_special_tokens.unwrap_or(true))?;
                let plan = completion(ids, text, structure)?;
                Self { job: Job { images, ..plan.job }, ..plan }
            }
            Prompt::Chat(mut chat) => {
                chat.add_special_tokens = add_special_tokens.unwrap_or(chat.add_special_tokens);
                chat.must_show_tools = true;
                let calling =
                    Calling { tool_choice: Some(ToolChoice::None), thinking_token_budget, ..Calling::default() };
                let request = ChatRequest { templating: *chat, calling, sampling, structure, logprobs };
                let ChatJob { job, prompt_text, .. } = request.job(service)?;
                Self { job: Job { is_raw: true, ..job }, text: Some(prompt_text) }
            }
        };
        plan.job.search_beams(service, beam_search)?;
        service.limits().check_request(&plan.job.prompts[0], &plan.job.params)?;
        Ok(plan)
    }
}
