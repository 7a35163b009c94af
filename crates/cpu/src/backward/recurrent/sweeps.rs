//! One head's backward pass through the gated delta rule, which keeps a state for each segment and none for a token.
//!
//! A token makes the update `u = gain * (v - decay * S'k)`, the state `decay * S + k u'`, and then the result `S'q`.
//! The state's gradient follows a like recurrence backwards, in which no state appears. So each gradient is read from
//! one of the two as it is swept through a segment. Those of queries and keys are read from transposes, so that no sum
//! runs across lanes.

use std::ops::Range;

use bytemuck::{cast_slice, cast_slice_mut};

use crate::Rows;
use crate::backward::rows::dot;
use crate::memory::{Buffer, Line};
use crate::rows::PADDING;
use crate::simd::Simd;

/// Tokens between two kept states. Rounding errors in the decays' gradients add up over this many.
pub const SEGMENT: usize = 64;

/// A row of a strip. A matrix is stored as strips of [`PADDING`] columns, as in the cache.
type Pair = [Line; 2];

#[derive(Clone, Copy)]
pub struct Gates {
    pub decay: f32,
    pub gain: f32,
}

/// Each has a row for each token.
#[derive(Default)]
pub struct HeadInputs {
    pub queries: Rows,
    pub keys: Rows,
    pub values: Rows,
    pub gates: Vec<Gates>,
    pub d_outputs: Rows,
}

#[derive(Default)]
pub struct HeadGradients {
    pub d_queries: Rows,
    pub d_keys: Rows,
    /// Until a segment is done, its rows have the gradients of the updates.
    pub d_values: Rows,
    /// Of the decay's logarithm, and of the gain's logit.
    pub d_gates: Vec<[f32; 2]>,
}

impl HeadGradients {
    pub fn reshape(&mut self, inputs: &HeadInputs) {
        let len = inputs.keys.len();
        self.d_queries.reshape(len, inputs.keys.width());
        self.d_keys.reshape(len, inputs.keys.width());
        self.d_values.reshape(len, inputs.values.width());
        self.d_gates.resize(len, [0.0; 2]);
    }
}

#[derive(Default)]
pub struct Sweeps {
    state: Buffer,
    /// The state before each segment.
    checkpoints: Buffer,
    /// The transposes of a checkpoint, and of the gradient of the state after its segment.
    transposes: [Buffer; 2],
    updates: Rows,
}

impl Sweeps {
    /// Where to put the state that [`Self::run`] starts from.
    pub fn initial_state(&mut self, lines: usize) -> &mut [Line] {
        self.state.reserve(lines * size_of::<Line>())
    }

    /// Turns `d_state` from the gradient of the state after `rows` into that of the one before them.
    #[inline(always)]
    pub fn run<S: Simd>(
        &mut self,
        inputs: &HeadInputs,
        rows: Range<usize>,
        d_state: &mut [Line],
        out: &mut HeadGradients,
    ) {
        let Self { state, checkpoints, transposes: [by_key, d_by_key], updates } = self;
        let sizes = [inputs.keys.width(), inputs.values.width()];
        let state = state.reserve(size_of_val(d_state));
        let segments = rows.clone().step_by(SEGMENT).map(|start| start..rows.end.min(start + SEGMENT));
        let checkpoints = checkpoints.reserve(segments.len() * size_of_val(d_state));
        updates.reshape(inputs.values.len(), sizes[1]);
        for (rows, checkpoint) in segments.clone().zip(checkpoints.chunks_exact_mut(state.len())) {
            checkpoint.copy_from_slice(state);
            Segment { inputs, rows }.find_updates::<S>(state, updates);
        }
        for (rows, checkpoint) in segments.zip(checkpoints.chunks_exact(state.len())).rev() {
            let segment = Segment { inputs, rows };
            let d_by_key = transpose(d_state, sizes, d_by_key);
            segment.find_d_updates::<S>(d_state, out);
            segment.find_d_keys::<S>(d_by_key, updates, out);
            segment.find_d_queries::<S>(transpose(checkpoint, sizes, by_key), updates, out);
            segment.finish::<S>(dot::<S>(cast_slice(checkpoint), cast_slice(d_state)), updates, out);
        }
    }
}

struct Segment<'a> {
    inputs: &'a HeadInputs,
    rows: Range<usize>,
}

impl Segment<'_> {
    /// The last token stands in for the one after it, whose result nobody reads.
    #[inline(always)]
    fn after(&self, row: usize) -> usize {
        (row + 1).min(self.rows.end - 1)
    }

    /// What the state's view of a token's key counts for in that token's update.
    #[inline(always)]
    fn correction(&self, row: usize) -> f32 {
        -self.inputs.gates[row].decay * self.inputs.gates[row].gain
    }

    /// The forward pass.
    #[inline(always)]
    fn find_updates<S: Simd>(&self, state: &mut [Line], updates: &mut Rows) {
        let HeadInputs { keys, values, gates, .. } = self.inputs;
        for (index, strip) in strips(state, keys.width()) {
            let [mut held] = advance::<S, 0, 1>(strip, 1.0, [], [keys.values(self.rows.start)]);
            for row in self.rows.clone() {
                let gained = scaled(read::<S>(values, row, index), gates[row].gain);
                let update = add_scaled(held, self.correction(row), gained);
                write(update, updates, row, index);
                [held] = advance(strip, gates[row].decay, [(keys.values(row), update)], [keys.values(self.after(row))]);
            }
        }
    }

    /// Takes the state's gradient to the start of the segment.
    #[inline(always)]
    fn find_d_updates<S: Simd>(&self, d_state: &mut [Line], out: &mut HeadGradients) {
        let HeadInputs { queries, keys, gates, d_outputs, .. } = self.inputs;
        for (index, strip) in strips(d_state, keys.width()) {
            let mut decay = 1.0;
            let mut d_held = [S::zero(); 2];
            for row in self.rows.clone().rev() {
                let terms =
                    [(keys.values(self.after(row)), d_held), (queries.values(row), read(d_outputs, row, index))];
                let [d_update] = advance(strip, decay, terms, [keys.values(row)]);
                write(d_update, &mut out.d_values, row, index);
                decay = gates[row].decay;
                d_held = scaled(d_update, self.correction(row));
            }
            advance(strip, decay, [(keys.values(self.rows.start), d_held)], []);
        }
    }

    /// The same sweep, transposed. It gives what flows to a key from its being written.
    #[inline(always)]
    fn find_d_keys<S: Simd>(&self, d_by_key: &mut [Line], updates: &Rows, out: &mut HeadGradients) {
        let HeadInputs { queries, keys, gates, d_outputs, .. } = self.inputs;
        for (index, strip) in strips(d_by_key, updates.width()) {
            let mut decay = 1.0;
            let mut later_key = [S::zero(); 2];
            for row in self.rows.clone().rev() {
                let later = (out.d_values.values(self.after(row)), later_key);
                let terms = [later, (d_outputs.values(row), read(queries, row, index))];
                let [d_key] = advance(strip, decay, terms, [updates.values(row)]);
                write(d_key, &mut out.d_keys, row, index);
                decay = gates[row].decay;
                later_key = scaled(read(keys, row, index), self.correction(row));
            }
        }
    }

    /// The forward pass, transposed. It also adds what flows to a key from its being looked up.
    #[inline(always)]
    fn find_d_queries<S: Simd>(&self, by_key: &mut [Line], updates: &Rows, out: &mut HeadGradients) {
        let HeadInputs { keys, gates, d_outputs, .. } = self.inputs;
        for (index, strip) in strips(by_key, updates.width()) {
            let [mut looked_up] = advance::<S, 0, 1>(strip, 1.0, [], [out.d_values.values(self.rows.start)]);
            for row in self.rows.clone() {
                let d_key = add_scaled(looked_up, self.correction(row), read(&out.d_keys, row, index));
                write(d_key, &mut out.d_keys, row, index);
                let readers = [d_outputs.values(row), out.d_values.values(self.after(row))];
                let results =
                    advance(strip, gates[row].decay, [(updates.values(row), read(keys, row, index))], readers);
                write(results[0], &mut out.d_queries, row, index);
                looked_up = results[1];
            }
        }
    }

    /// The gradients of the gates and the values.
    ///
    /// That of a decay's logarithm is the inner product of the state before the token with its gradient, which `along`
    /// is for the first token. Each token then adds its value's share of that product, and takes its query's away.
    #[inline(always)]
    fn finish<S: Simd>(&self, mut along: f32, updates: &Rows, out: &mut HeadGradients) {
        let HeadInputs { queries, values, gates, .. } = self.inputs;
        for row in self.rows.clone() {
            let gain = gates[row].gain;
            let gradient = out.d_values.values_mut(row);
            out.d_gates[row] = [along, (1.0 - gain) * dot::<S>(gradient, updates.values(row))];
            for value in gradient.iter_mut() {
                *value *= gain;
            }
            along += dot::<S>(gradient, values.values(row)) - dot::<S>(out.d_queries.values(row), queries.values(row));
        }
    }
}

/// Multiplies a strip by `decay`, adds the outer product of each of `terms`, and returns its product with each reader.
#[inline(always)]
fn advance<S: Simd, const TERMS: usize, const READERS: usize>(
    strip: &mut [Pair],
    decay: f32,
    terms: [(&[f32], [S; 2]); TERMS],
    readers: [&[f32]; READERS],
) -> [[S; 2]; READERS] {
    for term in 0..TERMS {
        assert_eq!(terms[term].0.len(), strip.len());
    }
    for reader in 0..READERS {
        assert_eq!(readers[reader].len(), strip.len());
    }
    let mut sums = [[S::zero(); 2]; READERS];
    for row in 0..strip.len() {
        for v in 0..2 {
            let mut value = S::read(&strip[row][v].0).mul(S::splat(decay));
            for term in 0..TERMS {
                value = S::splat(terms[term].0[row]).fma(terms[term].1[v], value);
            }
            value.write(&mut strip[row][v].0);
            for reader in 0..READERS {
                sums[reader][v] = value.fma(S::splat(readers[reader][row]), sums[reader][v]);
            }
        }
    }
    sums
}

#[inline(always)]
fn strips(matrix: &mut [Line], rows: usize) -> impl Iterator<Item = (usize, &mut [Pair])> {
    matrix.as_chunks_mut().0.chunks_exact_mut(rows).enumerate()
}

fn transpose<'a>(matrix: &[Line], [rows, columns]: [usize; 2], buffer: &'a mut Buffer) -> &'a mut [Line] {
    let out = buffer.reserve(rows.div_ceil(PADDING) * columns * size_of::<Pair>());
    out.fill(Line::default());
    let from = cast_slice::<_, f32>(matrix).as_chunks::<PADDING>().0;
    let to = cast_slice_mut::<_, f32>(out).as_chunks_mut::<PADDING>().0;
    for (strip, from) in from.chunks_exact(rows).enumerate() {
        for (row, values) in from.iter().enumerate() {
            let to = &mut to[row / PADDING * columns..][..columns][strip * PADDING..];
            for (to, value) in to.iter_mut().zip(values) {
                to[row % PADDING] = *value;
            }
        }
    }
    out
}

#[inline(always)]
fn read<S: Simd>(rows: &Rows, row: usize, strip: usize) -> [S; 2] {
    let lines = &rows.row(row)[2 * strip..][..2];
    [S::read(&lines[0].0), S::read(&lines[1].0)]
}

#[inline(always)]
fn write<S: Simd>(values: [S; 2], rows: &mut Rows, row: usize, strip: usize) {
    let first = row * rows.stride() + 2 * strip;
    let lines = &mut rows.lines_mut()[first..][..2];
    values[0].write(&mut lines[0].0);
    values[1].write(&mut lines[1].0);
}

#[inline(always)]
fn scaled<S: Simd>(values: [S; 2], factor: f32) -> [S; 2] {
    [values[0].mul(S::splat(factor)), values[1].mul(S::splat(factor))]
}

#[inline(always)]
fn add_scaled<S: Simd>(values: [S; 2], factor: f32, sums: [S; 2]) -> [S; 2] {
    [values[0].fma(S::splat(factor), sums[0]), values[1].fma(S::splat(factor), sums[1])]
}
