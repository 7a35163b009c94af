//! `--config FILE`: flags in YAML.

use std::any::TypeId;
use std::path::PathBuf;

use anyhow::{Context, Result, anyhow, bail, ensure};
use clap::Command;
use serde::de::DeserializeSeed;
use serde_json::Value;
use serde_saphyr::{UserMessageFormatter, with_deserializer_from_str_with_options};
use tokenmill_common::files::{expand_home, read_text};
use tokenmill_library::settings::{Setting, find_flag};
use tokenmill_library::values::Object;

use super::dotted::{is_overruled, last_value};
use super::models::{ModelWords, WITH_MODEL};
use super::spelling::Spelling;
use super::{CommandLine, respell, split_flag};

/// What the file says, if `given` names one. Its words go before `given`, which therefore wins.
pub fn read(given: &[String], command: &Command) -> Result<CommandLine> {
    let Some(path) = last_value(given, "config") else { return Ok(Default::default()) };
    let text = read_text(&expand_home(path))?;
    // A snippet would quote lines that may hold a key.
    let options = |strict| serde_saphyr::options! { strict_booleans: strict, with_snippet: false };
    let for_users = |error: serde_saphyr::Error| anyhow!(error.render_with_formatter(&UserMessageFormatter));
    let read = || {
        let settings = serde_saphyr::from_str_with_options(&text, options(false)).map_err(for_users);
        let settings: Option<Object> = settings.context("it is not a YAML mapping")?;
        let Some(document) = settings.map(Value::Object) else { return Ok(Default::default()) };
        let takes_text = |key: &str| takes_text(key, command);
        let spelling = Spelling::of(&document, &takes_text);
        let document =
            with_deserializer_from_str_with_options(&text, options(true), |yaml| spelling.deserialize(yaml))?;
        let mut settings: Object = serde_json::from_value(document)?;
        let listed = find_flag(command, WITH_MODEL).and_then(|_| settings.shift_remove("models"));
        let words = words_of(&settings, command)?;
        let models = models_of(listed.unwrap_or_default(), command)?;
        anyhow::Ok(CommandLine { words, models, warnings: Vec::new() })
    };
    let mut file = read().with_context(|| format!("cannot use {path}"))?;
    file.words.retain(|word| !is_overruled(word, given));
    // Otherwise a list at the end of the file would take the model's name as one more item.
    file.words.push(format!("--config={path}"));
    Ok(file)
}

/// Refuses a key that would look as if it did something, and do nothing.
fn check_key((key, value): (&String, &Value)) -> Result<()> {
    match &*flag_of(key) {
        "--api-key" if is_blank(value) => bail!("`{key}` is empty; leave it out to serve with no key"),
        "--config" if !is_blank(value) => bail!("it has a `config`, and one file cannot name another"),
        _ => Ok(()),
    }
}

fn is_blank(value: &Value) -> bool {
    value.is_null() || value.as_array().is_some_and(Vec::is_empty)
}

fn flag_of(key: &str) -> String {
    respell(format!("--{}", key.trim_start_matches('-')))
}

fn takes_text(key: &str, command: &Command) -> bool {
    let kind = find_flag(command, &flag_of(key)[2..]).map(|flag| flag.get_value_parser().type_id());
    kind.is_some_and(|kind| kind == TypeId::of::<String>() || kind == TypeId::of::<PathBuf>())
}

fn words_of(settings: &Object, command: &Command) -> Result<Vec<String>> {
    settings.iter().try_for_each(check_key)?;
    let words = settings.iter().map(|(key, value)| setting(key, value, command)).collect::<Result<Vec<_>>>()?.concat();
    let names_a_model = words.iter().any(|word| matches!(split_flag(word), Some((WITH_MODEL, _))));
    ensure!(!names_a_model, "in a file, further models go in a list under `models`");
    Ok(words)
}

/// Each item is a model's name, or a mapping with its `model` and its own flags.
fn models_of(listed: Value, command: &Command) -> Result<Vec<ModelWords>> {
    let model = |item| match item {
        Value::String(name) => Ok(ModelWords::named(name)),
        Value::Object(mut settings) => match settings.shift_remove("model") {
            Some(Value::String(name)) => {
                let blank = settings.iter().filter(|(_, value)| is_blank(value));
                let cleared = blank.map(|(key, _)| flag_of(key)[2..].to_owned()).collect();
                Ok(ModelWords { name, words: words_of(&settings, command)?, cleared })
            }
            _ => bail!("it needs a name or a path as its `model`"),
        },
        _ => bail!("it must be a model's name, or a mapping with its `model` and its flags"),
    };
    let in_place = |(item, place)| model(item).with_context(|| format!("in item {place} of `models`"));
    match listed {
        Value::Null => Ok(Vec::new()),
        Value::Array(items) => items.into_iter().zip(1..).map(in_place).collect(),
        _ => bail!("`models` must be a list, with `- model: NAME` for each model"),
    }
}

/// The words that one key stands for.
fn setting(key: &str, value: &Value, command: &Command) -> Result<Vec<String>> {
    let flag = flag_of(key);
    Ok(match Setting::read(key, value, command)? {
        Setting::Absent => Vec::new(),
        Setting::Switch(name, true) => vec![format!("--{name}")],
        Setting::Switch(name, false) => vec![format!("--no-{name}")],
        Setting::Single(text) => vec![format!("{flag}={text}")],
        Setting::List(texts) => [vec![flag], texts].concat(),
    })
}
