//! OLMo 2: a norm after each block and none before it, and norms across all heads.

use anyhow::Result;
use serde_json::{Value, json};

use super::builder::Layer;
use super::{Builder, Family, gguf};
use crate::{AttentionSpec, KindSpec, ModelSpec, QueryKeyNorms};

pub const FAMILY: Family = Family {
    ignored_keys: &["mlp_bias"],
    gguf: Some(gguf::llama::OLMO2),
    ..Family::new(&[("Olmo2ForCausalLM", "olmo2")], defaults, spec)
};

pub(super) fn defaults() -> Value {
    json!({"max_position_embeddings": 2048, "rms_norm_eps": 1e-5, "eos_token_id": 50_279})
}

fn spec(builder: Builder) -> Result<ModelSpec> {
    model(&builder, |_| builder.attention(false))
}

pub(super) fn model(builder: &Builder, attention_of: impl Fn(Layer) -> Result<AttentionSpec>) -> Result<ModelSpec> {
    let norms = QueryKeyNorms::AllHeads([builder.norm("q_norm"), builder.norm("k_norm")]);
    builder.model(|layer| {
        let attention = AttentionSpec { norms, ..attention_of(layer)? };
        Ok(vec![
            builder.post_normed("self_attn", "post_attention_layernorm", KindSpec::Attention(attention)),
            builder.post_normed("mlp", "post_feedforward_layernorm", KindSpec::Mlp(builder.mlp()?)),
        ])
    })
}
