//! Layers that carry a state from token to token.
//!
//! They run one token at a time in `f32`, in prefill too. A chunked form would round differently wherever it was cut.

use crate::{Backend, StateLayout, Storage};

/// A causal convolution of each column over time. Its state is the last inputs.
pub struct Convolution<B: Storage> {
    /// Where its values start in a sequence's state.
    pub offset: usize,
    /// Oldest first, so the last one meets the token itself.
    pub taps: Vec<B::Vector>,
    pub bias: Option<B::Vector>,
    pub silu: bool,
}

/// The values in the state of a [`Convolution`].
pub fn convolution_state(width: usize, taps: usize) -> usize {
    (taps - 1) * width.next_multiple_of(StateLayout::UNIT)
}

/// Consecutive value heads share a key head.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ScanShape {
    pub key_heads: usize,
    pub value_heads: usize,
    pub key_size: usize,
    pub value_size: usize,
}

impl ScanShape {
    pub const MAX_KEY_SIZE: usize = 256;

    pub fn key_width(self) -> usize {
        self.key_heads * self.key_size
    }

    pub fn value_width(self) -> usize {
        self.value_heads * self.value_size
    }

    /// The values in the state of a [`Scan`].
    pub fn state(self) -> usize {
        self.value_heads * self.key_size * self.value_size.next_multiple_of(StateLayout::UNIT)
    }
}

/// A linear recurrence on a matrix `S` of keys by values for each value head.
///
/// With `dt = softplus(time_step + time_bias)`, a token multiplies `S` by `exp(-rate * dt)`, adds its key times an
/// update to it, and reads it with its query.
pub struct Scan<B: Storage> {
    /// Where its values start in a sequence's state.
    pub offset: usize,
    pub shape: ScanShape,
    /// These have a value for each value head.
    pub rates: B::Vector,
    pub time_bias: B::Vector,
    pub rule: ScanRule<B>,
}

pub enum ScanRule<B: Storage> {
    /// The gated delta rule. The update is `sigmoid(beta)` times the value less what `S` holds for the key. Keys are
    /// scaled to unit length, and queries to `1 / sqrt(key_size)`.
    Delta,
    /// Mamba2, whose C, B and x are the query, key and value. The update is `dt` times the value, `dt` is clamped to
    /// `time_limits`, and the result gains the value times its head's `skip`.
    Mamba { skip: B::Vector, time_limits: [f32; 2] },
}

/// What a [`Scan`] reads for each token.
pub struct ScanInput<'a, B: Backend> {
    pub query_key_value: [&'a B::Rows; 3],
    pub time_steps: &'a B::Rows,
    /// For [`ScanRule::Delta`].
    pub betas: Option<&'a B::Rows>,
}
