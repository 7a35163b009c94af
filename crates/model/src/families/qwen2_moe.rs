//! Qwen2-MoE: Qwen2 with experts, beside one that every token uses as far as a gate allows.

use anyhow::{Context, Result};
use serde_json::{Value, json};

use super::{Builder, Family, gguf, qwen3_moe};
use crate::{AttentionSpec, KindSpec, ModelSpec, MoeSpec, SharedExpertSpec};

pub const FAMILY: Family = Family {
    ignored_keys: &["attention_bias", "mlp_bias"],
    special_keys: &["shared_expert_intermediate_size"],
    gguf: Some(gguf::qwen::QWEN2_MOE),
    ..Family::new(&[("Qwen2MoeForCausalLM", "qwen2_moe")], defaults, spec)
};

fn defaults() -> Value {
    json!({
        "max_position_embeddings": 32_768, "num_key_value_heads": 16, "sliding_window": 4096, "max_window_layers": 28,
        "moe_intermediate_size": 1408, "shared_expert_intermediate_size": 5632, "num_experts": 60,
        "num_experts_per_tok": 4, "qkv_bias": true,
    })
}

fn spec(builder: Builder) -> Result<ModelSpec> {
    let config = builder.config;
    builder.model(|layer| {
        let by_place = layer.index.is_multiple_of(2) && layer.index < config.count("max_window_layers")?;
        let is_sliding = config.flag("use_sliding_window")? && layer.is_listed_sliding.unwrap_or(by_place);
        let attention = AttentionSpec { input_bias: config.flag("qkv_bias")?, ..builder.attention(is_sliding)? };
        Ok(builder.layer(attention, "mlp", feed_forward(&builder, layer.index)?))
    })
}

pub(super) fn feed_forward(builder: &Builder, layer: usize) -> Result<KindSpec> {
    let Some(experts) = qwen3_moe::experts(builder, layer).context("in the expert settings")? else {
        return Ok(KindSpec::Mlp(builder.mlp()?));
    };
    let mlp = builder.mlp_of_width("shared_expert_intermediate_size")?;
    let shared = SharedExpertSpec { name: "mlp.shared_expert", mlp, is_gated: true };
    Ok(KindSpec::Moe(MoeSpec { shared: Some(shared), ..experts }))
}
