//! LFM2: gated short convolutions in most layers, and attention in the rest.

use anyhow::{Result, ensure};
use serde_json::{Value, json};

use super::{Builder, Family, gguf};
use crate::config::MAX_SIZE;
use crate::weights::TensorNames;
use crate::{AttentionSpec, KindSpec, MlpSpec, ModelSpec, QueryKeyNorms, ShortConvSpec};

pub const FAMILY: Family = Family {
    ignored_keys: &["attention_bias", "mlp_bias", "hidden_act"],
    gguf: Some(gguf::hybrids::LFM2),
    ..Family::new(&[("Lfm2ForCausalLM", "lfm2")], defaults, spec)
};

const RENAMES: &[(&str, &str)] = &[
    (".w1.", ".gate_proj."),
    (".w3.", ".up_proj."),
    (".w2.", ".down_proj."),
    (".self_attn.out_proj.", ".self_attn.o_proj."),
];

pub(super) fn defaults() -> Value {
    json!({
        "max_position_embeddings": 128_000, "num_key_value_heads": 8, "rope_theta": 1e6, "tie_word_embeddings": true,
        "conv_L_cache": 3, "block_auto_adjust_ff_dim": true, "block_ffn_dim_multiplier": 1, "block_multiple_of": 256,
        "eos_token_id": 2,
    })
}

fn spec(builder: Builder) -> Result<ModelSpec> {
    let config = builder.config;
    let mlp = builder.mlp_of_width(config.first_of(&["block_ff_dim", "intermediate_size"]))?;
    let mut width = mlp.width;
    if config.flag("block_auto_adjust_ff_dim")? {
        width = 2 * width / 3;
        if let Some(multiplier) = config.positive("block_ffn_dim_multiplier")? {
            let multiplied = ((width as f64 * multiplier) as usize).min(MAX_SIZE);
            width = multiplied.next_multiple_of(config.size("block_multiple_of")?);
        }
    }
    ensure!(width > 0, "`block_auto_adjust_ff_dim` leaves the MLP no width");
    model(builder, |_| KindSpec::Mlp(MlpSpec { width, ..mlp }))
}

pub(super) fn model(mut builder: Builder, feed_forward: impl Fn(usize) -> KindSpec) -> Result<ModelSpec> {
    let config = builder.config;
    builder.norm_eps = config.positive("norm_eps")?.unwrap_or(1e-5) as f32;
    builder.recurrent_types = &["conv"];
    let convolution = ShortConvSpec { taps: config.size("conv_L_cache")?, bias: config.flag("conv_bias")? };
    let norms = QueryKeyNorms::EachHead([builder.norm("q_layernorm"), builder.norm("k_layernorm")]);
    let attention = AttentionSpec { norms, ..builder.attention(false)? };
    let attending = config.get::<Vec<usize>>("full_attn_idxs")?;
    let spec = builder.model(|layer| {
        let is_unlisted = attending.as_ref().is_some_and(|attending| !attending.contains(&layer.index));
        let mixer = match layer.is_listed_recurrent.unwrap_or(is_unlisted) {
            true => builder.block("conv", "operator_norm", KindSpec::ShortConv(convolution)),
            false => builder.block("self_attn", "operator_norm", KindSpec::Attention(attention.clone())),
        };
        Ok(vec![mixer, builder.block("feed_forward", "ffn_norm", feed_forward(layer.index))])
    })?;
    Ok(ModelSpec {
        tied_embeddings: config.get("tie_embedding")?.unwrap_or(spec.tied_embeddings),
        final_norm: builder.norm("embedding_norm"),
        tensor_names: TensorNames::renaming(RENAMES),
        ..spec
    })
}
