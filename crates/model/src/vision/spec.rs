//! A vision tower as plain data. Its tensors have the names of an `mmproj` file, whatever they are read from.

use tokenmill_backend::ImageMask;

use super::Processor;
use crate::transformer::{NormKind, TransformerSpec};

#[derive(Clone, Debug, PartialEq)]
pub struct TowerSpec {
    pub processor: Processor,
    pub mask: ImageMask,
    /// A patch's side in pixels. Patches go by the squares that become tokens, and then by rows.
    pub(super) patch: usize,
    /// Whether a patch has all of one colour before the next, rather than pixel after pixel.
    pub(super) is_planar: bool,
    /// Each colour's factor and offset.
    pub(super) normalization: [[f32; 2]; 3],
    pub(super) positions: Positions,
    /// The base of a rotary embedding by row and by column.
    pub(super) rope_theta: Option<f32>,
    /// From patches to the first layer's rows.
    pub(super) stem: Vec<Stage>,
    pub(super) transformer: TransformerSpec,
    /// What makes the embeddings, and then what is added after each of the decoder's first layers.
    pub(super) heads: Vec<Head>,
}

#[derive(Clone, Debug, PartialEq)]
pub(super) struct Head {
    /// How many layers its input has passed.
    pub depth: usize,
    pub stages: Vec<Stage>,
}

/// The learned table in `v.position_embd`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Positions {
    /// A row for each patch of a square with this side. Another shape is interpolated, with its corners aligned.
    Grid(usize),
    /// So many rows for columns and as many for rows, one table after the other or in turns.
    Axes { len: usize, take_turns: bool },
}

/// A step that treats each patch, or each token's square of patches, on its own.
#[derive(Clone, Debug, PartialEq)]
pub(super) enum Stage {
    /// A convolution over patches. Its weights for several frames are added up, since an image fills them all.
    Convolution {
        frames: usize,
        bias: bool,
    },
    Linear {
        name: String,
        outputs: usize,
        bias: bool,
    },
    /// Without a bias, and stored by input.
    TransposedLinear {
        name: String,
        outputs: usize,
    },
    Norm {
        name: String,
        kind: NormKind,
        eps: f32,
    },
    /// An RMS norm without weights.
    Normalize {
        eps: f32,
    },
    Gelu,
    AddPositions,
    /// A square's rows, one after another.
    Join,
    /// The mean of a square's rows, times a factor.
    Average(f32),
    /// `(x - v.std_bias) * v.std_scale`.
    Standardize,
}

impl Stage {
    pub fn linear(name: impl Into<String>, outputs: usize, bias: bool) -> Self {
        Self::Linear { name: name.into(), outputs, bias }
    }

    pub fn layer_norm(name: impl Into<String>, eps: f32) -> Self {
        Self::Norm { name: name.into(), kind: NormKind::Layer { bias: true }, eps }
    }
}

impl TowerSpec {
    /// The patches of one token.
    pub(super) fn square(&self) -> usize {
        (self.processor.token_side / self.patch).pow(2)
    }

    /// About how many multiply-adds a crop of so many tokens takes.
    pub fn multiplies(&self, tokens: usize) -> f64 {
        let patches = tokens * self.square();
        (patches * self.transformer.layers.len().max(1)) as f64 * self.transformer.row_multiplies(patches)
    }
}
