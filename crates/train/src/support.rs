//! The models that have a backward pass: those whose every layer is attention and then an MLP or experts.

use anyhow::{Result, bail, ensure};
use tokenmill_backend::{Experts, Mlp, Norm};
use tokenmill_cpu::Cpu;
use tokenmill_model::{AttentionBlock, Block, Kind, KindSpec, Layers, ModelSpec};

use crate::LoraConfig;

pub struct Layer<'a> {
    pub attention_block: &'a Block<Cpu>,
    pub mixer: &'a AttentionBlock<Cpu>,
    pub mlp_block: &'a Block<Cpu>,
    pub feed_forward: FeedForward<'a>,
}

#[derive(Clone, Copy)]
pub enum FeedForward<'a> {
    Dense(&'a Mlp<Cpu>),
    Experts(&'a Experts<Cpu>),
}

/// Fails, naming what is missing, unless `config` can be trained on this model.
pub fn supports(spec: &ModelSpec, config: &LoraConfig) -> Result<()> {
    spec.require_features("training", &[])?;
    for (index, layer) in spec.layers.iter().enumerate() {
        match Vec::from_iter(layer.iter().map(|block| &block.kind))[..] {
            [KindSpec::Attention(_), KindSpec::Mlp(_)] => {}
            [KindSpec::Attention(_), KindSpec::Moe(moe)] => {
                ensure!(layer[1].output_norm.is_none(), "training has no backward pass for a norm after experts");
                ensure!(
                    moe.peft_reads_experts || !config.mlp,
                    "PEFT could not load an adapter for this model's experts; train without the MLP (`train_mlp=False`)"
                );
            }
            _ => bail!("training needs attention and then an MLP or experts in each layer, and layer {index} differs"),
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
    for [attention_block, mlp_block] in weights.blocks.as_chunks().0 {
        let (mixer, feed_forward) = match (&attention_block.kind, &mlp_block.kind) {
            (Kind::Attention(mixer), Kind::Mlp(mlp)) => (mixer, FeedForward::Dense(mlp)),
            (Kind::Attention(mixer), Kind::Moe(experts)) => (mixer, FeedForward::Experts(&experts.experts)),
            _ => unreachable!("training refuses other layers"),
        };
        layers.push(Layer { attention_block, mixer, mlp_block, feed_forward });
    }
    layers
}
