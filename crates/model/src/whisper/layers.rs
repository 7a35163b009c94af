//! Whisper's weights, and the names under which checkpoints keep them.

use std::sync::Arc;

use anyhow::Result;
use tokenmill_backend::{LayerNorm, Linear, Storage};

use super::{StackConfig, WhisperConfig};
use crate::loading::PlainLoader;
use crate::weights::{InMemory, Source};

/// Frames that a convolution sees.
pub const KERNEL: usize = 3;
pub const EMBEDDING: &str = "model.decoder.embed_tokens";
pub const HEAD: &str = "proj_out";
const NORM_EPS: f32 = 1e-5;

pub struct WhisperLayers<B: Storage> {
    /// Each takes [`KERNEL`] frames, one after another.
    pub convolutions: [Linear<B>; 2],
    pub encoder: Stack<B>,
    pub decoder: Stack<B>,
    /// One for each layer of the decoder.
    pub cross_attention: Vec<AttentionBlock<B>>,
    /// `None` where the output layer's matrix serves as the embedding too.
    pub embedding: Option<B::Matrix>,
    pub head: Linear<B>,
}

pub struct Stack<B: Storage> {
    /// A row for each position.
    pub positions: Vec<f32>,
    pub layers: Vec<(AttentionBlock<B>, MlpBlock<B>)>,
    pub final_norm: LayerNorm<B>,
}

pub struct AttentionBlock<B: Storage> {
    pub norm: LayerNorm<B>,
    pub query: Linear<B>,
    pub key: Linear<B>,
    pub value: Linear<B>,
    pub output: Linear<B>,
}

pub struct MlpBlock<B: Storage> {
    pub norm: LayerNorm<B>,
    pub up: Linear<B>,
    pub down: Linear<B>,
}

impl<B: Storage> WhisperLayers<B> {
    pub fn load(loader: &mut PlainLoader<B>, config: &WhisperConfig) -> Result<Self> {
        let width = config.hidden_size;
        let table = (config.vocab_size, config.hidden_size);
        let embedding = loader.matrix(EMBEDDING, table)?;
        let (matrix, embedding) = match config.tied_embeddings {
            true => (embedding, None),
            false => (loader.matrix(HEAD, table)?, Some(embedding)),
        };
        let cross_attention = (0..config.decoder.layers)
            .map(|layer| attention(loader, &format!("model.decoder.layers.{layer}.encoder_attn"), width))
            .collect::<Result<_>>()?;
        Ok(Self {
            convolutions: [
                convolution(loader, "model.encoder.conv1", width, config.mel_bands)?,
                convolution(loader, "model.encoder.conv2", width, width)?,
            ],
            encoder: stack(loader, "model.encoder", config.encoder, (config.audio_positions, width))?,
            decoder: stack(loader, "model.decoder", config.decoder, (config.text_positions, width))?,
            cross_attention,
            embedding,
            head: Linear { id: 0, matrix, bias: None },
        })
    }
}

fn stack<B: Storage>(
    loader: &mut PlainLoader<B>,
    name: &str,
    config: StackConfig,
    (positions, width): (usize, usize),
) -> Result<Stack<B>> {
    let layers = (0..config.layers).map(|layer| {
        let name = format!("{name}.layers.{layer}");
        let mlp = MlpBlock {
            norm: loader.layer_norm(&format!("{name}.final_layer_norm"), width, NORM_EPS)?,
            up: loader.linear(&format!("{name}.fc1"), (config.intermediate_size, width), true)?,
            down: loader.linear(&format!("{name}.fc2"), (width, config.intermediate_size), true)?,
        };
        Ok((attention(loader, &format!("{name}.self_attn"), width)?, mlp))
    });
    Ok(Stack {
        layers: layers.collect::<Result<_>>()?,
        positions: loader.vector(&format!("{name}.embed_positions.weight"), positions * width)?,
        final_norm: loader.layer_norm(&format!("{name}.layer_norm"), width, NORM_EPS)?,
    })
}

fn attention<B: Storage>(loader: &mut PlainLoader<B>, name: &str, width: usize) -> Result<AttentionBlock<B>> {
    let norm = loader.layer_norm(&format!("{name}_layer_norm"), width, NORM_EPS)?;
    let mut linear = |part: &str| loader.linear(&format!("{name}.{part}_proj"), (width, width), part != "k");
    Ok(AttentionBlock { norm, query: linear("q")?, key: linear("k")?, value: linear("v")?, output: linear("out")? })
}

fn convolution<B: Storage>(
    loader: &mut PlainLoader<B>,
    name: &str,
    outputs: usize,
    inputs: usize,
) -> Result<Linear<B>> {
    let weights = loader.vector(&format!("{name}.weight"), outputs * inputs * KERNEL)?;
    // They are stored by output, input and frame, and read by output, frame and input.
    let rows = weights.chunks(KERNEL * inputs);
    let values = rows.flat_map(|row| (0..KERNEL).flat_map(|frame| row[frame..].iter().step_by(KERNEL))).copied();
    let source: Source = Arc::new(InMemory { values: values.collect(), inputs: KERNEL * inputs });
    let bias = loader.vector(&format!("{name}.bias"), outputs)?;
    Ok(Linear { id: 0, matrix: loader.pack(name, &source)?, bias: Some(loader.storage.load_vector(&bias)) })
}
