//! Phi-3 and Phi-4: fused projections, longrope, and heads that may rotate only in part.

use anyhow::Result;
use serde_json::{Value, json};

use super::{Builder, Family, GgufFamily};
use crate::config::{Fields, Rope};
use crate::{AttentionSpec, GateLayout, MlpSpec, ModelSpec};

pub const FAMILY: Family = Family {
    ignored_keys: &["attention_bias", "mlp_bias"],
    rotates_partly: true,
    gguf: Some(GgufFamily::new("phi3")),
    ..Family::new(&[("Phi3ForCausalLM", "phi3")], defaults, spec)
};

fn defaults() -> Value {
    json!({"max_position_embeddings": 4096, "original_max_position_embeddings": 4096, "rms_norm_eps": 1e-5})
}

fn spec(builder: Builder) -> Result<ModelSpec> {
    let mut settings = Rope::settings(builder.config, "rope_theta", true, true)?;
    // The first configs called longrope `yarn`.
    if settings.get("rope_type").is_some_and(|kind| kind == "yarn") && Fields(&settings).is_set("long_factor") {
        settings.insert("rope_type".into(), "longrope".into());
    }
    let attention = builder.attention_with(true, builder.rope(Fields(&settings))?)?;
    let attention = AttentionSpec { fused: Some("qkv_proj"), ..attention };
    let mlp = MlpSpec { gate: GateLayout::Stacked, ..builder.mlp()? };
    builder.model(|_| Ok(builder.dense_layer(attention.clone(), mlp)))
}
