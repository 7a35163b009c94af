//! The gradients of a low-rank update `scale * B * A * x`.

use std::ops::Range;

use bytemuck::{cast_slice, cast_slice_mut};

use super::floats::{Left, multiply_add};
use crate::memory::Line;
use crate::simd::LANES;
use crate::{Machine, Rows};

/// Tokens in a task that works by token, and tokens at a time in one that works by feature.
const TOKENS: usize = 32;
/// Features in a task that works by feature.
const FEATURES: usize = 128;

/// Rows of `rank` values, padded only to whole lines.
struct Narrow {
    lines: Vec<Line>,
    rank: usize,
}

impl Narrow {
    fn zeros(rows: usize, rank: usize) -> Self {
        Self { lines: vec![Line::default(); rows * rank.div_ceil(LANES)], rank }
    }

    fn stride(&self) -> usize {
        self.rank.div_ceil(LANES)
    }

    fn rows(&self) -> impl Iterator<Item = &[f32]> {
        self.lines.chunks_exact(self.stride()).map(|row| &cast_slice(row)[..self.rank])
    }

    fn rows_mut(&mut self) -> impl Iterator<Item = &mut [f32]> {
        let (stride, rank) = (self.stride(), self.rank);
        self.lines.chunks_exact_mut(stride).map(move |row| &mut cast_slice_mut(row)[..rank])
    }

    /// `self += wide^T * narrow`.
    fn add_outer_products(&mut self, wide: &Rows, narrow: &Self, machine: &Machine) {
        let stride = self.stride();
        let mut tasks: Vec<_> = self.lines.chunks_mut(FEATURES * stride).collect();
        machine.pool.for_each(&mut tasks, |task, out| {
            let features = task * FEATURES..task * FEATURES + out.len() / stride;
            for (part, right) in narrow.lines.chunks(TOKENS * stride).enumerate() {
                let tokens = part * TOKENS..part * TOKENS + right.len() / stride;
                multiply_add(machine.isa, block(wide, tokens, features.clone()).transposed(), right, out);
            }
        });
    }
}

fn block(rows: &Rows, tokens: Range<usize>, features: Range<usize>) -> Left<'_> {
    let stride = rows.stride() * LANES;
    let values = &cast_slice(rows.lines())[tokens.start * stride + features.start..];
    Left::new(values, tokens.len(), features.len(), stride)
}

/// One linear layer's update in the forms that its backward pass reads, and the gradients summed so far.
pub struct LowRankGradient {
    a: Rows,
    a_transposed: Narrow,
    scaled_b: Narrow,
    scale: f32,
    d_a_transposed: Narrow,
    d_scaled_b: Narrow,
}

impl LowRankGradient {
    /// `a` is `[rank, inputs]` and `b` is `[outputs, rank]`.
    pub fn new(a: &[f32], b: &[f32], rank: usize, scale: f32) -> Self {
        let (inputs, outputs) = (a.len() / rank, b.len() / rank);
        let mut this = Self {
            a: Rows::default(),
            a_transposed: Narrow::zeros(inputs, rank),
            scaled_b: Narrow::zeros(outputs, rank),
            scale,
            d_a_transposed: Narrow::zeros(inputs, rank),
            d_scaled_b: Narrow::zeros(outputs, rank),
        };
        this.a.clear(rank, inputs);
        this.a.iter_mut().zip(a.chunks_exact(inputs)).for_each(|(to, from)| to.copy_from_slice(from));
        for (input, row) in this.a_transposed.rows_mut().enumerate() {
            row.iter_mut().enumerate().for_each(|(r, value)| *value = a[r * inputs + input]);
        }
        for (to, from) in this.scaled_b.rows_mut().zip(b.chunks_exact(rank)) {
            to.iter_mut().zip(from).for_each(|(to, from)| *to = from * scale);
        }
        let narrow = [&this.a_transposed, &this.scaled_b, &this.d_a_transposed, &this.d_scaled_b];
        tokenmill_memory::note_used(narrow.iter().map(|rows| size_of_val(&rows.lines[..])).sum());
        this
    }

    /// Adds to the gradients of A and B, and to `d_input` what flows through the update.
    pub fn backward(&mut self, input: &Rows, d_output: &Rows, d_input: &mut Rows, machine: &Machine) {
        let (len, rank, stride) = (input.len(), self.a.len(), self.scaled_b.stride());
        assert_eq!((d_output.len(), d_input.len(), d_input.width()), (len, len, input.width()));
        let (mut hidden, mut d_hidden) = (Narrow::zeros(len, rank), Narrow::zeros(len, rank));
        let narrow = hidden.lines.chunks_mut(TOKENS * stride).zip(d_hidden.lines.chunks_mut(TOKENS * stride));
        let mut tasks: Vec<_> = narrow.zip(d_input.lines_mut().chunks_mut(TOKENS * input.stride())).collect();
        machine.pool.for_each(&mut tasks, |task, ((hidden, d_hidden), d_input)| {
            let tokens = task * TOKENS..len.min((task + 1) * TOKENS);
            let whole = |rows| block(rows, tokens.clone(), 0..rows.width());
            multiply_add(machine.isa, whole(input), &self.a_transposed.lines, hidden);
            multiply_add(machine.isa, whole(d_output), &self.scaled_b.lines, d_hidden);
            let d_hidden = Left::new(cast_slice(d_hidden), tokens.len(), rank, stride * LANES);
            multiply_add(machine.isa, d_hidden, self.a.lines(), d_input);
        });
        self.d_a_transposed.add_outer_products(input, &d_hidden, machine);
        self.d_scaled_b.add_outer_products(d_output, &hidden, machine);
    }

    /// Adds the sums to gradients that have the shape of A, and a row of B for each output, at `row_of` it.
    pub fn add_to(&self, d_a: &mut [f32], d_b: &mut [f32], row_of: impl Fn(usize) -> usize) {
        let (rank, inputs) = (self.a.len(), self.a.width());
        for (input, row) in self.d_a_transposed.rows().enumerate() {
            row.iter().enumerate().for_each(|(r, value)| d_a[r * inputs + input] += value);
        }
        for (output, from) in self.d_scaled_b.rows().enumerate() {
            let to = &mut d_b[row_of(output) * rank..][..rank];
            to.iter_mut().zip(from).for_each(|(to, from)| *to += from * self.scale);
        }
    }
}
