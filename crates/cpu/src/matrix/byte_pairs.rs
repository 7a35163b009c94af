//! Winograd's inner product on bytes, for 4-bit weights on cores with spare adders. See [`crate::pairs`].
//!
//! A weight and an activation must add within a byte, so both are coarser than [`super::narrow`] ones, and the products
//! have bits of their own. Each is stored with a bias that makes one sum of a pair unsigned and the other signed. What a
//! row of zeros and a column of zeros would give is then taken from the sums, which leaves the exact product.

use super::WORD_BYTES;
use super::narrow::{self, ByteRow, QUADS, ROUND_INPUTS};
use crate::pairs::{is_plain, sum_of_even_lanes};
use crate::product::{Prefetch, Tile, each_row};
use crate::simd::{LANES, Simd, VECTOR_BYTES};

/// With fewer, Granite's experts came to the limit on KL divergence.
pub const MIN_INPUTS: usize = 2048;
/// Activations get the smaller share of the byte, since their outliers have a second one.
pub const MAX_LOW: u8 = 48;
/// Added to each weight, which is smaller in magnitude.
pub const WEIGHT_BIAS: u8 = 128 - MAX_LOW;
pub const MAX_WEIGHT: f32 = (WEIGHT_BIAS - 1) as f32 - narrow::ROUNDING;
/// An outlier's high byte is worth two to this power.
pub const HIGH_SHIFT: u32 = 6;
pub const MAX_INPUT: f32 = (127 << HIGH_SHIFT) as f32;
/// Added to the low bytes of a round's two quads.
const LOW_BIASES: [u8; 2] = [MAX_LOW, WEIGHT_BIAS.wrapping_neg()];

/// Biases a row's low bytes, and returns what its sums lack when it is paired, beyond what they lack when it is plain.
#[inline(always)]
pub fn bias_row<S: Simd>(low: &mut [u32; QUADS]) -> i32 {
    let swap = S::splat128([4, 5, 6, 7, 0, 1, 2, 3, 12, 13, 14, 15, 8, 9, 10, 11]);
    let (biases, zeros) = (
        S::splat128(bytemuck::cast([LOW_BIASES.map(|bias| [bias; 4]); 2])),
        S::splat16(u16::from_ne_bytes([WEIGHT_BIAS; 2])),
    );
    let (mut plain, mut paired) = (S::zero(), S::zero());
    for line in bytemuck::cast_slice_mut::<_, [f32; LANES]>(low) {
        let biased = S::read(line).add8(biases);
        biased.write(line);
        let quads = [biased, biased.shuffle8(swap)];
        plain = plain.dot8(quads[0], zeros).dot8(quads[1], zeros);
        paired = crossed(paired, quads, [zeros; 2]);
    }
    // A plain row of zeros gives this with weights of zero, which `right_terms` has counted. A paired one gives 0.
    let zero = (QUADS * 2) as i32 * i32::from(WEIGHT_BIAS) * (i32::from(MAX_LOW) - i32::from(WEIGHT_BIAS));
    sum_of_even_lanes(plain.sub32(paired)) as i32 - zero
}

/// For a plain row and a paired one: minus what a row of zeros gives with each output.
///
/// # Safety
/// `right` must have both vectors for each quad of `rounds`, a multiple of 4, [`WORD_BYTES`] apart.
#[inline(always)]
pub unsafe fn right_terms<S: Simd>(right: *const u8, rounds: usize) -> [[S; 2]; 2] {
    let zeros =
        [S::splat32(u32::from_ne_bytes([LOW_BIASES[0]; 4])), S::splat32(u32::from_ne_bytes([LOW_BIASES[1]; 4]))];
    // Several sums of each kind, so that none waits for the last multiplication.
    let mut sums = [[[S::zero(); 3]; 2]; 2];
    for first in (0..rounds).step_by(2) {
        for (round, sums) in (first..).zip(&mut sums) {
            for (v, [even, odd, paired]) in sums.iter_mut().enumerate() {
                // SAFETY: the caller's.
                let weights = unsafe { load_round::<S>(right, round, v) };
                *even = even.dot8(zeros[0], weights[0]);
                *odd = odd.dot8(zeros[1], weights[1]);
                *paired = crossed(*paired, zeros, weights);
            }
        }
    }
    let mut terms = [[S::zero(); 2]; 2];
    for sums in sums {
        for (v, [even, odd, paired]) in sums.into_iter().enumerate() {
            terms[0][v] = terms[0][v].sub32(even.add32(odd));
            terms[1][v] = terms[1][v].sub32(paired);
        }
    }
    terms
}

#[inline(always)]
fn crossed<S: Simd>(sum: S, low: [S; 2], weights: [S; 2]) -> S {
    sum.dot8(low[1].add8(weights[0]), low[0].add8(weights[1]))
}

/// # Safety
/// `right` must have this vector for both of the round's quads.
#[inline(always)]
unsafe fn load_round<S: Simd>(right: *const u8, round: usize, vector: usize) -> [S; 2] {
    let first = right.wrapping_add(round * 2 * WORD_BYTES + vector * VECTOR_BYTES);
    // SAFETY: the caller's.
    unsafe { [S::load(first), S::load(first.add(WORD_BYTES))] }
}

/// What the sums of `R` rows start from.
///
/// # Safety
/// `left` must have those rows.
#[inline(always)]
pub unsafe fn start<S: Simd, const R: usize>(left: *const ByteRow, [plain, paired]: &[[S; 2]; 2]) -> Tile<S, R> {
    let mut sums = [*plain; R];
    each_row!(ROW < R => if !is_plain::<S>(ROW) {
        // SAFETY: the caller's.
        let term = S::splat32(unsafe { (*left.add(ROW)).pair_term } as u32);
        sums.as_mut_slice()[ROW] = [paired[0].add32(term), paired[1].add32(term)];
    });
    sums
}

/// As [`narrow::multiply`], for both vectors.
///
/// # Safety
/// As for that.
#[inline(always)]
pub unsafe fn multiply<S: Simd, const R: usize>(
    sums: &mut Tile<S, R>,
    left: *const ByteRow,
    right: *const u8,
    round: usize,
    ahead: &mut [Prefetch; 2],
) {
    ahead.iter_mut().for_each(Prefetch::advance);
    let left = left.wrapping_byte_add(round * ROUND_INPUTS);
    // SAFETY: the caller's.
    let weights = unsafe { [load_round::<S>(right, round, 0), load_round::<S>(right, round, 1)] };
    each_row!(ROW < R => {
        // SAFETY: a row starts with its low bytes.
        let quads = unsafe { left.add(ROW).cast::<[u32; 2]>().read() };
        let low = [S::splat32(quads[0]), S::splat32(quads[1])];
        for (sum, weights) in sums.as_mut_slice()[ROW].iter_mut().zip(weights) {
            *sum = if is_plain::<S>(ROW) {
                sum.dot8(low[0], weights[0]).dot8(low[1], weights[1])
            } else {
                crossed(*sum, low, weights)
            };
        }
    });
}
