//! Each token's routed experts. They are cached by block, and a cache hit reaches only as far as they are known.

use std::ops::Range;
use std::sync::Arc;

use anyhow::Result;
use tokenmill_common::SizedCache;
use tokenmill_scheduler::{BlockKey, SequenceId};

use super::EngineCore;
use super::compute::ScheduledSequence;
use super::runner::model;
use crate::disk::Extra;

const MAX_BYTES: usize = 256 << 20;

pub struct ExpertCache {
    blocks: SizedCache<BlockKey, Arc<[u16]>>,
    /// The ids of one block.
    len: usize,
}

impl ExpertCache {
    pub fn new(len: usize) -> Self {
        Self { blocks: SizedCache::new(MAX_BYTES), len }
    }

    pub fn clear(&mut self) {
        self.blocks.clear();
    }

    /// Continues a sequence's `ids` for as long as the blocks of its `keys` are known.
    pub fn extend(&mut self, ids: &mut Vec<u16>, keys: &[BlockKey]) {
        while let Some(block) = keys.get(ids.len() / self.len).and_then(|key| self.blocks.get(key)) {
            ids.extend(&block[ids.len() % self.len..]);
        }
    }

    fn insert(&mut self, key: BlockKey, ids: &[u16]) {
        if ids.len() == self.len {
            self.blocks.insert(key, ids.into(), size_of_val(ids) + size_of::<(BlockKey, [usize; 8])>());
        }
    }

    pub fn export(&mut self, key: &BlockKey) -> Option<Vec<u8>> {
        Some(self.blocks.get(key)?.iter().flat_map(|id| id.to_le_bytes()).collect())
    }

    pub fn import(&mut self, key: BlockKey, bytes: &[u8]) {
        self.insert(key, &Vec::from_iter(bytes.as_chunks().0.iter().map(|&pair| u16::from_le_bytes(pair))));
    }
}

impl EngineCore {
    pub(super) fn wants_experts(&self, id: SequenceId) -> bool {
        self.requests[&id.request].expert_shape.is_some()
    }

    /// Gives each sample that wants them the experts of its rows in the last step, a draft's included.
    pub(super) fn collect_experts(&mut self, scheduled: &[ScheduledSequence]) -> Result<()> {
        if !scheduled.iter().any(|seq| self.wants_experts(seq.id)) {
            return Ok(());
        }
        let all = model(&mut self.runner).routed_experts()?;
        for seq in scheduled {
            let request = self.requests.get_mut(&seq.id.request).expect("the request is active");
            if let Some(width) = request.expert_shape.map(|shape| shape.width()) {
                let ids = &mut request.samples[seq.id.sample].experts;
                assert!(ids.len() >= seq.positions.start * width, "a cache hit ends where the experts do");
                ids.truncate(seq.positions.start * width);
                ids.extend(&all[seq.row * width..seq.logit_rows().end * width]);
            }
        }
        Ok(())
    }

    /// Caches the blocks that a sequence has completed by computing `positions`.
    pub(super) fn cache_experts(&mut self, id: SequenceId, positions: Range<usize>) {
        if !self.wants_experts(id) {
            return;
        }
        let size = self.scheduler.config().block_size;
        let blocks = positions.start / size..positions.end / size;
        let ids = self.requests[&id.request].samples[id.sample].experts.chunks_exact(self.expert_cache.len);
        for (&key, ids) in self.scheduler.sequence(id).keys().iter().zip(ids).take(blocks.end).skip(blocks.start) {
            self.expert_cache.insert(key, ids);
        }
        self.offer_extras(id, Extra::Experts, blocks, true);
    }
}
