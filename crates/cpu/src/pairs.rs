//! Winograd's inner product, which trades multiplications for additions.
//!
//! `a0·b0 + a1·b1 = (a0 + b1)·(a1 + b0) - a0·a1 - b0·b1`, and the last two terms each belong to one operand alone. A
//! core with four vector pipes, of which two multiply, is fullest when two rows in three go this way, or all of them if
//! it cannot multiply and add at once. Integer sums are exact, so the bits are those of the plain product.

use crate::memory::Line;
use crate::product::{Int16, Prefetch, Product, Tile, each_row};
use crate::simd::{LANES, Simd};

/// Elements within these add without overflow. Activations get most of the range, since they have the outliers.
pub const MAX_INPUT: f32 = 23_551.0;
pub const MAX_WEIGHT: f32 = 9_215.0;
/// Fewer rows do not repay [`right_terms`].
pub const MIN_ROWS: usize = 13;

/// Minus the sum of `a0·a1` over a row of the left operand, whose lines hold `i16`.
#[inline(always)]
pub fn left_term<S: Simd>(row: &[Line]) -> u32 {
    let swap = S::splat128([4, 5, 6, 7, 0, 1, 2, 3, 12, 13, 14, 15, 8, 9, 10, 11]);
    let mut sums = S::zero();
    for line in row {
        let steps = S::read(&line.0);
        sums = sums.add32(steps.mul_add16(steps.shuffle8(swap)));
    }
    let mut lanes = [0.0; LANES];
    sums.write(&mut lanes);
    // Both lanes of a pair hold its product, so only the lower half of each `u64` counts.
    bytemuck::cast::<_, [u64; LANES / 2]>(lanes).into_iter().fold(0, u64::wrapping_sub) as u32
}

/// Minus the sum of `b0·b1` for each output of the right operand.
///
/// # Safety
/// Each of `right` must have a vector every `stride` bytes for `steps`, a multiple of 8.
#[inline(always)]
pub unsafe fn right_terms<S: Simd>(right: [*const u8; 2], stride: usize, steps: usize) -> [S; 2] {
    // A fused multiply-add waits for the one before, so it gets several sums. With plain AVX2 those would only spill.
    let chains = if S::PAIRS_EVERY_ROW { 1 } else { 4 };
    let mut sums = [[S::zero(); 2]; 4];
    for first in (0..steps).step_by(8) {
        for pair in 0..4 {
            let sums = &mut sums[pair % chains];
            for v in 0..2 {
                let at = right[v].wrapping_add((first + 2 * pair) * stride);
                // SAFETY: the caller's.
                sums[v] = unsafe { sums[v].dot16(S::load(at), S::load(at.add(stride))) };
            }
        }
    }
    let mut terms = [S::zero(); 2];
    for v in 0..2 {
        terms[v] = S::zero().sub32(sums[0][v].add32(sums[1][v]).add32(sums[2][v].add32(sums[3][v])));
    }
    terms
}

/// How many of a tile's two vectors fit in registers at once.
#[inline(always)]
pub fn tile_width<S: Simd>() -> usize {
    crate::product::tile_width::<S>(S::PAIRED_ROWS)
}

/// What the sums of `R` rows start from, in the first [`tile_width`] vectors.
#[inline(always)]
pub fn start<S: Simd, const R: usize>(left_terms: &[u32], right_terms: [S; 2]) -> Tile<S, R> {
    let mut sums = [[S::zero(); 2]; R];
    for r in 0..R {
        for v in 0..tile_width::<S>() {
            sums[r][v] = if is_plain::<S>(r) { S::zero() } else { right_terms[v].add32(S::splat32(left_terms[r])) };
        }
    }
    sums
}

#[inline(always)]
fn is_plain<S: Simd>(row: usize) -> bool {
    !S::PAIRS_EVERY_ROW && row % 3 == 1
}

/// How many steps pass between two advances of a walker. Narrow tiles have no instructions to spare.
#[inline(always)]
pub fn steps_per_fetch<S: Simd>() -> usize {
    if tile_width::<S>() == 1 { 4 } else { 2 }
}

/// Adds `steps` steps, a multiple of 4, to the first [`tile_width`] vectors of each row of `sums`.
///
/// # Safety
/// `left` must hold `R` rows of `steps` lanes, and each of `right` as many vectors, `right_stride` bytes apart.
#[inline(always)]
pub unsafe fn accumulate<S: Simd, const R: usize>(
    sums: &mut Tile<S, R>,
    mut left: *const u8,
    mut right: [*const u8; 2],
    right_stride: usize,
    steps: usize,
    ahead: &mut [Prefetch],
) {
    let (width, round) = (tile_width::<S>(), steps_per_fetch::<S>());
    for _ in 0..steps / round {
        ahead.iter_mut().for_each(Prefetch::advance);
        for _ in 0..round / 2 {
            let mut b = [[S::zero(); 2]; 2];
            for v in 0..width {
                // SAFETY: the caller's.
                b[v] = unsafe { [S::load(right[v]), S::load(right[v].add(right_stride))] };
                right[v] = right[v].wrapping_add(2 * right_stride);
            }
            each_row!(ROW < R => for v in 0..width {
                let row = &mut sums.as_mut_slice()[ROW];
                const AT: usize = ROW * Int16::ROW_BYTES;
                // SAFETY: the caller's.
                row[v] = unsafe {
                    if is_plain::<S>(ROW) {
                        row[v].lane_dot16::<AT>(left, b[v][0]).lane_dot16::<{ AT + 4 }>(left, b[v][1])
                    } else {
                        row[v].crossed_dot16::<AT>(left, b[v])
                    }
                };
            });
            left = left.wrapping_add(8);
        }
    }
}
