//! Checks finished JSON against its whole schema.

use anyhow::{Context, Result, anyhow, bail};
use fraction::BigFraction;
use jsonschema::paths::{LazyLocation, Location};
use jsonschema::{Draft, Keyword, ValidationError};
use serde_json::{Number, Value, json};

use super::patterns::in_common_syntax;
use super::relax::{ANNOTATIONS, list_null_type, number_exclusive_bounds};
use super::{escape_references, for_all_subschemas};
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

/// What [`prepare`] knows and learns of a schema's draft.
struct Dialect {
    is_draft_4: bool,
    /// Whether some `items` is a list, as before draft 2020-12.
    has_item_lists: bool,
}

/// Respells what a grammar takes and the validator would refuse or misjudge.
fn prepare(schema: &mut Value, dialect: &mut Dialect) {
    let Some(keywords) = schema.as_object_mut() else { return };
    keywords
        .retain(|keyword, value| !(ANNOTATIONS.contains(&&**keyword) || keyword == "required" && value.is_boolean()));
    if let Some(Value::String(pattern)) = keywords.get_mut("pattern") {
        *pattern = in_common_syntax(pattern);
    }
    if !dialect.is_draft_4 {
        number_exclusive_bounds(keywords);
    }
    // The validator compares a `const` as a float, and an `enum` exactly.
    if let Some(Value::Number(constant)) = keywords.get("const").cloned() {
        keywords.entry("enum").or_insert(json!([constant]));
    }
    list_null_type(keywords);
    dialect.has_item_lists |= keywords.get("items").is_some_and(Value::is_array);
    for_all_subschemas(keywords, &mut |inner| prepare(inner, dialect));
}

/// `multipleOf` in decimals. The validator's own divides floats, by which 19.99 is no multiple of 0.01.
struct MultipleOf {
    step: Value,
    location: Location,
}

/// The shortest decimal that reads back as this number.
fn as_fraction(number: &Number) -> Option<BigFraction> {
    let digits = if number.is_f64() { number.as_f64()?.to_string() } else { number.to_string() };
    digits.parse().ok()
}

impl Keyword for MultipleOf {
    fn is_valid(&self, instance: &Value) -> bool {
        let [value, step] = [instance, &self.step].map(|value| value.as_number().and_then(as_fraction));
        value.zip(step).is_none_or(|(value, step)| (value / step).denom() == Some(&1u8.into()))
    }

    fn validate<'i>(&self, instance: &'i Value, place: &LazyLocation) -> Result<(), ValidationError<'i>> {
        if self.is_valid(instance) {
            return Ok(());
        }
        let message = format!("value is not a multiple of {}", self.step);
        Err(ValidationError::custom(self.location.clone(), place.into(), instance, message))
    }
}

#[expect(clippy::result_large_err, reason = "the validator's own type")]
pub(crate) fn check_here(schema: &Value, json: Option<&str>) -> Result<()> {
    let named_draft = schema["$schema"].as_str();
    let is_draft_4 = named_draft.is_some_and(|draft| draft.contains("draft-04"));
    let mut dialect = Dialect { is_draft_4, has_item_lists: false };
    let mut schema = schema.clone();
    prepare(&mut schema, &mut dialect);
    escape_references(&mut schema);
    let mut options = jsonschema::options()
        .should_validate_formats(true)
        .with_keyword("multipleOf", |_, step, location| Ok(Box::new(MultipleOf { step: step.clone(), location })));
    if dialect.has_item_lists && named_draft.is_none() {
        options = options.with_draft(Draft::Draft201909);
    }
    let (validator, json) = match (options.build(&schema), json) {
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
