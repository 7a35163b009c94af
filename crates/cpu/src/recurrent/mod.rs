//! Layers with a recurrent state. A task copies its part of the state in, runs through a chunk's tokens, and copies it
//! out wherever the step asks for a state.

mod convolution;
mod scan;
mod states;

pub use convolution::convolve;
pub use scan::{LENGTH_EPS, scan, softplus};
pub use states::{StatePlan, States};
