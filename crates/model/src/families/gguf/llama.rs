//! The keys of Llama's files, and of the families whose files differ little from those.

use anyhow::Result;

use super::{GgufFamily, Translation};

pub const LLAMA: GgufFamily = GgufFamily { interleaves_pairs: true, complete: llama, ..GgufFamily::new("llama") };

pub const MISTRAL3: GgufFamily = GgufFamily {
    interleaves_pairs: true,
    renamed_keys: &[&[
        ("rope.scaling.yarn_log_multiplier", "rope_scaling.mscale_all_dim"),
        ("attention.temperature_scale", "rope_scaling.llama_4_scaling_beta"),
    ]],
    complete: mistral3,
    ..GgufFamily::new("mistral3")
};

pub const OLMO2: GgufFamily = GgufFamily {
    // The first files of OLMo 3 have YaRN's factor under this key.
    renamed_keys: &[&[("rope.scaling.attn_factor", "rope_scaling.attention_factor")]],
    complete: olmo,
    ..GgufFamily::new("olmo2")
};

pub const SMOLLM3: GgufFamily = GgufFamily {
    interleaves_pairs: true,
    renamed_keys: &[&[("attention.rope_pattern", "no_rope_layers")]],
    complete: smollm3,
    ..GgufFamily::new("smollm3")
};

pub const GPT_OSS: GgufFamily = GgufFamily { complete: gpt_oss, ..GgufFamily::new("gpt-oss") };

/// Mistral and Mixtral share the architecture's name.
fn llama(config: &mut Translation) -> Result<()> {
    if config.fields().is_set("num_experts") {
        config.set("model_type", "mixtral");
    } else if config.fields().is_set("sliding_window") {
        config.set("model_type", "mistral");
    }
    Ok(())
}

fn mistral3(config: &mut Translation) -> Result<()> {
    config.fill("rope_scaling.rope_type", "default");
    config.set("rope_scaling.mscale", 1);
    Ok(())
}

fn olmo(config: &mut Translation) -> Result<()> {
    if config.fields().is_set("sliding_window") {
        config.set("model_type", "olmo3");
    }
    Ok(())
}

/// Older files have no pattern, and take the family's default.
fn smollm3(config: &mut Translation) -> Result<()> {
    if let Some(rotates) = config.fields().get::<Vec<bool>>("no_rope_layers")? {
        config.set("no_rope_layers", Vec::from_iter(rotates.into_iter().map(u8::from)));
    }
    Ok(())
}

fn gpt_oss(config: &mut Translation) -> Result<()> {
    config.fill("rope_scaling.rope_type", "default");
    // The published files do not have this key.
    config.fill("rope_scaling.truncate", false);
    Ok(())
}
