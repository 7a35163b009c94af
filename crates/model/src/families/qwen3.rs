//! Qwen3: a norm on each head of the queries and keys.

use anyhow::Result;
use serde_json::{Value, json};

use super::qwen2::is_sliding;
use super::{Builder, Family, GgufFamily};
use crate::{AttentionSpec, ModelSpec};

pub const FAMILY: Family = Family {
    ignored_keys: &["mlp_bias"],
    gguf: Some(GgufFamily::new("qwen3")),
    ..Family::new(&[("Qwen3ForCausalLM", "qwen3")], defaults, spec)
};

fn defaults() -> Value {
    json!({
        "max_position_embeddings": 32_768, "num_key_value_heads": 32, "head_dim": 128, "sliding_window": 4096,
        "max_window_layers": 28,
    })
}

fn spec(builder: Builder) -> Result<ModelSpec> {
    builder.model(|layer| {
        let attention = builder.attention(is_sliding(builder.config, layer)?)?;
        let attention = AttentionSpec { norms: builder.head_norms(), ..attention };
        Ok(builder.dense_layer(attention, builder.mlp()?))
    })
}
