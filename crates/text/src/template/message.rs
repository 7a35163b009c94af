//! One form for messages, whichever API and client they come from.

use anyhow::{Context, Result, bail};
use serde_json::{Map, Value, json};

use crate::JsonStats;
use crate::python_json::python_json;

/// Clients and templates each use one of these for a message's reasoning.
const REASONING_KEYS: [&str; 3] = ["reasoning", "reasoning_content", "thinking"];
/// Holds arguments that are no JSON object, as in Anthropic's API.
pub const INVALID_ARGUMENTS: &str = "INVALID_JSON";

#[derive(Clone, Default)]
pub(super) struct Message {
    pub role: String,
    /// Text parts, with any further keys that they have. An image's part has the text that stands for it in a string.
    pub parts: Vec<Value>,
    /// Whether the client sent the content as a list.
    pub is_list: bool,
    pub reasoning: Option<Value>,
    pub calls: Vec<ToolCall>,
    /// Its other keys, such as `name` and `tool_call_id`.
    pub rest: Map<String, Value>,
}

#[derive(Clone)]
pub(super) struct ToolCall {
    pub id: String,
    pub name: String,
    pub arguments: Map<String, Value>,
    /// The call as it was sent, for its other keys and their order.
    given: Value,
}

/// What a template gets as content.
#[derive(Clone, Copy, Debug, PartialEq, serde::Serialize, serde::Deserialize)]
pub(super) enum ContentForm {
    AsGiven,
    String,
    Parts,
    OnePart,
}

pub(super) fn text_part(text: &str) -> Value {
    json!({"type": "text", "text": text})
}

impl Message {
    pub fn new(role: &str, text: &str) -> Self {
        Self { role: role.into(), parts: vec![text_part(text)], ..Self::default() }
    }

    /// `stats` bounds the arguments of all calls so far.
    pub fn read(mut rest: Map<String, Value>, stats: &mut JsonStats) -> Result<Self> {
        rest.retain(|_, value| !value.is_null());
        let Some(Value::String(mut role)) = rest.shift_remove("role") else { bail!("`role` must be a string") };
        let (parts, is_list) = match rest.shift_remove("content").unwrap_or("".into()) {
            Value::String(text) => (vec![text_part(&text)], false),
            Value::Array(parts) => (parts.into_iter().map(read_part).collect::<Result<_>>()?, true),
            _ => bail!("`content` must be a string or a list of parts"),
        };
        let Value::Array(mut calls) = rest.shift_remove("tool_calls").unwrap_or(json!([])) else {
            bail!("`tool_calls` must be a list")
        };
        // OpenAI's older API has one call in a message, and a role for its result.
        calls.extend(rest.shift_remove("function_call").map(|function| json!({"function": function})));
        if role == "function" {
            role = "tool".into();
        }
        let calls = calls.into_iter().map(|call| ToolCall::read(call, stats)).collect::<Result<_>>()?;
        let reasoning = REASONING_KEYS.map(|key| rest.shift_remove(key)).into_iter().flatten().next();
        Ok(Self { role, parts, is_list, reasoning, calls, rest })
    }

    /// Its parts, on lines of their own.
    pub fn text(&self) -> String {
        Vec::from_iter(self.parts.iter().filter_map(|part| part["text"].as_str())).join("\n")
    }

    pub fn has_text(&self) -> bool {
        self.parts.iter().any(|part| part["text"] != "")
    }

    pub fn take_text(&mut self) -> String {
        let text = self.text();
        (self.parts, self.is_list) = (vec![text_part("")], false);
        text
    }

    /// Adds a paragraph.
    pub fn append(&mut self, text: &str) {
        let gap = if self.has_text() && !text.is_empty() { "\n\n" } else { "" };
        match self.parts.last_mut().filter(|part| part["type"] == "text").map(|part| &mut part["text"]) {
            Some(Value::String(last)) => last.extend([gap, text]),
            _ => self.parts.push(text_part(&format!("{gap}{text}"))),
        }
    }

    pub fn prepend(&mut self, text: &str) {
        let own = self.take_text();
        self.append(text);
        self.append(&own);
    }

    /// The id of the call that it answers.
    pub fn call_id(&self) -> Option<&str> {
        self.rest.get("tool_call_id")?.as_str()
    }

    /// As templates expect it. `has_string_arguments` gives each call's arguments as JSON text.
    pub fn into_json(self, form: ContentForm, has_string_arguments: bool) -> Map<String, Value> {
        let content = match form {
            ContentForm::AsGiven if self.is_list => Value::Array(self.parts),
            ContentForm::Parts => Value::Array(self.parts),
            ContentForm::AsGiven | ContentForm::String => self.text().into(),
            ContentForm::OnePart => json!([text_part(&self.text())]),
        };
        let mut message = Map::from_iter([("role".into(), self.role.into()), ("content".into(), content)]);
        message.extend(self.rest);
        if let Some(reasoning) = self.reasoning {
            message.extend(REASONING_KEYS.map(|key| (key.to_owned(), reasoning.clone())));
        }
        if !self.calls.is_empty() {
            let calls = self.calls.into_iter().map(|call| call.into_json(has_string_arguments));
            message.insert("tool_calls".into(), calls.collect());
        }
        message
    }
}

impl ToolCall {
    fn read(mut given: Value, stats: &mut JsonStats) -> Result<Self> {
        let function =
            given.get_mut("function").and_then(Value::as_object_mut).context("a tool call needs a `function`")?;
        let name = function.get("name").and_then(Value::as_str).context("a tool call needs a `name`")?.to_owned();
        let mut arguments = function.get_mut("arguments").map(Value::take).unwrap_or_default();
        if let Value::String(text) = &arguments {
            stats.add(text.as_bytes()).context("in the arguments of the tool calls so far")?;
            arguments =
                if text.trim().is_empty() { Value::Null } else { serde_json::from_str(text).unwrap_or(arguments) };
        }
        let arguments = match arguments {
            Value::Object(fields) => fields,
            Value::Null => Map::new(),
            other => Map::from_iter([(INVALID_ARGUMENTS.into(), other)]),
        };
        Ok(Self { id: given["id"].as_str().unwrap_or_default().into(), name, arguments, given })
    }

    fn into_json(self, has_string_arguments: bool) -> Value {
        let Self { id, arguments, mut given, .. } = self;
        let arguments = Value::Object(arguments);
        given["function"]["arguments"] = if has_string_arguments { python_json(&arguments).into() } else { arguments };
        given["type"] = "function".into();
        if !id.is_empty() {
            given["id"] = id.into();
        }
        given
    }
}

fn read_part(mut part: Value) -> Result<Value> {
    if let Value::String(text) = &part {
        return Ok(text_part(text));
    }
    let kind = part.get("type").and_then(Value::as_str).context("each part of `content` needs a `type`")?;
    let key = match kind {
        "text" | "input_text" | "output_text" => "text",
        "refusal" => "refusal",
        "image" if part["text"].is_string() => return Ok(part),
        other => {
            bail!("`{other}` content is not supported: this server takes text and images, and no video, audio or files")
        }
    };
    let text = part[key].as_str().with_context(|| format!("a `{kind}` part needs a string `{key}`"))?.to_owned();
    (part["type"], part["text"]) = ("text".into(), text.into());
    Ok(part)
}
