//! Whisper's two passes. A window is encoded a layer at a time, and many windows are decoded together.

use anyhow::Result;
use tokenmill_backend::{Attention, Backend, EncoderInput, Keys, Scoring, Span, Step};

use super::layers::{AttentionBlock, KERNEL, MlpBlock, WhisperLayers};
use super::{WhisperCheckpoint, WhisperConfig};

pub struct Whisper<B: Backend> {
    backend: B,
    config: WhisperConfig,
    weights: WhisperLayers<B>,
    cache: B::Cache,
    scratch: Scratch<B>,
    encoder_memory: B::Memory,
    residual: B::Rows,
    rotations: B::Rows,
    logits: B::Rows,
}

struct Scratch<B: Backend> {
    query_key_value: [B::Rows; 3],
    attended: B::Rows,
    wide: B::Rows,
}

/// A window of sound, from the encoder's first layer until its text is written.
pub struct Heard<B: Backend> {
    residual: B::Rows,
    /// The encoder's layers that have run, and then the decoder's that have their memory.
    stages: usize,
    memories: Vec<B::Memory>,
    /// Empty unless it was asked for.
    pub alignment: Vec<AlignmentHead>,
}

/// What one head's cross attention can be computed from again.
#[derive(Clone, Default)]
pub struct AlignmentHead {
    pub size: usize,
    /// One for each audio position.
    pub keys: Vec<f32>,
    /// One for each token that was fed, from the first.
    pub queries: Vec<f32>,
}

/// A window's next tokens.
pub struct Feed<'a, B: Backend> {
    pub heard: &'a mut Heard<B>,
    /// Which of the model's caches holds the tokens before these.
    pub slot: usize,
    pub position: usize,
    pub tokens: &'a [u32],
}

impl<B: Backend> Whisper<B> {
    /// Reads and packs the weights, and reserves the caches of `slots` texts.
    pub fn load(checkpoint: &WhisperCheckpoint, mut backend: B, slots: usize) -> Result<Self> {
        let config = checkpoint.config.clone();
        Ok(Self {
            weights: checkpoint.load(&mut backend)?,
            cache: backend.new_cache(&config.cache_layout(), slots)?,
            scratch: Scratch {
                query_key_value: Default::default(),
                attended: Default::default(),
                wide: Default::default(),
            },
            encoder_memory: Default::default(),
            residual: Default::default(),
            rotations: Default::default(),
            logits: Default::default(),
            backend,
            config,
        })
    }

    /// Runs the convolutions on a window's features, frame by frame.
    pub fn hear(&mut self, features: &[f32], align: bool) -> Heard<B> {
        let Self { backend, config, weights, scratch: Scratch { wide, attended: rows, .. }, .. } = self;
        assert_eq!(features.len(), 2 * config.audio_positions * config.mel_bands);
        let mut residual = B::Rows::default();
        let mut frames: Vec<_> = features.chunks(config.mel_bands).collect();
        // The silence that fills a window gives the same row again and again, so most of it is left out.
        let repeats = frames.iter().rev().take_while(|frame| Some(*frame) == frames.last()).count();
        let computed = config.audio_positions - repeats.saturating_sub(2 * (KERNEL + 1)) / 2;
        frames.truncate(2 * computed);
        for (convolution, stride) in weights.convolutions.iter().zip([1, 2]) {
            let neighbours = neighbourhoods(&frames, stride);
            let width = KERNEL * frames[0].len();
            backend.write(&neighbours, width, wide);
            backend.project(EncoderInput::Plain(wide), &mut [convolution.store_in(rows)]);
            backend.gelu(rows);
            frames = backend.read(rows);
        }
        backend.write(&weights.encoder.positions, config.hidden_size, &mut residual);
        // Only the last row sees the window's edge.
        let inner = (1..config.audio_positions).map(|after| after.min(computed - 1) - 1);
        backend.gather(rows, &inner.chain([computed - 1]).collect::<Vec<_>>(), wide);
        backend.add(wide, &mut residual);
        let head = AlignmentHead { size: config.hidden_size / config.decoder.heads, ..Default::default() };
        let alignment = vec![head; if align { config.alignment_heads.len() } else { 0 }];
        Heard { residual, stages: 0, memories: Vec::new(), alignment }
    }

    /// Runs one more layer. Returns whether the window can now be decoded.
    pub fn encode_further(&mut self, heard: &mut Heard<B>) -> bool {
        let Self { backend, config, weights, scratch, encoder_memory: memory, .. } = self;
        let residual = &mut heard.residual;
        let all = 0..config.audio_positions;
        if let Some((attention, mlp)) = weights.encoder.layers.get(heard.stages) {
            scratch.project(backend, attention, residual);
            let [queries, keys, values] = &scratch.query_key_value;
            backend.memorize([keys, values], Keys::whole(std::slice::from_ref(&all), config.encoder.heads), memory);
            let scale = attention_scale(config, config.encoder.heads);
            backend.attend(
                queries,
                &[Span { rows: all, position: 0, memory, sequence: 0 }],
                Scoring::scaled(scale),
                &mut scratch.attended,
            );
            scratch.join(backend, attention, residual);
            scratch.feed_forward(backend, mlp, residual);
        } else {
            let layer = heard.memories.len();
            let [_, keys, values] = &mut scratch.query_key_value;
            let AttentionBlock { key, value, .. } = &weights.cross_attention[layer];
            let normed = EncoderInput::Normed(residual, &weights.encoder.final_norm);
            backend.project(normed, &mut [key.store_in(keys), value.store_in(values)]);
            let mut memory = B::Memory::default();
            backend.memorize([keys, values], Keys::whole(&[all], config.decoder.heads), &mut memory);
            heard.memories.push(memory);
            for (head, kept) in heads_in(config, layer, &mut heard.alignment) {
                kept.keys =
                    backend.read(keys).iter().flat_map(|row| &row[head * kept.size..][..kept.size]).copied().collect();
            }
        }
        heard.stages += 1;
        heard.memories.len() == config.decoder.layers
    }

    /// The logits of some `wanted` rows, which count through all the feeds' tokens.
    pub fn decode(&mut self, feeds: &mut [Feed<B>], wanted: &[usize]) -> Vec<&[f32]> {
        let Self { backend, config, weights, scratch, cache, residual, rotations, .. } = self;
        let mut step = Step::default();
        let width = config.hidden_size;
        for feed in feeds.iter() {
            step.push(feed.tokens, feed.position, &[vec![feed.slot as u32]]);
        }
        let plan = backend.plan(cache, &step);
        backend.embed(weights.embedding.as_ref().unwrap_or(&weights.head.matrix), step.tokens(), 1.0, residual);
        let positions: Vec<_> = step.positions().map(|at| &weights.decoder.positions[at * width..][..width]).collect();
        backend.write(&positions.concat(), width, &mut scratch.attended);
        backend.add(&scratch.attended, residual);
        // Positions were added, so attention rotates by an angle of zero.
        backend.write(&[1.0, 0.0].repeat(step.tokens().len()), 2, rotations);

        let scale = attention_scale(config, config.decoder.heads);
        for (slot, ((attention, mlp), cross)) in weights.decoder.layers.iter().zip(&weights.cross_attention).enumerate()
        {
            scratch.project(backend, attention, residual);
            let causal = Attention::plain(0, slot, scale);
            backend.attention(
                &causal,
                &plan,
                scratch.query_key_value.each_ref(),
                rotations,
                cache,
                &mut scratch.attended,
            );
            scratch.join(backend, attention, residual);

            let queries = &mut scratch.query_key_value[0];
            backend.project(EncoderInput::Normed(residual, &cross.norm), &mut [cross.query.store_in(queries)]);
            let mut spans = Vec::new();
            for (Feed { heard, .. }, chunk) in feeds.iter_mut().zip(step.chunks()) {
                for (head, kept) in heads_in(config, slot, &mut heard.alignment) {
                    let rows = &backend.read(queries)[chunk.rows.clone()];
                    kept.queries.truncate(chunk.position * kept.size);
                    kept.queries.extend(rows.iter().flat_map(|row| &row[head * kept.size..][..kept.size]));
                }
                spans.push(Span { rows: chunk.rows.clone(), position: 0, memory: &heard.memories[slot], sequence: 0 });
            }
            backend.attend(queries, &spans, Scoring::scaled(scale), &mut scratch.attended);
            scratch.join(backend, cross, residual);
            scratch.feed_forward(backend, mlp, residual);
        }
        backend.gather(residual, wanted, &mut scratch.attended);
        let normed = EncoderInput::Normed(&scratch.attended, &weights.decoder.final_norm);
        backend.project(normed, &mut [weights.head.store_in(&mut self.logits)]);
        backend.read(&self.logits)
    }
}

impl<B: Backend> Scratch<B> {
    fn project(&mut self, backend: &mut B, block: &AttentionBlock<B>, residual: &B::Rows) {
        let [queries, keys, values] = &mut self.query_key_value;
        let mut outputs = [block.query.store_in(queries), block.key.store_in(keys), block.value.store_in(values)];
        backend.project(EncoderInput::Normed(residual, &block.norm), &mut outputs);
    }

    fn join(&self, backend: &mut B, block: &AttentionBlock<B>, residual: &mut B::Rows) {
        backend.project(EncoderInput::Plain(&self.attended), &mut [block.output.add_to(residual)]);
    }

    fn feed_forward(&mut self, backend: &mut B, block: &MlpBlock<B>, residual: &mut B::Rows) {
        backend.project(EncoderInput::Normed(residual, &block.norm), &mut [block.up.store_in(&mut self.wide)]);
        backend.project(EncoderInput::Gelu(&self.wide), &mut [block.down.add_to(residual)]);
    }
}

fn attention_scale(config: &WhisperConfig, heads: usize) -> f32 {
    ((config.hidden_size / heads) as f32).sqrt().recip()
}

/// Those of `kept` that belong to a layer of the decoder, with their places in it.
fn heads_in<'a>(
    config: &'a WhisperConfig,
    layer: usize,
    kept: &'a mut [AlignmentHead],
) -> impl Iterator<Item = (usize, &'a mut AlignmentHead)> {
    config
        .alignment_heads
        .iter()
        .zip(kept)
        .filter(move |(place, _)| place.0 == layer)
        .map(|(place, kept)| (place.1, kept))
}

/// Every `stride`th frame between its two neighbours, with zeros beyond the ends.
fn neighbourhoods(frames: &[&[f32]], stride: usize) -> Vec<f32> {
    let zeros = vec![0.0; frames[0].len()];
    let padded = [&[&zeros[..]], frames, &[&zeros[..]]].concat();
    padded.windows(KERNEL).step_by(stride).flatten().copied().collect::<Vec<_>>().concat()
}
