//! A model on disk: a folder of safetensors with its config, or a GGUF file.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result, bail, ensure};
use serde_json::{Map, Value};
use tokenmill_backend::{Backend, Encoding, Storage};
use tokenmill_common::files::{read_json, read_optional_json};

use crate::ModelSpec;
use crate::config::{Fields, apply_overrides, declared_float};
use crate::files::DataFile;
use crate::layers::Layers;
use crate::loading::{Count, Measure, Module, PlainLoader, require_all_used};
use crate::weights::{Dummy, EMBEDDING, Gguf, HEAD, Quantizer, Safetensors, Scheme, Source, Weights, has_own_head};

/// Heads for classes and for a critic's values. They read the final states, and change nothing else.
const OTHER_HEADS: [&str; 4] = ["score.weight", "score.bias", "v_head.summary.weight", "v_head.summary.bias"];

#[derive(Clone, Debug, Default)]
pub struct CheckpointOptions {
    /// Replaces keys of the config. An object is merged into the object that it meets.
    pub overrides: Map<String, Value>,
    /// Makes up the weights, in the shapes and formats that the config calls for.
    pub dummy_weights: bool,
    /// Quantises the matrices that have 16 bits or more to 8.
    pub quantizer: Option<Quantizer>,
}

pub struct Checkpoint {
    /// The folder or GGUF file.
    pub path: PathBuf,
    pub spec: ModelSpec,
    /// The contents of `generation_config.json`, or a GGUF file's sampling settings under the same keys.
    pub generation_config: Map<String, Value>,
    /// A GGUF file's metadata, which has its tokenizer and chat template.
    pub gguf_metadata: Option<Map<String, Value>>,
    /// The name of the quantisation method, as vLLM's `--quantization` has it.
    pub quantization: Option<&'static str>,
    /// Whether the checkpoint was calibrated for an FP8 cache.
    pub wants_fp8_cache: bool,
    pub options: CheckpointOptions,
    /// Whether the config lets the embedding stand in for an output layer that is not stored.
    pub(crate) may_tie: bool,
    pub(crate) weights: Arc<dyn Weights>,
}

/// What is known of a checkpoint's weights before they are read.
pub struct Survey {
    /// The memory that they will take, and the matrices' part of it.
    pub bytes: usize,
    pub matrix_bytes: usize,
    /// Each matrix's name, shape and encoding, a line each, in the order of loading.
    pub matrices: String,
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
    /// Reads the config and the tensors' headers. Weights are read only to compare a tied output layer that is stored.
    pub fn open(path: &Path, options: &CheckpointOptions) -> Result<Self> {
        Self::open_as_configured(path, options)?.untie_own_head()
    }

    pub(crate) fn open_as_configured(path: &Path, options: &CheckpointOptions) -> Result<Self> {
        ensure!(path.exists(), "{} does not exist", path.display());
        let mut checkpoint = match gguf_file(path)? {
            Some(file) => Self::open_gguf(&file, options)?,
            None => Self::open_folder(path, options)?,
        };
        let generation = Fields(&checkpoint.generation_config);
        let ids = &mut checkpoint.spec.eos_token_ids;
        ids.extend(generation.token_ids("eos_token_id").context("in generation_config.json")?);
        let mut seen = std::collections::HashSet::new();
        ids.retain(|&id| (id as usize) < checkpoint.spec.vocab_size && seen.insert(id));
        Ok(checkpoint)
    }

    /// Opens other safetensors for the model of `spec`. Trainers often save no config beside them.
    pub fn open_weights(folder: &Path, spec: &ModelSpec, options: &CheckpointOptions) -> Result<Self> {
        ensure!(folder.is_dir(), "{} is not a folder", folder.display());
        let options = CheckpointOptions { dummy_weights: false, ..options.clone() };
        if folder.join("config.json").exists() {
            let mut checkpoint = Self::open_folder(folder, &options)?;
            checkpoint.spec.uses_mtp = spec.uses_mtp;
            // Neither where a text ends nor how the output layer is stored makes it another model.
            let eos_token_ids = spec.eos_token_ids.clone();
            let tied_embeddings = spec.tied_embeddings;
            let own = ModelSpec { eos_token_ids, tied_embeddings, ..checkpoint.spec.clone() };
            ensure!(own == *spec, "{} is another model: {}", folder.display(), own.difference_from(spec));
            return checkpoint.untie_own_head();
        }
        let checkpoint = Self {
            path: folder.to_owned(),
            spec: spec.clone(),
            generation_config: Map::new(),
            gguf_metadata: None,
            quantization: None,
            wants_fp8_cache: false,
            options,
            may_tie: spec.tied_embeddings,
            weights: Arc::new(Safetensors::open(folder, Scheme::default(), &spec.tensor_names)?),
        };
        checkpoint.untie_own_head()
    }

    fn untie_own_head(mut self) -> Result<Self> {
        let shape = self.spec.table_shape();
        self.spec.tied_embeddings = self.may_tie && !has_own_head(&*self.weights, HEAD, EMBEDDING, shape)?;
        Ok(self)
    }

    /// The module whose weight makes the logits.
    pub(crate) fn output_module(&self) -> &'static str {
        if self.may_tie && !self.weights.has_matrix(HEAD) { EMBEDDING } else { HEAD }
    }

    /// The embedding's matrix or the output layer's, as it is stored.
    pub(crate) fn table(&self, is_head: bool) -> Result<Source> {
        let is_head = is_head || (self.may_tie && !self.weights.has_matrix(EMBEDDING));
        self.weights.matrix(if is_head { self.output_module() } else { EMBEDDING }, self.spec.table_shape())
    }

    fn open_folder(folder: &Path, options: &CheckpointOptions) -> Result<Self> {
        let path = folder.join("config.json");
        ensure!(path.exists(), "{} has no config.json, so it is not a model folder", folder.display());
        let mut json = read_json(&path)?;
        apply_overrides(&mut json, &options.overrides);
        let in_config = || format!("cannot use {}", path.display());
        let spec = ModelSpec::parse(Fields(&json)).with_context(in_config)?;
        let scheme = Scheme::parse(Fields(&json), folder).with_context(in_config)?;
        Ok(Self {
            path: folder.to_owned(),
            may_tie: spec.tied_embeddings,
            generation_config: read_optional_json(&folder.join("generation_config.json"))?,
            gguf_metadata: None,
            quantization: scheme.name(),
            wants_fp8_cache: scheme.fp8_cache,
            options: options.clone(),
            weights: match options.dummy_weights {
                true => Arc::new(Dummy { scheme, float: declared_float(&json) }),
                false => Arc::new(Safetensors::open(folder, scheme, &spec.tensor_names)?),
            },
            spec,
        })
    }

    fn open_gguf(path: &Path, options: &CheckpointOptions) -> Result<Self> {
        ensure!(!options.dummy_weights, "dummy weights need a folder with a config.json, not a GGUF file");
        let (mut file, metadata) = Gguf::open(path)?;
        let spec = file.spec(Fields(&metadata), |json| apply_overrides(json, &options.overrides));
        let spec = spec.with_context(|| format!("cannot use {}", path.display()))?;
        Ok(Self {
            path: path.to_owned(),
            may_tie: spec.tied_embeddings,
            spec,
            generation_config: Gguf::generation_config(&metadata),
            gguf_metadata: Some(metadata),
            quantization: Some("gguf"),
            wants_fp8_cache: false,
            options: options.clone(),
            weights: Arc::new(file),
        })
    }

    /// The number of values in its matrices.
    pub fn parameters(&self) -> Result<usize> {
        let mut count = Count(0);
        self.load(&mut count).map(drop)?;
        Ok(count.0)
    }

    /// Checks every tensor's name and shape and that none is left over. Returns the weights' memory on `backend`.
    pub fn measure<B: Backend>(&self, backend: &B) -> Result<usize> {
        Ok(self.survey(backend)?.bytes)
    }

    /// As [`Self::measure`], with more to tell.
    pub fn survey<B: Backend>(&self, backend: &B) -> Result<Survey> {
        let mut measure = Measure::new(backend);
        let mut plain = PlainLoader::new(&mut measure, &*self.weights, self.quantizer());
        let (Layers { modules, .. }, vectors) = Layers::load(&mut plain, &self.spec)?;
        let matrices = plain.matrices;
        if self.spec.tied_embeddings && self.weights.has_matrix(HEAD) {
            // A model that only pools has no use for its output layer. Asking for it marks its tensors as known.
            self.table(true)?;
        }
        let is_harmless = |name: &str| {
            OTHER_HEADS.contains(&name) || self.spec.tensor_names.ignores(name) || self.is_in_dropped_layer(name)
        };
        require_all_used(&*self.weights, is_harmless).with_context(|| format!("cannot use {}", self.path.display()))?;
        let bytes = measure.bytes();
        let Measure { matrix_bytes, encodings, .. } = measure;
        Ok(Survey { bytes, matrix_bytes, matrices, modules, vectors, encodings })
    }

    /// Whether the user has overridden the number of layers, and so left this tensor out on purpose.
    fn is_in_dropped_layer(&self, name: &str) -> bool {
        let overrides = &self.options.overrides;
        let nested = overrides.get("text_config").and_then(|config| config.get("num_hidden_layers"));
        let layer = name.split('.').find_map(|part| part.parse::<usize>().ok());
        overrides.get("num_hidden_layers").or(nested).is_some() && layer >= Some(self.spec.layers.len())
    }

    /// Bytes that differ whenever the weights that would be loaded do. It reads only a little of each file.
    pub fn identity(&self) -> Result<Vec<u8>> {
        let files = self.files().into_iter().map(|file| file.identity());
        Ok([Ok(self.reading().into_bytes())].into_iter().chain(files).collect::<Result<Vec<_>>>()?.concat())
    }

    /// All that decides the weights besides the content of [`Self::files`].
    pub fn reading(&self) -> String {
        format!("{:?}", (&self.spec, self.weights.scheme(), self.options.dummy_weights, self.quantizer()))
    }

    pub fn quantizer(&self) -> Option<Quantizer> {
        Quantizer::beside(self.options.quantizer, self.quantization)
    }

    pub fn files(&self) -> Vec<&DataFile> {
        self.weights.files()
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
            spec: self.spec.clone(),
            generation_config: self.generation_config.clone(),
            gguf_metadata: None,
            options: self.options.clone(),
            weights: self.weights.clone(),
            ..*self
        }
    }

    /// A copy that also loads the model's multi-token prediction head.
    pub fn with_mtp_head(&self) -> Result<Self> {
        ensure!(
            self.spec.mtp.is_some(),
            "{} has no MTP head that is supported; those of Qwen3.5, Qwen3-Next, DeepSeek V3 and GLM are. Use the ngram \
             method or a draft model",
            self.path.display()
        );
        let mut checkpoint = self.weights_only();
        checkpoint.spec.uses_mtp = true;
        Ok(checkpoint)
    }

    /// Reads and packs the weights.
    pub fn load<B: Storage>(&self, backend: &mut B) -> Result<Layers<B>> {
        Ok(self.load_with_digest(backend)?.0)
    }

    /// Also returns what [`Survey::vectors`] is for the values that were read now.
    pub fn load_with_digest<B: Storage>(&self, backend: &mut B) -> Result<(Layers<B>, u64)> {
        Layers::load(&mut PlainLoader::new(backend, &*self.weights, self.quantizer()), &self.spec)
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
