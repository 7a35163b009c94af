//! What an engine and its first rank say to each other.

use std::io::{Read, Result, Write};
use std::path::PathBuf;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use tokenmill_backend::{CacheFormat, CacheLayout, ChunkImages, ChunkStates, SamplerBatch};
use tokenmill_model::ModelSpec;

/// Names a set of weights, a decoder or an adapter, until [`Command::Drop`].
pub type Id = u64;

#[derive(Serialize, Deserialize)]
pub enum Command {
    /// Each rank answers with an [`Outcome`] of the type that the comment names.
    Query(Query),
    /// The first rank answers with whether each row of the last step stayed finite.
    Wait {
        decoder: Id,
    },
    /// The first rank answers with the ids of each row's experts.
    RoutedExperts {
        decoder: Id,
    },
    /// The first rank answers with raw floats, row after row.
    Read {
        decoder: Id,
        kind: RowKind,
        rows: Vec<usize>,
    },
    /// The first rank answers with each input's sampled token. The decoder must have a sampler.
    Sample {
        decoder: Id,
        rows: Vec<usize>,
        batch: SamplerBatch,
    },
    // The rest have no answer.
    Submit {
        decoder: Id,
        chunks: Vec<Chunk>,
        records_experts: bool,
    },
    ReleaseAdapters {
        decoder: Id,
    },
    Drop(Id),
    Trim,
}

#[derive(Serialize, Deserialize)]
pub enum Query {
    /// [`RankInfo`].
    Info,
    /// The free and total bytes of the rank's memory.
    Memory,
    /// [`ShardSizes`].
    Survey {
        source: CheckpointSource,
        cache: CacheShape,
    },
    Load {
        id: Id,
        source: CheckpointSource,
    },
    /// Whether it has a sampler.
    NewDecoder {
        id: Id,
        weights: Id,
        cache: CacheShape,
        blocks: usize,
        stated_context: usize,
    },
    NewAdapter {
        id: Id,
    },
    ExtendAdapter {
        id: Id,
        modules: Vec<AdapterModule>,
    },
    /// Steps may use it after this.
    FinishAdapter {
        id: Id,
    },
}

pub type Outcome<T> = std::result::Result<T, String>;

#[derive(Clone, Copy, Serialize, Deserialize)]
pub enum RowKind {
    Logits,
    Hidden,
    SampledLogits,
}

/// How to open a checkpoint.
#[derive(Serialize, Deserialize)]
pub struct CheckpointSource {
    /// Differs whenever the weights do.
    pub key: u64,
    pub path: PathBuf,
    /// If not, they are new weights for the first checkpoint's config.
    pub has_config: bool,
    /// In JSON.
    pub overrides: String,
    pub dummy_weights: bool,
    pub quantizer: Option<tokenmill_model::Quantizer>,
    /// A model that only pools has this whatever its config says, since it needs no output layer.
    pub tied_embeddings: bool,
}

/// What a model's config leaves open about its cache.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct CacheShape {
    pub block_size: usize,
    pub is_fp8: bool,
}

#[derive(Serialize, Deserialize)]
pub struct Chunk {
    pub tokens: Vec<u32>,
    pub position: usize,
    pub tables: Vec<Vec<u32>>,
    pub states: ChunkStates,
    pub images: ChunkImages,
    pub adapter: Option<Id>,
}

#[derive(Serialize, Deserialize)]
pub struct AdapterModule {
    pub name: String,
    pub rank: usize,
    #[serde(with = "raw_floats")]
    pub a: Vec<f32>,
    #[serde(with = "raw_floats")]
    pub b: Vec<f32>,
    pub scale: f32,
}

/// Floats as one run of bytes, since serde would visit each.
mod raw_floats {
    use serde::{Deserialize, Deserializer, Serializer};

    pub fn serialize<S: Serializer>(floats: &[f32], serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_bytes(bytemuck::cast_slice(floats))
    }

    pub fn deserialize<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Vec<f32>, D::Error> {
        let bytes = <&[u8]>::deserialize(deserializer)?;
        Ok(bytes.as_chunks().0.iter().copied().map(f32::from_ne_bytes).collect())
    }
}

#[derive(Serialize, Deserialize)]
pub struct RankInfo {
    pub host: String,
    pub pid: u32,
    /// As `--device` has it.
    pub kind: String,
    pub hardware: String,
    pub has_own_memory: bool,
}

/// One rank's share of a model.
#[derive(Serialize, Deserialize)]
pub struct ShardSizes {
    pub matrix_bytes: usize,
    pub vector_bytes: usize,
    pub block_bytes: usize,
    pub max_blocks: usize,
    /// Of the checkpoint's norms and biases, which tells whether the hosts have the same files.
    pub digest: u64,
}

pub fn encode(message: &impl Serialize) -> Vec<u8> {
    postcard::to_allocvec(message).expect("messages are plain data, and paths were checked")
}

pub fn decode<T: DeserializeOwned>(bytes: &[u8]) -> T {
    postcard::from_bytes(bytes).expect("all ranks have one version")
}

/// Writes the pieces as one message.
pub fn send(mut socket: impl Write, pieces: &[&[u8]]) -> Result<()> {
    socket.write_all(&pieces.iter().map(|piece| piece.len()).sum::<usize>().to_le_bytes())?;
    pieces.iter().try_for_each(|piece| socket.write_all(piece))
}

pub fn receive<T: bytemuck::Pod>(mut socket: impl Read, message: &mut Vec<T>) -> Result<()> {
    let mut len = [0; size_of::<usize>()];
    socket.read_exact(&mut len)?;
    message.resize(usize::from_le_bytes(len) / size_of::<T>(), T::zeroed());
    socket.read_exact(bytemuck::cast_slice_mut(message))
}

impl CacheShape {
    pub fn of(layout: &CacheLayout) -> Self {
        Self { block_size: layout.block_size, is_fp8: layout.format == CacheFormat::Fp8 }
    }

    pub fn layout(self, spec: &ModelSpec) -> CacheLayout {
        spec.cache_layout(self.block_size, if self.is_fp8 { CacheFormat::Fp8 } else { CacheFormat::Native })
    }
}
