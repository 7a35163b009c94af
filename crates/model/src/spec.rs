//! A decoder as plain data. A family makes it from a config, and everything else reads it.

use tokenmill_backend::{CacheFormat, CacheGroup, CacheLayout, HeadShape, Rotations, StateLayout};

use crate::blocks::{AttentionSpec, BlockSpec, CacheSpec, KindSpec, LayerEmbeddingSpec};
use crate::config::Rope;
use crate::loading::{CacheSlot, NormSpec};
use crate::mtp::MtpSpec;
use crate::weights::TensorNames;

#[derive(Clone, Debug, PartialEq)]
pub struct ModelSpec {
    pub vocab_size: usize,
    pub hidden_size: usize,
    /// The longest context that the model is meant for.
    pub max_positions: usize,
    pub eos_token_ids: Vec<u32>,
    pub embedding_scale: f32,
    pub tied_embeddings: bool,
    /// The decoder's name in Transformers, where it is nested in a model that also takes images.
    pub nested_as: Option<&'static str>,
    /// Each layer's blocks, in the order in which they run.
    pub layers: Vec<Vec<BlockSpec>>,
    pub(crate) final_norm: NormSpec,
    pub(crate) logit_scale: f32,
    /// A soft cap on the logits.
    pub logit_cap: Option<f32>,
    pub layer_embedding: Option<LayerEmbeddingSpec>,
    /// The multi-token prediction head that the config promises.
    pub(crate) mtp: Option<MtpSpec>,
    /// Whether that head is loaded, and has its place in the cache.
    pub(crate) uses_mtp: bool,
    pub(crate) tensor_names: TensorNames,
}

/// A token's experts: for each layer so many ids, the weightiest first. A dense layer's are zeros.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ExpertShape {
    pub layers: usize,
    pub per_token: usize,
    /// The most that a layer has.
    pub experts: usize,
}

impl ExpertShape {
    pub fn width(self) -> usize {
        self.layers * self.per_token
    }
}

impl ModelSpec {
    pub fn blocks(&self) -> impl Iterator<Item = &BlockSpec> {
        self.layers.iter().flatten()
    }

    pub fn attention_blocks(&self) -> impl Iterator<Item = &AttentionSpec> {
        self.blocks().filter_map(|block| match &block.kind {
            KindSpec::Attention(attention) => Some(attention),
            _ => None,
        })
    }

    /// `None` without experts.
    pub fn expert_shape(&self) -> Option<ExpertShape> {
        let all = || self.blocks().filter_map(BlockSpec::experts);
        let per_token = all().map(|moe| moe.per_token).max()?;
        Some(ExpertShape { layers: self.layers.len(), per_token, experts: all().map(|moe| moe.experts).max()? })
    }

    pub fn has_experts(&self) -> bool {
        self.blocks().any(|block| block.experts().is_some())
    }

    /// Multiply-adds in one token's pass through the layers' weights.
    pub fn token_multiplies(&self) -> f64 {
        self.blocks().map(|block| block.token_multiplies(self.hidden_size)).sum()
    }

    pub(crate) fn used_mtp(&self) -> Option<&MtpSpec> {
        self.mtp.as_ref().filter(|_| self.uses_mtp)
    }

    /// As [`Self::token_multiplies`], for the MTP head if it is used.
    pub fn mtp_multiplies(&self) -> f64 {
        self.used_mtp().map_or(0.0, |head| head.token_multiplies(self.hidden_size))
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
            let moe = block.experts()?;
            Some(moe.routed_multiplies(self.hidden_size) * factor(moe.used_share()))
        });
        scaled.sum()
    }

    /// The first setting in which it is unlike the `served` one, for a message.
    pub(crate) fn difference_from(&self, served: &Self) -> String {
        if self.layers.len() != served.layers.len() {
            return format!("its layers number {}, and the served one's {}", self.layers.len(), served.layers.len());
        }
        let [own, served] = [self, served].map(|spec| format!("{spec:#?}"));
        let mut field = "";
        for (own, served) in own.lines().zip(served.lines()) {
            let [own, served] = [own, served].map(|line| line.trim_matches([' ', ',']));
            let (name, value) = own.split_once(": ").unwrap_or((field, own));
            if own != served {
                let served = served.split_once(": ").map_or(served, |(_, value)| value);
                return format!("its config gives {value} for `{name}`, and the served one {served}");
            }
            field = name;
        }
        "its config differs from the served one".into()
    }

    /// Of the embedding, and of the output layer.
    pub(crate) fn table_shape(&self) -> (usize, usize) {
        (self.vocab_size, self.hidden_size)
    }

    /// The distinct rotary embeddings, in order of first use.
    pub(crate) fn ropes(&self) -> Vec<&Rope> {
        let mut ropes = Vec::new();
        for cache in self.blocks().filter_map(BlockSpec::cache) {
            if !ropes.contains(&cache.rope) {
                ropes.push(cache.rope);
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
        let mut layout = CacheLayout { block_size, format, groups: self.cache_groups().0, state: Default::default() };
        // What back ends usually take for a block's keys and values. States are cut to fit that.
        let element_bytes = if format == CacheFormat::Fp8 { 1 } else { 2 };
        let block_bytes =
            2 * element_bytes * block_size * layout.largest(|group| group.layers * key_width(group.heads));
        let values = self.blocks().map(|block| block.state_values(self.hidden_size)).sum();
        layout.state = StateLayout::new(values, block_bytes.max(1));
        layout
    }

    /// The cache's groups, and the slot of each block that attends.
    ///
    /// No group is larger than all layers of the smallest kind together, so that little of a block goes unused.
    pub(crate) fn cache_groups(&self) -> (Vec<CacheGroup>, Vec<CacheSlot>) {
        let layers = self.layers.iter().chain(self.used_mtp().map(|head| &head.blocks)).enumerate();
        let caches: Vec<(usize, CacheSpec)> = layers
            .flat_map(|(layer, blocks)| blocks.iter().filter_map(move |block| Some((layer, block.cache()?))))
            .collect();
        let kind = |&block: &usize| (caches[block].1.window, caches[block].1.heads);
        let mut writers = Vec::from_iter((0..caches.len()).filter(|&block| caches[block].1.shares_layer.is_none()));
        writers.sort_by_key(kind);
        let by_kind = writers.chunk_by(|a, b| kind(a) == kind(b));
        let width_of = |members: &[usize]| key_width(kind(&members[0]).1);
        let group_width = by_kind.clone().map(|members| members.len() * width_of(members)).min().unwrap_or(1);

        let mut groups = Vec::new();
        let mut slots = vec![CacheSlot::default(); caches.len()];
        for members in by_kind.flat_map(|members| members.chunks((group_width / width_of(members)).max(1))) {
            for (slot, &block) in members.iter().enumerate() {
                slots[block] = CacheSlot { group: groups.len(), slot, reader: 0 };
            }
            let (window, heads) = kind(&members[0]);
            groups.push(CacheGroup { layers: members.len(), window, heads });
        }
        for (block, (_, cache)) in caches.iter().enumerate() {
            if let Some(writer) = caches.iter().position(|(layer, _)| Some(*layer) == cache.shares_layer) {
                slots[block] = CacheSlot { reader: block - writer, ..slots[writer] };
            }
        }
        (groups, slots)
    }
}

fn key_width(heads: HeadShape) -> usize {
    heads.kv_heads * heads.head_size
}
