//! The gated delta rule and Mamba2's recurrence.
//!
//! A state's columns do not meet, so a task is a strip of 32 of one head's, which stays in the first-level cache. A
//! strip has two lines for each dimension of the key.

use std::cell::RefCell;

use bytemuck::cast_slice_mut;
use tokenmill_backend::{Scan, ScanInput, ScanRule, ScanShape};

use super::states::{ChunkPlan, States};
use crate::memory::{Buffer, Line};
use crate::pool::SharedMut;
use crate::rows::{PADDING, Rows, copy_padded, inverse_rms, squared_length};
use crate::simd::{LANES, Simd, prefetch, with_simd};
use crate::{Cpu, Machine};

/// Under the root that scales a key or a query to unit length.
pub const LENGTH_EPS: f32 = 1e-6;

thread_local! {
    static STRIP: RefCell<Buffer> = RefCell::default();
}

pub fn scan(
    layer: &Scan<Cpu>,
    states: &States,
    input: &ScanInput<Cpu>,
    prepared: &mut Rows,
    out: &mut Rows,
    machine: &Machine,
) {
    let shape = layer.shape;
    let values = input.query_key_value[2];
    let rows = states.chunks.last().map_or(0, |chunk| chunk.rows.end);
    assert_eq!((values.len(), values.width()), (rows, shape.value_width()), "the values are the step's");
    prepared.reshape(rows, 2 * (shape.key_width() + shape.value_heads));
    machine.update_rows(prepared, 2, &|row, out| with_simd!(machine.isa, S => prepare::<S>(layer, input, row, out)));

    let out: &mut [f32] = cast_slice_mut(out.reshape(rows, values.width()));
    for row in out.chunks_exact_mut(values.stride() * LANES) {
        row[values.width()..].fill(0.0);
    }
    let out = SharedMut::new(out.as_mut_ptr());
    let strips = shape.value_heads * shape.value_size.div_ceil(PADDING);
    let prepared = &*prepared;
    machine.pool.run(states.chunks.len() * strips, &|index| {
        let task =
            Task { layer, states, chunk: &states.chunks[index / strips], strip: index % strips, prepared, values };
        STRIP.with_borrow_mut(|strip| {
            let strip = strip.reserve(2 * shape.key_size * size_of::<Line>());
            // SAFETY: `out` has the values' shape, and no other task has this strip of this chunk.
            with_simd!(machine.isa, S => unsafe {
                match layer.rule {
                    ScanRule::Delta => task.run::<S, true>(strip, out.get()),
                    ScanRule::Mamba { .. } => task.run::<S, false>(strip, out.get()),
                }
            })
        });
    });
}

/// Writes a token's queries, its keys, and each value head's decay and gain.
#[inline(always)]
fn prepare<S: Simd>(layer: &Scan<Cpu>, input: &ScanInput<Cpu>, row: usize, out: &mut [Line]) {
    let ScanShape { key_size, value_heads, .. } = layer.shape;
    let (queries, out) = cast_slice_mut::<_, f32>(out).split_at_mut(layer.shape.key_width());
    let (keys, gates) = out.split_at_mut(queries.len());
    queries.copy_from_slice(input.query_key_value[0].values(row));
    keys.copy_from_slice(input.query_key_value[1].values(row));
    if let ScanRule::Delta = layer.rule {
        for (heads, length) in [(queries, (key_size as f32).sqrt().recip()), (keys, 1.0)] {
            for head in heads.chunks_exact_mut(key_size) {
                let factor = inverse_rms(squared_length::<S>(head), 1, LENGTH_EPS) * length;
                for value in head {
                    *value *= factor;
                }
            }
        }
    }
    for head in 0..value_heads {
        let time = softplus(input.time_steps.values(row)[head] + layer.time_bias.values()[head]);
        let (time, gain) = match layer.rule {
            ScanRule::Delta => {
                let beta = input.betas.expect("the delta rule has betas").values(row)[head];
                (time, 1.0 / (1.0 + (-beta).exp()))
            }
            ScanRule::Mamba { time_limits: [least, most], .. } => (time.clamp(least, most), time.clamp(least, most)),
        };
        gates[2 * head] = (-layer.rates.values()[head] * time).exp();
        gates[2 * head + 1] = gain;
    }
}

pub fn softplus(x: f32) -> f32 {
    if x > 20.0 { x } else { x.exp().ln_1p() }
}

struct Task<'a> {
    layer: &'a Scan<Cpu>,
    states: &'a States<'a>,
    chunk: &'a ChunkPlan,
    /// Among all heads' strips.
    strip: usize,
    prepared: &'a Rows,
    values: &'a Rows,
}

impl Task<'_> {
    /// # Safety
    /// `out` must have the values' shape, and this strip of this chunk must be no other task's.
    #[inline(always)]
    unsafe fn run<S: Simd, const DELTA: bool>(&self, strip: &mut [Line], out: *mut f32) {
        let Self { layer, states, chunk, prepared, values, .. } = *self;
        let shape = layer.shape;
        let head_strips = shape.value_size.div_ceil(PADDING);
        let head = self.strip / head_strips;
        let first_column = head * shape.value_size + self.strip % head_strips * PADDING;
        let columns = first_column..((head + 1) * shape.value_size).min(first_column + PADDING);
        let query_start = head / (shape.value_heads / shape.key_heads) * shape.key_size;
        let query_of = |row: usize| &prepared.values(row)[query_start..][..shape.key_size];
        let key_of = |row: usize| &prepared.values(row)[shape.key_width() + query_start..][..shape.key_size];
        let first_line = layer.offset / LANES + self.strip * strip.len();

        states.load(chunk, first_line, strip);
        let mut outputs = chunk.outputs.iter().peekable();
        if let Some((_, state)) = outputs.peek() {
            states.prefetch(state, first_line, strip.len());
        }
        // What the state holds for the next token's key. The update of one token sums it for the next.
        let mut held = [S::zero(); 2];
        if DELTA {
            for (lines, &key) in strip.as_chunks::<2>().0.iter().zip(key_of(chunk.rows.start)) {
                for v in 0..2 {
                    held[v] = S::read(&lines[v].0).fma(S::splat(key), held[v]);
                }
            }
        }
        for row in chunk.rows.clone() {
            let next = (row + 1).min(chunk.rows.end - 1);
            let ahead = (row + 2).min(chunk.rows.end - 1);
            // Rows lie too far apart for the processor to foresee.
            for part in [query_of(ahead), key_of(ahead), &values.values(ahead)[columns.clone()]] {
                for value in part.iter().step_by(LANES) {
                    prefetch(std::ptr::from_ref(value).cast());
                }
            }
            let gates = &prepared.values(row)[2 * (shape.key_width() + head)..];
            let decay = S::splat(gates[0]);
            let mut lines = [Line::default(); 2];
            copy_padded(&values.values(row)[columns.clone()], &mut lines);
            let mut update = [S::zero(); 2];
            let mut results = [S::zero(); 2];
            for v in 0..2 {
                let value = S::read(&lines[v].0);
                update[v] = if DELTA { value.sub(held[v].mul(decay)) } else { value }.mul(S::splat(gates[1]));
                held[v] = S::zero();
                if let ScanRule::Mamba { skip, .. } = &layer.rule {
                    results[v] = value.mul(S::splat(skip.values()[head]));
                }
            }
            let factors = query_of(row).iter().zip(key_of(row)).zip(key_of(next));
            for (lines, ((&query, &key), &next_key)) in strip.as_chunks_mut::<2>().0.iter_mut().zip(factors) {
                for v in 0..2 {
                    let state = S::splat(key).fma(update[v], S::read(&lines[v].0).mul(decay));
                    state.write(&mut lines[v].0);
                    results[v] = state.fma(S::splat(query), results[v]);
                    if DELTA {
                        held[v] = state.fma(S::splat(next_key), held[v]);
                    }
                }
            }
            for v in 0..2 {
                results[v].write(&mut lines[v].0);
            }
            // SAFETY: the caller's.
            unsafe {
                let to = out.add(row * values.stride() * LANES + columns.start);
                to.copy_from_nonoverlapping(lines.as_ptr().cast(), columns.len());
                if let Some((_, state)) = outputs.next_if(|output| output.0 == row + 1) {
                    states.store(state, first_line, strip);
                }
            }
        }
    }
}
