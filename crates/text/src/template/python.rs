//! The parts of Python that templates written for Transformers lean on.

use std::fmt::Write;

use minijinja::value::{Kwargs, from_args};
use minijinja::{Error, ErrorKind, State, Value};
use serde_json::Value as Json;

use super::bounds::{MAX_OUTPUT_BYTES, too_long};
use super::builtins::indentation;

pub fn failure(message: impl ToString) -> Error {
    Error::new(ErrorKind::InvalidOperation, message.to_string())
}

pub fn strftime_now(format: &str) -> Result<String, Error> {
    jiff::fmt::strtime::format(format, &jiff::ZonedDateTime::now()).map_err(failure)
}

/// Methods of strings, lists and dictionaries.
pub fn call_method(state: &mut State, value: &Value, method: &str, args: &[Value]) -> Result<Value, Error> {
    let Some(text) = value.as_str() else {
        return minijinja_contrib::pycompat::unknown_method_callback(state, value, method, args);
    };
    match method {
        "rsplit" => {
            let (separator, limit): (&str, Option<i64>) = from_args(args)?;
            let limit =
                limit.and_then(|limit| usize::try_from(limit).ok()).map_or(usize::MAX, |limit| limit.saturating_add(1));
            Ok(text.rsplitn(limit, separator).collect::<Vec<_>>().into_iter().rev().map(Value::from).collect())
        }
        "find" | "rfind" | "index" | "rindex" => {
            let (part,): (&str,) = from_args(args)?;
            match if method.starts_with('r') { text.rfind(part) } else { text.find(part) } {
                Some(at) => Ok(text[..at].chars().count().into()),
                None if method.ends_with("find") => Ok((-1).into()),
                None => Err(failure("substring not found")),
            }
        }
        "partition" | "rpartition" => {
            let (separator,): (&str,) = from_args(args)?;
            let parts = match method {
                "partition" => text.split_once(separator).map_or([text, "", ""], |(a, b)| [a, separator, b]),
                _ => text.rsplit_once(separator).map_or(["", "", text], |(a, b)| [a, separator, b]),
            };
            Ok(parts.into_iter().map(Value::from).collect())
        }
        "removeprefix" => Ok(text.strip_prefix(from_args::<(&str,)>(args)?.0).unwrap_or(text).into()),
        "removesuffix" => Ok(text.strip_suffix(from_args::<(&str,)>(args)?.0).unwrap_or(text).into()),
        _ => minijinja_contrib::pycompat::unknown_method_callback(state, value, method, args),
    }
}

/// `json.dumps`, with Transformers' defaults.
pub fn tojson(value: &Value, ensure_ascii: Option<bool>, options: Kwargs) -> Result<String, Error> {
    let indent = options.get::<Option<Value>>("indent")?.as_ref().map(indentation).transpose()?;
    let usual = [if indent.is_some() { "," } else { ", " }, ": "].map(String::from);
    let separators = options.get::<Option<Vec<String>>>("separators")?.map_or(Ok(usual), TryInto::try_into);
    let style = JsonStyle {
        indent,
        separators: separators.map_err(|_| failure("separators must be a pair"))?,
        ensure_ascii: options.get::<Option<bool>>("ensure_ascii")?.or(ensure_ascii).unwrap_or(false),
        sort_keys: options.get::<Option<bool>>("sort_keys")?.unwrap_or(false),
    };
    options.assert_all_used()?;
    let mut out = String::new();
    style.write(&serde_json::to_value(value).map_err(failure)?, 0, &mut out);
    if out.len() > MAX_OUTPUT_BYTES { Err(failure(too_long())) } else { Ok(out) }
}

struct JsonStyle {
    indent: Option<String>,
    separators: [String; 2],
    ensure_ascii: bool,
    sort_keys: bool,
}

impl JsonStyle {
    fn write(&self, value: &Json, depth: usize, out: &mut String) {
        let (brackets, mut items): (_, Vec<_>) = match value {
            Json::Array(items) if !items.is_empty() => (['[', ']'], items.iter().map(|item| (None, item)).collect()),
            Json::Object(items) if !items.is_empty() => {
                (['{', '}'], items.iter().map(|(key, item)| (Some(key), item)).collect())
            }
            Json::Number(number) if number.is_f64() => {
                return out.push_str(&float(number.as_f64().unwrap_or_default()));
            }
            plain => return self.write_plain(plain, out),
        };
        if self.sort_keys {
            items.sort_by_key(|item| item.0);
        }
        let new_line =
            |depth: usize| self.indent.as_ref().map(|indent| format!("\n{}", indent.repeat(depth))).unwrap_or_default();
        out.push(brackets[0]);
        for (index, (key, item)) in items.into_iter().enumerate() {
            // Indentation can make it far larger than the value.
            if self.indent.is_some() && out.len() > MAX_OUTPUT_BYTES {
                return;
            }
            *out += if index == 0 { "" } else { &self.separators[0] };
            *out += &new_line(depth + 1);
            if let Some(key) = key {
                self.write_plain(&key.as_str().into(), out);
                *out += &self.separators[1];
            }
            self.write(item, depth + 1, out);
        }
        *out += &new_line(depth);
        out.push(brackets[1]);
    }

    fn write_plain(&self, value: &Json, out: &mut String) {
        for c in value.to_string().chars() {
            if self.ensure_ascii && c > '~' {
                c.encode_utf16(&mut [0; 2])
                    .iter()
                    .for_each(|unit| write!(out, "\\u{unit:04x}").expect("strings take any write"));
            } else {
                out.push(c);
            }
        }
    }
}

/// Rust's shortest form, with Python's signed two-digit exponent.
pub fn float(value: f64) -> String {
    let text = format!("{value:?}");
    match text.split_once('e').and_then(|(digits, exponent)| Some((digits, exponent.parse::<i32>().ok()?))) {
        Some((digits, exponent)) => format!("{digits}e{exponent:+03}"),
        None => text,
    }
}

/// As `json.dumps(value, ensure_ascii=False)` writes it.
pub fn python_json(value: &Json) -> String {
    let mut out = String::new();
    JsonStyle { indent: None, separators: [", ", ": "].map(String::from), ensure_ascii: false, sort_keys: false }
        .write(value, 0, &mut out);
    out
}
