//! What kind of model a path holds.

use std::path::Path;

use anyhow::Result;
use serde_json::{Map, Value};

use crate::config::{Fields, class_name, read_config};
use crate::encoder;
use crate::pooling::Purpose;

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
            _ if encoder::family(Fields(&config)).is_some() => Self::Encoder,
            Some("whisper") => Self::Whisper,
            _ => Self::Decoder,
        }
    }
}

impl Purpose {
    /// What the checkpoint was saved for. `None` is generating text.
    pub fn of(path: &Path, overrides: &Map<String, Value>) -> Result<Option<Self>> {
        let config = read_config(path, overrides)?;
        let is_encoder = Architecture::of(path) == Architecture::Encoder;
        Ok(match class_name(&config).unwrap_or_default() {
            name if name.ends_with("ForSequenceClassification") => Some(Self::Classify),
            name if name.ends_with("ForTokenClassification") => Some(Self::ClassifyTokens),
            name if name.ends_with("Model") || is_encoder => Some(Self::Embed),
            _ => None,
        })
    }
}
