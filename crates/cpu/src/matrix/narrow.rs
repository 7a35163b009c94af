//! Narrow products, of weights that fit a byte and activations that nearly all do.
//!
//! Activations have outliers, which would leave the rest of their group only a few levels of a byte. So a group's unit
//! ignores its largest quads, of four inputs each, and those get a second byte. The values are still `i16` in one unit,
//! so a processor that cannot multiply bytes gets the same bits from the int16 kernel.

use bytemuck::{Pod, Zeroable, cast_slice};

use super::{PANEL, WORD_BYTES};
use crate::memory::Line;
use crate::product::{GROUP, Prefetch, Tile, each_row, finest_step, tile_width};
use crate::simd::tiles::low_bytes;
use crate::simd::{Simd, VECTOR_BYTES};

/// A matrix with fewer inputs gains too little to give up precision.
pub const MIN_INPUTS: usize = 512;
/// With fewer rows, the int16 kernel is faster.
pub const MIN_ROWS: usize = 3;
/// Leaves room for the rounding of a multiplier, an offset and their product.
pub const MAX_WEIGHT: f32 = 125.5;
const QUADS: usize = GROUP / 4;
/// The quads of a group that may exceed a byte.
pub const OUTLIERS: usize = 4;

/// A buffer for one group of a panel's weights as bytes.
pub type Bytes = [Line; GROUP * PANEL / VECTOR_BYTES];

/// One group of one row. Each value is its signed low byte, plus 256 times a high byte that only outliers have.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct ByteRow {
    low: [u32; QUADS],
    high: [u32; OUTLIERS],
    /// Where each outlier's weights lie in a group of bytes.
    offsets: [u32; OUTLIERS],
    /// Takes away what [`Simd::BYTE_BIAS`] adds to the sums.
    correction: i32,
    padding: [u32; 15 - 2 * OUTLIERS],
}

/// A group's unit, which is NaN if a value is not finite, and its outliers.
#[inline(always)]
pub fn unit<S: Simd>(values: &[Line], max_element: f32) -> (f32, [usize; OUTLIERS]) {
    const INDEX: u32 = QUADS as u32 - 1;
    // A quad's largest magnitude sorts as its bits do. Its index replaces the lowest, so that no two tie.
    let mut keys = [0u32; QUADS];
    for (key, quad) in keys.iter_mut().zip(cast_slice::<_, [u32; 4]>(values)) {
        let [a, b, c, d] = quad.map(|bits| bits & 0x7FFF_FFFF);
        *key = a.max(b).max(c.max(d));
    }
    for (index, key) in (0..).zip(&mut keys) {
        *key = *key & !INDEX | (INDEX - index);
    }
    let mut ranked = [0; OUTLIERS + 1];
    let mut limit = 1u32 << 31;
    for rank in &mut ranked {
        // Only keys below the limit wrap around, to the top. A comparison would keep the loop from using vectors.
        limit = keys.iter().fold(0, |largest, key| key.wrapping_sub(limit).max(largest)).wrapping_add(limit);
        *rank = limit;
    }
    let largest_byte = f32::from_bits(ranked[OUTLIERS] | INDEX);
    // Adapters multiply the same values by weights that are not narrow, so the bound on the norm holds here too.
    let finest = finest_step::<S>(values, max_element);
    let outliers = std::array::from_fn(|rank| (INDEX - (ranked[rank] & INDEX)) as usize);
    (if finest.is_nan() { finest } else { finest.max(largest_byte / 127.0) }, outliers)
}

impl ByteRow {
    /// `quads` are the `i16` values, which exceed a byte only in `outliers`.
    #[inline(always)]
    pub fn fill<S: Simd>(&mut self, quads: &[u64], outliers: [usize; OUTLIERS]) {
        for (word, &quad) in self.low.iter_mut().zip(quads) {
            *word = low_bytes(quad);
        }
        for (slot, quad) in outliers.into_iter().enumerate() {
            let high = bytemuck::cast::<_, [i16; 4]>(quads[quad]).map(|value| value.wrapping_add(128) >> 8);
            self.high[slot] = low_bytes(bytemuck::cast(high));
            self.offsets[slot] = (quad * WORD_BYTES) as u32;
        }
        let sum: i32 = cast_slice::<_, i16>(quads).iter().map(|&value| i32::from(value)).sum();
        self.correction = -sum * i32::from(S::BYTE_BIAS);
    }

    /// What the row's sums lack after [`multiply`], for the first `width` vectors of `right`.
    ///
    /// # Safety
    /// `right` must have those vectors for each of the row's quads, [`WORD_BYTES`] apart.
    #[inline(always)]
    pub unsafe fn high_sums<S: Simd>(&self, right: *const u8, width: usize) -> [S; 2] {
        let mut sums = [S::zero(); 2];
        for (&high, &offset) in self.high.iter().zip(&self.offsets) {
            for v in 0..width {
                // SAFETY: an outlier is one of the quads.
                let weights = unsafe { S::load(right.add(offset as usize + v * VECTOR_BYTES)) };
                sums[v] = sums[v].dot8(S::splat32(high), weights);
            }
        }
        for v in 0..width {
            sums[v] = sums[v].shl32(8).add32(S::splat32(self.correction as u32));
        }
        sums
    }
}

/// The inputs that [`multiply`] takes at once, since a loop's own instructions compete with a second hardware thread.
pub const ROUND_INPUTS: usize = 8;

/// Adds one round of the low bytes of `R` rows to the first [`tile_width`] vectors of each row of `sums`.
///
/// `ahead` advance once for each of those vectors, so their pace does not depend on the width.
///
/// # Safety
/// `left` must have `R` rows with this round's quads, and `right` those vectors for each quad, [`WORD_BYTES`] apart.
#[inline(always)]
pub unsafe fn multiply<S: Simd, const R: usize>(
    sums: &mut Tile<S, R>,
    left: *const ByteRow,
    right: *const u8,
    round: usize,
    ahead: &mut [Prefetch; 2],
) {
    let width = tile_width::<S>(R);
    let left = left.wrapping_byte_add(round * ROUND_INPUTS);
    let right = right.wrapping_add(round * const { ROUND_INPUTS / 4 * WORD_BYTES });
    for quad in 0..ROUND_INPUTS / 4 {
        if quad < width {
            ahead.iter_mut().for_each(Prefetch::advance);
        }
        let mut weights = [S::zero(); 2];
        for v in 0..width {
            // SAFETY: the caller's.
            weights[v] = unsafe { S::load(right.add(quad * WORD_BYTES + v * VECTOR_BYTES)) };
        }
        // SAFETY: the caller's.
        unsafe { add_quad::<S, R>(sums, left, quad, weights) };
    }
}

/// Adds one quad of the low bytes of `R` rows to the first [`tile_width`] vectors of each row of `sums`.
///
/// # Safety
/// `left` must have `R` rows with that quad.
#[inline(always)]
pub unsafe fn add_quad<S: Simd, const R: usize>(
    sums: &mut Tile<S, R>,
    left: *const ByteRow,
    quad: usize,
    weights: [S; 2],
) {
    for r in 0..R {
        // SAFETY: a row starts with its low bytes.
        let low = S::splat32(unsafe { left.add(r).cast::<u32>().add(quad).read() });
        for v in 0..tile_width::<S>(R) {
            sums[r][v] = sums[r][v].dot8(low, weights[v]);
        }
    }
}

/// Multiplies `R` rows by a group of weights that are stored as bytes, and prefetches as many from `ahead` on.
///
/// # Safety
/// `left` must have `R` rows of `inputs`, at most [`Simd::WIDE_TILE_ROWS`], and `right` their weights.
#[inline(always)]
pub unsafe fn multiply_group<S: Simd, const R: usize>(
    left: *const ByteRow,
    right: *const u8,
    inputs: usize,
    ahead: *const u8,
) -> Tile<S, R> {
    let (mut sums, mut ahead) = ([[S::zero(); 2]; R], Prefetch { next: ahead, stride: VECTOR_BYTES }.shared_by(2));
    // SAFETY: the caller's.
    unsafe {
        for round in 0..inputs / ROUND_INPUTS {
            multiply::<S, R>(&mut sums, left, right, round, &mut ahead);
        }
        add_outliers(sums, left, right)
    }
}

/// Completes the sums of the low bytes of `R` rows.
///
/// # Safety
/// `left` must have `R` rows, and `right` both vectors for each of their quads.
#[inline(always)]
pub unsafe fn add_outliers<S: Simd, const R: usize>(
    mut sums: Tile<S, R>,
    left: *const ByteRow,
    right: *const u8,
) -> Tile<S, R> {
    each_row!(ROW < R => {
        // SAFETY: the caller's.
        let high_sums = unsafe { (*left.add(ROW)).high_sums::<S>(right, 2) };
        let row = &mut sums.as_mut_slice()[ROW];
        *row = [row[0].add32(high_sums[0]), row[1].add32(high_sums[1])];
    });
    sums
}
