//! `/v1/responses`.

mod calls;
mod input;
mod items;
mod request;
mod tools;
mod truncation;

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use axum::extract::{Path, State};
use axum::http::header::CONTENT_TYPE;
use axum::response::{IntoResponse, Response};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value, json};
use tokenmill_engine::Scores;
use tokenmill_service::error::{ApiError, ApiResult, require};
use tokenmill_service::{ChatJob, Generation, Output};
use tokenmill_text::parse::Part;

use self::input::Messages;
use self::items::{Event, Item, Items, Style};
use self::request::{Translation, Truncation};
use super::call::Call;
use super::control::{AnyQuery, read_query};
use super::error::HttpResult;
use super::events::Events;
use super::logprobs::{Speller, scores_of};
use super::long;
use super::reply::{AGENT_KEEP_ALIVE, Dialect, Reply};
use crate::Models;

pub const ID_PREFIX: &str = "resp_";

pub use request::ResponsesRequest;

/// Fields of the request that a response repeats as they were sent.
const REPEATED: [&str; 13] = [
    "instructions",
    "metadata",
    "max_tool_calls",
    "previous_response_id",
    "prompt",
    "reasoning",
    "text",
    "top_logprobs",
    "user",
    "kv_transfer_params",
    "ec_transfer_params",
    "input_messages",
    "output_messages",
];

#[derive(Serialize, JsonSchema)]
pub struct ResponseObject {
    id: String,
    object: &'static str,
    created_at: i64,
    model: String,
    status: &'static str,
    incomplete_details: Option<Value>,
    /// Items of the types `reasoning`, `message`, `function_call` and `custom_tool_call`.
    #[schemars(with = "Vec<Value>")]
    output: Vec<Item>,
    usage: Option<Value>,
    #[serde(skip_serializing_if = "Option::is_none")]
    error: Option<Value>,
    /// The request's settings.
    #[serde(flatten)]
    settings: Map<String, Value>,
}

#[derive(Serialize)]
struct Announcement {
    response: ResponseObject,
}

struct Responses {
    settings: Map<String, Value>,
    items: Items,
    scores: WaitingScores,
    status: &'static str,
    /// The conversation so far, if the response is to be stored.
    history: Option<Messages>,
    sent_events: usize,
}

pub fn start(call: Call) -> ApiResult<Reply> {
    let service = &call.service;
    let context = call.context(ID_PREFIX)?;
    let request: ResponsesRequest = call.read()?;
    let stores = service.options.store_responses && request.store != Some(false);
    let truncation = request.truncation;
    let Translation { chat: mut request, history, origins, encodes_reasoning } = request.into_chat(&call)?;
    if truncation == Truncation::Auto {
        truncation::fit(&mut request, service)?;
    }
    let has_tools = !request.templating.tools.is_empty();
    let parallel = request.calling.parallel_tool_calls;
    let ChatJob { job, call_ids, .. } = request.job(service)?;

    let given =
        |key: &str, default: Value| Some(call.body[key].clone()).filter(|value| !value.is_null()).unwrap_or(default);
    let as_written = |number: f32| number.to_string().parse::<f64>().ok();
    let used = [
        ("parallel_tool_calls", json!(parallel.unwrap_or(true))),
        ("tools", given("tools", json!([]))),
        ("tool_choice", given("tool_choice", json!(if has_tools { "auto" } else { "none" }))),
        ("temperature", json!(as_written(job.params.temperature))),
        ("top_p", json!(as_written(job.params.top_p))),
        ("presence_penalty", json!(as_written(job.params.presence_penalty))),
        ("frequency_penalty", json!(as_written(job.params.frequency_penalty))),
        ("max_output_tokens", json!(job.params.max_tokens)),
        ("truncation", json!(truncation)),
        ("background", json!(false)),
        ("service_tier", json!("auto")),
    ];
    let repeated = REPEATED.map(|key| (key, call.body[key].clone()));
    let dialect = Responses {
        settings: used.into_iter().chain(repeated).map(|(key, value)| (key.to_owned(), value)).collect(),
        items: Items::new(
            Speller::new(service, None),
            Style { call_ids, origins, wants_logprobs: job.params.logprobs.is_some(), encodes_reasoning },
        ),
        scores: WaitingScores::default(),
        status: "in_progress",
        history: stores.then_some(history),
        sent_events: 0,
    };
    let generation = job.start_for_client(service, context, 1)?;
    generation.hold(serde_json::to_vec(&dialect.settings).map_or(0, |settings| settings.len()));
    Ok(Reply::new(generation, dialect))
}

#[derive(Deserialize, JsonSchema)]
pub struct Retrieve {
    /// Must not be true.
    stream: Option<bool>,
}

pub async fn retrieve(
    State(models): State<Arc<Models>>,
    Path(id): Path<String>,
    query: AnyQuery,
) -> HttpResult<Response> {
    let Retrieve { stream } = read_query(query)?;
    require(stream != Some(true), "stream", "A stored response cannot be streamed again. Retrieve it whole.")?;
    let in_open = models.services().map(|service| request::stored(&service, &id));
    let stored = in_open.chain(models.stored_while_closed(&id).map(Ok)).reduce(Result::or);
    let stored = stored.unwrap_or_else(|| Err(ApiError::not_found("No model has loaded yet.")))?;
    Ok(([(CONTENT_TYPE, "application/json")], stored.response.clone()).into_response())
}

fn error_object(message: &str) -> Value {
    json!({"code": "server_error", "message": message})
}

fn usage(generation: &Generation) -> Value {
    let prompt = &generation.prompts[0];
    let choice = &generation.choices[0];
    json!({
        "input_tokens": prompt.ids.len(),
        "input_tokens_details": {
            "cached_tokens": prompt.report.cached_tokens, "cache_write_tokens": 0,
            "input_tokens_per_turn": [], "cached_tokens_per_turn": [],
        },
        "output_tokens": choice.tokens,
        "output_tokens_details": {
            "reasoning_tokens": choice.reasoning_tokens, "tool_output_tokens": 0,
            "output_tokens_per_turn": [], "tool_output_tokens_per_turn": [],
        },
        "total_tokens": prompt.ids.len() + choice.tokens,
    })
}

/// The scores of the tokens from `first` on, whose text may be yet to come.
#[derive(Default)]
struct WaitingScores {
    first: usize,
    waiting: VecDeque<Scores>,
}

impl WaitingScores {
    /// Drops those before `tokens`. There are none if the request wants no logprobs.
    fn take(&mut self, tokens: Range<usize>) -> Vec<Scores> {
        let first = std::mem::replace(&mut self.first, tokens.end);
        let count = self.waiting.len().min(tokens.end - first);
        self.waiting.drain(..count).skip(tokens.start - first).collect()
    }
}

impl Responses {
    fn object(&self, generation: &Generation) -> ResponseObject {
        ResponseObject {
            id: generation.id.clone(),
            object: "response",
            created_at: generation.created,
            model: generation.model().to_owned(),
            status: self.status,
            incomplete_details: (self.status == "incomplete").then(|| json!({"reason": "max_output_tokens"})),
            output: self.items.finished.clone(),
            usage: (self.status != "in_progress").then(|| usage(generation)),
            error: (self.status == "cancelled").then(|| error_object("The server aborted the request.")),
            settings: self.settings.clone(),
        }
    }

    fn take(&mut self, generation: &Generation, output: Output) {
        self.scores.waiting.extend(scores_of(output.tokens));
        let mut content_tokens = output.content_tokens.into_iter();
        for part in output.parts {
            let tokens = if let Part::Content(_) = part { content_tokens.next() } else { None };
            self.items.push(part, tokens.map(|tokens| self.scores.take(tokens)).unwrap_or_default());
        }
        let Some(finish) = output.finish else { return };
        self.status = match finish {
            "length" => "incomplete",
            "abort" => "cancelled",
            _ => "completed",
        };
        let status = if self.status == "completed" { "completed" } else { "incomplete" };
        self.items.finish(status, std::mem::take(&mut self.scores.waiting).into());
        if let Some(mut messages) = self.history.take() {
            for item in self.items.finished.iter().map(Item::as_input) {
                input::append_item(&mut messages, &item).expect("our own items are valid input");
                generation.service.store.insert_item(item["id"].as_str().unwrap_or_default(), &item);
            }
            generation.service.store.insert(&generation.id, &self.object(generation), &messages);
        }
    }

    fn send(&mut self, mut event: Event<impl Serialize + Send + 'static>, events: &mut Events) {
        event.fields["sequence_number"] = self.sent_events.into();
        self.sent_events += 1;
        events.name_after(&event.fields);
        events.data(event);
    }

    fn announce(&mut self, kind: &str, response: ResponseObject, events: &mut Events) {
        self.send(Event { fields: json!({"type": kind}), payload: Some(Announcement { response }) }, events);
    }
}

impl Dialect for Responses {
    fn whole(&mut self, generation: &Generation, mut outputs: Vec<Output>) -> Response {
        self.take(generation, outputs.remove(0));
        long::json(self.object(generation))
    }

    fn open(&mut self, generation: &Generation, events: &mut Events) {
        for kind in ["response.created", "response.in_progress"] {
            self.announce(kind, self.object(generation), events);
        }
    }

    fn keep_alive_interval(&self) -> Option<Duration> {
        AGENT_KEEP_ALIVE
    }

    /// Codex's timeout counts events, and not comments.
    fn keep_alive(&mut self, generation: &Generation, events: &mut Events) {
        self.announce("response.in_progress", self.object(generation), events);
    }

    fn chunk(&mut self, generation: &Generation, output: Output, events: &mut Events) {
        // The last events repeat them.
        generation.hold_tokens(&output.tokens);
        self.take(generation, output);
        for event in std::mem::take(&mut self.items.events) {
            self.send(event, events);
        }
    }

    fn end(&mut self, generation: &Generation, events: &mut Events) {
        // The API has no event for a cancelled response.
        let kind = match self.status {
            "completed" => "response.completed",
            "incomplete" => "response.incomplete",
            _ => "response.failed",
        };
        self.announce(kind, self.object(generation), events);
    }

    fn fail(&mut self, generation: &Generation, error: ApiError, events: &mut Events) {
        self.status = "failed";
        let error = Some(error_object(&error.message));
        self.announce("response.failed", ResponseObject { error, ..self.object(generation) }, events);
    }
}
