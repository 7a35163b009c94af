//! The decoder's weights.

use std::collections::BTreeMap;

use anyhow::{Context, Result};
use tokenmill_backend::{Linear, Norm, Storage};

use crate::loading::{Loader, Module, PlainLoader};
use crate::weights::{EMBEDDING, HEAD, RowMap};
use crate::{Block, LayerEmbedding, ModelSpec, MtpLayer, Part, Role};

pub struct Layers<B: Storage> {
    /// `None` where the output layer's matrix serves as the embedding too.
    pub embedding: Option<B::Matrix>,
    pub layer_embedding: Option<LayerEmbedding<B>>,
    /// All layers' blocks, in order.
    pub blocks: Vec<Block<B>>,
    pub final_norm: Norm<B>,
    /// The final norm as the output layer reads it: with the model's scale for logits folded in.
    pub head_norm: Norm<B>,
    pub head: Linear<B>,
    pub mtp: Option<MtpLayer<B>>,
    /// All that an adapter may target, by Transformers name.
    pub modules: BTreeMap<String, Module>,
    /// By [`Linear::id`].
    pub roles: Vec<Role>,
}

impl<B: Storage> Layers<B> {
    /// Also returns a digest of all values but the matrices'.
    pub(crate) fn load(plain: &mut PlainLoader<B>, spec: &ModelSpec) -> Result<(Self, u64)> {
        let table = spec.table_shape();
        let weights = plain.weights;
        // A tied pair may be saved under either of its names.
        let is_saved_as_head = spec.tied_embeddings && !weights.has_matrix(EMBEDDING) && weights.has_matrix(HEAD);
        let embedding = plain.vocabulary(if is_saved_as_head { HEAD } else { EMBEDDING }, table)?;
        let mut loader = Loader::new(plain, spec.hidden_size, spec.ropes(), spec.cache_groups().1);
        let layer_embedding = spec.layer_embedding.map(|spec| spec.load(&mut loader)).transpose()?;
        let mut blocks = Vec::new();
        for (index, layer) in spec.layers.iter().enumerate() {
            for block in layer {
                blocks.push(block.load(&mut loader, &format!("model.layers.{index}"))?);
            }
        }
        let final_norm = loader.norm("model", spec.final_norm, spec.hidden_size)?;
        let head_norm = loader.scaled_norm("model", spec.final_norm, spec.hidden_size, spec.logit_scale)?;
        let (matrix, embedding) = match spec.tied_embeddings {
            true => (embedding, None),
            false => (loader.plain.vocabulary(HEAD, table)?, Some(embedding)),
        };
        let head =
            Linear { id: loader.register(HEAD, table.1, RowMap::range(0..table.0), Role::Head), matrix, bias: None };
        // The MTP head comes last and lists no modules, so that adapters are the same with and without it.
        let modules = loader.take_modules();
        let mtp = spec.used_mtp().map(|head| head.load(&mut loader)).transpose().context("cannot load the MTP head")?;
        let (roles, digest) = loader.finish();
        Ok((Self { embedding, layer_embedding, blocks, final_norm, head_norm, head, mtp, modules, roles }, digest))
    }

    /// All that the decoder hands to its back end, but for the [`Self::tables`].
    pub fn parts(&self) -> impl Iterator<Item = Part<'_, B>> {
        let per_layer =
            self.layer_embedding.iter().flat_map(|own| [Part::Linear(&own.projection), Part::Norm(&own.norm)]);
        let last = [Part::Norm(&self.final_norm), Part::Norm(&self.head_norm), Part::Linear(&self.head)];
        per_layer.chain(self.blocks.iter().flat_map(Block::parts)).chain(last)
    }

    /// The matrices that are only looked up in.
    pub fn tables(&self) -> impl Iterator<Item = &B::Matrix> {
        self.embedding.iter().chain(self.layer_embedding.iter().map(|own| &own.table))
    }
}
