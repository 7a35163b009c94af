//! Stand-ins for the weights and decoders that the ranks hold.

use anyhow::Result;
use tokenmill_backend::{CacheLayout, Step};
use tokenmill_model::{Model, ModelConfig, Resident};

use super::link::Held;
use crate::protocol::{CacheShape, Chunk, Command, Question, Reading, decode};

pub struct RemoteWeights(pub Held);

struct RemoteDecoder {
    held: Held,
    cache_groups: usize,
    floats: Vec<f32>,
}

impl Resident for RemoteWeights {
    fn decoder(
        &self,
        _: &ModelConfig,
        layout: &CacheLayout,
        blocks: usize,
        max_model_len: usize,
    ) -> Result<Box<dyn Model>> {
        let (weights, cache) = (self.0.id, CacheShape::of(layout));
        let held = self.0.link.make(|id| Question::NewDecoder { id, weights, cache, blocks, max_model_len })?;
        Ok(Box::new(RemoteDecoder { held, cache_groups: layout.windows.len(), floats: Vec::new() }))
    }
}

impl RemoteDecoder {
    fn read(&mut self, what: Reading, rows: &[usize]) -> Vec<&[f32]> {
        if rows.is_empty() {
            return Vec::new();
        }
        self.held.link.run(&Command::Read { decoder: self.held.id, what, rows: rows.to_vec() }, &mut self.floats);
        self.floats.chunks_exact(self.floats.len() / rows.len()).collect()
    }
}

impl Model for RemoteDecoder {
    fn forward(&mut self, step: &Step) -> Vec<bool> {
        let chunks = step.chunks().iter().map(|chunk| Chunk {
            tokens: step.tokens()[chunk.rows.clone()].to_vec(),
            position: chunk.position,
            tables: (0..self.cache_groups).map(|group| step.table(chunk, group).to_vec()).collect(),
            adapter: chunk.adapter.as_ref().map(|adapter| adapter.handle::<Held>().expect("the ranks loaded it").id),
        });
        let mut answer = Vec::new();
        self.held.link.run(&Command::Forward { decoder: self.held.id, chunks: chunks.collect() }, &mut answer);
        decode(&answer)
    }

    fn logits(&mut self, rows: &[usize]) -> Vec<&[f32]> {
        self.read(Reading::Logits, rows)
    }

    fn hidden(&mut self, rows: &[usize]) -> Option<Vec<&[f32]>> {
        Some(self.read(Reading::Hidden, rows))
    }

    fn release_adapters(&mut self) {
        self.held.link.tell(&Command::ReleaseAdapters { decoder: self.held.id });
    }
}
