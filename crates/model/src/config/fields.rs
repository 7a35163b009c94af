use anyhow::{Context, Result, ensure};
use serde::de::DeserializeOwned;
use serde_json::{Map, Value};

/// No real model has a size near this, and below it no product of two sizes overflows.
pub const MAX_SIZE: usize = 1 << 26;

/// A JSON object whose errors name the key. A null counts as absent.
#[derive(Clone, Copy)]
pub struct Fields<'a>(pub &'a Map<String, Value>);

impl<'a> Fields<'a> {
    pub fn get<T: DeserializeOwned>(self, key: &str) -> Result<Option<T>> {
        let Some(value) = self.0.get(key).filter(|value| !value.is_null()) else { return Ok(None) };
        let whole = value.as_f64().filter(|number| number.fract() == 0.0).map(|number| Value::from(number as i64));
        let parsed = T::deserialize(value).or_else(|error| whole.map_or(Err(error), T::deserialize));
        parsed.map(Some).with_context(|| format!("`{key}` is not valid"))
    }

    pub fn required<T: DeserializeOwned>(self, key: &str) -> Result<T> {
        self.get(key)?.with_context(|| format!("`{key}` is missing"))
    }

    pub fn flag(self, key: &str) -> Result<bool> {
        Ok(self.get(key)?.unwrap_or(false))
    }

    pub fn optional_size(self, key: &str) -> Result<Option<usize>> {
        let size = self.get(key)?;
        ensure!(size.is_none_or(|size| (1..=MAX_SIZE).contains(&size)), "`{key}` must be from 1 to {MAX_SIZE}");
        Ok(size)
    }

    pub fn size(self, key: &str) -> Result<usize> {
        self.optional_size(key)?.with_context(|| format!("`{key}` is missing"))
    }

    /// A size that may also be zero, as it is where absent.
    pub fn count(self, key: &str) -> Result<usize> {
        if self.is_set(key) { self.size(key) } else { Ok(0) }
    }

    /// The first of `keys` that is present, where a setting has had several names.
    pub fn first_of<'k>(self, keys: &[&'k str]) -> &'k str {
        keys.iter().find(|key| self.0.get(**key).is_some_and(|value| !value.is_null())).unwrap_or(&keys[0])
    }

    pub fn positive(self, key: &str) -> Result<Option<f64>> {
        let number = self.get::<f64>(key)?;
        ensure!(number.is_none_or(|number| number > 0.0), "`{key}` must be above zero");
        Ok(number)
    }

    pub fn object(self, key: &str) -> Result<Option<Fields<'a>>> {
        let value = self.0.get(key).filter(|value| !value.is_null());
        value
            .map(|value| value.as_object().map(Fields).with_context(|| format!("`{key}` must be an object")))
            .transpose()
    }

    /// Whether `key` holds something other than null, false, zero or an empty value.
    pub fn is_set(self, key: &str) -> bool {
        match self.0.get(key) {
            None | Some(Value::Null | Value::Bool(false)) => false,
            Some(Value::Object(map)) => !map.is_empty(),
            Some(Value::Array(list)) => !list.is_empty(),
            Some(other) => other.as_f64() != Some(0.0),
        }
    }

    /// One token id or a list of them.
    pub fn token_ids(self, key: &str) -> Result<Vec<u32>> {
        if self.0.get(key).is_some_and(Value::is_array) {
            self.required(key)
        } else {
            Ok(Vec::from_iter(self.get(key)?))
        }
    }
}
