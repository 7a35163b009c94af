//! Checkpoints, one decoder that serves every family on any back end, one encoder, and Whisper.

mod adapter;
mod architecture;
mod checkpoint;
mod config;
mod decoder;
mod device;
mod encoder;
pub mod files;
mod layers;
mod plain;
mod pooling;
mod weights;
mod whisper;

pub use adapter::{AdapterWeights, ModuleWeights};
pub use architecture::Architecture;
pub use checkpoint::{Checkpoint, CheckpointOptions, Survey};
pub use config::{ModelConfig, Rotations};
pub use decoder::Decoder;
pub use device::{Device, DeviceMemory, Resident};
pub use encoder::{Encoder, EncoderCheckpoint, EncoderConfig, Passage};
pub use layers::{BlockNorms, FeedForward, Layer, Layers, Module};
pub use pooling::{Pooler, PoolerConfig, Pooling, Purpose, Reducer, cosine};
use tokenmill_backend::Step;
pub use whisper::{AlignmentHead, Feed, Heard, Whisper, WhisperCheckpoint, WhisperConfig};

/// What the engine needs of a model.
pub trait Model: Send {
    /// Runs a step through every layer, and tells for each row whether it stayed finite.
    fn forward(&mut self, step: &Step) -> Vec<bool>;
    /// The logits of some rows of the last step.
    fn logits(&mut self, rows: &[usize]) -> Vec<&[f32]>;
    /// The final hidden states of some rows of the last step, if it can give them.
    fn hidden(&mut self, _rows: &[usize]) -> Option<Vec<&[f32]>> {
        None
    }
    /// Lets go of the last step's adapters, once no more of its logits are needed.
    fn release_adapters(&mut self) {}
}
