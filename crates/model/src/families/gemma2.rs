//! Gemma 2: Gemma 3's layers without norms on the heads, and with soft caps on scores and logits.

use anyhow::Result;
use serde_json::{Value, json};
use tokenmill_backend::Activation;

use super::builder::activation;
use super::{Builder, Family, gemma3, gguf};
use crate::{AttentionSpec, KindSpec, ModelSpec};

pub const FAMILY: Family = Family {
    ignored_keys: &["hidden_act", "mlp_bias"],
    special_keys: &["attn_logit_softcapping", "final_logit_softcapping"],
    gguf: Some(gguf::gemma::GEMMA2),
    ..Family::new(&[("Gemma2ForCausalLM", "gemma2")], defaults, spec)
};

fn defaults() -> Value {
    json!({
        "num_key_value_heads": 4, "head_dim": 256, "max_position_embeddings": 8192, "tie_word_embeddings": true,
        "query_pre_attn_scalar": 256, "sliding_window": 4096, "attn_logit_softcapping": 50, "final_logit_softcapping": 30,
        "eos_token_id": 1,
    })
}

fn spec(mut builder: Builder) -> Result<ModelSpec> {
    let config = builder.config;
    builder.activation = activation(config, "hidden_activation")?.unwrap_or(Activation::GeluTanh);
    builder.norm_offset = 1.0;
    let scalar = config.positive("query_pre_attn_scalar")?.unwrap_or(builder.heads.head_size as f64);
    let spec = builder.model(|layer| {
        let attention = AttentionSpec {
            scale: scalar.powf(-0.5) as f32,
            score_cap: config.positive("attn_logit_softcapping")?.map(|cap| cap as f32),
            ..builder.attention(layer.is_listed_sliding.unwrap_or(layer.index.is_multiple_of(2)))?
        };
        Ok(gemma3::layer_of(&builder, attention, KindSpec::Mlp(builder.mlp()?)))
    })?;
    let logit_cap = config.positive("final_logit_softcapping")?.map(|cap| cap as f32);
    Ok(ModelSpec { embedding_scale: (builder.hidden_size as f32).sqrt(), logit_cap, ..spec })
}
