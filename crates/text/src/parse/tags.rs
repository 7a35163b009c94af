//! Arguments in tags, whose values are bare text that the tool's schema gives a type.

use std::collections::HashSet;

use serde_json::Value;

use super::calls::{Outcome, finish};
use super::reader::{Mismatch, Reader};
use super::{Part, values};
use crate::format::{Arguments, Pattern, Syntax, Tool};
use crate::schema::{Schema, Types};

/// A longer text is no number, boolean or null.
const MAX_SCALAR_BYTES: usize = 64;

struct Tags<'a> {
    key: &'a Pattern,
    end: &'a str,
    is_padded: bool,
    tail: &'a Pattern,
    schema: Schema<'a>,
    given: HashSet<String>,
}

/// From after the head, which has `name`.
pub(super) async fn call(reader: &mut Reader, syntax: &Syntax, name: String, tools: &[Tool]) -> Outcome {
    let Arguments::Tags { key, end, is_padded } = &syntax.arguments else { return Outcome::NoCall };
    let schema = Schema::new(tools.iter().find(|tool| tool.name == name).map_or(&Value::Null, |tool| &tool.parameters));
    let mut tags = Tags { key, end, is_padded: *is_padded, tail: &syntax.tail, schema, given: HashSet::new() };
    if tags.next_key(reader).await.is_err() && !tags.sees_tail(reader).await {
        return Outcome::NoCall;
    }
    reader.emit(Part::Call(name));
    let arguments = tags.arguments(reader).await;
    finish(reader, arguments)
}

impl Tags<'_> {
    /// Reads nothing.
    async fn next_key(&self, reader: &mut Reader) -> Result<String, Mismatch> {
        let start = reader.at;
        let found = reader.read(self.key).await;
        reader.at = start;
        found.map(|filled| filled.name)
    }

    /// The output may end after the tail's first word.
    async fn sees_tail(&self, reader: &mut Reader) -> bool {
        let start = reader.at;
        let found = reader.read(self.tail).await;
        reader.at = start;
        matches!(found, Ok(_) | Err(Mismatch::CutOff(1..)))
    }

    async fn arguments(&mut self, reader: &mut Reader) -> Option<()> {
        reader.write("{");
        loop {
            let Ok(filled) = reader.read(self.key).await else {
                if self.sees_tail(reader).await {
                    reader.write("}");
                    return Some(());
                }
                reader.read_closing(self.key).await;
                reader.read_closing(self.tail).await;
                return None;
            };
            let separator = if self.given.is_empty() { "" } else { ", " };
            reader.write(&format!("{separator}{}: ", Value::from(filled.name.as_str())));
            let types = match filled.is_string {
                Some(is_string) => {
                    if is_string {
                        Types::STRING
                    } else {
                        Types::ANY.without(Types::STRING)
                    }
                }
                None => self.schema.types_of(&filled.name).unwrap_or(Types::STRING),
            };
            self.given.insert(filled.name);
            if self.is_padded {
                reader.take("\n").await;
            }
            self.value(reader, types).await?;
        }
    }

    /// Reads a value's end, or else nothing. The closing tag counts only before a key or the tail, so a value may hold it.
    async fn value_ends(&self, reader: &mut Reader) -> bool {
        let start = reader.at;
        let starts_line = self.is_padded && reader.take("\n").await;
        if reader.take(self.end).await {
            let is_followed =
                self.next_key(reader).await != Err(Mismatch::Differs) || self.is_cut_in_tail(reader).await;
            if is_followed || self.sees_tail(reader).await {
                return true;
            }
        } else if starts_line && reader.sees("<").await {
            // Models leave a closing tag out. A key that the tool has, and the call still lacks, gives that away.
            let is_due = |key: String| !self.given.contains(&key) && self.schema.lists(&key);
            if self.next_key(reader).await.is_ok_and(is_due) || self.is_last_tail(reader).await {
                return true;
            }
        }
        reader.at = start;
        false
    }

    async fn is_cut_in_tail(&self, reader: &mut Reader) -> bool {
        let start = reader.at;
        let found = reader.read(self.tail).await;
        reader.at = start;
        matches!(found, Err(Mismatch::CutOff(_)))
    }

    /// Whether the whole tail stands here, and ends the output.
    async fn is_last_tail(&self, reader: &mut Reader) -> bool {
        let start = reader.at;
        let is_last = reader.read(self.tail).await.is_ok() && {
            reader.skip_space().await;
            reader.peek().await.is_none()
        };
        reader.at = start;
        is_last
    }

    async fn value(&self, reader: &mut Reader, types: Types) -> Option<()> {
        let start = reader.at;
        if !types.has(Types::STRING) {
            reader.skip_space().await;
            if reader.peek().await.is_some_and(|first| first == '{' || first == '[') {
                values::value(reader, None).await?;
                reader.skip_space().await;
                reader.take(self.end).await;
                return Some(());
            }
            reader.at = start;
        }

        // Text is held back for as long as it may be the literal of another type.
        let mut held = String::new();
        let may_be_other = |held: &str| match held.trim_start().as_bytes().first() {
            Some(b'{') => types.has(Types::OBJECT),
            Some(b'[') => types.has(Types::ARRAY),
            _ => types != Types::STRING && held.len() <= MAX_SCALAR_BYTES,
        };
        let mut is_string = false;
        let is_whole = loop {
            if !is_string && !may_be_other(&held) {
                is_string = true;
                reader.write("\"");
            }
            if is_string {
                reader.write_escaped(&std::mem::take(&mut held));
            }
            if self.value_ends(reader).await {
                break true;
            }
            let Some(letter) = reader.next().await else { break false };
            held.push(letter);
        };
        if !is_string {
            let fits = |json: &String| !json.starts_with('"') && types.has(Types::of_json(json));
            if let Some(json) = values::literal(&held).filter(fits).filter(|_| is_whole) {
                reader.write(&json);
                return Some(());
            }
            reader.write("\"");
            reader.write_escaped(&held);
        }
        is_whole.then(|| reader.write("\""))
    }
}
