//! A response's output items, and the events that tell of their growth.

use serde_json::{Value, json};
use tokenmill_text::parse::{Part, ToolFormat};

use crate::api::chat::call_id;
use crate::random_hex;

pub struct Items {
    pub finished: Vec<Value>,
    /// Events that have not been sent, without their sequence numbers.
    pub events: Vec<Value>,
    /// Those of tokens whose text is yet to come.
    pub logprobs: Vec<Value>,
    open: Option<OpenText>,
    tool_format: Option<ToolFormat>,
    wants_logprobs: bool,
}

struct OpenText {
    id: String,
    is_reasoning: bool,
    text: String,
    logprobs: Option<Vec<Value>>,
}

impl OpenText {
    fn part(&self) -> Value {
        match self.is_reasoning {
            true => json!({"type": "reasoning_text", "text": self.text}),
            false => json!({"type": "output_text", "text": self.text, "annotations": [], "logprobs": self.logprobs}),
        }
    }

    fn item(&self, content: Vec<Value>, status: &str) -> Value {
        match self.is_reasoning {
            true => json!({"id": self.id, "type": "reasoning", "summary": [], "content": content, "status": status}),
            false => json!({
                "id": self.id, "type": "message", "role": "assistant", "content": content, "status": status, "phase": null,
            }),
        }
    }

    fn event(&self, kind: &str, key: &str, value: Value) -> Value {
        json!({"type": format!("response.{kind}"), "item_id": self.id, "content_index": 0, key: value})
    }

    fn text_event(&self, stage: &str, key: &str, text: &str, logprobs: &[Value]) -> Value {
        if self.is_reasoning {
            return self.event(&format!("reasoning_text.{stage}"), key, text.into());
        }
        let mut event = self.event(&format!("output_text.{stage}"), key, text.into());
        event["logprobs"] = logprobs.into();
        event
    }
}

impl Items {
    pub fn new(tool_format: Option<ToolFormat>, wants_logprobs: bool) -> Self {
        Self { finished: Vec::new(), events: Vec::new(), logprobs: Vec::new(), open: None, tool_format, wants_logprobs }
    }

    pub fn push(&mut self, part: Part) {
        match part {
            Part::Content(text) => self.write(false, &text),
            Part::Reasoning(text) => self.write(true, &text),
            Part::Call { name, arguments } => self.call(&name, &arguments),
        }
    }

    /// An output with nothing in it is an empty message.
    pub fn finish(&mut self) {
        if self.finished.is_empty() && self.open.is_none() {
            self.write(false, "");
        }
        self.close();
    }

    fn emit(&mut self, mut event: Value) {
        event["output_index"] = self.finished.len().into();
        self.events.push(event);
    }

    fn begin(&mut self, item: Value) {
        self.close();
        self.emit(json!({"type": "response.output_item.added", "item": item}));
    }

    fn complete(&mut self, item: Value) {
        self.emit(json!({"type": "response.output_item.done", "item": item}));
        self.finished.push(item);
    }

    fn write(&mut self, is_reasoning: bool, text: &str) {
        let mut open = self.open.take_if(|open| open.is_reasoning == is_reasoning).unwrap_or_else(|| {
            let id = format!("{}_{}", if is_reasoning { "rs" } else { "msg" }, random_hex());
            let mut open = OpenText { id, is_reasoning, text: String::new(), logprobs: Some(Vec::new()) };
            self.begin(open.item(Vec::new(), "in_progress"));
            self.emit(open.event("content_part.added", "part", open.part()));
            open.logprobs.take_if(|_| !self.wants_logprobs);
            open
        });
        let logprobs = std::mem::take(&mut self.logprobs);
        self.emit(open.text_event("delta", "delta", text, &logprobs));
        open.text += text;
        open.logprobs.iter_mut().for_each(|all| all.extend_from_slice(&logprobs));
        self.open = Some(open);
    }

    fn close(&mut self) {
        let Some(open) = self.open.take() else { return };
        self.emit(open.text_event("done", "text", &open.text, open.logprobs.as_deref().unwrap_or_default()));
        self.emit(open.event("content_part.done", "part", open.part()));
        self.complete(open.item(vec![open.part()], "completed"));
    }

    fn call(&mut self, name: &str, arguments: &str) {
        let (id, call_id) = (format!("fc_{}", random_hex()), call_id(self.tool_format, "call_"));
        let item = |arguments: &str, status: &str| json!({"id": id, "type": "function_call", "call_id": call_id, "name": name, "arguments": arguments, "status": status});
        self.logprobs.clear();
        self.begin(item("", "in_progress"));
        self.emit(json!({"type": "response.function_call_arguments.delta", "item_id": id, "delta": arguments}));
        self.emit(json!({"type": "response.function_call_arguments.done", "item_id": id, "name": name, "arguments": arguments}));
        self.complete(item(arguments, "completed"));
    }
}
