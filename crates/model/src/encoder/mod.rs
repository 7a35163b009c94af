//! One text encoder for every family. A batch's inputs lie end to end, with no padding.

mod checkpoint;
mod config;
mod families;

use std::ops::Range;

pub use checkpoint::EncoderCheckpoint;
pub use config::EncoderConfig;
pub(crate) use families::family;
use tokenmill_backend::{Backend, Rotations, Span, Storage};
use tokenmill_common::Passage;

use crate::transformer::{self, ALL_HEADS, AnyNorm, KEYS_AND_VALUES, Layer, Pass, QUERIES};

pub struct Encoder<B: Backend> {
    backend: B,
    config: EncoderConfig,
    layers: Layers<B>,
    rotations: Vec<Rotations>,
    buffers: Buffers<B::Rows, B::Memory>,
}

struct Layers<B: Storage> {
    words: B::Matrix,
    positions: Option<B::Matrix>,
    token_types: Option<B::Matrix>,
    embedding_norm: Option<AnyNorm<B>>,
    /// As in [`tokenmill_backend::Scoring`].
    bias: Vec<Vec<f32>>,
    layers: Vec<Layer<B>>,
    final_norm: Option<AnyNorm<B>>,
}

#[derive(Default)]
struct Buffers<Rows, Memory> {
    scratch: Rows,
    memory: Memory,
    layer: transformer::Buffers<Rows>,
}

/// A batch between two layers. Other batches may run meanwhile.
#[derive(Default)]
pub struct EncoderProgress<Rows> {
    next_layer: usize,
    hidden: Rows,
    /// For each rotary embedding.
    rotations: Vec<Rows>,
}

/// Passages, each with the positions whose states are wanted.
type Batch<'a> = [(&'a Passage, Range<usize>)];

impl<B: Backend> Encoder<B> {
    /// Runs up to `layers` more. After the last it gives the wanted states, one after another, and resets `progress`.
    pub fn advance<'a>(
        &mut self,
        batch: &Batch,
        progress: &'a mut EncoderProgress<B::Rows>,
        layers: usize,
    ) -> Option<Vec<&'a [f32]>> {
        let start = std::mem::take(&mut progress.next_layer);
        let end = start.saturating_add(layers).min(self.layers.layers.len());
        if start == 0 {
            self.embed(batch, progress);
        }
        for index in start..end {
            self.run_layer(index, batch, progress);
        }
        if end < self.layers.layers.len() {
            progress.next_layer = end;
            return None;
        }
        if let Some(norm) = &self.layers.final_norm {
            norm.apply(&mut self.backend, &mut progress.hidden, &mut self.buffers.scratch);
        }
        Some(self.backend.read(&progress.hidden))
    }

    fn run_layer(&mut self, index: usize, batch: &Batch, progress: &mut EncoderProgress<B::Rows>) {
        let Self { backend, config, layers: Layers { layers, bias, .. }, buffers, .. } = self;
        let Buffers { scratch, memory, layer: buffers } = buffers;
        let EncoderProgress { hidden, rotations, .. } = progress;
        let all = end_to_end(batch.iter().map(|(passage, _)| passage.tokens.len()));
        let wanted = all.iter().zip(batch).flat_map(|(rows, (_, wanted))| wanted.clone().map(|at| rows.start + at));
        let wanted = Vec::from_iter(wanted);
        let mut queries = Vec::from_iter(all.iter().map(|rows| (rows.clone(), 0)));

        let mut pass = Pass { backend, spec: &config.transformer, layer: &layers[index], buffers };
        // In the last layer, the other rows only matter as keys and values.
        if index + 1 == layers.len() && all.last().is_some_and(|last| wanted.len() < last.end) {
            pass.project_heads(hidden, rotations, KEYS_AND_VALUES);
            for rows in rotations.iter_mut().chain([&mut *hidden]) {
                pass.backend.gather(rows, &wanted, scratch);
                std::mem::swap(rows, scratch);
            }
            pass.project_heads(hidden, rotations, QUERIES);
            let rows = end_to_end(batch.iter().map(|(_, wanted)| wanted.len()));
            queries = rows.into_iter().zip(batch.iter().map(|(_, wanted)| wanted.start)).collect();
        } else {
            pass.project_heads(hidden, rotations, ALL_HEADS);
        }
        pass.memorize(&all, 0, memory);
        let spans = queries.into_iter().enumerate();
        let spans = spans.map(|(sequence, (rows, position))| Span { rows, position, memory: &*memory, sequence });
        pass.finish(hidden, &Vec::from_iter(spans), bias);
    }

    fn embed(&mut self, batch: &Batch, progress: &mut EncoderProgress<B::Rows>) {
        let Self { backend, config, layers, rotations, buffers: Buffers { scratch, .. } } = self;
        let hidden = &mut progress.hidden;
        let last_type = config.token_types.map_or(0, |count| count as u32 - 1);
        let mut tokens = Vec::new();
        let mut positions = Vec::new();
        let mut types = Vec::new();
        for (passage, _) in batch {
            let mut next = config.padding.map_or(0, |id| id + 1)..;
            for (at, &token) in passage.tokens.iter().enumerate() {
                tokens.push(token);
                positions.extend(config.padding.filter(|&id| id == token).or_else(|| next.next()));
                types.push(passage.types.get(at).map_or(0, |&kind| kind.min(last_type)));
            }
        }
        backend.embed(&layers.words, &tokens, config.embedding_scale, hidden);
        for (table, rows) in [(&layers.token_types, &types), (&layers.positions, &positions)] {
            if let Some(table) = table {
                backend.embed(table, rows, 1.0, scratch);
                backend.add(scratch, hidden);
            }
        }
        if let Some(norm) = &layers.embedding_norm {
            norm.apply(backend, hidden, scratch);
        }
        progress.rotations.resize_with(rotations.len(), Default::default);
        for (rotations, rows) in rotations.iter().zip(&mut progress.rotations) {
            backend.write_rotations(rotations, &Vec::from_iter(positions.iter().map(|&at| [at; 3])), rows);
        }
    }
}

fn end_to_end(lens: impl Iterator<Item = usize>) -> Vec<Range<usize>> {
    lens.scan(0, |end, len| Some(std::mem::replace(end, *end + len)..*end)).collect()
}
