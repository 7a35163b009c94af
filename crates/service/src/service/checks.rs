//! Checks finished outputs against what their grammars could not enforce of a schema.

use std::collections::HashMap;
use std::sync::Arc;

use serde_json::Value;
use tokenmill_text::format::Tool;
use tokenmill_text::parse::Part;
use tokenmill_text::schema;

use crate::error::{ApiError, ApiResult, blame};

#[derive(Default)]
pub struct Checks {
    answer: Option<Arc<Value>>,
    tools: HashMap<String, Arc<Value>>,
}

/// What a choice has written that is still to be checked.
#[derive(Default)]
pub(super) struct Unchecked {
    answer: String,
    has_calls: bool,
    call: Option<Check>,
}

pub(super) struct Check {
    subject: String,
    schema: Arc<Value>,
    json: String,
}

impl Checks {
    pub fn is_empty(&self) -> bool {
        self.answer.is_none() && self.tools.is_empty()
    }

    pub(super) fn add_answer(&mut self, param: &str, schema: &Value) -> ApiResult<()> {
        if schema::unenforced(schema).is_some() {
            schema::check(schema, None)
                .map_err(|error| blame(param)(error.context(format!("`{param}` cannot be used"))))?;
            self.answer = Some(schema.clone().into());
        }
        Ok(())
    }

    pub(super) fn add_tool(&mut self, tool: Tool) {
        self.tools.insert(tool.name, tool.parameters.into());
    }

    /// Those that must pass before the client may have these parts. An output that is cut short says so, and is not
    /// `is_whole`.
    pub(super) fn due(&self, unchecked: &mut Unchecked, parts: &[Part], is_whole: bool) -> Vec<Check> {
        let mut due = Vec::new();
        for part in parts {
            match part {
                Part::Content(text) if self.answer.is_some() => unchecked.answer += text,
                Part::Call(name) => {
                    due.extend(unchecked.call.take());
                    let subject = format!("The call to `{name}`");
                    unchecked.call = self.tools.get(name).map(|schema| Check {
                        subject,
                        schema: schema.clone(),
                        json: String::new(),
                    });
                    unchecked.has_calls = true;
                }
                Part::Arguments(json) if let Some(call) = &mut unchecked.call => call.json += json,
                Part::CallEnd => due.extend(unchecked.call.take()),
                Part::Arguments(_) | Part::Content(_) | Part::Reasoning(_) => {}
            }
        }
        if is_whole {
            due.extend(unchecked.call.take());
            let json = std::mem::take(&mut unchecked.answer);
            let schema = self.answer.clone().filter(|_| !unchecked.has_calls);
            due.extend(schema.map(|schema| Check { subject: "The output".into(), schema, json }));
        }
        due
    }
}

impl Check {
    pub fn run(self) -> ApiResult<()> {
        schema::check(&self.schema, Some(&self.json)).map_err(|error| {
            let error = error.context(format!("{} does not match its schema", self.subject));
            ApiError { param: None, ..blame("")(error) }
        })
    }
}
