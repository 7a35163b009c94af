//! MiniMax M2: Mixtral with sigmoid routing, norms across all heads, and heads that rotate in part.

use anyhow::Result;
use serde_json::{Map, Value, json};

use super::{Builder, Family, GgufFamily, mixtral};
use crate::config::Fields;
use crate::{AttentionSpec, ModelSpec, MoeSpec, QueryKeyNorms, SigmoidSpec};

pub const FAMILY: Family = Family {
    ignored_keys: &["attention_bias", "mlp_bias"],
    rotates_partly: true,
    prepare: rotate_partly,
    gguf: Some(GgufFamily::new("minimax-m2")),
    ..Family::new(&[("MiniMaxM2ForCausalLM", "minimax_m2")], defaults, spec)
};

fn defaults() -> Value {
    json!({
        "max_position_embeddings": 196_608, "num_key_value_heads": 8, "head_dim": 128, "rope_theta": 5e6,
        "num_local_experts": 256, "num_experts_per_tok": 8, "eos_token_id": 200_020,
    })
}

fn rotate_partly(config: &mut Map<String, Value>) -> Result<()> {
    if let Some(rotated) = Fields(config).optional_size("rotary_dim")? {
        // The half keeps the product from rounding down.
        let share = (rotated as f64 + 0.5) / Fields(config).size("head_dim")? as f64;
        config.entry("partial_rotary_factor").or_insert(share.into());
    }
    Ok(())
}

fn spec(builder: Builder) -> Result<ModelSpec> {
    let norms = QueryKeyNorms::AllHeads([builder.norm("q_norm"), builder.norm("k_norm")]);
    let sigmoid = Some(SigmoidSpec { bias: Some("e_score_correction_bias"), groups: [1, 1], scale: 1.0 });
    let attention = AttentionSpec { norms, ..builder.attention(false)? };
    mixtral::model(&builder, attention, MoeSpec { sigmoid, ..mixtral::experts(&builder)? })
}
