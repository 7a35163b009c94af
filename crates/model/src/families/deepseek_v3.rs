//! DeepSeek V3 and R1, and Kimi K2: latent attention, and experts chosen by biased sigmoid scores.

use anyhow::{Result, ensure};
use serde_json::{Value, json};

use super::builder::head_shape;
use super::{Builder, Family, gguf};
use crate::config::{Fields, Rope};
use crate::mtp::MtpSpec;
use crate::weights::TensorNames;
use crate::{BlockSpec, KindSpec, MlaSpec, MlpSpec, ModelSpec, MoeSpec, SharedExpertSpec, SigmoidSpec};

pub const FAMILY: Family = Family {
    ignored_keys: &["mlp_bias", "head_dim", "num_key_value_heads"],
    has_text_config: true,
    gguf: Some(gguf::deepseek::DEEPSEEK2),
    ..Family::new(
        &[
            ("DeepseekV3ForCausalLM", "deepseek_v3"),
            ("DeepseekV3ForCausalLM", "kimi_k2"),
            ("KimiK25ForConditionalGeneration", "kimi_k25"),
        ],
        defaults,
        spec,
    )
};

pub(super) fn defaults() -> Value {
    json!({
        "max_position_embeddings": 4096, "head_dim": 64, "q_lora_rank": 1536, "kv_lora_rank": 512, "qk_rope_head_dim": 64,
        "qk_nope_head_dim": 128, "v_head_dim": 128, "rope_interleave": true, "first_k_dense_replace": 3,
        "moe_intermediate_size": 2048, "n_routed_experts": 256, "n_shared_experts": 1, "num_experts_per_tok": 8,
        "n_group": 8, "topk_group": 4, "norm_topk_prob": true, "routed_scaling_factor": 2.5,
        "num_nextn_predict_layers": 1, "eos_token_id": 1,
    })
}

fn spec(builder: Builder) -> Result<ModelSpec> {
    let dense_layers = builder.config.count("first_k_dense_replace")?;
    model(&builder, latent_attention(&builder)?, |layer| layer < dense_layers)
}

/// The model whose layers are `attention`, and then an MLP or experts.
pub(super) fn model(builder: &Builder, attention: KindSpec, is_dense: impl Fn(usize) -> bool) -> Result<ModelSpec> {
    let config = builder.config;
    ensure!(config.optional_size("moe_layer_freq")?.is_none_or(|period| period == 1), "`moe_layer_freq` must be 1");
    let layer_of = |feed_forward| -> Vec<BlockSpec> {
        vec![
            builder.block("self_attn", "input_layernorm", attention.clone()),
            builder.block("mlp", "post_attention_layernorm", feed_forward),
        ]
    };
    let spec = builder.model(|layer| match is_dense(layer.index) {
        true => Ok(layer_of(KindSpec::Mlp(builder.mlp()?))),
        false => Ok(layer_of(KindSpec::Moe(experts(builder)?))),
    })?;
    // The head for multi-token prediction is stored as further layers.
    let heads = config.count(config.first_of(&["num_mtp_layers", "num_nextn_predict_layers"]))?.min(spec.layers.len());
    let ignored = (0..heads).map(|head| format!("model.layers.{}.", spec.layers.len() + head)).collect();
    let mut mtp = None;
    if heads > 0 {
        let last = spec.layers.last().expect("a model has layers");
        mtp = Some(mtp_head(builder, spec.layers.len(), last.clone()));
    }
    Ok(ModelSpec { mtp, tensor_names: TensorNames { ignored, ..Default::default() }, ..spec })
}

/// The copies of the embedding and the output layer that it is stored with go unused.
fn mtp_head(builder: &Builder, layer: usize, blocks: Vec<BlockSpec>) -> MtpSpec {
    MtpSpec {
        name: format!("model.layers.{layer}"),
        layer: format!("model.layers.{layer}"),
        embedding_norm: builder.norm("enorm"),
        hidden_norm: builder.norm("hnorm"),
        join: "eh_proj",
        blocks,
        output_norm: builder.norm("shared_head.norm"),
        hides_first_embedding: true,
    }
}

pub(super) fn latent_attention(builder: &Builder) -> Result<KindSpec> {
    let config = builder.config;
    let query_heads = builder.heads.query_heads;
    let latent_size = config.size("kv_lora_rank")?;
    let rope_size = config.size("qk_rope_head_dim")?;
    let nope_size = config.size("qk_nope_head_dim")?;
    head_shape(query_heads, 1, latent_size + rope_size)?;
    ensure!(rope_size <= latent_size, "`qk_rope_head_dim` must not exceed `kv_lora_rank`");
    let settings = Rope::settings(config, "rope_theta", false, true)?;
    Ok(KindSpec::Mla(MlaSpec {
        query_heads,
        query_rank: config.optional_size("q_lora_rank")?,
        latent_size,
        rope_size,
        nope_size,
        value_size: config.size("v_head_dim")?,
        rope: Rope::parse(Fields(&settings), config, rope_size, false)?,
        interleaves_pairs: config.flag("rope_interleave")?,
        scale: (Rope::score_gain(Fields(&settings))? / ((nope_size + rope_size) as f64).sqrt()) as f32,
        // Transformers does not give these norms the config's epsilon.
        norm_eps: 1e-6,
        bias: config.flag("attention_bias")?,
    }))
}

fn experts(builder: &Builder) -> Result<MoeSpec> {
    let expert = builder.mlp_of_width("moe_intermediate_size")?;
    let mlp = MlpSpec { width: expert.width * builder.config.count("n_shared_experts")?, ..expert };
    let shared = (mlp.width > 0).then_some(SharedExpertSpec { name: "mlp.shared_experts", mlp, is_gated: false });
    Ok(MoeSpec { shared, ..routed_experts(builder, expert)? })
}

pub(super) fn routed_experts(builder: &Builder, expert: MlpSpec) -> Result<MoeSpec> {
    let config = builder.config;
    for (key, usual) in [("scoring_func", "sigmoid"), ("topk_method", "noaux_tc")] {
        ensure!(config.get::<String>(key)?.is_none_or(|value| value == usual), "`{key}` must be {usual}");
    }
    let count = config.size(config.first_of(&["num_local_experts", "n_routed_experts"]))?;
    let sigmoid = SigmoidSpec {
        bias: Some("gate.e_score_correction_bias"),
        groups: [config.optional_size("n_group")?.unwrap_or(1), config.optional_size("topk_group")?.unwrap_or(1)],
        scale: config.positive("routed_scaling_factor")?.unwrap_or(1.0) as f32,
    };
    let experts = MoeSpec::new(count, config.size("num_experts_per_tok")?, config.flag("norm_topk_prob")?, expert);
    Ok(MoeSpec { sigmoid: Some(sigmoid), ..experts })
}
