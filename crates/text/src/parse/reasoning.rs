//! `<think>…</think>` at the start of an output.

use super::tools::CALL_START;
use crate::detokenizer::overlap;

pub const THINK_START: &str = "<think>";
pub const THINK_END: &str = "</think>";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ReasoningFormat {
    /// vLLM's `qwen3` and `deepseek_r1`: the model is known to think, whether or not it writes the opening tag.
    Expected,
    /// Found in a template, which does not prove that the model thinks. Only an opening tag starts reasoning.
    Detected,
}

/// Where an output stands with its reasoning.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Thinking {
    Open,
    /// It starts if the output begins with the opening tag.
    Possible,
    Closed,
}

impl Thinking {
    /// Where the output stands when it continues a message with this content.
    pub fn within(content: Option<&serde_json::Value>) -> Self {
        let text = content.map(ToString::to_string).unwrap_or_default();
        if text.rfind(THINK_START) > text.rfind(THINK_END) { Self::Open } else { Self::Closed }
    }
}

impl ReasoningFormat {
    pub fn detect(template: &str) -> Option<Self> {
        template.contains(THINK_END).then_some(Self::Detected)
    }

    /// How the output after a rendered `prompt` begins. `enabled` is the template's `enable_thinking`.
    pub fn after(self, prompt: &str, enabled: Option<bool>) -> Thinking {
        match prompt.trim_end() {
            prompt if prompt.ends_with(THINK_START) => Thinking::Open,
            prompt if prompt.ends_with(THINK_END) || enabled == Some(false) => Thinking::Closed,
            _ if self == Self::Expected => Thinking::Open,
            _ => Thinking::Possible,
        }
    }
}

#[derive(Clone)]
pub(super) struct ReasoningSplitter {
    pub state: Thinking,
    /// An opening tag may still come.
    at_start: bool,
    ends_at_call: bool,
    held: String,
}

impl ReasoningSplitter {
    pub fn new(state: Thinking, ends_at_call: bool) -> Self {
        Self { state, at_start: state != Thinking::Closed, ends_at_call, held: String::new() }
    }

    /// The reasoning and the text after it that are now certain.
    pub fn push(&mut self, text: &str, end: bool) -> (String, String) {
        self.held += text;
        if self.at_start {
            let start = self.held.trim_start();
            if let Some(rest) = start.strip_prefix(THINK_START) {
                (self.held, self.state) = (rest.to_owned(), Thinking::Open);
            } else if THINK_START.starts_with(start) && !end {
                return Default::default();
            } else if self.state == Thinking::Possible {
                self.state = Thinking::Closed;
            }
            self.at_start = false;
        }
        if self.state == Thinking::Closed {
            return (String::new(), std::mem::take(&mut self.held));
        }
        let markers = &[THINK_END, CALL_START][..1 + usize::from(self.ends_at_call)];
        if let Some(at) = markers.iter().filter_map(|marker| self.held.find(marker)).min() {
            self.state = Thinking::Closed;
            let rest = self.held.split_off(at);
            return (std::mem::take(&mut self.held), rest.strip_prefix(THINK_END).unwrap_or(&rest).to_owned());
        }
        let keep = if end { 0 } else { markers.iter().map(|marker| overlap(&self.held, marker)).max().unwrap_or(0) };
        (self.held.drain(..self.held.len() - keep).collect(), String::new())
    }
}
