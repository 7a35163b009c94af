//! LFM2 with experts in all but its first layers.

use anyhow::Result;
use serde_json::{Value, json};

use super::{Builder, Family, gguf, lfm2, merged};
use crate::{KindSpec, ModelSpec, MoeSpec, SigmoidSpec};

pub const FAMILY: Family = Family {
    ignored_keys: lfm2::FAMILY.ignored_keys,
    gguf: Some(gguf::hybrids::LFM2_MOE),
    ..Family::new(&[("Lfm2MoeForCausalLM", "lfm2_moe")], defaults, spec)
};

fn defaults() -> Value {
    let own = json!({
        "num_dense_layers": 2, "moe_intermediate_size": 1792, "num_experts": 32, "num_experts_per_tok": 4,
        "use_expert_bias": true, "norm_topk_prob": true,
    });
    merged(lfm2::defaults(), own)
}

fn spec(builder: Builder) -> Result<ModelSpec> {
    let config = builder.config;
    let sigmoid = SigmoidSpec {
        bias: config.flag("use_expert_bias")?.then_some("expert_bias"),
        groups: [1, 1],
        scale: config.positive("routed_scaling_factor")?.unwrap_or(1.0) as f32,
    };
    let expert = builder.mlp_of_width("moe_intermediate_size")?;
    let per_token = config.size("num_experts_per_tok")?;
    let experts = MoeSpec::new(config.size("num_experts")?, per_token, config.flag("norm_topk_prob")?, expert);
    let experts = KindSpec::Moe(MoeSpec { sigmoid: Some(sigmoid), ..experts });
    let mlp = builder.mlp()?;
    let dense_layers = config.count("num_dense_layers")?;
    lfm2::model(builder, |layer| if layer < dense_layers { KindSpec::Mlp(mlp) } else { experts.clone() })
}
