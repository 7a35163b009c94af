//! `/inference/v1/generate`: token ids in, token ids out.

use axum::http::StatusCode;
use axum::response::Response;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::Value;
use tokenmill_engine::{Logprob, SamplingParams, Scores};
use tokenmill_service::error::{ApiError, ApiResult};
use tokenmill_service::{Generation, Job, KvTransfer, Output, Sampling, StopReason, lenient, refuse_unsupported};

use super::call::Call;
use super::control::Abort;
use super::events::Events;
use super::logprobs::{ChatLogprobs, PromptLogprobs};
use super::long::Lazy;
use super::openai::{Frame, Usage, WeightVersion, routed_experts, weight_versions};
use super::reply::{Dialect, Reply};
use super::{logprobs, long};

pub const ID_PREFIX: &str = "generate-tokens-";

#[derive(Deserialize, JsonSchema)]
pub struct Generate {
    token_ids: Vec<u32>,
    /// Also takes `logprobs`, as a count, and `structured_outputs`.
    #[schemars(with = "Sampling")]
    sampling_params: Value,
    #[serde(default)]
    output_mode: OutputMode,
}

#[derive(Clone, Copy, Default, PartialEq, Deserialize, Serialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
enum OutputMode {
    #[default]
    Tokens,
    /// Adds the text.
    Text,
}

#[derive(Serialize, JsonSchema)]
pub struct GenerateResponse {
    request_id: String,
    model: String,
    created: i64,
    output_mode: OutputMode,
    choices: Vec<TokenChoice>,
    usage: Option<Usage>,
    prompt_logprobs: Option<PromptLogprobs>,
    prompt_token_ids: Option<Vec<u32>>,
    kv_transfer_params: Option<KvTransfer>,
}

#[derive(Serialize, JsonSchema)]
struct TokenChoice {
    index: usize,
    token_ids: Vec<u32>,
    #[serde(skip_serializing_if = "Option::is_none")]
    text: Option<String>,
    /// `content` has `token_id`, `logprob`, `rank` and `top_logprobs` for each token, or with text the chat route's
    /// shape.
    #[schemars(with = "Option<Value>")]
    logprobs: Option<TokenLogprobs>,
    finish_reason: Option<&'static str>,
    stop_reason: Option<StopReason>,
    routed_experts: Option<String>,
    weight_versions: Option<Vec<WeightVersion>>,
}

#[derive(Serialize)]
#[serde(untagged)]
enum TokenLogprobs {
    ById { content: Lazy<IdLogprob> },
    Spelt(ChatLogprobs),
}

#[derive(Serialize)]
struct IdLogprob {
    token_id: u32,
    logprob: f64,
    rank: u32,
    #[serde(skip_serializing_if = "Option::is_none")]
    top_logprobs: Option<Vec<IdLogprob>>,
}

struct Tokens {
    frame: Frame,
    mode: OutputMode,
    logprobs: bool,
}

fn require_flag(call: &Call) -> ApiResult<()> {
    if !call.service.options.token_routes {
        let message = "This route needs --enable-scale-out or --tokens-only.";
        return Err(ApiError::new(StatusCode::FORBIDDEN, "PermissionDeniedError", message));
    }
    Ok(())
}

pub fn abort(call: Call) -> ApiResult<()> {
    require_flag(&call)?;
    call.abort(Some(&call.read::<Abort>()?.request_ids));
    Ok(())
}

pub fn start(call: Call) -> ApiResult<Reply> {
    const PARAMS: &str = "body.sampling_params";
    let service = &call.service;
    require_flag(&call)?;
    let context = call.context(ID_PREFIX)?;
    let frame = Frame::read(&call, &context, [""; 2])?;
    let Generate { token_ids, sampling_params: params, output_mode: mode } = call.read()?;
    if let Some(field) = ["features", "content_parts"].into_iter().find(|field| !call.body[field].is_null()) {
        return Err(ApiError::unsupported(field));
    }
    if mode == OutputMode::Text {
        service.text("output_mode")?;
    }
    refuse_unsupported(&params, &[])?;

    let sampling: Sampling = lenient::read(PARAMS, &params)?;
    let defaults = SamplingParams { max_tokens: service.options.sampling.params().max_tokens, ..Default::default() };
    let mut job = Job::new(service, vec![sampling.truncate(service, token_ids)?], &sampling, defaults)?;
    let count = match &params["logprobs"] {
        Value::Bool(wanted) => wanted.then_some(1),
        count => lenient::read(&format!("{PARAMS}.logprobs"), count)?,
    };
    job.params.logprobs = service.alternatives("logprobs", count)?;
    job.constrain(service, lenient::read(PARAMS, &params)?)?;
    Ok(Reply::new(job.start_for_client(service, context, 1)?, Tokens { frame, mode, logprobs: count.is_some() }))
}

fn by_id(scores: &Scores) -> IdLogprob {
    let one = |entry: &Logprob| IdLogprob {
        token_id: entry.id,
        logprob: logprobs::value(entry),
        rank: entry.rank,
        top_logprobs: None,
    };
    IdLogprob { top_logprobs: Some(scores.top.iter().map(one).collect()), ..one(&scores.chosen) }
}

impl Tokens {
    fn choice(&self, output: Output) -> TokenChoice {
        let token_ids = output.ids();
        let text = (self.mode == OutputMode::Text).then(|| output.content());
        let routed_experts = routed_experts(&output);
        let weight_versions = weight_versions(&output);
        let scores = logprobs::scores_of(output.tokens);
        TokenChoice {
            index: output.choice,
            token_ids,
            text,
            logprobs: self.logprobs.then(|| match self.mode {
                OutputMode::Tokens => TokenLogprobs::ById { content: Lazy::map(scores, by_id) },
                OutputMode::Text => TokenLogprobs::Spelt(self.frame.speller.chat(scores)),
            }),
            finish_reason: output.finish,
            stop_reason: output.stop_reason,
            routed_experts,
            weight_versions,
        }
    }

    fn response(&self, generation: &Generation, outputs: Vec<Output>, usage: Option<Usage>) -> GenerateResponse {
        let prompt = Some(&generation.prompts[0]).filter(|_| outputs.iter().any(|output| output.is_first));
        GenerateResponse {
            request_id: generation.id.clone(),
            model: generation.model().to_owned(),
            created: generation.created,
            output_mode: self.mode,
            choices: outputs.into_iter().map(|output| self.choice(output)).collect(),
            usage,
            prompt_logprobs: prompt.and_then(|prompt| self.frame.speller.prompt(prompt)),
            prompt_token_ids: prompt.filter(|_| self.frame.token_ids).map(|prompt| prompt.ids.clone()),
            kv_transfer_params: generation.kv_transfer,
        }
    }
}

impl Dialect for Tokens {
    fn whole(&mut self, generation: &Generation, outputs: Vec<Output>) -> Response {
        long::json(self.response(generation, outputs, Some(self.frame.usage(generation))))
    }

    fn chunk(&mut self, generation: &Generation, output: Output, events: &mut Events) {
        let usage = self.frame.running_usage(generation, output.choice);
        events.data(self.response(generation, vec![output], usage));
    }

    fn end(&mut self, generation: &Generation, events: &mut Events) {
        if let Some(usage) = self.frame.final_usage(generation) {
            events.data(self.response(generation, Vec::new(), Some(usage)));
        }
        events.done();
    }
}
