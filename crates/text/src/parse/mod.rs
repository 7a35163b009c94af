//! Splits a model's output into reasoning, content and tool calls, as it is written.
//!
//! The parser is ordinary recursive descent, made `async` so that it can wait for more text at any character. It never
//! sees where the text was cut, so a stream and a whole reply cannot differ.

mod calls;
mod reader;
mod tags;
#[cfg(test)]
mod tests;
mod text;
mod values;

use std::pin::Pin;
use std::sync::{Arc, Mutex};
use std::task::{Context, Waker};

use self::reader::{Exchange, Reader};
use crate::format::{OutputFormat, Thinking, Tool};
use crate::lock;

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Part {
    Reasoning(String),
    Content(String),
    /// A call starts, to the tool of this name.
    Call(String),
    /// More of that call's JSON object.
    Arguments(String),
    /// The object is whole. A call that is cut off or goes wrong has no end, and its arguments are never valid JSON.
    CallEnd,
}

/// Appends `part`, joined to the one before if both are the same kind of text.
pub fn append(parts: &mut Vec<Part>, part: Part) {
    match (parts.last_mut(), part) {
        (_, Part::Reasoning(text) | Part::Content(text) | Part::Arguments(text)) if text.is_empty() => {}
        (Some(Part::Reasoning(text)), Part::Reasoning(more))
        | (Some(Part::Content(text)), Part::Content(more))
        | (Some(Part::Arguments(text)), Part::Arguments(more)) => *text += &more,
        (_, part) => parts.push(part),
    }
}

/// What one request's outputs may hold.
#[derive(Clone, Debug, Default)]
pub struct Expected {
    pub format: Arc<OutputFormat>,
    pub thinking: Thinking,
    /// With none, no calls are looked for.
    pub tools: Arc<[Tool]>,
}

pub struct OutputParser {
    exchange: Arc<Mutex<Exchange>>,
    /// `None` once the output has ended. The lock is never taken: it only makes the future `Sync`.
    task: Mutex<Option<Pin<Box<dyn Future<Output = ()> + Send>>>>,
}

impl OutputParser {
    pub fn new(expected: Expected) -> Self {
        let is_reasoning = expected.thinking == Thinking::Open;
        let exchange = Arc::new(Mutex::new(Exchange { is_reasoning, ..Exchange::default() }));
        let mut reader = Reader::new(exchange.clone());
        let task = async move {
            text::output(&mut reader, &expected).await;
            reader.hand_over();
        };
        Self { exchange, task: Mutex::new(Some(Box::pin(task))) }
    }

    /// Takes more text, the last if `end`, and returns the parts that are now certain.
    pub fn push(&mut self, text: &str, end: bool) -> Vec<Part> {
        lock(&self.exchange).add(text, end);
        let task = self.task.get_mut().expect("it is never locked");
        task.take_if(|task| task.as_mut().poll(&mut Context::from_waker(Waker::noop())).is_ready());
        std::mem::take(&mut lock(&self.exchange).parts)
    }

    pub fn is_reasoning(&self) -> bool {
        lock(&self.exchange).is_reasoning
    }
}
