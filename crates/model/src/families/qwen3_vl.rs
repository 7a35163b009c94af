//! Qwen3-VL: Qwen3 or its mixture of experts, with multimodal RoPE.

use anyhow::{Context, Result};
use serde_json::{Value, json};

use super::{Builder, Family, gguf, qwen3_moe};
use crate::config::Rope;
use crate::weights::{ExpertOrder, TensorNames};
use crate::{AttentionSpec, KindSpec, ModelSpec, MoeSpec};

pub const FAMILY: Family = Family {
    ignored_keys: &["mlp_bias"],
    has_text_config: true,
    gguf: Some(gguf::qwen::QWEN3_VL),
    ..Family::new(&[("Qwen3VLForConditionalGeneration", "qwen3_vl")], defaults, spec)
};

pub const WITH_EXPERTS: Family = Family {
    architectures: &[("Qwen3VLMoeForConditionalGeneration", "qwen3_vl_moe")],
    defaults: experts_defaults,
    spec: experts_spec,
    gguf: Some(gguf::qwen::QWEN3_VL_MOE),
    ..FAMILY
};

fn defaults() -> Value {
    json!({"max_position_embeddings": 128_000, "num_key_value_heads": 32, "head_dim": 128, "rope_theta": 5e5})
}

fn experts_defaults() -> Value {
    json!({
        "max_position_embeddings": 128_000, "num_key_value_heads": 16, "rope_theta": 5e5, "num_experts": 60,
        "num_experts_per_tok": 4, "moe_intermediate_size": 1408,
    })
}

fn attention(builder: &Builder) -> Result<AttentionSpec> {
    let settings = Rope::settings(builder.config, "rope_theta", false, true)?;
    let rope = Rope::parse_multimodal(settings, [20, 20], |settings| builder.rope(settings))?;
    Ok(AttentionSpec { norms: builder.head_norms(), ..builder.attention_with(false, rope)? })
}

fn spec(builder: Builder) -> Result<ModelSpec> {
    builder.model(|_| Ok(builder.dense_layer(attention(&builder)?, builder.mlp()?)))
}

fn experts_spec(builder: Builder) -> Result<ModelSpec> {
    let spec = builder.model(|layer| {
        let kind = match qwen3_moe::experts(&builder, layer.index).context("in the expert settings")? {
            Some(experts) => KindSpec::Moe(MoeSpec { renormalize: true, peft_reads_experts: false, ..experts }),
            None => KindSpec::Mlp(builder.mlp()?),
        };
        Ok(builder.layer(attention(&builder)?, "mlp", kind))
    })?;
    // Transformers saves them in another order than Qwen published.
    Ok(ModelSpec { tensor_names: TensorNames { expert_order: ExpertOrder::Either, ..Default::default() }, ..spec })
}
