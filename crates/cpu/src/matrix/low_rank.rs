//! A low-rank update of a linear layer: two thin products, which one task makes one after the other.
//!
//! The arithmetic is that of a full matrix. The layout is half as wide, and pads inputs half as much, so that the usual
//! rank of 16 wastes nothing; and rows are picked by index, so that an adapter's sequences need not be neighbours.

use std::cell::RefCell;

use anyhow::{Result, ensure};
use bytemuck::{cast_slice, cast_slice_mut};
use tokenmill_backend::{AdaptedRows, LowRankSource};

use super::{Job, Quantized};
use crate::memory::{Buffer, Line};
use crate::product::{GROUP, MAX_TILE_ROWS, Product, even_parts, with_product, with_rows};
use crate::rows::{copy_padded, padded_lines};
use crate::simd::{LANES, Simd, prefetch, with_simd};
use crate::{Isa, Machine, Precision};

/// The most rows in a task.
const TASK_ROWS: usize = 2 * MAX_TILE_ROWS;
/// How far ahead to prefetch, in lines.
const LOOKAHEAD: usize = 32;

thread_local! {
    static SCRATCH: RefCell<Scratch> = RefCell::default();
}

/// A tile's rows between the two products.
#[derive(Default)]
struct Scratch {
    floats: Buffer,
    values: Buffer,
    scales: Vec<f32>,
}

pub struct LowRank {
    shrink: Thin,
    expand: Thin,
    precision: Precision,
}

/// A run of strips of [`LANES`] outputs. For each group of inputs, a strip has a line of scales and then a line a step.
struct Thin {
    lines: Vec<Line>,
    outputs: usize,
    inputs: usize,
    strip_lines: usize,
}

/// Some quantised rows, among `len` that are ordered by group and then by row.
struct Left<'a, const R: usize> {
    values: *const u8,
    scales: &'a [f32],
    len: usize,
    rows: [usize; R],
}

impl LowRank {
    /// Uses the calling thread alone, and so leaves the pool to whoever is serving.
    pub(crate) fn pack(source: LowRankSource, precision: Precision, isa: Isa) -> Result<Self> {
        let LowRankSource { rank, a, b, scale } = source;
        let whole = |matrix: &[f32]| !matrix.is_empty() && matrix.len().is_multiple_of(rank);
        ensure!(whole(a) && whole(b), "A and B must have the rank {rank}, which must be at least 1");
        with_product!(precision, P => with_simd!(isa, S => {
            let shrink = Thin::pack::<S, P>(a, a.len() / rank, 1.0)?;
            Ok(Self { shrink, expand: Thin::pack::<S, P>(b, rank, scale)?, precision })
        }))
    }

    /// Adds the update of `rows` of the input to a job's output.
    ///
    /// # Safety
    /// The shapes and precisions must fit, the rows must be the job's, and no other task may have them.
    #[inline(always)]
    unsafe fn add<S: Simd, P: Product, const R: usize>(
        &self,
        input: &Quantized,
        rows: [usize; R],
        job: &Job,
        scratch: &mut Scratch,
    ) {
        let (strips, groups) = (self.shrink.strips(), self.expand.inputs.div_ceil(GROUP));
        let floats = scratch.floats.reserve(R * strips * size_of::<Line>());
        let left = Left { values: input.values.as_ptr(), scales: &input.scales, len: input.len, rows };
        for strip in 0..strips {
            // SAFETY: the input has these rows, at the width of `shrink`.
            let sums = unsafe { self.shrink.multiply::<S, P, R>(strip, &left) };
            for r in 0..R {
                sums[r].write(&mut floats[r * strips + strip].0);
            }
        }

        let values = scratch.values.reserve(groups * R * P::ROW_BYTES).as_mut_ptr().cast::<u8>();
        scratch.scales.resize(groups * R, 0.0);
        for (r, row) in floats.chunks_exact(strips).enumerate() {
            for (group, lines) in row.chunks(GROUP / LANES).enumerate() {
                let slot = group * R + r;
                // SAFETY: the slot is within what was reserved.
                scratch.scales[slot] = unsafe { P::quantize::<S>(lines, 32_767.0, values.add(slot * P::ROW_BYTES)) };
            }
        }

        let left = Left { values, scales: &scratch.scales, len: R, rows: std::array::from_fn(|r| r) };
        let stride = padded_lines(self.expand.outputs);
        let out = rows.map(|row| job.out.get().wrapping_add((row - job.rows.start) * stride));
        for strip in 0..self.expand.strips() {
            // SAFETY: the scratch has `R` rows at the width of `expand`, and the output's rows are this task's alone.
            unsafe {
                let sums = self.expand.multiply::<S, P, R>(strip, &left);
                for r in 0..R {
                    let line = out[r].add(strip).cast();
                    S::load(line).add(sums[r]).store(line);
                }
            }
        }
    }
}

impl Thin {
    #[inline(always)]
    fn pack<S: Simd, P: Product>(matrix: &[f32], inputs: usize, factor: f32) -> Result<Self> {
        let outputs = matrix.len() / inputs;
        let strip_lines = inputs.div_ceil(GROUP) + P::steps(inputs.next_multiple_of(LANES));
        let len = outputs.div_ceil(LANES) * strip_lines;
        let _reserved = tokenmill_memory::reserve(len * size_of::<Line>(), "an adapter's matrix")?;
        let mut lines = vec![Line::default(); len];
        let (mut padded, mut words) = ([Line::default(); GROUP / LANES], [Line::default(); GROUP / LANES]);
        for (output, row) in matrix.chunks_exact(inputs).enumerate() {
            let strip: &mut [[u32; LANES]] = cast_slice_mut(&mut lines[output / LANES * strip_lines..][..strip_lines]);
            for (values, group) in row.chunks(GROUP).zip(strip.chunks_mut(1 + P::steps(GROUP))) {
                let padded = &mut padded[..values.len().div_ceil(LANES)];
                copy_padded(values, padded);
                // SAFETY: `words` has room for any group.
                let scale = factor * unsafe { P::quantize::<S>(padded, 32_767.0, words.as_mut_ptr().cast()) };
                ensure!(scale.is_finite(), "a weight or the scale is NaN, infinite or too large");
                group[0][output % LANES] = scale.to_bits();
                for (step, &word) in group[1..].iter_mut().zip(cast_slice::<Line, u32>(&words)) {
                    step[output % LANES] = word;
                }
            }
        }
        Ok(Self { lines, outputs, inputs, strip_lines })
    }

    #[inline(always)]
    fn strips(&self) -> usize {
        self.outputs.div_ceil(LANES)
    }

    /// One strip's outputs for each row.
    ///
    /// # Safety
    /// `left` must have its rows in `P`, as wide as this matrix's inputs and padded to whole lines.
    #[inline(always)]
    unsafe fn multiply<S: Simd, P: Product, const R: usize>(&self, strip: usize, left: &Left<R>) -> [S; R] {
        let mut totals = [S::zero(); R];
        let strip = &self.lines[strip * self.strip_lines..][..self.strip_lines];
        for (group, lines) in strip.chunks(1 + P::steps(GROUP)).enumerate() {
            let values = left.values.wrapping_add(group * left.len * P::ROW_BYTES);
            let mut sums = [S::zero(); R];
            for (step, line) in lines[1..].iter().enumerate() {
                prefetch(std::ptr::from_ref(line).wrapping_add(LOOKAHEAD).cast());
                let weights = S::read(&line.0);
                for r in 0..R {
                    // SAFETY: the caller's.
                    let word = unsafe { values.add(left.rows[r] * P::ROW_BYTES + step * 4).cast::<u32>().read() };
                    sums[r] = P::multiply_add(sums[r], S::splat32(word), weights);
                }
            }
            let scales = S::read(&lines[0].0);
            for r in 0..R {
                let row_scale = S::splat(left.scales[group * left.len + left.rows[r]]);
                totals[r] = P::to_f32(sums[r]).mul(scales).fma(row_scale, totals[r]);
            }
        }
        totals
    }
}

/// Adds every adapter's updates to the outputs of jobs that have run, in one parallel region.
pub fn adapt(input: &Quantized, jobs: &[&Job], adapted: &AdaptedRows, machine: &Machine) {
    let mut tasks = Vec::new();
    for (adapter, rows) in adapted.groups() {
        for job in jobs {
            let Some(update) = adapter.update(job.layer) else { continue };
            let fits = (update.shrink.inputs, update.expand.outputs) == (input.width, job.layer.matrix.outputs());
            assert!(fits && update.precision == input.format.precision, "the adapter does not fit the layer");
            assert!(job.rows.end <= input.len, "the input lacks the job's rows");
            assert!(!input.format.drops_values, "an adapter reads the input's values");
            let before = |end: usize| rows.partition_point(|&row| row < end);
            let rows = &rows[before(job.rows.start)..before(job.rows.end)];
            tasks.extend(even_parts(rows.len(), TASK_ROWS).map(|part| (update, job, &rows[part])));
        }
    }
    machine.pool.run(tasks.len(), &|task| {
        let (update, job, rows) = tasks[task];
        SCRATCH.with_borrow_mut(|scratch| {
            with_product!(input.format.precision, P => with_simd!(machine.isa, S => {
                for tile in even_parts(rows.len(), S::TILE_ROWS) {
                    with_rows!(S, tile.len(), R => {
                        let rows = std::array::from_fn(|r| rows[tile.start + r]);
                        // SAFETY: the shapes were checked above, and a row has one adapter and so one task a job.
                        unsafe { update.add::<S, P, R>(input, rows, job, scratch) }
                    });
                }
            }))
        });
    });
}
