/// How keys and values are stored.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum CacheFormat {
    /// The back end's working precision.
    #[default]
    Native,
    /// Rounded to FP8 E4M3 after division by the layer's scale.
    Fp8,
}

/// The heads of one attention layer.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct HeadShape {
    pub query_heads: usize,
    pub kv_heads: usize,
    pub head_size: usize,
}

impl HeadShape {
    pub const MAX_SIZE: usize = 576;
}

/// Layers with the same window and heads, which share each block of one block table.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct CacheGroup {
    pub layers: usize,
    /// How many positions a token sees, its own included. `None` is all of them.
    pub window: Option<usize>,
    pub heads: HeadShape,
}

/// What a sequence's recurrent layers remember: one run of `f32`, cut evenly over blocks of the cache.
///
/// States and keys share one pool of blocks, so neither strands memory that the other needs.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct StateLayout {
    /// Zero for a model without recurrent layers.
    pub blocks: usize,
    /// The values in each block: a multiple of [`Self::UNIT`].
    pub block_values: usize,
}

impl StateLayout {
    /// Each layer's part starts at a multiple of this many values.
    pub const UNIT: usize = 32;

    /// For `values` in all, in blocks of at most about `block_bytes`.
    pub fn new(values: usize, block_bytes: usize) -> Self {
        let blocks = (values * size_of::<f32>()).div_ceil(block_bytes);
        Self { blocks, block_values: values.div_ceil(blocks.max(1)).next_multiple_of(Self::UNIT) }
    }
}

/// The shape of a paged cache.
///
/// A sequence has a block table for each group. Blocks are sized for the largest group, so any block serves any group.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct CacheLayout {
    /// Tokens in a block: a multiple of [`Self::BLOCK_UNIT`].
    pub block_size: usize,
    pub format: CacheFormat,
    pub groups: Vec<CacheGroup>,
    pub state: StateLayout,
}

impl CacheLayout {
    pub const BLOCK_UNIT: usize = 16;

    /// The largest `measure` of any group.
    pub fn largest(&self, measure: impl Fn(&CacheGroup) -> usize) -> usize {
        self.groups.iter().map(measure).max().unwrap_or(0)
    }

    /// The heads of every group, unless they differ.
    pub fn uniform_heads(&self) -> Option<HeadShape> {
        let heads = self.groups.first()?.heads;
        self.groups.iter().all(|group| group.heads == heads).then_some(heads)
    }
}
