//! Calls as their model writes them, for templates that leave that to their caller.

use serde_json::{Map, Value};

use super::{Arguments, Piece, Syntax, ToolFormat};
use crate::python_json::python_json;

#[derive(Clone, Copy)]
pub(crate) struct Call<'a> {
    pub id: &'a str,
    pub name: &'a str,
    pub arguments: &'a Map<String, Value>,
}

impl ToolFormat {
    pub(crate) fn write(&self, calls: &[Call]) -> String {
        let syntax = &self.syntaxes[0];
        let calls = Vec::from_iter(calls.iter().map(|call| syntax.write(call)));
        [syntax.open.clone(), syntax.lead.text(), calls.join(&syntax.between.text()), syntax.close.text()].concat()
    }
}

impl Syntax {
    fn write(&self, call: &Call) -> String {
        // The pattern has the rest of a numbered id.
        let id = call.id.rsplit(':').next().unwrap_or_default();
        let head = self.head.write(|hole| if *hole == Piece::Name { call.name } else { id });
        let whole = Value::Object(call.arguments.clone());
        let pairs = call.arguments.iter();
        let arguments = match &self.arguments {
            Arguments::Json => python_json(&whole),
            Arguments::InObject { .. } => python_json(&whole) + "}",
            Arguments::Delimited { .. } => write_value(&self.arguments, &whole),
            Arguments::Keywords => {
                let pairs = pairs.map(|(key, value)| format!("{key}={}", write_value(&self.arguments, value)));
                Vec::from_iter(pairs).join(", ") + ")"
            }
            Arguments::Tags { key: tag, end, is_padded } => {
                let pad = if *is_padded { "\n" } else { "" };
                let write = |(key, value): (&String, &Value)| {
                    let is_string = if value.is_string() { "true" } else { "false" };
                    let tag = tag.write(|hole| if *hole == Piece::Key { key } else { is_string });
                    format!("{tag}{pad}{}{pad}{end}", write_value(&self.arguments, value))
                };
                pairs.map(write).collect()
            }
        };
        format!("{head}{arguments}{}", self.tail.text())
    }
}

/// One argument's value.
pub(crate) fn write_value(style: &Arguments, value: &Value) -> String {
    let join = |items: Vec<String>| items.join(if *style == Arguments::Keywords { ", " } else { "," });
    match (style, value) {
        (Arguments::Tags { .. }, Value::String(text)) => text.clone(),
        (Arguments::Delimited { quote }, Value::String(text)) => format!("{quote}{text}{quote}"),
        (Arguments::Keywords, Value::Null) => "None".into(),
        (Arguments::Keywords, Value::Bool(on)) => if *on { "True" } else { "False" }.into(),
        (Arguments::Keywords | Arguments::Delimited { .. }, Value::Array(items)) => {
            format!("[{}]", join(items.iter().map(|item| write_value(style, item)).collect()))
        }
        (Arguments::Keywords | Arguments::Delimited { .. }, Value::Object(fields)) => {
            let mut fields = Vec::from_iter(fields);
            if *style != Arguments::Keywords {
                fields.sort_by_key(|field| field.0.to_lowercase());
            }
            let write = |(key, value): (&String, _)| match style {
                Arguments::Keywords => format!("{}: {}", Value::from(key.as_str()), write_value(style, value)),
                _ => format!("{key}:{}", write_value(style, value)),
            };
            format!("{{{}}}", join(fields.into_iter().map(write).collect()))
        }
        _ => python_json(value),
    }
}
