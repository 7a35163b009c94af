//! GLM-4.7-Flash: DeepSeek V3's blocks in other sizes.

use anyhow::Result;
use serde_json::{Value, json};

use super::{Builder, Family, deepseek_v3, gguf, merged};
use crate::ModelSpec;

pub const FAMILY: Family = Family {
    ignored_keys: deepseek_v3::FAMILY.ignored_keys,
    gguf: Some(gguf::deepseek::DEEPSEEK2),
    ..Family::new(&[("Glm4MoeLiteForCausalLM", "glm4_moe_lite")], defaults, spec)
};

fn defaults() -> Value {
    let own = json!({
        "max_position_embeddings": 202_752, "rms_norm_eps": 1e-5, "q_lora_rank": 768, "qk_nope_head_dim": 192,
        "v_head_dim": 256, "moe_intermediate_size": 1536, "n_routed_experts": 64, "num_experts_per_tok": 4, "n_group": 1,
        "topk_group": 1, "routed_scaling_factor": 1.8,
    });
    merged(deepseek_v3::defaults(), own)
}

fn spec(builder: Builder) -> Result<ModelSpec> {
    let types = builder.config.get::<Vec<String>>("mlp_layer_types")?.unwrap_or(vec!["dense".into()]);
    let is_dense = |layer: usize| types.get(layer).is_some_and(|kind| kind != "sparse");
    deepseek_v3::model(&builder, deepseek_v3::latent_attention(&builder)?, is_dense)
}
