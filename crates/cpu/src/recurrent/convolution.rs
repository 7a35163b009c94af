//! The causal convolution. Its state is a padded row for each tap but the last, oldest first.

use std::cell::RefCell;
use std::ops::Range;

use tokenmill_backend::Convolution;

use super::states::{ChunkPlan, States};
use crate::memory::{Buffer, Line};
use crate::pool::SharedMut;
use crate::rows::{Rows, times_sigmoid};
use crate::simd::{LANES, Simd, with_simd};
use crate::{Cpu, Machine};

/// The columns of a task, in lines.
const TASK_LINES: usize = 32;

thread_local! {
    static HISTORY: RefCell<Buffer> = RefCell::default();
}

pub fn convolve(layer: &Convolution<Cpu>, states: &States, input: &Rows, out: &mut Rows, machine: &Machine) {
    assert!(layer.taps.iter().chain(&layer.bias).all(|vector| vector.len == input.width()));
    assert_eq!(states.chunks.last().map_or(0, |chunk| chunk.rows.end), input.len(), "the rows are the step's");
    let out = SharedMut::new(out.reshape(input.len(), input.width()).as_mut_ptr());
    let parts = input.stride().div_ceil(TASK_LINES);
    machine.pool.run(states.chunks.len() * parts, &|index| {
        let start = index % parts * TASK_LINES;
        let lines = start..input.stride().min(start + TASK_LINES);
        let task = Task { layer, states, chunk: &states.chunks[index / parts], input, lines };
        HISTORY.with_borrow_mut(|history| {
            let history = history.reserve((layer.taps.len() - 1) * task.lines.len() * size_of::<Line>());
            // SAFETY: `out` has the input's shape, and no other task has these columns of this chunk.
            with_simd!(machine.isa, S => unsafe { task.run::<S>(history, out.get()) })
        });
    });
}

struct Task<'a> {
    layer: &'a Convolution<Cpu>,
    states: &'a States<'a>,
    chunk: &'a ChunkPlan,
    input: &'a Rows,
    lines: Range<usize>,
}

impl Task<'_> {
    /// Where this task's part of one of the state's rows starts.
    #[inline(always)]
    fn state_line(&self, row: usize) -> usize {
        self.layer.offset / LANES + row * self.input.stride() + self.lines.start
    }

    /// What a tap meets for a row: an earlier row of the chunk, or one of the state.
    #[inline(always)]
    fn tapped<'a>(&'a self, history: &'a [Line], row: usize, tap: usize) -> &'a [Line] {
        let at = row - self.chunk.rows.start + tap;
        match at.checked_sub(self.layer.taps.len() - 1) {
            Some(token) => &self.input.row(self.chunk.rows.start + token)[self.lines.clone()],
            None => &history[at * self.lines.len()..][..self.lines.len()],
        }
    }

    /// # Safety
    /// `out` must have the input's shape, and these columns of this chunk must be no other task's.
    #[inline(always)]
    unsafe fn run<S: Simd>(&self, history: &mut [Line], out: *mut Line) {
        let Self { layer, states, chunk, .. } = *self;
        let len = self.lines.len();
        for (row, lines) in history.chunks_exact_mut(len).enumerate() {
            states.load(chunk, self.state_line(row), lines);
        }
        for row in chunk.rows.clone() {
            // SAFETY: the caller's.
            let sums =
                unsafe { std::slice::from_raw_parts_mut(out.add(row * self.input.stride() + self.lines.start), len) };
            match &layer.bias {
                Some(bias) => sums.copy_from_slice(&bias.lines[self.lines.clone()]),
                None => sums.fill(Line::default()),
            }
            for (tap, weights) in layer.taps.iter().enumerate() {
                let terms = self.tapped(history, row, tap).iter().zip(&weights.lines[self.lines.clone()]);
                for ((x, weight), sum) in terms.zip(&mut *sums) {
                    S::read(&x.0).fma(S::read(&weight.0), S::read(&sum.0)).write(&mut sum.0);
                }
            }
            if layer.silu {
                for sum in sums {
                    let x = S::read(&sum.0);
                    times_sigmoid(x, x, 1.0).write(&mut sum.0);
                }
            }
        }
        for (end, state) in &chunk.outputs {
            for tap in 0..layer.taps.len() - 1 {
                // SAFETY: the caller's.
                unsafe { states.store(state, self.state_line(tap), self.tapped(history, *end, tap)) };
            }
        }
    }
}
