//! How models write tool calls and reasoning, as data. The parser, the grammars and the writer all read it.

mod builtin;
mod pattern;
mod response_template;
mod write;

pub use builtin::{reasoning_formats, tool_formats};
pub(crate) use pattern::{Pattern, Piece};
pub use response_template::ResponseTemplate;
use serde::{Deserialize, Serialize};
use serde_json::Value;
pub(crate) use write::{Call, write_value};

#[derive(Clone, Debug)]
pub struct Tool {
    pub name: String,
    /// A JSON schema.
    pub parameters: Value,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct ToolFormat {
    /// vLLM's names for its parser, the usual one first.
    pub names: Vec<String>,
    /// The parser reads each, and a grammar that demands a call writes the first.
    pub(crate) syntaxes: Vec<Syntax>,
    pub ids: CallIds,
    /// Whether the first syntax's opening also ends reasoning that the model left open.
    pub(crate) ends_reasoning: bool,
    pub(crate) framing: Framing,
}

/// A run of calls is `open lead CALL (between CALL)* close`, and a call is `head ARGUMENTS tail`.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct Syntax {
    pub open: String,
    pub lead: Pattern,
    pub head: Pattern,
    pub arguments: Arguments,
    pub tail: Pattern,
    pub between: Pattern,
    pub close: Pattern,
    /// Plain text can look like this syntax, so it counts only before any content, and for a tool on offer.
    pub is_bare: bool,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(crate) enum Arguments {
    #[default]
    Json,
    /// The whole call is a JSON object that starts as `head` does, and has the name under this key. Its keys may come
    /// in any order.
    InObject { name_key: String },
    /// JSON with bare keys in order of the alphabet, and with strings unescaped between two of this mark.
    Delimited { quote: String },
    /// `a=1, b="x")`, with Python's literals.
    Keywords,
    /// Each is `key VALUE end`, where a string stands bare and anything else is JSON.
    Tags {
        key: Pattern,
        end: String,
        /// A newline stands on both sides of the value.
        is_padded: bool,
    },
}

/// The ids that a model knows in its own calls.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub enum CallIds {
    #[default]
    Any,
    NineCharacters,
    /// `functions.NAME:0`, counted through the conversation.
    Numbered,
}

/// Marks around an answer, which are no part of it.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct Framing {
    /// What an answer starts with.
    pub answer: String,
    /// Dropped wherever they stand.
    pub ignored: Vec<String>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct ReasoningFormat {
    /// vLLM's names for its parser, the usual one first.
    pub names: Vec<String>,
    pub(crate) start: String,
    pub(crate) end: String,
    /// What the model writes between `end` and its answer or call.
    pub(crate) resume: String,
    /// The model thinks whether or not it writes `start`.
    pub(crate) is_expected: bool,
    /// Reasoning may start again after content.
    pub(crate) repeats: bool,
    pub(crate) framing: Framing,
}

/// Where an output stands with its reasoning.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Thinking {
    Open,
    /// It starts if the output begins with the opening tag.
    Possible,
    #[default]
    Closed,
}

impl ToolFormat {
    pub fn named(name: &str) -> Option<Self> {
        tool_formats().iter().find(|format| format.names.iter().any(|known| known == name)).cloned()
    }

    /// The format once for each of its syntaxes, with that one first.
    pub(crate) fn variants(&self) -> impl Iterator<Item = Self> {
        (0..self.syntaxes.len()).map(|first| {
            let mut format = self.clone();
            format.syntaxes[..=first].rotate_right(1);
            format
        })
    }

    /// Whether a grammar holds every call to its schema. Otherwise finished calls need a check.
    pub fn is_enforced_exactly(&self) -> bool {
        let is_json = |syntax: &Syntax| matches!(syntax.arguments, Arguments::Json | Arguments::InObject { .. });
        self.syntaxes.iter().all(|syntax| is_json(syntax) && !syntax.is_bare)
    }

    /// The marks with which calls may open.
    pub fn openings(&self) -> impl Iterator<Item = &str> {
        self.syntaxes.iter().map(|syntax| syntax.open.as_str())
    }

    /// The mark of a call at which reasoning ends.
    pub fn end_of_reasoning(&self) -> Option<&str> {
        self.ends_reasoning.then(|| self.syntaxes[0].open.as_str())
    }
}

impl Syntax {
    /// Each run of fixed text in it.
    pub fn words(&self) -> Vec<&str> {
        let mut words = vec![self.open.as_str()];
        words.extend(
            [&self.lead, &self.head, &self.tail, &self.between, &self.close].into_iter().flat_map(Pattern::words),
        );
        match &self.arguments {
            Arguments::Delimited { quote } => words.push(quote),
            Arguments::Tags { key, end, .. } => words.extend(key.words().chain([end.as_str()])),
            Arguments::Json | Arguments::InObject { .. } | Arguments::Keywords => {}
        }
        words
    }
}

impl ReasoningFormat {
    pub fn named(name: &str) -> Option<Self> {
        reasoning_formats().iter().find(|format| format.names.iter().any(|known| known == name)).cloned()
    }

    /// The format whose marks a template holds. That does not prove that the model thinks.
    pub fn detect(template: &str) -> Option<Self> {
        let is_shown = |format: &&Self| template.contains(if format.repeats { &format.start } else { &format.end });
        reasoning_formats().iter().find(is_shown).cloned()
    }

    /// How the output after a rendered `prompt` begins. `enabled` is the template's `enable_thinking`.
    pub fn after(&self, prompt: &str, enabled: Option<bool>) -> Thinking {
        match prompt.trim_end() {
            prompt if prompt.ends_with(self.start.trim_end()) => Thinking::Open,
            prompt if prompt.ends_with(&self.end) || enabled == Some(false) => Thinking::Closed,
            _ if self.is_expected => Thinking::Open,
            _ => Thinking::Possible,
        }
    }

    /// Where the output stands when it continues a message with this text.
    pub fn within(&self, text: &str) -> Thinking {
        if text.rfind(&self.start) > text.rfind(&self.end) { Thinking::Open } else { Thinking::Closed }
    }

    /// All that stands between reasoning and what follows it.
    pub fn closing(&self) -> String {
        format!("{}{}", self.end, self.resume)
    }
}

/// All the marks that a model's output may hold.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct OutputFormat {
    pub tools: Option<ToolFormat>,
    pub reasoning: Option<ReasoningFormat>,
}

impl OutputFormat {
    fn framings(&self) -> impl Iterator<Item = &Framing> {
        self.tools.iter().map(|tools| &tools.framing).chain(self.reasoning.iter().map(|reasoning| &reasoning.framing))
    }

    pub(crate) fn answer_start(&self) -> &str {
        self.framings().map(|framing| framing.answer.as_str()).find(|start| !start.is_empty()).unwrap_or_default()
    }

    pub(crate) fn ignored(&self) -> impl Iterator<Item = &str> {
        self.framings().flat_map(|framing| &framing.ignored).map(String::as_str)
    }

    /// For an output that does not start a turn.
    pub fn drop_framing(&mut self) {
        if let Some(tools) = &mut self.tools {
            tools.framing = Framing::default();
        }
        if let Some(reasoning) = &mut self.reasoning {
            reasoning.framing = Framing::default();
        }
    }

    /// Whether even a plain answer has marks to be taken out.
    pub fn frames_answers(&self) -> bool {
        self.framings().any(|framing| *framing != Framing::default())
    }

    /// Text that the parser must see, even where special tokens spell it.
    pub fn marks(&self) -> Vec<&str> {
        let calls = self.tools.iter().flat_map(|tools| &tools.syntaxes).flat_map(Syntax::words);
        let reasoning = self.reasoning.iter().flat_map(|format| [&*format.start, &format.end, &format.resume]);
        calls.chain(reasoning).chain(self.ignored()).chain([self.answer_start()]).collect()
    }
}
