//! An encoder on disk.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result};
use serde_json::{Map, Value};
use tokenmill_backend::{Backend, Float, Storage};

use super::config::ClassifierSpec;
use super::{Encoder, EncoderConfig, Layers};
use crate::config::{Fields, read_config};
use crate::loading::{FirstLoad, Measure, PlainLoader, require_all_used};
use crate::pooling::{Dense, Origin, Pooling, Squash};
use crate::transformer::NormKind;
use crate::weights::{Dummy, Quantizer, Safetensors, Scheme, TensorNames, Weights};
use crate::{CheckpointOptions, Pooler, PoolerConfig, Purpose};

/// The starts of the names of Transformers' heads for classes, and of those for tasks that are not served.
const CLASS_HEADS: [&str; 3] = ["classifier.", "pre_classifier.", "head."];
const OTHER_HEADS: [&str; 8] = [
    "pooler.dense.",
    "cls.",
    "lm_head.",
    "decoder.",
    "vocab_transform.",
    "vocab_layer_norm.",
    "vocab_projector.",
    "qa_outputs.",
];
/// The distances, in either direction, that have a relative bias of their own, and the least that shares the last.
const EXACT_DISTANCES: usize = 8;
const FAR_DISTANCE: usize = 128;

/// Clones share the open files.
#[derive(Clone)]
pub struct EncoderCheckpoint {
    pub path: PathBuf,
    pub config: EncoderConfig,
    /// As [`crate::Checkpoint::quantization`].
    pub quantization: Option<&'static str>,
    json: Map<String, Value>,
    quantizer: Option<Quantizer>,
    prefix: &'static str,
    weights: Arc<dyn Weights>,
    first_load: FirstLoad,
}

impl EncoderCheckpoint {
    /// Reads the config and the tensors' headers, but no weights.
    pub fn open(folder: &Path, options: &CheckpointOptions) -> Result<Self> {
        let json = read_config(folder, &options.overrides)?;
        let in_config = || format!("cannot use {}", folder.join("config.json").display());
        let config = EncoderConfig::parse(Fields(&json)).with_context(in_config)?;
        let scheme = Scheme::parse(Fields(&json), folder).with_context(in_config)?;
        let quantization = scheme.name();
        // Only names that a decoder has too are given a missing `model.`, so it is taken from all.
        let names = TensorNames::renaming(if config.prefix == "model." { &[("model.", "")] } else { &[] });
        let weights: Arc<dyn Weights> = match options.dummy_weights {
            true => Arc::new(Dummy { scheme, float: Float::F32 }),
            false => Arc::new(Safetensors::open(folder, scheme, &names)?),
        };
        let prefix = if weights.has_matrix(&format!("{}{}", config.prefix, config.words)) { config.prefix } else { "" };
        Ok(Self {
            path: folder.to_owned(),
            config,
            quantization,
            json,
            quantizer: Quantizer::beside(options.quantizer, quantization),
            prefix,
            weights,
            first_load: FirstLoad::default(),
        })
    }

    /// Checks every tensor's name and shape, and returns the memory that the weights will take on `backend`.
    pub fn measure<B: Backend>(&self, backend: &B) -> Result<usize> {
        let mut measure = Measure::new(backend);
        self.layers(&mut measure, &*self.weights)?;
        let is_head = |name: &str| {
            let name = name.strip_prefix(self.prefix).unwrap_or(name);
            CLASS_HEADS.iter().chain(&OTHER_HEADS).any(|head| name.starts_with(head))
        };
        require_all_used(&*self.weights, is_head).with_context(|| format!("cannot use {}", self.path.display()))?;
        Ok(measure.bytes())
    }

    /// Reads and packs the weights. Fails if they differ from the first load's, or if the files were written to before that.
    pub fn load<B: Backend>(&self, mut backend: B) -> Result<Encoder<B>> {
        let layers = self.first_load.repeat(&*self.weights, |weights| self.layers(&mut backend, weights))?;
        let rotations = self.config.ropes.iter().map(|rope| rope.rotations(self.config.max_tokens)).collect();
        Ok(Encoder { layers, backend, config: self.config.clone(), rotations, buffers: Default::default() })
    }

    pub fn pooler(&self, purpose: Purpose, settings: &PoolerConfig) -> Result<Pooler> {
        let head = |labels| {
            let layers = self.classifier(purpose, labels)?;
            let is_other = |name: &str| !CLASS_HEADS.iter().any(|head| name.starts_with(head));
            require_all_used(&*self.weights, is_other).map(|()| layers)
        };
        let EncoderConfig { ref transformer, pooling, .. } = self.config;
        // ModernBERT's base model has this key too, and there it is for a head that the model lacks.
        let averages =
            purpose == Purpose::Classify && self.json.get("classifier_pooling").is_some_and(|kind| kind == "mean");
        let pooling = if averages { Pooling::Mean } else { pooling };
        let origin = Origin { folder: &self.path, config: Fields(&self.json), width: transformer.width, pooling };
        Pooler::new(origin, purpose, settings, head)
    }

    fn classifier(&self, purpose: Purpose, labels: usize) -> Result<Vec<Dense>> {
        let weights = &*self.weights;
        let transformer = &self.config.transformer;
        let width = transformer.width;
        let last = |name| Dense::read(weights, name, (labels, width), true, Squash::None);
        if purpose == Purpose::ClassifyTokens && self.config.head.is_none_or(|head| head.norm.is_none()) {
            return Ok(vec![last("classifier")?]);
        }
        let ClassifierSpec { dense, bias, squash, norm, output } =
            self.config.head.context("this family has no head for classes")?;
        // BERT's pooler belongs to the encoder.
        let dense = if dense.starts_with("pooler.") { format!("{}{dense}", self.prefix) } else { dense.to_owned() };
        let mut first = Dense::read(weights, &dense, (width, width), bias, squash)?;
        if let Some(norm) = norm {
            first.read_norm(weights, norm, transformer.norm == NormKind::Layer { bias: true }, transformer.eps)?;
        }
        Ok(vec![first, last(output)?])
    }

    fn layers<B: Storage>(&self, storage: &mut B, weights: &dyn Weights) -> Result<Layers<B>> {
        let config = &self.config;
        let transformer = &config.transformer;
        let width = transformer.width;
        let name = |name: &str| format!("{}{name}", self.prefix);
        let mut loader = PlainLoader::new(storage, weights, self.quantizer);
        let mut table = |own, rows| loader.matrix(&name(own), (rows, width));
        let words = table(config.words, config.vocab_size)?;
        let positions = config.positions.map(|rows| table("embeddings.position_embeddings", rows)).transpose()?;
        let token_types = config.token_types.map(|rows| table("embeddings.token_type_embeddings", rows)).transpose()?;
        let mut norm = |own| transformer.norm.load(&mut loader, &name(own), width, transformer.eps);
        let embedding_norm = config.embedding_norm.map(&mut norm).transpose()?;
        let final_norm = config.final_norm.map(&mut norm).transpose()?;
        let mut bias = Vec::new();
        if config.has_relative_bias {
            let heads = transformer.heads.query_heads;
            let table = loader.vector(&name("encoder.relative_attention_bias.weight"), 4 * EXACT_DISTANCES * heads)?;
            let offsets = -(FAR_DISTANCE as isize)..=FAR_DISTANCE as isize;
            bias.extend((0..heads).map(|head| offsets.clone().map(|at| table[bucket(at) * heads + head]).collect()));
        }
        let layers = transformer.load(&mut loader, self.prefix)?;
        Ok(Layers { words, positions, token_types, embedding_norm, bias, layers, final_norm })
    }
}

/// The row of MPNet's bias for a key at this offset from its query. Far rows grow logarithmically wider.
fn bucket(offset: isize) -> usize {
    let distance = offset.unsigned_abs();
    // Eight rows cover a factor of 16, so each covers a factor of two in the square.
    let far = || EXACT_DISTANCES + (distance.pow(2) / EXACT_DISTANCES.pow(2)).ilog2() as usize;
    let row = if distance < EXACT_DISTANCES { distance } else { far().min(2 * EXACT_DISTANCES - 1) };
    row + if offset > 0 { 2 * EXACT_DISTANCES } else { 0 }
}
