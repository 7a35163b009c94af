//! The row functions that encoders add: layer normalisation, GELU and rotation.

use bytemuck::cast_slice_mut;
use tokenmill_backend::{Activation, EncoderInput, LayerNorm};

use crate::Cpu;
use crate::matrix::RowSource;
use crate::memory::Line;
use crate::product::GROUP;
use crate::rows::{gated, sum_of_squares};
use crate::simd::Simd;

impl RowSource for EncoderInput<'_, Cpu> {
    /// What that would cost encoders in accuracy is not known.
    const MAY_NARROW: bool = false;

    fn shape(&self) -> (usize, usize) {
        let (Self::Plain(rows) | Self::Normed(rows, _) | Self::Gelu(rows) | Self::GeluTanh(rows)) = self;
        (rows.len(), rows.width())
    }

    #[inline(always)]
    fn prefetch(&self, row: usize, group: usize) {
        let (Self::Plain(rows) | Self::Normed(rows, _) | Self::Gelu(rows) | Self::GeluTanh(rows)) = self;
        rows.prefetch(row, group * GROUP..(group + 1) * GROUP);
    }

    #[inline(always)]
    fn compute<'a, S: Simd>(&'a self, row: usize, scratch: &'a mut [Line]) -> &'a [Line] {
        match *self {
            Self::Plain(rows) => return rows.row(row),
            Self::Normed(rows, norm) => {
                scratch.copy_from_slice(rows.row(row));
                layer_norm::<S>(scratch, norm);
            }
            Self::Gelu(rows) => {
                for (line, out) in rows.row(row).iter().zip(&mut *scratch) {
                    gelu(S::read(&line.0)).write(&mut out.0);
                }
            }
            Self::GeluTanh(rows) => {
                for (line, out) in rows.row(row).iter().zip(&mut *scratch) {
                    gated(S::read(&line.0), S::splat(1.0), Activation::GeluTanh).write(&mut out.0);
                }
            }
        }
        scratch
    }
}

#[inline(always)]
pub fn layer_norm<S: Simd>(row: &mut [Line], LayerNorm { weight, bias, eps }: &LayerNorm<Cpu>) {
    assert!(row.len() == weight.lines.len() && weight.len == bias.len);
    let mut sum = S::zero();
    for line in &*row {
        sum = sum.add(S::read(&line.0));
    }
    let mean = S::splat(sum.sum() / weight.len as f32);
    for line in &mut *row {
        S::read(&line.0).sub(mean).write(&mut line.0);
    }
    cast_slice_mut::<_, f32>(row)[weight.len..].fill(0.0);
    let squares = sum_of_squares::<S>(row);
    // An overflow must show as NaN, not as a row of biases.
    let factor = if squares.is_finite() { 1.0 / (squares / weight.len as f32 + eps).sqrt() } else { f32::NAN };
    for ((line, weight), bias) in row.iter_mut().zip(&weight.lines).zip(&bias.lines) {
        S::read(&line.0).mul(S::splat(factor)).fma(S::read(&weight.0), S::read(&bias.0)).write(&mut line.0);
    }
}

#[inline(always)]
pub fn gelu_row<S: Simd>(row: &mut [Line]) {
    for line in row {
        gelu(S::read(&line.0)).write(&mut line.0);
    }
}

/// As [`tokenmill_backend::Backend::rotate`], for one row.
#[inline(always)]
pub fn rotate(row: &mut [f32], rotation: &[f32], group: usize) {
    for (values, rotation) in row.chunks_exact_mut(group).zip(rotation.chunks_exact(group).cycle()) {
        let ((low, high), (cosines, sines)) = (values.split_at_mut(group / 2), rotation.split_at(group / 2));
        for ((x, y), (cos, sin)) in low.iter_mut().zip(high).zip(cosines.iter().zip(sines)) {
            (*x, *y) = (*x * cos - *y * sin, *y * cos + *x * sin);
        }
    }
}

/// `max(x, 0) - |x| Φ(-|x|)`, with a polynomial for the logarithm of Φ. Its error is about 1e-7.
#[inline(always)]
fn gelu<S: Simd>(x: S) -> S {
    let distance = S::splat(6.0).min(x.abs());
    let mut exponent = S::splat(2.798_116_3e-5);
    for coefficient in [-7.228_876e-4, 7.922_362e-3, -0.053_156_14, -0.458_971_02, -1.151_133_8, -1.0] {
        exponent = exponent.fma(distance, S::splat(coefficient));
    }
    S::zero().max(x).sub(distance.mul(exponent.exp2_below_128()))
}
