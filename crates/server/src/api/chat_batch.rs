//! `/v1/chat/completions/batch`: several conversations with the same settings, and a choice for each.

use std::sync::Arc;

use axum::Extension;
use axum::extract::{Request, State};
use axum::response::{IntoResponse, Response};
use schemars::JsonSchema;
use serde_json::{Map, Value};
use tokenmill_service::blocking::off_thread;
use tokenmill_service::error::{ApiError, ApiResult, require};
use tokenmill_service::limits::{PROMPTS, REPEATED_BYTES};
use tokenmill_service::{Envelope, Generation, Sampling, Service, Task};

use super::call::Call;
use super::chat::{self, Chat, ChatChoice, Prepared};
use super::error::HttpResult;
use super::long;
use super::openai::{Nothing, Whole};
use super::route::Shared;
use crate::models::Need;

/// Describes the field for the OpenAPI document.
#[derive(JsonSchema)]
#[expect(dead_code)]
pub struct Conversations {
    /// Each is the `messages` of a chat completion, whose other fields apply to all.
    messages: Vec<Vec<Map<String, Value>>>,
}

pub type BatchResponse = Whole<ChatChoice, Nothing>;

fn prepare(mut call: Call) -> ApiResult<(Arc<Service>, Vec<Prepared>)> {
    let (envelope, sampling): (Envelope, Sampling) = (call.read()?, call.read()?);
    require(!envelope.stream, "stream", "A batch of conversations cannot stream.")?;
    require(sampling.n.is_none_or(|n| n == 1), "n", "In a batch of conversations, n must be 1.")?;
    require(sampling.prompt_logprobs.is_none(), "prompt_logprobs", "A batch of conversations has no prompt logprobs.")?;
    let conversations = match call.body.get_mut("messages").map(Value::take) {
        Some(Value::Array(all)) if !all.is_empty() && all.iter().all(Value::is_array) => all,
        _ => return Err(ApiError::malformed("body.messages", "expected a list of lists of messages")),
    };
    PROMPTS.check("messages", conversations.len())?;
    REPEATED_BYTES.check("messages", call.body.to_string().len().saturating_mul(conversations.len() - 1))?;
    call.reply_limit.most /= conversations.len();
    let prepare = |(index, messages)| {
        call.body["messages"] = messages;
        chat::prepare(&call).map_err(|error| about(index, error))
    };
    let prepared = conversations.into_iter().enumerate().map(prepare).collect::<ApiResult<_>>()?;
    Ok((call.service, prepared))
}

fn about(index: usize, error: ApiError) -> ApiError {
    ApiError { message: format!("messages[{index}]: {}", error.message), ..error }
}

/// If one conversation fails, the others are aborted.
pub async fn answer(State(models): State<Shared>, request: Request) -> HttpResult<Response> {
    let (service, prepared) = Call::handle(models, request, Need::Awake, Some(Task::Generate), prepare).await?;
    let mut chats = Vec::<(Generation, Chat)>::new();
    let mut outputs = Vec::new();
    for (index, conversation) in prepared.into_iter().enumerate() {
        // A batch waits for its own conversations, where they would make the queue refuse it.
        while service.lifecycle().check_capacity().is_err()
            && let Some((earliest, _)) = chats.get_mut(outputs.len())
        {
            outputs.push(earliest.collect().await?);
        }
        chats.push(conversation.start(&service).map_err(|error| about(index, error))?);
    }
    for (generation, _) in &mut chats[outputs.len()..] {
        outputs.push(generation.collect().await?);
    }
    let first = &chats[0].0;
    let others = &chats[1..];
    first.hold(others.iter().map(|(other, _)| other.backlog().bytes()).sum());
    let backlog = Extension(first.backlog());
    let write = move || {
        let parts = chats.iter_mut().zip(outputs).enumerate().map(|(index, ((generation, chat), outputs))| {
            let mut choices = chat.whole_choices(generation, outputs);
            choices[0].index = index;
            chat.frame.whole(generation, choices, Nothing {})
        });
        long::json(parts.reduce(|mut whole: BatchResponse, part| {
            whole.absorb(part);
            whole
        }))
    };
    Ok((backlog, off_thread(write).await?).into_response())
}
