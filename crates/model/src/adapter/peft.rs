//! The layout of PEFT's folders, and writing one.

use std::borrow::Cow;
use std::collections::HashMap;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use safetensors::{Dtype, View};

use super::config::{Target, describe};
use super::stacks::{DOWN, Stack};
use super::{AdapterWeights, ModuleWeights};
use crate::weights::split_expert;
use crate::{BlockSpec, ModelSpec, MoeSpec};

pub const CONFIG_FILE: &str = "adapter_config.json";
pub const WEIGHTS_FILE: &str = "adapter_model.safetensors";
pub const PREFIX: &str = "base_model.model.";
pub const SUFFIXES: [&str; 2] = [".lora_A.weight", ".lora_B.weight"];
/// PEFT wraps the experts' module once for each stacked parameter, so the first is this to the second.
pub const WRAPPED: &str = ".base_layer";

/// The model that an adapter is written for.
#[derive(Clone, Copy, Debug, Default)]
pub struct BaseModel<'a> {
    pub name: &'a str,
    /// As [`crate::ModelSpec::nested_as`].
    pub nested_as: Option<&'static str>,
    /// Without them, an adapter's experts are written as they are, which PEFT may not read.
    pub experts: Option<&'a MoeSpec>,
}

impl<'a> BaseModel<'a> {
    pub fn new(name: &'a str, spec: &'a ModelSpec) -> Self {
        Self { name, nested_as: spec.nested_as, experts: spec.blocks().find_map(BlockSpec::experts) }
    }

    /// What Transformers calls one of the decoder's modules in this model.
    pub(super) fn module_name(self, name: &str) -> String {
        let nested = name.strip_prefix("model.").zip(self.nested_as);
        nested.map_or_else(|| name.to_owned(), |(rest, decoder)| format!("model.{decoder}.{rest}"))
    }
}

/// A matrix to be saved. A stack's is made only then, so that no more than one is in memory.
struct Tensor<'a> {
    shape: [usize; 2],
    values: Box<dyn Fn() -> Cow<'a, [f32]> + 'a>,
}

impl View for Tensor<'_> {
    fn dtype(&self) -> Dtype {
        Dtype::F32
    }

    fn shape(&self) -> &[usize] {
        &self.shape
    }

    fn data(&self) -> Cow<'_, [u8]> {
        match (self.values)() {
            Cow::Borrowed(values) => Cow::Borrowed(bytemuck::cast_slice(values)),
            Cow::Owned(values) => Cow::Owned(bytemuck::cast_slice(&values).to_vec()),
        }
    }

    fn data_len(&self) -> usize {
        self.shape[0] * self.shape[1] * size_of::<f32>()
    }
}

impl AdapterWeights {
    /// Writes float32 tensors into a folder that it makes if need be.
    ///
    /// It reads back to the bit, unless its experts differ in rank, scale or projections. Those are padded with zeros.
    pub fn write_peft(&self, folder: impl AsRef<Path>, base: BaseModel) -> Result<()> {
        for (name, ModuleWeights { rank, a, b, .. }) in &self.modules {
            ensure!(*rank > 0, "the rank of `{name}` is 0");
            let is_whole = a.len().is_multiple_of(*rank) && b.len().is_multiple_of(*rank);
            ensure!(is_whole, "the matrices of `{name}` do not have its rank");
        }
        let folder = folder.as_ref();
        let weights = base.experts.map_or(Cow::Borrowed(self), |moe| self.with_uniform_experts(moe.expert.gate));
        let stacked = base.experts.filter(|moe| !moe.peft_reads_experts);
        let stacks = stacked.map(|moe| Stack::all_of(&weights, moe.expert.gate)).transpose()?.unwrap_or_default();
        let mut targets = Vec::new();
        let mut pairs = Vec::new();
        for (name, ModuleWeights { rank, a, b, scale }) in &weights.modules {
            if stacked.is_none() || split_expert(name).is_none() {
                targets.push(Target { name: name.clone(), rank: *rank, scale: *scale, is_stack: false });
                let a = Tensor { shape: [*rank, a.len() / rank], values: Box::new(move || a.into()) };
                let b = Tensor { shape: [b.len() / rank, *rank], values: Box::new(move || b.into()) };
                pairs.push((name.clone(), [a, b]));
            }
        }
        for (&(parent, parameter), stack) in &stacks {
            let name = format!("{parent}.{parameter}");
            targets.push(Target { name, rank: stack.rank(), scale: stack.scale(), is_stack: true });
            let a = Tensor { shape: stack.shapes()[0], values: Box::new(|| stack.a().into()) };
            let b = Tensor { shape: stack.shapes()[1], values: Box::new(|| stack.b().into()) };
            pairs.push((format!("{parent}{}", if parameter == DOWN { "" } else { WRAPPED }), [a, b]));
        }
        let config = serde_json::to_string_pretty(&describe(&targets, base)?)?;
        let tensors = pairs.into_iter().flat_map(|(name, pair)| {
            SUFFIXES.map(|suffix| format!("{PREFIX}{}{suffix}", base.module_name(&name))).into_iter().zip(pair)
        });
        let metadata = HashMap::from([("format".to_owned(), "pt".to_owned())]);
        let write = || {
            std::fs::create_dir_all(folder)?;
            safetensors::serialize_to_file(tensors, Some(metadata), &folder.join(WEIGHTS_FILE))?;
            anyhow::Ok(std::fs::write(folder.join(CONFIG_FILE), config + "\n")?)
        };
        write().with_context(|| format!("cannot write the adapter to {}", folder.display()))
    }
}
