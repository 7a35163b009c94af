//! Gemma 3: norms on both sides of each block, and sliding layers with a rotary embedding of their own.

use anyhow::Result;
use serde_json::{Value, json};
use tokenmill_backend::Activation;

use super::builder::activation;
use super::{Builder, Family, gguf};
use crate::config::{Fields, Rope};
use crate::{AttentionSpec, BlockSpec, KindSpec, ModelSpec};

pub const FAMILY: Family = Family {
    ignored_keys: &["hidden_act", "mlp_bias", "original_max_position_embeddings"],
    has_text_config: true,
    gguf: Some(gguf::gemma::GEMMA3),
    ..Family::new(&[("Gemma3ForCausalLM", "gemma3_text"), ("Gemma3ForConditionalGeneration", "gemma3")], defaults, spec)
};

fn defaults() -> Value {
    json!({
        "vocab_size": 262_208, "hidden_size": 2304, "intermediate_size": 9216, "num_hidden_layers": 26,
        "num_attention_heads": 8, "num_key_value_heads": 4, "head_dim": 256, "max_position_embeddings": 131_072,
        "tie_word_embeddings": true, "query_pre_attn_scalar": 256, "sliding_window": 4096, "rope_theta": 1e6,
        "eos_token_id": 1,
    })
}

fn spec(mut builder: Builder) -> Result<ModelSpec> {
    let config = builder.config;
    builder.activation = activation(config, "hidden_activation")?.unwrap_or(Activation::GeluTanh);
    builder.norm_offset = 1.0;
    let scalar = config.positive("query_pre_attn_scalar")?.unwrap_or(builder.heads.head_size as f64);
    let period = config.optional_size("sliding_window_pattern")?.unwrap_or(6);
    let spec = builder.model(|layer| {
        let is_sliding = layer.is_listed_sliding.unwrap_or(!(layer.index + 1).is_multiple_of(period));
        let attention = AttentionSpec {
            scale: scalar.powf(-0.5) as f32,
            norms: builder.head_norms(),
            ..builder.attention_with(is_sliding, rope(&builder, is_sliding)?)?
        };
        Ok(layer_of(&builder, attention, KindSpec::Mlp(builder.mlp()?)))
    })?;
    Ok(ModelSpec { embedding_scale: (builder.hidden_size as f32).sqrt(), ..spec })
}

/// Attention and then `feed_forward`, each between two norms.
pub(super) fn layer_of(builder: &Builder, attention: AttentionSpec, feed_forward: KindSpec) -> Vec<BlockSpec> {
    vec![
        builder.sandwich("self_attn", ["input_layernorm", "post_attention_layernorm"], KindSpec::Attention(attention)),
        builder.sandwich("mlp", ["pre_feedforward_layernorm", "post_feedforward_layernorm"], feed_forward),
    ]
}

fn rope(builder: &Builder, is_sliding: bool) -> Result<Rope> {
    let theta_key = if is_sliding { "rope_local_base_freq" } else { "rope_theta" };
    let settings = Rope::settings(builder.config, theta_key, is_sliding, !is_sliding)?;
    let mut rope = builder.rope(Fields(&settings))?;
    if settings.get("rope_type").is_some_and(|kind| kind == "linear") {
        // `max_position_embeddings` already counts the stretched positions.
        rope.context = None;
    }
    Ok(rope)
}
