//! The render routes: an OpenAI request as the token request that gives the same tokens.

use schemars::JsonSchema;
use serde::Serialize;
use serde_json::{Map, Value};
use tokenmill_engine::SamplingParams;
use tokenmill_service::error::{ApiResult, require};
use tokenmill_service::limits::REPEATED_BYTES;
use tokenmill_service::{Job, RequestContext, Structure};

use super::call::Call;
use super::{chat, completions};

/// Fields that the server has no defaults for, and that mean the same among `sampling_params`.
const COPIED: [&str; 20] = [
    "seed",
    "min_tokens",
    "routed_experts_prompt_start",
    "stop",
    "stop_token_ids",
    "include_stop_str_in_output",
    "ignore_eos",
    "spaces_between_special_tokens",
    "detokenize",
    "logit_bias",
    "allowed_token_ids",
    "bad_words",
    "response_format",
    "structured_outputs",
    "structural_tag",
    "guided_json",
    "guided_regex",
    "guided_choice",
    "guided_grammar",
    "guided_whitespace_pattern",
];

/// A body for `/inference/v1/generate`.
#[derive(Serialize, JsonSchema)]
pub struct Rendered {
    request_id: String,
    model: String,
    token_ids: Vec<u32>,
    sampling_params: RenderedSampling,
    stream: bool,
    stream_options: Value,
    cache_salt: Option<String>,
    priority: i64,
    features: (),
}

#[derive(Serialize, JsonSchema)]
struct RenderedSampling {
    n: usize,
    temperature: f32,
    top_p: f32,
    top_k: usize,
    min_p: f32,
    presence_penalty: f32,
    frequency_penalty: f32,
    repetition_penalty: f32,
    max_tokens: usize,
    logprobs: Option<usize>,
    prompt_logprobs: Option<usize>,
    skip_special_tokens: bool,
    #[serde(flatten)]
    copied: Map<String, Value>,
}

pub fn chat(call: Call) -> ApiResult<Rendered> {
    let context = call.context_taking(super::chat::ID_PREFIX, &["functions"])?;
    let job = chat::read(&call)?.1.job(&call.service)?.job;
    require(job.images.is_empty(), "messages", "A token request cannot express images.")?;
    require(
        job.constraint.is_none()
            || (job.expected.is_none() && call.read::<Structure>()?.requested(&call.service)?.is_some()),
        "messages",
        "A token request cannot express a grammar for tool calls, one that follows reasoning, or a thinking budget.",
    )?;
    render(&call, &context, &job, 0, context.id.clone())
}

pub fn completions(call: Call) -> ApiResult<Vec<Rendered>> {
    let context = call.context(super::completions::ID_PREFIX)?;
    let job = completions::read(&call)?.job;
    let copied = COPIED.iter().chain(&["stream_options"]).map(|&field| held_bytes(&call.body[field]));
    REPEATED_BYTES.check("prompt", copied.sum::<usize>() * job.prompts.len())?;
    (0..job.prompts.len())
        .map(|index| render(&call, &context, &job, index, format!("{}-{index}", context.id)))
        .collect()
}

fn held_bytes(value: &Value) -> usize {
    size_of::<Value>()
        + match value {
            Value::String(text) => text.len(),
            Value::Array(items) => items.iter().map(held_bytes).sum(),
            Value::Object(fields) => fields.iter().map(|(key, value)| key.len() + held_bytes(value)).sum(),
            _ => 0,
        }
}

fn render(call: &Call, context: &RequestContext, job: &Job, index: usize, request_id: String) -> ApiResult<Rendered> {
    let (params, prompt): (&SamplingParams, _) = (&job.params, &job.prompts[index]);
    call.service.limits().check_request(prompt, params)?;
    let given = COPIED.into_iter().filter(|&field| !call.body[field].is_null());
    Ok(Rendered {
        request_id,
        model: call.service.answering_name(context.adapter.as_deref()).to_owned(),
        token_ids: prompt.clone(),
        sampling_params: RenderedSampling {
            n: params.n,
            temperature: params.temperature,
            top_p: params.top_p,
            top_k: params.top_k,
            min_p: params.min_p,
            presence_penalty: params.presence_penalty,
            frequency_penalty: params.frequency_penalty,
            repetition_penalty: params.repetition_penalty,
            max_tokens: params.max_tokens,
            logprobs: params.logprobs,
            prompt_logprobs: params.prompt_logprobs,
            skip_special_tokens: job.text.skip_special_tokens,
            copied: given.map(|field| (field.to_owned(), call.body[field].clone())).collect(),
        },
        stream: context.envelope.stream,
        stream_options: call.body["stream_options"].clone(),
        cache_salt: context.envelope.cache_salt.clone(),
        priority: context.envelope.priority,
        features: (),
    })
}
