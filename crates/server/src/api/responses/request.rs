//! Requests of the Responses API, as chat requests.

use std::collections::HashMap;

use schemars::JsonSchema;
use serde::de::IgnoredAny;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};
use tokenmill_service::error::{ApiError, ApiResult, require};
use tokenmill_service::limits::REPEATED_BYTES;
use tokenmill_service::{
    Calling, ChatRequest, Effort, ResponseFormat, ResponseStore, Sampling, Service, Structure, Templating, lenient,
};

use super::input::{Messages, append_item, message};
use super::tools::{Origin, Tools, flat_choice};
use crate::api::call::Call;

#[derive(Deserialize, JsonSchema)]
pub struct ResponsesRequest {
    /// A string, or messages, reasoning, calls, their outputs and references to stored items.
    #[serde(rename = "input")]
    #[schemars(with = "Value")]
    _input: IgnoredAny,
    instructions: Option<String>,
    max_output_tokens: Option<i64>,
    /// Of the types `function`, `custom` and `namespace`. Others are left out.
    #[serde(default)]
    tools: Vec<Value>,
    #[serde(default)]
    text: TextConfig,
    #[serde(default)]
    reasoning: ReasoningConfig,
    /// Has effect if the server keeps responses.
    pub store: Option<bool>,
    previous_response_id: Option<String>,
    /// `message.output_text.logprobs` asks for logprobs, and `reasoning.encrypted_content` for reasoning to send back.
    #[serde(default)]
    include: Vec<String>,
    #[serde(default)]
    top_logprobs: i64,
    #[serde(default)]
    pub truncation: Truncation,
    #[serde(default)]
    chat_template_kwargs: Map<String, Value>,
    #[serde(default)]
    mm_processor_kwargs: Map<String, Value>,
}

#[derive(Default, Deserialize, JsonSchema)]
struct TextConfig {
    format: Option<ResponseFormat>,
}

#[derive(Default, Deserialize, JsonSchema)]
struct ReasoningConfig {
    effort: Option<Effort>,
}

#[derive(Clone, Copy, Default, PartialEq, Deserialize, Serialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum Truncation {
    /// Drops the oldest turns of a conversation that leaves the output too few tokens.
    Auto,
    #[default]
    Disabled,
}

/// A request as a chat, and what its reply needs to know of it.
pub struct Translation {
    pub chat: ChatRequest,
    /// The conversation without the instructions, which a later turn does not inherit.
    pub history: Messages,
    pub origins: HashMap<String, Origin>,
    pub encodes_reasoning: bool,
}

impl ResponsesRequest {
    pub fn into_chat(self, call: &Call) -> ApiResult<Translation> {
        let is_set = |field: &&str| !matches!(call.body[field], Value::Null | Value::Bool(false));
        if let Some(field) = ["background", "prompt", "conversation"].into_iter().find(is_set) {
            return Err(ApiError::unsupported(field));
        }
        let mut history = match &self.previous_response_id {
            Some(id) => lenient::parse_inner("previous_response_id", &stored(&call.service, id)?.messages)?,
            None => Vec::new(),
        };
        match &call.body["input"] {
            Value::Array(items) => append_items(&mut history, items, &call.service)?,
            text => history.push(message("user", text.clone())),
        }

        let mut sampling: Sampling = call.read()?;
        require(sampling.n.unwrap_or(1) == 1, "n", "This route gives one sample.")?;
        sampling.max_tokens = self.max_output_tokens.or(sampling.max_tokens);
        let mut structure: Structure = call.read()?;
        structure.response_format = self.text.format.or(structure.response_format);
        let instructions = self.instructions.map(|text| message("system", text.into()));
        let Tools { functions, origins } = Tools::read(&self.tools)?;
        let calling = ["tool_choice", "parallel_tool_calls", "include_reasoning", "thinking_token_budget"];
        let mut calling = Value::from_iter(calling.map(|key| (key, call.body[key].clone())));
        calling["tool_choice"] = flat_choice(calling["tool_choice"].take());
        let calling: Calling = lenient::read("body", &calling)?;
        let templating = Templating {
            messages: instructions.into_iter().chain(history.clone()).collect(),
            tools: functions,
            chat_template_kwargs: self.chat_template_kwargs,
            reasoning_effort: self.reasoning.effort,
            mm_processor_kwargs: self.mm_processor_kwargs,
            is_for_agent: true,
            ..Default::default()
        };
        let wants_logprobs = self.include.iter().any(|item| item == "message.output_text.logprobs");
        let logprobs = call.service.alternatives("top_logprobs", wants_logprobs.then_some(self.top_logprobs))?;
        let encodes_reasoning = self.include.iter().any(|item| item == "reasoning.encrypted_content");
        let chat = ChatRequest { templating, calling, sampling, structure, logprobs };
        Ok(Translation { chat, history, origins, encodes_reasoning })
    }
}

fn append_items(history: &mut Messages, items: &[Value], service: &Service) -> ApiResult<()> {
    let mut referred_bytes = 0;
    for item in items {
        let is_reference = item["type"] == "item_reference" || item["type"].is_null() && item["role"].is_null();
        let Some(id) = item["id"].as_str().filter(|_| is_reference) else {
            append_item(history, item)?;
            continue;
        };
        let stored = service.store.item(id).ok_or_else(|| not_stored(service, "item", id))?;
        referred_bytes += stored.len();
        REPEATED_BYTES.check("input", referred_bytes)?;
        append_item(history, &lenient::parse_inner("input", &stored)?)?;
    }
    Ok(())
}

fn not_stored(service: &Service, kind: &str, id: &str) -> ApiError {
    let hint = match service.options.store_responses {
        true => ResponseStore::hint(),
        false => "Set VLLM_ENABLE_RESPONSES_API_STORE=1 to keep responses.".into(),
    };
    ApiError::not_found(format!("The {kind} `{id}` is not stored. {hint}"))
}

pub fn stored(service: &Service, id: &str) -> ApiResult<std::sync::Arc<tokenmill_service::Stored>> {
    service.store.get(id).ok_or_else(|| not_stored(service, "response", id))
}
