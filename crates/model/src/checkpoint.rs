//! A model on disk: a folder of safetensors with its config, or a GGUF file.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Once};

use anyhow::{Context, Result, bail, ensure};
use serde_json::{Map, Value};
use tokenmill_backend::{Backend, Encoding, Storage};

use crate::config::{Fields, ModelConfig, apply_overrides, declared_float};
use crate::files::{read_json, read_optional_json};
use crate::layers::{Layers, Module};
use crate::loading::{Loader, Measure, PlainLoader, warn_of_unused};
use crate::weights::{Dummy, Gguf, Safetensors, Scheme, Weights};

#[derive(Clone, Debug, Default)]
pub struct CheckpointOptions {
    /// Replaces keys of the config. An object is merged into the object that it meets.
    pub overrides: Map<String, Value>,
    /// Makes up the weights, in the shapes and formats that the config calls for.
    pub dummy_weights: bool,
    /// Quantises the matrices that have 16 bits or more to 8.
    pub int8: bool,
}

pub struct Checkpoint {
    /// The folder or GGUF file.
    pub path: PathBuf,
    pub config: ModelConfig,
    /// The contents of `generation_config.json`.
    pub generation_config: Map<String, Value>,
    /// A GGUF file's metadata, which has its tokenizer and chat template.
    pub gguf_metadata: Option<Map<String, Value>>,
    /// The name of the quantisation method, as vLLM's `--quantization` has it.
    pub quantization: Option<&'static str>,
    /// Whether the checkpoint was calibrated for an FP8 cache.
    pub wants_fp8_cache: bool,
    pub options: CheckpointOptions,
    pub(crate) weights: Arc<dyn Weights>,
    unused_warning: Arc<Once>,
}

/// What is known of a checkpoint's weights before they are read.
pub struct Survey {
    /// The memory that they will take, and the matrices' part of it.
    pub bytes: usize,
    pub matrix_bytes: usize,
    /// A digest of all values but the matrices', for use within one process.
    pub vectors: u64,
    /// As in [`Layers::modules`].
    pub modules: BTreeMap<String, Module>,
    /// Each number of inputs and encoding that some matrix has.
    pub encodings: Vec<(usize, Encoding)>,
}

impl std::fmt::Debug for Checkpoint {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        formatter.debug_struct("Checkpoint").field("path", &self.path).finish_non_exhaustive()
    }
}

impl Checkpoint {
    /// Reads the config and the tensors' headers, but no weights.
    pub fn open(path: &Path, options: &CheckpointOptions) -> Result<Self> {
        ensure!(path.exists(), "{} does not exist", path.display());
        let mut checkpoint = match gguf_file(path)? {
            Some(file) => Self::open_gguf(&file, options)?,
            None => Self::open_folder(path, options)?,
        };
        let generation = Fields(&checkpoint.generation_config);
        let ids = &mut checkpoint.config.eos_token_ids;
        ids.extend(generation.token_ids("eos_token_id").context("in generation_config.json")?);
        let mut seen = std::collections::HashSet::new();
        ids.retain(|&id| (id as usize) < checkpoint.config.vocab_size && seen.insert(id));
        Ok(checkpoint)
    }

    /// Opens other safetensors for the model of `config`. Trainers often save no config beside them.
    pub fn open_weights(folder: &Path, config: &ModelConfig, options: &CheckpointOptions) -> Result<Self> {
        ensure!(folder.is_dir(), "{} is not a folder", folder.display());
        let options = CheckpointOptions { dummy_weights: false, ..options.clone() };
        if folder.join("config.json").exists() {
            let checkpoint = Self::open_folder(folder, &options)?;
            // Where a text ends is no matter of the weights.
            let own = ModelConfig { eos_token_ids: config.eos_token_ids.clone(), ..checkpoint.config.clone() };
            ensure!(own == *config, "{} is another model: its config differs from the served one", folder.display());
            return Ok(checkpoint);
        }
        Ok(Self {
            path: folder.to_owned(),
            config: config.clone(),
            generation_config: Map::new(),
            gguf_metadata: None,
            quantization: None,
            wants_fp8_cache: false,
            options,
            unused_warning: Once::new().into(),
            weights: Arc::new(Safetensors::open(folder, Scheme::default())?),
        })
    }

    fn open_folder(folder: &Path, options: &CheckpointOptions) -> Result<Self> {
        let path = folder.join("config.json");
        ensure!(path.exists(), "{} has no config.json, so it is not a model folder", folder.display());
        let mut json = read_json(&path)?;
        apply_overrides(&mut json, &options.overrides);
        let in_config = || format!("cannot use {}", path.display());
        let config = ModelConfig::parse(Fields(&json)).with_context(in_config)?;
        let scheme = Scheme::parse(Fields(&json), folder).with_context(in_config)?;
        Ok(Self {
            path: folder.to_owned(),
            config,
            generation_config: read_optional_json(&folder.join("generation_config.json"))?,
            gguf_metadata: None,
            quantization: scheme.name(),
            wants_fp8_cache: scheme.fp8_cache,
            options: options.clone(),
            unused_warning: Once::new().into(),
            weights: match options.dummy_weights {
                true => Arc::new(Dummy { scheme, float: declared_float(&json) }),
                false => Arc::new(Safetensors::open(folder, scheme)?),
            },
        })
    }

    fn open_gguf(path: &Path, options: &CheckpointOptions) -> Result<Self> {
        ensure!(!options.dummy_weights, "dummy weights need a folder with a config.json, not a GGUF file");
        let (file, metadata) = Gguf::open(path)?;
        let config = file.config(Fields(&metadata), |json| apply_overrides(json, &options.overrides));
        Ok(Self {
            path: path.to_owned(),
            config: config.with_context(|| format!("cannot use {}", path.display()))?,
            generation_config: Map::new(),
            gguf_metadata: Some(metadata),
            quantization: Some("gguf"),
            wants_fp8_cache: false,
            options: options.clone(),
            unused_warning: Once::new().into(),
            weights: Arc::new(file),
        })
    }

    /// Checks every tensor's name and shape, and returns the memory that the weights will take on `backend`.
    pub fn measure<B: Backend>(&self, backend: &B) -> Result<usize> {
        Ok(self.survey(backend)?.bytes)
    }

    /// As [`Self::measure`], with more to tell.
    pub fn survey<B: Backend>(&self, backend: &B) -> Result<Survey> {
        let mut measure = Measure::new(backend);
        let (Layers { modules, .. }, vectors) = self.load_with_digest(&mut measure)?;
        self.unused_warning.call_once(|| warn_of_unused(self.weights.unused()));
        let (bytes, Measure { matrix_bytes, encodings, .. }) = (measure.bytes(), measure);
        Ok(Survey { bytes, matrix_bytes, modules, vectors, encodings })
    }

    /// Bytes that differ whenever the weights that would be loaded do. It reads only a little of each file.
    pub fn identity(&self) -> Result<Vec<u8>> {
        let CheckpointOptions { dummy_weights, int8, .. } = self.options;
        let reading = format!("{:?}", (&self.config, self.weights.scheme(), dummy_weights, int8)).into_bytes();
        let files = self.weights.files().into_iter().map(|file| file.identity());
        Ok([Ok(reading)].into_iter().chain(files).collect::<Result<Vec<_>>>()?.concat())
    }

    /// Fails if a file shows that it was written to after the checkpoint was opened.
    pub fn require_unchanged(&self) -> Result<()> {
        self.weights.files().into_iter().try_for_each(|file| file.require_unchanged())
    }

    /// Whether the files are sure to be as they were when the checkpoint was opened.
    pub fn is_untouched(&self) -> bool {
        self.weights.files().into_iter().all(|file| file.is_untouched())
    }

    /// A copy that shares the open files, and leaves out a GGUF file's metadata, which is large.
    pub fn weights_only(&self) -> Self {
        Self {
            path: self.path.clone(),
            config: self.config.clone(),
            generation_config: self.generation_config.clone(),
            gguf_metadata: None,
            options: self.options.clone(),
            unused_warning: self.unused_warning.clone(),
            weights: self.weights.clone(),
            ..*self
        }
    }

    /// Reads and packs the weights.
    pub fn load<B: Storage>(&self, backend: &mut B) -> Result<Layers<B>> {
        Ok(self.load_with_digest(backend)?.0)
    }

    /// Also returns what [`Survey::vectors`] is for the values that were read now.
    pub fn load_with_digest<B: Storage>(&self, backend: &mut B) -> Result<(Layers<B>, u64)> {
        Loader::new(PlainLoader::new(backend, &*self.weights, self.options.int8), &self.config).load()
    }
}

/// `path` if it is a file, or the only GGUF file of a folder that has no safetensors.
fn gguf_file(path: &Path) -> Result<Option<PathBuf>> {
    if path.is_file() {
        return Ok(Some(path.to_owned()));
    }
    if !crate::weights::files_with_extension(path, "safetensors")?.is_empty() {
        return Ok(None);
    }
    let mut files = crate::weights::files_with_extension(path, "gguf")?;
    files.retain(|file| Gguf::is_first_part(file));
    if let [first, _, ..] = &files[..] {
        bail!("{} has {} GGUF files; name one, such as {}", path.display(), files.len(), first.display());
    }
    Ok(files.pop())
}
