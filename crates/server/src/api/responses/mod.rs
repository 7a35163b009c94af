//! `/v1/responses`.

mod items;
mod request;

use std::sync::Arc;

use axum::Json;
use axum::extract::{Path, State};
use axum::http::header::CONTENT_TYPE;
use axum::response::{IntoResponse, Response};
pub use request::ResponsesRequest;
use schemars::JsonSchema;
use serde::Serialize;
use serde_json::{Map, Value, json};

use self::items::Items;
use self::request::Messages;
use super::call::Call;
use super::logprobs::Speller;
use super::reply::{Dialect, Events, Reply};
use crate::Models;
use crate::error::{ApiError, ApiResult};
use crate::service::{ChatJob, Generation, Output, Stored};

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
pub struct ResponseObject<'a> {
    id: &'a str,
    object: &'static str,
    created_at: i64,
    model: &'a str,
    status: &'static str,
    incomplete_details: Option<Value>,
    /// Items of the types `reasoning`, `message` and `function_call`.
    output: &'a [Value],
    usage: Option<Value>,
    /// The request's settings.
    #[serde(flatten)]
    settings: &'a Map<String, Value>,
}

struct Responses {
    settings: Map<String, Value>,
    speller: Speller,
    items: Items,
    status: &'static str,
    /// The conversation so far, if the response is to be stored.
    history: Option<Messages>,
    sent_events: usize,
}

pub fn start(call: Call) -> ApiResult<Reply> {
    let (service, order) = (&call.service, call.order("resp_")?);
    let request: ResponsesRequest = call.read()?;
    let (stores, truncation) = (service.options.store_responses && request.store != Some(false), request.truncation);
    let (request, history) = request.into_chat(&call)?;
    let (has_tools, parallel) = (!request.templating.tools.is_empty(), request.calling.parallel_tool_calls);
    let ChatJob { job, tool_format, .. } = request.job(service)?;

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
        speller: Speller::new(service, None),
        items: Items::new(tool_format, job.params.logprobs.is_some()),
        status: "in_progress",
        history: stores.then_some(history),
        sent_events: 0,
    };
    Ok(Reply::new(job.start_for_client(service, order, 1)?, dialect))
}

pub async fn retrieve(State(models): State<Arc<Models>>, Path(id): Path<String>) -> ApiResult<Response> {
    let stored = models.services().map(|service| request::stored(&service, &id)).reduce(Result::or);
    let stored = stored.unwrap_or_else(|| Err(ApiError::not_found("No model has loaded yet.")))?;
    Ok(([(CONTENT_TYPE, "application/json")], stored.response.clone()).into_response())
}

fn usage(generation: &Generation) -> Value {
    let (prompt, choice) = (&generation.prompts[0], &generation.choices[0]);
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

impl Responses {
    fn object(&self, generation: &Generation) -> Value {
        json!(ResponseObject {
            id: &generation.id,
            object: "response",
            created_at: generation.created,
            model: generation.model(),
            status: self.status,
            incomplete_details: (self.status == "incomplete").then(|| json!({"reason": "max_output_tokens"})),
            output: &self.items.finished,
            usage: (self.status != "in_progress").then(|| usage(generation)),
            settings: &self.settings,
        })
    }

    fn take(&mut self, generation: &Generation, output: Output) {
        self.items.logprobs.extend(self.speller.chat(&output.tokens).content.iter().map(|entry| json!(entry)));
        output.parts.into_iter().for_each(|part| self.items.push(part));
        let Some(finish) = output.finish else { return };
        self.items.finish();
        self.status = match finish {
            "length" => "incomplete",
            "abort" => "cancelled",
            _ => "completed",
        };
        if let Some(mut messages) = self.history.take() {
            for item in &self.items.finished {
                request::append_item(&mut messages, item).expect("our own items are valid input");
            }
            let (response, messages) = (self.object(generation).to_string(), Value::from(messages).to_string());
            generation.service.store.insert(&generation.id, Stored { response, messages });
        }
    }

    fn send(&mut self, mut event: Value, events: &mut Events) {
        event["sequence_number"] = self.sent_events.into();
        self.sent_events += 1;
        events.typed(&event);
    }

    fn open_stream(&mut self, generation: &Generation, events: &mut Events) {
        if self.sent_events == 0 {
            for kind in ["response.created", "response.in_progress"] {
                self.send(json!({"type": kind, "response": self.object(generation)}), events);
            }
        }
    }
}

impl Dialect for Responses {
    fn whole(&mut self, generation: &Generation, mut outputs: Vec<Output>) -> Response {
        self.take(generation, outputs.remove(0));
        Json(self.object(generation)).into_response()
    }

    fn chunk(&mut self, generation: &Generation, output: Output, events: &mut Events) {
        self.open_stream(generation, events);
        self.take(generation, output);
        std::mem::take(&mut self.items.events).into_iter().for_each(|event| self.send(event, events));
    }

    fn end(&mut self, generation: &Generation, events: &mut Events) {
        self.send(json!({"type": "response.completed", "response": self.object(generation)}), events);
    }

    fn fail(&mut self, generation: &Generation, error: ApiError, events: &mut Events) {
        self.open_stream(generation, events);
        self.status = "failed";
        let mut response = self.object(generation);
        response["error"] = json!({"code": "server_error", "message": error.message});
        self.send(json!({"type": "response.failed", "response": response}), events);
    }
}
