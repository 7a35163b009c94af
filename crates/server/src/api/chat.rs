//! `/v1/chat/completions`.

use std::sync::Arc;

use axum::response::Response;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use tokenmill_service::error::{ApiResult, require};
use tokenmill_service::limits::REPEATED_BYTES;
use tokenmill_service::{
    ChatJob, ChatRequest, Generation, Job, Output, RequestContext, Service, StopReason, Templating, ToolChoice,
};
use tokenmill_text::format::CallIds;
use tokenmill_text::parse::Part;

use super::call::Call;
use super::events::Events;
use super::logprobs::{ChatLogprobs, PromptLogprobs, scores_of};
use super::long;
use super::openai::{Frame, Nothing, WeightVersion, Whole, routed_experts, weight_versions};
use super::reply::{Dialect, Reply};

pub const ID_PREFIX: &str = "chatcmpl-";

#[derive(Default, Deserialize, JsonSchema)]
#[serde(default)]
pub struct ChatCompletion {
    /// Wins over `max_tokens`.
    max_completion_tokens: Option<i64>,
    logprobs: bool,
    /// Alternatives to report beside each token. -1 is all.
    top_logprobs: i64,
    /// Puts the final message before the output, if they have the same role.
    echo: bool,
    return_prompt_text: bool,
    /// The older form of `tools`. The answer then has one `function_call` at most.
    functions: Vec<Value>,
    /// The older form of `tool_choice`.
    function_call: Option<ToolChoice>,
}

pub type ChatResponse = Whole<ChatChoice, PromptFields>;

#[derive(Serialize, JsonSchema)]
pub struct PromptFields {
    #[serde(skip_serializing_if = "Option::is_none")]
    prompt_logprobs: Option<Option<PromptLogprobs>>,
    prompt_token_ids: Option<Vec<u32>>,
    prompt_text: Option<String>,
}

#[derive(Serialize, JsonSchema)]
pub struct ChatChoice {
    pub(super) index: usize,
    message: Message,
    logprobs: Option<ChatLogprobs>,
    finish_reason: Option<&'static str>,
    stop_reason: Option<StopReason>,
    token_ids: Option<Vec<u32>>,
    routed_experts: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    weight_versions: Option<Vec<WeightVersion>>,
}

#[derive(Default, Serialize, JsonSchema)]
struct Message {
    role: String,
    content: Option<String>,
    refusal: (),
    audio: (),
    function_call: Option<Function>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    tool_calls: Vec<ToolCall>,
    reasoning: Option<String>,
    /// The same as `reasoning`, for older clients.
    #[serde(skip_serializing_if = "Option::is_none")]
    reasoning_content: Option<String>,
}

#[derive(Serialize, JsonSchema)]
struct ToolCall {
    /// In streams only.
    #[serde(skip_serializing_if = "Option::is_none")]
    index: Option<usize>,
    /// In a stream, only a call's first piece has its id, type and name.
    #[serde(skip_serializing_if = "Option::is_none")]
    id: Option<String>,
    #[serde(rename = "type", skip_serializing_if = "Option::is_none")]
    kind: Option<&'static str>,
    function: Function,
}

#[derive(Serialize, JsonSchema)]
struct Function {
    #[serde(skip_serializing_if = "Option::is_none")]
    name: Option<String>,
    /// A JSON object, unless the model was cut off or went wrong in it.
    arguments: String,
}

#[derive(Serialize)]
struct DeltaChoice {
    index: usize,
    delta: Delta,
    logprobs: Option<ChatLogprobs>,
    finish_reason: Option<&'static str>,
    #[serde(skip_serializing_if = "Option::is_none")]
    stop_reason: Option<Option<StopReason>>,
    token_ids: Option<Vec<u32>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    weight_versions: Option<Vec<WeightVersion>>,
}

#[derive(Default, Serialize)]
struct Delta {
    #[serde(skip_serializing_if = "Option::is_none")]
    content: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    reasoning: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    reasoning_content: Option<String>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    tool_calls: Vec<ToolCall>,
    #[serde(skip_serializing_if = "Option::is_none")]
    function_call: Option<Function>,
}

pub(super) struct Chat {
    pub frame: Frame,
    role: String,
    echo: String,
    logprobs: bool,
    prompt_text: Option<String>,
    call_ids: CallIds,
    /// The request has `functions`.
    is_legacy: bool,
    tool_choice: Option<ToolChoice>,
    parses: bool,
    /// How many calls each choice has made.
    calls: Vec<usize>,
}

/// A model that knows only short ids gets them, so that they come back unchanged.
pub fn call_id(style: CallIds, prefix: &str) -> String {
    match style {
        CallIds::NineCharacters => std::iter::repeat_with(fastrand::alphanumeric).take(9).collect(),
        CallIds::Any | CallIds::Numbered => format!("{prefix}{}", tokenmill_service::random_hex()),
    }
}

pub fn read(call: &Call) -> ApiResult<(ChatCompletion, ChatRequest)> {
    let own: ChatCompletion = call.read()?;
    require(own.logprobs || own.top_logprobs == 0, "top_logprobs", "`top_logprobs` needs `logprobs` to be true.")?;
    let mut request = ChatRequest {
        templating: call.read()?,
        calling: call.read()?,
        sampling: call.read()?,
        structure: call.read()?,
        logprobs: call.service.alternatives("top_logprobs", own.logprobs.then_some(own.top_logprobs))?,
    };
    request.sampling.max_tokens = own.max_completion_tokens.or(request.sampling.max_tokens);
    if !own.functions.is_empty() {
        let ChatRequest { templating, calling, .. } = &mut request;
        require(templating.tools.is_empty(), "functions", "Give `tools` or the older `functions`, not both.")?;
        templating.tools =
            own.functions.iter().map(|function| json!({"type": "function", "function": function})).collect();
        calling.tool_choice = own.function_call.clone().or(calling.tool_choice.take());
        calling.parallel_tool_calls = Some(false);
    }
    Ok((own, request))
}

pub fn start(call: Call) -> ApiResult<Reply> {
    prepare(&call)?.start(&call.service).map(|(generation, chat)| Reply::new(generation, chat))
}

/// A request that has been checked, and has not begun.
pub(super) struct Prepared {
    job: Job,
    context: RequestContext,
    chat: Chat,
    /// What the reply repeats of the request.
    held_bytes: usize,
}

impl Prepared {
    pub fn start(self, service: &Arc<Service>) -> ApiResult<(Generation, Chat)> {
        let generation = self.job.start_for_client(service, self.context, 1)?;
        generation.hold(self.held_bytes);
        let calls = vec![0; generation.choices.len()];
        Ok((generation, Chat { calls, ..self.chat }))
    }
}

pub(super) fn prepare(call: &Call) -> ApiResult<Prepared> {
    let service = &call.service;
    let context = call.context_taking(ID_PREFIX, &["functions", "use_beam_search"])?;
    let mut frame = Frame::read(call, &context, ["chat.completion", "chat.completion.chunk"])?;
    let (own, request) = read(call)?;

    let Templating { messages, add_generation_prompt, continue_final_message, .. } = &request.templating;
    let last_role = messages.last().and_then(|last| last.get("role")?.as_str());
    let begins_turn = add_generation_prompt.unwrap_or(!continue_final_message);
    let role =
        last_role.filter(|_| !begins_turn).or(service.options.chat.response_role.as_deref()).unwrap_or("assistant");
    let echo =
        messages.last().filter(|_| own.echo && last_role == Some(role)).map(Templating::text_of).unwrap_or_default();
    let role = role.to_owned();
    let tool_choice = request.calling.tool_choice.clone();

    let ChatJob { mut job, prompt_text, call_ids, parses_reasoning } = request.job(service)?;
    job.search_beams(service, call.read()?)?;
    job.reports_progress = frame.progress;
    frame.counts_reasoning = parses_reasoning;
    let parses = job.expected.is_some();
    let logprobs = own.logprobs && !job.hide_reasoning;
    let repeated = echo.len().saturating_mul(if context.envelope.stream { 1 } else { job.params.n });
    REPEATED_BYTES.check("echo", repeated)?;
    let prompt_text = own.return_prompt_text.then_some(prompt_text);
    let held_bytes = repeated + prompt_text.as_ref().map_or(0, String::len);
    let is_legacy = !own.functions.is_empty();
    let chat =
        Chat { frame, role, echo, logprobs, prompt_text, call_ids, is_legacy, tool_choice, parses, calls: Vec::new() };
    Ok(Prepared { job, context, chat, held_bytes })
}

impl Chat {
    fn choice(&mut self, generation: &Generation, output: Output) -> DeltaChoice {
        let index = output.choice;
        let mut delta = Delta::default();
        let token_ids = self.frame.token_ids.then(|| output.ids());
        let weight_versions = weight_versions(&output).filter(|_| self.frame.weight_versions);
        if output.is_first && !self.echo.is_empty() {
            delta.content = Some(self.echo.clone());
        }
        for part in output.parts {
            match part {
                Part::Content(text) => *delta.content.get_or_insert_default() += &text,
                Part::Reasoning(text) => *delta.reasoning.get_or_insert_default() += &text,
                Part::Call(name) => {
                    delta.tool_calls.push(ToolCall {
                        index: generation.streams.then_some(self.calls[index]),
                        id: Some(call_id(self.call_ids, "chatcmpl-tool-")),
                        kind: Some("function"),
                        function: Function { name: Some(name), arguments: String::new() },
                    });
                    self.calls[index] += 1;
                }
                Part::Arguments(arguments) => match delta.tool_calls.last_mut() {
                    Some(call) => call.function.arguments += &arguments,
                    None => {
                        let function = Function { name: None, arguments };
                        delta.tool_calls.push(ToolCall {
                            index: Some(self.calls[index] - 1),
                            id: None,
                            kind: None,
                            function,
                        });
                    }
                },
                Part::CallEnd => {}
            }
        }
        if self.is_legacy {
            delta.function_call = delta.tool_calls.pop().map(|call| call.function);
        }
        delta.reasoning_content.clone_from(&delta.reasoning);
        if !self.parses {
            delta.content.get_or_insert_default();
        }
        // OpenAI reports a call to a function that the request named as a plain stop.
        let chose_to_call = self.calls[index] > 0
            && !output.stopped_in_call
            && self.tool_choice.as_ref().and_then(ToolChoice::name).is_none();
        let calling = if self.is_legacy { "function_call" } else { "tool_calls" };
        DeltaChoice {
            index,
            delta,
            logprobs: self.logprobs.then(|| self.frame.speller.chat(scores_of(output.tokens))),
            finish_reason: output.finish.map(|reason| if reason == "stop" && chose_to_call { calling } else { reason }),
            stop_reason: output.finish.map(|_| output.stop_reason),
            token_ids,
            weight_versions,
        }
    }

    fn prompt_fields(&self, generation: &Generation) -> PromptFields {
        let prompt = &generation.prompts[0];
        PromptFields {
            prompt_logprobs: Some(self.frame.speller.prompt(prompt))
                .filter(|found| found.is_some() || !generation.streams),
            prompt_token_ids: self.frame.token_ids.then(|| prompt.ids.clone()),
            prompt_text: self.prompt_text.clone(),
        }
    }

    pub fn whole_choices(&mut self, generation: &Generation, outputs: Vec<Output>) -> Vec<ChatChoice> {
        let is_free = !self.tool_choice.as_ref().is_some_and(ToolChoice::demands_a_call);
        let choice = |output| {
            let routed_experts = routed_experts(&output);
            let DeltaChoice { index, delta, logprobs, finish_reason, stop_reason, token_ids, weight_versions } =
                self.choice(generation, output);
            let Delta { content, reasoning, reasoning_content, tool_calls, function_call } = delta;
            let says_otherwise = reasoning.is_some() || !tool_calls.is_empty() || function_call.is_some();
            let content = content.or((!is_free || !says_otherwise).then(String::new));
            let message = Message {
                role: self.role.clone(),
                content,
                reasoning,
                reasoning_content,
                tool_calls,
                function_call,
                ..Default::default()
            };
            ChatChoice {
                index,
                message,
                logprobs,
                finish_reason,
                stop_reason: stop_reason.flatten(),
                token_ids,
                routed_experts,
                weight_versions,
            }
        };
        outputs.into_iter().map(choice).collect()
    }
}

impl Dialect for Chat {
    fn whole(&mut self, generation: &Generation, outputs: Vec<Output>) -> Response {
        let choices = self.whole_choices(generation, outputs);
        long::json(self.frame.whole(generation, choices, self.prompt_fields(generation)))
    }

    fn chunk(&mut self, generation: &Generation, output: Output, events: &mut Events) {
        if self.frame.report_progress(generation, &output, events) {
            return;
        }
        let index = output.choice;
        let finishes = output.finish.is_some();
        if output.is_first {
            let delta = json!({"role": self.role, "content": ""});
            let opening = json!({"index": index, "delta": delta, "logprobs": null, "finish_reason": null});
            self.frame.chunk(generation, (index, false), opening, self.prompt_fields(generation), events);
        }
        let choice = self.choice(generation, output);
        let Delta { content, reasoning, tool_calls, function_call, .. } = &choice.delta;
        let has_news = content.is_some() || reasoning.is_some() || !tool_calls.is_empty() || function_call.is_some();
        if has_news || finishes || self.logprobs || self.frame.token_ids {
            self.frame.chunk(generation, (index, finishes), choice, Nothing {}, events);
        }
    }

    fn end(&mut self, generation: &Generation, events: &mut Events) {
        self.frame.end(generation, events);
    }
}
