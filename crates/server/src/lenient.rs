//! Reads JSON as forgivingly as Python's servers do: `5.0` and `"5"` are 5, and a null field is an absent one.

use serde::de::value::{BorrowedStrDeserializer, MapDeserializer, SeqDeserializer};
use serde::de::{DeserializeOwned, Deserializer, IntoDeserializer, Visitor};
use serde_json::{Error, Value};

use crate::error::{ApiError, ApiResult};

/// `location` is where `value` stands in the request, such as `body`.
pub fn read<T: DeserializeOwned>(location: &str, value: &Value) -> ApiResult<T> {
    serde_path_to_error::deserialize(Lenient(value)).map_err(|error| {
        let path = error.path().to_string();
        let separator = if path.starts_with('[') { "" } else { "." };
        let location = if path == "." { location.to_owned() } else { format!("{location}{separator}{path}") };
        // The message quotes the value, which may be a whole prompt.
        ApiError::malformed(&location, error.inner().to_string().chars().take(300).collect::<String>())
    })
}

#[derive(Clone, Copy)]
pub struct Lenient<'a>(pub &'a Value);

impl Lenient<'_> {
    fn number(self) -> Option<f64> {
        self.0.as_f64().or_else(|| self.0.as_str()?.trim().parse().ok())
    }

    fn integer(self) -> Option<i64> {
        let exact = self.0.as_i64().or_else(|| self.0.as_str()?.trim().parse().ok());
        exact.or_else(|| self.number().filter(|x| x.fract() == 0.0 && x.abs() < 2f64.powi(53)).map(|x| x as i64))
    }

    fn boolean(self) -> Option<bool> {
        match (self.0.as_str().map(str::to_ascii_lowercase).as_deref(), self.integer()) {
            (Some("true"), _) | (_, Some(1)) => Some(true),
            (Some("false"), _) | (_, Some(0)) => Some(false),
            _ => None,
        }
    }
}

impl<'a> IntoDeserializer<'a, Error> for Lenient<'a> {
    type Deserializer = Self;

    fn into_deserializer(self) -> Self {
        self
    }
}

macro_rules! coerce {
    ($convert:ident, $visit:ident: $($method:ident)*) => {$(
        fn $method<V: Visitor<'a>>(self, visitor: V) -> Result<V::Value, Error> {
            match self.$convert() {
                Some(value) => visitor.$visit(value),
                None => self.0.$method(visitor),
            }
        }
    )*};
}

impl<'a> Deserializer<'a> for Lenient<'a> {
    type Error = Error;

    coerce!(integer, visit_i64: deserialize_i32 deserialize_i64 deserialize_u32 deserialize_u64);
    coerce!(number, visit_f64: deserialize_f32 deserialize_f64);
    coerce!(boolean, visit_bool: deserialize_bool);

    fn deserialize_any<V: Visitor<'a>>(self, visitor: V) -> Result<V::Value, Error> {
        self.0.deserialize_any(visitor)
    }

    fn deserialize_option<V: Visitor<'a>>(self, visitor: V) -> Result<V::Value, Error> {
        if self.0.is_null() { visitor.visit_none() } else { visitor.visit_some(self) }
    }

    fn deserialize_seq<V: Visitor<'a>>(self, visitor: V) -> Result<V::Value, Error> {
        match self.0 {
            Value::Array(items) => visitor.visit_seq(SeqDeserializer::new(items.iter().map(Lenient))),
            other => other.deserialize_seq(visitor),
        }
    }

    fn deserialize_map<V: Visitor<'a>>(self, visitor: V) -> Result<V::Value, Error> {
        match self.0 {
            Value::Object(map) => visit_entries(map.iter(), visitor),
            other => other.deserialize_map(visitor),
        }
    }

    fn deserialize_struct<V: Visitor<'a>>(self, _: &str, _: &[&str], visitor: V) -> Result<V::Value, Error> {
        match self.0 {
            Value::Object(map) => visit_entries(map.iter().filter(|entry| !entry.1.is_null()), visitor),
            other => other.deserialize_map(ExpectsObject(visitor)),
        }
    }

    fn deserialize_enum<V: Visitor<'a>>(
        self,
        name: &'static str,
        variants: &'static [&'static str],
        visitor: V,
    ) -> Result<V::Value, Error> {
        self.0.deserialize_enum(name, variants, visitor)
    }

    serde::forward_to_deserialize_any! {
        <W: Visitor<'a>>
        i8 i16 i128 u8 u16 u128 char str string bytes byte_buf unit unit_struct newtype_struct tuple tuple_struct
        identifier ignored_any
    }
}

fn visit_entries<'a, V: Visitor<'a>>(
    entries: impl Iterator<Item = (&'a String, &'a Value)>,
    visitor: V,
) -> Result<V::Value, Error> {
    let entries = entries.map(|(key, value)| (BorrowedStrDeserializer::<Error>::new(key), Lenient(value)));
    visitor.visit_map(MapDeserializer::new(entries))
}

/// Keeps the names of our types out of messages.
struct ExpectsObject<V>(V);

impl<'a, V: Visitor<'a>> Visitor<'a> for ExpectsObject<V> {
    type Value = V::Value;

    fn expecting(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        f.write_str("an object")
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[derive(Debug, Default, PartialEq, serde::Deserialize)]
    #[serde(default)]
    struct Fields {
        count: u32,
        share: f32,
        flag: bool,
        ids: Vec<i64>,
        kept: Value,
    }

    #[test]
    fn values_are_coerced_and_free_form_ones_are_kept_as_sent() {
        let body =
            json!({"count": 5.0, "share": "0.5", "flag": "True", "ids": ["7", 8.0], "kept": [1.0, null], "x": 1});
        let expected = Fields { count: 5, share: 0.5, flag: true, ids: vec![7, 8], kept: json!([1.0, null]) };
        assert_eq!(read::<Fields>("body", &body).unwrap(), expected);
        assert_eq!(read::<Fields>("body", &json!({"count": null, "ids": null})).unwrap(), Fields::default());
    }

    #[test]
    fn what_would_lose_information_is_refused_at_its_place() {
        let place = |body| read::<Fields>("body", &body).unwrap_err().param.unwrap();
        assert_eq!(place(json!({"count": 5.5})), "body.count");
        assert_eq!(place(json!({"count": -1})), "body.count");
        assert_eq!(place(json!({"flag": 2})), "body.flag");
        assert_eq!(place(json!({"ids": [1, 1e19]})), "body.ids[1]");
        assert_eq!(place(json!([])), "body");
    }
}
