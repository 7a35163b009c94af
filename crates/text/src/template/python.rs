//! The parts of Python that templates written for Transformers lean on.

use minijinja::value::{Kwargs, from_args};
use minijinja::{Error, ErrorKind, State, Value};

use super::bounds::{MAX_OUTPUT_BYTES, too_long};
use super::builtins::indentation;
use crate::python_json::JsonStyle;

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
        max_bytes: MAX_OUTPUT_BYTES,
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
