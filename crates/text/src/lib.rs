//! Everything between users' text and the engine's token ids.

mod children;
mod detokenizer;
mod fill;
pub mod format;
pub mod grammar;
mod json_stats;
mod limiter;
pub mod parse;
mod python_json;
pub mod sandbox;
pub mod schema;
mod stack;
mod template;
mod tokenizer;

use std::path::Path;

use anyhow::Result;
pub use detokenizer::{Detokenizer, TextOptions};
pub use json_stats::JsonStats;
use serde_json::{Map, Value};
pub use template::{
    ChatTemplate, ContentFormat, Conversation, Hints, INVALID_ARGUMENTS, Parser, Profile, TemplateFault, given_template,
};
pub use tokenizer::{Frame, Tokenizer};
use tokenmill_common::files::read_optional_json;
use tokenmill_common::lock;

/// A model's tokenizer and what its chat templates need.
pub struct ModelText {
    pub tokenizer: Tokenizer,
    /// The source of the default template, and of the one for requests with tools if that differs.
    pub template: Option<String>,
    pub tool_template: Option<String>,
    /// `bos_token` and the like.
    pub special_tokens: Map<String, Value>,
    pub response_template: Option<format::ResponseTemplate>,
}

impl ModelText {
    pub fn from_folder(folder: &Path) -> Result<Self> {
        let config = read_optional_json(&folder.join("tokenizer_config.json"))?;
        let mut special_tokens = Map::new();
        for (key, value) in read_optional_json(&folder.join("special_tokens_map.json"))?.iter().chain(&config) {
            if let Some(text) = value.get("content").unwrap_or(value).as_str().filter(|_| key.ends_with("_token")) {
                special_tokens.insert(key.clone(), text.into());
            }
        }
        let [template, tool_template] = template::sources(folder, &config)?;
        let response_template =
            config.get("response_template").filter(|value| !value.is_null()).cloned().map(format::ResponseTemplate);
        Ok(Self {
            tokenizer: Tokenizer::from_folder(folder)?,
            template,
            tool_template,
            special_tokens,
            response_template,
        })
    }

    pub fn from_gguf(metadata: &Map<String, Value>) -> Result<Self> {
        let text = |key: &str| Some(metadata.get(key)?.as_str()?.to_owned());
        let token = |(name, key): (&str, &str)| {
            let id = metadata.get(&format!("tokenizer.ggml.{key}_token_id"))?.as_u64()?;
            Some((format!("{name}_token"), metadata.get("tokenizer.ggml.tokens")?.get(id as usize)?.clone()))
        };
        Ok(Self {
            tokenizer: Tokenizer::from_gguf(metadata)?,
            template: text("tokenizer.chat_template"),
            tool_template: text("tokenizer.chat_template.tool_use"),
            special_tokens: [("bos", "bos"), ("eos", "eos"), ("unk", "unknown"), ("pad", "padding")]
                .into_iter()
                .filter_map(token)
                .collect(),
            response_template: None,
        })
    }

    /// The tokenizer's own end-of-sequence token.
    pub fn eos_token_id(&self) -> Option<u32> {
        self.tokenizer.id_of(self.special_tokens.get("eos_token")?.as_str()?)
    }
}
