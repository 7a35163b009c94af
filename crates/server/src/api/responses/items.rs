//! A response's output items, and the events that tell of their growth.

use std::collections::HashMap;

use serde::Serialize;
use serde_json::{Value, json};
use tokenmill_engine::Scores;
use tokenmill_service::random_hex;
use tokenmill_text::format::CallIds;
use tokenmill_text::parse::Part;

use super::calls::OpenCall;
use super::input::encode_reasoning;
use super::tools::Origin;
use crate::api::chat::call_id;
use crate::api::logprobs::{ChatLogprob, Speller};
use crate::api::long::Lazy;

type Logprobs = Lazy<ChatLogprob>;

#[derive(Clone, Serialize)]
#[serde(tag = "type", rename_all = "snake_case")]
pub enum Content {
    ReasoningText { text: String },
    OutputText { text: String, annotations: [(); 0], logprobs: Option<Logprobs> },
}

#[derive(Clone, Serialize)]
pub struct Item {
    #[serde(flatten)]
    fields: Value,
    #[serde(skip_serializing_if = "Option::is_none")]
    content: Option<Vec<Content>>,
}

#[derive(Serialize)]
pub struct Event<C = Payload> {
    #[serde(flatten)]
    pub fields: Value,
    #[serde(flatten)]
    pub payload: Option<C>,
}

/// An event's field that may hold logprobs, which take too much memory as a [`Value`].
#[derive(Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Payload {
    Logprobs(Logprobs),
    Part(Content),
    Item(Item),
}

pub struct Items {
    pub finished: Vec<Item>,
    /// Events that have not been sent, without their sequence numbers.
    pub events: Vec<Event>,
    open: Option<OpenText>,
    call: Option<OpenCall>,
    speller: Speller,
    style: Style,
}

/// What the request decides about the items.
pub struct Style {
    pub call_ids: CallIds,
    pub origins: HashMap<String, Origin>,
    pub wants_logprobs: bool,
    pub encodes_reasoning: bool,
}

struct OpenText {
    id: String,
    is_reasoning: bool,
    text: String,
    scores: Vec<Scores>,
}

impl Item {
    /// As a later request would send it back.
    pub fn as_input(&self) -> Value {
        let mut item = self.clone();
        for content in item.content.iter_mut().flatten() {
            if let Content::OutputText { logprobs, .. } = content {
                *logprobs = None;
            }
        }
        json!(item)
    }
}

impl OpenText {
    fn part(&self, logprobs: Option<Logprobs>) -> Content {
        match self.is_reasoning {
            true => Content::ReasoningText { text: self.text.clone() },
            false => Content::OutputText { text: self.text.clone(), annotations: [], logprobs },
        }
    }

    fn item(&self, content: Vec<Content>, status: &str) -> Item {
        let fields = match self.is_reasoning {
            true => json!({"id": self.id, "type": "reasoning", "summary": [], "status": status}),
            false => json!({"id": self.id, "type": "message", "role": "assistant", "status": status, "phase": null}),
        };
        Item { fields, content: Some(content) }
    }

    fn fields(&self, kind: &str) -> Value {
        json!({"type": format!("response.{kind}"), "item_id": self.id, "content_index": 0})
    }

    fn part_event(&self, stage: &str, part: Content) -> Event {
        Event { fields: self.fields(&format!("content_part.{stage}")), payload: Some(Payload::Part(part)) }
    }

    fn text_event(&self, stage: &str, key: &str, text: &str, logprobs: Logprobs) -> Event {
        let kind = if self.is_reasoning { "reasoning_text" } else { "output_text" };
        let mut fields = self.fields(&format!("{kind}.{stage}"));
        fields[key] = text.into();
        Event { fields, payload: (!self.is_reasoning).then_some(Payload::Logprobs(logprobs)) }
    }
}

impl Items {
    pub fn new(speller: Speller, style: Style) -> Self {
        Self { finished: Vec::new(), events: Vec::new(), open: None, call: None, speller, style }
    }

    /// Only content has `scores`.
    pub fn push(&mut self, part: Part, scores: Vec<Scores>) {
        match part {
            Part::Content(text) => self.write(false, &text, scores),
            Part::Reasoning(text) => self.write(true, &text, scores),
            Part::Call(name) => self.begin_call(name),
            Part::Arguments(json) => {
                if let Some(fields) = self.call.as_mut().and_then(|call| call.push(&json)) {
                    self.emit(Event { fields, payload: None });
                }
            }
            Part::CallEnd => self.close_call("completed"),
        }
    }

    /// An output with nothing in it is an empty message. `status` is the last item's, as are the `scores` of the final
    /// tokens, which wrote no text.
    pub fn finish(&mut self, status: &str, scores: Vec<Scores>) {
        self.close_call("incomplete");
        if self.finished.is_empty() && self.open.is_none() {
            self.write(false, "", Vec::new());
        }
        if let Some(open) = &mut self.open {
            open.scores.extend(scores);
        }
        self.close(status);
    }

    fn logprobs(&self, scores: Vec<Scores>) -> Logprobs {
        self.speller.chat(scores).content
    }

    fn emit(&mut self, mut event: Event) {
        event.fields["output_index"] = self.finished.len().into();
        self.events.push(event);
    }

    fn begin(&mut self, item: Item) {
        self.close_call("incomplete");
        self.close("completed");
        self.emit(Event { fields: json!({"type": "response.output_item.added"}), payload: Some(Payload::Item(item)) });
    }

    fn complete(&mut self, item: Item) {
        let payload = Some(Payload::Item(item.clone()));
        self.emit(Event { fields: json!({"type": "response.output_item.done"}), payload });
        self.finished.push(item);
    }

    fn write(&mut self, is_reasoning: bool, text: &str, scores: Vec<Scores>) {
        let mut open = self.open.take_if(|open| open.is_reasoning == is_reasoning).unwrap_or_else(|| {
            let id = format!("{}_{}", if is_reasoning { "rs" } else { "msg" }, random_hex());
            let open = OpenText { id, is_reasoning, text: String::new(), scores: Vec::new() };
            self.begin(open.item(Vec::new(), "in_progress"));
            self.emit(open.part_event("added", open.part(Some(self.logprobs(Vec::new())))));
            open
        });
        open.text += text;
        open.scores.extend_from_slice(&scores);
        self.emit(open.text_event("delta", "delta", text, self.logprobs(scores)));
        self.open = Some(open);
    }

    fn close(&mut self, status: &str) {
        let Some(mut open) = self.open.take() else { return };
        let logprobs = self.logprobs(std::mem::take(&mut open.scores));
        let part = open.part(self.style.wants_logprobs.then(|| logprobs.clone()));
        self.emit(open.text_event("done", "text", &open.text, logprobs));
        self.emit(open.part_event("done", part.clone()));
        let mut item = open.item(vec![part], status);
        if open.is_reasoning && self.style.encodes_reasoning {
            item.fields["encrypted_content"] = encode_reasoning(&open.text).into();
        }
        self.complete(item);
    }

    fn begin_call(&mut self, name: String) {
        let origin = self.style.origins.get(&name).cloned().unwrap_or(Origin { name, ..Origin::default() });
        let call = OpenCall::new(origin, call_id(self.style.call_ids, "call_"));
        self.begin(Item { fields: call.item("in_progress"), content: None });
        self.call = Some(call);
    }

    fn close_call(&mut self, status: &str) {
        let Some(call) = self.call.take() else { return };
        self.emit(Event { fields: call.done(), payload: None });
        self.complete(Item { fields: call.item(status), content: None });
    }
}
