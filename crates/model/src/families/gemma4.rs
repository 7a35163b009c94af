//! Gemma 4: wider heads in the global layers and, by size, shared keys, per-layer embeddings or experts.

use anyhow::{Context, Result, ensure};
use serde_json::{Value, json};
use tokenmill_backend::{Activation, HeadShape};

use super::builder::{Layer, activation, head_shape};
use super::{Builder, Family, gemma3, gguf};
use crate::config::{Fields, Rope};
use crate::weights::TensorNames;
use crate::{
    AttentionSpec, KindSpec, LayerEmbeddingSpec, LayerInputSpec, MlpSpec, ModelSpec, MoeSpec, ParallelMoeSpec, Values,
};

pub const FAMILY: Family = Family {
    ignored_keys: &["hidden_act", "mlp_bias"],
    special_keys: &["final_logit_softcapping", "use_bidirectional_attention", "per_layer_config"],
    has_text_config: true,
    rotates_partly: true,
    gguf: Some(gguf::gemma::GEMMA4),
    ..Family::new(&[("Gemma4ForCausalLM", "gemma4_text"), ("Gemma4ForConditionalGeneration", "gemma4")], defaults, spec)
};

pub(super) fn defaults() -> Value {
    json!({
        "vocab_size": 262_144, "num_key_value_heads": 4, "head_dim": 256, "global_head_dim": 512,
        "max_position_embeddings": 131_072, "tie_word_embeddings": true, "sliding_window": 512, "eos_token_id": 1,
        "vocab_size_per_layer_input": 262_144, "hidden_size_per_layer_input": 256,
        "rope_parameters": {
            "sliding_attention": {"rope_theta": 1e4},
            "full_attention": {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e6},
        },
    })
}

fn spec(mut builder: Builder) -> Result<ModelSpec> {
    let config = builder.config;
    let bidirectional = config.get::<String>("use_bidirectional_attention")?;
    ensure!(bidirectional.is_none_or(|tokens| tokens == "vision"), "`use_bidirectional_attention` must not cover text");
    builder.activation = activation(config, "hidden_activation")?.unwrap_or(Activation::GeluTanh);
    let layers = builder.layers()?;
    let is_sliding =
        |layer: &Layer| layer.index + 1 < layers.len() && layer.is_listed_sliding.unwrap_or(layer.index % 6 != 5);
    let unshared = &layers[..layers.len().saturating_sub(config.count("num_kv_shared_layers")?)];
    let input_size = config.count("hidden_size_per_layer_input")?;

    let mut spec = builder.model(|layer| {
        let mut attention = attention(&builder, layer.index, is_sliding(&layer))?;
        let mut mlp = builder.mlp()?;
        if layer.index >= unshared.len() {
            let writer = unshared.iter().rfind(|other| is_sliding(other) == is_sliding(&layer));
            let writer = writer.context("`num_kv_shared_layers` leaves no layer of a shared one's type")?.index;
            ensure!(heads(&builder, writer, is_sliding(&layer))? == attention.heads, "layers that share keys differ");
            attention.shares_layer = Some(writer);
            mlp.width *= 1 + usize::from(config.flag("use_double_wide_mlp")?);
        }
        let mut blocks = gemma3::layer_of(&builder, attention, feed_forward(&builder, mlp)?);
        if input_size > 0 {
            let kind = KindSpec::LayerInput(LayerInputSpec {
                layer: layer.index,
                size: input_size,
                activation: mlp.activation,
            });
            blocks.push(builder.post_normed("per_layer_projection", "post_per_layer_input_norm", kind));
        }
        blocks.last_mut().expect("a layer has blocks").residual_scale = Some("layer_scalar");
        Ok(blocks)
    })?;
    if input_size > 0 {
        let vocab_size = config.size("vocab_size_per_layer_input")?;
        ensure!(vocab_size >= spec.vocab_size, "`vocab_size_per_layer_input` must cover the vocabulary");
        let norm = builder.norm("per_layer_projection_norm");
        let padding = config.get("pad_token_id")?.filter(|&id| (id as usize) < spec.vocab_size).unwrap_or(0);
        spec.layer_embedding =
            Some(LayerEmbeddingSpec { vocab_size, padding, layers: layers.len(), size: input_size, norm });
    }
    let unused = |layer| ["k_", "v_"].map(|start| format!("model.layers.{layer}.self_attn.{start}"));
    Ok(ModelSpec {
        embedding_scale: (builder.hidden_size as f32).sqrt(),
        logit_cap: config.positive("final_logit_softcapping")?.map(|cap| cap as f32),
        tensor_names: TensorNames {
            ignored: (unshared.len()..layers.len()).flat_map(unused).collect(),
            ..Default::default()
        },
        ..spec
    })
}

fn attention(builder: &Builder, layer: usize, is_sliding: bool) -> Result<AttentionSpec> {
    let config = builder.config;
    let heads = heads(builder, layer, is_sliding)?;
    let settings = Rope::settings(config, "rope_theta", is_sliding, true)?;
    Ok(AttentionSpec {
        heads,
        scale: 1.0,
        norms: builder.head_norms(),
        values: Values::Normed { eps: builder.norm_eps, are_keys: !is_sliding && config.flag("attention_k_eq_v")? },
        ..builder.attention_with(is_sliding, Rope::parse(Fields(&settings), config, heads.head_size, false)?)?
    })
}

fn heads(builder: &Builder, layer: usize, is_sliding: bool) -> Result<HeadShape> {
    let config = builder.config;
    let usual = builder.heads;
    let (kv_heads, head_size) = match config.object("per_layer_config")? {
        Some(all) => {
            let key = all.0.keys().find(|key| key.parse() == Ok(layer));
            let Some(own) = key.map(|key| all.object(key)).transpose()?.flatten() else { return Ok(usual) };
            let unknown = own.0.keys().find(|key| !["head_dim", "num_key_value_heads"].contains(&key.as_str()));
            ensure!(unknown.is_none(), "`per_layer_config` cannot set `{}`", unknown.map_or("", String::as_str));
            (own.optional_size("num_key_value_heads")?, own.optional_size("head_dim")?)
        }
        None if is_sliding => return Ok(usual),
        None if config.flag("attention_k_eq_v")? => {
            (config.optional_size("num_global_key_value_heads")?, config.optional_size("global_head_dim")?)
        }
        None => (None, config.optional_size("global_head_dim")?),
    };
    head_shape(usual.query_heads, kv_heads.unwrap_or(usual.kv_heads), head_size.unwrap_or(usual.head_size))
}

fn feed_forward(builder: &Builder, mlp: MlpSpec) -> Result<KindSpec> {
    let config = builder.config;
    if !config.flag("enable_moe_block")? {
        return Ok(KindSpec::Mlp(mlp));
    }
    let expert = builder.mlp_of_width(config.first_of(&["moe_intermediate_size", "expert_intermediate_size"]))?;
    let experts = MoeSpec::new(config.size("num_experts")?, config.size("top_k_experts")?, true, expert);
    Ok(KindSpec::ParallelMoe(ParallelMoeSpec {
        mlp,
        experts: MoeSpec { router: "router.proj", ..experts },
        mlp_output_norm: builder.norm("post_feedforward_layernorm_1"),
        experts_input_norm: builder.norm("pre_feedforward_layernorm_2"),
        experts_output_norm: builder.norm("post_feedforward_layernorm_2"),
    }))
}
