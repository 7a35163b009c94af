//! Checkpoints, and one decoder that serves every family on any back end.

mod checkpoint;
mod config;
mod decoder;
pub mod files;
mod layers;
mod weights;

pub use checkpoint::{Checkpoint, CheckpointOptions};
pub use config::ModelConfig;
pub use decoder::Decoder;
use tokenmill_backend::Step;

/// What the engine needs of a model.
pub trait Model: Send {
    /// Runs a step through every layer, and tells for each row whether it stayed finite.
    fn forward(&mut self, step: &Step) -> Vec<bool>;
    /// The logits of some rows of the last step.
    fn logits(&mut self, rows: &[usize]) -> Vec<&[f32]>;
}
