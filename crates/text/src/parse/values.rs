//! Literals in JSON, Python or Gemma's notation, written out as JSON while they are read. Each gives `None` at a fault.

use std::pin::pin;
use std::task::{Context, Poll, Waker};

use super::reader::Reader;

/// Clients' JSON readers refuse deeper values.
const MAX_DEPTH: usize = 100;

/// `quote` is a mark that stands on both sides of a string without escapes.
pub(super) async fn value(reader: &mut Reader, quote: Option<&str>) -> Option<()> {
    let mut closers = Vec::new();
    loop {
        reader.skip_space().await;
        let mut is_first = false;
        if let Some(opener) = reader.next_if(|letter| "{[(".contains(letter) && closers.len() < MAX_DEPTH).await {
            closers.push(if opener == '{' {
                "}"
            } else if opener == '[' {
                "]"
            } else {
                ")"
            });
            reader.write(if opener == '{' { "{" } else { "[" });
            is_first = true;
        } else if !string(reader, quote).await? {
            scalar(reader).await?;
        }
        loop {
            let Some(&closer) = closers.last() else { return Some(()) };
            if next_item(reader, closer, is_first).await? {
                if closer == "}" {
                    key(reader, quote, ":").await?;
                }
                break;
            }
            reader.write(if closer == "}" { "}" } else { "]" });
            closers.pop();
            is_first = false;
        }
    }
}

/// Python's keyword arguments, from after their opening parenthesis.
pub(super) async fn keywords(reader: &mut Reader) -> Option<()> {
    reader.write("{");
    let mut is_first = true;
    while next_item(reader, ")", std::mem::take(&mut is_first)).await? {
        key(reader, None, "=").await?;
        value(reader, None).await?;
    }
    reader.write("}");
    Some(())
}

/// Reads up to the next item, or else past `closer`, and tells whether there is an item.
async fn next_item(reader: &mut Reader, closer: &str, is_first: bool) -> Option<bool> {
    reader.skip_space().await;
    let may_follow = is_first || reader.take(",").await;
    reader.skip_space().await;
    if reader.take(closer).await {
        return Some(false);
    }
    may_follow.then(|| reader.write(if is_first { "" } else { ", " }))?;
    Some(true)
}

async fn key(reader: &mut Reader, quote: Option<&str>, separator: &str) -> Option<()> {
    if !string(reader, quote).await? {
        let start = reader.at;
        while reader.next_if(|letter| !"\n{}(),".contains(letter) && !separator.contains(letter)).await.is_some() {}
        let key = reader.since(start).trim_end().to_owned();
        if key.is_empty() || !reader.sees(separator).await {
            reader.at = start;
            return None;
        }
        reader.write(&serde_json::Value::from(key).to_string());
    }
    reader.skip_space().await;
    reader.take(separator).await.then(|| reader.write(": "))
}

/// A number keeps its digits, however many they are.
async fn scalar(reader: &mut Reader) -> Option<()> {
    let start = reader.at;
    while reader.next_if(|letter| letter.is_ascii_alphanumeric() || "+-.".contains(letter)).await.is_some() {}
    let word = reader.since(start).to_owned();
    let json = match &*word {
        "true" | "True" => "true",
        "false" | "False" => "false",
        "null" | "None" => "null",
        number
            if number.parse::<serde_json::Number>().is_ok()
                || reader.peek().await.is_none() && reader.captured.is_none() =>
        {
            number
        }
        _ => {
            reader.at = start;
            return None;
        }
    };
    reader.write(json);
    Some(())
}

/// Tells whether a string stands here.
async fn string(reader: &mut Reader, quote: Option<&str>) -> Option<bool> {
    for (index, mark) in quote.into_iter().chain(["\"\"\"", "\'\'\'", "\"", "'"]).enumerate() {
        if !reader.take(mark).await {
            continue;
        }
        let has_escapes = index > 0 || quote.is_none();
        reader.write("\"");
        while !reader.take(mark).await {
            let text = match reader.next().await? {
                '\\' if has_escapes => escape(reader).await?,
                letter => letter.into(),
            };
            reader.write_escaped(&text);
        }
        reader.write("\"");
        return Some(true);
    }
    Some(false)
}

/// From after a backslash. An unknown escape stands for itself, as in Python.
async fn escape(reader: &mut Reader) -> Option<String> {
    let letter = reader.next().await?;
    let code = match letter {
        'x' => hexadecimal(reader, 2).await,
        'u' => hexadecimal(reader, 4).await,
        'U' => hexadecimal(reader, 8).await,
        '"' | '\'' | '\\' | '/' => Some(letter.into()),
        _ => "bfnrt".find(letter).map(|at| [8, 12, 10, 13, 9][at]),
    };
    let Some(mut code) = code else { return Some(format!("\\{letter}")) };
    let after = reader.at;
    if (0xD800..0xDC00).contains(&code) && reader.take("\\u").await {
        match hexadecimal(reader, 4).await {
            Some(low @ 0xDC00..0xE000) => code = 0x10000 + ((code - 0xD800) << 10) + (low - 0xDC00),
            _ => reader.at = after,
        }
    }
    Some(char::from_u32(code).unwrap_or(char::REPLACEMENT_CHARACTER).into())
}

/// Reads that many digits, or else nothing.
async fn hexadecimal(reader: &mut Reader, digits: usize) -> Option<u32> {
    let start = reader.at;
    for _ in 0..digits {
        if reader.next_if(|letter| letter.is_ascii_hexdigit()).await.is_none() {
            reader.at = start;
            return None;
        }
    }
    u32::from_str_radix(reader.since(start), 16).ok()
}

/// A value's JSON, which is not emitted.
pub(super) async fn captured(reader: &mut Reader) -> Option<String> {
    reader.captured = Some(String::new());
    let is_whole = value(reader, None).await;
    is_whole.and(reader.captured.take())
}

pub(super) async fn captured_string(reader: &mut Reader) -> Option<String> {
    reader.skip_space().await;
    reader.peek().await.filter(|&letter| letter == '"' || letter == '\'')?;
    serde_json::from_str(&captured(reader).await?).ok()
}

/// The JSON of a text that is one literal.
pub(super) fn literal(text: &str) -> Option<String> {
    let read = async {
        let mut reader = Reader::of(text.trim());
        let json = captured(&mut reader).await?;
        reader.peek().await.is_none().then_some(json)
    };
    match pin!(read).poll(&mut Context::from_waker(Waker::noop())) {
        Poll::Ready(json) => json,
        Poll::Pending => unreachable!("a whole text never waits"),
    }
}
