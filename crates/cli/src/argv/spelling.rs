//! YAML reads `1.10` as 1.1, `007` as 7 and `no` as false. A name, a path or a key must stay as it was written.

use std::fmt;

use serde::Deserialize;
use serde::de::{DeserializeSeed, Deserializer, MapAccess, SeqAccess, Visitor};
use serde_json::Value;
use tokenmill_library::values::Object;

/// Reads a document a second time, with the numbers under some keys as text.
///
/// The first reading must take `yes` and `off` for booleans, and this one for text.
#[derive(Clone, Copy)]
pub struct Spelling<'a> {
    /// What the first reading made of this part.
    value: &'a Value,
    part: Part,
    takes_text: &'a dyn Fn(&str) -> bool,
}

#[derive(Clone, Copy)]
enum Part {
    /// The document, or its list of models.
    Flags,
    Text,
    /// Inside a flag's JSON, where PyYAML's booleans are meant.
    Json,
    Other,
}

impl<'a> Spelling<'a> {
    pub fn of(document: &'a Value, takes_text: &'a dyn Fn(&str) -> bool) -> Self {
        Self { value: document, part: Part::Flags, takes_text }
    }
}

impl<'de> DeserializeSeed<'de> for Spelling<'_> {
    type Value = Value;

    fn deserialize<D: Deserializer<'de>>(self, deserializer: D) -> Result<Value, D::Error> {
        match (self.part, self.value) {
            (Part::Flags | Part::Text, Value::Number(_)) => String::deserialize(deserializer).map(Value::String),
            (Part::Flags | Part::Text, Value::Array(_)) => deserializer.deserialize_seq(self),
            (Part::Flags, Value::Object(_)) => deserializer.deserialize_map(self),
            (Part::Other | Part::Json, Value::Array(_)) => {
                deserializer.deserialize_seq(Self { part: Part::Json, ..self })
            }
            (Part::Other | Part::Json, Value::Object(_)) => {
                deserializer.deserialize_map(Self { part: Part::Json, ..self })
            }
            (Part::Json, Value::Bool(_)) => Value::deserialize(deserializer).map(|text| match text.as_str() {
                // These are booleans in YAML 1.1, but not in PyYAML.
                Some("y" | "Y" | "n" | "N") => text,
                _ => self.value.clone(),
            }),
            _ => Value::deserialize(deserializer),
        }
    }
}

impl<'de> Visitor<'de> for Spelling<'_> {
    type Value = Value;

    fn expecting(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str("what was read before")
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut seq: A) -> Result<Value, A::Error> {
        let mut items = Vec::new();
        while let Some(item) = seq.next_element_seed(Self { value: &self.value[items.len()], ..self })? {
            items.push(item);
        }
        Ok(items.into())
    }

    fn visit_map<A: MapAccess<'de>>(self, mut map: A) -> Result<Value, A::Error> {
        let mut entries = Object::new();
        while let Some(key) = map.next_key::<String>()? {
            let part = match key.as_str() {
                _ if matches!(self.part, Part::Json) || key.contains('.') => Part::Json,
                "models" => Part::Flags,
                flag if (self.takes_text)(flag) => Part::Text,
                _ => Part::Other,
            };
            let value = map.next_value_seed(Self { value: &self.value[&key], part, ..self })?;
            entries.insert(key, value);
        }
        Ok(entries.into())
    }
}
