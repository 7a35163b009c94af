//! Reading the folders that PEFT saves.

use std::borrow::Cow;
use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use tokenmill_common::files::read_json;

use super::config::Config;
use super::peft::{CONFIG_FILE, PREFIX, SUFFIXES, WEIGHTS_FILE, WRAPPED};
use super::stacks::{self, DOWN, LAST, Parameter, first_parameter};
use super::tables::{require_copy, table_named};
use super::{AdapterModules, ModuleVisitor, ModuleWeights};
use crate::config::Fields;
use crate::weights::{SafeTensor, TensorNames, is_for_images, read_tensors};
use crate::{BlockSpec, Checkpoint, GateLayout};

/// Bounds the names that a header alone can ask for.
const MAX_EXPERTS: usize = 1 << 16;

/// An open PEFT folder. Its matrices are read as they are visited, so that a large adapter is never in memory twice.
pub struct PeftAdapter {
    weights_path: PathBuf,
    pairs: Vec<Pair>,
}

/// The A and B of one module, or of a stack of experts' modules.
struct Pair {
    a: SafeTensor,
    b: SafeTensor,
    rank: usize,
    scale: f32,
    /// The modules of each expert, if it is a stack.
    parts: Option<usize>,
    /// By expert and then by part.
    names: Vec<String>,
}

impl PeftAdapter {
    /// With a `base`, it accepts copies of that model's embedding and output layer, and splits stacks into its modules.
    /// Without, it refuses those tables, and takes stacked experts to have a gate and an up projection.
    pub fn open(folder: impl AsRef<Path>, base: Option<&Checkpoint>) -> Result<Self> {
        let folder = folder.as_ref();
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
        let pairs = describe_pairs(read_tensors(&weights_path)?, &config, base)
            .with_context(|| format!("cannot use {}", weights_path.display()))?;
        Ok(Self { weights_path, pairs })
    }

    /// Of all its modules.
    pub fn names(&self) -> impl Iterator<Item = &str> {
        self.pairs.iter().flat_map(|pair| &pair.names).map(String::as_str)
    }
}

impl AdapterModules for PeftAdapter {
    fn for_each_module(&self, visit: &mut ModuleVisitor) -> Result<()> {
        let outcome = self.pairs.iter().try_for_each(|pair| {
            let modules = pair.read().with_context(|| format!("cannot use {}", self.weights_path.display()))?;
            pair.names.iter().zip(modules).try_for_each(|(name, module)| visit(name, Cow::Owned(module)))
        });
        // A trainer that saves over the file meanwhile would leave a mix of two adapters.
        if let Some(pair) = self.pairs.first() {
            pair.a.file.require_unchanged()?;
        }
        outcome
    }
}

impl Pair {
    fn of_module(module: &str, [a, b]: [SafeTensor; 2], config: &Config) -> Result<Self> {
        let (rank, scale) = config.rank_and_scale(module);
        let found = inner_size(&a, &b)?;
        ensure!(found == rank, "`{module}` has the rank {found}, and the config says {rank}");
        Ok(Self { a, b, rank, scale, parts: None, names: vec![module.to_owned()] })
    }

    fn of_stack(parent: &str, (stack, parts): Parameter, [a, b]: [SafeTensor; 2], config: &Config) -> Result<Self> {
        let (rank, scale) = config.rank_and_scale(&format!("{parent}.{stack}"));
        let inner = inner_size(&a, &b)?;
        let fits = inner.is_multiple_of(rank) && b.shape[0].is_multiple_of(parts.len());
        ensure!(fits, "`{parent}.{stack}` does not divide into experts of the config's rank {rank}");
        ensure!(inner / rank <= MAX_EXPERTS, "`{parent}.{stack}` has over {MAX_EXPERTS} experts of the config's rank");
        let of_expert = |expert| parts.iter().map(move |part| format!("{parent}.{expert}.{part}"));
        let names = (0..inner / rank).flat_map(of_expert).collect();
        Ok(Self { a, b, rank, scale, parts: Some(parts.len()), names })
    }

    /// One for each name.
    fn read(&self) -> Result<Vec<ModuleWeights>> {
        let all = ModuleWeights { rank: self.rank, a: self.a.floats()?, b: self.b.floats()?, scale: self.scale };
        let Some(parts) = self.parts else { return Ok(vec![all]) };
        let _reserved = tokenmill_memory::reserve(parts * all.bytes(), format_args!("the tensor `{}`", self.a.name))?;
        Ok(stacks::split(&all, self.names.len() / parts, parts))
    }
}

fn describe_pairs(tensors: Vec<SafeTensor>, config: &Config, base: Option<&Checkpoint>) -> Result<Vec<Pair>> {
    let by_module = pair_up(tensors, base)?;
    let wrappers =
        BTreeSet::from_iter(by_module.keys().filter_map(|name| name.strip_suffix(WRAPPED)).map(String::from));
    let tensor_names = base.map(|base| base.spec.tensor_names.clone()).unwrap_or_default();
    let moe = base.and_then(|base| base.spec.blocks().find_map(BlockSpec::experts));
    let first = first_parameter(moe.map_or(GateLayout::Separate, |moe| moe.expert.gate));
    let mut pairs = Vec::new();
    let mut seen = BTreeSet::new();
    for (module, tensors) in by_module {
        let [Some(a), Some(b)] = tensors else { bail!("`{module}` has only one of lora_A and lora_B") };
        let mut pair = if let Some(experts) = module.strip_suffix(WRAPPED).filter(|inner| inner.ends_with(".experts")) {
            Pair::of_stack(experts, first, [a, b], config)?
        } else if module.ends_with(".experts") {
            let is_down = config.targets_parameter(&format!("{module}.{DOWN}")) || wrappers.contains(&module);
            Pair::of_stack(&module, if is_down { LAST } else { first }, [a, b], config)?
        } else {
            Pair::of_module(&module, [a, b], config)?
        };
        for name in &mut pair.names {
            let canonical = canonical_name(name, &tensor_names);
            ensure!(seen.insert(canonical.clone()), "`{name}` is adapted twice");
            *name = canonical;
        }
        pairs.push(pair);
    }
    Ok(pairs)
}

fn canonical_name(module: &str, names: &TensorNames) -> String {
    match names.canonical(&format!("{module}.weight")).trim_end_matches(".weight") {
        // Tinker's name for the output head.
        "model.unembed_tokens" => "lm_head".to_owned(),
        name => name.to_owned(),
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
