use tokenmill_backend::HeadShape;

/// What a matrix is for. Quantisation, tensor parallelism and training decide by this, and never by a name.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    Head,
    Query(HeadShape),
    Key(HeadShape),
    Value(HeadShape),
    AttentionOutput,
    /// A layer for one query head alone.
    OfHead {
        index: usize,
        heads: HeadShape,
    },
    /// Any other projection of a block that mixes tokens.
    Mixer,
    /// The same, with too few outputs to divide among ranks.
    SmallMixer,
    Mlp,
    /// It makes or reads the inputs that each layer gets from the embedding.
    LayerInput,
    Router,
    Expert {
        index: usize,
        count: usize,
    },
}
