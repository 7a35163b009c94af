//! Respells the numbers of a schema that llguidance's JSON grammar would get wrong.

use serde_json::{Map, Value, json};

use super::{for_subschemas, listed};

/// Stands in for the float after zero, whose 324 digits would each be a rule.
const NEAR_ZERO: f64 = 1e-30;
/// Past it, neighbouring floats are too far apart to stand for an excluded bound.
const LARGEST_MOVED: f64 = 1e15;
/// llguidance's ranges are of 64-bit integers.
const LARGEST_IN_RANGE: u64 = 9_000_000_000_000_000_000;

pub(crate) fn respell_numbers(schema: &mut Value) {
    let Some(keywords) = schema.as_object_mut() else { return };
    for_subschemas(keywords, &mut respell_numbers);
    include_bounds(keywords);
    widen_rounded_constants(keywords);
}

/// Whether it holds an integer that llguidance, which takes constants as floats, would write as another. It
/// negates `i64::MIN` without end.
pub(super) fn is_rounded(value: &Value) -> bool {
    match value {
        Value::Number(number) => {
            number.as_i64().map_or(number.is_u64(), |whole| whole as f64 as i64 != whole || whole == i64::MIN)
        }
        Value::Array(items) => items.iter().any(is_rounded),
        Value::Object(fields) => fields.values().any(is_rounded),
        _ => false,
    }
}

/// The bound nearer to zero is allowed though excluded, if it is whole and the other is less than 1 away. The next float
/// says the same as a bound that is included.
fn include_bounds(keywords: &mut Map<String, Value>) {
    if keywords.get("type").is_some_and(|name| name == "integer") {
        return;
    }
    for (exclusive, inclusive, sign) in [("exclusiveMinimum", "minimum", 1.0), ("exclusiveMaximum", "maximum", -1.0)] {
        let magnitude = |keyword| Some(keywords.get(keyword)?.as_f64()? * sign);
        let is_affected = |limit: &f64| limit.fract() == 0.0 && (0.0..LARGEST_MOVED).contains(limit);
        let Some(limit) = magnitude(exclusive).filter(is_affected) else { continue };
        let tightest = limit.next_up().max(NEAR_ZERO).max(magnitude(inclusive).unwrap_or(0.0));
        keywords.shift_remove(exclusive);
        keywords.insert(inclusive.into(), (tightest * sign).into());
    }
}

/// Such a constant becomes the integers between the floats around it. The finished output is checked for the exact one.
fn widen_rounded_constants(keywords: &mut Map<String, Value>) {
    let around = |constant: &Value| match constant.as_i64().filter(|whole| whole.unsigned_abs() < LARGEST_IN_RANGE) {
        Some(whole) => {
            let nearest = whole as f64;
            let below = if (nearest as i64) < whole { nearest } else { nearest.next_down() };
            json!({"type": "integer", "minimum": below, "maximum": below.next_up()})
        }
        None if constant.is_number() => json!({"type": "integer"}),
        None => json!({"type": if constant.is_array() { "array" } else { "object" }}),
    };
    for keyword in ["const", "enum"] {
        let Some(given) = keywords.get(keyword).filter(|given| is_rounded(given)) else { continue };
        let constants = if keyword == "enum" { listed(given) } else { std::slice::from_ref(given) };
        let option =
            |constant: &Value| if is_rounded(constant) { around(constant) } else { json!({"const": constant}) };
        let options = Value::from_iter(constants.iter().map(option));
        keywords.shift_remove(keyword);
        if let Value::Array(all) = keywords.entry("allOf").or_insert(json!([])) {
            all.push(json!({"anyOf": options}));
        }
    }
}
