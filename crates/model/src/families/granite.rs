//! Granite: Llama, with multipliers on the embedding, the attention scores, each block's result and the logits.

use anyhow::Result;
use serde_json::{Value, json};

use super::builder::Layer;
use super::{Builder, Family, gguf};
use crate::{AttentionSpec, BlockSpec, KindSpec, ModelSpec};

pub const FAMILY: Family =
    Family { gguf: Some(gguf::hybrids::GRANITE), ..Family::new(&[("GraniteForCausalLM", "granite")], defaults, spec) };

fn defaults() -> Value {
    json!({"max_position_embeddings": 2048})
}

fn spec(builder: Builder) -> Result<ModelSpec> {
    let mlp = builder.mlp()?;
    with_feed_forward(builder, "mlp", KindSpec::Mlp(mlp))
}

/// The model whose layers are attention and then the block `name`.
pub(super) fn with_feed_forward(builder: Builder, name: &'static str, kind: KindSpec) -> Result<ModelSpec> {
    let attention = scaled(&builder, builder.attention(false)?)?;
    model(builder, |builder, _| Ok(builder.layer(attention.clone(), name, kind.clone())))
}

pub(super) fn scaled(builder: &Builder, attention: AttentionSpec) -> Result<AttentionSpec> {
    Ok(AttentionSpec { scale: builder.config.positive("attention_multiplier")?.unwrap_or(1.0) as f32, ..attention })
}

/// As [`Builder::model`], with the other multipliers. They change the epsilon of the norms that `blocks_of` makes.
pub(super) fn model(
    mut builder: Builder,
    blocks_of: impl Fn(&Builder, Layer) -> Result<Vec<BlockSpec>>,
) -> Result<ModelSpec> {
    let config = builder.config;
    let multiplier = |key| anyhow::Ok(config.positive(key)?.unwrap_or(1.0));
    // The decoder keeps the residual divided by this, so that blocks add to it unscaled. Only RMS norms read it, and
    // they give the same result if their epsilon is divided by the square.
    let residual = multiplier("residual_multiplier")?;
    builder.norm_eps = (f64::from(builder.norm_eps) / residual.powi(2)) as f32;
    Ok(ModelSpec {
        embedding_scale: (multiplier("embedding_multiplier")? / residual) as f32,
        logit_scale: multiplier("logits_scaling")?.recip() as f32,
        ..builder.model(|layer| blocks_of(&builder, layer))?
    })
}
