//! Mixtral: Mistral with experts.

use anyhow::Result;
use serde_json::{Value, json};

use super::{Builder, Family, gguf};
use crate::weights::TensorNames;
use crate::{AttentionSpec, KindSpec, ModelSpec, MoeSpec};

pub const FAMILY: Family = Family {
    ignored_keys: &["attention_bias", "mlp_bias"],
    gguf: Some(gguf::llama::LLAMA),
    ..Family::new(&[("MixtralForCausalLM", "mixtral")], defaults, spec)
};

/// To the names that Transformers 5 gives these modules in memory.
const RENAMES: &[(&str, &str)] =
    &[(".block_sparse_moe.", ".mlp."), (".w1.", ".gate_proj."), (".w3.", ".up_proj."), (".w2.", ".down_proj.")];

fn defaults() -> Value {
    json!({
        "max_position_embeddings": 131_072, "num_key_value_heads": 8, "rms_norm_eps": 1e-5, "rope_theta": 1e6,
        "num_local_experts": 8, "num_experts_per_tok": 2, "eos_token_id": 2,
    })
}

fn spec(builder: Builder) -> Result<ModelSpec> {
    model(&builder, builder.attention(true)?, experts(&builder)?)
}

pub(super) fn experts(builder: &Builder) -> Result<MoeSpec> {
    let config = builder.config;
    let count = config.size(config.first_of(&["num_experts", "num_local_experts"]))?;
    let experts = MoeSpec::new(count, config.size("num_experts_per_tok")?, true, builder.mlp()?);
    Ok(MoeSpec { peft_reads_experts: false, ..experts })
}

pub(super) fn model(builder: &Builder, attention: AttentionSpec, experts: MoeSpec) -> Result<ModelSpec> {
    let spec = builder.model(|_| Ok(builder.layer(attention.clone(), "mlp", KindSpec::Moe(experts))))?;
    Ok(ModelSpec { tensor_names: TensorNames::renaming(RENAMES), ..spec })
}
