//! Granite with a mixture of experts in every layer.

use anyhow::Result;
use serde_json::{Value, json};

use super::{Builder, Family, gguf, granite};
use crate::weights::TensorNames;
use crate::{KindSpec, ModelSpec, MoeSpec};

pub const FAMILY: Family = Family {
    ignored_keys: &["mlp_bias"],
    gguf: Some(gguf::hybrids::GRANITE_MOE),
    ..Family::new(&[("GraniteMoeForCausalLM", "granitemoe")], defaults, spec)
};

pub(super) const RENAMES: &[(&str, &str)] = &[
    ("_moe.input_linear.weight", "_moe.experts.gate_up_proj"),
    ("_moe.output_linear.weight", "_moe.experts.down_proj"),
    (".router.layer.", ".router."),
    (".input_linear.", ".gate_up_proj."),
    (".output_linear.", ".down_proj."),
];

fn defaults() -> Value {
    json!({"max_position_embeddings": 2048, "num_local_experts": 8, "num_experts_per_tok": 2})
}

fn spec(builder: Builder) -> Result<ModelSpec> {
    let experts = experts(&builder)?;
    let spec = granite::with_feed_forward(builder, "block_sparse_moe", KindSpec::Moe(experts))?;
    Ok(ModelSpec { tensor_names: TensorNames::renaming(RENAMES), ..spec })
}

pub(super) fn experts(builder: &Builder) -> Result<MoeSpec> {
    let config = builder.config;
    let experts =
        MoeSpec::new(config.size("num_local_experts")?, config.size("num_experts_per_tok")?, true, builder.mlp()?);
    Ok(MoeSpec { router: "router", peft_reads_experts: false, ..experts })
}
