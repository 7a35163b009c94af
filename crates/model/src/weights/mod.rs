//! Tensors by their Transformers names, whatever the file format.

mod compare;
mod dummy;
mod gguf;
mod names;
mod quantize;
mod safetensors;
mod scheme;
mod views;

use std::collections::{BTreeMap, HashMap};
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use anyhow::{Context, Result, ensure};
pub use compare::{has_own_head, is_rounded_copy};
pub use dummy::Dummy;
pub use gguf::{Gguf, Layout as GgufLayout, end_tokens};
pub use names::{ExpertOrder, TensorNames, is_for_images, text_model_name};
pub use quantize::Quantizer;
pub use safetensors::{Safetensors, Tensor as SafeTensor, read_tensors};
pub use scheme::Scheme;
use tokenmill_backend::MatrixSource;
pub use views::{InMemory, RowMap, Transposed, Vocabulary};

use crate::Role;
use crate::files::DataFile;

/// The Transformers names of the embedding and of the output layer.
pub const EMBEDDING: &str = "model.embed_tokens";
pub const HEAD: &str = "lm_head";

pub type Source = Arc<dyn MatrixSource + Send>;

pub trait Weights: Send + Sync {
    /// The weight of the module `name`, which must have `shape`. No values are read yet.
    fn matrix(&self, name: &str, shape: (usize, usize)) -> Result<Source>;
    /// All values of the tensor `name`, of which the caller expects `len`.
    fn vector(&self, name: &str, len: usize) -> Result<Vec<f32>>;
    fn has(&self, name: &str) -> bool;

    /// As [`Self::matrix`], for a linear layer of a block. Some formats store a matrix according to its role.
    fn projection(&self, name: &str, shape: (usize, usize), _role: Role) -> Result<Source> {
        self.matrix(name, shape)
    }

    /// Some rows of such a layer. A format may store them apart from its other rows, in another encoding.
    fn rows(&self, name: &str, shape: (usize, usize), role: Role, rows: RowMap) -> Result<Source> {
        Ok(rows.of(self.projection(name, shape, role)?))
    }

    /// The transpose of [`Self::rows`].
    fn transposed_rows(&self, name: &str, shape: (usize, usize), role: Role, rows: RowMap) -> Result<Source> {
        Ok(Transposed::of(self.rows(name, shape, role, rows)?))
    }

    /// As [`Self::vector`], for the bias of such a layer.
    fn projection_bias(&self, name: &str, len: usize, _role: Role) -> Result<Vec<f32>> {
        self.vector(name, len)
    }

    /// Whether the module `name` has a weight, quantised or not.
    fn has_matrix(&self, name: &str) -> bool {
        ["weight", "qweight", "weight_packed"].iter().any(|part| self.has(&format!("{name}.{part}")))
    }

    /// The tensors of a vision tower, if there are any, with [`TensorNames::renames`].
    fn tower(&self, _renames: &[(&str, &str)]) -> Option<Arc<dyn Weights>> {
        None
    }

    /// The files that they are read from, in an order that their names decide.
    fn files(&self) -> Vec<&DataFile> {
        Vec::new()
    }

    /// How quantised tensors are to be read, where the files do not say so themselves.
    fn scheme(&self) -> Option<&Scheme> {
        None
    }

    /// Whether norms are stored with their family's offset already added.
    fn norms_are_final(&self) -> bool {
        false
    }

    /// Tensors that nothing has asked for, although they might matter.
    fn unused(&self) -> Vec<String> {
        Vec::new()
    }
}

/// Passes on the values of the tensor `name` if there are `len` of them, all finite.
pub fn require_sound(name: &str, values: Vec<f32>, len: usize) -> Result<Vec<f32>> {
    ensure!(values.len() == len, "the tensor `{name}` has {} values, and the config calls for {len}", values.len());
    ensure!(values.iter().all(|value| value.is_finite()), "the tensor `{name}` has NaN or infinite values");
    Ok(values)
}

/// Where a tensor's bytes lie. `T` is the file format's element type.
#[derive(Clone)]
pub struct Tensor<T> {
    pub name: String,
    pub file: Arc<DataFile>,
    offset: u64,
    len: usize,
    pub shape: Vec<usize>,
    element: T,
}

impl<T> Tensor<T> {
    /// Up to `len` of its bytes.
    pub fn middle(&self, len: usize) -> Result<Vec<u8>> {
        let len = len.min(self.len);
        let mut bytes = Vec::new();
        self.file.read(self.offset + (self.len - len) as u64 / 2, len, &mut bytes).map(|()| bytes)
    }

    fn require_shape(&self, shape: &[usize]) -> Result<()> {
        let name = &self.name;
        ensure!(
            self.shape == shape,
            "the tensor `{name}` has the shape {:?}, and the config calls for {shape:?}",
            self.shape
        );
        Ok(())
    }

    fn bytes(&self) -> Result<Vec<u8>> {
        let mut bytes = Vec::new();
        self.file.read(self.offset, self.len, &mut bytes)?;
        Ok(bytes)
    }

    /// Reads some of `count` equal parts.
    fn read_rows(&self, rows: Range<usize>, count: usize, bytes: &mut Vec<u8>) -> Result<()> {
        let row = self.len / count;
        self.file.read(self.offset + (rows.start * row) as u64, rows.len() * row, bytes)
    }
}

/// A checkpoint's tensors, and which of them were asked for.
struct Index<T>(HashMap<String, (Tensor<T>, AtomicBool)>);

impl<T: Clone> Index<T> {
    fn new() -> Self {
        Self(HashMap::new())
    }

    fn insert(&mut self, name: String, tensor: Tensor<T>) -> Result<()> {
        let path = tensor.file.path.clone();
        let Some((twin, _)) = self.0.insert(name, (tensor, AtomicBool::new(false))) else { return Ok(()) };
        anyhow::bail!("the tensor `{}` is in both {} and {}", twin.name, twin.file.path.display(), path.display())
    }

    /// Those that `rename` gives a name.
    fn renamed(&self, rename: impl Fn(&str) -> Option<String>) -> Self {
        let entries =
            self.0.iter().filter_map(|(name, (tensor, _))| Some((rename(name)?, (tensor.clone(), false.into()))));
        Self(entries.collect())
    }

    fn files(&self) -> Vec<&DataFile> {
        let files = self.0.values().map(|(tensor, _)| (&tensor.file.path, &*tensor.file));
        files.collect::<BTreeMap<_, _>>().into_values().collect()
    }

    fn has(&self, name: &str) -> bool {
        self.0.contains_key(name)
    }

    fn find(&self, name: &str) -> Option<Tensor<T>> {
        let (tensor, used) = self.0.get(name)?;
        used.store(true, Relaxed);
        Some(tensor.clone())
    }

    fn get(&self, name: &str) -> Result<Tensor<T>> {
        self.find(name)
            .with_context(|| format!("the checkpoint has no tensor `{name}`; it is incomplete, or not for this config"))
    }

    fn unused(&self) -> Vec<String> {
        let mut names: Vec<_> =
            self.0.iter().filter(|(_, entry)| !entry.1.load(Relaxed)).map(|entry| entry.0.clone()).collect();
        names.sort();
        names
    }
}

/// `…experts.7.up_proj` as `…experts`, 7 and `up_proj`.
pub fn split_expert(name: &str) -> Option<(&str, usize, &str)> {
    let (rest, projection) = name.rsplit_once('.')?;
    let (experts, index) = rest.rsplit_once('.')?;
    experts.ends_with(".experts").then_some((experts, index.parse().ok()?, projection))
}

/// In order of name, without hidden files such as the `._*` that macOS leaves.
pub fn files_with_extension(folder: &Path, extension: &str) -> Result<Vec<PathBuf>> {
    let entries = std::fs::read_dir(folder).and_then(Iterator::collect::<std::io::Result<Vec<_>>>);
    let mut entries = entries.with_context(|| format!("cannot list {}", folder.display()))?;
    entries.retain(|entry| !entry.file_name().as_encoded_bytes().starts_with(b"."));
    let mut paths: Vec<_> = entries.iter().map(std::fs::DirEntry::path).collect();
    paths.retain(|path| path.extension().is_some_and(|found| found == extension));
    paths.sort();
    Ok(paths)
}
