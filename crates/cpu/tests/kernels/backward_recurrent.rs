//! The gradients of gated DeltaNet's convolutions and scan, against differences of plain f64 arithmetic.

use std::num::NonZeroUsize;
use std::ops::Range;

use tokenmill_backend::{
    Backend, CacheGroup, CacheLayout, ChunkStates, Convolution, HeadShape, Scan, ScanInput, ScanRule, ScanShape,
    StateLayout, Step, Storage, convolution_state,
};
use tokenmill_cpu::backward::{ConvolutionGradient, ScanGradient};
use tokenmill_cpu::{Cpu, Isa, Machine, Precision, Rows};

use crate::{bits, uniform, upload};

/// One for each sequence of a step.
const KEY_BLOCKS: usize = 3;

/// Each step's sequences, as their positions. A sequence of several steps is alone.
type Steps = Vec<Vec<Range<usize>>>;

struct Case {
    shape: ScanShape,
    /// For the queries, the keys and the values, by tap.
    taps: [Vec<Vec<f32>>; 3],
    rates: Vec<f32>,
    time_bias: Vec<f32>,
    steps: Steps,
    /// Queries, keys, values, betas and time steps.
    inputs: [Vec<f32>; 5],
    d_output: Vec<f32>,
}

fn widths(shape: ScanShape) -> [usize; 5] {
    [shape.key_width(), shape.key_width(), shape.value_width(), shape.value_heads, shape.value_heads]
}

fn sigmoid(x: f64) -> f64 {
    1.0 / (1.0 + (-x).exp())
}

fn scaled_to(values: &[f64], length: f64) -> Vec<f64> {
    let factor = length / (values.iter().map(|x| x * x).sum::<f64>() + 1e-6).sqrt();
    values.iter().map(|x| x * factor).collect()
}

impl Case {
    fn random(rng: &mut fastrand::Rng, shape: ScanShape, taps: usize, steps: Steps) -> Self {
        let rows: usize = steps.iter().flatten().map(Range::len).sum();
        Self {
            shape,
            taps: [0, 1, 2].map(|part| (0..taps).map(|_| uniform(rng, widths(shape)[part], 1.0)).collect()),
            // From heads that remember a hundred tokens to those that remember none.
            rates: (0..shape.value_heads).map(|head| [0.01, 8.0, 0.3][head % 3]).collect(),
            time_bias: uniform(rng, shape.value_heads, 1.0),
            steps,
            inputs: widths(shape).map(|width| uniform(rng, rows * width, 2.0)),
            d_output: uniform(rng, rows * shape.value_width(), 1.0),
        }
    }

    /// The sum of the results times their gradients.
    fn loss(&self, inputs: &[Vec<f64>; 5]) -> f64 {
        let ScanShape { key_heads, value_heads, key_size, value_size } = self.shape;
        let mut loss = 0.0;
        let mut states = Vec::new();
        for (row, position) in self.steps.iter().flatten().cloned().flatten().enumerate() {
            if position == 0 {
                states = vec![vec![0.0; key_size]; value_heads * value_size];
            }
            let [queries, keys, values] = [0, 1, 2].map(|part| {
                let width = widths(self.shape)[part];
                Vec::from_iter((0..width).map(|column| {
                    let taps = self.taps[part].iter().rev().take(position + 1).enumerate();
                    let sum =
                        taps.map(|(back, tap)| f64::from(tap[column]) * inputs[part][(row - back) * width + column]);
                    let sum: f64 = sum.sum();
                    sum * sigmoid(sum)
                }))
            });
            for head in 0..value_heads {
                let start = head / (value_heads / key_heads) * key_size;
                let query = scaled_to(&queries[start..][..key_size], (key_size as f64).sqrt().recip());
                let key = scaled_to(&keys[start..][..key_size], 1.0);
                let gain = sigmoid(inputs[3][row * value_heads + head]);
                let time = (inputs[4][row * value_heads + head] + f64::from(self.time_bias[head])).exp().ln_1p();
                let decay = (-f64::from(self.rates[head]) * time).exp();
                for column in head * value_size..(head + 1) * value_size {
                    let state = &mut states[column];
                    let held: f64 = state.iter().zip(&key).map(|(s, k)| s * k).sum();
                    let update = gain * (values[column] - decay * held);
                    let d_result = f64::from(self.d_output[row * values.len() + column]);
                    for ((s, k), q) in state.iter_mut().zip(&key).zip(&query) {
                        *s = decay * *s + k * update;
                        loss += *s * q * d_result;
                    }
                }
            }
        }
        loss
    }

    fn gradients(&self, isa: Isa, threads: usize) -> [Vec<f32>; 5] {
        let machine = Machine::new(isa, NonZeroUsize::new(threads).unwrap()).unwrap();
        let cpu = &mut Cpu::new(machine.clone(), Precision::F32);
        let widths = widths(self.shape);
        let mut end = 0;
        let convolutions = [0, 1, 2].map(|part| {
            let offset = end;
            end += convolution_state(widths[part], self.taps[part].len());
            let taps = self.taps[part].iter().map(|tap| cpu.load_vector(tap)).collect();
            Convolution::<Cpu> { offset, taps, bias: None, silu: true }
        });
        let [rates, time_bias] = [&self.rates, &self.time_bias].map(|values| cpu.load_vector(values));
        let scan = Scan { offset: end, shape: self.shape, rates, time_bias, rule: ScanRule::Delta };
        let state = StateLayout::new(end + self.shape.state(), 4096);
        let heads = HeadShape { query_heads: 1, kv_heads: 1, head_size: 32 };
        let groups = vec![CacheGroup { layers: 1, window: None, heads }];
        let layout = CacheLayout { block_size: 256, format: Default::default(), groups, state };
        let cache = &mut cpu.new_cache(&layout, KEY_BLOCKS + self.steps.len() * state.blocks).unwrap();
        let state_after =
            |step: usize| Vec::from_iter((0..state.blocks).map(|at| (KEY_BLOCKS + step * state.blocks + at) as u32));

        let mut done = Vec::new();
        let mut first = 0;
        for (index, sequences) in self.steps.iter().enumerate() {
            let mut step = Step::default();
            for (block, positions) in (0..).zip(sequences) {
                step.push(&vec![0; positions.len()], positions.start, &[vec![block]]);
                let initial = if positions.start > 0 { state_after(index - 1) } else { Vec::new() };
                let outputs = (index + 1 < self.steps.len()).then(|| (positions.end, state_after(index)));
                step.set_states(ChunkStates { initial, outputs: Vec::from_iter(outputs) });
            }
            let rows = first..first + step.tokens().len();
            first = rows.end;
            let mut own = |all: &[f32], width: usize| upload(cpu, &all[rows.start * width..rows.end * width], width);
            let inputs = [0, 1, 2, 3, 4].map(|part| own(&self.inputs[part], widths[part]));
            let d_output = own(&self.d_output, widths[2]);
            let plan = cpu.plan(cache, &step);
            let mut convolved: [Rows; 3] = Default::default();
            for (part, out) in convolved.iter_mut().enumerate() {
                cpu.convolve(&convolutions[part], &plan, &inputs[part], cache, out);
            }
            let input =
                ScanInput { query_key_value: convolved.each_ref(), time_steps: &inputs[4], betas: Some(&inputs[3]) };
            cpu.scan(&scan, &plan, input, cache, &mut Rows::default());
            done.push((inputs, convolved, d_output, plan));
        }

        let mut scan_gradient = ScanGradient::default();
        let mut convolution_gradients: [ConvolutionGradient; 3] = Default::default();
        for (inputs, convolved, d_output, plan) in done.iter_mut().rev() {
            let [.., betas, time_steps] = inputs;
            let [q, k, v] = convolved;
            scan_gradient.backward(&scan, (plan, cache), [q, k, v, betas, time_steps], d_output, &machine);
            for (part, gradient) in convolution_gradients.iter_mut().enumerate() {
                gradient.backward(
                    &convolutions[part],
                    (plan, cache),
                    &mut inputs[part],
                    &mut convolved[part],
                    &machine,
                );
            }
        }
        [0, 1, 2, 3, 4].map(|part| done.iter().flat_map(|step| cpu.read(&step.0[part]).concat()).collect())
    }
}

#[test]
#[allow(clippy::single_range_in_vec_init)]
fn gradients_match_f64_at_the_edges_of_strips_segments_and_steps() {
    const NUDGE: f64 = 1e-5;
    let mut rng = fastrand::Rng::with_seed(1);
    let cases: [(_, _, Steps); _] = [
        ([1, 1, 128, 128], 4, vec![vec![0..66], vec![66..70]]),
        ([2, 6, 12, 10], 4, vec![vec![0..129], vec![129..131], vec![131..195]]),
        ([1, 3, 33, 65], 2, vec![vec![0..1, 0..65, 0..3]]),
        ([2, 2, 5, 1], 1, vec![vec![0..1], vec![1..9]]),
    ];
    for ([key_heads, value_heads, key_size, value_size], taps, steps) in cases {
        let case = Case::random(&mut rng, ScanShape { key_heads, value_heads, key_size, value_size }, taps, steps);
        let gradients = case.gradients(Isa::best(), 1);
        for isa in Isa::available() {
            assert!(bits(&case.gradients(isa, 3).concat()) == bits(&gradients.concat()), "{:?} on {isa}", case.shape);
        }
        for (part, gradient) in gradients.iter().enumerate() {
            let direction = uniform(&mut rng, gradient.len(), 1.0);
            let loss_at = |distance: f64| {
                let mut inputs =
                    case.inputs.each_ref().map(|input| Vec::from_iter(input.iter().map(|&x| f64::from(x))));
                for (value, &along) in inputs[part].iter_mut().zip(&direction) {
                    *value += distance * f64::from(along);
                }
                case.loss(&inputs)
            };
            let expected = (loss_at(NUDGE) - loss_at(-NUDGE)) / (2.0 * NUDGE);
            let found: f64 = gradient.iter().zip(&direction).map(|(&d, &along)| f64::from(d * along)).sum();
            let norm = gradient.iter().map(|&d| f64::from(d * d)).sum::<f64>().sqrt();
            assert!((found - expected).abs() < 1e-4 * norm, "{:?}, input {part}: {found} for {expected}", case.shape);
        }
    }
}
