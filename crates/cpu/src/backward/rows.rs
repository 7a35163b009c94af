//! The gradients of the element-wise kernels.

use std::f32::consts::LOG2_E;

use tokenmill_backend::{Activation, Input, Norm};

use crate::memory::Line;
use crate::rows::{gate, normalize, sigmoid_cubic, sum_of_squares};
use crate::simd::{Isa, LANES, Simd, with_simd};
use crate::{Cpu, Machine, Rows};

/// The values that a linear layer sees, which the forward pass only keeps quantised. `scratch` may receive them.
pub fn evaluate<'a>(input: Input<'a, Cpu>, scratch: &'a mut Rows, machine: &Machine) -> &'a Rows {
    match input {
        Input::Plain(rows) => return rows,
        Input::Normed(rows, norm) => {
            scratch.reshape(rows.len(), rows.width());
            machine.update_rows(scratch, 1, &|row, out| {
                out.copy_from_slice(rows.row(row));
                with_simd!(machine.isa, S => normalize::<S>(out, &norm.weight, norm.eps));
            });
        }
        Input::Gated { gate: gates, up, activation } => {
            scratch.reshape(up.len(), up.width());
            machine.update_rows(scratch, 1, &|row, out| {
                with_simd!(machine.isa, S => gate::<S>([gates, up], row, activation, out));
            });
        }
    }
    scratch
}

/// Adds to `d_input` what flows back from `norm(input)`.
pub fn add_norm_gradient(input: &Rows, norm: &Norm<Cpu>, d_output: &Rows, d_input: &mut Rows, machine: &Machine) {
    assert_eq!((d_input.len(), d_input.width()), (input.len(), input.width()));
    machine.update_rows(d_input, 1, &|row, sum| {
        with_simd!(machine.isa, S => add_row_norm_gradient::<S>(input.row(row), norm, d_output.row(row), sum));
    });
}

#[inline(always)]
pub(super) fn add_row_norm_gradient<S: Simd>(input: &[Line], norm: &Norm<Cpu>, d_output: &[Line], sum: &mut [Line]) {
    let (weights, len) = (&norm.weight.lines, norm.weight.len as f32);
    let factor = S::splat(1.0 / (sum_of_squares::<S>(input) / len + norm.eps).sqrt());
    let mut along = S::zero();
    for ((x, weight), d) in input.iter().zip(weights).zip(d_output) {
        along = S::read(&d.0).mul(S::read(&weight.0)).fma(S::read(&x.0).mul(factor), along);
    }
    // A change along the input itself is normalised away.
    let along = S::splat(-along.sum() / len);
    for (((x, weight), d), sum) in input.iter().zip(weights).zip(d_output).zip(sum) {
        let across = S::read(&x.0).mul(factor).fma(along, S::read(&d.0).mul(S::read(&weight.0)));
        across.fma(factor, S::read(&sum.0)).write(&mut sum.0);
    }
}

/// Replaces `gate` and `up` with their gradients, given that of `activation(gate) * up`.
pub fn gate_gradient(gate: &mut Rows, up: &mut Rows, activation: Activation, d_output: &Rows, machine: &Machine) {
    const TASK_ROWS: usize = 8;
    let ((a, b), task_lines) = (sigmoid_cubic(activation), TASK_ROWS * gate.stride());
    let both = gate.lines_mut().chunks_mut(task_lines).zip(up.lines_mut().chunks_mut(task_lines));
    let mut tasks: Vec<_> = both.zip(d_output.lines().chunks(task_lines)).collect();
    machine.pool.for_each(&mut tasks, |_, ((gate, up), d_output)| {
        with_simd!(machine.isa, S => for ((gate, up), d) in gate.iter_mut().zip(up.iter_mut()).zip(*d_output) {
            let (x, d, one) = (S::read(&gate.0), S::read(&d.0), S::splat(1.0));
            let exponent = x.mul(x).fma(S::splat(-b * LOG2_E), S::splat(-a * LOG2_E)).mul(x);
            let sigmoid = one.div(one.add(exponent.exp2()));
            let inner_slope = x.mul(x).fma(S::splat(3.0 * b), S::splat(a));
            let slope = x.mul(sigmoid).mul(one.sub(sigmoid)).fma(inner_slope, sigmoid);
            d.mul(S::read(&up.0)).mul(slope).write(&mut gate.0);
            d.mul(x.mul(sigmoid)).write(&mut up.0);
        })
    });
}

/// Replaces each logit with `factor * exp(logit - normalizer)`.
pub fn scaled_softmax(isa: Isa, logits: &mut [f32], normalizer: f32, factor: f32) {
    let (whole, rest) = logits.as_chunks_mut();
    let mut last = [normalizer; LANES];
    last[..rest.len()].copy_from_slice(rest);
    with_simd!(isa, S => for lanes in whole.iter_mut().chain([&mut last]) {
        S::read(lanes).sub(S::splat(normalizer)).mul(S::splat(LOG2_E)).exp2().mul(S::splat(factor)).write(lanes);
    });
    rest.copy_from_slice(&last[..rest.len()]);
}
