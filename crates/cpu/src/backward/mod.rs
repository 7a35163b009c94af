//! The kernels of a backward pass. `d_x` is the gradient of the loss with respect to `x`.
//!
//! No sum is split by the number of threads, so gradients have the same bits on any number of them.

mod attention;
mod floats;
mod low_rank;
mod recurrent;
mod rows;

pub use attention::AttentionGradient;
pub use low_rank::LowRankGradient;
pub use recurrent::{ConvolutionGradient, ScanGradient};
pub use rows::{add_norm_gradient, evaluate, gate_gradient, group_norm_gradient, scaled_softmax};
#[doc(hidden)]
pub use tokenmill_backend::Choice;

pub use crate::matrix::Transposer;
