//! A checkpoint is a PEFT folder with a manifest, and perhaps the optimizer's state.

use std::collections::{BTreeMap, HashMap};
use std::fs::{self, File};
use std::path::Path;

use anyhow::{Context, Result, ensure};
use safetensors::tensor::TensorView;
use safetensors::{Dtype, SafeTensors};
use serde::{Deserialize, Serialize};
use tokenmill_engine::{AdapterWeights, BaseModel, Engine};

use crate::optimizer::Optimizer;
use crate::{LoraConfig, folder};

const FORMAT_VERSION: u64 = 1;
const MANIFEST_FILE: &str = "training.json";
pub const PEFT_FILES: [&str; 2] = ["adapter_config.json", "adapter_model.safetensors"];
const OPTIMIZER_FILE: &str = "optimizer.safetensors";
const OPTIMIZER_TENSORS: [&str; 3] = ["gradients", "first_moments", "second_moments"];
const STEPS_KEY: &str = "steps";

#[derive(Serialize, Deserialize)]
struct Manifest {
    format_version: u64,
    lora: LoraConfig,
    /// The hash of each other file.
    blake3: BTreeMap<String, String>,
}

/// What every version of the manifest has.
#[derive(Deserialize)]
struct Versioned {
    format_version: u64,
}

/// The settings that a checkpoint was trained with.
pub fn read_config(folder: impl AsRef<Path>) -> Result<LoraConfig> {
    let folder = folder.as_ref();
    Ok(Manifest::read(folder).with_context(|| format!("cannot read the checkpoint {}", folder.display()))?.lora)
}

/// A checkpoint's adapter for the engine's model, if its files are as they were written.
pub fn read_weights(engine: &Engine, folder: impl AsRef<Path>) -> Result<AdapterWeights> {
    let folder = folder.as_ref();
    let weights = Reader::open(folder).and_then(|reader| reader.weights(engine));
    weights.with_context(|| format!("cannot load the checkpoint {}", folder.display()))
}

/// As [`crate::Trainer::save`], without the optimizer's state.
pub fn save_weights(
    folder: impl AsRef<Path>,
    weights: &AdapterWeights,
    config: &LoraConfig,
    base: BaseModel,
) -> Result<()> {
    save(folder.as_ref(), weights, config, base, None, &[])
}

pub(crate) fn save(
    folder: &Path,
    weights: &AdapterWeights,
    config: &LoraConfig,
    base: BaseModel,
    optimizer: Option<&Optimizer>,
    attachments: &[(&str, &[u8])],
) -> Result<()> {
    let saved = folder::replace(folder, |staging| {
        let occupied = fs::read_dir(folder).is_ok_and(|mut entries| entries.next().is_some());
        ensure!(!occupied || folder.join(MANIFEST_FILE).exists(), "it has files that are not a checkpoint");
        attachments.iter().try_for_each(|(name, bytes)| fs::write(staging.join(name), bytes))?;
        weights.write_peft(staging, base)?;
        optimizer.map_or(Ok(()), |optimizer| write_optimizer(optimizer, &staging.join(OPTIMIZER_FILE)))?;
        let files = PEFT_FILES.into_iter().chain(optimizer.map(|_| OPTIMIZER_FILE));
        let blake3 = files.map(|name| Ok((name.to_owned(), hash(&staging.join(name))?))).collect::<Result<_>>()?;
        let manifest = Manifest { format_version: FORMAT_VERSION, lora: config.clone(), blake3 };
        Ok(fs::write(staging.join(MANIFEST_FILE), serde_json::to_string_pretty(&manifest)? + "\n")?)
    });
    saved.with_context(|| format!("cannot save the checkpoint {}", folder.display()))
}

fn write_optimizer(optimizer: &Optimizer, path: &Path) -> Result<()> {
    let Optimizer { steps, gradients, first_moments, second_moments } = optimizer;
    let mut tensors = Vec::new();
    for (name, values) in OPTIMIZER_TENSORS.into_iter().zip([gradients, first_moments, second_moments]) {
        tensors.push((name, TensorView::new(Dtype::F32, vec![values.len()], bytemuck::cast_slice(values))?));
    }
    let metadata = HashMap::from([(STEPS_KEY.to_owned(), steps.to_string())]);
    Ok(safetensors::serialize_to_file(tensors, Some(metadata), path)?)
}

fn hash(path: &Path) -> Result<String> {
    Ok(blake3::Hasher::new().update_reader(File::open(path)?)?.finalize().to_string())
}

impl Manifest {
    fn read(folder: &Path) -> Result<Self> {
        let text = fs::read(folder.join(MANIFEST_FILE)).with_context(|| format!("cannot read {MANIFEST_FILE}"))?;
        let damaged = || format!("{MANIFEST_FILE} is damaged");
        let Versioned { format_version } = serde_json::from_slice(&text).with_context(damaged)?;
        ensure!(
            format_version == FORMAT_VERSION,
            "it has format version {format_version}, and this release reads version {FORMAT_VERSION}"
        );
        serde_json::from_slice(&text).with_context(damaged)
    }
}

pub(crate) struct Reader<'a> {
    folder: &'a Path,
    manifest: Manifest,
    _hold: File,
}

impl<'a> Reader<'a> {
    pub fn open(folder: &'a Path) -> Result<Self> {
        let hold = folder::hold(folder)?;
        Ok(Self { folder, manifest: Manifest::read(folder)?, _hold: hold })
    }

    pub fn config(&self) -> &LoraConfig {
        &self.manifest.lora
    }

    pub fn weights(&self, engine: &Engine) -> Result<AdapterWeights> {
        PEFT_FILES.into_iter().try_for_each(|name| self.verify(name))?;
        AdapterWeights::read(&engine.model().open_adapter(self.folder)?)
    }

    /// The state for an adapter of `len` weights.
    pub fn optimizer(&self, len: usize) -> Result<Optimizer> {
        ensure!(self.manifest.blake3.contains_key(OPTIMIZER_FILE), "it was saved without optimizer state");
        self.verify(OPTIMIZER_FILE)?;
        let bytes = fs::read(self.folder.join(OPTIMIZER_FILE))?;
        let header = SafeTensors::read_metadata(&bytes)?.1;
        let tensors = SafeTensors::deserialize(&bytes)?;
        let steps = header.metadata().as_ref().and_then(|metadata| metadata.get(STEPS_KEY)?.parse().ok());
        let [gradients, first_moments, second_moments] = OPTIMIZER_TENSORS.map(|name| {
            let tensor = tensors.tensor(name)?;
            ensure!(tensor.dtype() == Dtype::F32 && tensor.shape() == [len], "its `{name}` do not fit its weights");
            Ok(tensor.data().as_chunks().0.iter().map(|&value| f32::from_le_bytes(value)).collect())
        });
        Ok(Optimizer {
            steps: steps.with_context(|| format!("{OPTIMIZER_FILE} has no count of steps"))?,
            gradients: gradients?,
            first_moments: first_moments?,
            second_moments: second_moments?,
        })
    }

    fn verify(&self, name: &str) -> Result<()> {
        let found = hash(&self.folder.join(name)).with_context(|| format!("cannot read {name}"))?;
        let intact = self.manifest.blake3.get(name) == Some(&found);
        ensure!(intact, "{name} is damaged: its hash is not the one in {MANIFEST_FILE}");
        Ok(())
    }
}
