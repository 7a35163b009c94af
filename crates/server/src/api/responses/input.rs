//! The Responses API's input items, as chat messages.

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use serde_json::{Map, Value, json};
use tokenmill_service::error::{ApiError, ApiResult};

use super::tools::{INPUT, flat_name};
use crate::api::agents::unreadable;

pub type Messages = Vec<Map<String, Value>>;

/// Starts an `encrypted_content` of ours. It only lets reasoning come back through clients that keep nothing else of
/// it.
const OWN_REASONING: &str = "tokenmill:";

pub fn encode_reasoning(text: &str) -> String {
    format!("{OWN_REASONING}{}", BASE64_STANDARD.encode(text))
}

/// Its own text, or else what we encoded, or else its summary.
fn reasoning_of(item: &Value) -> String {
    let joined = |key: &str| {
        let texts = item[key].as_array().into_iter().flatten().filter_map(|part| part["text"].as_str());
        Some(String::from_iter(texts)).filter(|text| !text.is_empty())
    };
    let decoded = || {
        String::from_utf8(
            BASE64_STANDARD.decode(item["encrypted_content"].as_str()?.strip_prefix(OWN_REASONING)?).ok()?,
        )
        .ok()
    };
    joined("content").or_else(decoded).or_else(|| joined("summary")).unwrap_or_default()
}

pub fn message(role: &str, content: Value) -> Map<String, Value> {
    Map::from_iter([("role".into(), role.into()), ("content".into(), content)])
}

/// The assistant's last message if the item `joins` it, and otherwise a new one.
fn turn(messages: &mut Messages, joins: fn(&Map<String, Value>) -> bool) -> &mut Map<String, Value> {
    if !messages.last().is_some_and(|last| last["role"] == "assistant" && joins(last)) {
        messages.push(message("assistant", Value::Null));
    }
    messages.last_mut().expect("there is a turn")
}

fn result_part(part: &Value) -> Value {
    if part["type"] == "input_file" { unreadable("a file") } else { part.clone() }
}

/// The reasoning, text and calls of one turn come as separate items, and templates want them as one message.
pub fn append_item(messages: &mut Messages, item: &Value) -> ApiResult<()> {
    match item["type"].as_str().unwrap_or("message") {
        "message" => match item["role"].as_str() {
            Some("assistant") => {
                // Text after calls joins them too, so that their results still follow them.
                let content =
                    &mut turn(messages, |last| last["content"].is_null() || last.contains_key("tool_calls"))["content"];
                let parts = |content: Value| if let Value::Array(parts) = content { parts } else { vec![content] };
                *content = match content.take() {
                    Value::Null => item["content"].clone(),
                    earlier => [parts(earlier), parts(item["content"].clone())].concat().into(),
                };
            }
            Some(role) => messages.push(message(role, item["content"].clone())),
            None => return Err(ApiError::malformed("body.input", "a message needs a `role`")),
        },
        "reasoning" => drop(turn(messages, |_| false).insert("reasoning".into(), reasoning_of(item).into())),
        kind @ ("function_call" | "custom_tool_call") => {
            let arguments =
                if kind == "function_call" { item["arguments"].clone() } else { json!({INPUT: item["input"]}) };
            let function = json!({"name": flat_name(&item["namespace"], &item["name"]), "arguments": arguments});
            if let Value::Array(calls) = turn(messages, |_| true).entry("tool_calls").or_insert(json!([])) {
                calls.push(json!({"id": item["call_id"], "type": "function", "function": function}));
            }
        }
        "function_call_output" | "custom_tool_call_output" => {
            let output = &item["output"];
            let output =
                output.as_array().map_or_else(|| output.clone(), |parts| parts.iter().map(result_part).collect());
            let mut result = message("tool", output);
            result.insert("tool_call_id".into(), item["call_id"].clone());
            messages.push(result);
        }
        // It records only that another server searched. What it found is in the messages after it.
        "web_search_call" => {}
        other => {
            return Err(ApiError::invalid("input", format!("Input items of the type `{other}` are not supported.")));
        }
    }
    Ok(())
}
