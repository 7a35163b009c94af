//! The gradients of the element-wise kernels.

use std::f32::consts::LOG2_E;

use bytemuck::cast_slice_mut;
use tokenmill_backend::{Activation, Input, Norm};

use crate::memory::Line;
use crate::rows::{gate, inverse_rms, normalize, sigmoid_cubic, squared_length, sum_of_squares, times_sigmoid};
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

/// Turns `gradient` from that of [`tokenmill_backend::Backend::normalize`]'s result into that of its `input`.
pub fn group_norm_gradient(input: &Rows, norm: &Norm<Cpu>, group: usize, gradient: &mut Rows, machine: &Machine) {
    assert_eq!((gradient.len(), gradient.width()), (input.len(), input.width()));
    machine.update_rows(gradient, 4, &|row, lines| {
        with_simd!(machine.isa, S => {
            for (line, weight) in lines.iter_mut().zip(&norm.weight.lines) {
                S::read(&line.0).mul(S::read(&weight.0)).write(&mut line.0);
            }
            for (values, gradient) in input.values(row).chunks(group).zip(cast_slice_mut(lines).chunks_mut(group)) {
                through_rms::<S>(values, group, norm.eps, gradient);
            }
        });
    });
}

/// Turns `gradient` from that of `values / sqrt(sum of squares / len + eps)` into that of `values`.
#[inline(always)]
pub(super) fn through_rms<S: Simd>(values: &[f32], len: usize, eps: f32, gradient: &mut [f32]) {
    let factor = inverse_rms(squared_length::<S>(values), len, eps);
    let along = dot::<S>(values, gradient) * factor / len as f32;
    for (gradient, value) in gradient.iter_mut().zip(values) {
        *gradient = (*gradient - value * factor * along) * factor;
    }
}

#[inline(always)]
pub(super) fn dot<S: Simd>(left: &[f32], right: &[f32]) -> f32 {
    assert_eq!(left.len(), right.len());
    let (left, left_tail) = left.as_chunks();
    let (right, right_tail) = right.as_chunks();
    let mut sum = S::zero();
    for (left, right) in left.iter().zip(right) {
        sum = S::read(left).fma(S::read(right), sum);
    }
    left_tail.iter().zip(right_tail).fold(sum.sum(), |sum, (left, right)| sum + left * right)
}

/// Replaces `gate` and `up` with their gradients, given that of what [`Input::Gated`] makes of them.
pub fn gate_gradient(gate: &mut Rows, up: &mut Rows, activation: Activation, d_output: &Rows, machine: &Machine) {
    const TASK_ROWS: usize = 8;
    if gate.width() < up.width() {
        return row_gate_gradient(gate, up, activation, d_output, machine);
    }
    let task_lines = TASK_ROWS * gate.stride();
    let both = gate.lines_mut().chunks_mut(task_lines).zip(up.lines_mut().chunks_mut(task_lines));
    let mut tasks: Vec<_> = both.zip(d_output.lines().chunks(task_lines)).collect();
    machine.pool.for_each(&mut tasks, |_, ((gate, up), d_output)| {
        with_simd!(machine.isa, S => for ((gate, up), d) in gate.iter_mut().zip(up.iter_mut()).zip(*d_output) {
            let [d_gate, d_up] = through_gate(S::read(&gate.0), S::read(&up.0), activation, S::read(&d.0));
            d_gate.write(&mut gate.0);
            d_up.write(&mut up.0);
        })
    });
}

/// The same for a gate of one column.
fn row_gate_gradient(gate: &mut Rows, up: &mut Rows, activation: Activation, d_output: &Rows, machine: &Machine) {
    assert!(gate.width() == 1 && activation == Activation::Sigmoid);
    let mut tasks = Vec::from_iter(gate.iter_mut().zip(up.iter_mut()));
    machine.pool.for_each(&mut tasks, |row, (gate, up)| {
        let weight = 1.0 / (1.0 + (-gate[0]).exp());
        with_simd!(machine.isa, S => {
            gate[0] = dot::<S>(up, d_output.values(row)) * weight * (1.0 - weight);
            for (up, d) in up.iter_mut().zip(d_output.values(row)) {
                *up = d * weight;
            }
        });
    });
}

/// The gradients of `gate` and `up`, where `d` is that of their gated product.
#[inline(always)]
fn through_gate<S: Simd>(gate: S, up: S, activation: Activation, d: S) -> [S; 2] {
    let one = S::splat(1.0);
    match activation {
        Activation::Silu | Activation::GeluTanh => {
            let [value, slope] = swish(gate, sigmoid_cubic(activation));
            [d.mul(up).mul(slope), d.mul(value)]
        }
        Activation::Sigmoid => {
            let value = times_sigmoid(one, gate, 1.0);
            [d.mul(up).mul(value.mul(one.sub(value))), d.mul(value)]
        }
        Activation::ClampedSwiglu { alpha, limit } => {
            let [value, slope] = swish(S::splat(limit).min(gate), (alpha, 0.0));
            let factor = S::splat(-limit).max(S::splat(limit).min(up)).add(one);
            [d.mul(factor).mul(slope).and(at_most(gate, limit)), d.mul(value).and(at_most(up.abs(), limit))]
        }
        Activation::Relu | Activation::Identity => unreachable!("training refuses blocks with this activation"),
    }
}

/// `x * sigmoid(a*x + b*x^3)`, and its slope.
#[inline(always)]
pub(super) fn swish<S: Simd>(x: S, (a, b): (f32, f32)) -> [S; 2] {
    let one = S::splat(1.0);
    let exponent = x.mul(x).fma(S::splat(-b * LOG2_E), S::splat(-a * LOG2_E)).mul(x);
    let sigmoid = one.div(one.add(exponent.exp2()));
    let inner_slope = x.mul(x).fma(S::splat(3.0 * b), S::splat(a));
    [x.mul(sigmoid), x.mul(sigmoid).mul(one.sub(sigmoid)).fma(inner_slope, sigmoid)]
}

/// All bits of the lanes that do not exceed `limit`, and none of the others.
#[inline(always)]
fn at_most<S: Simd>(x: S, limit: f32) -> S {
    S::splat(limit).sub(x).shr32(31).add32(S::splat32(u32::MAX))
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
