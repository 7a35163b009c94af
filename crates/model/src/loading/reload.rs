//! Makes sure that a model which is read from its checkpoint at each wake comes back with the same weights.

use std::ops::Range;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, OnceLock};

use anyhow::{Result, bail};
use tokenmill_backend::{Encoding, MatrixSource, RowBlock};

use crate::weights::{Source, Weights};

/// The checksum of a model's first load. Clones share it.
#[derive(Clone, Default)]
pub struct FirstLoad(Arc<OnceLock<u64>>);

impl FirstLoad {
    /// Runs `load`, and fails if it read other values than the first. A file's times cannot tell: `touch` changes them, and `cp -p` keeps one.
    pub fn repeat<T>(&self, weights: &dyn Weights, load: impl FnOnce(&dyn Weights) -> Result<T>) -> Result<T> {
        let summed = SummedWeights { weights, checksum: Checksum::default() };
        let loaded = load(&summed);
        let checksum = summed.checksum.0.load(Relaxed);
        for file in weights.files().into_iter().filter(|file| !file.is_untouched()) {
            match self.0.get().filter(|_| loaded.is_ok()) {
                Some(&first) if first == checksum => {}
                Some(_) => bail!("{} was changed on disk after it was opened", file.path.display()),
                None => file.require_unchanged()?,
            }
        }
        loaded.inspect(|_| _ = self.0.set(checksum))
    }
}

/// A sum, since threads read in any order.
#[derive(Clone, Default)]
struct Checksum(Arc<AtomicU64>);

impl Checksum {
    fn add(&self, name: &str, first_row: usize, parts: &[&[u8]]) {
        let mut crc = crc32fast::Hasher::new();
        crc.update(name.as_bytes());
        crc.update(&first_row.to_le_bytes());
        for part in parts {
            crc.update(part);
        }
        self.0.fetch_add(crc.finalize().into(), Relaxed);
    }
}

struct SummedWeights<'a> {
    weights: &'a dyn Weights,
    checksum: Checksum,
}

impl Weights for SummedWeights<'_> {
    fn matrix(&self, name: &str, shape: (usize, usize)) -> Result<Source> {
        let source = self.weights.matrix(name, shape)?;
        Ok(Arc::new(SummedMatrix { name: name.into(), source, checksum: self.checksum.clone() }))
    }

    fn vector(&self, name: &str, len: usize) -> Result<Vec<f32>> {
        self.weights.vector(name, len).inspect(|values| self.checksum.add(name, 0, &[bytemuck::cast_slice(values)]))
    }

    fn has(&self, name: &str) -> bool {
        self.weights.has(name)
    }

    fn norms_are_final(&self) -> bool {
        self.weights.norms_are_final()
    }
}

struct SummedMatrix {
    name: String,
    source: Source,
    checksum: Checksum,
}

impl MatrixSource for SummedMatrix {
    fn shape(&self) -> (usize, usize) {
        self.source.shape()
    }

    fn encoding(&self) -> Encoding {
        self.source.encoding()
    }

    fn read(&self, rows: Range<usize>, block: &mut RowBlock) -> Result<()> {
        // A source leaves alone the parts that its encoding lacks, which may hold another matrix's.
        block.scales.clear();
        block.offsets.clear();
        self.source.read(rows.clone(), block)?;
        let parts = [&block.bytes[..], bytemuck::cast_slice(&block.scales), bytemuck::cast_slice(&block.offsets)];
        self.checksum.add(&self.name, rows.start, &parts);
        Ok(())
    }
}
