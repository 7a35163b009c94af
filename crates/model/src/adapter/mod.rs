//! LoRA adapters on the host, and how they meet a model's layers.

mod config;
mod experts;
mod peft;
mod stacks;
mod tables;

use std::borrow::Cow;
use std::collections::BTreeMap;
use std::ops::Range;

use anyhow::{Context, Result, ensure};
pub use peft::BaseModel;
use tokenmill_backend::{Adapter, Backend, LowRankSource};

use crate::{Layers, Module};

/// An adapter as plain matrices.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct AdapterWeights {
    /// By Transformers name, such as `model.layers.0.mlp.experts.7.up_proj` or `lm_head`.
    pub modules: BTreeMap<String, ModuleWeights>,
}

/// A module's output gains `scale * b * a * input`.
#[derive(Clone, Debug, PartialEq)]
pub struct ModuleWeights {
    pub rank: usize,
    /// `[rank, inputs]`, row-major.
    pub a: Vec<f32>,
    /// `[outputs, rank]`, row-major.
    pub b: Vec<f32>,
    pub scale: f32,
}

impl AdapterWeights {
    /// The highest rank of any module.
    pub fn rank(&self) -> usize {
        self.modules.values().map(|module| module.rank).max().unwrap_or(0)
    }

    /// Checks the adapter against a model and packs it for that model's back end.
    pub fn pack<B: Backend>(&self, layers: &Layers<B>, backend: &B) -> Result<Adapter> {
        self.pack_for(&layers.modules, backend)
    }

    /// As [`Self::pack`], for a model whose weights need not be loaded.
    pub fn pack_for<B: Backend>(&self, modules: &BTreeMap<String, Module>, backend: &B) -> Result<Adapter> {
        self.pack_share(modules, backend, |_, outputs| 0..outputs)
    }

    /// For a back end that has only some of each layer's outputs. `share` gives them, from the layer's id and size.
    pub fn pack_share<B: Backend>(
        &self,
        modules: &BTreeMap<String, Module>,
        backend: &B,
        share: impl Fn(usize, usize) -> Range<usize>,
    ) -> Result<Adapter> {
        ensure!(!self.modules.is_empty(), "the adapter has no LoRA weights for the language model");
        let linears = modules.values().map(|module| module.parts.len()).sum();
        let mut updates: Vec<_> = std::iter::repeat_with(|| None).take(linears).collect();
        for (name, ModuleWeights { rank, a, b, scale }) in &self.modules {
            let module = modules.get(name).with_context(|| {
                format!("the adapter is for another model: this one has no linear layer named `{name}`")
            })?;
            ensure!(
                !module.is_absorbed,
                "`{name}` cannot be adapted, since attention absorbs it; train without it, or merge the adapter"
            );
            ensure!(*rank > 0, "the rank of `{name}` is 0");
            let found = (b.len() / rank, a.len() / rank);
            let shape = (module.outputs, module.inputs);
            ensure!(
                found == shape && b.len().is_multiple_of(*rank),
                "the adapter is for another model: its `{name}` has the shape {found:?}, and this model's has {shape:?}"
            );
            for (id, outputs) in &module.parts {
                let share = share(*id, outputs.count());
                if share.is_empty() {
                    continue;
                }
                let b = &match outputs.as_range() {
                    Some(rows) => Cow::from(&b[(rows.start + share.start) * rank..(rows.start + share.end) * rank]),
                    None => share.flat_map(|row| &b[outputs.get(row) * rank..][..*rank]).copied().collect(),
                };
                let update = backend.load_low_rank(LowRankSource { rank: *rank, a, b, scale: *scale });
                updates[*id] = Some(update.with_context(|| format!("cannot load the adapter's `{name}`"))?);
            }
        }
        Ok(Adapter::new::<B>(updates))
    }
}
