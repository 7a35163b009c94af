//! The keys of Granite's, Nemotron's and LFM2's files, in which a layer without attention has no KV heads.

use anyhow::Result;

use super::{GgufFamily, RenamedKeys, Translation, deepseek};

const GRANITE_KEYS: RenamedKeys = &[
    ("attention.scale", "attention_multiplier"),
    ("embedding_scale", "embedding_multiplier"),
    ("residual_scale", "residual_multiplier"),
    ("logit_scale", "logits_scaling"),
    ("expert_count", "num_local_experts"),
    ("expert_shared_feed_forward_length", "shared_intermediate_size"),
    ("rope.scaling.finetuned", "has_rope"),
    ("ssm.conv_kernel", "mamba_d_conv"),
    ("ssm.state_size", "mamba_d_state"),
    ("ssm.group_count", "mamba_n_groups"),
    ("ssm.time_step_rank", "mamba_n_heads"),
    ("ssm.inner_size", "mamba_width"),
];
const NEMOTRON_KEYS: RenamedKeys = &[
    ("attention.layer_norm_epsilon", "layer_norm_epsilon"),
    ("attention.layer_norm_rms_epsilon", "layer_norm_epsilon"),
    ("expert_shared_feed_forward_length", "moe_shared_expert_intermediate_size"),
    ("moe_latent_size", "moe_latent_size"),
    ("ssm.conv_kernel", "conv_kernel"),
    ("ssm.state_size", "ssm_state_size"),
    ("ssm.group_count", "n_groups"),
    ("ssm.time_step_rank", "mamba_num_heads"),
    ("ssm.inner_size", "mamba_width"),
];
const LFM2_KEYS: RenamedKeys =
    &[("attention.layer_norm_rms_epsilon", "norm_eps"), ("shortconv.l_cache", "conv_L_cache")];
const LFM2_EXPERT_KEYS: RenamedKeys =
    &[("leading_dense_block_count", "num_dense_layers"), ("expert_weights_scale", "routed_scaling_factor")];

pub const GRANITE: GgufFamily = GgufFamily {
    interleaves_pairs: true,
    renamed_keys: &[GRANITE_KEYS],
    complete: granite,
    ..GgufFamily::new("granite")
};

pub const GRANITE_MOE: GgufFamily = GgufFamily { architecture: "granitemoe", ..GRANITE };

pub const GRANITE_HYBRID: GgufFamily = GgufFamily { architecture: "granitehybrid", ..GRANITE };

pub const NEMOTRON_H: GgufFamily = GgufFamily {
    alias: Some("nemotron_h_moe"),
    interleaves_pairs: true,
    renamed_keys: &[deepseek::ROUTING_KEYS, NEMOTRON_KEYS],
    complete: nemotron,
    ..GgufFamily::new("nemotron_h")
};

pub const LFM2: GgufFamily = GgufFamily { renamed_keys: &[LFM2_KEYS], complete: lfm2, ..GgufFamily::new("lfm2") };

pub const LFM2_MOE: GgufFamily =
    GgufFamily { architecture: "lfm2moe", renamed_keys: &[LFM2_KEYS, LFM2_EXPERT_KEYS], ..LFM2 };

/// Whether each layer has attention.
fn attending(config: &mut Translation) -> Result<Vec<bool>> {
    let kv_heads = config.by_layer("num_key_value_heads")?;
    config.set_common("num_key_value_heads", kv_heads.iter().copied())?;
    Ok(kv_heads.into_iter().map(|heads| heads > 0).collect())
}

fn granite(config: &mut Translation) -> Result<()> {
    // A Granite 4 without Mamba layers is filed under the older architectures, but keeps its keys.
    if !config.fields().is_set("shared_intermediate_size") {
        return Ok(());
    }
    config.set("model_type", "granitemoehybrid");
    let attending = attending(config)?;
    if attending.contains(&false) {
        config.divide("mamba_expand", "mamba_width", "hidden_size")?;
    }
    config.set_layer_types(attending.into_iter().map(|attends| !attends), "mamba");
    let has_rope = config.fields().get("has_rope")?.unwrap_or(true);
    config.set("position_embedding_type", if has_rope { "rope" } else { "nope" });
    config.fill("num_local_experts", 0);
    Ok(())
}

fn nemotron(config: &mut Translation) -> Result<()> {
    let attending = attending(config)?;
    let widths = config.by_layer("intermediate_size")?;
    let pattern = Vec::from_iter((0..config.layers).map(|layer| match (attending[layer], widths[layer]) {
        (true, _) => '*',
        (false, 0) => 'M',
        _ if config.has_tensor(layer, "ffn_gate_inp.weight") => 'E',
        _ => '-',
    }));
    let dense = (0..config.layers).filter(|&layer| pattern[layer] == '-');
    config.set_common("intermediate_size", dense.map(|layer| widths[layer]))?;
    config.set("hybrid_override_pattern", String::from_iter(pattern));
    deepseek::fill_routing(config);
    // The file gives a size for a rotation that the model never applies.
    config.take("partial_rotary_factor");
    config.divide("mamba_head_dim", "mamba_width", "mamba_num_heads")
}

fn lfm2(config: &mut Translation) -> Result<()> {
    let attending = attending(config)?;
    config.set_layer_types(attending.into_iter().map(|attends| !attends), "conv");
    config.set("block_auto_adjust_ff_dim", false);
    config.fill("num_dense_layers", 0);
    Ok(())
}
