//! The models that have a backward pass: those whose every layer is attention or DeltaNet, and then an MLP or experts.

use anyhow::{Result, bail, ensure};
use tokenmill_backend::{Mlp, Norm};
use tokenmill_cpu::Cpu;
use tokenmill_model::{AttentionBlock, Block, DeltaNetBlock, Feature, Kind, KindSpec, Layers, ModelSpec, MoeBlock};

const FEATURES: &[Feature] = &[
    Feature::DeltaNet,
    Feature::GatedAttention,
    Feature::AttentionSinks,
    Feature::ClampedSwiglu,
    Feature::GatedSharedExpert,
];

pub struct Layer<'a> {
    pub mixer_block: &'a Block<Cpu>,
    pub mixer: Mixer<'a>,
    pub mlp_block: &'a Block<Cpu>,
    pub feed_forward: FeedForward<'a>,
}

#[derive(Clone, Copy)]
pub enum Mixer<'a> {
    Attention(&'a AttentionBlock<Cpu>),
    DeltaNet(&'a DeltaNetBlock<Cpu>),
}

#[derive(Clone, Copy)]
pub enum FeedForward<'a> {
    Dense(&'a Mlp<Cpu>),
    Experts(&'a MoeBlock<Cpu>),
}

/// Fails, naming what is missing, unless this model can be trained.
pub fn supports(spec: &ModelSpec) -> Result<()> {
    spec.require_features("training", FEATURES)?;
    for (index, layer) in spec.layers.iter().enumerate() {
        match Vec::from_iter(layer.iter().map(|block| &block.kind))[..] {
            [KindSpec::Attention(_) | KindSpec::DeltaNet(_), KindSpec::Mlp(_)] => {}
            [KindSpec::Attention(_) | KindSpec::DeltaNet(_), KindSpec::Moe(_)] => {
                ensure!(layer[1].output_norm.is_none(), "training does not support a norm after experts");
            }
            _ => bail!("training needs a mixer and then an MLP or experts in each layer, and layer {index} differs"),
        }
    }
    let layout = spec.cache_layout(0, Default::default());
    ensure!(layout.uniform_heads().is_some(), "training needs the same attention heads in every layer");
    Ok(())
}

pub fn norm_of(block: &Block<Cpu>) -> &Norm<Cpu> {
    block.input_norm.as_ref().expect("training refuses blocks without a norm")
}

/// The layers of a model that [`supports`] has accepted.
pub fn layers(weights: &Layers<Cpu>) -> Vec<Layer<'_>> {
    let mut layers = Vec::new();
    for [mixer_block, mlp_block] in weights.blocks.as_chunks().0 {
        let mixer = match &mixer_block.kind {
            Kind::Attention(block) => Mixer::Attention(block),
            Kind::DeltaNet(block) => Mixer::DeltaNet(block),
            _ => unreachable!("training refuses other mixers"),
        };
        let feed_forward = match &mlp_block.kind {
            Kind::Mlp(mlp) => FeedForward::Dense(mlp),
            Kind::Moe(experts) => FeedForward::Experts(experts),
            _ => unreachable!("training refuses other layers"),
        };
        layers.push(Layer { mixer_block, mixer, mlp_block, feed_forward });
    }
    layers
}
