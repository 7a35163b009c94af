//! Llama 2 and 3, and the many models that use their class, such as SmolLM2.

use anyhow::Result;
use serde_json::{Value, json};

use super::{Builder, Family, gguf};
use crate::ModelSpec;

pub const FAMILY: Family =
    Family { gguf: Some(gguf::llama::LLAMA), ..Family::new(&[("LlamaForCausalLM", "llama")], defaults, spec) };

fn defaults() -> Value {
    json!({"max_position_embeddings": 2048})
}

fn spec(builder: Builder) -> Result<ModelSpec> {
    builder.model(|_| Ok(builder.dense_layer(builder.attention(false)?, builder.mlp()?)))
}
