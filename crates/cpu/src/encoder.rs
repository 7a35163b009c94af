//! The operations that encoders add.

use std::ops::Range;

use bytemuck::cast_slice_mut;
use tokenmill_backend::{AdaptedRows, EncoderBackend, EncoderInput, LayerNorm, Output, Span};

use crate::attention::{self, Memory};
use crate::matrix::RowSource;
use crate::memory::Line;
use crate::rows::{add_scaled, sum_of_squares};
use crate::simd::{Simd, with_simd};
use crate::{Cpu, Rows};

impl EncoderBackend for Cpu {
    type Memory = Memory;

    fn project(&mut self, input: EncoderInput<Self>, outputs: &mut [Output<Self>]) {
        self.input.fill(input, self.precision, &self.machine);
        self.multiply_input(outputs, &AdaptedRows::default());
    }

    fn layer_norm(&mut self, rows: &mut Rows, norm: &LayerNorm<Self>) {
        let isa = self.machine.isa;
        self.machine.update_rows(rows, 1, &|_, row| with_simd!(isa, S => layer_norm::<S>(row, norm)));
    }

    fn gelu(&mut self, rows: &mut Rows) {
        let isa = self.machine.isa;
        self.machine.update_rows(rows, 1, &|_, row| {
            with_simd!(isa, S => for line in row { gelu(S::read(&line.0)).write(&mut line.0) });
        });
    }

    fn add(&mut self, rows: &Rows, sum: &mut Rows) {
        assert_eq!((rows.len(), rows.width()), (sum.len(), sum.width()), "the sum has another shape");
        let isa = self.machine.isa;
        self.machine.update_rows(sum, 1, &|row, sum| with_simd!(isa, S => add_scaled::<S>(rows.row(row), 1.0, sum)));
    }

    fn memorize(&mut self, keys_and_values: [&Rows; 2], sequences: &[Range<usize>], heads: usize, memory: &mut Memory) {
        memory.fill(keys_and_values, sequences, heads, (self.precision, &self.machine));
    }

    fn attend(&mut self, queries: &Rows, spans: &[Span<Self>], scale: f32, out: &mut Rows) {
        attention::attend(queries, spans, scale, (self.precision, &self.machine), out);
    }
}

impl RowSource for EncoderInput<'_, Cpu> {
    fn shape(&self) -> (usize, usize) {
        let (Self::Plain(rows) | Self::Normed(rows, _) | Self::Gelu(rows)) = self;
        (rows.len(), rows.width())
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
        }
        scratch
    }
}

#[inline(always)]
fn layer_norm<S: Simd>(row: &mut [Line], LayerNorm { weight, bias, eps }: &LayerNorm<Cpu>) {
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
