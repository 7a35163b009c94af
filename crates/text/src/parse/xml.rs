//! Qwen3-Coder's calls, whose values are bare text that the tool's schema gives a type.

use serde_json::{Map, Value};

use super::Tool;
use super::tools::{self, NoCall, Parsed};

pub const FUNCTION: &str = "<function=";
pub const FUNCTION_END: &str = "</function>";
pub const PARAMETER: &str = "<parameter=";
pub const PARAMETER_END: &str = "</parameter>";

pub(super) fn call<'a>(text: &'a str, offered: &[Tool]) -> Parsed<'a> {
    let not_yet = if FUNCTION.starts_with(text) { NoCall::Yet } else { NoCall::Invalid };
    let (function, rest) = text.strip_prefix(FUNCTION).ok_or(not_yet)?.split_once(FUNCTION_END).ok_or(NoCall::Yet)?;
    let (name, body) = function.split_once('>').ok_or(NoCall::Invalid)?;
    let schema = offered.iter().find(|tool| tool.name == name).map_or(&Value::Null, |tool| &tool.parameters);
    let mut arguments = Map::new();
    // A new parameter closes one that was left open.
    for parameter in body.split(PARAMETER).skip(1) {
        let (key, value) = parameter.split_once('>').ok_or(NoCall::Invalid)?;
        let value = value.rsplit_once(PARAMETER_END).map_or(value, |split| split.0);
        let value = value.strip_prefix('\n').unwrap_or(value);
        arguments.insert(key.to_owned(), typed(value.strip_suffix('\n').unwrap_or(value), &schema["properties"][key]));
    }
    Ok((vec![tools::call(name, &Value::Object(arguments))?], rest))
}

/// Whether values of `schema` are written bare rather than as JSON.
pub fn is_text(schema: &Value) -> bool {
    let any =
        |key: &str, test: &dyn Fn(&Value) -> bool| schema[key].as_array().is_some_and(|list| list.iter().any(test));
    schema["type"] == "string"
        || any("type", &|kind| kind == "string")
        || any("enum", &Value::is_string)
        || any("anyOf", &is_text)
        || any("oneOf", &is_text)
}

fn typed(text: &str, schema: &Value) -> Value {
    let json = match text.trim() {
        "True" => "true",
        "False" => "false",
        "None" => "null",
        other => other,
    };
    let parsed = serde_json::from_str(json).ok().filter(|_| !schema.is_null() && !is_text(schema));
    parsed.unwrap_or_else(|| text.into())
}
