//! Splits a model's output into reasoning, content and tool calls.
//!
//! One incremental parser serves streamed and plain replies, and its result does not depend on how the text is cut. A
//! call is passed on once it is whole and valid; anything else comes back as content.

mod reasoning;
#[cfg(test)]
mod tests;
pub(crate) mod tools;
pub(crate) mod xml;

pub use reasoning::{ReasoningFormat, THINK_END, THINK_START, Thinking};
pub use tools::{Tool, ToolFormat};

use self::reasoning::ReasoningSplitter;
use self::tools::CallSplitter;

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Part {
    Reasoning(String),
    Content(String),
    /// `arguments` is a JSON object.
    Call {
        name: String,
        arguments: String,
    },
}

/// Appends `part`, joined to the one before if both are the same kind of text.
pub fn append(parts: &mut Vec<Part>, part: Part) {
    match (parts.last_mut(), part) {
        (_, Part::Reasoning(text) | Part::Content(text)) if text.is_empty() => {}
        (Some(Part::Reasoning(text)), Part::Reasoning(more)) | (Some(Part::Content(text)), Part::Content(more)) => {
            *text += &more
        }
        (_, part) => parts.push(part),
    }
}

#[derive(Clone)]
pub struct OutputParser {
    reasoning: ReasoningSplitter,
    calls: Option<CallSplitter>,
}

impl OutputParser {
    /// With `tools`, calls in that format are looked for.
    pub fn new(thinking: Thinking, tools: Option<(ToolFormat, Vec<Tool>)>) -> Self {
        let ends_at_call = matches!(tools, Some((ToolFormat::Hermes | ToolFormat::Qwen3Coder, _)));
        Self {
            reasoning: ReasoningSplitter::new(thinking, ends_at_call),
            calls: tools.map(|(format, tools)| CallSplitter::new(format, tools)),
        }
    }

    /// Takes more text, the last if `end`, and returns the parts that are now certain.
    pub fn push(&mut self, text: &str, end: bool) -> Vec<Part> {
        let (reasoning, rest) = self.reasoning.push(text, end);
        let mut parts = Vec::new();
        append(&mut parts, Part::Reasoning(reasoning));
        match &mut self.calls {
            Some(calls) => calls.push(&rest, end, &mut parts),
            None => append(&mut parts, Part::Content(rest)),
        }
        parts
    }

    pub fn is_reasoning(&self) -> bool {
        self.reasoning.state == Thinking::Open
    }
}
