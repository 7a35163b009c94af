//! A prompt in each form that it may be given in.

use serde::Deserialize;

use super::{ImagePrompt, Templating as Chat};

#[derive(Clone, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Prompt {
    Text(String),
    Tokens(Vec<u32>),
    /// Tool calls and reasoning stay in the output's text.
    Chat(Box<Chat>),
    Images(Box<ImagePrompt>),
}

impl From<&str> for Prompt {
    fn from(text: &str) -> Self {
        Self::Text(text.into())
    }
}

impl From<Vec<u32>> for Prompt {
    fn from(ids: Vec<u32>) -> Self {
        Self::Tokens(ids)
    }
}

impl From<Chat> for Prompt {
    fn from(chat: Chat) -> Self {
        Self::Chat(Box::new(chat))
    }
}
