//! What encoders need beyond a decoder's operations. These are batch invariant too.

use std::ops::Range;

use crate::{Backend, Output, Storage};

pub struct LayerNorm<B: Storage> {
    pub weight: B::Vector,
    pub bias: B::Vector,
    pub eps: f32,
}

/// As [`crate::Input`], with an encoder's steps.
pub enum EncoderInput<'a, B: Backend> {
    Plain(&'a B::Rows),
    Normed(&'a B::Rows, &'a LayerNorm<B>),
    /// The exact GELU.
    Gelu(&'a B::Rows),
}

/// Some query rows, and the sequence of a memory that they see all of.
pub struct Span<'a, B: EncoderBackend> {
    pub rows: Range<usize>,
    pub memory: &'a B::Memory,
    pub sequence: usize,
}

pub trait EncoderBackend: Backend {
    /// The keys and values of some whole sequences.
    type Memory: Default + Send + Sync;

    /// Applies several linear layers to one input.
    fn project(&mut self, input: EncoderInput<Self>, outputs: &mut [Output<Self>]);
    fn layer_norm(&mut self, rows: &mut Self::Rows, norm: &LayerNorm<Self>);
    /// The exact GELU.
    fn gelu(&mut self, rows: &mut Self::Rows);
    /// `sum += rows`.
    fn add(&mut self, rows: &Self::Rows, sum: &mut Self::Rows);

    /// Replaces what `memory` holds. Each of `sequences` is some rows of the keys and values, and is not empty.
    fn memorize(
        &mut self,
        keys_and_values: [&Self::Rows; 2],
        sequences: &[Range<usize>],
        heads: usize,
        memory: &mut Self::Memory,
    );
    /// Attention with no mask. `spans` cover the queries in order, and `scale` multiplies each score.
    fn attend(&mut self, queries: &Self::Rows, spans: &[Span<Self>], scale: f32, out: &mut Self::Rows);
}
