//! Attention's backward pass over whole sequences, whose rows come and go in pieces.
//!
//! Gradients pass straight through the cache's rounding.

mod blocks;

use std::ops::Range;

use bytemuck::{cast_slice, cast_slice_mut};
use tokenmill_backend::{Attention, CacheFormat, CacheLayout, HeadShape};

use self::blocks::Blocks;
use super::rows::add_row_norm_gradient;
use crate::attention::{empty_heads, rotate};
use crate::memory::{Buffer, Line};
use crate::rows::{copy_padded, padded_lines};
use crate::simd::with_simd;
use crate::{Cpu, Machine, Rows, Turn, fp8};

/// Rows by head and then by token, so that a head's tokens lie together.
#[derive(Default)]
struct Heads {
    data: Buffer,
    heads: usize,
    tokens: usize,
    size: usize,
}

impl Heads {
    fn reshape(&mut self, heads: usize, tokens: usize, size: usize) {
        (self.heads, self.tokens, self.size) = (heads, tokens, size);
        self.lines_mut();
    }

    fn lines_mut(&mut self) -> &mut [Line] {
        self.data.reserve(self.heads * self.tokens * self.stride() * size_of::<Line>())
    }

    #[inline(always)]
    fn stride(&self) -> usize {
        padded_lines(self.size)
    }

    #[inline(always)]
    fn get(&self, head: usize, tokens: Range<usize>) -> &[Line] {
        &self.data.lines()[(head * self.tokens + tokens.start) * self.stride()..][..tokens.len() * self.stride()]
    }

    /// Calls `job` with each head of each row of `source`, and with its place here, which is from token `first` on.
    fn fill(&mut self, first: usize, source: &Rows, machine: &Machine, job: &HeadJob) {
        let (size, stride, tokens) = (self.size, self.stride(), self.tokens);
        let mut heads: Vec<_> = self.lines_mut().chunks_exact_mut(tokens * stride).collect();
        machine.pool.for_each(&mut heads, |head, lines| {
            for (row, out) in lines[first * stride..][..source.len() * stride].chunks_exact_mut(stride).enumerate() {
                job(row, head, &source.values(row)[head * size..][..size], out);
            }
        });
    }
}

/// Takes a row, a head, that head's values, and where they go.
type HeadJob<'a> = dyn Fn(usize, usize, &[f32], &mut [Line]) + Sync + 'a;

/// Call [`Self::put`] with every piece, then [`Self::run`], then [`Self::take`] with every piece; and so for each layer.
pub struct AttentionGradient {
    layout: CacheLayout,
    machine: Machine,
    sequences: Vec<Range<usize>>,
    /// Queries and keys as the scores see them, and values.
    inputs: [Heads; 3],
    d_output: Heads,
    d_inputs: [Heads; 3],
}

impl AttentionGradient {
    pub fn new(layout: &CacheLayout, machine: &Machine) -> Self {
        let (inputs, d_output, d_inputs) = Default::default();
        Self { layout: layout.clone(), machine: machine.clone(), sequences: Vec::new(), inputs, d_output, d_inputs }
    }

    /// Makes room for sequences whose rows follow one another.
    pub fn begin(&mut self, lengths: impl IntoIterator<Item = usize>) {
        let mut tokens = 0;
        self.sequences.clear();
        for len in lengths {
            self.sequences.push(tokens..tokens + len);
            tokens += len;
        }
        let heads = self.layout.uniform_heads().expect("training refuses layers whose heads differ");
        let HeadShape { query_heads, kv_heads, head_size } = heads;
        for all in [&mut self.inputs, &mut self.d_inputs] {
            for (heads, count) in all.iter_mut().zip([query_heads, kv_heads, kv_heads]) {
                heads.reshape(count, tokens, head_size);
            }
        }
        self.d_output.reshape(query_heads, tokens, head_size);
    }

    /// Takes the forward pass's inputs for the rows from `first` on, and the gradient of its output.
    pub fn put(&mut self, layer: &Attention<Cpu>, first: usize, inputs: &[Rows; 3], rotations: &Rows, d_output: &Rows) {
        let (machine, [queries, keys, values]) = (&self.machine, &mut self.inputs);
        let round = |head: usize, key_or_value: usize, out: &mut [Line]| {
            if self.layout.format == CacheFormat::Fp8 {
                let scale = layer.fp8_scales[head][key_or_value];
                cast_slice_mut::<_, f32>(out).iter_mut().for_each(|value| *value = fp8::round(*value / scale) * scale);
            }
        };
        queries.fill(first, &inputs[0], machine, &|row, _, query, out| {
            with_simd!(machine.isa, S => rotate::<S>(query, &layer.query_norm, rotations.values(row), out));
        });
        keys.fill(first, &inputs[1], machine, &|row, head, key, out| {
            with_simd!(machine.isa, S => rotate::<S>(key, &layer.key_norm, rotations.values(row), out));
            round(head, 0, out);
        });
        values.fill(first, &inputs[2], machine, &|_, head, value, out| {
            copy_padded(value, out);
            round(head, 1, out);
        });
        self.d_output.fill(first, d_output, machine, &|_, _, values, out| copy_padded(values, out));
    }

    /// Works out the gradients, and shares `turn` at short intervals.
    pub fn run(&mut self, layer: &Attention<Cpu>, turn: &mut Turn) {
        let Self { layout, machine, sequences, inputs, d_output, d_inputs } = self;
        let window = layout.groups[layer.group].window.unwrap_or(d_output.tokens);
        Blocks { machine, sequences, inputs, d_output, window, scale: layer.scale, sinks: &layer.sinks }
            .run(d_inputs, turn);
    }

    /// Replaces the forward pass's inputs for the rows from `first` on with their gradients.
    pub fn take(&self, layer: &Attention<Cpu>, first: usize, inputs: &mut [Rows; 3], rotations: &Rows) {
        let steps = [(true, layer.query_norm.as_ref()), (true, layer.key_norm.as_ref()), (false, None)];
        for ((rows, gradients), (rotated, norm)) in inputs.iter_mut().zip(&self.d_inputs).zip(steps) {
            let (size, stride) = (gradients.size, gradients.stride());
            self.machine.update_rows(rows, 2, &|row, lines| {
                let [mut input, mut d_rotated, mut d_input] = empty_heads();
                let (input, d_rotated) = (&mut input[..stride], &mut d_rotated[..stride]);
                let heads = cast_slice_mut::<_, f32>(lines).chunks_exact_mut(size).take(gradients.heads);
                with_simd!(self.machine.isa, S => for (head, values) in heads.enumerate() {
                    d_rotated.copy_from_slice(gradients.get(head, first + row..first + row + 1));
                    if rotated {
                        rotate_back(cast_slice_mut(d_rotated), rotations.values(row));
                    }
                    let mut gradient = &*d_rotated;
                    if let Some(norm) = norm {
                        copy_padded(values, input);
                        d_input[..stride].fill(Line::default());
                        add_row_norm_gradient::<S>(input, norm, d_rotated, &mut d_input[..stride]);
                        gradient = &d_input;
                    }
                    values.copy_from_slice(&cast_slice(gradient)[..size]);
                })
            });
        }
    }
}

/// Applies the transpose of a rotation.
#[inline(always)]
fn rotate_back(head: &mut [f32], rotation: &[f32]) {
    let (cosines, sines) = rotation.split_at(rotation.len() / 2);
    let (low, high) = head.split_at_mut(cosines.len());
    for ((x, y), (cos, sin)) in low.iter_mut().zip(high).zip(cosines.iter().zip(sines)) {
        (*x, *y) = (*x * cos + *y * sin, *y * cos - *x * sin);
    }
}
