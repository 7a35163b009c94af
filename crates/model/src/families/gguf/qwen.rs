//! The keys of Qwen's files with experts or DeltaNet.

use anyhow::Result;

use super::{GgufFamily, Translation};

pub const QWEN2_MOE: GgufFamily = GgufFamily::new("qwen2moe");

pub const QWEN3_MOE: GgufFamily = GgufFamily { complete: renormalize, ..GgufFamily::new("qwen3moe") };

const SECTIONS: (&str, &str) = ("rope.dimension_sections", "rope_parameters.mrope_section");

pub const QWEN3_VL: GgufFamily = GgufFamily {
    // The mmproj file says that again.
    renamed_keys: &[&[SECTIONS, ("n_deepstack_layers", "deepstack_layers")]],
    ..GgufFamily::new("qwen3vl")
};

pub const QWEN3_VL_MOE: GgufFamily = GgufFamily { architecture: "qwen3vlmoe", ..QWEN3_VL };

pub const QWEN3_NEXT: GgufFamily = GgufFamily {
    renamed_keys: &[&[
        ("ssm.conv_kernel", "linear_conv_kernel_dim"),
        ("ssm.state_size", "linear_key_head_dim"),
        ("ssm.group_count", "linear_num_key_heads"),
        ("ssm.time_step_rank", "linear_num_value_heads"),
        ("ssm.inner_size", "linear_value_width"),
        ("full_attention_interval", "full_attention_interval"),
        ("attention.recurrent_layers", "recurrent_layers"),
        ("nextn_predict_layers", "mtp_num_hidden_layers"),
        SECTIONS,
    ]],
    complete: delta_net,
    ..GgufFamily::new("qwen3next")
};

pub const QWEN3_5: GgufFamily = GgufFamily { architecture: "qwen35", tiles_value_heads: true, ..QWEN3_NEXT };

pub const QWEN3_5_MOE: GgufFamily = GgufFamily { architecture: "qwen35moe", ..QWEN3_5 };

fn renormalize(config: &mut Translation) -> Result<()> {
    config.fill("norm_topk_prob", true);
    Ok(())
}

fn delta_net(config: &mut Translation) -> Result<()> {
    if let Some(flags) = config.fields().get::<Vec<bool>>("recurrent_layers")? {
        config.set_layer_types(flags, "linear_attention");
    }
    config.fill("mtp_num_hidden_layers", 0);
    config.divide("linear_value_head_dim", "linear_value_width", "linear_num_value_heads")
}
