//! Matrices that are another's rows in some order, or its transpose, or that were computed or marked.

use std::ops::Range;
use std::sync::{Arc, OnceLock};

use anyhow::{Result, anyhow};
use tokenmill_backend::{Encoding, Float, MatrixInfo, MatrixSource, RowBlock, decode_fp8};

use super::Source;

/// Which of a stored matrix's rows a layer has: `runs` runs of `run` rows, `period` apart.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct RowMap {
    start: usize,
    run: usize,
    period: usize,
    runs: usize,
    /// Whether a run's even rows come first, and then its odd ones.
    splits_pairs: bool,
}

impl RowMap {
    pub fn range(rows: Range<usize>) -> Self {
        Self::in_each(1, rows.end, rows)
    }

    /// The same `rows` of each of `heads`, which have `size` rows.
    pub fn in_each(heads: usize, size: usize, rows: Range<usize>) -> Self {
        Self { start: rows.start, run: rows.len(), period: size, runs: heads, splits_pairs: false }
    }

    /// Each of `heads` is parts of these sizes, one after another.
    pub fn parts<const N: usize>(heads: usize, sizes: [usize; N]) -> [Self; N] {
        let mut end = 0;
        sizes.map(|size| {
            end += size;
            Self::in_each(heads, sizes.iter().sum(), end - size..end)
        })
    }

    /// For rotated pairs that are stored side by side. Back ends want them half a run apart.
    pub fn splitting_pairs(self, splits_pairs: bool) -> Self {
        Self { splits_pairs, ..self }
    }

    pub fn count(self) -> usize {
        self.runs * self.run
    }

    /// The stored row of one of the layer's.
    pub fn get(self, row: usize) -> usize {
        let mut within = row % self.run;
        if self.splits_pairs {
            let half = self.run / 2;
            within = within % half * 2 + within / half;
        }
        self.start + row / self.run * self.period + within
    }

    /// The stored rows, if they are consecutive.
    pub fn as_range(self) -> Option<Range<usize>> {
        let is_consecutive = !self.splits_pairs && (self.runs == 1 || self.run == self.period);
        is_consecutive.then(|| self.start..self.start + self.count())
    }

    /// These rows of `whole`, as a matrix.
    pub(crate) fn of(self, whole: Source) -> Source {
        Arc::new(Picked { whole, map: self })
    }
}

struct Picked {
    whole: Source,
    map: RowMap,
}

impl MatrixSource for Picked {
    fn shape(&self) -> (usize, usize) {
        (self.map.count(), self.whole.shape().1)
    }

    fn encoding(&self) -> Encoding {
        self.whole.encoding()
    }

    fn read(&self, rows: Range<usize>, block: &mut RowBlock) -> Result<()> {
        if let Some(stored) = self.map.as_range() {
            return self.whole.read(stored.start + rows.start..stored.start + rows.end, block);
        }
        let stored = Vec::from_iter(rows.map(|row| self.map.get(row)));
        let first = stored.iter().min().map_or(0, |&row| row);
        let covered = first..stored.iter().max().map_or(1, |row| row + 1);
        let mut all = RowBlock::default();
        self.whole.read(covered.clone(), &mut all)?;
        pick(&all.bytes, &covered, &stored, &mut block.bytes);
        pick(&all.scales, &covered, &stored, &mut block.scales);
        pick(&all.offsets, &covered, &stored, &mut block.offsets);
        Ok(())
    }
}

/// Replaces `out` with some rows of `all`, which has the rows `covered`.
fn pick<T: Copy>(all: &[T], covered: &Range<usize>, rows: &[usize], out: &mut Vec<T>) {
    let len = all.len() / covered.len();
    out.clear();
    for row in rows {
        out.extend_from_slice(&all[(row - covered.start) * len..][..len]);
    }
}

/// A quantised matrix's scales run along its rows, so its transpose is in float32.
pub struct Transposed {
    source: Source,
    /// Each row draws on all of the source's, so those are read once.
    elements: OnceLock<Result<Vec<u8>>>,
}

impl Transposed {
    pub fn of(source: Source) -> Source {
        Arc::new(Self { source, elements: OnceLock::new() })
    }

    fn float(&self) -> Float {
        if let Encoding::Dense(float) = self.source.encoding() { float } else { Float::F32 }
    }

    fn read_source(&self) -> Result<Vec<u8>> {
        let (rows, width) = self.source.shape();
        let mut block = RowBlock::default();
        self.source.read(0..rows, &mut block)?;
        let (group, has_offsets, decode): (_, _, &dyn Fn(u8) -> f32) = match self.source.encoding() {
            Encoding::Dense(_) => return Ok(block.bytes),
            Encoding::Int { group, offsets, .. } => (group, offsets, &|code| f32::from(code as i8)),
            Encoding::Fp8 { group } => (group, false, &decode_fp8),
            Encoding::Table { levels, group } => (group, false, &|code| f32::from(levels[usize::from(code)])),
        };
        let mut bytes = Vec::with_capacity(rows * width * size_of::<f32>());
        for (index, codes) in block.bytes.chunks(width).flat_map(|row| row.chunks(group)).enumerate() {
            let offset = if has_offsets { block.offsets[index] } else { 0.0 };
            bytes.extend(codes.iter().flat_map(|&code| (decode(code) * block.scales[index] + offset).to_le_bytes()));
        }
        Ok(bytes)
    }
}

impl MatrixSource for Transposed {
    fn shape(&self) -> (usize, usize) {
        let (rows, columns) = self.source.shape();
        (columns, rows)
    }

    fn encoding(&self) -> Encoding {
        Encoding::Dense(self.float())
    }

    fn read(&self, rows: Range<usize>, block: &mut RowBlock) -> Result<()> {
        let elements =
            self.elements.get_or_init(|| self.read_source()).as_ref().map_err(|error| anyhow!("{error:#}"))?;
        let (height, width) = self.shape();
        block.bytes.resize(rows.len() * width * self.float().bytes(), 0);
        match self.float() {
            Float::F32 => transpose::<4>(elements, height, rows, &mut block.bytes),
            Float::Bf16 | Float::F16 => transpose::<2>(elements, height, rows, &mut block.bytes),
        }
        Ok(())
    }
}

/// Writes some `columns` of a matrix that is `width` wide as rows.
fn transpose<const BYTES: usize>(matrix: &[u8], width: usize, columns: Range<usize>, out: &mut [u8]) {
    let rows = matrix.as_chunks::<BYTES>().0.chunks_exact(width);
    let height = rows.len();
    let out = out.as_chunks_mut::<BYTES>().0;
    for (row, elements) in rows.enumerate() {
        for (column, element) in elements[columns.clone()].iter().enumerate() {
            out[column * height + row] = *element;
        }
    }
}

/// A decoder's embedding or output layer.
pub struct Vocabulary(pub Source);

impl MatrixSource for Vocabulary {
    fn shape(&self) -> (usize, usize) {
        self.0.shape()
    }

    fn encoding(&self) -> Encoding {
        self.0.encoding()
    }

    fn info(&self) -> MatrixInfo {
        MatrixInfo { is_vocabulary: true, ..self.0.info() }
    }

    fn read(&self, rows: Range<usize>, block: &mut RowBlock) -> Result<()> {
        self.0.read(rows, block)
    }
}

/// Rows of `inputs` values.
pub struct InMemory {
    pub values: Vec<f32>,
    pub inputs: usize,
}

impl MatrixSource for InMemory {
    fn shape(&self) -> (usize, usize) {
        (self.values.len() / self.inputs, self.inputs)
    }

    fn encoding(&self) -> Encoding {
        Encoding::Dense(Float::F32)
    }

    fn read(&self, rows: Range<usize>, block: &mut RowBlock) -> Result<()> {
        block.bytes = bytemuck::cast_slice(&self.values[rows.start * self.inputs..rows.end * self.inputs]).to_vec();
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_parts_of_a_matrix_have_each_of_its_rows_once() {
        let mut rng = fastrand::Rng::with_seed(1);
        for _ in 0..100 {
            let heads = rng.usize(1..5);
            let sizes = [rng.usize(1..9), 2 * rng.usize(1..5), rng.usize(1..9)];
            let [first, second, third] = RowMap::parts(heads, sizes);
            let maps = [first, second.splitting_pairs(rng.bool()), third];
            let mut rows = Vec::from_iter(maps.iter().flat_map(|map| (0..map.count()).map(|row| map.get(row))));
            rows.sort_unstable();
            assert!(rows.into_iter().eq(0..heads * sizes.iter().sum::<usize>()));
            for map in maps.into_iter().filter(|map| map.as_range().is_some()) {
                assert!(map.as_range().unwrap().eq((0..map.count()).map(|row| map.get(row))));
            }
        }
    }
}
