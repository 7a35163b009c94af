/// How keys and values are stored.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum CacheFormat {
    /// The back end's working precision.
    #[default]
    Native,
    /// Rounded to FP8 E4M3 after division by the layer's scale.
    Fp8,
}

/// The shape of a paged cache.
///
/// Layers form groups of at most `layers_per_block` that share a window. A sequence has a block table for each group,
/// and any block can serve any group.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct CacheLayout {
    /// Tokens in a block: a multiple of [`Self::BLOCK_UNIT`].
    pub block_size: usize,
    pub layers_per_block: usize,
    /// For each group, how many positions a token sees, its own included. `None` is all of them.
    pub windows: Vec<Option<usize>>,
    pub query_heads: usize,
    pub kv_heads: usize,
    pub head_size: usize,
    pub format: CacheFormat,
}

impl CacheLayout {
    pub const BLOCK_UNIT: usize = 16;
    pub const MAX_HEAD_SIZE: usize = 256;
}
