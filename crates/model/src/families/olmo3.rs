//! OLMo 3: OLMo 2 with a window in three layers of four. Only the others scale their rotary embedding.

use anyhow::Result;
use serde_json::{Value, json};

use super::{Builder, Family, gguf, merged, olmo2};
use crate::ModelSpec;
use crate::config::{Fields, Rope};

pub const FAMILY: Family = Family {
    ignored_keys: &["mlp_bias"],
    gguf: Some(gguf::llama::OLMO2),
    ..Family::new(&[("Olmo3ForCausalLM", "olmo3")], defaults, spec)
};

fn defaults() -> Value {
    merged(olmo2::defaults(), json!({"sliding_window": 4096, "rope_theta": 500_000}))
}

fn spec(builder: Builder) -> Result<ModelSpec> {
    olmo2::model(&builder, |layer| {
        let is_sliding = layer.is_listed_sliding.unwrap_or(layer.index % 4 != 3);
        let mut settings = Rope::settings(builder.config, "rope_theta", is_sliding, !is_sliding)?;
        // All layers have the base of settings that are not given by layer type.
        settings["rope_theta"] = Rope::settings(builder.config, "rope_theta", is_sliding, true)?["rope_theta"].take();
        builder.attention_with(is_sliding, builder.rope(Fields(&settings))?)
    })
}
