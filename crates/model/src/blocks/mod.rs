//! The blocks that layers are made of. Each kind's file has its spec, its cost, its loading and its forward pass.
//!
//! A block normalises the residual, transforms it, and adds the result back, through a second norm if it has one.

mod attention;
mod delta_net;
mod layer_input;
mod mamba;
mod mla;
mod mlp;
mod moe;
mod parallel_moe;
mod pass;
mod recurrent;
mod runner;
mod short_conv;

use anyhow::Result;
pub(crate) use attention::CacheSpec;
pub use attention::{AttentionBlock, AttentionSpec, QueryKeyNorms, Values};
pub use delta_net::{DeltaNetBlock, DeltaNetSpec};
pub use layer_input::{LayerEmbedding, LayerEmbeddingSpec, LayerInputBlock, LayerInputSpec};
pub use mamba::{MambaBlock, MambaSpec};
pub use mla::{MlaBlock, MlaSpec};
pub use mlp::{GateLayout, MlpSpec};
pub use moe::{MoeBlock, MoeSpec, SharedExpertSpec, SigmoidSpec};
pub use parallel_moe::{ParallelMoeBlock, ParallelMoeSpec};
pub use pass::Part;
use pass::Pass;
pub(crate) use pass::{Activations, Context, Temporaries};
pub use recurrent::{Recurrence, RecurrenceSpec};
pub use runner::BlockRunner;
pub use short_conv::{ShortConvBlock, ShortConvSpec};
use tokenmill_backend::{Backend, Map, Mlp, Norm, Routing, Storage};

use crate::Role;
use crate::loading::{Loader, NormSpec};

#[derive(Clone, Debug, PartialEq)]
pub struct BlockSpec {
    /// The module within the layer, such as `self_attn`.
    pub(crate) name: &'static str,
    pub input_norm: Option<NormSpec>,
    pub output_norm: Option<NormSpec>,
    /// The layer's tensor whose one value then multiplies the whole residual.
    pub residual_scale: Option<&'static str>,
    pub kind: KindSpec,
}

#[derive(Clone, Debug, PartialEq)]
pub enum KindSpec {
    Attention(AttentionSpec),
    Mla(MlaSpec),
    DeltaNet(DeltaNetSpec),
    Mamba(MambaSpec),
    ShortConv(ShortConvSpec),
    Mlp(MlpSpec),
    Moe(MoeSpec),
    ParallelMoe(ParallelMoeSpec),
    LayerInput(LayerInputSpec),
}

pub struct Block<B: Storage> {
    pub input_norm: Option<Norm<B>>,
    pub output_norm: Option<Norm<B>>,
    pub residual_scale: Option<f32>,
    pub kind: Kind<B>,
}

pub enum Kind<B: Storage> {
    Attention(AttentionBlock<B>),
    Mla(MlaBlock<B>),
    DeltaNet(DeltaNetBlock<B>),
    Mamba(MambaBlock<B>),
    ShortConv(ShortConvBlock<B>),
    Mlp(Mlp<B>),
    Moe(MoeBlock<B>),
    ParallelMoe(ParallelMoeBlock<B>),
    LayerInput(LayerInputBlock<B>),
}

#[derive(Default)]
pub(crate) struct Scratch<Rows> {
    pub temporaries: Temporaries<Rows>,
    /// A block's result on its way to the output norm.
    unnormed: Rows,
}

impl BlockSpec {
    pub(crate) fn token_multiplies(&self, hidden_size: usize) -> f64 {
        match &self.kind {
            KindSpec::Attention(spec) => spec.token_multiplies(hidden_size),
            KindSpec::Mla(spec) => spec.token_multiplies(hidden_size),
            KindSpec::DeltaNet(spec) => spec.token_multiplies(hidden_size),
            KindSpec::Mamba(spec) => spec.token_multiplies(hidden_size),
            KindSpec::ShortConv(spec) => spec.token_multiplies(hidden_size),
            KindSpec::Mlp(spec) => spec.token_multiplies(hidden_size),
            KindSpec::Moe(spec) => spec.token_multiplies(hidden_size),
            KindSpec::ParallelMoe(spec) => spec.token_multiplies(hidden_size),
            KindSpec::LayerInput(spec) => spec.token_multiplies(hidden_size),
        }
    }

    /// Its use of the KV cache, if it attends.
    pub(crate) fn cache(&self) -> Option<CacheSpec<'_>> {
        match &self.kind {
            KindSpec::Attention(spec) => Some(spec.cache()),
            KindSpec::Mla(spec) => Some(spec.cache()),
            _ => None,
        }
    }

    /// Its share of a sequence's recurrent state.
    pub(crate) fn state_values(&self, hidden_size: usize) -> usize {
        match &self.kind {
            KindSpec::DeltaNet(spec) => spec.recurrence.state_values(),
            KindSpec::Mamba(spec) => spec.recurrence.state_values(),
            KindSpec::ShortConv(spec) => spec.state_values(hidden_size),
            _ => 0,
        }
    }

    pub fn experts(&self) -> Option<&MoeSpec> {
        match &self.kind {
            KindSpec::Moe(spec) => Some(spec),
            KindSpec::ParallelMoe(spec) => Some(&spec.experts),
            _ => None,
        }
    }

    pub(crate) fn load<B: Storage>(&self, loader: &mut Loader<B>, layer: &str) -> Result<Block<B>> {
        let width = loader.hidden_size();
        let input_norm = self.input_norm.map(|norm| loader.norm(layer, norm, width)).transpose()?;
        let output_norm = self.output_norm.map(|norm| loader.norm(layer, norm, width)).transpose()?;
        let scale = self.residual_scale.map(|name| loader.values(&format!("{layer}.{name}"), 1)).transpose()?;
        let name = format!("{layer}.{}", self.name);
        let kind = match &self.kind {
            KindSpec::Attention(spec) => Kind::Attention(spec.load(loader, &name)?),
            KindSpec::Mla(spec) => Kind::Mla(spec.load(loader, &name)?),
            KindSpec::DeltaNet(spec) => Kind::DeltaNet(spec.load(loader, &name)?),
            KindSpec::Mamba(spec) => Kind::Mamba(spec.load(loader, &name)?),
            KindSpec::ShortConv(spec) => Kind::ShortConv(spec.load(loader, &name)?),
            KindSpec::Mlp(spec) => Kind::Mlp(spec.load(loader, &name, width, Role::Mlp)?),
            KindSpec::Moe(spec) => Kind::Moe(spec.load(loader, layer, &name)?),
            KindSpec::ParallelMoe(spec) => Kind::ParallelMoe(spec.load(loader, layer, &name)?),
            KindSpec::LayerInput(spec) => Kind::LayerInput(spec.load(loader, layer)?),
        };
        Ok(Block { input_norm, output_norm, residual_scale: scale.map(|scale| scale[0]), kind })
    }
}

impl<B: Storage> Block<B> {
    /// Whether later tokens need something of each row.
    pub fn writes_cache(&self) -> bool {
        match &self.kind {
            Kind::Attention(block) => block.attention.reader == 0,
            Kind::Mla(_) | Kind::DeltaNet(_) | Kind::Mamba(_) | Kind::ShortConv(_) => true,
            Kind::Mlp(_) | Kind::Moe(_) | Kind::ParallelMoe(_) | Kind::LayerInput(_) => false,
        }
    }

    /// Whether it attends to keys that another block has written.
    pub(crate) fn only_reads_cache(&self) -> bool {
        matches!(&self.kind, Kind::Attention(block) if block.attention.reader > 0)
    }

    pub fn parts(&self) -> Vec<Part<'_, B>> {
        let mut parts = match &self.kind {
            Kind::Attention(block) => block.parts(),
            Kind::Mla(block) => block.parts(),
            Kind::DeltaNet(block) => block.parts(),
            Kind::Mamba(block) => block.parts(),
            Kind::ShortConv(block) => block.parts(),
            Kind::Mlp(block) => block.linears().map(Part::Linear).collect(),
            Kind::Moe(block) => block.parts(),
            Kind::ParallelMoe(block) => block.parts(),
            Kind::LayerInput(block) => block.parts(),
        };
        parts.extend(self.input_norm.iter().chain(&self.output_norm).map(Part::Norm));
        parts
    }
}

impl<B: Backend> Block<B> {
    /// The part that uses the cache. It leaves its result in `rows.mixed`.
    pub(crate) fn mix(
        &self,
        backend: &mut B,
        context: &mut Context<B>,
        rows: &mut Activations<B::Rows>,
        Scratch { temporaries, .. }: &mut Scratch<B::Rows>,
    ) {
        let pass = Pass { backend, norm: self.input_norm.as_ref(), rows, out: None };
        match &self.kind {
            Kind::Attention(block) => block.mix(pass, context, temporaries),
            Kind::Mla(block) => block.mix(pass, context, temporaries),
            Kind::DeltaNet(block) => block.mix(pass, context, temporaries),
            Kind::Mamba(block) => block.mix(pass, context, temporaries),
            Kind::ShortConv(block) => block.mix(pass, context, temporaries),
            Kind::Mlp(_) | Kind::Moe(_) | Kind::ParallelMoe(_) | Kind::LayerInput(_) => {}
        }
    }

    pub(crate) fn routing(&self) -> Option<&Routing> {
        match &self.kind {
            Kind::Moe(block) => Some(&block.experts.routing),
            Kind::ParallelMoe(block) => Some(&block.experts.routing),
            _ => None,
        }
    }

    /// The rest, which treats each row alone. It may run on some of the rows, and more than once.
    pub(crate) fn finish(&self, backend: &mut B, rows: &mut Activations<B::Rows>, scratch: &mut Scratch<B::Rows>) {
        let Scratch { temporaries, unnormed } = scratch;
        // With no output norm, the last operation adds to the residual itself, which saves a pass over the rows.
        let out = self.output_norm.is_some().then_some(&mut *unnormed);
        let pass = Pass { backend, norm: self.input_norm.as_ref(), rows, out };
        match &self.kind {
            Kind::Attention(block) => block.finish(pass, temporaries),
            Kind::Mla(block) => block.finish(pass, temporaries),
            Kind::DeltaNet(block) => block.finish(pass, temporaries),
            Kind::Mamba(block) => block.finish(pass, temporaries),
            Kind::ShortConv(block) => block.finish(pass),
            Kind::Mlp(block) => mlp::forward(block, pass, temporaries),
            Kind::Moe(block) => block.finish(pass, temporaries),
            Kind::ParallelMoe(block) => block.finish(pass, temporaries),
            Kind::LayerInput(block) => block.finish(pass, temporaries),
        }
        if let Some(norm) = &self.output_norm {
            backend.add_normed(unnormed, norm, &mut rows.residual);
        }
        if let Some(scale) = self.residual_scale {
            backend.map(&mut rows.residual, Map::Scale(scale));
        }
    }
}
