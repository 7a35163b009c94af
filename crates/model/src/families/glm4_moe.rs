//! GLM-4.5 to 4.7: DeepSeek V3's experts, after plain attention that rotates half of each head.

use anyhow::Result;
use serde_json::{Value, json};

use super::{Builder, Family, deepseek_v3, gguf};
use crate::{AttentionSpec, KindSpec, ModelSpec, QueryKeyNorms};

pub const FAMILY: Family = Family {
    ignored_keys: &["mlp_bias"],
    rotates_partly: true,
    gguf: Some(gguf::deepseek::GLM4_MOE),
    ..Family::new(&[("Glm4MoeForCausalLM", "glm4_moe")], defaults, spec)
};

fn defaults() -> Value {
    json!({
        "max_position_embeddings": 131_072, "num_key_value_heads": 8, "rms_norm_eps": 1e-5, "partial_rotary_factor": 0.5,
        "first_k_dense_replace": 1, "moe_intermediate_size": 1408, "n_routed_experts": 128, "n_shared_experts": 1,
        "num_experts_per_tok": 8, "norm_topk_prob": true, "num_nextn_predict_layers": 1,
    })
}

fn spec(builder: Builder) -> Result<ModelSpec> {
    let norms = if builder.config.flag("use_qk_norm")? { builder.head_norms() } else { QueryKeyNorms::None };
    let attention = AttentionSpec { norms, output_bias: false, ..builder.attention(false)? };
    let dense_layers = builder.config.count("first_k_dense_replace")?;
    deepseek_v3::model(&builder, KindSpec::Attention(attention), |layer| layer < dense_layers)
}
