//! LoRA adapters on the host, and how they meet a model's layers.

mod config;
mod experts;
mod peft;
mod read;
mod stacks;
mod tables;

use std::borrow::Cow;
use std::collections::BTreeMap;
use std::ops::Range;

use anyhow::{Context, Result, ensure};
pub use peft::BaseModel;
pub use read::PeftAdapter;
use tokenmill_backend::{Adapter, Backend, LowRankSource};

use crate::Module;

/// An adapter's modules, which need not all be in memory at once.
pub trait AdapterModules {
    fn for_each_module(&self, visit: &mut ModuleVisitor) -> Result<()>;
}

/// Takes a module's name, as in [`AdapterWeights::modules`], and its weights.
pub type ModuleVisitor<'a> = dyn FnMut(&str, Cow<ModuleWeights>) -> Result<()> + 'a;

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

impl ModuleWeights {
    pub fn bytes(&self) -> usize {
        (self.a.len() + self.b.len()) * size_of::<f32>()
    }
}

impl AdapterWeights {
    pub fn read(adapter: &dyn AdapterModules) -> Result<Self> {
        let mut modules = BTreeMap::new();
        adapter.for_each_module(&mut |name, weights| {
            modules.insert(name.to_owned(), weights.into_owned());
            Ok(())
        })?;
        Ok(Self { modules })
    }
}

impl AdapterModules for AdapterWeights {
    fn for_each_module(&self, visit: &mut ModuleVisitor) -> Result<()> {
        self.modules.iter().try_for_each(|(name, weights)| visit(name, Cow::Borrowed(weights)))
    }
}

/// Checks an adapter against a model's `modules`, and packs it for a back end.
pub fn pack_adapter<B: Backend>(
    adapter: &dyn AdapterModules,
    modules: &BTreeMap<String, Module>,
    backend: &B,
) -> Result<Adapter> {
    let mut packer = AdapterPacker::new(modules);
    packer.add(adapter, modules, backend, |_, outputs| 0..outputs)?;
    packer.finish()
}

/// An adapter that is packed some modules at a time.
pub struct AdapterPacker<B: Backend> {
    /// By the layer's id.
    updates: Vec<Option<B::LowRank>>,
    is_empty: bool,
}

impl<B: Backend> AdapterPacker<B> {
    pub fn new(modules: &BTreeMap<String, Module>) -> Self {
        let linears = modules.values().map(|module| module.parts.len()).sum();
        Self { updates: std::iter::repeat_with(|| None).take(linears).collect(), is_empty: true }
    }

    /// `share` gives the outputs that the back end has of a layer, from that layer's id and size.
    pub fn add(
        &mut self,
        adapter: &dyn AdapterModules,
        modules: &BTreeMap<String, Module>,
        backend: &B,
        share: impl Fn(usize, usize) -> Range<usize>,
    ) -> Result<()> {
        adapter.for_each_module(&mut |name, weights| {
            self.is_empty = false;
            let ModuleWeights { rank, ref a, ref b, scale } = *weights;
            for (id, outputs) in &adapted_module(modules, name, &weights)?.parts {
                let share = share(*id, outputs.count());
                if share.is_empty() {
                    continue;
                }
                let b = &match outputs.as_range() {
                    Some(rows) => Cow::from(&b[(rows.start + share.start) * rank..(rows.start + share.end) * rank]),
                    None => share.flat_map(|row| &b[outputs.get(row) * rank..][..rank]).copied().collect(),
                };
                let update = backend.load_low_rank(LowRankSource { rank, a, b, scale });
                self.updates[*id] = Some(update.with_context(|| format!("cannot load the adapter's `{name}`"))?);
            }
            Ok(())
        })
    }

    pub fn finish(self) -> Result<Adapter> {
        ensure!(!self.is_empty, "the adapter has no LoRA weights for the language model");
        Ok(Adapter::new::<B>(self.updates))
    }
}

/// The model's module of that name, if `weights` fit it.
fn adapted_module<'a>(
    modules: &'a BTreeMap<String, Module>,
    name: &str,
    weights: &ModuleWeights,
) -> Result<&'a Module> {
    let ModuleWeights { rank, ref a, ref b, .. } = *weights;
    let module = modules
        .get(name)
        .with_context(|| format!("the adapter is for another model: this one has no linear layer named `{name}`"))?;
    ensure!(
        !module.is_absorbed,
        "`{name}` cannot be adapted, since attention absorbs it; train without it, or merge the adapter"
    );
    ensure!(rank > 0, "the rank of `{name}` is 0");
    let found = (b.len() / rank, a.len() / rank);
    let shape = (module.outputs, module.inputs);
    ensure!(
        found == shape && b.len().is_multiple_of(rank),
        "the adapter is for another model: its `{name}` has the shape {found:?}, and this model's has {shape:?}"
    );
    Ok(module)
}
