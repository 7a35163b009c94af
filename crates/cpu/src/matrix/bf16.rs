//! bf16 weights in 12 bits each, which is a quarter less to read for every token.
//!
//! In units of a power of two, a bf16 weight is a signed 9-bit mantissa shifted left by at most 7. That is exact for
//! all but the smallest weights of a group, which round to a whole unit as they would in plain int16.
//!
//! Three words hold four steps. Each half of a word has a mantissa in its top nine bits and a shift in its low three.
//! The four bits between them are, over the three words, the fourth step's mantissa and shift.

use bytemuck::{cast_slice, cast_slice_mut};

use super::WORD_BYTES;
use crate::fp8::power_of_two_step;
use crate::memory::Line;
use crate::pairs::MAX_WEIGHT;
use crate::product::{GROUP, finest_step};
use crate::simd::Simd;

pub const BITS: usize = 12;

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
        *half = (mantissa << 7 | shift) as u16;
    }
    const SPARE: u32 = 0x0078_0078;
    for (words, &[first, second, third, fourth]) in words.as_chunks_mut().0.iter_mut().zip(pairs.as_chunks().0) {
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
        3 => {
            let top = word[0].shl16(9).and(S::splat16(0xF000)).or(word[1].shl16(5).and(S::splat16(0x0F00)));
            (top.or(word[2].shl16(1).and(S::splat16(0x0080))), word[2].sar16(3))
        }
        own => (word[own], word[own]),
    };
    mantissa.shifted_top16(shift)
}
