//! The part of a schema that a grammar can enforce. Every value that the whole schema allows is still allowed.

use serde_json::{Map, Value, json};

use super::for_subschemas;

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

/// A keyword of the schema that no grammar enforces, if it has any.
pub fn unenforced(schema: &Value) -> Option<&'static str> {
    relax(&mut schema.clone())
}

/// Returns a keyword that is now weaker or gone, if any is, or else one that is [`APPROXIMATE`].
pub(crate) fn relax(schema: &mut Value) -> Option<&'static str> {
    if schema["not"] == json!({}) {
        *schema = false.into();
    }
    let keywords = schema.as_object_mut()?;
    keywords.retain(|keyword, _| !ANNOTATIONS.contains(&keyword.as_str()));
    simplify_keys(keywords);
    let mut lost = None;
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
        lost = lost.into_iter().chain(relax(inner)).min_by_key(|lost| APPROXIMATE.contains(lost))
    });
    lost
}

/// Respells two idioms of JavaScript that Rust's regular expressions lack.
pub(super) fn in_common_syntax(pattern: &str) -> String {
    pattern.replace("[^]", r"[\s\S]").replace(r"[^\0]", r"[^\x00]")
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

/// For a regular expression with look-around, word boundaries or back-references: plain ones that each of its matches
/// also matches.
fn without_assertions(pattern: &str) -> Option<Vec<String>> {
    let (mut kept, mut others) = (String::new(), Vec::new());
    let (mut depth, mut is_in_class, mut has_choice) = (0, false, false);
    // The depth and the place of the look-around that is being left out.
    let mut skipped: Option<(i32, usize)> = None;
    let mut letters = pattern.char_indices();
    while let Some((at, letter)) = letters.next() {
        let mut text = &pattern[at..at + letter.len_utf8()];
        match letter {
            '\\' => match letters.next() {
                Some((_, '1'..='9' | 'k')) if !is_in_class => return Some(Vec::new()),
                Some((_, 'b' | 'B')) if !is_in_class => text = "",
                next => text = &pattern[at..at + 1 + next.map_or(0, |next| next.1.len_utf8())],
            },
            '[' | ']' => is_in_class = letter == '[',
            '(' if !is_in_class => {
                let looks_around = ["(?=", "(?!", "(?<=", "(?<!"].iter().any(|start| pattern[at..].starts_with(start));
                skipped = skipped.or(looks_around.then_some((depth, at)));
                depth += 1;
            }
            ')' if !is_in_class => {
                depth -= 1;
                if let Some((_, start)) = skipped.take_if(|skipped| skipped.0 == depth) {
                    // A look-ahead from the start is one more pattern to match.
                    let ahead = pattern[start..at].strip_prefix("(?=").filter(|_| kept == "^");
                    others.extend(ahead.map(|ahead| format!("^(?:{ahead})")));
                    text = "";
                }
            }
            '|' if !is_in_class && depth == 0 => has_choice = true,
            _ => {}
        }
        kept += if skipped.is_none() { text } else { "" };
    }
    if kept == pattern || skipped.is_some() {
        return None;
    }
    others.retain(|other| !has_choice && regex_syntax::parse(other).is_ok() && !other.contains("\\b"));
    Some([kept].into_iter().chain(others).collect())
}
