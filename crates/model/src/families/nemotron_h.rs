//! Nemotron-H and Nemotron 3: each layer is one block of Mamba2, attention without positions, an MLP or experts.

use anyhow::{Context, Result, bail, ensure};
use serde_json::{Map, Value, json};
use tokenmill_backend::{Activation, ScanShape};

use super::{Builder, Family, deepseek_v3, gguf};
use crate::config::{Fields, Rope};
use crate::weights::TensorNames;
use crate::{GateLayout, KindSpec, MambaSpec, MlpSpec, ModelSpec, MoeSpec, SharedExpertSpec};

pub const FAMILY: Family = Family {
    ignored_keys: &["hidden_act"],
    prepare: list_layers,
    gguf: Some(gguf::hybrids::NEMOTRON_H),
    ..Family::new(&[("NemotronHForCausalLM", "nemotron_h")], defaults, spec)
};

const RENAMES: &[(&str, &str)] = &[("backbone.", "model."), ("model.embeddings.", "model.embed_tokens.")];

fn defaults() -> Value {
    json!({
        "max_position_embeddings": 4096, "num_key_value_heads": 8, "head_dim": 128, "mamba_num_heads": 128,
        "mamba_head_dim": 64, "ssm_state_size": 128, "n_groups": 8, "conv_kernel": 4, "use_conv_bias": true,
        "moe_intermediate_size": 7688, "moe_shared_expert_intermediate_size": 7688, "n_routed_experts": 8,
        "num_experts_per_tok": 2, "norm_topk_prob": true, "eos_token_id": 2,
    })
}

/// Puts the layers in `layers_block_type`, wherever the config has them, and counts them if it does not.
fn list_layers(config: &mut Map<String, Value>) -> Result<()> {
    let fields = Fields(config);
    let types = match fields.get::<Vec<String>>(fields.first_of(&["layers_block_type", "layer_types"]))? {
        Some(types) => types,
        None => fields.required::<String>("hybrid_override_pattern")?.chars().map(String::from).collect(),
    };
    config.remove("layer_types");
    config.entry("num_hidden_layers").or_insert(types.len().into());
    config.insert("layers_block_type".into(), types.into());
    Ok(())
}

fn spec(mut builder: Builder) -> Result<ModelSpec> {
    let config = builder.config;
    builder.norm_eps = config.positive("layer_norm_epsilon")?.unwrap_or(1e-5) as f32;
    for (key, usual) in [("mlp_hidden_act", "relu2"), ("mamba_hidden_act", "silu")] {
        ensure!(config.get::<String>(key)?.is_none_or(|name| name == usual), "`{key}` must be {usual}");
    }
    let types: Vec<String> = config.required("layers_block_type")?;
    let spec = builder.model(|layer| {
        let kind = match types.get(layer.index).context("fewer layers are listed than `num_hidden_layers`")?.as_str() {
            "M" | "mamba" | "linear_attention" => KindSpec::Mamba(mamba(&builder)?),
            "*" | "attention" | "full_attention" => {
                KindSpec::Attention(builder.attention_with(false, Rope::identity())?)
            }
            "-" | "mlp" => KindSpec::Mlp(mlp(&builder, "intermediate_size")?),
            "E" | "moe" => KindSpec::Moe(experts(&builder)?),
            other => bail!("the layer type `{other}` is not supported"),
        };
        Ok(vec![builder.block("mixer", "norm", kind)])
    })?;
    let tensor_names = TensorNames { ignored: vec!["mtp.".into()], ..TensorNames::renaming(RENAMES) };
    Ok(ModelSpec { final_norm: builder.norm("norm_f"), tensor_names, ..spec })
}

fn mamba(builder: &Builder) -> Result<MambaSpec> {
    let config = builder.config;
    let shape = ScanShape {
        key_heads: config.size(config.first_of(&["mamba_n_groups", "n_groups"]))?,
        value_heads: config.size("mamba_num_heads")?,
        key_size: config.size("ssm_state_size")?,
        value_size: config.size("mamba_head_dim")?,
    };
    let taps = config.size(config.first_of(&["mamba_d_conv", "conv_kernel"]))?;
    let mamba = builder.mamba(shape, taps, config.flag(config.first_of(&["mamba_conv_bias", "use_conv_bias"]))?)?;
    Ok(MambaSpec { projection_bias: config.flag("use_bias")?, ..mamba })
}

fn mlp(builder: &Builder, width: &str) -> Result<MlpSpec> {
    Ok(MlpSpec { activation: Activation::Relu, gate: GateLayout::None, ..builder.mlp_of_width(width)? })
}

fn experts(builder: &Builder) -> Result<MoeSpec> {
    let expert = MlpSpec { bias: false, ..mlp(builder, "moe_intermediate_size")? };
    let mlp = mlp(builder, "moe_shared_expert_intermediate_size")?;
    Ok(MoeSpec {
        shared: Some(SharedExpertSpec { name: "mixer.shared_experts", mlp, is_gated: false }),
        latent_size: builder.config.optional_size("moe_latent_size")?,
        ..deepseek_v3::routed_experts(builder, expert)?
    })
}
