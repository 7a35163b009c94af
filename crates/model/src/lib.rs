//! Checkpoints, one decoder that serves every family on any back end, one encoder, vision towers and Whisper.

mod adapter;
mod architecture;
mod blocks;
mod checkpoint;
mod config;
mod decoder;
mod device;
mod encoder;
mod families;
mod features;
pub mod files;
pub mod fingerprint;
mod layers;
mod loading;
mod mtp;
mod pooling;
mod role;
mod spec;
mod transformer;
mod vision;
mod weights;
mod whisper;

pub use adapter::{
    AdapterModules, AdapterPacker, AdapterWeights, BaseModel, ModuleVisitor, ModuleWeights, PeftAdapter, pack_adapter,
};
use anyhow::{Result, bail};
pub use architecture::Architecture;
pub use blocks::BlockRunner;
pub use blocks::{
    AttentionBlock, AttentionSpec, Block, BlockSpec, DeltaNetBlock, DeltaNetSpec, GateLayout, Kind, KindSpec,
    LayerEmbedding, LayerEmbeddingSpec, LayerInputBlock, LayerInputSpec, MambaBlock, MambaSpec, MlaBlock, MlaSpec,
    MlpSpec, MoeBlock, MoeSpec, ParallelMoeBlock, ParallelMoeSpec, Part, QueryKeyNorms, Recurrence, RecurrenceSpec,
    SharedExpertSpec, ShortConvBlock, ShortConvSpec, SigmoidSpec, Values,
};
pub use checkpoint::{Checkpoint, CheckpointOptions, Survey};
pub use decoder::Decoder;
pub use device::{Device, DeviceMemory, DeviceWeights, ResidentWeights};
pub use encoder::{Encoder, EncoderCheckpoint, EncoderConfig, EncoderProgress};
pub use features::Feature;
pub use layers::Layers;
pub use loading::{Module, NormSpec};
pub use mtp::{HiddenRows, MtpHead, MtpLayer};
pub use pooling::{Pooler, PoolerConfig, Pooling, Purpose, Reducer, Wording, cosine};
pub use role::Role;
pub use spec::{ExpertShape, ModelSpec};
use tokenmill_backend::{SampledToken, SamplerBatch, SamplerError, Step};
pub use tokenmill_common::Passage;
pub use vision::{
    Arrangement, Embeddings, ImageEncoder, Processor, Slices, Tower, TowerCheckpoint, TowerSizes, TowerSpec,
    TowerWeights,
};
pub use weights::{Quantizer, RowMap};
pub use whisper::{AlignmentHead, Feed, Heard, Whisper, WhisperCheckpoint, WhisperConfig};

/// What the engine needs of a model: the forward pass over a paged KV cache, and the results of its last step.
///
/// After an error, a step may be submitted again. A device that is lost for good fails every call.
pub trait Model: Send {
    /// Starts the forward pass of a step. A device may return before it is done, and work while the host does.
    fn submit(&mut self, step: &Step) -> Result<()>;
    /// Waits for the last step that was submitted, and tells for each row whether it stayed finite.
    fn wait(&mut self) -> Result<Vec<bool>>;
    /// The logits of some rows of the last step.
    fn logits(&mut self, rows: &[usize]) -> Result<Vec<&[f32]>>;
    /// The final hidden states of some rows of the last step.
    fn hidden(&mut self, _rows: &[usize]) -> Result<Vec<&[f32]>> {
        bail!("this device gives no hidden states")
    }
    /// For a last step with [`Step::records_experts`]: each row's experts, in the shape of [`ModelSpec::expert_shape`].
    fn routed_experts(&mut self) -> Result<Vec<u16>> {
        bail!("this device does not report experts")
    }
    /// The bytes of some cache blocks, if the device has a [`Device::cache_identity`].
    fn export_blocks(&mut self, _blocks: &[u32]) -> Result<Vec<u8>> {
        bail!(NO_EXPORT)
    }
    fn import_blocks(&mut self, _blocks: &[u32], _bytes: &[u8]) -> Result<()> {
        bail!(NO_EXPORT)
    }
    /// Releases the last step's adapters, once no more of its logits are needed.
    fn release_adapters(&mut self) {}
    /// Set if it was loaded from [`Checkpoint::with_mtp_head`].
    fn mtp_head(&mut self) -> Option<&mut dyn MtpHead> {
        None
    }

    /// Whether its back end has a [`tokenmill_backend::Sampler`], which the methods below need.
    fn has_sampler(&mut self) -> bool {
        false
    }
    /// Starts sampling from some rows of the last step. The row numbers in `batch` index `rows`.
    fn start_sampling(&mut self, _rows: &[usize], _batch: &SamplerBatch) -> Result<()> {
        bail!(NO_SAMPLER)
    }
    /// Waits for the sampled tokens, but not for a step that was submitted since.
    fn finish_sampling(&mut self) -> Result<Vec<Result<SampledToken, SamplerError>>> {
        bail!(NO_SAMPLER)
    }
    /// Some of the logits that the last tokens were sampled from.
    fn sampled_logits(&mut self, _rows: &[usize]) -> Result<Vec<&[f32]>> {
        bail!(NO_SAMPLER)
    }
}

const NO_SAMPLER: &str = "this device has no sampler";
const NO_EXPORT: &str = "this device keeps its cache to itself";
