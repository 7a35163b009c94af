//! What kind of model a path holds.

use std::path::Path;

use serde_json::{Map, Value};

use crate::config::read_config;
use crate::encoder::Family;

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
