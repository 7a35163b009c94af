//! Convolutions and scans: against f64, and the same bits however a sequence is cut and its state is laid out.

use fastrand::Rng;
use tokenmill_backend::{
    Backend, CacheFormat, CacheLayout, ChunkStates, Convolution, Scan, ScanInput, ScanRule, ScanShape, StateLayout,
    Step, Storage, convolution_state,
};
use tokenmill_cpu::{Isa, Precision, Rows};

use crate::{bits, cpu, relative_error, uniform, upload};

const TOKENS: usize = 23;
const TIME_LIMITS: [f32; 2] = [0.3, 1.1];

/// A convolution of the values, and then a scan.
struct Case {
    shape: ScanShape,
    is_delta: bool,
    taps: Vec<Vec<f32>>,
    bias: Vec<f32>,
    /// Rates, time biases and skips.
    of_heads: [Vec<f32>; 3],
    /// Queries, keys, values, time steps and betas.
    inputs: [Vec<f32>; 5],
}

impl Case {
    fn random(rng: &mut Rng) -> Self {
        let key_heads = rng.usize(1..3);
        let [key_size, value_size] = [(); 2].map(|()| [1, 15, 16, 33, 128][rng.usize(..5)]);
        let shape = ScanShape { key_heads, value_heads: key_heads * rng.usize(1..4), key_size, value_size };
        let mut of_heads = [(); 3].map(|()| uniform(rng, shape.value_heads, 0.5));
        of_heads[0] = of_heads[0].iter().map(|rate| rate.abs()).collect();
        Self {
            shape,
            is_delta: rng.bool(),
            taps: (0..rng.usize(1..6)).map(|_| uniform(rng, shape.value_width(), 1.0)).collect(),
            bias: uniform(rng, shape.value_width(), 1.0),
            of_heads,
            inputs: widths(shape).map(|width| uniform(rng, TOKENS * width, 1.0)),
        }
    }

    fn exact(&self) -> Vec<f64> {
        let ScanShape { key_heads, value_heads, key_size, value_size } = self.shape;
        let input =
            |part: usize, token: usize, at: usize| f64::from(self.inputs[part][token * widths(self.shape)[part] + at]);
        let sigmoid = |x: f64| 1.0 / (1.0 + (-x).exp());
        let mut states = vec![vec![0.0; key_size]; value_heads * value_size];
        let mut results = Vec::new();
        for token in 0..TOKENS {
            for (column, state) in states.iter_mut().enumerate() {
                let head = column / value_size;
                let terms = self.taps.iter().rev().zip((0..=token).rev());
                let sum = terms.map(|(tap, earlier)| f64::from(tap[column]) * input(2, earlier, column)).sum::<f64>();
                let sum = sum + f64::from(self.bias[column]);
                let value = sum * sigmoid(sum);
                let first = head / (value_heads / key_heads) * key_size;
                let [query, key] = [0, 1].map(|part| {
                    let own = Vec::from_iter((first..first + key_size).map(|at| input(part, token, at)));
                    let length = if self.is_delta { (dot(&own, &own) + 1e-6).sqrt() } else { 1.0 };
                    Vec::from_iter(own.iter().map(|x| x / length))
                });
                let [rate, time_bias, skip] = self.of_heads.each_ref().map(|values| f64::from(values[head]));
                let time = (input(3, token, head) + time_bias).exp().ln_1p();
                let time = if self.is_delta { time } else { time.clamp(TIME_LIMITS[0].into(), TIME_LIMITS[1].into()) };
                let decayed = Vec::from_iter(state.iter().map(|held| held * (-rate * time).exp()));
                let update = if self.is_delta {
                    sigmoid(input(4, token, head)) * (value - dot(&decayed, &key))
                } else {
                    time * value
                };
                *state = decayed.iter().zip(&key).map(|(held, key)| held + key * update).collect();
                let read = dot(state, &query);
                results.push(if self.is_delta { read / (key_size as f64).sqrt() } else { read + skip * value });
            }
        }
        results
    }

    /// Runs in random chunks, each of which goes on past the state that the next one starts from, as a draft does.
    fn run(&self, isa: Isa, rng: &mut Rng) -> Vec<f32> {
        let mut cpu = cpu(isa, rng.usize(1..4), Precision::Int16);
        let shape = self.shape;
        let offset = convolution_state(shape.value_width(), self.taps.len());
        let state = StateLayout::new(offset + shape.state(), rng.usize(1000..40_000));
        let layout = CacheLayout { block_size: 16, format: CacheFormat::Native, groups: Vec::new(), state };
        let mut cache = cpu.new_cache(&layout, 3 * state.blocks).unwrap();
        let mut blocks = Vec::from_iter(0..3 * state.blocks as u32);
        rng.shuffle(&mut blocks);
        let mut states = Vec::from_iter(blocks.chunks(state.blocks).map(<[_]>::to_vec));

        let taps = self.taps.iter().map(|tap| cpu.load_vector(tap)).collect();
        let convolution = Convolution { offset: 0, taps, bias: Some(cpu.load_vector(&self.bias)), silu: true };
        let [rates, time_bias, skip] = self.of_heads.each_ref().map(|values| cpu.load_vector(values));
        let rule = if self.is_delta { ScanRule::Delta } else { ScanRule::Mamba { skip, time_limits: TIME_LIMITS } };
        let scan = Scan { offset, shape, rates, time_bias, rule };

        let mut results = Vec::new();
        let mut position = 0;
        while position < TOKENS {
            let end = rng.usize(position..TOKENS) + 1;
            let kept = rng.usize(position..end) + 1;
            let mut outputs = vec![(kept, states[1].clone()), (end, states[2].clone())];
            outputs.dedup_by_key(|output| output.0);
            let mut step = Step::default();
            step.push(&vec![0; end - position], position, &[]);
            step.set_states(ChunkStates { initial: states[0].clone(), outputs });
            let plan = cpu.plan(&cache, &step);
            let [q, k, v, time_steps, betas] = &std::array::from_fn(|part| {
                let width = widths(shape)[part];
                upload(&mut cpu, &self.inputs[part][position * width..end * width], width)
            });
            let [convolved, out] = &mut <[Rows; 2]>::default();
            cpu.convolve(&convolution, &plan, v, &mut cache, convolved);
            let input = ScanInput { query_key_value: [q, k, convolved], time_steps, betas: Some(betas) };
            cpu.scan(&scan, &plan, input, &mut cache, out);
            results.extend(cpu.read(out)[..kept - position].concat());
            states.rotate_left(1);
            position = kept;
        }
        results
    }
}

fn widths(shape: ScanShape) -> [usize; 5] {
    [shape.key_width(), shape.key_width(), shape.value_width(), shape.value_heads, shape.value_heads]
}

fn dot(a: &[f64], b: &[f64]) -> f64 {
    a.iter().zip(b).map(|(a, b)| a * b).sum()
}

#[test]
fn edges_of_heads_chunks_and_blocks_change_no_bit() {
    for seed in 0..24 {
        let rng = &mut Rng::with_seed(seed);
        let case = Case::random(rng);
        let expected = case.run(Isa::best(), rng);
        let error = relative_error(&expected, &case.exact());
        assert!(error < 1e-5, "case {seed} is off by {error}");
        for isa in Isa::available() {
            assert!(bits(&case.run(isa, rng)) == bits(&expected), "case {seed} on {isa}");
        }
    }
}
