//! Activations and the element-wise kernels on them.

use std::f32::consts::LOG2_E;
use std::ops::Range;

use bytemuck::{cast_slice, cast_slice_mut};
use tokenmill_backend::{Activation, Map};

use crate::memory::{Buffer, Line};
use crate::simd::{LANES, Simd, prefetch_all};

/// Rows and vectors are padded with zeros to a multiple of this many values, so kernels have no tails.
pub const PADDING: usize = 2 * LANES;

#[derive(Default)]
pub struct Rows {
    data: Buffer,
    len: usize,
    width: usize,
}

impl Rows {
    /// Gives the rows a shape and returns their memory. The caller writes all of it, padding included.
    pub(crate) fn reshape(&mut self, len: usize, width: usize) -> &mut [Line] {
        (self.len, self.width) = (len, width);
        self.lines_mut()
    }

    pub(crate) fn lines_mut(&mut self) -> &mut [Line] {
        self.data.reserve(self.len * self.stride() * size_of::<Line>())
    }

    /// Gives the rows a shape, and fills them with zeros.
    pub fn clear(&mut self, len: usize, width: usize) {
        self.reshape(len, width).fill(Line::default());
    }

    pub(crate) fn lines(&self) -> &[Line] {
        &self.data.lines()[..self.len * self.stride()]
    }

    /// Each row's values.
    pub fn iter_mut(&mut self) -> impl Iterator<Item = &mut [f32]> {
        let (width, stride) = (self.width, self.stride());
        self.lines_mut().chunks_exact_mut(stride).map(move |row| &mut cast_slice_mut(row)[..width])
    }

    pub fn values_mut(&mut self, index: usize) -> &mut [f32] {
        let (width, stride) = (self.width, self.stride());
        &mut cast_slice_mut(&mut self.lines_mut()[index * stride..])[..width]
    }

    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    pub fn len(&self) -> usize {
        self.len
    }

    pub fn width(&self) -> usize {
        self.width
    }

    /// Lines in a row.
    #[inline(always)]
    pub(crate) fn stride(&self) -> usize {
        padded_lines(self.width)
    }

    #[inline(always)]
    pub(crate) fn row(&self, index: usize) -> &[Line] {
        assert!(index < self.len);
        &self.data.lines()[index * self.stride()..][..self.stride()]
    }

    /// Asks for those of `columns` that the rows have. Any row will do.
    #[inline(always)]
    pub(crate) fn prefetch(&self, row: usize, columns: Range<usize>) {
        let start = self.data.as_ptr().cast::<f32>().wrapping_add(row * self.stride() * LANES + columns.start);
        prefetch_all(start.cast(), columns.end.min(self.width).saturating_sub(columns.start) * size_of::<f32>());
    }

    #[inline(always)]
    pub fn values(&self, index: usize) -> &[f32] {
        &cast_slice(self.row(index))[..self.width]
    }
}

#[inline(always)]
pub fn padded_lines(width: usize) -> usize {
    width.next_multiple_of(PADDING) / LANES
}

/// Copies `values` to the front of `lines` and zeroes the rest.
#[inline(always)]
pub fn copy_padded(values: &[f32], lines: &mut [Line]) {
    let (front, padding) = cast_slice_mut(lines).split_at_mut(values.len());
    front.copy_from_slice(values);
    // Most rows have none, and the call would cost a short head as much as its copy.
    if !padding.is_empty() {
        padding.fill(0.0);
    }
}

pub struct Vector {
    pub(crate) lines: Vec<Line>,
    pub(crate) len: usize,
}

impl Vector {
    pub(crate) fn new(values: &[f32]) -> Self {
        let mut lines = vec![Line::default(); padded_lines(values.len())];
        copy_padded(values, &mut lines);
        Self { lines, len: values.len() }
    }

    #[inline(always)]
    pub(crate) fn values(&self) -> &[f32] {
        &cast_slice(&self.lines)[..self.len]
    }
}

#[inline(always)]
pub fn sum_of_squares<S: Simd>(row: &[Line]) -> f32 {
    let mut sum = S::zero();
    for line in row {
        let x = S::read(&line.0);
        sum = x.fma(x, sum);
    }
    sum.sum()
}

#[inline(always)]
pub fn inverse_rms(squares: f32, len: usize, eps: f32) -> f32 {
    // An overflow must show as NaN, not as a row of zeros.
    if squares.is_finite() { 1.0 / (squares / len as f32 + eps).sqrt() } else { f32::NAN }
}

/// RMS-normalises `row` in place.
#[inline(always)]
pub fn normalize<S: Simd>(row: &mut [Line], weight: &Vector, eps: f32) {
    assert_eq!(row.len(), weight.lines.len());
    let factor = inverse_rms(sum_of_squares::<S>(row), weight.len, eps);
    for (line, weight) in row.iter_mut().zip(&weight.lines) {
        S::read(&line.0).mul(S::splat(factor)).mul(S::read(&weight.0)).write(&mut line.0);
    }
}

/// The `a` and `b` with which an activation is `x * sigmoid(a*x + b*x^3)`.
#[inline(always)]
pub fn sigmoid_cubic(activation: Activation) -> (f32, f32) {
    match activation {
        Activation::Silu => (1.0, 0.0),
        Activation::GeluTanh => (1.595_769_2, 1.595_769_2 * 0.044_715),
        _ => unreachable!("{activation:?} has another form"),
    }
}

/// `x / (1 + e^(-slope * of))`.
#[inline(always)]
pub fn times_sigmoid<S: Simd>(x: S, of: S, slope: f32) -> S {
    x.div(S::splat(1.0).add(of.mul(S::splat(-slope * LOG2_E)).exp2()))
}

#[inline(always)]
fn times_sigmoid_of_cubic<S: Simd>(x: S, (a, b): (f32, f32)) -> S {
    let exponent = x.mul(x).fma(S::splat(-b * LOG2_E), S::splat(-a * LOG2_E)).mul(x);
    x.div(S::splat(1.0).add(exponent.exp2()))
}

/// `activation(gate) * up`.
#[inline(always)]
pub fn gated<S: Simd>(gate: S, up: S, activation: Activation) -> S {
    match activation {
        Activation::Silu | Activation::GeluTanh => times_sigmoid_of_cubic(gate, sigmoid_cubic(activation)).mul(up),
        Activation::Sigmoid => times_sigmoid(up, gate, 1.0),
        Activation::Relu => S::zero().max(gate).mul(up),
        Activation::Identity => gate.mul(up),
        Activation::ClampedSwiglu { alpha, limit } => {
            let gate = S::splat(limit).min(gate);
            let up = S::splat(-limit).max(S::splat(limit).min(up));
            times_sigmoid(gate, gate, alpha).mul(up.add(S::splat(1.0)))
        }
    }
}

/// `out = activation(gate) * up`, for a row of each. A gate of one column gates them all.
#[inline(always)]
pub fn gate<S: Simd>([gates, ups]: [&Rows; 2], row: usize, activation: Activation, out: &mut [Line]) {
    if gates.width() < ups.width() {
        assert!(gates.width() == 1 && matches!(activation, Activation::Sigmoid | Activation::Identity));
        let factor = gated(S::splat(gates.values(row)[0]), S::splat(1.0), activation);
        for (up, out) in ups.row(row).iter().zip(out) {
            S::read(&up.0).mul(factor).write(&mut out.0);
        }
        return;
    }
    assert_eq!(gates.width(), ups.width());
    let lines = gates.row(row).iter().zip(ups.row(row)).zip(out);
    // The usual activations get a loop of their own, so that it holds no choice.
    if matches!(activation, Activation::Silu | Activation::GeluTanh) {
        let cubic = sigmoid_cubic(activation);
        for ((gate, up), out) in lines {
            times_sigmoid_of_cubic(S::read(&gate.0), cubic).mul(S::read(&up.0)).write(&mut out.0);
        }
        return;
    }
    for ((gate, up), out) in lines {
        gated(S::read(&gate.0), S::read(&up.0), activation).write(&mut out.0);
    }
}

/// `cap * tanh(x / cap)`.
#[inline(always)]
pub fn soft_cap<S: Simd>(x: S, cap: f32) -> S {
    times_sigmoid(S::splat(2.0 * cap), x, 2.0 / cap).sub(S::splat(cap))
}

#[inline(always)]
pub fn map<S: Simd>(row: &mut [Line], width: usize, map: Map) {
    for line in &mut *row {
        let x = S::read(&line.0);
        match map {
            Map::Scale(factor) => x.mul(S::splat(factor)).write(&mut line.0),
            Map::SoftCap(cap) => soft_cap(x, cap).write(&mut line.0),
            Map::Clamp([least, most]) => S::splat(least).max(S::splat(most).min(x)).write(&mut line.0),
        }
    }
    if let Map::Clamp(_) = map {
        cast_slice_mut::<_, f32>(row)[width..].fill(0.0);
    }
}

/// As [`sum_of_squares`], for values that lie anywhere.
#[inline(always)]
pub fn squared_length<S: Simd>(values: &[f32]) -> f32 {
    let (lines, tail) = values.as_chunks::<LANES>();
    let mut sum = S::zero();
    for line in lines {
        let x = S::read(line);
        sum = x.fma(x, sum);
    }
    tail.iter().fold(sum.sum(), |sum, x| sum + x * x)
}

/// RMS-normalises each `group` values of a row on their own.
#[inline(always)]
pub fn normalize_groups<S: Simd>(values: &[f32], (weight, eps): (&Vector, f32), group: usize, out: &mut [Line]) {
    assert!(values.len() == weight.len && values.len().is_multiple_of(group));
    let (out, padding) = cast_slice_mut::<_, f32>(out).split_at_mut(values.len());
    padding.fill(0.0);
    let weights = weight.values().chunks(group);
    for ((values, weights), out) in values.chunks(group).zip(weights).zip(out.chunks_mut(group)) {
        let factor = inverse_rms(squared_length::<S>(values), group, eps);
        for ((value, weight), out) in values.iter().zip(weights).zip(out) {
            *out = value * factor * weight;
        }
    }
}

/// `sum += row * factor`.
#[inline(always)]
pub fn add_scaled<S: Simd>(row: &[Line], factor: f32, sum: &mut [Line]) {
    for (line, sum) in row.iter().zip(sum) {
        S::read(&line.0).fma(S::splat(factor), S::read(&sum.0)).write(&mut sum.0);
    }
}
