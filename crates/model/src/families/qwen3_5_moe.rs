//! Qwen3.5 with Qwen2-MoE's experts in every layer.

use anyhow::Result;
use serde_json::{Value, json};

use super::{Builder, Family, gguf, merged, qwen2_moe, qwen3_5};
use crate::{KindSpec, ModelSpec, MoeSpec};

pub const FAMILY: Family = Family {
    ignored_keys: &["mlp_bias", "norm_topk_prob", "mlp_only_layers", "decoder_sparse_step"],
    special_keys: &["shared_expert_intermediate_size"],
    has_text_config: true,
    rotates_partly: true,
    gguf: Some(gguf::qwen::QWEN3_5_MOE),
    ..Family::new(
        &[("Qwen3_5MoeForCausalLM", "qwen3_5_moe_text"), ("Qwen3_5MoeForConditionalGeneration", "qwen3_5_moe")],
        defaults,
        spec,
    )
};

pub(super) fn defaults() -> Value {
    let own = json!({
        "num_key_value_heads": 2, "moe_intermediate_size": 512, "shared_expert_intermediate_size": 512,
        "num_experts": 256, "num_experts_per_tok": 8, "norm_topk_prob": true,
    });
    merged(qwen3_5::defaults(), own)
}

fn spec(builder: Builder) -> Result<ModelSpec> {
    qwen3_5::model(builder, false, |builder, layer| match qwen2_moe::feed_forward(builder, layer)? {
        KindSpec::Moe(experts) => Ok(KindSpec::Moe(MoeSpec { peft_reads_experts: false, ..experts })),
        dense => Ok(dense),
    })
}
