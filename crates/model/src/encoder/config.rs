//! An encoder as plain data.

use anyhow::{Result, ensure};

use crate::config::{Fields, Rope};
use crate::pooling::{Pooling, Squash};
use crate::transformer::TransformerSpec;

#[derive(Clone, Debug)]
pub struct EncoderConfig {
    pub vocab_size: usize,
    /// The longest input.
    pub max_tokens: usize,
    pub(crate) transformer: TransformerSpec,
    /// What names start with in a checkpoint that has a head.
    pub(crate) prefix: &'static str,
    pub(crate) words: &'static str,
    pub(crate) embedding_scale: f32,
    /// Rows of the position table and of the token type table, where there are those.
    pub(crate) positions: Option<usize>,
    pub(crate) token_types: Option<usize>,
    /// RoBERTa counts positions from after this id, and gives the token itself this position.
    pub(crate) padding: Option<u32>,
    pub(crate) ropes: Vec<Rope>,
    /// Whether all layers share a learned bias by distance.
    pub(crate) has_relative_bias: bool,
    pub(crate) embedding_norm: Option<&'static str>,
    pub(crate) final_norm: Option<&'static str>,
    /// Unless the model's files say otherwise.
    pub(crate) pooling: Pooling,
    pub(crate) head: Option<ClassifierSpec>,
}

/// A dense layer, perhaps a LayerNorm, and a layer with an output for each class.
#[derive(Clone, Copy, Debug)]
pub struct ClassifierSpec {
    pub dense: &'static str,
    pub bias: bool,
    pub squash: Squash,
    /// With one, tokens are classified through all three layers, and otherwise through `classifier` alone.
    pub norm: Option<&'static str>,
    pub output: &'static str,
}

impl EncoderConfig {
    /// With BERT's word embeddings and their norm, and no positions.
    pub(super) fn new(config: Fields, transformer: TransformerSpec, usual_positions: usize) -> Result<Self> {
        ensure!(!config.is_set("is_decoder"), "`is_decoder` is not supported");
        Ok(Self {
            vocab_size: config.size("vocab_size")?,
            max_tokens: config.optional_size("max_position_embeddings")?.unwrap_or(usual_positions),
            transformer,
            prefix: "",
            words: "embeddings.word_embeddings",
            embedding_scale: 1.0,
            positions: None,
            token_types: None,
            padding: None,
            ropes: Vec::new(),
            has_relative_bias: false,
            embedding_norm: Some("embeddings.LayerNorm"),
            final_norm: None,
            pooling: Pooling::Cls,
            head: None,
        })
    }

    /// The memory that one token of a step takes.
    pub fn row_bytes(&self) -> usize {
        size_of::<f32>() * (7 * self.transformer.width + 3 * self.transformer.intermediate_size)
    }
}
