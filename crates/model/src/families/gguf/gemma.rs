//! The keys of Gemma's files.

use anyhow::{Result, ensure};
use serde_json::{Map, json};

use super::{GgufFamily, Translation};

pub const GEMMA2: GgufFamily = GgufFamily { complete: gemma2, ..GgufFamily::new("gemma2") };

pub const GEMMA3: GgufFamily =
    GgufFamily { complete: |config| set_query_scalar(config, 62), ..GgufFamily::new("gemma3") };

pub const GEMMA4: GgufFamily = GgufFamily {
    renamed_keys: &[&[
        ("attention.key_length", "global_head_dim"),
        ("attention.key_length_swa", "head_dim"),
        ("attention.value_length_swa", "sliding_value_size"),
        ("rope.dimension_count_swa", "sliding_rotary_dim"),
        ("attention.shared_kv_layers", "num_kv_shared_layers"),
        ("embedding_length_per_layer_input", "hidden_size_per_layer_input"),
        ("expert_used_count", "top_k_experts"),
    ]],
    complete: gemma4,
    ..GgufFamily::new("gemma4")
};

/// Files omit the scalar. It is the head size except in the 27B, which alone has `layers_of_27b` layers.
fn set_query_scalar(config: &mut Translation, layers_of_27b: usize) -> Result<()> {
    let fields = config.fields();
    let scalar = match config.layers == layers_of_27b {
        true => fields.size("hidden_size")? / fields.size("num_attention_heads")?,
        false => fields.size("head_dim")?,
    };
    config.set("query_pre_attn_scalar", scalar);
    Ok(())
}

fn gemma2(config: &mut Translation) -> Result<()> {
    config.fill("sliding_window", 4096);
    set_query_scalar(config, 46)
}

fn gemma4(config: &mut Translation) -> Result<()> {
    let types: Vec<String> = config.fields().required("layer_types")?;
    let global = Vec::from_iter((0..types.len()).filter(|&layer| types[layer] == "full_attention"));
    ensure!(global.last() == Some(&(config.layers - 1)), "the last layer must not have a window");
    gemma4_heads(config, &global)?;
    gemma4_rope(config)?;

    let widths = config.by_layer("intermediate_size")?;
    config.set("intermediate_size", widths[0]);
    config.set("use_double_wide_mlp", widths[config.layers - 1] != widths[0]);
    config.set("enable_moe_block", config.fields().is_set("num_experts"));
    config.set("vocab_size_per_layer_input", config.file.vocab_size()?);
    config.fill("hidden_size_per_layer_input", 0);
    Ok(())
}

fn gemma4_heads(config: &mut Translation, global: &[usize]) -> Result<()> {
    let kv_heads = config.by_layer("num_key_value_heads")?;
    let size = config.fields().size("global_head_dim")?;
    let own = |&layer: &usize| (layer.to_string(), json!({"head_dim": size, "num_key_value_heads": kv_heads[layer]}));
    config.set("per_layer_config", Map::from_iter(global.iter().map(own)));
    let sliding = (0..config.layers).filter(|layer| !global.contains(layer));
    config.set_common("num_key_value_heads", sliding.map(|layer| kv_heads[layer]))?;
    config.set("attention_k_eq_v", !config.has_tensor(global[0], "attn_v.weight"));
    Ok(())
}

fn gemma4_rope(config: &mut Translation) -> Result<()> {
    let fields = config.fields();
    let size = fields.size("head_dim")?;
    let is_whole = fields.optional_size("sliding_rotary_dim")?.is_none_or(|rotated| rotated == size);
    ensure!(is_whole && !fields.is_set("partial_rotary_factor"), "`gemma4` with partly rotated heads is not supported");
    // Its factors are what keeps most of a global head's pairs still.
    config.file.floats("rope_freqs.weight")?;
    config.fill("rope_local_base_freq", 10_000);
    let sliding = json!({"rope_theta": config.take("rope_local_base_freq")});
    let global = config.take("rope_scaling");
    config.set("rope_parameters", json!({"sliding_attention": sliding, "full_attention": global}));
    Ok(())
}
