//! What images change in a step: their rows' embeddings, what those rows see, and rotary positions.

use std::ops::Range;

use serde::{Deserialize, Serialize};

/// Which layers let an image's tokens see its later ones. No token sees further back than its window.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum ImageMask {
    #[default]
    Causal,
    Bidirectional,
    /// Only the layers that have a window.
    BidirectionalInWindows,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct ChunkImages {
    /// Those that the chunk has tokens of, in order. Unless the mask is causal, it has them whole.
    pub images: Vec<ImageRows>,
    pub mask: ImageMask,
    /// The sum of [`rotary_lag`] over the images that end before the chunk.
    pub lag: usize,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct ImageRows {
    /// Of all of its tokens, which are a grid, row by row.
    pub positions: Range<usize>,
    pub columns: usize,
    /// For its tokens in the chunk: the embeddings, and then what is added after each of the first layers.
    pub values: Vec<Vec<f32>>,
}

/// How much less than its tokens an image moves multimodal rotary positions on.
pub fn rotary_lag(tokens: usize, columns: usize) -> usize {
    tokens - columns.max(tokens / columns)
}
