//! A query's result over some tiles of keys, and the merging of such results.
//!
//! It is one line for each 16 dimensions of the weighted values, a line of weights still to be summed, and a line with
//! its [`EXPONENT`] and [`STEP`]. Exponents are whole numbers, so bringing two results to one exponent is exact.

use bytemuck::cast_slice_mut;

use crate::memory::Line;
use crate::simd::{LANES, Simd};

/// Weights are `2^(score - exponent)`.
pub const EXPONENT: usize = 0;
/// The value of one unit of the weighted values.
pub const STEP: usize = 1;

pub fn partial_lines(dimensions: usize) -> usize {
    dimensions / LANES + 2
}

/// Makes `state` the result of no keys.
#[inline(always)]
pub fn clear(state: &mut [Line]) {
    state.fill(Line::default());
    state[state.len() - 1].0[EXPONENT] = f32::MIN;
}

/// Adds the next tile's partial result to `state`.
#[inline(always)]
pub fn merge<S: Simd>(partial: &[Line], state: &mut [Line]) {
    let ([values @ .., weights, own], [sums @ .., total, merged]) = (partial, state) else {
        unreachable!("a partial result has at least two lines")
    };
    let (own_exponent, old_exponent) = (S::splat(own.0[EXPONENT]), S::splat(merged.0[EXPONENT]));
    let exponent = own_exponent.max(old_exponent);
    let (old, new) = (power_of_two(old_exponent.sub(exponent)), power_of_two(own_exponent.sub(exponent)));
    exponent.write(&mut merged.0);
    S::read(&weights.0).fma(new, S::read(&total.0).mul(old)).write(&mut total.0);
    let unit = new.mul(S::splat(own.0[STEP]));
    for (values, sum) in values.iter().zip(sums) {
        S::read(&values.0).fma(unit, S::read(&sum.0).mul(old)).write(&mut sum.0);
    }
}

/// For whole exponents up to zero. It is zero from -127 down, and for NaN.
#[inline(always)]
fn power_of_two<S: Simd>(exponent: S) -> S {
    // Adding this leaves the biased exponent in the low bits.
    exponent.max(S::splat(-127.0)).add(S::splat(12_582_912.0 + 127.0)).shl32(23)
}

/// Writes the weighted mean of the values, times `scale`.
#[inline(always)]
pub fn finish<S: Simd>(state: &mut [Line], scale: f32, out: &mut [f32]) {
    let [sums @ .., total, _] = state else { unreachable!("a partial result has at least two lines") };
    let factor = scale / S::read(&total.0).sum();
    out.iter_mut().zip(cast_slice_mut::<_, f32>(sums)).for_each(|(out, sum)| *out = *sum * factor);
}

/// Adds a key that has no value, and this base-2 score.
#[inline(always)]
pub fn add_sink(state: &mut [Line], score: f32) {
    let [.., total, merged] = state else { unreachable!("a partial result has at least two lines") };
    total.0[0] += (score - merged.0[EXPONENT]).exp2();
}
