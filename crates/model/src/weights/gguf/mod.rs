//! GGUF files, whole or in numbered parts.

mod blocks;
mod generation;
mod grids;
mod header;
mod names;
mod order;
mod placement;

use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, Result, bail};
use serde_json::{Map, Value};
use tokenmill_backend::{Float, ScanShape};

use self::blocks::Kind;
pub use self::generation::end_tokens;
use self::placement::convolved_width;
use super::{Index, RowMap, Source, Transposed, Weights, split_expert};
use crate::Role;
use crate::files::DataFile;

type Tensor = super::Tensor<Kind>;

const FIRST_PART: &str = "-00001-of-";

pub struct Gguf {
    tensors: Index<Kind>,
    pub layout: Layout,
}

/// What must be known of a model to find its weights in a file.
#[derive(Default)]
pub struct Layout {
    /// The model's own. Those of a head for multi-token prediction follow them.
    pub layers: usize,
    /// As [`crate::families::GgufFamily::interleaves_pairs`].
    pub interleaves_pairs: bool,
    pub delta_net: Option<ScanShape>,
    /// The same, if its value heads take the key heads in turn.
    pub tiled_heads: Option<ScanShape>,
    /// Starts of the GGUF names of tensors that change no result.
    pub ignored: Vec<String>,
}

impl Gguf {
    /// Opens a file, or the first of several parts, and returns its metadata too.
    pub fn open(path: &Path) -> Result<(Self, Map<String, Value>)> {
        let (metadata, mut all) = header::read(&Arc::new(DataFile::open(path)?))?;
        let parts = metadata.get("split.count").and_then(Value::as_u64).unwrap_or(1);
        for part in 2..=parts {
            let name = path.file_name().and_then(|name| name.to_str()?.rsplit_once(FIRST_PART));
            let (stem, end) =
                name.with_context(|| format!("{} is one of {parts} parts; name the first", path.display()))?;
            all.extend(
                header::read(&Arc::new(DataFile::open(&path.with_file_name(format!("{stem}-{part:05}-of-{end}")))?))?.1,
            );
        }
        let mut tensors = Index::new();
        all.into_iter().try_for_each(|tensor| tensors.insert(tensor.name.clone(), tensor))?;
        Ok((Self { tensors, layout: Layout::default() }, metadata))
    }

    /// Whether a file is a model's only or first part.
    pub fn is_first_part(path: &Path) -> bool {
        let name = path.file_name().unwrap_or_default().to_string_lossy();
        let is_companion = Self::is_projector(path) || name.starts_with("mtp-");
        !is_companion && (!name.contains("-of-000") || name.contains(FIRST_PART))
    }

    /// Whether a file is named as one that holds a vision tower.
    pub fn is_projector(path: &Path) -> bool {
        path.file_name().unwrap_or_default().to_string_lossy().to_lowercase().contains("mmproj")
    }

    /// Early converters gave a tower's two MLP matrices each other's names, and those files are still the published ones.
    pub fn restore_mlp_names(&mut self, width: usize) {
        if self.shape("v.blk.0.ffn_down.weight").is_some_and(|shape| shape[0] != width) {
            let swap = |name: &str| match name.contains("ffn_up") {
                true => name.replace("ffn_up", "ffn_down"),
                false => name.replace("ffn_down", "ffn_up"),
            };
            self.tensors = self.tensors.renamed(|name| Some(swap(name)));
        }
    }

    /// By its GGUF name, with the outermost dimension first.
    pub fn shape(&self, name: &str) -> Option<Vec<usize>> {
        self.tensors.0.get(name).map(|(tensor, _)| tensor.shape.clone())
    }

    /// By its GGUF name.
    pub fn has_tensor(&self, name: &str) -> bool {
        self.tensors.has(name)
    }

    pub fn vocab_size(&self) -> Result<usize> {
        Ok(self.tensors.get("token_embd.weight")?.shape[0])
    }

    /// All values of a tensor, by its GGUF name.
    pub fn floats(&self, name: &str) -> Result<Vec<f32>> {
        let tensor = self.tensors.get(name)?;
        Ok(tensor.float()?.decode_all(&tensor.bytes()?))
    }
}

impl Tensor {
    fn float(&self) -> Result<Float> {
        let Kind::Dense(float) = self.element else { bail!("the tensor `{}` must not be quantised", self.name) };
        Ok(float)
    }
}

impl Weights for Gguf {
    fn matrix(&self, name: &str, shape: (usize, usize)) -> Result<Source> {
        self.projection(name, shape, Role::Head)
    }

    fn projection(&self, name: &str, shape: (usize, usize), role: Role) -> Result<Source> {
        self.rows(name, shape, role, RowMap::range(0..shape.0))
    }

    fn rows(&self, name: &str, shape: (usize, usize), role: Role, rows: RowMap) -> Result<Source> {
        self.source(name, shape, role, rows)
    }

    fn transposed_rows(&self, name: &str, shape: (usize, usize), role: Role, rows: RowMap) -> Result<Source> {
        match self.transposed_keys(name, (shape.1, rows.count()), role)? {
            Some(keys) => Ok(keys),
            None => Ok(Transposed::of(self.rows(name, shape, role, rows)?)),
        }
    }

    fn vector(&self, name: &str, len: usize) -> Result<Vec<f32>> {
        let mut values = self.floats(&self.tensor_name(name))?;
        if name.ends_with(".A_log") {
            // The file has `-exp(A_log)`.
            values.iter_mut().for_each(|value| *value = (-*value).ln());
        }
        let order = match (name.strip_suffix(".weight"), self.layout.delta_net) {
            (Some(module), Some(shape)) => self.value_head_order(module, len / convolved_width(shape)),
            _ => self.value_head_order(name, 1),
        };
        Ok(if values.len() == len { order.restore(&values) } else { values })
    }

    fn projection_bias(&self, name: &str, len: usize, role: Role) -> Result<Vec<f32>> {
        let module = name.strip_suffix(".bias").unwrap_or(name);
        if let Some((_, expert, _)) = split_expert(module) {
            return self.expert_bias(module, expert, len);
        }
        let values = self.vector(name, len)?;
        Ok(if values.len() == len { self.order(module, role).restore(&values) } else { values })
    }

    fn has(&self, name: &str) -> bool {
        self.tensors.has(&self.tensor_name(name))
    }

    fn norms_are_final(&self) -> bool {
        true
    }

    fn files(&self) -> Vec<&DataFile> {
        self.tensors.files()
    }

    fn unused(&self) -> Vec<String> {
        let mut names = self.tensors.unused();
        names.retain(|name| !self.layout.ignored.iter().any(|start| name.starts_with(start)));
        names
    }
}
