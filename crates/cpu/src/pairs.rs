//! Winograd's inner product, which trades multiplications for additions.
//!
//! `a0·b0 + a1·b1 = (a0 + b1)·(a1 + b0) - a0·a1 - b0·b1`, and the last two terms each belong to one operand alone. A
//! core with four vector pipes, of which two multiply, is fullest when two rows in three go this way. Integer sums are
//! exact, so the bits are those of the plain product.

use crate::product::{Int16, Prefetch, Product, Tile};
use crate::simd::{Simd, VECTOR_BYTES, prefetch};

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

/// The sums of `R` rows over an even number of `steps`, advancing both of `ahead` at each.
///
/// # Safety
/// `left` must hold `R` rows of `steps` lanes, and `right` two vectors for each step.
#[inline(always)]
pub unsafe fn multiply<S: Simd, const R: usize>(
    (left, left_terms): (*const u8, &[u32]),
    (right, right_terms): (*const u8, [S; 2]),
    steps: usize,
    ahead: &mut [Prefetch; 2],
) -> Tile<S, R> {
    let is_plain = |row: usize| row % 3 == 1;
    let mut sums = [[S::zero(); 2]; R];
    for r in 0..R {
        for v in 0..2 {
            sums[r][v] = if is_plain(r) { S::zero() } else { right_terms[v].add32(S::splat32(left_terms[r])) };
        }
    }
    for pair in 0..steps / 2 {
        let mut b = [[S::zero(); 2]; 2];
        for step in 0..2 {
            for v in 0..2 {
                ahead[v].advance();
                // SAFETY: the caller's.
                b[v][step] = unsafe { S::load(right.add((2 * pair + step) * STEP_BYTES + v * VECTOR_BYTES)) };
            }
        }
        // The next tile's rows follow these. With many inputs they are far from the core, and too strided to be foreseen.
        for half in 0..2 {
            prefetch(left.wrapping_add(R * Int16::ROW_BYTES + (2 * pair + half) * 4 * R));
        }
        // LLVM does not unroll a loop this long by itself, and would keep the sums in memory.
        macro_rules! rows {
            ($($r:literal)*) => {$(
                if let Some([first, second]) = sums.get_mut($r) {
                    let lanes = left.wrapping_add(pair * 8 + Int16::ROW_BYTES.wrapping_mul($r)).cast::<u32>();
                    // SAFETY: the caller's.
                    let a = unsafe { [S::splat32(lanes.read()), S::splat32(lanes.add(1).read())] };
                    if is_plain($r) {
                        (*first, *second) = (first.dot16(a[0], b[0][0]), second.dot16(a[0], b[1][0]));
                        (*first, *second) = (first.dot16(a[1], b[0][1]), second.dot16(a[1], b[1][1]));
                    } else {
                        (*first, *second) = (first.crossed_dot16(a, b[0]), second.crossed_dot16(a, b[1]));
                    }
                }
            )*};
        }
        const { assert!(R <= 12) };
        rows!(0 1 2 3 4 5 6 7 8 9 10 11);
    }
    sums
}
