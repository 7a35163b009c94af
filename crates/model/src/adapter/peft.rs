//! The folders that PEFT saves.

use std::collections::{BTreeMap, HashMap};
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use safetensors::Dtype;
use safetensors::tensor::TensorView;

use super::config::{Config, describe};
use super::{AdapterWeights, ModuleWeights};
use crate::config::Fields;
use crate::files::read_json;
use crate::weights::{SafeTensor, read_tensors, text_model_name};

const CONFIG_FILE: &str = "adapter_config.json";
const WEIGHTS_FILE: &str = "adapter_model.safetensors";
const PREFIX: &str = "base_model.model.";
const SUFFIXES: [&str; 2] = [".lora_A.weight", ".lora_B.weight"];
/// PEFT saves copies of the base model's tables beside an adapter on either of them.
const BASE_COPIES: [&str; 3] = ["lm_head.base_layer.weight", "lm_head.weight", "embed_tokens.weight"];
/// No text passes through these.
const VISION_PARTS: [&str; 2] = ["vision_tower.", "multi_modal_projector."];

impl AdapterWeights {
    pub fn read_peft(folder: impl AsRef<Path>) -> Result<Self> {
        let folder = folder.as_ref();
        let (config_path, weights_path) = (folder.join(CONFIG_FILE), folder.join(WEIGHTS_FILE));
        ensure!(config_path.is_file(), "{} has no {CONFIG_FILE}, so it is not an adapter folder", folder.display());
        let config = Config::parse(Fields(&read_json(&config_path)?))
            .with_context(|| format!("cannot use {}", config_path.display()))?;
        if !weights_path.is_file() {
            let pickled = ["adapter_model.bin", "adapter_model.pt"].iter().any(|name| folder.join(name).exists());
            let advice = if pickled { "; PyTorch .bin files are not read, so save it again with PEFT" } else { "" };
            bail!("{} has no {WEIGHTS_FILE}{advice}", folder.display());
        }
        Self::from_tensors(read_tensors(&weights_path)?, &config)
            .with_context(|| format!("cannot use {}", weights_path.display()))
    }

    /// Writes float32 tensors, with each expert on its own, into a folder that it makes if need be.
    ///
    /// The names are a text model's, so PEFT finds no modules for them in a model with a vision tower. It reads
    /// experts back only if all three projections are adapted, at one rank.
    pub fn write_peft(&self, folder: impl AsRef<Path>, base_model_name: &str) -> Result<()> {
        let folder = folder.as_ref();
        let config = serde_json::to_string_pretty(&describe(self, base_model_name)?)?;
        let mut tensors = Vec::new();
        for (name, ModuleWeights { rank, a, b, .. }) in &self.modules {
            ensure!(*rank > 0, "the rank of `{name}` is 0");
            let matrices = [(a, [*rank, a.len() / rank]), (b, [b.len() / rank, *rank])];
            for (suffix, (values, shape)) in SUFFIXES.iter().zip(matrices) {
                let view = TensorView::new(Dtype::F32, shape.into(), bytemuck::cast_slice(values))?;
                tensors.push((format!("{PREFIX}{name}{suffix}"), view));
            }
        }
        let metadata = HashMap::from([("format".to_owned(), "pt".to_owned())]);
        let write = || {
            std::fs::create_dir_all(folder)?;
            safetensors::serialize_to_file(tensors, Some(metadata), &folder.join(WEIGHTS_FILE))?;
            anyhow::Ok(std::fs::write(folder.join(CONFIG_FILE), config + "\n")?)
        };
        write().with_context(|| format!("cannot write the adapter to {}", folder.display()))
    }

    fn from_tensors(tensors: Vec<SafeTensor>, config: &Config) -> Result<Self> {
        let pairs = pair_up(tensors)?;
        let mut weights = Self::default();
        for (module, pair) in &pairs {
            let [Some(a), Some(b)] = pair else { bail!("`{module}` has only one of lora_A and lora_B") };
            // PEFT wraps the experts' module once for each stacked parameter, so the first is a `base_layer` to the second.
            let wrapped = module.strip_suffix(".base_layer").filter(|inner| inner.ends_with(".experts"));
            if let Some(experts) = wrapped {
                weights.add_stacked(experts, "gate_up_proj", [a, b], config)?;
            } else if module.ends_with(".experts") {
                let down = config.adapts_stacked_down || pairs.contains_key(&format!("{module}.base_layer"));
                weights.add_stacked(module, if down { "down_proj" } else { "gate_up_proj" }, [a, b], config)?;
            } else {
                let (rank, scale) = config.rank_and_scale(module);
                ensure!(
                    inner_size(a, b)? == rank,
                    "`{module}` has the rank {}, and the config says {rank}",
                    a.shape[0]
                );
                weights.add(module, ModuleWeights { rank, a: a.floats()?, b: b.floats()?, scale })?;
            }
        }
        Ok(weights)
    }

    /// Splits the tensors of all experts. The expert is the outer index of A's rows, and the inner one of B's columns.
    fn add_stacked(&mut self, parent: &str, stack: &str, [a, b]: [&SafeTensor; 2], config: &Config) -> Result<()> {
        let (rank, scale) = config.rank_and_scale(&format!("{parent}.{stack}"));
        let parts: &[_] = if stack == "down_proj" { &["down_proj"] } else { &["gate_proj", "up_proj"] };
        let fits = inner_size(a, b)?.is_multiple_of(rank) && b.shape[0].is_multiple_of(parts.len());
        ensure!(fits, "`{parent}.{stack}` does not divide into experts of the config's rank {rank}");
        let (experts, all_a, all_b) = (a.shape[0] / rank, a.floats()?, b.floats()?);
        for (expert, a) in all_a.chunks(all_a.len() / experts).enumerate() {
            for (part, rows) in parts.iter().zip(all_b.chunks(all_b.len() / parts.len())) {
                let b = rows[expert..].iter().step_by(experts).copied().collect();
                self.add(&format!("{parent}.{expert}.{part}"), ModuleWeights { rank, a: a.to_vec(), b, scale })?;
            }
        }
        Ok(())
    }

    fn add(&mut self, module: &str, weights: ModuleWeights) -> Result<()> {
        // The first is Tinker's name for the output head.
        let name = if module == "model.unembed_tokens" { "lm_head".to_owned() } else { text_model_name(module) };
        ensure!(self.modules.insert(name, weights).is_none(), "`{module}` is adapted twice");
        Ok(())
    }
}

/// A and B by the name of their module.
fn pair_up(tensors: Vec<SafeTensor>) -> Result<BTreeMap<String, [Option<SafeTensor>; 2]>> {
    let mut pairs = BTreeMap::<_, [_; 2]>::new();
    for tensor in tensors {
        let name = tensor.name.strip_prefix(PREFIX).unwrap_or(&tensor.name);
        ensure!(!name.contains(".lora_embedding_"), "`{name}` adapts the embedding, which is not supported");
        if VISION_PARTS.iter().any(|part| name.contains(part)) || BASE_COPIES.iter().any(|end| name.ends_with(end)) {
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
