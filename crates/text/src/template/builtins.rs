//! Jinja's filters and tests, where MiniJinja's differ from them.

use std::sync::LazyLock;

use minijinja::value::{Kwargs, Rest, ValueKind, ValueOrKwargs, from_args};
use minijinja::{Environment, Error, State, Value, escape_formatter, filters, tests};
use regex::{Captures, Regex};

use super::python::failure;
use crate::python_json::float;

/// In a printed list or dictionary: a string, or else a number with an exponent.
static EXPONENT: LazyLock<Regex> = LazyLock::new(|| {
    Regex::new(r#"'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*"|([0-9][0-9.]*e-?[0-9]+)"#).expect("the pattern is valid")
});
const MAX_INDENT: usize = 64;

pub fn install(environment: &mut Environment) {
    environment.set_formatter(|out, state, value| escape_formatter(out, state, &string(state, value)?));
    environment.add_filter("string", string);
    environment.add_filter("indent", indent);
    environment.add_filter("int", int);
    for name in ["default", "d"] {
        environment.add_filter(name, default);
    }
    for name in ["escape", "e"] {
        environment.add_filter(name, escape);
    }
    environment.add_test("iterable", |value: &Value| !value.is_none() && tests::is_iterable(value));
    environment.add_test("sequence", |value: &Value| {
        matches!(value.kind(), ValueKind::String | ValueKind::Map) || tests::is_sequence(value)
    });
}

/// Python's `str`, which spells very large and very small floats differently.
fn string(state: &State, value: &Value) -> Result<Value, Error> {
    let text = filters::string(state, value)?;
    let respell = |found: &Captures| {
        found.get(1).and_then(|number| number.as_str().parse().ok()).map_or_else(|| found[0].to_owned(), float)
    };
    Ok(match value.kind() {
        ValueKind::Number if !value.is_integer() => float(value.clone().try_into()?).into(),
        ValueKind::Seq | ValueKind::Map | ValueKind::Iterable => {
            EXPONENT.replace_all(text.as_str().unwrap_or_default(), respell).into_owned().into()
        }
        _ => text,
    })
}

/// One level of indentation, given as itself or as a number of spaces.
pub fn indentation(width: &Value) -> Result<String, Error> {
    let text = match width.as_str() {
        Some(text) => text.to_owned(),
        None => " ".repeat(usize::try_from(width.clone())?.min(MAX_INDENT + 1)),
    };
    if text.len() <= MAX_INDENT { Ok(text) } else { Err(failure(format!("an indent is at most {MAX_INDENT} wide"))) }
}

fn indent(
    text: &str,
    width: Option<Value>,
    first: Option<bool>,
    blank: Option<bool>,
    options: Kwargs,
) -> Result<String, Error> {
    let prefix = indentation(&width.or(options.get("width")?).unwrap_or(4.into()))?;
    let first = first.or(options.get("first")?);
    let blank = blank.or(options.get("blank")?);
    options.assert_all_used()?;
    let text = format!("{text}\n");
    let lines = text.lines().enumerate().map(|(index, line)| {
        let indented = if index == 0 { first == Some(true) } else { !line.is_empty() || blank == Some(true) };
        format!("{}{line}", if indented { &prefix } else { "" })
    });
    Ok(lines.collect::<Vec<_>>().join("\n"))
}

fn int(
    state: &State,
    value: &Value,
    fallback: Option<Value>,
    base: Option<u32>,
    options: Kwargs,
) -> Result<Value, Error> {
    let fallback = fallback.or(options.get("default")?).unwrap_or(0.into());
    let base = base.or(options.get("base")?);
    filters::int(state, value, Some(fallback), base, Kwargs::from_iter::<[(&str, Value); 0]>([]))
}

fn default(state: &State, value: &Value, arguments: Rest<ValueOrKwargs>) -> Result<Value, Error> {
    let arguments = arguments.into_values();
    let (positional, options): (&[Value], Kwargs) = from_args(&arguments)?;
    let mut all = positional.to_vec();
    for (name, usual) in [("default_value", Value::from("")), ("boolean", false.into())].into_iter().skip(all.len()) {
        all.push(if options.has(name) { options.get(name)? } else { usual });
    }
    options.assert_all_used()?;
    filters::default(state, value, Rest(all))
}

fn escape(state: &State, value: &Value) -> Result<String, Error> {
    let entities = [('&', "&amp;"), ('<', "&lt;"), ('>', "&gt;"), ('"', "&#34;"), ('\'', "&#39;")];
    Ok(entities.iter().fold(string(state, value)?.to_string(), |text, &(from, to)| text.replace(from, to)))
}
