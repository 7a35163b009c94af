//! A multi-token prediction head: one more layer, which drafts tokens for speculative decoding.
//!
//! Its entry for a position joins the hidden state there with the embedding of the next token, and predicts the token
//! after that. It shares the model's embedding, output layer and cache blocks, and takes no adapters.

use anyhow::Result;
use tokenmill_backend::{Activation, Backend, Columns, Input, Linear, Norm, Step, Storage};

use crate::blocks::{Activations, Context, Scratch};
use crate::loading::Loader;
use crate::{Block, BlockSpec, NormSpec, Role};

/// A model's head, as the engine runs it.
pub trait MtpHead {
    /// Writes an entry for each row of `step`, whose tokens are those that follow its positions.
    fn submit_entries(&mut self, step: &Step, hidden: HiddenRows) -> Result<()>;
    /// The logits of some of the last entries.
    fn draft_logits(&mut self, rows: &[usize]) -> Result<Vec<&[f32]>>;
}

/// Where each entry's hidden state comes from. The rows may be in any order.
#[derive(Clone, Copy)]
pub enum HiddenRows<'a> {
    /// Rows of the model's last step.
    Target(&'a [usize]),
    /// The head's own last entries.
    Head(&'a [usize]),
}

#[derive(Clone, Debug, PartialEq)]
pub(crate) struct MtpSpec {
    /// The module that holds the norms and `join`.
    pub name: String,
    /// The module that holds the blocks.
    pub layer: String,
    pub embedding_norm: NormSpec,
    pub hidden_norm: NormSpec,
    pub join: &'static str,
    /// Attention, and then blocks that treat each row alone.
    pub blocks: Vec<BlockSpec>,
    pub output_norm: NormSpec,
    /// Whether a sequence's first entry has zeros for its embedding.
    pub hides_first_embedding: bool,
}

pub struct MtpLayer<B: Storage> {
    embedding_norm: Norm<B>,
    hidden_norm: Norm<B>,
    join: Linear<B>,
    blocks: Vec<Block<B>>,
    pub(crate) output_norm: Norm<B>,
    hides_first_embedding: bool,
    hidden_size: usize,
}

impl MtpSpec {
    pub fn token_multiplies(&self, hidden_size: usize) -> f64 {
        let blocks: f64 = self.blocks.iter().map(|block| block.token_multiplies(hidden_size)).sum();
        blocks + (2 * hidden_size * hidden_size) as f64
    }

    pub fn load<B: Storage>(&self, loader: &mut Loader<B>) -> Result<MtpLayer<B>> {
        let width = loader.hidden_size();
        Ok(MtpLayer {
            embedding_norm: loader.norm(&self.name, self.embedding_norm, width)?,
            hidden_norm: loader.norm(&self.name, self.hidden_norm, width)?,
            join: loader.linear(&format!("{}.{}", self.name, self.join), (width, 2 * width), false, Role::Mixer)?,
            blocks: self.blocks.iter().map(|block| block.load(loader, &self.layer)).collect::<Result<_>>()?,
            output_norm: loader.norm(&self.name, self.output_norm, width)?,
            hides_first_embedding: self.hides_first_embedding,
            hidden_size: width,
        })
    }
}

impl<B: Backend> MtpLayer<B> {
    /// Takes every entry as far as the cache. On entry, `rows.residual` has the embeddings.
    pub(crate) fn mix(
        &self,
        backend: &mut B,
        context: &mut Context<B>,
        hidden: &B::Rows,
        rows: &mut Activations<B::Rows>,
        scratch: &mut Scratch<B::Rows>,
    ) {
        let width = self.hidden_size;
        let [normed_embedding, normed_hidden, mask, masked, joined, ..] = &mut scratch.temporaries;
        backend.normalize(&rows.residual, &self.embedding_norm, width, normed_embedding);
        backend.normalize(hidden, &self.hidden_norm, width, normed_hidden);
        if self.hides_first_embedding && context.step.positions().any(|position| position == 0) {
            backend.write(&Vec::from_iter(context.step.positions().map(|position| f32::from(position > 0))), 1, mask);
            let has_masked = backend.activate([mask, normed_embedding], Activation::Identity, masked);
            assert!(has_masked, "a back end that runs MTP heads can gate rows");
            std::mem::swap(normed_embedding, masked);
        }
        let halves = [&*normed_embedding, &*normed_hidden].map(|rows| Columns { rows, range: 0..width });
        backend.concatenate(&halves, 1, joined);
        backend.linear(Input::Plain(joined), &mut [self.join.store_in(&mut rows.residual)], &rows.adapted);
        self.blocks[0].mix(backend, context, rows, scratch);
    }

    /// The rest, which only the entries that start a draft need.
    pub(crate) fn finish(&self, backend: &mut B, rows: &mut Activations<B::Rows>, scratch: &mut Scratch<B::Rows>) {
        for block in &self.blocks {
            block.finish(backend, rows, scratch);
        }
    }
}
