//! Winograd's inner product, which trades multiplications for additions.
//!
//! `a0·b0 + a1·b1 = (a0 + b1)·(a1 + b0) - a0·a1 - b0·b1`, and the last two terms each belong to one operand alone. A
//! core with four vector pipes, of which two multiply, is fullest when two rows in three go this way, or all of them if
//! it cannot multiply and add at once. Integer sums are exact, so the bits are those of the plain product.

use crate::product::{Int16, Prefetch, Product, Tile, each_row};
use crate::simd::{Simd, VECTOR_BYTES};

/// Elements within these add without overflow. Activations get most of the range, since they have the outliers.
pub const MAX_INPUT: f32 = 23_551.0;
pub const MAX_WEIGHT: f32 = 9_215.0;
/// Fewer rows do not repay [`right_terms`].
pub const MIN_ROWS: usize = 13;
const STEP_BYTES: usize = 2 * VECTOR_BYTES;

/// Minus the sum of `a0·a1` over a row of the left operand.
#[inline(always)]
pub fn left_term(row: &[i16]) -> u32 {
    let product = |a: i16, b: i16| i32::from(a) * i32::from(b);
    let pair = |&[a, b, c, d]: &[i16; 4]| product(a, c).wrapping_add(product(b, d));
    row.as_chunks().0.iter().map(pair).fold(0, i32::wrapping_sub) as u32
}

/// Minus the sum of `b0·b1` for each output of the right operand.
///
/// # Safety
/// `right` must hold two vectors for each of `steps`, a multiple of 8.
#[inline(always)]
pub unsafe fn right_terms<S: Simd>(right: *const u8, steps: usize) -> [S; 2] {
    // Several sums for each vector, so that none waits for the last multiplication.
    let mut sums = [[S::zero(); 2]; 4];
    for first in (0..steps).step_by(8) {
        for (pair, sums) in sums.iter_mut().enumerate() {
            for v in 0..2 {
                let at = right.wrapping_add((first + 2 * pair) * STEP_BYTES + v * VECTOR_BYTES);
                // SAFETY: the caller's.
                sums[v] = unsafe { sums[v].dot16(S::load(at), S::load(at.add(STEP_BYTES))) };
            }
        }
    }
    let mut terms = [S::zero(); 2];
    for v in 0..2 {
        let sum = sums[0][v].add32(sums[1][v]).add32(sums[2][v].add32(sums[3][v]));
        terms[v] = sum.xor(S::splat32(u32::MAX)).add32(S::splat32(1));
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
    if tile_width::<S>() == 1 { 4 } else { 1 }
}

/// Adds `steps` steps, a multiple of 4, to the first [`tile_width`] vectors of each row of `sums`.
///
/// # Safety
/// `left` must hold `R` rows of `steps` lanes, and `right` as many vectors every `2 * VECTOR_BYTES`.
#[inline(always)]
pub unsafe fn accumulate<S: Simd, const R: usize>(
    sums: &mut Tile<S, R>,
    (mut left, mut right): (*const u8, *const u8),
    steps: usize,
    ahead: &mut [Prefetch],
) {
    let (width, round) = (tile_width::<S>(), steps_per_fetch::<S>().max(2));
    for _ in 0..steps / round {
        for _ in 0..round / steps_per_fetch::<S>() {
            ahead.iter_mut().for_each(Prefetch::advance);
        }
        for _ in 0..round / 2 {
            let mut b = [[S::zero(); 2]; 2];
            for v in 0..width {
                let at = right.wrapping_add(v * VECTOR_BYTES);
                // SAFETY: the caller's.
                b[v] = unsafe { [S::load(at), S::load(at.add(STEP_BYTES))] };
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
            (left, right) = (left.wrapping_add(8), right.wrapping_add(2 * STEP_BYTES));
        }
    }
}
