//! The gradient of a causal convolution's input.

use std::ops::Range;

use tokenmill_backend::Convolution;

use super::is_continued;
use crate::backward::rows::swish;
use crate::memory::Line;
use crate::simd::{LANES, Simd, with_simd};
use crate::{Cache, Cpu, Machine, Plan, Rows};

#[derive(Default)]
pub struct ConvolutionGradient {
    /// The inputs just before the step.
    history: Rows,
    /// The gradients of the sums just after it.
    following: Rows,
}

impl ConvolutionGradient {
    /// Replaces `input` with its gradient, and uses up `d_output`.
    pub fn backward(
        &mut self,
        layer: &Convolution<Cpu>,
        (plan, cache): (&Plan, &mut Cache),
        input: &mut Rows,
        d_output: &mut Rows,
        machine: &Machine,
    ) {
        assert_eq!((d_output.len(), d_output.width()), (input.len(), input.width()));
        let Self { history, following } = self;
        let states = cache.states(plan);
        let reach = layer.taps.len() - 1;
        let chunk_of = |row: usize| &states.chunks[states.chunks.partition_point(|chunk| chunk.rows.end <= row)].rows;
        states.load(&states.chunks[0], layer.offset / LANES, history.reshape(reach, input.width()));
        if !is_continued(&states) {
            following.clear(reach, input.width());
        }

        if layer.silu {
            machine.update_rows(d_output, layer.taps.len(), &|row, gradient| {
                let tapped = |tap: usize| match (row - chunk_of(row).start + tap).checked_sub(reach) {
                    Some(_) => input.row(row + tap - reach),
                    None => history.row(row - chunk_of(row).start + tap),
                };
                let tapped = Vec::from_iter((0..=reach).map(tapped));
                with_simd!(machine.isa, S => through_silu::<S>(layer, &tapped, gradient));
            });
        }

        let d_sums = &*d_output;
        let d_sum = |chunk: &Range<usize>, row: usize| match row.checked_sub(chunk.end) {
            Some(beyond) => following.row(beyond),
            None => d_sums.row(row),
        };
        machine.update_rows(input, layer.taps.len(), &|row, d_input| {
            d_input.fill(Line::default());
            for (tap, weights) in layer.taps.iter().enumerate() {
                let terms = d_sum(chunk_of(row), row + reach - tap).iter().zip(&weights.lines);
                with_simd!(machine.isa, S => for ((d, weight), sum) in terms.zip(&mut *d_input) {
                    S::read(&d.0).fma(S::read(&weight.0), S::read(&sum.0)).write(&mut sum.0);
                });
            }
        });
        machine.update_rows(history, 1, &|row, kept| kept.copy_from_slice(d_sum(chunk_of(0), row)));
        std::mem::swap(history, following);
    }
}

/// Turns the gradient of a row's result into that of its sum. `tapped` is what each tap meets.
#[inline(always)]
fn through_silu<S: Simd>(layer: &Convolution<Cpu>, tapped: &[&[Line]], gradient: &mut [Line]) {
    for (line, gradient) in gradient.iter_mut().enumerate() {
        let mut sum = match &layer.bias {
            Some(bias) => S::read(&bias.lines[line].0),
            None => S::zero(),
        };
        for (row, weights) in tapped.iter().zip(&layer.taps) {
            sum = S::read(&row[line].0).fma(S::read(&weights.lines[line].0), sum);
        }
        let [_, slope] = swish(sum, (1.0, 0.0));
        S::read(&gradient.0).mul(slope).write(&mut gradient.0);
    }
}
