//! What a model needs beyond Llama's blocks and softmax experts. A device or a trainer that lacks one refuses by name.

use std::collections::BTreeSet;
use std::fmt;

use anyhow::{Result, ensure};
use tokenmill_backend::Activation;

use crate::{AttentionSpec, GateLayout, KindSpec, MlpSpec, ModelSpec, MoeSpec, QueryKeyNorms, Values};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Feature {
    DeltaNet,
    Mamba,
    ShortConvolution,
    LatentAttention,
    GatedAttention,
    AttentionSinks,
    ScoreCap,
    SharedKeys,
    NormedValues,
    NormAcrossHeads,
    QueryGrowth,
    ClampedSwiglu,
    UngatedMlp,
    SigmoidRouting,
    SharedExpert,
    GatedSharedExpert,
    LatentExperts,
    ParallelExperts,
    LayerInputs,
    ResidualScale,
    NoInputNorm,
    LogitCap,
}

impl fmt::Display for Feature {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str(match self {
            Self::DeltaNet => "gated DeltaNet",
            Self::Mamba => "Mamba2",
            Self::ShortConvolution => "short convolutions",
            Self::LatentAttention => "latent attention",
            Self::GatedAttention => "gated attention",
            Self::AttentionSinks => "attention sinks",
            Self::ScoreCap => "soft-capped attention",
            Self::SharedKeys => "keys that layers share",
            Self::NormedValues => "normalised values",
            Self::NormAcrossHeads => "a norm across heads",
            Self::QueryGrowth => "queries that grow with position",
            Self::ClampedSwiglu => "clamped SwiGLU",
            Self::UngatedMlp => "MLPs without a gate",
            Self::SigmoidRouting => "sigmoid routing",
            Self::SharedExpert => "a shared expert",
            Self::GatedSharedExpert => "a gated shared expert",
            Self::LatentExperts => "latent experts",
            Self::ParallelExperts => "experts beside a dense MLP",
            Self::LayerInputs => "per-layer embeddings",
            Self::ResidualScale => "a scale on the residual",
            Self::NoInputNorm => "blocks without an input norm",
            Self::LogitCap => "soft-capped logits",
        })
    }
}

/// Features, each with whether it is needed.
type Needs = Vec<(Feature, bool)>;

impl ModelSpec {
    pub fn features(&self) -> BTreeSet<Feature> {
        let mut needs = vec![(Feature::LogitCap, self.logit_cap.is_some())];
        for block in self.blocks() {
            needs.push((Feature::ResidualScale, block.residual_scale.is_some()));
            needs.push((Feature::NoInputNorm, block.input_norm.is_none()));
            needs.extend(match &block.kind {
                KindSpec::Attention(spec) => of_attention(spec),
                KindSpec::Mla(_) => vec![(Feature::LatentAttention, true)],
                KindSpec::DeltaNet(_) => vec![(Feature::DeltaNet, true)],
                KindSpec::Mamba(_) => vec![(Feature::Mamba, true)],
                KindSpec::ShortConv(_) => vec![(Feature::ShortConvolution, true)],
                KindSpec::Mlp(spec) => of_mlp(spec),
                KindSpec::Moe(spec) => of_experts(spec),
                KindSpec::ParallelMoe(_) => vec![(Feature::ParallelExperts, true)],
                KindSpec::LayerInput(_) => vec![(Feature::LayerInputs, true)],
            });
        }
        needs.into_iter().filter_map(|(feature, is_needed)| is_needed.then_some(feature)).collect()
    }

    /// Fails, naming all that `who` lacks, unless the model needs only what is `supported`.
    pub fn require_features(&self, who: &str, supported: &[Feature]) -> Result<()> {
        let features = self.features();
        let missing = Vec::from_iter(features.iter().filter(|own| !supported.contains(own)).map(Feature::to_string));
        ensure!(missing.is_empty(), "{who} does not support {}", missing.join(", "));
        Ok(())
    }
}

fn of_attention(spec: &AttentionSpec) -> Needs {
    vec![
        (Feature::GatedAttention, spec.is_gated),
        (Feature::AttentionSinks, spec.has_sinks),
        (Feature::ScoreCap, spec.score_cap.is_some()),
        (Feature::SharedKeys, spec.shares_layer.is_some()),
        (Feature::NormedValues, spec.values != Values::Plain),
        (Feature::NormAcrossHeads, matches!(spec.norms, QueryKeyNorms::AllHeads(_))),
        (Feature::QueryGrowth, spec.query_growth.is_some()),
    ]
}

fn of_mlp(spec: &MlpSpec) -> Needs {
    vec![
        (Feature::ClampedSwiglu, matches!(spec.activation, Activation::ClampedSwiglu { .. })),
        (Feature::UngatedMlp, spec.gate == GateLayout::None),
    ]
}

fn of_experts(spec: &MoeSpec) -> Needs {
    let own = [
        (Feature::SigmoidRouting, spec.sigmoid.is_some()),
        (Feature::SharedExpert, spec.shared.is_some_and(|shared| !shared.is_gated)),
        (Feature::GatedSharedExpert, spec.shared.is_some_and(|shared| shared.is_gated)),
        (Feature::LatentExperts, spec.latent_size.is_some()),
    ];
    [&of_mlp(&spec.expert)[..], &own].concat()
}
