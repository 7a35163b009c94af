//! bf16 weights in 12 bits each, which is a quarter less to read for every token.
//!
//! In units of a power of two, a bf16 weight is a signed 9-bit mantissa shifted left by at most 6. That is exact for
//! all but the smallest weights of a group, which round to a whole unit as they would in plain int16.
//!
//! Three words hold four steps. Each half of a word has a mantissa in its top nine bits and in its low three how far to
//! shift those right. The four bits between them give, over the three words, the fourth step's mantissa and shift.

use bytemuck::{cast_slice, cast_slice_mut};

use super::WORD_BYTES;
use crate::fp8::power_of_two_step;
use crate::memory::Line;
use crate::pairs::MAX_WEIGHT;
use crate::product::{GROUP, finest_step};
use crate::simd::{Simd, VECTOR_BYTES};

pub const BITS: usize = 12;
const _: () = assert!(MAX_WEIGHT < (1 << 14) as f32, "no right shift is 0");

/// Writes a group's codes, and returns the value of one unit: NaN if a weight is not finite.
#[inline(always)]
pub fn pack<S: Simd>(values: &[Line], words: &mut [u32]) -> f32 {
    let finest = finest_step::<S>(values, MAX_WEIGHT);
    if finest.is_nan() {
        return finest;
    }
    let step = power_of_two_step(finest);
    let (inverse, values) = (1.0 / step, cast_slice::<_, f32>(values));
    let mut pairs = [0u32; GROUP / 2];
    for (half, value) in cast_slice_mut::<_, u16>(&mut pairs).iter_mut().zip(values) {
        let units = value * inverse;
        let shift = (units.to_bits() >> 23 & 0xFF).saturating_sub(127 + 7);
        // Adding this rounds to a whole number, and leaves that in the low bits.
        let mantissa = (units * f32::from_bits((127 - shift) << 23) + 12_582_912.0).to_bits();
        *half = (mantissa << 7 | (7 - shift)) as u16;
    }
    const SPARE: u32 = 0x0078_0078;
    for (words, &[first, second, third, fourth]) in words.as_chunks_mut().0.iter_mut().zip(pairs.as_chunks().0) {
        // What `widen` gets from the other bits of the three words cancels out, which spares it their masks.
        let fourth = fourth ^ (((first << 9 & 0xFE00_FE00) ^ (second << 5) ^ (third << 1)) & 0xFF80_FF80);
        let last_bits = fourth >> 1 & 0x0040_0040 | fourth << 3 & 0x0038_0038;
        *words = [first | fourth >> 9 & SPARE, second | fourth >> 5 & SPARE, third | last_bits];
    }
    step
}

/// The values of one of the steps that start at `words`.
///
/// # Safety
/// The three words around that step must be readable.
#[inline(always)]
pub unsafe fn widen<S: Simd>(words: *const u8, step: usize) -> S {
    let words = words.wrapping_add(step / 4 * 3 * WORD_BYTES);
    // SAFETY: the caller's.
    let word = unsafe { [S::load(words), S::load(words.add(WORD_BYTES)), S::load(words.add(2 * WORD_BYTES))] };
    let (mantissa, shift) = match step % 4 {
        3 => (word[0].shl16(9).xor(word[1].shl16(5)).xor(word[2].shl16(1)), word[2].sar16(3)),
        own => (word[own], word[own]),
    };
    mantissa.shifted_top16(shift)
}

/// Widens `steps`, a multiple of 4, into `to`, and returns their [`right_terms`](crate::pairs::right_terms).
///
/// # Safety
/// `words` must have those steps, and `to` room for them.
#[inline(always)]
pub unsafe fn widen_with_terms<S: Simd>(words: *const u8, steps: usize, to: *mut u8) -> [S; 2] {
    let mut sums = [S::zero(); 2];
    for quad in 0..steps / 4 {
        for v in 0..2 {
            let from = words.wrapping_add(quad * 3 * WORD_BYTES + v * VECTOR_BYTES);
            let to = to.wrapping_add(quad * 4 * WORD_BYTES + v * VECTOR_BYTES);
            for step in [0, 2] {
                // SAFETY: the caller's.
                unsafe {
                    let pair: [S; 2] = [widen(from, step), widen(from, step + 1)];
                    pair[0].store(to.add(step * WORD_BYTES));
                    pair[1].store(to.add((step + 1) * WORD_BYTES));
                    sums[v] = sums[v].dot16(pair[0], pair[1]);
                }
            }
        }
    }
    [S::zero().sub32(sums[0]), S::zero().sub32(sums[1])]
}
