//! The folders that PEFT saves.

use std::borrow::Cow;
use std::collections::{BTreeMap, HashMap};
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use safetensors::{Dtype, View};
use tokenmill_common::files::read_json;

use super::config::{Config, Target, describe};
use super::stacks::{self, DOWN, LAST, Parameter, Stack, first_parameter};
use super::tables::{require_copy, table_named};
use super::{AdapterWeights, ModuleWeights};
use crate::config::Fields;
use crate::weights::{SafeTensor, TensorNames, is_for_images, read_tensors, split_expert};
use crate::{BlockSpec, Checkpoint, GateLayout, ModelSpec, MoeSpec};

const CONFIG_FILE: &str = "adapter_config.json";
const WEIGHTS_FILE: &str = "adapter_model.safetensors";
const PREFIX: &str = "base_model.model.";
const SUFFIXES: [&str; 2] = [".lora_A.weight", ".lora_B.weight"];
/// PEFT wraps the experts' module once for each stacked parameter, so the first is this to the second.
const WRAPPED: &str = ".base_layer";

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
    /// Refuses an adapter that comes with a whole embedding or output layer. It takes stacked experts to have a module
    /// for the gate and one for the up projection.
    pub fn read_peft(folder: impl AsRef<Path>) -> Result<Self> {
        Self::read(folder.as_ref(), None)
    }

    /// As [`Self::read_peft`], but accepts copies of `base`'s two tables, and splits stacks into its modules.
    pub fn read_peft_for(folder: impl AsRef<Path>, base: &Checkpoint) -> Result<Self> {
        Self::read(folder.as_ref(), Some(base))
    }

    fn read(folder: &Path, base: Option<&Checkpoint>) -> Result<Self> {
        let config_path = folder.join(CONFIG_FILE);
        let weights_path = folder.join(WEIGHTS_FILE);
        ensure!(config_path.is_file(), "{} has no {CONFIG_FILE}, so it is not an adapter folder", folder.display());
        let config = Config::parse(Fields(&read_json(&config_path)?))
            .with_context(|| format!("cannot use {}", config_path.display()))?;
        if !weights_path.is_file() {
            let pickled = ["adapter_model.bin", "adapter_model.pt"].iter().any(|name| folder.join(name).exists());
            let advice = if pickled { "; PyTorch .bin files are not read, so save it again with PEFT" } else { "" };
            bail!("{} has no {WEIGHTS_FILE}{advice}", folder.display());
        }
        Self::from_tensors(read_tensors(&weights_path)?, &config, base)
            .with_context(|| format!("cannot use {}", weights_path.display()))
    }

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

    fn from_tensors(tensors: Vec<SafeTensor>, config: &Config, base: Option<&Checkpoint>) -> Result<Self> {
        let pairs = pair_up(tensors, base)?;
        let names = &base.map(|base| base.spec.tensor_names.clone()).unwrap_or_default();
        let moe = base.and_then(|base| base.spec.blocks().find_map(BlockSpec::experts));
        let first = first_parameter(moe.map_or(GateLayout::Separate, |moe| moe.expert.gate));
        let mut weights = Self::default();
        for (module, pair) in &pairs {
            let [Some(a), Some(b)] = pair else { bail!("`{module}` has only one of lora_A and lora_B") };
            if let Some(experts) = module.strip_suffix(WRAPPED).filter(|inner| inner.ends_with(".experts")) {
                weights.add_stacked(experts, first, [a, b], config, names)?;
            } else if module.ends_with(".experts") {
                let down = config.adapts_stacked_down || pairs.contains_key(&format!("{module}{WRAPPED}"));
                weights.add_stacked(module, if down { LAST } else { first }, [a, b], config, names)?;
            } else {
                let (rank, scale) = config.rank_and_scale(module);
                ensure!(
                    inner_size(a, b)? == rank,
                    "`{module}` has the rank {}, and the config says {rank}",
                    a.shape[0]
                );
                weights.add(module, ModuleWeights { rank, a: a.floats()?, b: b.floats()?, scale }, names)?;
            }
        }
        Ok(weights)
    }

    fn add_stacked(
        &mut self,
        parent: &str,
        (stack, parts): Parameter,
        [a, b]: [&SafeTensor; 2],
        config: &Config,
        names: &TensorNames,
    ) -> Result<()> {
        let (rank, scale) = config.rank_and_scale(&format!("{parent}.{stack}"));
        let fits = inner_size(a, b)?.is_multiple_of(rank) && b.shape[0].is_multiple_of(parts.len());
        ensure!(fits, "`{parent}.{stack}` does not divide into experts of the config's rank {rank}");
        let all = ModuleWeights { rank, a: a.floats()?, b: b.floats()?, scale };
        for (expert, modules) in stacks::split(&all, a.shape[0] / rank, parts.len()).into_iter().enumerate() {
            for (part, module) in parts.iter().zip(modules) {
                self.add(&format!("{parent}.{expert}.{part}"), module, names)?;
            }
        }
        Ok(())
    }

    fn add(&mut self, module: &str, weights: ModuleWeights, names: &TensorNames) -> Result<()> {
        let tensor = names.canonical(&format!("{module}.weight"));
        let name = match tensor.trim_end_matches(".weight") {
            // Tinker's name for the output head.
            "model.unembed_tokens" => "lm_head".to_owned(),
            name => name.to_owned(),
        };
        ensure!(self.modules.insert(name, weights).is_none(), "`{module}` is adapted twice");
        Ok(())
    }
}

/// A and B by the name of their module. Any other tensor must change nothing in `base`.
fn pair_up(tensors: Vec<SafeTensor>, base: Option<&Checkpoint>) -> Result<BTreeMap<String, [Option<SafeTensor>; 2]>> {
    let mut pairs = BTreeMap::<_, [_; 2]>::new();
    for tensor in tensors {
        let name = tensor.name.strip_prefix(PREFIX).unwrap_or(&tensor.name);
        ensure!(!name.contains(".lora_embedding_"), "`{name}` adapts the embedding, which is not supported");
        if is_for_images(name) {
            continue;
        }
        if let Some(table) = table_named(name) {
            require_copy(tensor, table, base)?;
            continue;
        }
        let found = SUFFIXES.iter().enumerate().find_map(|(side, suffix)| Some((name.strip_suffix(suffix)?, side)));
        let (module, side) = found.with_context(|| format!("the tensor `{name}` is neither a lora_A nor a lora_B"))?;
        let pair = pairs.entry(module.to_owned()).or_default();
        pair[side] = Some(tensor);
    }
    Ok(pairs)
}

/// The rows of A, which must be the columns of B.
fn inner_size(a: &SafeTensor, b: &SafeTensor) -> Result<usize> {
    match (&a.shape[..], &b.shape[..]) {
        (&[rows, _], &[_, columns]) if rows == columns && !a.shape.contains(&0) && !b.shape.contains(&0) => Ok(rows),
        (a_shape, b_shape) => bail!("`{}` has the shape {a_shape:?}, which does not fit its B of {b_shape:?}", a.name),
    }
}
