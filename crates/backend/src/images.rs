//! What images change in a step: their rows' embeddings, what those rows see, and rotary positions.

use std::ops::Range;

use serde::{Deserialize, Serialize};

use crate::Chunk;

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

impl Chunk {
    /// The positions that the token at `position` sees.
    pub fn visible(&self, position: usize, window: Option<usize>) -> Range<usize> {
        let looks_ahead = match self.images.mask {
            ImageMask::Causal => false,
            ImageMask::Bidirectional => true,
            ImageMask::BidirectionalInWindows => window.is_some(),
        };
        let own = self.images.images.iter().find(|image| looks_ahead && image.positions.contains(&position));
        let start = window.map_or(0, |window| (position + 1).saturating_sub(window));
        start..own.map_or(position + 1, |image| image.positions.end)
    }

    /// The step's rows that belong to one of its images.
    pub fn rows_of(&self, image: &ImageRows) -> Range<usize> {
        let row = |position: usize| (self.rows.start + position.saturating_sub(self.position)).min(self.rows.end);
        row(image.positions.start)..row(image.positions.end)
    }

    /// A token's multimodal rotary positions: in time, by row and by column.
    pub fn grid_position(&self, position: usize) -> [usize; 3] {
        let mut lag = self.images.lag;
        for ImageRows { positions, columns, .. } in &self.images.images {
            if positions.contains(&position) {
                let (first, index) = (positions.start - lag, position - positions.start);
                return [first, first + index / columns, first + index % columns];
            }
            if positions.end <= position {
                lag += rotary_lag(positions.len(), *columns);
            }
        }
        [position - lag; 3]
    }
}
