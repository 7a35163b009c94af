//! Safetensors files, whole or in shards.

mod fp4;
mod quantized;

use std::collections::BTreeSet;
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use ::safetensors::Dtype;
use ::safetensors::tensor::Metadata;
use anyhow::{Context, Result, bail, ensure};
use tokenmill_backend::{Encoding, Float, MatrixSource, RowBlock};
use tokenmill_common::files::read_json;

use super::{
    ExpertOrder, Index, RowMap, Scheme, Source, TensorNames, Transposed, Weights, files_with_extension, is_for_images,
    split_expert,
};
use crate::Role;
use crate::config::Fields;
use crate::files::{DataFile, stays_inside};

pub type Tensor = super::Tensor<Dtype>;

const MAX_HEADER_BYTES: u64 = 100 << 20;
/// Ends of the names of buffers that the config decides, and of what only quantises activations, which stay in 16 bits.
const HARMLESS_ENDS: [&str; 19] = [
    "rotary_emb.inv_freq",
    "rotary_emb.original_inv_freq",
    "rotary_emb.cos_cached",
    "rotary_emb.sin_cached",
    "embeddings.position_ids",
    "embeddings.token_type_ids",
    ".weight_shape",
    ".input_scale",
    ".input_global_scale",
    ".input_zero_point",
    ".output_scale",
    ".output_zero_point",
    ".activation_scale",
    ".prob_scale",
    ".q_scale",
    ".kv_scale",
    ".q_zero_point",
    ".k_zero_point",
    ".v_zero_point",
];

pub struct Safetensors {
    tensors: Index<Dtype>,
    scheme: Scheme,
    expert_order: ExpertOrder,
}

impl Safetensors {
    pub fn open(folder: &Path, scheme: Scheme, names: &TensorNames) -> Result<Self> {
        let mut tensors = Index::new();
        for path in shard_paths(folder)? {
            for tensor in read_tensors(&path)? {
                tensors.insert(names.canonical(&tensor.name), tensor)?;
            }
        }
        Ok(Self { tensors, scheme, expert_order: names.expert_order })
    }

    /// An expert's matrix from tensors that stack all experts, as Transformers 5 keeps them in memory.
    fn stacked_expert(&self, name: &str, (outputs, inputs): (usize, usize)) -> Result<Option<Source>> {
        let Some((experts, expert, projection)) = split_expert(name) else { return Ok(None) };
        let is_alone = self.tensors.has(&format!("{experts}.{projection}")) || projection == "down_proj";
        let (stack, parts) = if is_alone { (projection, 1) } else { ("gate_up_proj", 2) };
        let Some(tensor) = self.tensors.find(&format!("{experts}.{stack}")) else { return Ok(None) };
        let count = tensor.shape.first().map_or(0, |&count| count).max(expert + 1);
        let is_transposed = match self.expert_order {
            ExpertOrder::Either => tensor.shape.last() != Some(&inputs),
            order => order == ExpertOrder::Inputs,
        };
        let (rows, columns) = if is_transposed { (inputs, parts * outputs) } else { (parts * outputs, inputs) };
        tensor.require_shape(&[count, rows, columns])?;
        let whole = Dense { float: tensor.float()?, shape: (count * rows, columns), tensor };
        let mut own = RowMap::range(expert * rows..(expert + 1) * rows).of(Arc::new(whole));
        if is_transposed {
            own = Transposed::of(own);
        }
        let first = if !is_alone && projection == "up_proj" { outputs } else { 0 };
        Ok(Some(RowMap::range(first..first + outputs).of(own)))
    }

    /// An expert's bias from a tensor that stacks all experts'.
    fn stacked_bias(&self, name: &str, len: usize) -> Result<Option<Vec<f32>>> {
        let Some((experts, expert, projection)) = name.strip_suffix(".bias").and_then(split_expert) else {
            return Ok(None);
        };
        let Some(tensor) = self.tensors.find(&format!("{experts}.{projection}_bias")) else { return Ok(None) };
        let count = tensor.shape.first().map_or(0, |&count| count).max(expert + 1);
        tensor.require_shape(&[count, len])?;
        let mut bytes = Vec::new();
        tensor.read_rows(expert..expert + 1, count, &mut bytes)?;
        Ok(Some(tensor.float()?.decode_all(&bytes)))
    }
}

impl Weights for Safetensors {
    fn matrix(&self, name: &str, shape: (usize, usize)) -> Result<Source> {
        if let Some(source) = quantized::open(&self.tensors, &self.scheme, name, shape)? {
            return Ok(source);
        }
        if let Some(source) = self.stacked_expert(name, shape)? {
            return Ok(source);
        }
        self.tensors.get(&format!("{name}.weight"))?.into_source(shape)
    }

    fn vector(&self, name: &str, _: usize) -> Result<Vec<f32>> {
        self.tensors.get(name)?.floats()
    }

    fn projection_bias(&self, name: &str, len: usize, _: Role) -> Result<Vec<f32>> {
        self.stacked_bias(name, len)?.map_or_else(|| self.vector(name, len), Ok)
    }

    fn has(&self, name: &str) -> bool {
        self.tensors.has(name)
    }

    fn tower(&self, renames: &[(&str, &str)]) -> Option<Arc<dyn Weights>> {
        let tensors = self.tensors.renamed(|name| {
            let name = is_for_images(name).then(|| name.strip_prefix("model.").unwrap_or(name).to_owned())?;
            Some(renames.iter().fold(name, |name, (old, new)| name.replace(old, new)))
        });
        let is_there = tensors.has("v.position_embd.weight");
        is_there.then(|| Arc::new(Self { tensors, scheme: self.scheme.clone(), expert_order: self.expert_order }) as _)
    }

    fn files(&self) -> Vec<&DataFile> {
        self.tensors.files()
    }

    fn scheme(&self) -> Option<&Scheme> {
        Some(&self.scheme)
    }

    fn unused(&self) -> Vec<String> {
        let is_harmless = |name: &str| is_for_images(name) || HARMLESS_ENDS.iter().any(|end| name.ends_with(end));
        self.tensors.unused().into_iter().filter(|name| !is_harmless(name)).collect()
    }
}

impl Tensor {
    fn float(&self) -> Result<Float> {
        match self.element {
            Dtype::BF16 => Ok(Float::Bf16),
            Dtype::F16 => Ok(Float::F16),
            Dtype::F32 => Ok(Float::F32),
            other => bail!("the tensor `{}` is {other}, where BF16, F16 or F32 belongs", self.name),
        }
    }

    /// A matrix of floats, to be read a few rows at a time.
    pub fn into_source(self, shape: (usize, usize)) -> Result<Source> {
        self.require_shape(&[shape.0, shape.1])?;
        Ok(Arc::new(Dense { float: self.float()?, shape, tensor: self }))
    }

    pub fn floats(&self) -> Result<Vec<f32>> {
        let float = self.float()?;
        let peak_bytes = self.len + if float == Float::F32 { 0 } else { self.len / float.bytes() * size_of::<f32>() };
        let _reserved = tokenmill_memory::reserve(peak_bytes, format_args!("the tensor `{}`", self.name))?;
        if float != Float::F32 {
            return Ok(float.decode_all(&self.bytes()?));
        }
        // Adapters are mostly float32, and a copy would double the time that they take to read.
        let mut values = vec![0.0; self.len / float.bytes()];
        self.file.fill(self.offset, bytemuck::cast_slice_mut(&mut values))?;
        Ok(values)
    }
}

struct Dense {
    tensor: Tensor,
    float: Float,
    shape: (usize, usize),
}

impl MatrixSource for Dense {
    fn shape(&self) -> (usize, usize) {
        self.shape
    }

    fn encoding(&self) -> Encoding {
        Encoding::Dense(self.float)
    }

    fn read(&self, rows: Range<usize>, block: &mut RowBlock) -> Result<()> {
        self.tensor.read_rows(rows, self.shape.0, &mut block.bytes)
    }
}

fn shard_paths(folder: &Path) -> Result<Vec<PathBuf>> {
    let whole = folder.join("model.safetensors");
    let index = folder.join("model.safetensors.index.json");
    if whole.exists() {
        // Saving over a folder leaves an index without its shards, or the single file beside new ones.
        let shards = indexed_shards(folder, &index).unwrap_or_default();
        ensure!(
            shards.is_empty() || shards.contains(&whole) || have_same_tensors(&whole, &shards)?,
            "{} has model.safetensors and a whole set of shards, which differ; remove the older weights",
            folder.display()
        );
        return Ok(vec![whole]);
    }
    if !index.exists() {
        let paths = files_with_extension(folder, "safetensors")?;
        let pickled = !files_with_extension(folder, "bin")?.is_empty();
        let advice =
            if pickled { "; PyTorch .bin files are not read, so save the model again with Transformers" } else { "" };
        ensure!(!paths.is_empty(), "{} has no .safetensors weights{advice}", folder.display());
        return Ok(paths);
    }
    indexed_shards(folder, &index)
}

/// Some repositories publish their weights both ways.
fn have_same_tensors(whole: &Path, shards: &[PathBuf]) -> Result<bool> {
    const CHUNK_BYTES: usize = 1 << 20;
    let mut sets = [read_tensors(whole)?, Vec::new()];
    for shard in shards {
        sets[1].extend(read_tensors(shard)?);
    }
    for set in sets.iter_mut() {
        set.sort_by(|a, b| a.name.cmp(&b.name));
    }
    let [ours, theirs] =
        sets.each_ref().map(|set| set.iter().map(|tensor| (&tensor.name, &tensor.shape, tensor.element)));
    if ours.ne(theirs) {
        return Ok(false);
    }
    let mut chunks = [Vec::new(), Vec::new()];
    for (ours, theirs) in sets[0].iter().zip(&sets[1]) {
        for start in (0..ours.len).step_by(CHUNK_BYTES) {
            for (tensor, chunk) in [ours, theirs].into_iter().zip(&mut chunks) {
                tensor.file.read(tensor.offset + start as u64, CHUNK_BYTES.min(ours.len - start), chunk)?;
            }
            if chunks[0] != chunks[1] {
                return Ok(false);
            }
        }
    }
    Ok(true)
}

fn indexed_shards(folder: &Path, index: &Path) -> Result<Vec<PathBuf>> {
    let shards = Fields(&read_json(index)?).required::<std::collections::BTreeMap<String, PathBuf>>("weight_map");
    let shards: BTreeSet<_> =
        shards.with_context(|| format!("cannot use {}", index.display()))?.into_values().collect();
    let locate = |shard: PathBuf| {
        ensure!(
            stays_inside(&shard),
            "{} names {}, which is outside the model's folder",
            index.display(),
            shard.display()
        );
        ensure!(folder.join(&shard).exists(), "the shard {} is missing from {}", shard.display(), folder.display());
        Ok(folder.join(shard))
    };
    shards.into_iter().map(locate).collect()
}

/// Reads a file's header.
pub fn read_tensors(path: &Path) -> Result<Vec<Tensor>> {
    let file = Arc::new(DataFile::open(path)?);
    let not_safetensors = || format!("{} is not a safetensors file", file.path.display());
    let mut bytes = Vec::new();
    file.require(8)?;
    file.read(0, 8, &mut bytes)?;
    let header_len = u64::from_le_bytes(bytes[..].try_into()?);
    ensure!(header_len <= MAX_HEADER_BYTES, not_safetensors());
    file.require(8 + header_len)?;
    file.read(8, header_len as usize, &mut bytes)?;
    let metadata: Metadata = serde_json::from_slice(&bytes).with_context(not_safetensors)?;
    file.require((8 + header_len).saturating_add(metadata.data_len() as u64))?;
    let tensors = metadata.tensors().into_iter().map(|(name, info)| Tensor {
        name,
        file: file.clone(),
        offset: 8 + header_len + info.data_offsets.0 as u64,
        len: info.data_offsets.1 - info.data_offsets.0,
        shape: info.shape.clone(),
        element: info.dtype,
    });
    Ok(tensors.collect())
}
