//! From a conversation to its prompt.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value, json};
use tokenmill_text::{ChatTemplate, ContentFormat, Conversation, TemplateFault};

use super::{Outline, Service};
use crate::error::{ApiError, ApiResult, blame, require};

/// The variables with which templates keep the reasoning of earlier turns.
const KEEP_REASONING: [(&str, bool); 5] = [
    ("preserve_thinking", true),
    ("keep_past_thinking", true),
    ("clear_thinking", false),
    ("drop_thinking", false),
    ("truncate_history_thinking", false),
];

/// What goes into the chat template.
#[derive(Clone, Default, Deserialize, JsonSchema)]
#[serde(default)]
pub struct Templating {
    /// Each has a `role` and a `content`, which is a string or a list of text parts and images.
    pub messages: Vec<Map<String, Value>>,
    /// Each is `{"type": "function", "function": {"name", "description", "parameters", "strict"}}`.
    pub tools: Vec<Value>,
    pub documents: Option<Vec<Value>>,
    /// True unless the final message is continued.
    pub add_generation_prompt: Option<bool>,
    pub continue_final_message: bool,
    pub add_special_tokens: bool,
    /// Needs `--trust-request-chat-template`.
    pub chat_template: Option<String>,
    pub chat_template_kwargs: Map<String, Value>,
    pub reasoning_effort: Option<Effort>,
    /// Settings of the image processor. They need `--trust-request-mm-kwargs`.
    pub mm_processor_kwargs: Map<String, Value>,
    /// In place of `--chat-template-content-format`, for callers in this process.
    #[serde(skip)]
    pub content_format: Option<ContentFormat>,
    /// Refuses a template that ignores the tools.
    #[serde(skip)]
    pub must_show_tools: bool,
    /// With tools, earlier reasoning stays if the template can keep it. Dropping it would change the prompt from there
    /// on, and miss the cache.
    #[serde(skip)]
    pub is_for_agent: bool,
    /// As in [`Conversation`].
    #[serde(skip)]
    pub is_verbatim: bool,
}

#[derive(Clone, Copy, PartialEq, Deserialize, Serialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum Effort {
    None,
    Minimal,
    Low,
    Medium,
    High,
    Xhigh,
    Max,
}

impl Templating {
    /// A message's text parts, on lines of their own.
    pub fn text_of(message: &Map<String, Value>) -> String {
        match message.get("content") {
            Some(Value::Array(parts)) => {
                Vec::from_iter(parts.iter().filter_map(|part| part["text"].as_str())).join("\n")
            }
            content => content.and_then(Value::as_str).unwrap_or_default().to_owned(),
        }
    }

    pub(super) fn variables(&self, service: &Service) -> Map<String, Value> {
        let keeps_reasoning = KEEP_REASONING.into_iter().filter(|_| self.is_for_agent && !self.tools.is_empty());
        let mut variables = Map::from_iter(keeps_reasoning.map(|(name, value)| (name.into(), value.into())));
        variables.extend(service.options.chat.template_variables.clone());
        if let Some(effort) = self.reasoning_effort {
            let asked = json!(effort);
            let effort = asked.as_str().and_then(|name| service.options.chat.effort_map.get(name)).unwrap_or(&asked);
            variables.insert("reasoning_effort".into(), effort.clone());
            variables.insert("enable_thinking".into(), (effort != "none").into());
        }
        variables.extend(self.chat_template_kwargs.clone());
        variables
    }

    pub fn render(mut self, service: &Service) -> ApiResult<Outline> {
        let text = service.text("messages")?;
        let options = &service.options.chat;
        let trusted = self.chat_template.is_none() || options.trust_request_template;
        require(trusted, "chat_template", "A request's own template needs --trust-request-chat-template.")?;
        let mut variables = text.special_tokens.clone();
        variables.extend(self.variables(service));
        let conversation = Conversation {
            messages: std::mem::take(&mut self.messages),
            tools: Some(std::mem::take(&mut self.tools)).filter(|tools| !tools.is_empty()),
            documents: self.documents.take(),
            must_show_tools: self.must_show_tools,
            must_show_documents: true,
            is_verbatim: self.is_verbatim,
            add_generation_prompt: self.add_generation_prompt.unwrap_or(!self.continue_final_message),
            continue_final_message: self.continue_final_message,
            variables,
        };
        let apply = |conversation| self.apply_template(service, conversation);
        Outline::of_conversation(service, conversation, (&self.mm_processor_kwargs, self.is_for_agent), apply)
    }

    fn apply_template(&self, service: &Service, conversation: Conversation) -> ApiResult<String> {
        let text = service.text("messages")?;
        let options = &service.options.chat;
        let for_tools = text.tool_template.as_ref().filter(|_| conversation.tools.is_some());
        if let Some(source) = &self.chat_template {
            let format = self.content_format.unwrap_or(options.content_format);
            return ChatTemplate::render_untrusted(source, format, conversation, &text.hints).map_err(
                |fault| match fault {
                    TemplateFault::Template(error) => blame("chat_template")(error),
                    TemplateFault::Conversation(error) => blame("messages")(error),
                },
            );
        }
        let missing =
            || ApiError::invalid("messages", "This model has no chat template; give one with --chat-template.");
        let usual = for_tools.or(text.template.as_ref()).ok_or_else(missing)?;
        if let Some(format) = self.content_format {
            let template = ChatTemplate::new(usual.source(), format).map_err(blame("chat_template"))?;
            let profile = template.probe(&text.hints).map_err(blame("chat_template"))?;
            return template.render(conversation, &profile).map_err(blame("messages"));
        }
        let chat = text.chat().map_err(blame("messages"))?;
        let profile = if for_tools.is_some() { &chat.tool_profile } else { &chat.profile };
        usual.render(conversation, profile).map_err(blame("messages"))
    }
}
