//! Checks finished JSON against its whole schema.

use anyhow::{Context, Result, anyhow, bail};
use serde_json::Value;

use super::for_subschemas;
use super::relax::{ANNOTATIONS, in_common_syntax};
use crate::children::{self, Task, TaskResult};
use crate::stack::with_stack;

const STACK_BYTES: usize = 64 << 20;

/// The error names the first fault. Without `json`, it checks that the schema is valid; one that is not demands only
/// JSON.
///
/// A schema's references can make this take any time, so it runs in a child process where there are any.
pub fn check(schema: &Value, json: Option<&str>) -> Result<()> {
    if !children::is_on() {
        return with_stack(STACK_BYTES, || check_here(schema, json));
    }
    match children::run(&Task::Check { schema: schema.to_string(), json: json.map(Into::into) }, &children::CHECKS)? {
        TaskResult::Passed(_) => Ok(()),
        TaskResult::Invalid(cause) | TaskResult::Failed(cause) => bail!(cause),
        TaskResult::Exceeded(limit) => bail!("the check was given up: {limit}"),
    }
}

/// Leaves out what constrains nothing, since the validator would refuse a note of the wrong type.
fn prepare(schema: &mut Value) {
    let Some(keywords) = schema.as_object_mut() else { return };
    keywords.retain(|keyword, _| !ANNOTATIONS.contains(&keyword.as_str()));
    if let Some(Value::String(pattern)) = keywords.get_mut("pattern") {
        *pattern = in_common_syntax(pattern);
    }
    for_subschemas(keywords, &mut prepare);
}

pub(crate) fn check_here(schema: &Value, json: Option<&str>) -> Result<()> {
    let mut schema = schema.clone();
    prepare(&mut schema);
    let (validator, json) = match (jsonschema::options().should_validate_formats(true).build(&schema), json) {
        (Ok(validator), Some(json)) => (validator, json),
        (Err(error), None) => bail!("the schema is not valid: {:.300}", error.to_string()),
        (Ok(_), None) => return Ok(()),
        (Err(_), Some(json)) => return serde_json::from_str::<Value>(json).map(drop).context("it is not JSON"),
    };
    let value = serde_json::from_str(json).context("it is not JSON")?;
    validator
        .validate(&value)
        .map_err(|error| anyhow!("at `#{}`, {:.300}", error.instance_path, error.masked().to_string()))
}
