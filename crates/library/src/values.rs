//! The kinds of value that flags take.

use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use clap::builder::{PathBufValueParser, TypedValueParser};
use serde_json::{Map, Value};
use tokenmill_common::files::expand_home;
use tokenmill_engine::MaxModelLen;

pub type Object = Map<String, Value>;

pub fn local_path() -> impl TypedValueParser<Value = PathBuf> {
    PathBufValueParser::new().map(expand_home)
}

/// `32k` is 32,000 and `32K` is 32,768. Only the lower-case suffixes take decimals.
pub fn size(text: &str) -> Result<usize> {
    let text = text.trim().replace('_', "");
    let power = |suffixes: &str| Some(suffixes.find(text.chars().last()?)? as u32 + 1);
    let digits = text.trim_end_matches(|c| "kmgtKMGT".contains(c));
    let advice = "expected a whole number, or a size such as 32k (32,000) or 32K (32,768)";
    ensure!(text.len() - digits.len() <= 1, advice);
    if let Some(power) = power("KMGT") {
        return digits.parse::<usize>().ok().and_then(|count| count.checked_mul(1024usize.pow(power))).context(advice);
    }
    let number: f64 = format!("{digits}e{}", 3 * power("kmgt").unwrap_or(0)).parse().context(advice)?;
    ensure!(number.fract() == 0.0 && (0.0..2f64.powi(53)).contains(&number), advice);
    Ok(number as usize)
}

pub fn context_length(text: &str) -> Result<MaxModelLen> {
    if ["auto", "-1"].contains(&text) { Ok(MaxModelLen::Auto) } else { size(text).map(MaxModelLen::Exactly) }
}

/// -1 is no limit.
pub fn limit(text: &str) -> Result<usize> {
    if text == "-1" { Ok(usize::MAX) } else { size(text) }
}

pub fn seconds(text: &str) -> Result<Duration> {
    text.trim().parse().ok().and_then(|seconds| Duration::try_from_secs_f64(seconds).ok()).context("expected seconds")
}

/// JSON in which a size may stand for a number.
pub fn json(text: &str) -> Result<Value> {
    let mut plain = String::new();
    let mut rest = text;
    while let Some(first) = rest.chars().next() {
        let len = match first {
            '"' => string_len(rest),
            '0'..='9' => rest.find(|c: char| !c.is_ascii_alphanumeric() && c != '.').unwrap_or(rest.len()),
            other => other.len_utf8(),
        };
        let (word, after) = rest.split_at(len);
        let is_size = first.is_ascii_digit() && word.ends_with(|c: char| c.is_ascii_alphabetic());
        plain += &size(word).ok().filter(|_| is_size).map_or(word.to_owned(), |size| size.to_string());
        rest = after;
    }
    serde_json::from_str(&plain).map_err(|error| anyhow::anyhow!("not valid JSON: {error}"))
}

/// The length of the JSON string that `text` starts with, or of all of it if that is not closed.
fn string_len(text: &str) -> usize {
    let mut escaped = false;
    let closes = |byte: u8| {
        let closes = byte == b'"' && !escaped;
        escaped = byte == b'\\' && !escaped;
        closes
    };
    text.bytes().skip(1).position(closes).map_or(text.len(), |at| at + 2)
}

pub fn object(text: &str) -> Result<Object> {
    if let Value::Object(map) = json(text)? { Ok(map) } else { anyhow::bail!("expected a JSON object") }
}

/// Sets the value under a dotted `path`. A path that ends in `+` appends a list of items.
pub fn set_path(object: &mut Value, path: &str, text: &str) {
    let typed = |text: &str| json(text).unwrap_or_else(|_| text.into());
    let slot = path.trim_end_matches('+').split('.').fold(object, |parent, key| {
        if !parent.is_object() {
            *parent = Object::new().into();
        }
        &mut parent[key]
    });
    *slot = match path.ends_with('+') {
        true => slot.as_array().into_iter().flatten().cloned().chain(text.split(',').map(typed)).collect(),
        false => typed(text),
    };
}

/// Words, of which each may also be a JSON list.
pub fn words(given: &[String]) -> Vec<String> {
    given.iter().flat_map(|word| serde_json::from_str(word).unwrap_or_else(|_| vec![word.clone()])).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sizes_follow_the_case_of_their_suffix() {
        let good = ["32k", "32K", "25.6k", "1.1g", "2G", "4096", "4096.0", "8_192"].map(|text| size(text).unwrap());
        assert_eq!(good, [32_000, 32_768, 25_600, 1_100_000_000, 1 << 31, 4096, 4096, 8192]);
        for bad in ["1.5K", "1.5", "", "k", "-4", "3kk", "0.0001k", "nan", "99999999T"] {
            assert!(size(bad).is_err(), "{bad}");
        }
    }

    #[test]
    fn json_takes_sizes_outside_its_strings() {
        let value = json(r#"{"a": 2K, "b": "2K \" 3k\\", "c": [1.5k, 1e-3, 1.0]}"#).unwrap();
        assert_eq!(value, serde_json::json!({"a": 2048, "b": "2K \" 3k\\", "c": [1500, 0.001, 1.0]}));
    }
}
