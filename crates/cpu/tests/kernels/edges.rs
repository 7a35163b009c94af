//! Every kernel at sizes around a vector, a panel, a group and a tile. `guards` runs these again between guard pages.

use fastrand::Rng;
use tokenmill_backend::{
    Activation, AdaptedRows, Adapter, Attention, Backend, CacheFormat, CacheGroup, CacheLayout, Columns, HeadShape,
    Input, Keys, LayerNorm, LowRankSource, Map, Norm, Scoring, Span, Step, Storage,
};
use tokenmill_cpu::backward::{AttentionGradient, LowRankGradient, Transposer};
use tokenmill_cpu::{Cpu, Isa, Machine, Memory, Precision, Rows};

use crate::linear::{ENCODINGS, Weights, has_own_bits};
use crate::{bits, uniform, upload};

const WIDTHS: [usize; 13] = [1, 2, 15, 16, 17, 31, 32, 33, 255, 256, 257, 289, 513];
const HEAD_SIZES: [usize; 7] = [2, 16, 30, 32, 34, 130, 256];
const TOKENS: [usize; 9] = [1, 2, 9, 15, 16, 17, 255, 256, 257];

struct Case {
    index: usize,
    rng: Rng,
    cpu: Cpu,
    machine: Machine,
    precision: Precision,
    /// Whether its results need not equal those of other instruction sets.
    has_own_bits: bool,
}

impl Case {
    fn pick<T: Copy>(&mut self, choices: &[T]) -> T {
        choices[self.rng.usize(..choices.len())]
    }

    fn rows(&mut self, len: usize, width: usize) -> Rows {
        upload(&mut self.cpu, &uniform(&mut self.rng, len * width, 1.0), width)
    }

    fn norm(&mut self, width: usize) -> Norm<Cpu> {
        Norm { weight: self.cpu.load_vector(&uniform(&mut self.rng, width, 1.0)), eps: 1e-5 }
    }
}

/// Requires finite results, with the same bits on every instruction set.
///
/// Scratch memory only grows, and some is a thread's. So each case has a new thread and back end, and tight buffers.
fn sweep(cases: usize, work: fn(&mut Case) -> Vec<Rows>) {
    for index in 0..cases {
        let precision = if index % 3 == 2 { Precision::F32 } else { Precision::Int16 };
        // Work is cut by the number of threads.
        let threads = std::num::NonZeroUsize::new(1 + index % 2 * 2).unwrap();
        let run = move |isa| {
            let machine = Machine::new(isa, threads).unwrap();
            let cpu = Cpu::new(machine.clone(), precision);
            let mut case =
                Case { index, rng: Rng::with_seed(index as u64), cpu, machine, precision, has_own_bits: false };
            let values: Vec<_> = work(&mut case).iter().flat_map(|rows| case.cpu.read(rows).concat()).collect();
            assert!(values.iter().all(|value| value.is_finite()), "case {index} on {isa}");
            (!case.has_own_bits).then(|| bits(&values))
        };
        let results =
            Isa::available().into_iter().filter_map(|isa| std::thread::spawn(move || run(isa)).join().unwrap());
        assert!(Vec::from_iter(results).windows(2).all(|pair| pair[0] == pair[1]), "case {index}");
    }
}

#[test]
fn products_and_their_gradients() {
    sweep(ENCODINGS.len() * WIDTHS.len(), |case| {
        let (encoding, inputs) = (ENCODINGS[case.index % ENCODINGS.len()], WIDTHS[case.index / ENCODINGS.len()]);
        case.has_own_bits = has_own_bits(case.machine.isa, inputs);
        let outputs = case.pick(if inputs < 100 { &[1, 16, 31, 32, 33, 257] } else { &[1, 31, 32, 33] });
        let len = case.pick(if inputs.max(outputs) < 100 {
            &[1, 2, 3, 13, 25, 192, 193, 384, 385]
        } else {
            &[1, 2, 3, 6, 13, 17]
        });
        let mut layer = Weights::random(&mut case.rng, (outputs, inputs), encoding).load(&mut case.cpu);
        layer.bias = Some(case.norm(outputs).weight);
        let rank = case.pick(&[1, 15, 16, 17]);
        let [a, b] = [inputs, outputs].map(|side| uniform(&mut case.rng, rank * side, 1.0));
        let update = case.cpu.load_low_rank(LowRankSource { rank, a: &a, b: &b, scale: 0.5 }).unwrap();
        let adapter = Adapter::new::<Cpu>(vec![Some(update)]);

        let (rows, norm) = (case.rows(len, inputs), case.norm(inputs));
        let gated = Input::Gated { gate: &rows, up: &rows, activation: Activation::Silu };
        let input = [Input::Plain(&rows), Input::Normed(&rows, &norm), gated].into_iter().nth(case.rng.usize(..3));
        let (mut out, mut embedded, mut d_input) = (Rows::default(), Rows::default(), case.rows(len, inputs));
        // Without an adapter, byte products keep no `i16` values.
        let mut plain = Rows::default();
        case.cpu.linear(Input::Plain(&rows), &mut [layer.store_in(&mut plain)], &Default::default());
        let adapted = AdaptedRows::new((0..len).map(|_| Some(&adapter)));
        case.cpu.linear(input.unwrap(), &mut [layer.store_in(&mut out)], &adapted);
        case.cpu.embed(&layer.matrix, &[0, outputs as u32 - 1], 1.0, &mut embedded);
        Transposer::new(&case.machine, case.precision).multiply_add(&out, &layer.matrix, &mut d_input).unwrap();
        LowRankGradient::new(&a, &b, rank, 0.5).backward(&rows, &out, &mut d_input, &case.machine);
        vec![plain, out, embedded, d_input]
    });
}

#[test]
fn kernels_on_rows() {
    sweep(WIDTHS.len(), |case| {
        let width = WIDTHS[case.index];
        let (mut rows, mut sums, mut gated) = (case.rows(3, width), case.rows(3, width), Rows::default());
        let (norm, bias) = (case.norm(width), case.norm(width).weight);
        case.cpu.add_normed(&rows, &norm, &mut sums);
        case.cpu.activate([&rows, &sums], Activation::GeluTanh, &mut gated);
        case.cpu.layer_norm(&mut rows, &LayerNorm { weight: norm.weight, bias, eps: 1e-5 });
        case.cpu.gelu(&mut rows);
        vec![rows, sums, gated]
    });
}

#[test]
fn gates_maps_and_kernels_on_heads() {
    const ACTIVATIONS: [Activation; 4] = [
        Activation::Sigmoid,
        Activation::Relu,
        Activation::Identity,
        Activation::ClampedSwiglu { alpha: 1.7, limit: 0.5 },
    ];
    sweep(WIDTHS.len(), |case| {
        let size = WIDTHS[case.index];
        let heads = case.pick(&[1, 3]);
        let [rows, other] = [(); 2].map(|()| case.rows(5, heads * size));
        let weight = case.rows(5, 1);
        let norm = case.norm(heads * size);
        let layers = Vec::from_iter(
            (0..heads).map(|_| Weights::random(&mut case.rng, (17, size), ENCODINGS[0]).load(&mut case.cpu)),
        );
        let mut results = <[Rows; 5]>::default();
        let [gated, weighted, normed, joined, projected] = &mut results;
        case.cpu.activate([&rows, &other], ACTIVATIONS[case.index % 4], gated);
        case.cpu.activate([&weight, &rows], Activation::Sigmoid, weighted);
        case.cpu.normalize(&rows, &norm, size, normed);
        case.cpu.map(normed, Map::SoftCap(0.7));
        let parts = [Columns { rows: &rows, range: size / 2..size }, Columns { rows: &other, range: 0..1 }];
        case.cpu.concatenate(&parts, heads, joined);
        case.cpu.linear_by_head(Columns { rows: &rows, range: 0..size }, &Vec::from_iter(&layers), projected);
        results.into()
    });
}

#[test]
fn attention_and_its_gradient() {
    sweep(HEAD_SIZES.len() * TOKENS.len(), |case| {
        let (head_size, len) = (HEAD_SIZES[case.index % HEAD_SIZES.len()], TOKENS[case.index / HEAD_SIZES.len()]);
        let (query_heads, kv_heads) = if len > 100 { (1, 1) } else { case.pick(&[(1, 1), (3, 1), (4, 2), (13, 1)]) };
        let (block_size, format) = (case.pick(&[16, 48]), case.pick(&[CacheFormat::Native, CacheFormat::Fp8]));
        let window = case.pick(&[None, Some(1), Some(17)]);
        let heads = HeadShape { query_heads, kv_heads, head_size };
        let layout = CacheLayout {
            block_size,
            format,
            groups: vec![CacheGroup { layers: 1, window, heads }],
            state: Default::default(),
        };
        let blocks = (len + 1).div_ceil(block_size);
        let mut cache = case.cpu.new_cache(&layout, blocks).unwrap();
        let (query_norm, fp8_scales) = (Some(case.norm(head_size)), vec![[0.1; 2]; kv_heads]);
        let layer = Attention { query_norm, fp8_scales, ..Attention::plain(0, 0, 0.2) };
        // The first block, which is full if any is, lies at the cache's end.
        let table: Vec<_> = (0..blocks as u32).rev().collect();

        let mut results = Vec::new();
        for (position, len) in [(0, len), (len, 1)] {
            let (mut step, mut out) = (Step::default(), Rows::default());
            step.push(&vec![0; len], position, std::slice::from_ref(&table));
            let mut inputs = [query_heads, kv_heads, kv_heads].map(|heads| case.rows(len, heads * head_size));
            let (rotations, plan) = (case.rows(len, head_size), case.cpu.plan(&cache, &step));
            case.cpu.attention(&layer, &plan, inputs.each_ref(), &rotations, &mut cache, &mut out);

            let mut gradient = AttentionGradient::new(&layout, &case.machine);
            gradient.begin([len]);
            gradient.put(&layer, 0, &inputs, &rotations, &out);
            gradient.run(&layer, &mut case.machine.turns.take());
            gradient.take(&layer, 0, &mut inputs, &rotations);
            results.extend(inputs.into_iter().chain([out]));
        }
        results
    });
}

#[test]
fn unmasked_attention() {
    sweep(HEAD_SIZES.len() * TOKENS.len(), |case| {
        let (size, keys) = (HEAD_SIZES[case.index % HEAD_SIZES.len()], TOKENS[case.index / HEAD_SIZES.len()]);
        let (heads, len) = if keys * size > 2000 { (1, 7) } else { (case.pick(&[1, 3]), case.pick(&[1, 13, 97])) };
        let [queries, keys] = [len, keys].map(|len| case.rows(len, heads * size));
        let (mut memory, mut out) = (Memory::default(), Rows::default());
        case.cpu.memorize([&keys, &keys], Keys::whole(std::slice::from_ref(&(0..keys.len())), heads), &mut memory);
        case.cpu.attend(
            &queries,
            &[Span { rows: 0..len, position: 0, memory: &memory, sequence: 0 }],
            Scoring::scaled(0.2),
            &mut out,
        );
        vec![out]
    });
}
