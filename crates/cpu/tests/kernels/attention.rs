use std::ops::Range;

use tokenmill_backend::{Attention, Backend, CacheFormat, CacheGroup, CacheLayout, HeadShape, Step, decode_fp8};
use tokenmill_cpu::{Cache, Cpu, Isa, Precision, Rows};

use crate::{bits, cpu, relative_error, uniform, upload};

const LEN: usize = 560;
const FP8_SCALES: [f32; 2] = [0.02, 0.3];

/// One sequence's queries, keys and values.
struct Sequence {
    layout: CacheLayout,
    /// Its number in the layout.
    group: usize,
    slot: usize,
    tensors: [Vec<f32>; 3],
}

impl Sequence {
    fn random(seed: u64, heads: [usize; 2], head_size: usize, window: Option<usize>, format: CacheFormat) -> Self {
        let mut rng = fastrand::Rng::with_seed(seed);
        let [query_heads, kv_heads] = heads;
        let heads = HeadShape { query_heads, kv_heads, head_size };
        let layout = CacheLayout {
            block_size: 16,
            format,
            groups: vec![CacheGroup { layers: 2, window, heads }],
            state: Default::default(),
        };
        let tensors = [query_heads, kv_heads, kv_heads].map(|heads| uniform(&mut rng, LEN * heads * head_size, 2.5));
        Self { layout, group: 0, slot: 1, tensors }
    }

    fn heads(&self) -> HeadShape {
        self.layout.groups[self.group].heads
    }

    fn scale(&self) -> f32 {
        (self.heads().head_size as f32).powf(-0.5)
    }

    fn exact(&self, position: usize) -> Vec<f64> {
        let HeadShape { query_heads, kv_heads, head_size: size } = self.heads();
        let format = self.layout.format;
        let fp8: Vec<_> = (0..=255).map(decode_fp8).filter(|value| value.is_finite()).collect();
        let cached = |which: usize, token: usize, head: usize, dimension: usize| {
            let value = self.tensors[1 + which][(token * kv_heads + head * kv_heads / query_heads) * size + dimension];
            let distance = |code: &&f32| (**code - value / FP8_SCALES[which]).abs().to_bits();
            let rounded = || fp8.iter().min_by_key(distance).unwrap() * FP8_SCALES[which];
            f64::from(if format == CacheFormat::Fp8 { rounded() } else { value })
        };
        let keys =
            self.layout.groups[self.group].window.map_or(0, |window| (position + 1).saturating_sub(window))..=position;
        let mut out = Vec::new();
        for head in 0..query_heads {
            let query = &self.tensors[0][(position * query_heads + head) * size..][..size];
            let score =
                |key| query.iter().enumerate().map(|(d, &q)| f64::from(q) * cached(0, key, head, d)).sum::<f64>();
            let weights: Vec<_> = keys.clone().map(|key| (score(key) * f64::from(self.scale())).exp()).collect();
            let weighted =
                |d| keys.clone().zip(&weights).map(|(key, weight)| weight * cached(1, key, head, d)).sum::<f64>();
            out.extend((0..size).map(|d| weighted(d) / weights.iter().sum::<f64>()));
        }
        out
    }

    /// Runs one step in which each chunk has some positions of this sequence, and its own block table.
    fn step(&self, cpu: &mut Cpu, cache: &mut Cache, chunks: &[(Range<usize>, &[u32])]) -> Vec<f32> {
        let mut step = Step::default();
        for (positions, table) in chunks {
            step.push(&vec![0; positions.len()], positions.start, &vec![table.to_vec(); self.layout.groups.len()]);
        }
        let [q, k, v] = self.tensors.each_ref().map(|tensor| {
            let width = tensor.len() / LEN;
            let rows: Vec<_> = step.positions().flat_map(|at| &tensor[at * width..][..width]).copied().collect();
            upload(cpu, &rows, width)
        });
        let no_rotation = upload(cpu, &[1.0, 0.0].repeat(step.tokens().len()), 2);
        let fp8_scales = vec![FP8_SCALES; self.heads().kv_heads];
        let layer = Attention { fp8_scales, ..Attention::plain(self.group, self.slot, self.scale()) };
        let (plan, mut out) = (cpu.plan(cache, &step), Rows::default());
        cpu.attention(&layer, &plan, [&q, &k, &v], &no_rotation, cache, &mut out);
        cpu.read(&out).concat()
    }

    fn run(&self, cpu: &mut Cpu, block_size: usize, mut chunk_len: impl FnMut() -> usize) -> Vec<f32> {
        let mut cache = cpu.new_cache(&CacheLayout { block_size, ..self.layout.clone() }, 40).unwrap();
        let table: Vec<_> = (0..40).map(|block| block * 7 % 40).collect();
        let (mut out, mut done) = (Vec::new(), 0);
        while done < LEN {
            let end = LEN.min(done + chunk_len());
            out.extend(self.step(cpu, &mut cache, &[(done..end, &table)]));
            done = end;
        }
        out
    }
}

#[test]
fn attention_is_right_and_has_the_same_bits_however_it_is_cut() {
    let mut rng = fastrand::Rng::with_seed(1);
    for (heads, size, window, format, precision) in [
        ([6, 2], 64, None, CacheFormat::Native, Precision::Int16),
        ([7, 1], 40, Some(100), CacheFormat::Native, Precision::Int16),
        ([1, 1], 256, Some(300), CacheFormat::Native, Precision::Int16),
        ([2, 2], 32, Some(1), CacheFormat::Native, Precision::Int16),
        ([2, 1], 48, Some(270), CacheFormat::Fp8, Precision::Int16),
        ([2, 1], 32, Some(70), CacheFormat::Fp8, Precision::F32),
        ([3, 1], 48, None, CacheFormat::Native, Precision::F32),
        ([2, 1], 512, Some(60), CacheFormat::Native, Precision::Int16),
        ([2, 1], 300, Some(9), CacheFormat::Fp8, Precision::Int16),
        ([1, 1], 576, Some(40), CacheFormat::Native, Precision::F32),
    ] {
        let sequence = Sequence::random(2, heads, size, window, format);
        let case = format!("{:?} {precision:?}", sequence.layout);
        let twin = sequence.run(&mut cpu(Isa::PORTABLE, 2, precision), 16, || LEN);
        for position in [0, 17, 256, LEN - 1] {
            let width = twin.len() / LEN;
            let error = relative_error(&twin[position * width..][..width], &sequence.exact(position));
            assert!(error < if precision == Precision::F32 { 3e-6 } else { 8e-4 }, "{case} at {position}: {error}");
        }
        for (isa, block_size) in Isa::available().into_iter().zip([48, 128, 32, 512].into_iter().cycle()) {
            let got = sequence.run(&mut cpu(isa, 3, precision), block_size, || [1, 1, 3, 8, 9, 70][rng.usize(..6)]);
            assert!(bits(&got) == bits(&twin), "{case} on {isa}");
        }
    }
}

/// With so many heads for one thread, short chunks sweep their tiles too.
#[test]
fn swept_decoding_has_the_same_bits() {
    let mut rng = fastrand::Rng::with_seed(8);
    for (window, format) in [(None, CacheFormat::Native), (Some(300), CacheFormat::Fp8)] {
        let sequence = Sequence::random(8, [16, 16], 32, window, format);
        let mut cpu = cpu(Isa::best(), 1, Precision::Int16);
        let whole = sequence.run(&mut cpu, 16, || LEN);
        assert!(bits(&sequence.run(&mut cpu, 16, || rng.usize(1..4))) == bits(&whole), "{format:?}");
    }
}

#[test]
fn groups_with_different_heads_share_one_pool_of_blocks() {
    let mut cpu = cpu(Isa::best(), 2, Precision::Int16);
    let mut sequences = [
        Sequence::random(5, [4, 2], 32, Some(40), CacheFormat::Native),
        Sequence::random(6, [3, 1], 288, None, CacheFormat::Native),
    ];
    let alone = sequences.each_ref().map(|sequence| sequence.run(&mut cpu, 16, || LEN));
    let groups = sequences.iter().map(|sequence| sequence.layout.groups[0]).collect();
    let layout = CacheLayout { groups, ..sequences[0].layout.clone() };
    for (group, sequence) in sequences.iter_mut().enumerate() {
        sequence.layout = layout.clone();
        sequence.group = group;
        // The first slots overlap, so each group meets what the other left.
        sequence.slot = 0;
    }
    let mut cache = cpu.new_cache(&layout, 70).unwrap();
    // In the second round each group takes the blocks that the other has filled.
    for round in 0..2 {
        let mut together = [Vec::new(), Vec::new()];
        for start in (0..LEN).step_by(70) {
            for (sequence, out) in sequences.iter().zip(&mut together) {
                let table = Vec::from_iter((0..35).map(|block| 2 * block + (sequence.group as u32 + round) % 2));
                out.extend(sequence.step(&mut cpu, &mut cache, &[(start..start + 70, &table)]));
            }
        }
        assert!(bits(&together.concat()) == bits(&alone.concat()), "round {round}");
    }
}

#[test]
fn sequences_that_share_blocks_get_the_same_bits() {
    for window in [None, Some(400)] {
        let sequence = Sequence::random(3, [4, 2], 32, window, CacheFormat::Native);
        let mut cpu = cpu(Isa::best(), 2, Precision::Int16);
        let alone = sequence.run(&mut cpu, 16, || LEN);
        let mut cache = cpu.new_cache(&sequence.layout, 200).unwrap();
        let tables: Vec<Vec<u32>> = (0..60).map(|own| (0..32).chain([40 + 2 * own, 41 + 2 * own]).collect()).collect();
        sequence.step(&mut cpu, &mut cache, &[(0..512, &tables[0])]);
        let chunks: Vec<_> = tables.iter().enumerate().map(|(i, table)| (512..513 + i % 5, &table[..])).collect();
        let expected: Vec<_> =
            chunks.iter().flat_map(|(at, _)| &alone[at.start * 128..at.end * 128]).copied().collect();
        assert!(bits(&sequence.step(&mut cpu, &mut cache, &chunks)) == bits(&expected));
    }
}

#[test]
fn equal_scores_and_extreme_values_do_not_overflow() {
    let mut sequence = Sequence::random(4, [1, 1], 32, None, CacheFormat::Native);
    sequence.tensors[0].fill(0.0);
    sequence.tensors[2].fill(-7.0);
    let out = sequence.run(&mut cpu(Isa::best(), 1, Precision::Int16), 16, || LEN);
    assert!(out.iter().all(|value| (value + 7.0).abs() < 5e-3));
}

/// Paired products add a query's element to a key's, and a weight to a value. One channel far above the rest takes
/// each to its bound.
#[test]
fn outlier_channels_give_every_instruction_set_the_same_bits() {
    let mut rng = fastrand::Rng::with_seed(7);
    for (size, format) in [(32, CacheFormat::Native), (32, CacheFormat::Fp8), (288, CacheFormat::Native)] {
        let mut sequence = Sequence::random(7, [2, 1], size, None, format);
        for head in sequence.tensors.iter_mut().flat_map(|tensor| tensor.chunks_mut(size)) {
            head.iter_mut().for_each(|value| *value *= 0.01);
            head[rng.usize(..4)] = rng.f32() * 60.0 - 30.0;
        }
        let twin = sequence.run(&mut cpu(Isa::PORTABLE, 2, Precision::Int16), 16, || LEN);
        for isa in Isa::available() {
            let got = sequence.run(&mut cpu(isa, 2, Precision::Int16), 16, || rng.usize(7..120));
            assert!(bits(&got) == bits(&twin), "{size} dimensions of {format:?} on {isa}");
        }
    }
}

#[test]
fn nan_reaches_later_tokens_alone_and_does_not_outlive_its_block() {
    for (tensor, precision) in [(1, Precision::Int16), (2, Precision::Int16), (1, Precision::F32), (2, Precision::F32)]
    {
        let mut sequence = Sequence::random(5, [1, 1], 32, None, CacheFormat::Native);
        let mut cpu = cpu(Isa::best(), 1, precision);
        let clean = sequence.run(&mut cpu, 16, || LEN);
        let mut cache = cpu.new_cache(&sequence.layout, 1).unwrap();
        sequence.tensors[tensor][9 * 32] = f32::NAN;
        let out = sequence.step(&mut cpu, &mut cache, &[(0..12, &[0])]);
        assert_eq!(bits(&out[..9 * 32]), bits(&clean[..9 * 32]));
        assert!(out[9 * 32..].iter().all(|value| value.is_nan()));
        assert_eq!(bits(&sequence.step(&mut cpu, &mut cache, &[(0..5, &[0])])), bits(&clean[..5 * 32]));
    }
}

#[test]
#[should_panic = "one place in the cache"]
fn two_rows_may_not_write_to_one_place() {
    let sequence = Sequence::random(6, [1, 1], 32, None, CacheFormat::Native);
    let mut cpu = cpu(Isa::best(), 1, Precision::Int16);
    let mut cache = cpu.new_cache(&sequence.layout, 1).unwrap();
    sequence.step(&mut cpu, &mut cache, &[(0..3, &[0]), (2..4, &[0])]);
}
