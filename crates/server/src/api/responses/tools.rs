//! The Responses API's tools, as functions: a namespace's are flattened, and a custom tool takes one string.

use std::collections::HashMap;

use serde_json::{Value, json};
use tokenmill_service::error::{ApiError, ApiResult, require};

use crate::api::agents::leave_out_hosted_tool;

/// The parameter that holds a custom tool's text.
pub const INPUT: &str = "input";

/// How the client knows a function.
#[derive(Clone, Default)]
pub struct Origin {
    pub name: String,
    pub namespace: Option<String>,
    pub is_custom: bool,
}

#[derive(Default)]
pub struct Tools {
    /// In the chat format.
    pub functions: Vec<Value>,
    /// By the name that the model uses.
    pub origins: HashMap<String, Origin>,
}

/// The name that the model uses for a tool, a call or a choice with this `name` and `namespace`.
pub fn flat_name(namespace: &Value, name: &Value) -> Value {
    match (namespace.as_str().filter(|namespace| !namespace.is_empty()), name.as_str()) {
        (Some(namespace), Some(name)) => format!("{}__{name}", namespace.trim_end_matches('_')).into(),
        _ => name.clone(),
    }
}

impl Tools {
    pub fn read(tools: &[Value]) -> ApiResult<Self> {
        let mut all = Self::default();
        for tool in tools {
            if tool["type"] == "namespace" {
                let inner = tool["tools"]
                    .as_array()
                    .ok_or_else(|| ApiError::malformed("body.tools", "a namespace needs `tools`"))?;
                inner.iter().enumerate().try_for_each(|(index, inner)| all.add(inner, tool, index == 0))?;
            } else {
                all.add(tool, &Value::Null, false)?;
            }
        }
        Ok(all)
    }

    /// A namespace is described once, in its first tool.
    fn add(&mut self, tool: &Value, namespace: &Value, is_first: bool) -> ApiResult<()> {
        let mut function = tool.as_object().cloned().unwrap_or_default();
        function.retain(|key, value| !value.is_null() && !matches!(key.as_str(), "type" | "format" | "defer_loading"));
        let mut function = Value::Object(function);
        match tool["type"].as_str() {
            Some("function") => {}
            Some("custom") => function["parameters"] = custom_parameters(&tool["format"]),
            Some(kind) => {
                leave_out_hosted_tool(kind);
                return Ok(());
            }
            None => return Err(ApiError::malformed("body.tools", "a tool needs a `type`")),
        }
        let name = tool["name"].as_str().ok_or_else(|| ApiError::malformed("body.tools", "a tool needs a `name`"))?;
        function["name"] = flat_name(&namespace["name"], &tool["name"]);
        if let Some(about) = namespace["description"].as_str().filter(|about| is_first && !about.is_empty()) {
            function["description"] = format!("{about}\n\n{}", tool["description"].as_str().unwrap_or_default()).into();
        }
        let origin = Origin {
            name: name.into(),
            namespace: namespace["name"].as_str().map(Into::into),
            is_custom: tool["type"] == "custom",
        };
        let flat = function["name"].as_str().unwrap_or_default();
        let clashes = self.origins.get(flat).is_some_and(|other| other.namespace != origin.namespace);
        require(!clashes, "tools", format!("Two tools would both be called `{flat}`; rename one."))?;
        self.origins.insert(flat.into(), origin);
        self.functions.push(json!({"type": "function", "function": function}));
        Ok(())
    }
}

/// The model is told of the format. A Lark grammar cannot be enforced inside a string that has escapes.
fn custom_parameters(format: &Value) -> Value {
    let description = match (format["syntax"].as_str(), format["definition"].as_str()) {
        (Some(syntax), Some(definition)) => {
            format!("The tool's whole input, as plain text in this {syntax} grammar:\n{definition}")
        }
        _ => "The tool's whole input, as plain text.".into(),
    };
    let input = json!({"type": "string", "description": description});
    json!({"type": "object", "properties": {INPUT: input}, "required": [INPUT], "additionalProperties": false})
}

/// A `tool_choice` with the names that the model uses, and without hosted tools.
pub fn flat_choice(mut choice: Value) -> Value {
    if let Some(Value::Array(allowed)) = choice.get_mut("tools") {
        allowed.retain(|tool| tool.get("name").is_some() || tool.get("function").is_some());
        allowed.iter_mut().for_each(|tool| *tool = flat_choice(tool.take()));
    } else if choice.get("name").is_some() {
        choice["name"] = flat_name(&choice["namespace"], &choice["name"]);
    }
    choice
}
