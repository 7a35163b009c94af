//! Whisper: an encoder over a window of sound, and a decoder that attends to it.

mod forward;
mod layers;

use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
pub use forward::{AlignmentHead, Feed, Heard, Whisper};
use serde_json::{Map, Value};
use tokenmill_backend::{Backend, CacheFormat, CacheGroup, CacheLayout, HeadShape, MAX_ENCODER_HEAD_SIZE};
use tokenmill_common::files::read_optional_json;

use self::layers::{EMBEDDING, HEAD, WhisperLayers};
use crate::CheckpointOptions;
use crate::config::{Fields, declared_float, read_config};
use crate::loading::{FirstLoad, Measure, PlainLoader, require_all_used};
use crate::weights::{Dummy, Quantizer, Safetensors, Scheme, Weights, has_own_head};

#[derive(Clone, Debug)]
pub struct WhisperConfig {
    pub vocab_size: usize,
    pub hidden_size: usize,
    pub mel_bands: usize,
    /// The encoder's rows. Each stands for two frames.
    pub audio_positions: usize,
    pub text_positions: usize,
    pub encoder: StackConfig,
    pub decoder: StackConfig,
    /// The layer and the head of each cross attention that follows the words in time.
    pub alignment_heads: Vec<(usize, usize)>,
    /// Tokens that are never written, and those that a text does not start with.
    pub suppressed: Vec<u32>,
    pub suppressed_first: Vec<u32>,
    /// The latest time at which a window's first segment may start, in positions.
    pub latest_start: Option<u32>,
    pub multilingual: bool,
    /// The token that `forced_decoder_ids` puts where the language belongs.
    pub forced_language: Option<u32>,
    tied_embeddings: bool,
}

#[derive(Clone, Copy, Debug)]
pub struct StackConfig {
    pub layers: usize,
    pub heads: usize,
    pub intermediate_size: usize,
}

impl WhisperConfig {
    fn parse(config: Fields, generation: Fields) -> Result<Self> {
        /// The English models' vocabulary is smaller.
        const MULTILINGUAL_VOCABULARY: usize = 51_865;
        let vocab_size = config.size("vocab_size")?;
        let hidden_size = config.size("d_model")?;
        let activation = config.get::<String>("activation_function")?;
        ensure!(activation.is_none_or(|name| name == "gelu"), "`activation_function` must be `gelu`");
        ensure!(!config.is_set("quantization_config"), "quantised Whisper checkpoints are not supported");
        let stack = |name: &str| {
            let heads = config.size(&format!("{name}_attention_heads"))?;
            let fits =
                hidden_size.is_multiple_of(heads) && (2..=MAX_ENCODER_HEAD_SIZE).contains(&(hidden_size / heads));
            ensure!(fits, "`d_model` cannot be split into {heads} heads");
            let layers = config.size(&format!("{name}_layers"))?;
            Ok(StackConfig { layers, heads, intermediate_size: config.size(&format!("{name}_ffn_dim"))? })
        };
        let tokens = |key: &str| {
            let mut ids = if generation.is_set(key) { generation } else { config }.token_ids(key)?;
            ids.retain(|&id| (id as usize) < vocab_size);
            anyhow::Ok(ids)
        };
        let decoder = stack("decoder")?;
        // A distilled model may keep the list of its teacher.
        let alignment_heads = generation.get::<Vec<(usize, usize)>>("alignment_heads")?;
        let exist = |heads: &Vec<_>| heads.iter().all(|&(layer, head)| layer < decoder.layers && head < decoder.heads);
        let key = "forced_decoder_ids";
        let forced: Option<Vec<(usize, Option<u32>)>> =
            if generation.is_set(key) { generation } else { config }.get(key)?;
        Ok(Self {
            vocab_size,
            hidden_size,
            mel_bands: config.size("num_mel_bins")?,
            audio_positions: config.size("max_source_positions")?,
            text_positions: config.size("max_target_positions")?,
            encoder: stack("encoder")?,
            decoder,
            alignment_heads: alignment_heads.filter(exist).unwrap_or_default(),
            suppressed: tokens("suppress_tokens")?,
            suppressed_first: tokens("begin_suppress_tokens")?,
            latest_start: generation.get("max_initial_timestamp_index")?,
            multilingual: generation.get("is_multilingual")?.unwrap_or(vocab_size >= MULTILINGUAL_VOCABULARY),
            forced_language: forced.into_iter().flatten().find(|forced| forced.0 == 1).and_then(|forced| forced.1),
            tied_embeddings: config.get("tie_word_embeddings")?.unwrap_or(true),
        })
    }

    /// One block holds a whole text.
    fn cache_layout(&self) -> CacheLayout {
        let heads = self.decoder.heads;
        let heads = HeadShape { query_heads: heads, kv_heads: heads, head_size: self.hidden_size / heads };
        CacheLayout {
            state: Default::default(),
            block_size: self.text_positions.next_multiple_of(CacheLayout::BLOCK_UNIT),
            format: CacheFormat::Native,
            groups: vec![CacheGroup { layers: self.decoder.layers, window: None, heads }],
        }
    }

    /// The memory of one window while it is decoded.
    pub fn window_bytes(&self, backend: &impl Backend) -> usize {
        let layout = self.cache_layout();
        let keys = backend.block_bytes(&layout) / layout.block_size * (layout.block_size + self.audio_positions);
        keys + self.audio_positions * self.hidden_size * size_of::<f32>()
    }

    /// The memory of the encoder's activations, which windows take turns at.
    pub fn scratch_bytes(&self) -> usize {
        self.audio_positions * (12 * self.hidden_size + 2 * self.encoder.intermediate_size) * size_of::<f32>()
    }
}

#[derive(Clone)]
pub struct WhisperCheckpoint {
    pub config: WhisperConfig,
    pub generation_config: Map<String, Value>,
    quantizer: Option<Quantizer>,
    weights: Arc<dyn Weights>,
    first_load: FirstLoad,
}

impl WhisperCheckpoint {
    /// Reads as little as [`crate::Checkpoint::open`] does.
    pub fn open(folder: &Path, options: &CheckpointOptions) -> Result<Self> {
        let json = read_config(folder, &options.overrides)?;
        let generation_config = read_optional_json(&folder.join("generation_config.json"))?;
        let config = WhisperConfig::parse(Fields(&json), Fields(&generation_config));
        let mut config = config.with_context(|| format!("cannot use the config in {}", folder.display()))?;
        let weights: Arc<dyn Weights> = match options.dummy_weights {
            true => Arc::new(Dummy { scheme: Scheme::default(), float: declared_float(&json) }),
            false => Arc::new(Safetensors::open(folder, Scheme::default(), &Default::default())?),
        };
        let shape = (config.vocab_size, config.hidden_size);
        config.tied_embeddings = config.tied_embeddings && !has_own_head(&*weights, HEAD, EMBEDDING, shape)?;
        Ok(Self { config, generation_config, quantizer: options.quantizer, weights, first_load: FirstLoad::default() })
    }

    /// Checks every tensor's name and shape, and returns the memory that the weights will take on `backend`.
    pub fn measure(&self, backend: &impl Backend) -> Result<usize> {
        let mut measure = Measure::new(backend);
        WhisperLayers::load(&mut PlainLoader::new(&mut measure, &*self.weights, self.quantizer), &self.config)?;
        require_all_used(&*self.weights, |_| false)?;
        Ok(measure.bytes())
    }

    fn load<B: Backend>(&self, backend: &mut B) -> Result<WhisperLayers<B>> {
        self.first_load.repeat(&*self.weights, |weights| {
            WhisperLayers::load(&mut PlainLoader::new(backend, weights, self.quantizer), &self.config)
        })
    }
}
