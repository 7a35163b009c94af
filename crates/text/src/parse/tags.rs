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
/// A list or an object up to this long waits for its end, so that it can still become a string if it is malformed.
const MAX_HELD_BYTES: usize = 512;

struct Tags<'a> {
    key: &'a Pattern,
    end: &'a str,
    is_padded: bool,
    syntax: &'a Syntax,
    schema: Schema<'a>,
    given: HashSet<String>,
}

/// From after the head, which has `name`.
pub(super) async fn call(reader: &mut Reader, syntax: &Syntax, name: String, tools: &[Tool]) -> Outcome {
    let Arguments::Tags { key, end, is_padded } = &syntax.arguments else { return Outcome::NoCall };
    let schema = Schema::new(tools.iter().find(|tool| tool.name == name).map_or(&Value::Null, |tool| &tool.parameters));
    let mut tags = Tags { key, end, is_padded: *is_padded, syntax, schema, given: HashSet::new() };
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

    /// Its first word is enough, since models leave out the rest.
    async fn sees_tail(&self, reader: &mut Reader) -> bool {
        let start = reader.at;
        reader.skip_space().await;
        let found = reader.sees(self.syntax.tail.words().next().unwrap_or_default()).await;
        reader.at = start;
        found
    }

    async fn arguments(&mut self, reader: &mut Reader) -> Option<()> {
        reader.write("{");
        loop {
            let Ok(filled) = reader.read(self.key).await else {
                if self.sees_tail(reader).await {
                    reader.write("}");
                    return Some(());
                }
                reader.skip_cut_off(self.key).await;
                reader.skip_cut_off(&self.syntax.tail).await;
                return None;
            };
            let separator = if self.given.is_empty() { "" } else { ", " };
            reader.write(&format!("{separator}{}: ", Value::from(filled.name.as_str())));
            let types = match filled.is_string {
                Some(true) => Types::STRING,
                Some(false) => Types::ANY.without(Types::STRING),
                None => self.schema.types_of(&filled.name).unwrap_or(Types::STRING),
            };
            self.given.insert(filled.name.clone());
            if self.is_padded {
                reader.take("\n").await;
            }
            self.value(reader, &filled.name, types).await?;
        }
    }

    /// Reads a value's end, or else nothing. The closing tag counts only before a key or the tail, so that
    /// a value may hold it.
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
        let found = reader.read(&self.syntax.tail).await;
        reader.at = start;
        matches!(found, Err(Mismatch::CutOff))
    }

    /// Whether the whole tail stands here, and the output ends or the next call starts.
    async fn is_last_tail(&self, reader: &mut Reader) -> bool {
        let start = reader.at;
        let is_last = reader.read(&self.syntax.tail).await.is_ok() && {
            reader.skip_space().await;
            reader.peek().await.is_none() || reader.sees(&self.syntax.open).await
        };
        reader.at = start;
        is_last
    }

    /// Whether the value ends within [`MAX_HELD_BYTES`]. It reads nothing.
    async fn is_short(&self, reader: &mut Reader) -> bool {
        let start = reader.at;
        while reader.at - start < MAX_HELD_BYTES && !self.value_ends(reader).await && reader.next().await.is_some() {}
        std::mem::replace(&mut reader.at, start) - start < MAX_HELD_BYTES
    }

    async fn value(&self, reader: &mut Reader, key: &str, types: Types) -> Option<()> {
        let start = reader.at;
        if !types.has(Types::STRING) && !self.is_short(reader).await {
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
            // A number of the wrong kind is still a number, unless a string may stand here.
            let types =
                if types.has(Types::NUMBER) && !types.has(Types::STRING) { types.with(Types::NUMBER) } else { types };
            let fits = |json: &String| !json.starts_with('"') && types.has(Types::of_json(json));
            if let Some(json) =
                values::literal(&held).filter(fits).filter(|_| is_whole && !self.schema.lists_string(key, &held))
            {
                reader.write(&json);
                return Some(());
            }
            reader.write("\"");
            reader.write_escaped(&held);
        }
        is_whole.then(|| reader.write("\""))
    }
}
