//! Stand-ins for the weights and decoders that the ranks hold.

use anyhow::Result;
use serde::de::DeserializeOwned;
use tokenmill_backend::{CacheLayout, PENDING_TOKEN, SampledToken, SamplerBatch, SamplerError, Step};
use tokenmill_model::{Model, ModelSpec, ResidentWeights};

use super::link::RemoteHandle;
use crate::protocol::{CacheShape, Chunk, Command, Query, RowKind, decode};

pub struct RemoteWeights(pub RemoteHandle);

struct RemoteDecoder {
    handle: RemoteHandle,
    cache_groups: usize,
    has_sampler: bool,
    /// The tokens that were last sampled.
    sampled: Vec<Result<SampledToken, SamplerError>>,
    floats: Vec<f32>,
}

impl ResidentWeights for RemoteWeights {
    fn decoder(
        &self,
        _: &ModelSpec,
        layout: &CacheLayout,
        blocks: usize,
        stated_context: usize,
    ) -> Result<Box<dyn Model>> {
        let weights = self.0.id;
        let cache = CacheShape::of(layout);
        let (handle, has_sampler) =
            self.0.link.create(|id| Query::NewDecoder { id, weights, cache, blocks, stated_context })?;
        let cache_groups = layout.groups.len();
        Ok(Box::new(RemoteDecoder { handle, cache_groups, has_sampler, sampled: Vec::new(), floats: Vec::new() }))
    }
}

impl RemoteDecoder {
    fn call<T: DeserializeOwned>(&self, command: &Command) -> Result<T> {
        let mut answer = Vec::new();
        self.handle.link.run(command, &mut answer)?;
        Ok(decode(&answer))
    }

    fn chunks(&self, step: &Step) -> Vec<Chunk> {
        // If sampling failed, any token will do, since its request ends.
        let known = |&token: &u32| match token.checked_sub(PENDING_TOKEN) {
            Some(draw) => self.sampled[draw as usize].as_ref().map_or(0, |sampled| sampled.token),
            None => token,
        };
        let chunks = step.chunks().iter().map(|chunk| Chunk {
            tokens: step.tokens()[chunk.rows.clone()].iter().map(known).collect(),
            position: chunk.position,
            tables: (0..self.cache_groups).map(|group| step.table(chunk, group).to_vec()).collect(),
            states: chunk.states.clone(),
            images: chunk.images.clone(),
            adapter: chunk
                .adapter
                .as_ref()
                .map(|adapter| adapter.handle::<RemoteHandle>().expect("the ranks loaded it").id),
        });
        chunks.collect()
    }

    fn read(&mut self, kind: RowKind, rows: &[usize]) -> Result<Vec<&[f32]>> {
        if rows.is_empty() {
            return Ok(Vec::new());
        }
        self.handle
            .link
            .run(&Command::Read { decoder: self.handle.id, kind, rows: rows.to_vec() }, &mut self.floats)?;
        Ok(self.floats.chunks_exact(self.floats.len() / rows.len()).collect())
    }
}

impl Model for RemoteDecoder {
    fn submit(&mut self, step: &Step) -> Result<()> {
        let chunks = self.chunks(step);
        let records_experts = step.records_experts;
        self.handle.link.post(&Command::Submit { decoder: self.handle.id, chunks, records_experts });
        self.handle.link.check()
    }

    fn wait(&mut self) -> Result<Vec<bool>> {
        self.call(&Command::Wait { decoder: self.handle.id })
    }

    fn logits(&mut self, rows: &[usize]) -> Result<Vec<&[f32]>> {
        self.read(RowKind::Logits, rows)
    }

    fn hidden(&mut self, rows: &[usize]) -> Result<Vec<&[f32]>> {
        self.read(RowKind::Hidden, rows)
    }

    fn routed_experts(&mut self) -> Result<Vec<u16>> {
        self.call(&Command::RoutedExperts { decoder: self.handle.id })
    }

    fn release_adapters(&mut self) {
        self.handle.link.post(&Command::ReleaseAdapters { decoder: self.handle.id });
    }

    fn has_sampler(&mut self) -> bool {
        self.has_sampler
    }

    /// Waits for the tokens, since every rank needs them before it can begin the next step.
    fn start_sampling(&mut self, rows: &[usize], batch: &SamplerBatch) -> Result<()> {
        let decoder = self.handle.id;
        let command = Command::Sample { decoder, rows: rows.to_vec(), batch: batch.clone() };
        self.sampled = self.call(&command)?;
        Ok(())
    }

    fn finish_sampling(&mut self) -> Result<Vec<Result<SampledToken, SamplerError>>> {
        Ok(self.sampled.clone())
    }

    fn sampled_logits(&mut self, rows: &[usize]) -> Result<Vec<&[f32]>> {
        self.read(RowKind::SampledLogits, rows)
    }
}
