//! Checks finished JSON against its whole schema.

use anyhow::{Context, Result, anyhow, bail};
use serde_json::Value;

use crate::children::{self, Task, TaskResult};
use crate::stack::with_stack;

const STACK_BYTES: usize = 64 << 20;

/// The error names the first fault. Without `json`, it only checks that the schema can be used.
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

pub(crate) fn check_here(schema: &Value, json: Option<&str>) -> Result<()> {
    let validator = jsonschema::options().should_validate_formats(true).build(schema);
    let validator = validator.map_err(|error| anyhow!("the schema is not valid: {:.300}", error.to_string()))?;
    let Some(json) = json else { return Ok(()) };
    let value = serde_json::from_str(json).context("it is not JSON")?;
    validator
        .validate(&value)
        .map_err(|error| anyhow!("at `#{}`, {:.300}", error.instance_path, error.masked().to_string()))
}
