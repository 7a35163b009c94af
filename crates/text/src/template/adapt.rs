//! Rewrites a conversation into one that its template shows whole.
//!
//! No rewrite moves text to an earlier turn, so a longer conversation still starts as the shorter one did, and hits the
//! prefix cache.

use std::collections::{HashMap, HashSet, VecDeque};

use serde::{Deserialize, Serialize};
use serde_json::{Map, Value, json};

use super::Profile;
use super::message::{Message, ToolCall};
use crate::format::{Call, CallIds, ToolFormat, tool_formats};
use crate::python_json::python_json;
use crate::schema::for_subschemas;

/// Something that a template needs done for it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(super) enum Adaptation {
    DeveloperAsSystem,
    /// The system messages at the start become one.
    MergeSystem,
    /// That one joins the first user message.
    SystemInUser,
    /// The same, only in a conversation with tools.
    SystemInUserWithTools,
    /// A later system message joins the user message or tool result before it, or else is the user's.
    InlineSystem,
    MergeUsers,
    MergeAssistants,
    /// An empty user message goes before an assistant's greeting.
    UserFirst,
    /// The same, only in a conversation with tools.
    UserFirstWithTools,
    /// A user message joins the tool result before it.
    UserInResult,
    DropEmptyAnswers,
    /// A call that the conversation has moved on from gets a result that says so.
    AnswerOpenCalls,
    /// The assistant's messages between a call and its result join the call.
    JoinCalls,
    /// A result that follows no call is the user's.
    StrayResultsAsUser,
    ShortIds,
    /// A result has its tool's name.
    ResultNames,
    StringArguments,
    /// Calls without text have null content.
    NullContent,
    /// Each call is a message, with its result right after it.
    SplitCalls,
    /// The text beside calls joins the reasoning, is a message before them, or leads their result.
    TextInReasoning,
    TextBeforeCalls,
    TextInResult,
    /// Once an answer has followed, when the template drops all reasoning, that text is a message instead.
    AnsweredTextBeforeCalls,
    CallsAsText,
    ResultsAsUser,
    /// Each tool has a description and parameters, and so has each parameter.
    CompleteTools,
    /// A tool's null description or parameters are left out.
    DropNullFields,
    /// A parameter has one type, and the default of an `enum` is a string.
    SimpleParameters,
    /// The tools are JSON text in the variable `functions`.
    FunctionsVariable,
    /// The system message lists the tools.
    DescribeTools,
    /// A role that the template does not name is an error, since its messages would vanish.
    RefuseOtherRoles,
}

fn tagged(tag: &str, text: &str) -> String {
    format!("<{tag}>\n{text}\n</{tag}>")
}

fn as_user(tag: &str, message: &Message) -> Message {
    Message::new("user", &tagged(tag, &message.text()))
}

/// Makes one message of the assistant's that come before a result, from the first that has calls.
fn join_calls(messages: Vec<Message>) -> Vec<Message> {
    let mut joined = Vec::<Message>::new();
    for message in messages {
        if message.role == "tool" {
            let run = joined.iter().enumerate().rev().take_while(|(_, earlier)| earlier.role == "assistant");
            if let Some(first) = run.filter(|(_, earlier)| !earlier.calls.is_empty()).map(|(index, _)| index).last() {
                for later in joined.split_off(first + 1) {
                    let caller = &mut joined[first];
                    caller.append(&later.text());
                    caller.reasoning = match (caller.reasoning.take(), later.reasoning) {
                        (Some(Value::String(own)), Some(Value::String(more))) => {
                            Some(format!("{own}\n\n{more}").into())
                        }
                        (own, more) => own.or(more),
                    };
                    caller.calls.extend(later.calls);
                }
            }
        }
        joined.push(message);
    }
    joined
}

impl Profile {
    pub(super) fn needs(&self, adaptation: Adaptation) -> bool {
        self.adaptations.contains(&adaptation)
    }

    /// A model without a format of its own reads earlier calls in the commonest.
    fn call_format(&self) -> &ToolFormat {
        self.format.tools.as_ref().unwrap_or(&tool_formats()[0])
    }

    pub(super) fn adapt(&self, mut messages: Vec<Message>, tools: &mut [Value]) -> Vec<Message> {
        use Adaptation::*;
        for function in tools.iter_mut().filter_map(|tool| tool.get_mut("function")?.as_object_mut()) {
            if self.needs(DropNullFields) {
                function.retain(|_, value| !value.is_null());
            }
            if self.needs(CompleteTools) {
                complete_tool(function);
            }
        }
        if self.needs(SimpleParameters) {
            tools.iter_mut().filter_map(|tool| tool.pointer_mut("/function/parameters")).for_each(simplify);
        }
        if self.needs(DropEmptyAnswers) {
            messages.retain(|message| message.role != "assistant" || message.has_text() || !message.calls.is_empty());
        }
        for message in messages.iter_mut() {
            self.protect_content(message);
        }
        if self.needs(DeveloperAsSystem) {
            messages
                .iter_mut()
                .filter(|message| message.role == "developer")
                .for_each(|message| message.role = "system".into());
        }
        if self.needs(JoinCalls) {
            messages = join_calls(messages);
        }
        self.link_results(&mut messages);
        let later = messages.split_off(messages.iter().take_while(|message| message.role == "system").count());
        let mut adapted = self.opening(messages, tools);
        let has_tools = !tools.is_empty() || later.iter().any(|message| message.role == "tool");
        let system = adapted.pop_if(|_| self.needs(SystemInUser) || has_tools && self.needs(SystemInUserWithTools));
        let first = adapted.len();
        for message in self.rewrite_calls(later) {
            self.add(&mut adapted, message);
        }
        let greets = adapted.get(first).is_some_and(|message| message.role == "assistant");
        let needs_user = self.needs(UserFirst) || has_tools && self.needs(UserFirstWithTools);
        if greets && needs_user || system.is_some() && (greets || adapted.len() == first) {
            adapted.insert(first, Message::new("user", ""));
        }
        if let Some(system) = system {
            adapted[first].prepend(&system.text());
        }
        adapted
    }

    /// Templates take all before a closing tag for reasoning, unless the message has reasoning of its own.
    fn protect_content(&self, message: &mut Message) {
        let Some(format) = self.format.reasoning.as_ref().filter(|_| message.role == "assistant") else { return };
        let text = message.text();
        if text.contains(&format.end) && !text.trim_start().starts_with(&format.start) {
            message.reasoning.get_or_insert("".into());
        }
    }

    /// The system messages that the conversation starts with.
    fn opening(&self, mut messages: Vec<Message>, tools: &[Value]) -> Vec<Message> {
        if self.needs(Adaptation::MergeSystem) && messages.len() > 1 {
            for later in messages.split_off(1) {
                messages[0].append(&later.text());
            }
        }
        if self.needs(Adaptation::DescribeTools) && !tools.is_empty() {
            let mut last = messages.pop().unwrap_or_else(|| Message::new("system", ""));
            last.append(&self.describe(tools));
            messages.push(last);
        }
        messages
    }

    fn describe(&self, tools: &[Value]) -> String {
        let listed = Vec::from_iter(tools.iter().map(|tool| python_json(tool.get("function").unwrap_or(tool))));
        let arguments = Map::from_iter([("parameter_name".into(), "value".into())]);
        let example = self.call_format().write(&[Call { id: "0", name: "tool_name", arguments: &arguments }]);
        format!(
            "# Tools\n\nYou can call these tools:\n\n{}\n\nWrite a call exactly like this:\n\n{example}",
            listed.join("\n")
        )
    }

    /// Gives calls the ids that the model knows, and each result the id of its call.
    fn link_results(&self, messages: &mut [Message]) {
        let style = if self.needs(Adaptation::ShortIds) { CallIds::NineCharacters } else { self.call_format().ids };
        // Each call's new id and name, by its old id. Calls without ids are answered in order.
        let mut open = HashMap::<String, VecDeque<(String, String)>>::new();
        let mut count = 0;
        for message in messages {
            if !message.calls.is_empty() {
                open.remove("");
            }
            for call in &mut message.calls {
                let id = match style {
                    CallIds::Numbered => format!("functions.{}:{count}", call.name),
                    _ if call.id.is_empty() => format!("call{count:05}"),
                    CallIds::NineCharacters => short_id(&call.id),
                    CallIds::Any => call.id.clone(),
                };
                count += 1;
                let old = std::mem::replace(&mut call.id, id.clone());
                open.entry(old).or_default().push_back((id, call.name.clone()));
            }
            if message.role != "tool" {
                continue;
            }
            let old = message.call_id().unwrap_or_default().to_owned();
            let call = [&*old, ""].into_iter().find_map(|id| open.get_mut(id)?.pop_front());
            if let Some((id, name)) = call {
                message.rest.insert("tool_call_id".into(), id.into());
                if self.needs(Adaptation::ResultNames) {
                    message.rest.entry("name").or_insert(name.into());
                }
            } else if style == CallIds::NineCharacters {
                message.rest.insert("tool_call_id".into(), short_id(&old).into());
            }
        }
    }

    fn rewrite_calls(&self, messages: Vec<Message>) -> Vec<Message> {
        use Adaptation::*;
        let last_answer = messages.iter().rposition(|message| message.role == "assistant" && message.calls.is_empty());
        let mut rewritten = Vec::new();
        let mut messages = messages.into_iter().enumerate().peekable();
        while let Some((index, mut message)) = messages.next() {
            if message.calls.is_empty() {
                let is_stray = message.role == "tool" && self.needs(StrayResultsAsUser);
                rewritten.push(if is_stray { as_user("tool_response", &message) } else { message });
                continue;
            }
            // Some clients send a turn's text and its calls as two messages.
            let is_text =
                |last: &mut Message| last.role == message.role && last.calls.is_empty() && self.needs(MergeAssistants);
            if let Some(before) = rewritten.pop_if(is_text) {
                message.prepend(&before.text());
            }
            // Templates look for results right after their calls, so instructions among them go last.
            let following = std::iter::from_fn(|| {
                messages.next_if(|(_, next)| matches!(&*next.role, "tool" | "system" | "developer"))
            });
            let (mut results, instructions) =
                following.map(|(_, next)| next).partition::<Vec<_>, _>(|next| next.role == "tool");
            if self.needs(AnswerOpenCalls) && messages.peek().is_some() {
                let answered = HashSet::<_>::from_iter(results.iter().filter_map(Message::call_id));
                let open =
                    Vec::from_iter(message.calls.iter().filter(|call| !answered.contains(&*call.id)).map(no_result));
                results.extend(open);
            }
            if self.needs(CallsAsText) {
                let calls = std::mem::take(&mut message.calls);
                let calls = Vec::from_iter(calls.iter().map(|ToolCall { id, name, arguments, .. }| Call {
                    id,
                    name,
                    arguments,
                }));
                message.append(&self.call_format().write(&calls));
            } else if message.has_text() && self.needs(AnsweredTextBeforeCalls) && Some(index) < last_answer {
                rewritten.push(Message::new("assistant", &message.take_text()));
            } else if message.has_text() {
                self.move_text(&mut message, &mut results, &mut rewritten);
            }
            let further = if self.needs(SplitCalls) && !message.calls.is_empty() {
                message.calls.split_off(1)
            } else {
                Vec::new()
            };
            let order =
                HashMap::<_, _>::from_iter(further.iter().enumerate().map(|(at, call)| (call.id.clone(), at + 1)));
            let mut turns = vec![vec![message]];
            turns.extend(further.into_iter().map(|call| {
                let mut message = Message::new("assistant", "");
                message.calls.push(call);
                vec![message]
            }));
            for result in results {
                turns[result.call_id().and_then(|id| order.get(id)).copied().unwrap_or(0)].push(result);
            }
            rewritten.extend(turns.into_iter().flatten().chain(instructions));
        }
        rewritten
    }

    /// Puts the text beside calls where the template shows it.
    fn move_text(&self, message: &mut Message, results: &mut [Message], earlier: &mut Vec<Message>) {
        if self.needs(Adaptation::TextInReasoning) {
            let reasoning = message.reasoning.take();
            message.prepend(reasoning.as_ref().and_then(Value::as_str).unwrap_or_default());
            message.reasoning = Some(message.take_text().into());
        } else if let Some(result) = results.first_mut().filter(|_| self.needs(Adaptation::TextInResult)) {
            result.prepend(&tagged("assistant", &message.take_text()));
        } else if self.needs(Adaptation::TextBeforeCalls) {
            earlier.push(Message::new("assistant", &message.take_text()));
        }
    }

    /// Appends a message, or joins it to the last if the template would not show the two in a row.
    fn add(&self, messages: &mut Vec<Message>, mut message: Message) {
        use Adaptation::*;
        let is_inline = message.role == "system" && self.needs(InlineSystem);
        if is_inline || message.role == "tool" && self.needs(ResultsAsUser) {
            message = as_user(if is_inline { "system" } else { "tool_response" }, &message);
        }
        let joins = |last: &&mut Message| match (&*last.role, &*message.role) {
            ("user", "user") => is_inline || self.needs(MergeUsers),
            ("tool", "user") => is_inline || self.needs(UserInResult),
            ("assistant", "assistant") => {
                self.needs(MergeAssistants) && last.calls.is_empty() && message.calls.is_empty()
            }
            _ => false,
        };
        match messages.last_mut().filter(joins) {
            Some(last) if last.role == "tool" && !is_inline => last.append(&tagged("user", &message.text())),
            Some(last) => last.append(&message.text()),
            None => messages.push(message),
        }
    }
}

/// Nine letters and digits, the same for the same id.
fn short_id(id: &str) -> String {
    let is_short = id.len() == 9 && id.bytes().all(|byte| byte.is_ascii_alphanumeric());
    if is_short { id.into() } else { blake3::hash(id.as_bytes()).to_hex()[..9].into() }
}

fn complete_tool(function: &mut Map<String, Value>) {
    function.entry("description").or_insert("".into());
    let Some(parameters) = function.entry("parameters").or_insert(json!({"type": "object"})).as_object_mut() else {
        return;
    };
    let properties = parameters.entry("properties").or_insert(json!({})).as_object_mut();
    for property in properties.into_iter().flat_map(Map::values_mut).filter_map(Value::as_object_mut) {
        property.entry("description").or_insert("".into());
    }
}

fn no_result(call: &ToolCall) -> Message {
    let mut result = Message::new("tool", "The call was not run.");
    result.rest.extend([("tool_call_id".into(), call.id.as_str().into()), ("name".into(), call.name.as_str().into())]);
    result
}

fn simplify(schema: &mut Value) {
    let Some(keywords) = schema.as_object_mut() else { return };
    if let Some(Value::Array(types)) = keywords.get("type").cloned() {
        keywords.insert("type".into(), types.iter().find(|&name| name != "null").cloned().unwrap_or("string".into()));
        if types.contains(&"null".into()) {
            keywords.insert("nullable".into(), true.into());
        }
    }
    if keywords.contains_key("enum")
        && let Some(default) = keywords.get_mut("default").filter(|value| !value.is_string())
    {
        *default = default.to_string().into();
    }
    for_subschemas(keywords, &mut simplify);
}
