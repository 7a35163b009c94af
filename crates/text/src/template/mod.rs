//! Chat templates, rendered as Transformers renders them.

mod adapt;
mod bounds;
mod builtins;
mod detect;
mod isolation;
mod lists;
mod message;
mod probe;
mod python;

use std::collections::HashSet;
use std::path::Path;
use std::sync::LazyLock;

use anyhow::{Context, Result, anyhow, bail, ensure};
pub(crate) use isolation::perform;
pub use isolation::{ChatTemplate, TemplateFault};
pub use message::INVALID_ARGUMENTS;
use minijinja::syntax::SyntaxConfig;
use minijinja::{AutoEscape, Environment};
pub use probe::{Hints, Parser, Profile};
use regex::Regex;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};
use tokenmill_common::files::{is_there, read_optional_json, read_text};

use self::adapt::Adaptation;
use self::message::{ContentForm, Message};
use crate::JsonStats;
use crate::python_json::python_json;

const NAME: &str = "chat_template";
/// As in `set tools = tools | default([])`, which minijinja does not count as reading the variable.
static SELF_ASSIGNMENT: LazyLock<Regex> = LazyLock::new(|| {
    Regex::new(r"\bset\s+(tools|documents)\s*=[^%]*?\b(tools|documents)\b").expect("the pattern is valid")
});
/// Marks where a message that is to be continued ends. Its space shows whether the template trims.
const CONTINUE_HERE: &str = "\u{F8FF}continue\u{F8FF} ";

/// Tags that only mark text for training.
static GENERATION_TAG: LazyLock<Regex> = LazyLock::new(|| {
    Regex::new(r"(\{%[-+]?\s*)(?:(end)generation|generation)(\s*[-+]?%\})").expect("the pattern is valid")
});
/// A loop over a message's content, or an index into it.
static READS_PARTS: LazyLock<Regex> = LazyLock::new(|| {
    Regex::new(r#"\bfor\s+\w+\s+in\s+[\w.\[\]'"]*content['"\]]*[\s|%-]|(?:\.content|content['"]\])\[\s*[0-9]+\s*\]"#)
        .expect("the pattern is valid")
});

/// What a template gets as a message's content.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum ContentFormat {
    /// Parts if the template reads parts, and otherwise a string.
    #[default]
    Auto,
    /// Text parts are joined by newlines.
    String,
    /// A string becomes one text part.
    Parts,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Conversation {
    /// In OpenAI's chat format.
    pub messages: Vec<Map<String, Value>>,
    pub tools: Option<Vec<Value>>,
    pub documents: Option<Vec<Value>>,
    /// Refuses a template that would keep the tools or the documents from the model.
    #[serde(default)]
    pub must_show_tools: bool,
    #[serde(default)]
    pub must_show_documents: bool,
    /// For a template that is not for chats, and leaves messages out by design. It gets them as they are.
    #[serde(default)]
    pub is_verbatim: bool,
    pub add_generation_prompt: bool,
    pub continue_final_message: bool,
    /// Further variables for the template.
    pub variables: Map<String, Value>,
}

pub(crate) struct Compiled {
    environment: Environment<'static>,
    /// The variables that it takes from outside.
    reads: HashSet<String>,
    source: String,
    format: ContentFormat,
    /// What the format or the source suggests.
    content_form: ContentForm,
}

/// The default template and the one for tools, from wherever a model's folder keeps them.
pub(crate) fn sources(folder: &Path, tokenizer_config: &Map<String, Value>) -> Result<[Option<String>; 2]> {
    let read =
        |name: &str| Some(folder.join(name)).filter(|path| is_there(path)).map(|path| read_text(&path)).transpose();
    if let Some(source) = read("chat_template.jinja")? {
        return Ok([Some(source), read("additional_chat_templates/tool_use.jinja")?]);
    }
    let processor = read_optional_json(&folder.join("chat_template.json"))?;
    let found =
        [tokenizer_config, &processor].into_iter().find_map(|config| config.get(NAME).filter(|value| !value.is_null()));
    Ok(["default", "tool_use"].map(|name| named_source(found?, name)))
}

/// `templates` is one, or a list of several with their names.
fn named_source(templates: &Value, name: &str) -> Option<String> {
    let source = match templates {
        Value::Array(named) => &named.iter().find(|entry| entry["name"] == name)?["template"],
        single => Some(single).filter(|_| name == "default")?,
    };
    source.as_str().map(str::to_owned)
}

/// The template in what an operator gave, which may be one of Transformers' JSON files.
pub fn given_template(text: String) -> Result<String> {
    let mut source = text;
    if source.trim_start().strip_prefix('{').is_some_and(|rest| rest.trim_start().starts_with('"'))
        && source.contains(&format!("\"{NAME}\""))
    {
        let config: Value = serde_json::from_str(&source).context("it is not valid JSON")?;
        ensure!(
            named_source(&config[NAME], "tool_use").is_none(),
            "it has a second template, for tools; name its folder with --tokenizer"
        );
        source = named_source(&config[NAME], "default").context("its `chat_template` has no default")?;
    }
    let has_tags = source.contains("{{") || source.contains("{%");
    ensure!(has_tags && source.contains("messages"), "it never shows `messages`, so every chat would get one prompt");
    Ok(source)
}

impl Compiled {
    pub fn new(source: &str, format: ContentFormat) -> Result<Self> {
        let mut environment = Environment::new();
        environment.set_syntax(SyntaxConfig::builder().trim_blocks(true).lstrip_blocks(true).build()?);
        environment.set_auto_escape_callback(|_| AutoEscape::None);
        builtins::install(&mut environment);
        environment.set_unknown_method_callback(python::call_method);
        environment.add_filter("tojson", python::tojson);
        environment.add_function("strftime_now", python::strftime_now);
        environment.add_function("raise_exception", |message: String| Err::<(), _>(python::failure(message)));

        if source.contains(".append(") {
            lists::install(&mut environment);
        }

        // Jinja reads every kind of line ending as a newline.
        let source = source.replace("\r\n", "\n").replace('\r', "\n");
        let neutral = |tag: &regex::Captures| {
            format!("{}{}{}", &tag[1], if tag.get(2).is_some() { "endif" } else { "if true" }, &tag[3])
        };
        let compiled = environment.add_template_owned(NAME, GENERATION_TAG.replace_all(&source, neutral).into_owned());
        compiled.map_err(|error| anyhow!("the chat template is not valid: {error}"))?;

        let takes_parts =
            format == ContentFormat::Parts || (format == ContentFormat::Auto && READS_PARTS.is_match(&source));
        let tests_for_strings = source.contains("is string") || source.contains("is not string");
        let mut reads = environment.get_template(NAME)?.undeclared_variables(false);
        reads
            .extend(SELF_ASSIGNMENT.captures_iter(&source).filter(|set| set[1] == set[2]).map(|set| set[1].to_owned()));
        let content_form = match takes_parts {
            false => ContentForm::String,
            true if format == ContentFormat::Auto && tests_for_strings => ContentForm::AsGiven,
            true => ContentForm::Parts,
        };
        Ok(Self { environment, reads, source, format, content_form })
    }

    /// Whether the source has this as a string.
    fn names(&self, role: &str) -> bool {
        ['"', '\''].iter().any(|quote| self.source.contains(&format!("{quote}{role}{quote}")))
    }

    pub fn render(&self, mut conversation: Conversation, profile: &Profile) -> Result<String> {
        ensure!(!conversation.messages.is_empty(), "`messages` must have at least one message");
        let unadapted = Profile::default();
        let profile = if conversation.is_verbatim { &unadapted } else { profile };
        let continues = conversation.continue_final_message;
        ensure!(
            !(continues && conversation.add_generation_prompt),
            "`continue_final_message` needs `add_generation_prompt` to be false"
        );
        let messages = self.messages(&mut conversation, profile)?;
        let mut variables = conversation.variables;
        variables.insert("messages".into(), messages);
        if profile.needs(Adaptation::FunctionsVariable) {
            let functions =
                conversation.tools.iter().flatten().map(|tool| tool.get("function").unwrap_or(tool).clone());
            variables.entry("functions").or_insert(python_json(&functions.collect()).into());
            variables.entry("datetime").or_insert(python::strftime_now("%b %d %Y")?.into());
        }
        let shows_tools = profile.needs(Adaptation::FunctionsVariable) || profile.needs(Adaptation::DescribeTools);
        variables.insert("add_generation_prompt".into(), conversation.add_generation_prompt.into());
        for (name, list, must_show) in [
            ("tools", conversation.tools, conversation.must_show_tools && !shows_tools),
            ("documents", conversation.documents, conversation.must_show_documents),
        ] {
            ensure!(
                !must_show || list.as_ref().is_none_or(Vec::is_empty) || self.reads.contains(name),
                "the chat template ignores `{name}`, so the model would never see them; \
                 give one that shows them with --chat-template"
            );
            let slot = variables.entry(name).or_insert(Value::Null);
            *slot = list.map_or_else(|| slot.take(), Value::Array);
        }
        let rendered = bounds::render(&self.environment, NAME, &variables.into());
        let rendered = rendered.map_err(|error| anyhow!("the chat template failed: {error}"))?;
        if !continues {
            return Ok(rendered);
        }
        let end = rendered
            .rfind(CONTINUE_HERE.trim_end())
            .context("the chat template drops the message that is to be continued")?;
        Ok(if rendered[end..].starts_with(CONTINUE_HERE) { &rendered[..end] } else { rendered[..end].trim_end() }
            .to_owned())
    }

    /// Turns messages as clients send them into those that the template expects.
    fn messages(&self, conversation: &mut Conversation, profile: &Profile) -> Result<Value> {
        let mut arguments = JsonStats::default();
        let mut known_roles = HashSet::from(["system", "developer", "user", "assistant", "tool"].map(String::from));
        let mut read = |fields| {
            let message = Message::read(fields, &mut arguments)?;
            let role = &message.role;
            if profile.needs(Adaptation::RefuseOtherRoles) && known_roles.insert(role.clone()) {
                ensure!(
                    self.names(role),
                    "the chat template has no role `{role:.100}`, so the model would never see this message"
                );
            }
            Ok(message)
        };
        let given = std::mem::take(&mut conversation.messages).into_iter().enumerate();
        let messages = given.map(|(index, fields)| read(fields).with_context(|| format!("in messages[{index}]")));
        let mut messages: Vec<Message> = messages.collect::<Result<_>>()?;
        if conversation.continue_final_message {
            let last_text =
                messages.last_mut().and_then(|last| last.parts.last_mut()).filter(|part| part["type"] == "text");
            let last_text = last_text.and_then(|part| part.get_mut("text"));
            let Some(Value::String(text)) = last_text else { bail!("the final message has no text to continue") };
            *text += CONTINUE_HERE;
        }
        let write = |message: Message| {
            let is_null = profile.needs(Adaptation::NullContent) && !message.calls.is_empty() && !message.has_text();
            let form = profile.content_forms.get(&message.role).copied().unwrap_or(self.content_form);
            let mut fields = message.into_json(form, profile.needs(Adaptation::StringArguments));
            if is_null {
                fields["content"] = Value::Null;
            }
            Value::Object(fields)
        };
        Ok(profile
            .adapt(messages, conversation.tools.as_deref_mut().unwrap_or_default())
            .into_iter()
            .map(write)
            .collect())
    }
}
