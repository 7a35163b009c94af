//! BPE without the library's cache of words.
//!
//! That cache saves a tenth of the time at most, and each thread has its own. It can take 64 MB, since to a tokenizer
//! that does not split at spaces a whole prompt is a word. It can only be turned off before the tokenizer is built.

use std::collections::HashMap;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Deserializer};
use tokenizers::models::bpe::{BPE, BpeTrainer};
use tokenizers::{Model, ModelWrapper, Result, Token};

pub struct Uncached(BPE);

impl<'a> Deserialize<'a> for Uncached {
    fn deserialize<D: Deserializer<'a>>(deserializer: D) -> std::result::Result<Self, D::Error> {
        let mut model = BPE::deserialize(deserializer)?;
        model.resize_cache(0);
        Ok(Self(model))
    }
}

impl From<Uncached> for ModelWrapper {
    fn from(model: Uncached) -> Self {
        model.0.into()
    }
}

impl Model for Uncached {
    type Trainer = BpeTrainer;

    fn tokenize(&self, sequence: &str) -> Result<Vec<Token>> {
        self.0.tokenize(sequence)
    }

    fn token_to_id(&self, token: &str) -> Option<u32> {
        self.0.token_to_id(token)
    }

    fn id_to_token(&self, id: u32) -> Option<String> {
        self.0.id_to_token(id)
    }

    fn get_vocab(&self) -> HashMap<String, u32> {
        self.0.get_vocab()
    }

    fn get_vocab_size(&self) -> usize {
        self.0.get_vocab_size()
    }

    fn save(&self, folder: &Path, prefix: Option<&str>) -> Result<Vec<PathBuf>> {
        self.0.save(folder, prefix)
    }

    fn get_trainer(&self) -> BpeTrainer {
        self.0.get_trainer()
    }
}
