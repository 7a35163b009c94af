//! What kind of model a path holds.

use std::path::Path;

use anyhow::Result;
use serde_json::{Map, Value};

use crate::config::apply_overrides;
use crate::encoder::Family;
use crate::files::read_optional_json;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Architecture {
    Decoder,
    Encoder,
    Whisper,
}

impl Architecture {
    /// Whatever is not known counts as a decoder, whose loader then says what is wrong with it.
    pub fn of(path: &Path) -> Self {
        let config = read_config(path, &Map::new()).unwrap_or_default();
        match config.get("model_type").and_then(Value::as_str) {
            Some(name) if Family::named(name).is_some() => Self::Encoder,
            Some("whisper") => Self::Whisper,
            _ => Self::Decoder,
        }
    }
}

/// A folder's `config.json`, with overrides. A GGUF file has only the overrides.
pub(crate) fn read_config(path: &Path, overrides: &Map<String, Value>) -> Result<Map<String, Value>> {
    let mut config = read_optional_json(&path.join("config.json"))?;
    apply_overrides(&mut config, overrides);
    Ok(config)
}

/// The Transformers class that saved the checkpoint.
pub(crate) fn class_name(config: &Map<String, Value>) -> Option<&str> {
    config.get("architectures")?.get(0)?.as_str()
}
