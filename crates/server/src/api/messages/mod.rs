//! `/v1/messages`: Anthropic's API.

mod request;

use std::time::Duration;

use axum::Json;
use axum::response::{IntoResponse, Response};
use schemars::JsonSchema;
use serde::Serialize;
use serde_json::{Value, json};
use tokenmill_service::error::{ApiError, ApiResult, BAD_REQUEST, INTERNAL_SERVER_ERROR, require};
use tokenmill_service::{ChatJob, Generation, Output, Sampling, StopReason};
use tokenmill_text::INVALID_ARGUMENTS;
use tokenmill_text::format::CallIds;
use tokenmill_text::parse::Part;

use super::call::Call;
use super::chat::call_id;
use super::error::error_response_with;
use super::events::Events;
use super::reply::{AGENT_KEEP_ALIVE, Dialect, Reply};

pub use request::MessagesRequest;

const PINGS_PER_EVENT: usize = 12;

#[derive(Serialize, JsonSchema)]
pub struct MessageResponse {
    id: String,
    #[serde(rename = "type")]
    kind: &'static str,
    role: &'static str,
    content: Vec<Block>,
    model: String,
    stop_reason: Option<&'static str>,
    #[serde(skip_serializing_if = "Option::is_none")]
    stop_sequence: Option<Option<String>>,
    usage: MessageUsage,
}

#[derive(Serialize, JsonSchema)]
#[serde(tag = "type", rename_all = "snake_case")]
enum Block {
    Text { text: String },
    Thinking { thinking: String, signature: String },
    ToolUse { id: String, name: String, input: Value },
}

#[derive(Serialize, JsonSchema)]
struct MessageUsage {
    /// Without the cached ones, where those are reported.
    input_tokens: usize,
    output_tokens: usize,
    #[serde(skip_serializing_if = "Option::is_none")]
    cache_read_input_tokens: Option<usize>,
}

#[derive(Serialize, JsonSchema)]
pub struct TokenCount {
    input_tokens: usize,
    context_management: ContextManagement,
}

#[derive(Serialize, JsonSchema)]
struct ContextManagement {
    original_input_tokens: usize,
}

#[derive(Default)]
struct Messages {
    call_ids: CallIds,
    has_calls: bool,
    has_failed: bool,
    pings: usize,
    /// Blocks that a stream has closed, and the `type` of the one that is open.
    closed: usize,
    open: Option<&'static str>,
}

pub fn start(call: Call) -> ApiResult<Reply> {
    let context = call.context(super::chat::ID_PREFIX)?;
    let mut sampling = call.read::<Sampling>()?;
    let positive = sampling.max_tokens.is_some_and(|limit| limit > 0);
    require(positive, "max_tokens", "max_tokens is required, and must be positive.")?;
    // Clients ask for what Anthropic's models can write, whatever this one's context is.
    let most = call.service.limits().max_model_len;
    sampling.max_tokens = sampling.max_tokens.min(Some(most as i64));
    let job = call.read::<MessagesRequest>()?.into_chat(sampling)?.job(&call.service);
    let ChatJob { job, call_ids, .. } = job.map_err(|error| match error.prompt_tokens {
        Some(tokens) => too_long(tokens, most),
        None => error,
    })?;
    if job.prompts[0].len() >= most {
        return Err(too_long(job.prompts[0].len(), most));
    }
    Ok(Reply::new(job.start_for_client(&call.service, context, 1)?, Messages { call_ids, ..Default::default() }))
}

/// Claude Code compacts its conversation on these words, and reads the two numbers.
fn too_long(tokens: usize, context: usize) -> ApiError {
    let message = format!("prompt is too long: {tokens} tokens > {} maximum", context - 1);
    ApiError::new(BAD_REQUEST, "invalid_request_error", message)
}

pub fn count_tokens(call: Call) -> ApiResult<TokenCount> {
    call.context("")?;
    let prompt = call.read::<MessagesRequest>()?.into_chat(Sampling::default())?.render(&call.service)?;
    let input_tokens = prompt.encode(&call.service, false)?.ids.len();
    call.service.check_tokenized("messages", input_tokens)?;
    Ok(TokenCount { input_tokens, context_management: ContextManagement { original_input_tokens: input_tokens } })
}

fn error_body(error: &ApiError) -> Value {
    json!({"type": "error", "error": {"type": error.kind, "message": error.message}})
}

pub fn refuse(error: ApiError) -> Response {
    error_response_with(error.code, error_body(&error))
}

fn usage(generation: &Generation, output_tokens: usize) -> MessageUsage {
    let prompt = &generation.prompts[0];
    let cached = generation.service.options.prompt_tokens_details.then_some(prompt.report.cached_tokens);
    MessageUsage {
        input_tokens: prompt.ids.len() - cached.unwrap_or(0),
        output_tokens,
        cache_read_input_tokens: cached,
    }
}

fn empty_message(generation: &Generation) -> MessageResponse {
    MessageResponse {
        id: generation.id.clone(),
        kind: "message",
        role: "assistant",
        content: Vec::new(),
        model: generation.model().to_owned(),
        stop_reason: None,
        stop_sequence: Some(None),
        usage: usage(generation, 0),
    }
}

impl Messages {
    fn tool_use(&mut self, name: String) -> Block {
        self.has_calls = true;
        Block::ToolUse { id: call_id(self.call_ids, "chatcmpl-tool-"), name, input: json!({}) }
    }

    /// The stop reason and the stop sequence.
    fn ending(&self, finish: &str, stop: Option<StopReason>, stopped_in_call: bool) -> (&'static str, Option<String>) {
        match (finish, stop) {
            ("length", _) => ("max_tokens", None),
            _ if self.has_calls && !stopped_in_call => ("tool_use", None),
            (_, Some(StopReason::Text(sequence))) => ("stop_sequence", Some(sequence)),
            _ => ("end_turn", None),
        }
    }

    fn delta(&self, delta: Value, events: &mut Events) {
        events.typed(json!({"type": "content_block_delta", "delta": delta, "index": self.closed}));
    }

    /// Goes on with the open block if it is of this kind. Each call has its own.
    fn enter(&mut self, kind: &'static str, empty: Block, events: &mut Events) {
        if self.open != Some(kind) || kind == "tool_use" {
            self.close(events);
            self.open = Some(kind);
            events.typed(json!({"type": "content_block_start", "content_block": empty, "index": self.closed}));
        }
    }

    /// Fails the stream if a call has stopped short of its end. Clients would complete its JSON, and run it.
    fn refuses_broken_call(&mut self, generation: &Generation, events: &mut Events) -> bool {
        self.has_failed = self.open == Some("tool_use");
        if self.has_failed {
            let message = "The model wrote a tool call whose arguments are not valid JSON.";
            self.fail(generation, ApiError::new(INTERNAL_SERVER_ERROR, "api_error", message), events);
        }
        self.has_failed
    }

    fn close(&mut self, events: &mut Events) {
        let Some(kind) = self.open.take() else { return };
        if kind == "thinking" {
            self.delta(json!({"type": "signature_delta", "signature": tokenmill_service::random_hex()}), events);
        }
        events.typed(json!({"type": "content_block_stop", "index": self.closed}));
        self.closed += 1;
    }
}

impl Dialect for Messages {
    fn whole(&mut self, generation: &Generation, mut outputs: Vec<Output>) -> Response {
        let Output { parts, finish, stop_reason, stopped_in_call, .. } = outputs.remove(0);
        // This API has no stop reason for an abort, and any other would pass a cut-off answer off as whole.
        let Some(finish) = finish.filter(|&finish| finish != "abort") else { return refuse(generation.abort_error()) };
        let mut content = Vec::new();
        for part in parts {
            match (part, content.last_mut()) {
                (Part::Content(text), _) => content.push(Block::Text { text }),
                (Part::Reasoning(thinking), _) => {
                    content.push(Block::Thinking { thinking, signature: tokenmill_service::random_hex() });
                }
                (Part::Call(name), _) => content.push(self.tool_use(name)),
                (Part::Arguments(json), Some(Block::ToolUse { input, .. })) => {
                    *input = json.parse().unwrap_or_else(|_| json!({INVALID_ARGUMENTS: json}));
                }
                (Part::Arguments(_) | Part::CallEnd, _) => {}
            }
        }
        if content.is_empty() {
            content.push(Block::Text { text: String::new() });
        }
        let (reason, sequence) = self.ending(finish, stop_reason, stopped_in_call);
        let usage = usage(generation, generation.choices[0].tokens);
        let stop_reason = Some(reason);
        let stop_sequence = sequence.map(Some);
        Json(MessageResponse { content, stop_reason, stop_sequence, usage, ..empty_message(generation) })
            .into_response()
    }

    fn open(&mut self, generation: &Generation, events: &mut Events) {
        events.typed(json!({"type": "message_start", "message": empty_message(generation)}));
    }

    fn keep_alive_interval(&self) -> Option<Duration> {
        AGENT_KEEP_ALIVE
    }

    /// Claude Code starts again after some minutes of nothing but pings, so now and then an event says that nothing has
    /// changed.
    fn keep_alive(&mut self, generation: &Generation, events: &mut Events) {
        self.pings += 1;
        events.typed(json!({"type": "ping"}));
        if self.pings.is_multiple_of(PINGS_PER_EVENT) && generation.choices[0].tokens == 0 {
            let delta = json!({"stop_reason": null, "stop_sequence": null});
            events.typed(json!({"type": "message_delta", "delta": delta, "usage": {"output_tokens": 0}}));
        }
    }

    fn chunk(&mut self, generation: &Generation, output: Output, events: &mut Events) {
        if self.has_failed {
            return;
        }
        for part in output.parts {
            if !matches!(part, Part::Arguments(_) | Part::CallEnd) && self.refuses_broken_call(generation, events) {
                return;
            }
            match part {
                Part::Content(text) => {
                    self.enter("text", Block::Text { text: String::new() }, events);
                    self.delta(json!({"type": "text_delta", "text": text}), events);
                }
                Part::Reasoning(text) => {
                    self.enter(
                        "thinking",
                        Block::Thinking { thinking: String::new(), signature: String::new() },
                        events,
                    );
                    self.delta(json!({"type": "thinking_delta", "thinking": text}), events);
                }
                Part::Call(name) => {
                    let empty = self.tool_use(name);
                    self.enter("tool_use", empty, events);
                }
                Part::Arguments(json) => self.delta(json!({"type": "input_json_delta", "partial_json": json}), events),
                Part::CallEnd => self.close(events),
            }
        }
        match output.finish {
            None => {}
            Some("abort") => self.fail(generation, generation.abort_error(), events),
            Some("stop") if self.refuses_broken_call(generation, events) => {}
            Some(finish) => {
                if self.open.is_none() && self.closed == 0 {
                    self.enter("text", Block::Text { text: String::new() }, events);
                }
                self.close(events);
                let (reason, sequence) = self.ending(finish, output.stop_reason, output.stopped_in_call);
                let delta = json!({"stop_reason": reason, "stop_sequence": sequence});
                let usage = usage(generation, generation.choices[0].tokens);
                events.typed(json!({"type": "message_delta", "delta": delta, "usage": usage}));
                events.typed(json!({"type": "message_stop"}));
            }
        }
    }

    fn end(&mut self, _: &Generation, _: &mut Events) {}

    fn fail(&mut self, _: &Generation, error: ApiError, events: &mut Events) {
        events.typed(error_body(&error));
    }
}
