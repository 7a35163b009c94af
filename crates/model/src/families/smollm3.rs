//! SmolLM3: Llama, with some layers that have no position embedding.

use anyhow::{Context, Result};
use serde_json::{Value, json};

use super::{Builder, Family, gguf};
use crate::ModelSpec;
use crate::config::{Fields, Rope};

pub const FAMILY: Family = Family {
    gguf: Some(gguf::llama::SMOLLM3),
    special_keys: &["no_rope_layers"],
    ..Family::new(&[("SmolLM3ForCausalLM", "smollm3")], defaults, spec)
};

fn defaults() -> Value {
    json!({
        "max_position_embeddings": 32_768, "num_key_value_heads": 4, "rope_theta": 2e6, "tie_word_embeddings": true,
    })
}

fn spec(builder: Builder) -> Result<ModelSpec> {
    builder.model(|layer| {
        let has_rope = has_rope(builder.config, layer.index)?;
        let is_sliding = layer.is_listed_sliding.unwrap_or(builder.config.flag("use_sliding_window")? && !has_rope);
        let attention = match has_rope {
            true => builder.attention(is_sliding)?,
            false => builder.attention_with(is_sliding, Rope::identity())?,
        };
        Ok(builder.dense_layer(attention, builder.mlp()?))
    })
}

fn has_rope(config: Fields, layer: usize) -> Result<bool> {
    // Despite its name, the list has a 1 for each layer that does rotate.
    match config.get::<Vec<u8>>("no_rope_layers")? {
        Some(listed) => {
            Ok(*listed.get(layer).context("`no_rope_layers` has fewer entries than there are layers")? != 0)
        }
        None => Ok(!(layer + 1).is_multiple_of(config.optional_size("no_rope_layer_interval")?.unwrap_or(4))),
    }
}
