//! The folders that PEFT saves.

use std::collections::{BTreeMap, HashMap};
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use safetensors::Dtype;
use safetensors::tensor::TensorView;
use tokenmill_common::files::read_json;

use super::config::{Config, describe};
use super::tables::{require_copy, table_named};
use super::{AdapterWeights, ModuleWeights};
use crate::Checkpoint;
use crate::config::Fields;
use crate::weights::{SafeTensor, TensorNames, is_for_images, read_tensors};

const CONFIG_FILE: &str = "adapter_config.json";
const WEIGHTS_FILE: &str = "adapter_model.safetensors";
const PREFIX: &str = "base_model.model.";
const SUFFIXES: [&str; 2] = [".lora_A.weight", ".lora_B.weight"];

/// The model that an adapter is written for.
#[derive(Clone, Copy, Debug, Default)]
pub struct BaseModel<'a> {
    pub name: &'a str,
    /// As [`crate::ModelSpec::has_vision_tower`].
    pub has_vision_tower: bool,
}

impl BaseModel<'_> {
    /// What Transformers calls one of the decoder's modules in this model.
    pub(super) fn module_name(self, name: &str) -> String {
        let nested = name.strip_prefix("model.").filter(|_| self.has_vision_tower);
        nested.map_or_else(|| name.to_owned(), |rest| format!("model.language_model.{rest}"))
    }
}

impl AdapterWeights {
    /// Refuses an adapter that comes with a whole embedding or output layer.
    pub fn read_peft(folder: impl AsRef<Path>) -> Result<Self> {
        Self::read(folder.as_ref(), None)
    }

    /// As [`Self::read_peft`], but accepts those two if they are copies of `base`'s.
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

    /// Writes float32 tensors, with each expert on its own, into a folder that it makes if need be.
    ///
    /// It reads back to the bit, unless its experts differ in rank, scale or projections. Those are padded with zeros.
    pub fn write_peft(&self, folder: impl AsRef<Path>, base: BaseModel) -> Result<()> {
        for (name, module) in &self.modules {
            ensure!(module.rank > 0, "the rank of `{name}` is 0");
        }
        let folder = folder.as_ref();
        let weights = self.with_uniform_experts();
        let config = serde_json::to_string_pretty(&describe(&weights, base)?)?;
        let mut tensors = Vec::new();
        for (name, ModuleWeights { rank, a, b, .. }) in &weights.modules {
            let name = base.module_name(name);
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

    fn from_tensors(tensors: Vec<SafeTensor>, config: &Config, base: Option<&Checkpoint>) -> Result<Self> {
        let pairs = pair_up(tensors, base)?;
        let names = &base.map(|base| base.spec.tensor_names.clone()).unwrap_or_default();
        let mut weights = Self::default();
        for (module, pair) in &pairs {
            let [Some(a), Some(b)] = pair else { bail!("`{module}` has only one of lora_A and lora_B") };
            // PEFT wraps the experts' module once for each stacked parameter, so the first is a `base_layer` to the second.
            let wrapped = module.strip_suffix(".base_layer").filter(|inner| inner.ends_with(".experts"));
            if let Some(experts) = wrapped {
                weights.add_stacked(experts, "gate_up_proj", [a, b], config, names)?;
            } else if module.ends_with(".experts") {
                let down = config.adapts_stacked_down || pairs.contains_key(&format!("{module}.base_layer"));
                weights.add_stacked(module, if down { "down_proj" } else { "gate_up_proj" }, [a, b], config, names)?;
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

    /// Splits the tensors of all experts. The expert is the outer index of A's rows, and the inner one of B's columns.
    fn add_stacked(
        &mut self,
        parent: &str,
        stack: &str,
        [a, b]: [&SafeTensor; 2],
        config: &Config,
        names: &TensorNames,
    ) -> Result<()> {
        ensure!(!names.transposes_experts, "an adapter for this model's stacked experts is not supported");
        let (rank, scale) = config.rank_and_scale(&format!("{parent}.{stack}"));
        let parts: &[_] = if stack == "down_proj" { &["down_proj"] } else { &["gate_proj", "up_proj"] };
        let fits = inner_size(a, b)?.is_multiple_of(rank) && b.shape[0].is_multiple_of(parts.len());
        ensure!(fits, "`{parent}.{stack}` does not divide into experts of the config's rank {rank}");
        let experts = a.shape[0] / rank;
        let all_a = a.floats()?;
        let all_b = b.floats()?;
        for (expert, a) in all_a.chunks(all_a.len() / experts).enumerate() {
            for (part, rows) in parts.iter().zip(all_b.chunks(all_b.len() / parts.len())) {
                let b = rows[expert..].iter().step_by(experts).copied().collect();
                self.add(&format!("{parent}.{expert}.{part}"), ModuleWeights { rank, a: a.to_vec(), b, scale }, names)?;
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
