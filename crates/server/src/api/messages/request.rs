//! Anthropic's requests, as chat requests.

use std::collections::HashMap;

use schemars::JsonSchema;
use serde::Deserialize;
use serde_json::{Map, Value, json};
use tokenmill_service::error::{ApiError, ApiResult, require};
use tokenmill_service::{
    Calling, ChatRequest, Effort, ResponseFormat, Sampling, Strings, Structure, Templating, ToolChoice,
};

use crate::api::agents::{leave_out_hosted_tool, text_part, unreadable};

/// Starts a line that is meant for Anthropic's servers. It differs in each request, and would defeat the prefix cache.
const BILLING_HEADER: &str = "x-anthropic-billing-header:";
/// Starts text that Claude Code adds to a turn by itself.
const REMINDER: &str = "<system-reminder>";
/// Start the types of the tools that a client runs. Only Anthropic's models know their schemas by heart.
const CLIENT_TOOLS: [&str; 5] = ["custom", "bash_", "text_editor_", "memory_", "computer_"];

#[derive(Deserialize, JsonSchema)]
pub struct MessagesRequest {
    /// A final message from the assistant is continued.
    messages: Vec<Message>,
    /// A string, or text blocks.
    system: Option<Value>,
    #[serde(default)]
    stop_sequences: Vec<String>,
    #[serde(default)]
    tools: Vec<Tool>,
    tool_choice: Option<Choice>,
    thinking: Option<Thinking>,
    #[serde(default)]
    output_config: OutputConfig,
    /// The older spelling of `output_config.format`.
    output_format: Option<ResponseFormat>,
    #[serde(default)]
    chat_template_kwargs: Map<String, Value>,
    #[serde(default)]
    mm_processor_kwargs: Map<String, Value>,
}

#[derive(Deserialize, JsonSchema)]
struct Message {
    role: String,
    /// A string, or blocks of the types `text`, `image`, `thinking`, `tool_use` and `tool_result`.
    content: Value,
}

#[derive(Deserialize, JsonSchema)]
struct Tool {
    /// A tool that Anthropic would run is left out. One that the client runs needs its `input_schema`.
    #[serde(rename = "type")]
    kind: Option<String>,
    #[serde(default)]
    name: String,
    description: Option<String>,
    input_schema: Option<Value>,
    /// They join the description.
    #[serde(default)]
    input_examples: Vec<Value>,
    /// Keeps it out of the prompt until a tool's result refers to it.
    #[serde(default)]
    defer_loading: bool,
    #[serde(default)]
    strict: bool,
}

#[derive(Deserialize, JsonSchema)]
struct Choice {
    #[serde(rename = "type")]
    kind: ChoiceKind,
    #[serde(default)]
    name: String,
    #[serde(default)]
    disable_parallel_tool_use: bool,
}

#[derive(Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
enum ChoiceKind {
    Auto,
    Any,
    None,
    Tool,
}

#[derive(Deserialize, JsonSchema)]
struct Thinking {
    #[serde(rename = "type")]
    kind: ThinkingKind,
    budget_tokens: Option<i64>,
}

#[derive(PartialEq, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
enum ThinkingKind {
    Enabled,
    Disabled,
    Adaptive,
}

#[derive(Default, Deserialize, JsonSchema)]
struct OutputConfig {
    effort: Option<Effort>,
    format: Option<ResponseFormat>,
}

impl MessagesRequest {
    pub fn into_chat(self, mut sampling: Sampling) -> ApiResult<ChatRequest> {
        require(sampling.n.unwrap_or(1) == 1, "n", "This route gives one sample.")?;
        let continues = self.messages.last().is_some_and(|last| last.role == "assistant");
        let (hosted, own): (Vec<_>, Vec<_>) = self.tools.into_iter().partition(|tool| tool.hosted_type().is_some());
        hosted.iter().filter_map(Tool::hosted_type).for_each(leave_out_hosted_tool);
        // The hosted search is left out, so the tools that it would have found must all be listed.
        let can_search = !hosted.iter().filter_map(Tool::hosted_type).any(|kind| kind.starts_with("tool_search"));
        let (deferred, listed) = own.into_iter().partition::<Vec<_>, _>(|tool| tool.defer_loading && can_search);
        let [deferred, listed] =
            [deferred, listed].map(|tools| tools.into_iter().map(Tool::into_chat).collect::<ApiResult<Vec<_>>>());
        let deferred = deferred?;
        let listed = listed?;

        let mut messages = Vec::new();
        let mut unseen = deferred.iter().filter_map(|tool| Some((tool["function"]["name"].as_str()?, tool))).collect();
        let system =
            self.system.and_then(without_billing_header).map(|content| Message { role: "system".into(), content });
        for message in system.into_iter().chain(self.messages) {
            message.append_to(&mut messages, &mut unseen)?;
        }
        let mut variables = self.chat_template_kwargs;
        if let Some(thinking) = &self.thinking {
            variables.entry("enable_thinking").or_insert((thinking.kind != ThinkingKind::Disabled).into());
        }
        if !self.stop_sequences.is_empty() {
            sampling.stop = Some(Strings::Many(self.stop_sequences));
        }
        let templating = Templating {
            messages,
            tools: listed,
            continue_final_message: continues,
            chat_template_kwargs: variables,
            reasoning_effort: self.output_config.effort,
            mm_processor_kwargs: self.mm_processor_kwargs,
            is_for_agent: true,
            ..Default::default()
        };
        let calling = Calling {
            parallel_tool_calls: self.tool_choice.as_ref().map(|choice| !choice.disable_parallel_tool_use),
            tool_choice: self.tool_choice.map(|choice| match choice.kind {
                ChoiceKind::Auto => ToolChoice::Auto,
                ChoiceKind::Any => ToolChoice::Required,
                ChoiceKind::None => ToolChoice::None,
                ChoiceKind::Tool => ToolChoice::named(choice.name),
            }),
            include_reasoning: None,
            deferred_tools: deferred,
            thinking_token_budget: self.thinking.and_then(|thinking| thinking.budget_tokens),
        };
        let structure = Structure::of_format(self.output_config.format.or(self.output_format));
        Ok(ChatRequest { templating, calling, sampling, structure, logprobs: None })
    }
}

/// `None` if nothing else is left.
fn without_billing_header(mut system: Value) -> Option<Value> {
    let strip = |text: &mut Value| {
        let Some(header) = text.as_str().filter(|text| text.starts_with(BILLING_HEADER)) else { return true };
        *text = header.split_once('\n').map_or("", |(_, rest)| rest).into();
        *text != ""
    };
    let has_text = match &mut system {
        Value::Array(blocks) => {
            blocks.retain_mut(|block| block.get_mut("text").is_none_or(strip));
            !blocks.is_empty()
        }
        text => strip(text),
    };
    has_text.then_some(system)
}

impl Tool {
    fn hosted_type(&self) -> Option<&str> {
        let is_clients = |kind: &str| CLIENT_TOOLS.iter().any(|start| kind.starts_with(start));
        self.kind.as_deref().filter(|&kind| !is_clients(kind) && self.input_schema.is_none())
    }

    fn into_chat(self) -> ApiResult<Value> {
        let schema = self.input_schema.filter(|_| !self.name.is_empty());
        let cause = "a tool needs a `name` and an `input_schema`, also one whose type Anthropic defines";
        let schema = schema.ok_or_else(|| ApiError::malformed("body.tools", cause))?;
        let mut function = json!({"name": self.name});
        let examples = self.input_examples.iter().map(|example| format!("Example input: {example}"));
        let lines = Vec::from_iter(self.description.into_iter().chain(examples));
        if !lines.is_empty() {
            function["description"] = lines.join("\n").into();
        }
        function["parameters"] = schema;
        if self.strict {
            function["strict"] = true.into();
        }
        Ok(json!({"type": "function", "function": function}))
    }
}

/// The deferred tools that no result has referred to yet, by name.
type Unseen<'a> = HashMap<&'a str, &'a Value>;

/// A deferred tool is defined where it is first referred to, which leaves the prompt before it as it was.
fn result_part(block: Value, unseen: &mut Unseen) -> Value {
    match block["type"].as_str() {
        Some("document") => as_text(&block).unwrap_or_else(|| unreadable("a document")),
        Some("tool_reference") => {
            let name = block["tool_name"].as_str().unwrap_or_default();
            let definition = unseen.remove(name).map(|tool| format!(": {}", tool["function"]));
            text_part(format!("You can now call the tool `{name}`{}", definition.unwrap_or_default()))
        }
        _ => as_text(&block).unwrap_or(block),
    }
}

/// A block that is not a text block, and holds only text.
fn as_text(block: &Value) -> Option<Value> {
    let kind = block["type"].as_str()?;
    if kind == "document" {
        let source = &block["source"];
        let texts = match (source["type"].as_str()?, &source["content"]) {
            ("text", _) => vec![source["data"].as_str()?],
            ("content", Value::Array(parts)) => {
                parts.iter().map(|part| part["text"].as_str()).collect::<Option<_>>()?
            }
            ("content", text) => vec![text.as_str()?],
            _ => return None,
        };
        let heading = ["title", "context"].into_iter().filter_map(|key| block[key].as_str());
        return Some(text_part(Vec::from_iter(heading.chain(texts)).join("\n")));
    }
    // A hosted tool's work, in a conversation that began on another server.
    let is_record =
        matches!(kind, "search_result" | "server_tool_use" | "mcp_tool_use") || kind.ends_with("_tool_result");
    is_record.then(|| text_part(block.to_string()))
}

impl Message {
    /// Each tool result becomes a message of its own, before the rest.
    fn append_to(self, messages: &mut Vec<Map<String, Value>>, unseen: &mut Unseen) -> ApiResult<()> {
        let mut push = |message| messages.extend(if let Value::Object(fields) = message { Some(fields) } else { None });
        let Value::Array(blocks) = self.content else {
            push(json!({"role": self.role, "content": self.content}));
            return Ok(());
        };
        let mut parts = Vec::new();
        let mut calls = Vec::new();
        let mut results = Vec::new();
        let mut reasoning = None;
        for mut block in blocks {
            match block["type"].as_str() {
                Some("thinking") => {
                    *reasoning.get_or_insert(String::new()) += block["thinking"].as_str().unwrap_or_default()
                }
                Some("redacted_thinking") => {}
                Some("tool_use") => {
                    let function = json!({"name": block["name"], "arguments": block["input"]});
                    calls.push(json!({"id": block["id"], "type": "function", "function": function}));
                }
                Some("tool_result") => {
                    let mut content = match block["content"].take() {
                        Value::Array(blocks) => blocks.into_iter().map(|block| result_part(block, unseen)).collect(),
                        Value::String(text) => vec![text_part(text)],
                        Value::Null => Vec::new(),
                        _ => {
                            return Err(ApiError::malformed(
                                "body.messages",
                                "a tool's result is a string or a list of blocks",
                            ));
                        }
                    };
                    // No template has a place of its own for this.
                    if block["is_error"] == true {
                        content.insert(0, text_part("The call failed."));
                    }
                    results.push((block["tool_use_id"].take(), content));
                }
                // The template refuses by name what is neither text nor an image.
                Some(_) => parts.push(as_text(&block).unwrap_or(block)),
                None => return Err(ApiError::malformed("body.messages", "each block of `content` needs a `type`")),
            }
        }
        // Templates take a user's message for a new question, and drop the reasoning before it from the prompt and so
        // from the cache.
        let is_reminder =
            |part: &Value| part["text"].as_str().is_some_and(|text| text.trim_start().starts_with(REMINDER));
        if let Some((_, content)) = results.last_mut().filter(|_| parts.iter().all(is_reminder)) {
            content.append(&mut parts);
        }
        let has_results = !results.is_empty();
        for (id, content) in results {
            push(json!({"role": "tool", "tool_call_id": id, "content": content}));
        }
        if !has_results || !parts.is_empty() || !calls.is_empty() {
            push(json!({"role": self.role, "content": parts, "tool_calls": calls, "reasoning": reasoning}));
        }
        Ok(())
    }
}
