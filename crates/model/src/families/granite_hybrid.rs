//! Granite 4: Mamba2 or attention, and then an MLP with or without experts beside it.

use anyhow::{Result, ensure};
use serde_json::{Map, Value, json};
use tokenmill_backend::{Activation, ScanShape};

use super::{Builder, Family, gguf, granite, granite_moe};
use crate::config::Rope;
use crate::weights::TensorNames;
use crate::{BlockSpec, GateLayout, KindSpec, MambaSpec, MlpSpec, ModelSpec, MoeSpec, SharedExpertSpec};

pub const FAMILY: Family = Family {
    ignored_keys: &["mlp_bias"],
    gguf: Some(gguf::hybrids::GRANITE_HYBRID),
    prepare: rename_layer_types,
    ..Family::new(&[("GraniteMoeHybridForCausalLM", "granitemoehybrid")], defaults, spec)
};

fn defaults() -> Value {
    json!({
        "max_position_embeddings": 2048, "num_local_experts": 8, "num_experts_per_tok": 2, "shared_intermediate_size": 1024,
        "mamba_n_heads": 128, "mamba_n_groups": 1, "mamba_d_state": 256, "mamba_d_conv": 4, "mamba_expand": 2,
        "mamba_conv_bias": true, "eos_token_id": 2,
    })
}

fn rename_layer_types(config: &mut Map<String, Value>) -> Result<()> {
    if let Some(types) = config.shift_remove("layers_block_type").filter(|types| !types.is_null()) {
        config.insert("layer_types".into(), types);
    }
    Ok(())
}

fn spec(mut builder: Builder) -> Result<ModelSpec> {
    let config = builder.config;
    builder.recurrent_types = &["mamba", "linear_attention"];
    let attention = match config.get::<String>("position_embedding_type")?.as_deref() {
        Some("rope") => builder.attention(false)?,
        _ => builder.attention_with(false, Rope::identity())?,
    };
    let attention = granite::scaled(&builder, attention)?;
    // Its own norm does not read the residual, and so keeps the config's epsilon.
    let mamba = mamba(&builder)?;
    let spec = granite::model(builder, |builder, layer| {
        let mixer = match layer.is_listed_recurrent.unwrap_or(true) {
            true => builder.block("mamba", "input_layernorm", KindSpec::Mamba(mamba)),
            false => builder.block("self_attn", "input_layernorm", KindSpec::Attention(attention.clone())),
        };
        Ok(vec![mixer, feed_forward(builder)?])
    })?;
    Ok(ModelSpec { tensor_names: TensorNames::renaming(granite_moe::RENAMES), ..spec })
}

fn mamba(builder: &Builder) -> Result<MambaSpec> {
    let config = builder.config;
    ensure!(builder.activation == Activation::Silu, "Mamba's activation must be silu");
    let width = config.size("mamba_expand")? * builder.hidden_size;
    let value_heads = config.size("mamba_n_heads")?;
    ensure!(width.is_multiple_of(value_heads), "{value_heads} Mamba heads cannot share a width of {width}");
    let shape = ScanShape {
        key_heads: config.size("mamba_n_groups")?,
        value_heads,
        key_size: config.size("mamba_d_state")?,
        value_size: width / value_heads,
    };
    let mamba = builder.mamba(shape, config.size("mamba_d_conv")?, config.flag("mamba_conv_bias")?)?;
    Ok(MambaSpec { projection_bias: config.flag("mamba_proj_bias")?, ..mamba })
}

fn feed_forward(builder: &Builder) -> Result<BlockSpec> {
    let mlp = MlpSpec { gate: GateLayout::Stacked, ..builder.mlp_of_width("shared_intermediate_size")? };
    if builder.config.count("num_local_experts")? == 0 {
        return Ok(builder.block("shared_mlp", "post_attention_layernorm", KindSpec::Mlp(mlp)));
    }
    let shared = Some(SharedExpertSpec { name: "shared_mlp", mlp, is_gated: false });
    let experts = MoeSpec { shared, ..granite_moe::experts(builder)? };
    Ok(builder.block("block_sparse_moe", "post_attention_layernorm", KindSpec::Moe(experts)))
}
