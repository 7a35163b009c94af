//! A decoder as plain data. A family makes it from a config, and everything else reads it.

use tokenmill_backend::{CacheFormat, CacheGroup, CacheLayout};

use crate::blocks::{AttentionSpec, BlockSpec, KindSpec};
use crate::config::{Rope, Rotations};
use crate::loading::{CacheSlot, NormSpec};

#[derive(Clone, Debug, PartialEq)]
pub struct ModelSpec {
    pub vocab_size: usize,
    pub hidden_size: usize,
    /// The longest context that the model is meant for.
    pub max_positions: usize,
    pub eos_token_ids: Vec<u32>,
    pub embedding_scale: f32,
    pub tied_embeddings: bool,
    /// Whether Transformers nests the decoder in a model that also takes images.
    pub has_vision_tower: bool,
    /// Each layer's blocks, in the order in which they run.
    pub layers: Vec<Vec<BlockSpec>>,
    pub(crate) final_norm: NormSpec,
    pub(crate) logit_scale: f32,
    /// Ends of tensor names in published checkpoints, each with the end that the blocks ask for.
    pub(crate) tensor_renames: &'static [(&'static str, &'static str)],
}

impl ModelSpec {
    pub fn blocks(&self) -> impl Iterator<Item = &BlockSpec> {
        self.layers.iter().flatten()
    }

    pub fn attention_blocks(&self) -> impl Iterator<Item = &AttentionSpec> {
        self.blocks().filter_map(|block| match &block.kind {
            KindSpec::Attention(attention) => Some(attention),
            KindSpec::Mlp(_) | KindSpec::Moe(_) => None,
        })
    }

    pub fn has_experts(&self) -> bool {
        self.blocks().any(|block| matches!(block.kind, KindSpec::Moe(_)))
    }

    /// Multiply-adds in one token's pass through the layers' weights.
    pub fn token_multiplies(&self) -> f64 {
        self.blocks().map(|block| block.token_multiplies(self.hidden_size)).sum()
    }

    /// About how many weights it has, all experts included.
    pub fn weights(&self) -> f64 {
        let idle = self.of_experts(|used| 1.0 / used - 1.0);
        self.token_multiplies() + idle + (self.vocab_size * self.hidden_size) as f64
    }

    /// How many of a token's weights another token is expected not to use, since it takes other experts.
    pub fn unshared_weights(&self) -> f64 {
        self.of_experts(|used| 1.0 - used)
    }

    /// A token's multiply-adds in experts, each block's times a function of the share of its experts that are used.
    fn of_experts(&self, factor: impl Fn(f64) -> f64) -> f64 {
        let scaled = self.blocks().filter_map(|block| {
            let KindSpec::Moe(moe) = &block.kind else { return None };
            Some(block.token_multiplies(self.hidden_size) * factor(moe.per_token as f64 / moe.experts as f64))
        });
        scaled.sum()
    }

    /// Of the embedding, and of the output layer.
    pub(crate) fn table_shape(&self) -> (usize, usize) {
        (self.vocab_size, self.hidden_size)
    }

    /// The distinct rotary embeddings, in order of first use.
    pub(crate) fn ropes(&self) -> Vec<&Rope> {
        let mut ropes = Vec::new();
        for attention in self.attention_blocks() {
            if !ropes.contains(&&attention.rope) {
                ropes.push(&attention.rope);
            }
        }
        ropes
    }

    /// The tables that [`crate::AttentionBlock::rope`] indexes.
    ///
    /// `stated_context` chooses longrope's table. It is the length that the user or the model states, and never one
    /// that was cut to fit the memory.
    pub fn rotations(&self, stated_context: usize) -> impl Iterator<Item = Rotations> {
        self.ropes().into_iter().map(move |rope| rope.rotations(stated_context))
    }

    pub fn cache_layout(&self, block_size: usize, format: CacheFormat) -> CacheLayout {
        CacheLayout { block_size, format, groups: self.cache_groups().0, state: Default::default() }
    }

    /// The cache's groups, and each attention block's slot.
    ///
    /// No group has more layers than the rarest kind of attention, so that little of a block goes unused.
    pub(crate) fn cache_groups(&self) -> (Vec<CacheGroup>, Vec<CacheSlot>) {
        let kinds: Vec<_> = self.attention_blocks().map(|block| (block.window, block.heads)).collect();
        let mut order: Vec<_> = (0..kinds.len()).collect();
        order.sort_by_key(|&block| kinds[block]);
        let by_kind = order.chunk_by(|&a, &b| kinds[a] == kinds[b]);
        let group_size = by_kind.clone().map(<[_]>::len).min().unwrap_or(1);

        let mut groups = Vec::new();
        let mut slots = vec![CacheSlot::default(); kinds.len()];
        for members in by_kind.flat_map(|kind| kind.chunks(group_size)) {
            for (slot, &block) in members.iter().enumerate() {
                slots[block] = CacheSlot { group: groups.len(), slot };
            }
            let (window, heads) = kinds[members[0]];
            groups.push(CacheGroup { layers: members.len(), window, heads });
        }
        (groups, slots)
    }
}
