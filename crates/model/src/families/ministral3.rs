//! Ministral 3, whose queries grow with their position, and the Mistral that the same wrapper holds in Mistral Small 3.

use anyhow::{Context, Result, bail};
use serde_json::{Value, json};

use super::{Builder, Family, gguf};
use crate::config::{Fields, Rope};
use crate::{AttentionSpec, ModelSpec};

pub const FAMILY: Family = Family {
    ignored_keys: &["attention_bias", "mlp_bias"],
    has_text_config: true,
    gguf: Some(gguf::llama::MISTRAL3),
    ..Family::new(
        &[("Ministral3ForCausalLM", "ministral3"), ("Mistral3ForConditionalGeneration", "mistral3")],
        defaults,
        spec,
    )
};

fn defaults() -> Value {
    json!({"max_position_embeddings": 262_144, "num_key_value_heads": 8, "head_dim": 128, "rms_norm_eps": 1e-5, "eos_token_id": 2})
}

fn spec(builder: Builder) -> Result<ModelSpec> {
    let config = builder.config;
    let usual = match config.get::<String>("model_type")?.as_deref() {
        None | Some("mistral") => Value::Null,
        Some("ministral3") => json!({
            "rope_type": "yarn", "rope_theta": 1e6, "factor": 16, "original_max_position_embeddings": 16_384,
            "mscale": 1, "mscale_all_dim": 1, "llama_4_scaling_beta": 0.1,
        }),
        Some(other) => bail!("the text model `{other}` is not supported"),
    };
    let mut settings = Rope::settings_or(config, usual)?;
    let mut query_growth = None;
    if let Some(beta) = settings.remove("llama_4_scaling_beta") {
        let beta = beta.as_f64().context("`llama_4_scaling_beta` must be a number")?;
        let period = Fields(&settings).size("original_max_position_embeddings")?;
        query_growth = (beta != 0.0).then_some((beta as f32, period));
    }
    let attention = AttentionSpec { query_growth, ..builder.attention_with(true, builder.rope(Fields(&settings))?)? };
    builder.model(|_| Ok(builder.dense_layer(attention.clone(), builder.mlp()?)))
}
