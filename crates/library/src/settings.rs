//! Fills a typed configuration from named values, such as Python's keywords.
//!
//! The configuration's `clap` attributes are the only record of each setting's names, default and parser. They are used
//! here as a schema: a value becomes its field's default, and no arguments are parsed.

use std::collections::HashMap;

use anyhow::{Context, Result, anyhow, bail};
use clap::builder::Resettable;
use clap::{Arg, Command, FromArgMatches, Id};
use serde_json::Value;

use crate::values::{self, Object};

/// Turning on one switch of a pair turns off the other.
const OPPOSITES: [[&str; 2]; 2] =
    [["enable-prefix-caching", "no-enable-prefix-caching"], ["enable-log-requests", "disable-log-requests"]];

/// A named value, checked against its flag. Python, [`Options::set`](crate::Options::set) and YAML files share it.
pub enum Setting {
    Absent,
    /// The name of a declared switch, and whether it is on.
    Switch(String, bool),
    Single(String),
    List(Vec<String>),
}

impl Setting {
    pub fn read(key: &str, value: &Value, schema: &Command) -> Result<Self> {
        let name = flag_name(key);
        let flag = find_flag(schema, &name);
        let positive = name.trim_start_matches("no-");
        let is_a_switch = is_switch(schema, &name) || is_switch(schema, positive);
        if flag.is_none() && !is_a_switch {
            bail!("`{key}` is not a flag");
        }
        let takes_list = flag.and_then(Arg::get_num_args).is_some_and(|count| count.max_values() > 1);
        let text = |value: &Value| match value {
            Value::String(text) => text.clone(),
            // 8000.0 is a valid port, but inside a JSON object 1.0 must stay a float.
            Value::Number(number) if number.is_f64() && !key.contains('.') => {
                number.as_f64().unwrap_or_default().to_string()
            }
            other => other.to_string(),
        };
        Ok(match value {
            Value::Null => Self::Absent,
            _ if is_a_switch => match text(value).to_lowercase().as_str() {
                "true" | "yes" | "on" | "1" if flag.is_some() => Self::Switch(name, true),
                "true" | "yes" | "on" | "1" => Self::Switch(positive.into(), false),
                "false" | "no" | "off" | "0" if name != positive => Self::Absent,
                "false" | "no" | "off" | "0" => match format!("no-{name}") {
                    negative if is_switch(schema, &negative) => Self::Switch(negative, true),
                    _ => Self::Switch(name, false),
                },
                _ => bail!("`{key}` must be true or false"),
            },
            Value::Array(items) if items.is_empty() => Self::Absent,
            Value::Array(items) if takes_list && items.contains(&Value::Null) => bail!("an item of `{key}` is empty"),
            Value::Array(items) if takes_list => Self::List(items.iter().map(text).collect()),
            _ => Self::Single(text(value)),
        })
    }
}

/// Also returns the values that were given, by their flags' names in Python.
pub fn fill<T: FromArgMatches>(schema: Command, settings: &Object) -> Result<(T, Object)> {
    let chosen = texts_by_flag(&schema, settings)?;
    let schema = schema.mut_args(|flag| {
        let flag = flag.required_unless_present(Resettable::<Id>::Reset);
        match flag.get_long().and_then(|name| chosen.get(name)) {
            // A setting beats the environment.
            Some(texts) => flag.env(None).default_values(texts.clone()),
            None => flag,
        }
    });
    let filled = schema.try_get_matches_from([""]).and_then(|matches| T::from_arg_matches(&matches));
    let typed = |text: &String| values::json(text).unwrap_or_else(|_| text.as_str().into());
    let given = chosen.iter().map(|(name, texts)| match &texts[..] {
        [text] => (name.replace('-', "_"), typed(text)),
        _ => (name.replace('-', "_"), texts.iter().map(typed).collect()),
    });
    Ok((filled.map_err(|error| anyhow!(cause_of(&error)))?, given.collect()))
}

/// The text for each flag's parser, under the flag's main name. A later setting replaces an earlier one.
fn texts_by_flag(schema: &Command, settings: &Object) -> Result<HashMap<String, Vec<String>>> {
    let main_name = |name: &str| find_flag(schema, name).and_then(Arg::get_long).unwrap_or(name).to_owned();
    let mut chosen = HashMap::<String, Vec<String>>::new();
    // A dotted key changes its flag's whole object, whichever was set first.
    let (dotted, plain): (Vec<_>, Vec<_>) = settings.iter().partition(|(key, _)| key.contains('.'));
    for (key, value) in plain.into_iter().chain(dotted) {
        let name = main_name(&flag_name(key));
        match (Setting::read(key, value, schema)?, key.split_once('.')) {
            (Setting::Absent, _) => {}
            (Setting::Switch(switch, is_on), _) => {
                for paired in OPPOSITES.into_iter().filter(|pair| is_on && pair.contains(&&*switch)).flatten() {
                    chosen.remove(paired);
                }
                if is_on {
                    chosen.insert(main_name(&switch), vec!["true".into()]);
                } else {
                    chosen.remove(&main_name(&switch));
                }
            }
            (Setting::Single(text), Some((_, path))) => {
                let whole = chosen.get(&name).map(|texts| values::object(&texts[0])).transpose();
                let mut object = Value::Object(whole.with_context(|| format!("in --{name}"))?.unwrap_or_default());
                values::set_path(&mut object, path, &text);
                chosen.insert(name, vec![object.to_string()]);
            }
            (Setting::Single(text), None) => {
                chosen.insert(name, vec![text]);
            }
            (Setting::List(texts), _) => {
                chosen.insert(name, texts);
            }
        }
    }
    Ok(chosen)
}

/// `hf_overrides.rope_theta` belongs to `hf-overrides`.
fn flag_name(key: &str) -> String {
    key.trim_start_matches('-').split('.').next().unwrap_or_default().replace('_', "-")
}

/// What clap found wrong, in one line and without its advice on usage.
pub fn cause_of(error: &clap::Error) -> String {
    let text = error.render().to_string();
    let cause = text.trim_start_matches("error: ").split("\n\n").next().unwrap_or_default();
    cause.lines().map(str::trim).collect::<Vec<_>>().join(" ")
}

pub fn find_flag<'a>(command: &'a Command, name: &str) -> Option<&'a Arg> {
    let is_named = |flag: &&Arg| {
        flag.get_long().into_iter().chain(flag.get_all_aliases().into_iter().flatten()).any(|long| long == name)
    };
    command.get_arguments().find(is_named)
}

pub fn is_switch(command: &Command, name: &str) -> bool {
    find_flag(command, name).is_some_and(|flag| !flag.get_action().takes_values())
}
