//! The gradients of the gated delta rule's inputs. A task is one value head.

use std::cell::RefCell;

use bytemuck::cast_slice_mut;
use tokenmill_backend::{Scan, ScanRule, ScanShape};

use super::is_continued;
use super::sweeps::{Gates, HeadGradients, HeadInputs, Sweeps};
use crate::backward::rows::through_rms;
use crate::memory::{Buffer, Line};
use crate::recurrent::{LENGTH_EPS, States, softplus};
use crate::rows::{copy_padded, inverse_rms, squared_length};
use crate::simd::{LANES, with_simd};
use crate::{Cache, Cpu, Machine, Plan, Rows};

thread_local! {
    static SCRATCH: RefCell<(HeadInputs, Sweeps)> = RefCell::default();
}

#[derive(Default)]
pub struct ScanGradient {
    heads: Vec<Head>,
}

#[derive(Default)]
struct Head {
    gradients: HeadGradients,
    /// Of the state before the last step that was taken.
    d_state: Buffer,
}

impl ScanGradient {
    /// The most floats that it keeps for each row of a step, and besides those.
    pub fn floats(shape: ScanShape, threads: usize) -> [usize; 2] {
        let [key, value] = [shape.key_size, shape.value_size].map(|size| size.next_multiple_of(2 * LANES));
        let for_thread = 2 * key + 3 * value + 2 + (key * value).div_ceil(super::sweeps::SEGMENT);
        let for_row = shape.value_heads * (2 * key + value + 2) + threads * for_thread;
        [for_row, (shape.value_heads + 4 * threads) * key * value]
    }

    /// Replaces the queries, keys, values, betas and time steps with their gradients.
    pub fn backward(
        &mut self,
        layer: &Scan<Cpu>,
        (plan, cache): (&Plan, &mut Cache),
        inputs: [&mut Rows; 5],
        d_output: &Rows,
        machine: &Machine,
    ) {
        assert!(matches!(layer.rule, ScanRule::Delta), "only the delta rule has a backward pass");
        let shape = layer.shape;
        let states = cache.states(plan);
        self.heads.resize_with(shape.value_heads, Head::default);
        let step = Step { layer, states: &states, inputs: inputs.each_ref().map(|rows| &**rows), d_output, machine };
        machine.pool.for_each(&mut self.heads, |index, head| step.run(index, head));

        let heads = &self.heads;
        let [queries, keys, values, betas, time_steps] = inputs;
        let [query_length, key_length] = lengths(shape);
        self.through_length(shape, queries, query_length, |head| &head.d_queries, machine);
        self.through_length(shape, keys, key_length, |head| &head.d_keys, machine);
        machine.update_rows(values, 1, &|row, out| {
            for (out, head) in cast_slice_mut(out).chunks_exact_mut(shape.value_size).zip(heads) {
                out.copy_from_slice(head.gradients.d_values.values(row));
            }
        });
        for (row, (betas, time_steps)) in betas.iter_mut().zip(time_steps.iter_mut()).enumerate() {
            for (index, head) in heads.iter().enumerate() {
                let [d_log_decay, d_beta] = head.gradients.d_gates[row];
                let slope = sigmoid(time_steps[index] + layer.time_bias.values()[index]);
                time_steps[index] = -layer.rates.values()[index] * slope * d_log_decay;
                betas[index] = d_beta;
            }
        }
    }

    /// Replaces key heads that were scaled to `length` with their gradients, summed over the value heads of each.
    fn through_length(
        &self,
        shape: ScanShape,
        rows: &mut Rows,
        length: f32,
        part: fn(&HeadGradients) -> &Rows,
        machine: &Machine,
    ) {
        machine.update_rows(rows, 4, &|row, lines| {
            let sum = &mut [0.0; ScanShape::MAX_KEY_SIZE][..shape.key_size];
            let sharing = self.heads.chunks(shape.value_heads / shape.key_heads);
            let heads = cast_slice_mut::<_, f32>(lines).chunks_exact_mut(shape.key_size).zip(sharing);
            with_simd!(machine.isa, S => for (values, sharing) in heads {
                sum.fill(0.0);
                for head in sharing {
                    for (sum, term) in sum.iter_mut().zip(part(&head.gradients).values(row)) {
                        *sum += term * length;
                    }
                }
                through_rms::<S>(values, 1, LENGTH_EPS, sum);
                values.copy_from_slice(sum);
            });
        });
    }
}

/// What queries and keys are scaled to.
fn lengths(shape: ScanShape) -> [f32; 2] {
    [(shape.key_size as f32).sqrt().recip(), 1.0]
}

fn sigmoid(x: f32) -> f32 {
    1.0 / (1.0 + (-x).exp())
}

struct Step<'a> {
    layer: &'a Scan<Cpu>,
    states: &'a States<'a>,
    inputs: [&'a Rows; 5],
    d_output: &'a Rows,
    machine: &'a Machine,
}

impl Step<'_> {
    fn run(&self, index: usize, Head { gradients, d_state }: &mut Head) {
        let Self { layer, states, machine, .. } = *self;
        let state_lines = layer.shape.state() / layer.shape.value_heads / LANES;
        let d_state = d_state.reserve(state_lines * size_of::<Line>());
        let is_continued = is_continued(states);
        SCRATCH.with_borrow_mut(|(inputs, sweeps)| {
            self.gather(index, inputs);
            gradients.reshape(inputs);
            for chunk in states.chunks {
                if !is_continued {
                    d_state.fill(Line::default());
                }
                states.load(chunk, layer.offset / LANES + index * state_lines, sweeps.initial_state(state_lines));
                with_simd!(machine.isa, S => sweeps.run::<S>(inputs, chunk.rows.clone(), d_state, gradients));
            }
        });
    }

    /// One value head's inputs, as the recurrence sees them.
    fn gather(&self, head: usize, out: &mut HeadInputs) {
        let Self { layer, inputs: [queries, keys, values, betas, time_steps], d_output, machine, .. } = *self;
        let shape = layer.shape;
        let key_head = head / (shape.value_heads / shape.key_heads);
        copy_head(values, head, shape.value_size, &mut out.values);
        copy_head(d_output, head, shape.value_size, &mut out.d_outputs);
        for ((all, own), length) in [(queries, &mut out.queries), (keys, &mut out.keys)].into_iter().zip(lengths(shape))
        {
            copy_head(all, key_head, shape.key_size, own);
            with_simd!(machine.isa, S => for values in own.iter_mut() {
                let factor = inverse_rms(squared_length::<S>(values), 1, LENGTH_EPS) * length;
                for value in values {
                    *value *= factor;
                }
            });
        }
        out.gates.clear();
        out.gates.extend((0..values.len()).map(|row| {
            let time = softplus(time_steps.values(row)[head] + layer.time_bias.values()[head]);
            Gates { decay: (-layer.rates.values()[head] * time).exp(), gain: sigmoid(betas.values(row)[head]) }
        }));
    }
}

fn copy_head(rows: &Rows, head: usize, size: usize, out: &mut Rows) {
    out.reshape(rows.len(), size);
    let stride = out.stride();
    for (row, lines) in out.lines_mut().chunks_exact_mut(stride).enumerate() {
        copy_padded(&rows.values(row)[head * size..][..size], lines);
    }
}
