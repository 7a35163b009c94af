//! Qwen3-Next: the blocks of Qwen3.5's experts model, with DeltaNet's projections fused.

use anyhow::Result;
use serde_json::{Value, json};

use super::{Builder, Family, gguf, merged, qwen2_moe, qwen3_5, qwen3_5_moe};
use crate::ModelSpec;

pub const FAMILY: Family = Family {
    ignored_keys: &["mlp_bias"],
    special_keys: &["shared_expert_intermediate_size"],
    rotates_partly: true,
    gguf: Some(gguf::qwen::QWEN3_NEXT),
    ..Family::new(&[("Qwen3NextForCausalLM", "qwen3_next")], defaults, spec)
};

fn defaults() -> Value {
    merged(qwen3_5_moe::defaults(), json!({"num_experts": 512, "num_experts_per_tok": 10}))
}

fn spec(builder: Builder) -> Result<ModelSpec> {
    qwen3_5::model(builder, true, qwen2_moe::feed_forward)
}
