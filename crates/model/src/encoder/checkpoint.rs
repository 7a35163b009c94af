//! An encoder on disk.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result};
use serde_json::{Map, Value};
use tokenmill_backend::{Backend, Float, Storage};

use super::{Encoder, EncoderConfig, Family, Layer, Layers};
use crate::config::{Fields, read_config};
use crate::loading::{Measure, PlainLoader, require_all_used};
use crate::pooling::{Dense, Origin, Squash};
use crate::weights::{Dummy, Safetensors, Scheme, Weights};
use crate::{CheckpointOptions, Pooler, PoolerConfig, Pooling, Purpose};

/// The starts of the names of Transformers' heads for classes, and of those for tasks that are not served.
const CLASS_HEADS: [&str; 2] = ["classifier.", "pre_classifier."];
const OTHER_HEADS: [&str; 7] =
    ["pooler.dense.", "cls.", "lm_head.", "vocab_transform.", "vocab_layer_norm.", "vocab_projector.", "qa_outputs."];

/// Clones share the open files.
#[derive(Clone)]
pub struct EncoderCheckpoint {
    pub path: PathBuf,
    pub config: EncoderConfig,
    /// As [`crate::Checkpoint::quantization`].
    pub quantization: Option<&'static str>,
    json: Map<String, Value>,
    int8: bool,
    prefix: &'static str,
    weights: Arc<dyn Weights>,
}

impl EncoderCheckpoint {
    /// Reads the config and the tensors' headers, but no weights.
    pub fn open(folder: &Path, options: &CheckpointOptions) -> Result<Self> {
        let json = read_config(folder, &options.overrides)?;
        let in_config = || format!("cannot use {}", folder.join("config.json").display());
        let config = EncoderConfig::parse(Fields(&json)).with_context(in_config)?;
        let scheme = Scheme::parse(Fields(&json), folder).with_context(in_config)?;
        let quantization = scheme.name();
        let weights: Arc<dyn Weights> = match options.dummy_weights {
            true => Arc::new(Dummy { scheme, float: Float::F32 }),
            false => Arc::new(Safetensors::open(folder, scheme, &Default::default())?),
        };
        let prefix = config.family.prefix();
        let prefix = if weights.has(&format!("{prefix}embeddings.word_embeddings.weight")) { prefix } else { "" };
        Ok(Self { path: folder.to_owned(), config, quantization, json, int8: options.int8, prefix, weights })
    }

    /// Checks every tensor's name and shape, and returns the memory that the weights will take on `backend`.
    pub fn measure<B: Backend>(&self, backend: &B) -> Result<usize> {
        let mut measure = Measure::new(backend);
        self.layers(&mut measure)?;
        let is_head = |name: &str| {
            let name = name.strip_prefix(self.prefix).unwrap_or(name);
            CLASS_HEADS.iter().chain(&OTHER_HEADS).any(|head| name.starts_with(head))
        };
        require_all_used(&*self.weights, is_head).with_context(|| format!("cannot use {}", self.path.display()))?;
        Ok(measure.bytes())
    }

    /// Reads and packs the weights. Fails if the files are no longer those that were opened.
    pub fn load<B: Backend>(&self, mut backend: B) -> Result<Encoder<B>> {
        let layers = self.layers(&mut backend);
        self.weights.files().into_iter().try_for_each(|file| file.require_unchanged())?;
        Ok(Encoder { layers: layers?, backend, config: self.config.clone(), buffers: Default::default() })
    }

    pub fn pooler(&self, purpose: Purpose, settings: &PoolerConfig) -> Result<Pooler> {
        let width = self.config.hidden_size;
        let weights = &*self.weights;
        let pooler = format!("{}pooler.dense", self.prefix);
        let (first, squash, last) = match self.config.family {
            Family::Bert => (&*pooler, Squash::Tanh, "classifier"),
            Family::Roberta => ("classifier.dense", Squash::Tanh, "classifier.out_proj"),
            Family::DistilBert => ("pre_classifier", Squash::Relu, "classifier"),
        };
        let layer = |name, outputs, squash| Dense::read(weights, name, (outputs, width), true, squash);
        let head = |labels| {
            let layers = match purpose {
                Purpose::ClassifyTokens => vec![layer("classifier", labels, Squash::None)?],
                _ => vec![layer(first, width, squash)?, layer(last, labels, Squash::None)?],
            };
            require_all_used(weights, |name| !CLASS_HEADS.iter().any(|head| name.starts_with(head))).map(|()| layers)
        };
        let origin = Origin { folder: &self.path, config: Fields(&self.json), width, pooling: Pooling::Cls };
        Pooler::new(origin, purpose, settings, head)
    }

    fn layers<B: Storage>(&self, storage: &mut B) -> Result<Layers<B>> {
        let config = &self.config;
        let prefix = self.prefix;
        let width = config.hidden_size;
        let wide = config.intermediate_size;
        let eps = config.norm_eps;
        let mut loader = PlainLoader::new(storage, &*self.weights, self.int8);
        let mut table = |name, rows| loader.matrix(&format!("{prefix}embeddings.{name}_embeddings"), (rows, width));
        let words = table("word", config.vocab_size)?;
        let positions = table("position", config.positions)?;
        let token_types = config.token_types.map(|rows| table("token_type", rows)).transpose()?;
        let norm = loader.layer_norm(&format!("{prefix}embeddings.LayerNorm"), width, eps)?;

        let (list, names) = config.family.layer_names();
        let layer = |index| {
            let name = |part| format!("{prefix}{list}.{index}.{part}");
            let [query, key, value] =
                names.query_key_value.map(|part| loader.linear(&name(part), (width, width), true));
            Ok(Layer {
                query_key_value: [query?, key?, value?],
                output: loader.linear(&name(names.output), (width, width), true)?,
                attention_norm: loader.layer_norm(&name(names.attention_norm), width, eps)?,
                up: loader.linear(&name(names.up), (wide, width), true)?,
                down: loader.linear(&name(names.down), (width, wide), true)?,
                mlp_norm: loader.layer_norm(&name(names.mlp_norm), width, eps)?,
            })
        };
        Ok(Layers {
            words,
            positions,
            token_types,
            norm,
            layers: (0..config.layers).map(layer).collect::<Result<_>>()?,
        })
    }
}
