//! Tool calls. Until a call has its name and the start of its arguments, it may still turn out to be content.

use serde_json::Value;

use super::reader::Reader;
use super::{Part, tags, values};
use crate::format::{Arguments, Syntax, Tool, ToolFormat};

#[derive(PartialEq)]
pub(super) enum Outcome {
    /// Nothing was emitted.
    NoCall,
    Whole,
    /// The call was begun, and what is left of it is content.
    Broken,
}

/// Reads a run of calls, or else nothing. `is_first` says that no content has come yet.
pub(super) async fn run(reader: &mut Reader, format: &ToolFormat, tools: &[Tool], is_first: bool) -> bool {
    let start = reader.at;
    for syntax in format.syntaxes.iter().filter(|syntax| is_first || !syntax.is_bare) {
        let is_opened = reader.take(&syntax.open).await && reader.read(&syntax.lead).await.is_ok();
        let mut outcome = if is_opened { call(reader, syntax, tools).await } else { Outcome::NoCall };
        if outcome == Outcome::NoCall {
            reader.at = start;
            continue;
        }
        while outcome == Outcome::Whole {
            reader.read_closing(&syntax.tail).await;
            let end = reader.at;
            let goes_on = reader.read(&syntax.between).await.is_ok();
            outcome = if goes_on { call(reader, syntax, tools).await } else { Outcome::NoCall };
            if outcome == Outcome::NoCall {
                reader.at = end;
                reader.read_closing(&syntax.close).await;
            }
        }
        return true;
    }
    false
}

/// Whether it may be the name of a call. A call to an unknown tool is passed on, for the client to answer.
fn is_callable(name: &str, syntax: &Syntax, tools: &[Tool]) -> bool {
    match syntax.is_bare {
        true => tools.iter().any(|tool| tool.name == name),
        false => !name.is_empty() && !name.contains(['\n', '<', '[']),
    }
}

pub(super) fn finish(reader: &mut Reader, arguments: Option<()>) -> Outcome {
    arguments.map_or(Outcome::Broken, |()| {
        reader.emit(Part::CallEnd);
        Outcome::Whole
    })
}

async fn call(reader: &mut Reader, syntax: &Syntax, tools: &[Tool]) -> Outcome {
    if let Arguments::InObject { name_key } = &syntax.arguments {
        let mut outcome = Outcome::NoCall;
        object(reader, name_key, |name| is_callable(name, syntax, tools), &mut outcome).await;
        return outcome;
    }
    let name = match reader.read(&syntax.head).await {
        Ok(filled) if is_callable(&filled.name, syntax, tools) => filled.name,
        _ => return Outcome::NoCall,
    };
    let quote = match &syntax.arguments {
        Arguments::Tags { .. } => return tags::call(reader, syntax, name, tools).await,
        Arguments::Keywords => {
            reader.emit(Part::Call(name));
            let arguments = values::keywords(reader).await;
            return finish(reader, arguments);
        }
        Arguments::Delimited { quote } => Some(quote.as_str()),
        Arguments::Json | Arguments::InObject { .. } => None,
    };
    reader.skip_space().await;
    if !sees_object(reader).await {
        return Outcome::NoCall;
    }
    reader.emit(Part::Call(name));
    let arguments = values::value(reader, quote).await;
    finish(reader, arguments)
}

/// Whether an object starts here, and not a placeholder such as `{...}`.
async fn sees_object(reader: &mut Reader) -> bool {
    let start = reader.at;
    let is_opened = reader.take("{").await;
    reader.skip_space().await;
    let found =
        is_opened && reader.peek().await.is_none_or(|next| next.is_alphanumeric() || "\"'}_<$@-".contains(next));
    reader.at = start;
    found
}

/// A call that is a JSON object. Arguments that come before the name, or inside a string, wait for its end.
async fn object(
    reader: &mut Reader,
    name_key: &str,
    is_callable: impl Fn(&str) -> bool,
    outcome: &mut Outcome,
) -> Option<()> {
    let mut name = None;
    let mut waiting = "{}".to_owned();
    reader.take("{").await.then_some(())?;
    loop {
        let key = values::captured_string(reader).await?;
        reader.skip_space().await;
        reader.take(":").await.then_some(())?;
        reader.skip_space().await;
        let holds_arguments =
            matches!(&*key, "arguments" | "parameters" | "args" | "input") && *outcome == Outcome::NoCall;
        if key == name_key {
            name = Some(values::captured_string(reader).await.filter(|name| is_callable(name))?);
        } else if holds_arguments && name.is_some() && sees_object(reader).await {
            reader.emit(Part::Call(name.take()?));
            let arguments = values::value(reader, None).await;
            *outcome = finish(reader, arguments);
            arguments?;
        } else {
            let json = values::captured(reader).await?;
            if holds_arguments && json != "null" {
                waiting = match serde_json::from_str(&json) {
                    Ok(Value::String(text)) => values::literal(&text)?,
                    _ => json,
                };
            }
        }
        reader.skip_space().await;
        if !reader.take(",").await {
            break;
        }
    }
    reader.take("}").await.then_some(())?;
    if *outcome == Outcome::NoCall && waiting.starts_with('{') {
        reader.emit(Part::Call(name?));
        reader.write(&waiting);
        *outcome = finish(reader, Some(()));
    }
    Some(())
}
