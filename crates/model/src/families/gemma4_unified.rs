//! Gemma 4 12B: the same decoder under another name, which never has per-layer embeddings or experts.

use serde_json::{Value, json};

use super::{Family, gemma4, merged};

pub const FAMILY: Family = Family {
    architectures: &[
        ("Gemma4UnifiedForCausalLM", "gemma4_unified_text"),
        ("Gemma4UnifiedForConditionalGeneration", "gemma4_unified"),
    ],
    defaults,
    ignored_keys: &["hidden_act", "mlp_bias", "hidden_size_per_layer_input", "enable_moe_block"],
    ..gemma4::FAMILY
};

fn defaults() -> Value {
    let own = json!({"max_position_embeddings": 262_144, "sliding_window": 1024, "hidden_size_per_layer_input": 0});
    merged(gemma4::defaults(), own)
}
