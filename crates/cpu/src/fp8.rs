//! FP8 E4M3 values in a byte that widens to `i16` with integer operations alone.
//!
//! The high nibble holds the sign and three bits of a normalised two's-complement mantissa. The low nibble counts
//! halvings, and 15 of them is zero. A power of two brings a group's largest value to the top, and every value within
//! 2^10 of it is then exact.

use crate::simd::Simd;

/// The largest magnitude that a byte widens to.
pub const MAX_WIDENED: f32 = 15_360.0;
const ZERO: u8 = 15;

/// The byte that widens to `value`, which has at most four significant bits and is within [`MAX_WIDENED`].
#[inline]
pub fn encode(value: f32) -> u8 {
    let bits = value.to_bits();
    let (negative, mantissa) = (bits >> 31 == 1, (bits >> 20) as u8 & 7);
    // In two's complement, -8 normalises to half of -16.
    let halvings = 140 - (bits >> 23 & 0xFF) + u32::from(negative && mantissa == 0);
    let top = if negative { 8 | (mantissa.wrapping_neg() & 7) } else { mantissa };
    if halvings >= 15 { ZERO } else { top << 4 | halvings as u8 }
}

/// Widens the high byte of each 16-bit lane.
#[inline(always)]
pub fn widen<S: Simd>(lanes: S) -> S {
    let mantissa = lanes.sar16(1).and(S::splat16(0xF800)).xor(S::splat16(0x4000));
    mantissa.scale16(lanes.sar16(8).and(S::splat16(15)).halvings16())
}

/// The nearest E4M3 value, ties to even, saturating.
#[inline]
pub fn round(value: f32) -> f32 {
    let value = value.clamp(-448.0, 448.0);
    let spacing = power_of_two_below(value.abs().max(1.0 / 64.0)) / 8.0;
    (value / spacing).round_ties_even() * spacing
}

#[inline]
fn power_of_two_below(value: f32) -> f32 {
    f32::from_bits(value.to_bits() & 0x7F80_0000)
}

/// The smallest power of two that is at least `step`.
#[inline]
pub fn power_of_two_step(step: f32) -> f32 {
    let below = power_of_two_below(step);
    if below == step { step } else { 2.0 * below }
}

#[cfg(test)]
mod tests {
    use tokenmill_backend::decode_fp8;

    use super::*;
    use crate::Isa;
    use crate::simd::with_simd;

    fn finite_values() -> impl Iterator<Item = f32> {
        (0..=255).map(decode_fp8).filter(|value| value.is_finite())
    }

    #[test]
    fn every_value_widens_to_its_integer() {
        for isa in Isa::available() {
            for value in finite_values().map(|value| value * 32.0) {
                let mut lanes = [0.0; 16];
                with_simd!(isa, S => widen(S::splat16(u16::from(encode(value)) << 8 | 0xA5)).write(&mut lanes));
                let widened = f32::from(lanes[9].to_bits() as i16);
                let allowed = if value.abs() >= 8.0 { 0.0 } else { 0.5 };
                assert!((widened - value).abs() <= allowed, "{isa}: {value} became {widened}");
            }
        }
    }

    #[test]
    fn rounding_finds_the_nearest_value() {
        let mut rng = fastrand::Rng::with_seed(1);
        for _ in 0..2000 {
            let value = (rng.f32() - 0.5) * 2f32.powi(rng.i32(-11..12));
            let nearest = finite_values().map(|other| (other - value).abs()).fold(f32::MAX, f32::min);
            assert_eq!((round(value) - value).abs(), nearest);
        }
        assert_eq!([round(17.0), round(19.0)], [16.0, 20.0]);
    }
}
