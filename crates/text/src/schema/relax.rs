//! The part of a schema that a grammar can enforce. Every value that the whole schema allows is still allowed.

use std::collections::HashMap;

use serde_json::{Map, Value, json};

use super::for_subschemas;
use super::numbers::is_rounded;
use super::patterns::{in_common_syntax, without_assertions};

/// Keywords that llguidance lacks.
const UNENFORCED: [&str; 16] = [
    "uniqueItems",
    "propertyNames",
    "contains",
    "minContains",
    "maxContains",
    "not",
    "if",
    "then",
    "else",
    "dependencies",
    "dependentRequired",
    "dependentSchemas",
    "unevaluatedItems",
    "unevaluatedProperties",
    "contentSchema",
    "$dynamicRef",
];
/// They constrain nothing, and prose is most of a schema's bytes.
pub(super) const ANNOTATIONS: [&str; 7] =
    ["description", "title", "examples", "deprecated", "contentEncoding", "contentMediaType", "$comment"];
const ENFORCED_FORMATS: [&str; 10] =
    ["date-time", "time", "date", "duration", "email", "hostname", "ipv4", "ipv6", "uuid", "uri"];
/// The standard's other formats. Any further name, such as Pydantic's `path`, is only a note.
const CHECKED_FORMATS: [&str; 7] =
    ["uri-reference", "uri-template", "iri", "iri-reference", "json-pointer", "relative-json-pointer", "regex"];

/// A grammar holds these but for rare cases: two options that overlap, a repeated key, and a leap day.
pub(crate) const APPROXIMATE: [&str; 3] = ["oneOf", "minProperties", "date"];
/// llguidance cannot count further.
const LARGEST_BOUND: f64 = (1u64 << 53) as f64;
/// Of definitions that are copied to where they are named.
const MAX_INLINED_BYTES: usize = 256 << 10;

/// A keyword of the schema that no grammar enforces, if it has any.
pub fn unenforced(schema: &Value) -> Option<&'static str> {
    relax(&mut schema.clone())
}

/// Returns a keyword that is now weaker or gone, if any is, or else one that is [`APPROXIMATE`].
pub(crate) fn relax(schema: &mut Value) -> Option<&'static str> {
    inline_key_names(schema);
    relax_part(schema)
}

fn relax_part(schema: &mut Value) -> Option<&'static str> {
    if schema["not"] == json!({}) {
        *schema = false.into();
    }
    let keywords = schema.as_object_mut()?;
    keywords.retain(|keyword, _| !ANNOTATIONS.contains(&keyword.as_str()));
    simplify_keys(keywords);
    list_null_type(keywords);
    number_exclusive_bounds(keywords);
    let mut lost = ["const", "enum"].into_iter().find(|&keyword| keywords.get(keyword).is_some_and(is_rounded));
    for keyword in UNENFORCED {
        let constrains = |value: Value| keyword != "contentSchema" && (keyword != "uniqueItems" || value == true);
        lost = lost.or(keywords.shift_remove(keyword).is_some_and(constrains).then_some(keyword));
    }
    for bound in ["minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"] {
        if keywords.get(bound).and_then(Value::as_f64).is_some_and(|limit| limit.abs() > LARGEST_BOUND) {
            lost = keywords.shift_remove(bound).map(|_| bound);
        }
    }
    // llguidance counts only keys that the schema does not list.
    let length = |value: &Value| value.as_object().map(Map::len).or(value.as_array().map(Vec::len));
    let has_optional_keys = keywords.get("properties").and_then(length).unwrap_or(0)
        > keywords.get("required").and_then(length).unwrap_or(0);
    for count in ["minProperties", "maxProperties"].into_iter().filter(|_| has_optional_keys) {
        lost = keywords.shift_remove(count).map(|_| "number of properties").or(lost);
    }
    if let Some(Value::String(pattern)) = keywords.get_mut("pattern") {
        *pattern = in_common_syntax(pattern);
    }
    if let Some(format) = keywords.get("format").and_then(Value::as_str).filter(|name| !ENFORCED_FORMATS.contains(name))
    {
        lost = lost.or(CHECKED_FORMATS.contains(&format).then_some("format"));
        keywords.shift_remove("format");
    }
    if let Some(weaker) = keywords.get("pattern").and_then(Value::as_str).and_then(without_assertions) {
        keywords.shift_remove("pattern");
        if let Value::Array(all) = keywords.entry("allOf").or_insert(json!([])) {
            all.extend(weaker.into_iter().map(|pattern| json!({"pattern": pattern})));
        }
        keywords.retain(|keyword, value| keyword != "allOf" || *value != json!([]));
        lost = Some("pattern");
    }
    let is_approximate = [
        keywords.contains_key("oneOf"),
        keywords.get("minProperties").and_then(Value::as_u64) > Some(1),
        keywords.get("format").is_some_and(|format| format == "date" || format == "date-time"),
    ];
    lost = lost.or(APPROXIMATE.into_iter().zip(is_approximate).find(|pair| pair.1).map(|pair| pair.0));
    for_subschemas(keywords, &mut |inner| {
        lost = lost.into_iter().chain(relax_part(inner)).min_by_key(|lost| APPROXIMATE.contains(lost))
    });
    lost
}

/// OpenAPI 3.0 allows null by a keyword of its own.
pub(super) fn list_null_type(keywords: &mut Map<String, Value>) {
    if keywords.get("nullable") == Some(&Value::Bool(true))
        && let Some(name) = keywords.get_mut("type").filter(|name| name.is_string() && *name != "null")
    {
        *name = json!([name.take(), "null"]);
    }
}

/// Draft 4 and OpenAPI 3.0 make a bound exclusive by a boolean beside it.
pub(super) fn number_exclusive_bounds(keywords: &mut Map<String, Value>) {
    for [exclusive, inclusive] in [["exclusiveMinimum", "minimum"], ["exclusiveMaximum", "maximum"]] {
        let Some(&Value::Bool(is_exclusive)) = keywords.get(exclusive) else { continue };
        keywords.shift_remove(exclusive);
        if is_exclusive && let Some(limit) = keywords.shift_remove(inclusive) {
            keywords.insert(exclusive.into(), limit);
        }
    }
}

/// Pydantic gives the keys of a `dict[SomeEnum, …]` by a reference, and [`simplify_keys`] needs them in place.
fn inline_key_names(root: &mut Value) {
    fn inline(schema: &mut Value, enums: &HashMap<String, (Value, usize)>, bytes_left: &mut usize) {
        let Some(keywords) = schema.as_object_mut() else { return };
        if let Some(names) = keywords.get_mut("propertyNames")
            && names.as_object().is_some_and(|names| names.len() == 1)
            && let Some((target, bytes)) = names["$ref"].as_str().and_then(|reference| enums.get(reference))
            && let Some(left) = bytes_left.checked_sub(*bytes)
        {
            *bytes_left = left;
            *names = target.clone();
        }
        for_subschemas(keywords, &mut |inner| inline(inner, enums, bytes_left));
    }
    let mut enums = HashMap::new();
    for (name, definition) in root["$defs"].as_object().into_iter().flatten() {
        if definition["enum"].is_array() {
            enums.insert(format!("#/$defs/{name}"), (definition.clone(), definition.to_string().len()));
        }
    }
    inline(root, &enums, &mut { MAX_INLINED_BYTES });
}

/// Says a record's `propertyNames` in other keywords, where it is a list of names or a pattern.
fn simplify_keys(keywords: &mut Map<String, Value>) {
    let Some(Value::Object(mut names)) = keywords.get("propertyNames").cloned() else { return };
    names.retain(|keyword, value| !(keyword == "type" && value == "string" || ANNOTATIONS.contains(&keyword.as_str())));
    let is_record = !keywords.contains_key("properties") && !keywords.contains_key("patternProperties");
    let values = keywords.get("additionalProperties").cloned().unwrap_or(json!({}));
    let each = |keys: Vec<&str>| Value::from_iter(keys.into_iter().map(|key| (key, values.clone())));
    let replacement = match Vec::from_iter(names.iter().map(|(keyword, value)| (keyword.as_str(), value)))[..] {
        [] => None,
        // Copies of a large schema would multiply with each level.
        [("enum", Value::Array(keys))] if is_record && keys.len() * values.to_string().len() < 16 << 10 => {
            Some(("properties", each(keys.iter().filter_map(Value::as_str).collect())))
        }
        [("pattern", Value::String(pattern))] if is_record && without_assertions(pattern).is_none() => {
            Some(("patternProperties", each(vec![pattern])))
        }
        _ => return,
    };
    keywords.shift_remove("propertyNames");
    if let Some((keyword, value)) = replacement {
        keywords.extend([(keyword.into(), value), ("additionalProperties".into(), false.into())]);
    }
}
