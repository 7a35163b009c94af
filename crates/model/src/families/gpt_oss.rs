//! gpt-oss: attention sinks, a short window in every other layer, and experts with biases and a clamped SwiGLU.

use anyhow::Result;
use serde_json::{Value, json};
use tokenmill_backend::Activation;

use super::{Builder, Family, gguf};
use crate::config::{Fields, Rope};
use crate::weights::{ExpertOrder, TensorNames};
use crate::{AttentionSpec, GateLayout, KindSpec, MlpSpec, ModelSpec, MoeSpec};

pub const FAMILY: Family = Family {
    ignored_keys: &["hidden_act"],
    gguf: Some(gguf::llama::GPT_OSS),
    ..Family::new(&[("GptOssForCausalLM", "gpt_oss")], defaults, spec)
};

fn defaults() -> Value {
    json!({
        "max_position_embeddings": 131_072, "num_key_value_heads": 8, "head_dim": 64, "sliding_window": 128,
        "rms_norm_eps": 1e-5, "rope_theta": 150_000, "attention_bias": true, "num_local_experts": 128,
        "num_experts_per_tok": 4,
    })
}

fn spec(builder: Builder) -> Result<ModelSpec> {
    let config = builder.config;
    let activation = Activation::ClampedSwiglu {
        alpha: config.positive("swiglu_alpha")?.unwrap_or(1.702) as f32,
        limit: config.positive("swiglu_limit")?.unwrap_or(7.0) as f32,
    };
    let expert = MlpSpec { activation, bias: true, gate: GateLayout::Alternating, ..builder.mlp()? };
    let count = config.size(config.first_of(&["num_experts", "num_local_experts"]))?;
    let experts = MoeSpec::new(count, config.size("num_experts_per_tok")?, true, expert);
    let experts = MoeSpec { router: "router", router_bias: true, peft_reads_experts: false, ..experts };
    let yarn = json!({"rope_type": "yarn", "factor": 32, "truncate": false, "original_max_position_embeddings": 4096});
    let rope = builder.rope(Fields(&Rope::settings_or(config, yarn)?))?;
    let spec = builder.model(|layer| {
        let is_sliding = layer.is_listed_sliding.unwrap_or(layer.index.is_multiple_of(2));
        let attention = AttentionSpec { has_sinks: true, ..builder.attention_with(is_sliding, rope.clone())? };
        Ok(builder.layer(attention, "mlp", KindSpec::Moe(experts)))
    })?;
    Ok(ModelSpec { tensor_names: TensorNames { expert_order: ExpertOrder::Inputs, ..Default::default() }, ..spec })
}
