//! The keys of files with DeepSeek's routing: its own, Kimi's and GLM's.

use anyhow::{Result, ensure};

use super::{GgufFamily, RenamedKeys, Translation};

pub(super) const ROUTING_KEYS: RenamedKeys = &[
    ("expert_count", "n_routed_experts"),
    ("expert_shared_count", "n_shared_experts"),
    ("expert_group_count", "n_group"),
    ("expert_group_used_count", "topk_group"),
    ("expert_weights_scale", "routed_scaling_factor"),
    ("nextn_predict_layers", "num_nextn_predict_layers"),
];
const DENSE_LAYERS: RenamedKeys = &[("leading_dense_block_count", "first_k_dense_replace")];
const LATENT_KEYS: RenamedKeys = &[
    ("attention.q_lora_rank", "q_lora_rank"),
    ("attention.kv_lora_rank", "kv_lora_rank"),
    ("rope.dimension_count", "qk_rope_head_dim"),
    // Where a file has the second of a pair, the first is the cache's size. The later entry wins.
    ("attention.key_length", "qk_head_dim"),
    ("attention.key_length_mla", "qk_head_dim"),
    ("attention.value_length", "v_head_dim"),
    ("attention.value_length_mla", "v_head_dim"),
    ("rope.scaling.yarn_log_multiplier", "yarn_log_multiplier"),
];

pub const DEEPSEEK2: GgufFamily = GgufFamily {
    renamed_keys: &[ROUTING_KEYS, DENSE_LAYERS, LATENT_KEYS],
    complete: latent_attention,
    ..GgufFamily::new("deepseek2")
};

pub const GLM4_MOE: GgufFamily =
    GgufFamily { renamed_keys: &[ROUTING_KEYS, DENSE_LAYERS], complete: glm4_moe, ..GgufFamily::new("glm4moe") };

/// Gives absent keys the meaning that they have in a file, which is not what Transformers' defaults say.
pub(super) fn fill_routing(config: &mut Translation) {
    config.fill("norm_topk_prob", false);
    for key in ["n_group", "topk_group", "routed_scaling_factor"] {
        config.fill(key, 1);
    }
    for key in ["first_k_dense_replace", "n_shared_experts", "num_nextn_predict_layers"] {
        config.fill(key, 0);
    }
}

fn glm4_moe(config: &mut Translation) -> Result<()> {
    fill_routing(config);
    config.set("use_qk_norm", config.has_tensor(0, "attn_q_norm.weight"));
    Ok(())
}

fn latent_attention(config: &mut Translation) -> Result<()> {
    let fields = config.fields();
    // GLM-4.7-Flash's files do not name their gating function, but only a sigmoid has this bias.
    let is_biased = config.has_tensor(config.layers - 1, "exp_probs_b.bias");
    ensure!(is_biased || !fields.is_set("n_routed_experts"), "DeepSeek V2's routing, by softmax, is not supported");
    let nope_size = fields.size("qk_head_dim")?.saturating_sub(fields.size("qk_rope_head_dim")?);
    let mscale = fields.get::<f32>("yarn_log_multiplier")?.map(|multiplier| multiplier / 0.1);
    // Files of DeepSeek V3 and R1 long had no keys for their groups.
    if (fields.size("hidden_size")?, fields.count("n_routed_experts")?) == (7168, 256) {
        config.fill("n_group", 8);
        config.fill("topk_group", 4);
    }
    fill_routing(config);
    config.set("qk_nope_head_dim", nope_size);
    config.set("rope_scaling.mscale", mscale);
    config.set("rope_scaling.mscale_all_dim", mscale);
    config.fill("q_lora_rank", ());
    config.take("partial_rotary_factor");
    Ok(())
}
