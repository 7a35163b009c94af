//! The arguments of the operations that encoders add to a decoder's.

use std::ops::Range;

use crate::{Backend, Storage};

pub const MAX_ENCODER_HEAD_SIZE: usize = 256;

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
    GeluTanh(&'a B::Rows),
}

/// Where some keys and values belong.
pub struct Keys<'a> {
    /// Each is a range of rows that is not empty.
    pub sequences: &'a [Range<usize>],
    /// The first of those rows that is given. With zero, the memory's earlier contents are dropped.
    pub first_row: usize,
    pub heads: usize,
}

impl<'a> Keys<'a> {
    pub fn whole(sequences: &'a [Range<usize>], heads: usize) -> Self {
        Self { sequences, first_row: 0, heads }
    }
}

/// How a query's and a key's dot product becomes a score.
#[derive(Clone, Copy)]
pub struct Scoring<'a> {
    pub scale: f32,
    /// The farthest that a query sees, on either side.
    pub radius: Option<usize>,
    /// Empty, or for each query head a bias by the key's offset from the query. It is centred on zero, and its ends
    /// count for all that is farther.
    pub bias: &'a [Vec<f32>],
}

impl Scoring<'_> {
    pub fn scaled(scale: f32) -> Self {
        Self { scale, radius: None, bias: &[] }
    }
}

/// Some query rows, and the sequence of a memory that they attend to.
pub struct Span<'a, B: Backend> {
    pub rows: Range<usize>,
    /// Of the first of them in the sequence.
    pub position: usize,
    pub memory: &'a B::Memory,
    pub sequence: usize,
}
