//! `--flag.key value`, for flags that take a JSON object.

use std::collections::BTreeMap;

use anyhow::{Context, Result};
use serde_json::Value;
use tokenmill_library::values;

use super::split_flag;

/// Replaces the dotted words by one word for each flag, which comes last and so wins.
pub fn merge(words: Vec<String>) -> Result<Vec<String>> {
    let mut kept = Vec::new();
    let mut objects = BTreeMap::new();
    let mut rest = words.iter();
    while let Some(word) = rest.next() {
        let Some((name, path)) = split_flag(word).and_then(|(name, tail)| Some((name, tail.strip_prefix('.')?))) else {
            kept.push(word.clone());
            continue;
        };
        let (path, text) = match path.split_once('=') {
            Some(both) => both,
            None => (path, rest.next().with_context(|| format!("{word} needs a value"))?.as_str()),
        };
        if !objects.contains_key(name) {
            let whole =
                last_value(&words, name).map(values::object).transpose().with_context(|| format!("in --{name}"))?;
            objects.insert(name, Value::Object(whole.unwrap_or_default()));
        }
        values::set_path(objects.get_mut(name).expect("it was just inserted"), path, text);
    }
    kept.extend(objects.into_iter().map(|(name, object)| format!("--{name}={object}")));
    Ok(kept)
}

/// Whether `word` sets a key that the whole object in `later` has too.
pub fn is_overruled(word: &str, later: &[String]) -> bool {
    let overruling = || {
        let (name, tail) = split_flag(word)?;
        let (path, _) = tail.strip_prefix('.')?.split_once('=')?;
        let whole = Value::Object(values::object(last_value(later, name)?).ok()?);
        path.trim_end_matches('+').split('.').try_fold(&whole, Value::get).map(drop)
    };
    overruling().is_some()
}

/// What the last undotted `--name` was given.
pub fn last_value<'a>(words: &'a [String], name: &str) -> Option<&'a str> {
    words.iter().enumerate().rev().find_map(|(at, word)| match split_flag(word).filter(|flag| flag.0 == name)?.1 {
        "" => words.get(at + 1).map(String::as_str),
        tail => tail.strip_prefix('='),
    })
}
