//! The output item of a call that is being written.

use serde_json::{Value, json};

use super::tools::{INPUT, Origin};

pub struct OpenCall {
    id: String,
    call_id: String,
    origin: Origin,
    arguments: String,
    /// How much of `arguments` a custom tool's events have covered, or `None` after the end of its input.
    sent: Option<usize>,
    input: Option<String>,
}

impl OpenCall {
    pub fn new(origin: Origin, call_id: String) -> Self {
        let id = format!("{}_{}", if origin.is_custom { "ctc" } else { "fc" }, tokenmill_service::random_hex());
        Self { id, call_id, origin, arguments: String::new(), sent: Some(0), input: None }
    }

    /// Its key for what the model wrote, and its events' type.
    fn keys(&self) -> (&'static str, &'static str) {
        match self.origin.is_custom {
            true => ("input", "response.custom_tool_call_input"),
            false => ("arguments", "response.function_call_arguments"),
        }
    }

    /// A custom tool gets the string that its events have told of, or all that the model wrote if that has none.
    fn written(&self) -> String {
        self.input.clone().unwrap_or_else(|| self.arguments.clone())
    }

    pub fn item(&self, status: &str) -> Value {
        let Origin { name, namespace, is_custom } = &self.origin;
        let kind = if *is_custom { "custom_tool_call" } else { "function_call" };
        let mut item = json!({"id": self.id, "type": kind, "call_id": self.call_id, "name": name});
        if let Some(namespace) = namespace {
            item["namespace"] = namespace.as_str().into();
        }
        item[self.keys().0] = self.written().into();
        item["status"] = status.into();
        item
    }

    /// Takes more of the arguments, and gives the event that tells of them.
    pub fn push(&mut self, json: &str) -> Option<Value> {
        self.arguments += json;
        let delta = if self.origin.is_custom { self.new_input()? } else { json.to_owned() };
        Some(json!({"type": format!("{}.delta", self.keys().1), "item_id": self.id, "delta": delta}))
    }

    /// The parser writes JSON in one style, and never cuts an escape in two.
    fn new_input(&mut self) -> Option<String> {
        let start = format!("{{\"{INPUT}\": \"");
        let from = self.sent.filter(|_| self.arguments.starts_with(&start))?.max(start.len());
        let quoted = format!("\"{}\"", &self.arguments[from..]);
        let mut strings = serde_json::Deserializer::from_str(&quoted).into_iter::<String>();
        let text = strings.next()?.ok()?;
        self.sent = (strings.byte_offset() == quoted.len()).then_some(self.arguments.len());
        *self.input.get_or_insert_default() += &text;
        Some(text).filter(|text| !text.is_empty())
    }

    pub fn done(&self) -> Value {
        let (key, kind) = self.keys();
        json!({"type": format!("{kind}.done"), "item_id": self.id, "name": self.origin.name, key: self.written()})
    }
}
