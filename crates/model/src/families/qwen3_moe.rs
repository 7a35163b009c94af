//! Qwen3 with a mixture of experts in some or all layers.

use anyhow::{Context, Result};
use serde_json::{Value, json};

use super::{Builder, Family, gguf};
use crate::{AttentionSpec, KindSpec, ModelSpec, MoeSpec};

pub const FAMILY: Family = Family {
    ignored_keys: &["mlp_bias"],
    gguf: Some(gguf::qwen::QWEN3_MOE),
    ..Family::new(&[("Qwen3MoeForCausalLM", "qwen3_moe")], defaults, spec)
};

fn defaults() -> Value {
    json!({
        "max_position_embeddings": 32_768, "num_key_value_heads": 4, "sliding_window": 4096,
        "num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768,
    })
}

fn spec(builder: Builder) -> Result<ModelSpec> {
    builder.model(|layer| {
        let attention = builder.attention(builder.config.flag("use_sliding_window")?)?;
        let attention = AttentionSpec { norms: builder.head_norms(), ..attention };
        Ok(match experts(&builder, layer.index).context("in the expert settings")? {
            Some(experts) => builder.layer(attention, "mlp", KindSpec::Moe(experts)),
            None => builder.dense_layer(attention, builder.mlp()?),
        })
    })
}

/// `None` for a dense layer.
pub(super) fn experts(builder: &Builder, layer: usize) -> Result<Option<MoeSpec>> {
    let config = builder.config;
    let is_listed_dense = config.get::<Vec<usize>>("mlp_only_layers")?.unwrap_or_default().contains(&layer);
    let sparse_step = config.optional_size("decoder_sparse_step")?.unwrap_or(1);
    if is_listed_dense || !(layer + 1).is_multiple_of(sparse_step) {
        return Ok(None);
    }
    let experts = config.size(config.first_of(&["num_local_experts", "num_experts"]))?;
    let expert = builder.mlp_of_width("moe_intermediate_size")?;
    Ok(Some(MoeSpec::new(experts, config.size("num_experts_per_tok")?, config.flag("norm_topk_prob")?, expert)))
}
