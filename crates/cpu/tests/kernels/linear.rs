use std::ops::Range;

use half::{bf16, f16};
use tokenmill_backend::{
    Backend, EncoderInput, Encoding, Float, Input, Linear, MatrixInfo, MatrixSource, RowBlock, Storage, decode_fp8,
};
use tokenmill_cpu::{Cpu, Isa, Precision, Rows};

use crate::{bits, cpu, relative_error, uniform, upload};

pub const ENCODINGS: [Encoding; 17] = [
    Encoding::Dense(Float::Bf16),
    Encoding::Dense(Float::F16),
    Encoding::Dense(Float::F32),
    Encoding::Int { bits: 4, group: 32, offsets: false },
    Encoding::Int { bits: 4, group: 128, offsets: true },
    Encoding::Int { bits: 4, group: 8, offsets: true },
    Encoding::Int { bits: 5, group: 32, offsets: true },
    Encoding::Int { bits: 6, group: 16, offsets: false },
    Encoding::Int { bits: 8, group: 32, offsets: false },
    Encoding::Int { bits: 8, group: 96, offsets: true },
    Encoding::Int { bits: 8, group: 1000, offsets: false },
    Encoding::Fp8 { group: 16 },
    Encoding::Fp8 { group: 128 },
    Encoding::Fp8 { group: 1000 },
    Encoding::Table { levels: Encoding::FP4_LEVELS, group: 16 },
    Encoding::Table { levels: &[-127, -99, -80, -61, -45, -30, -9, 0, 2, 17, 33, 50, 71, 90, 101, 127], group: 32 },
    Encoding::Int { bits: 4, group: 16, offsets: true },
];

/// Of a product with the default precision. From 512 inputs on, codes that fit a byte meet narrow activations.
pub fn error_limit(encoding: Encoding, inputs: usize) -> f64 {
    match encoding {
        Encoding::Int { bits: ..=6, group: 16.., .. } | Encoding::Int { group: 1000, .. } if inputs >= 512 => 1.5e-2,
        Encoding::Table { .. } if inputs >= 512 => 1.5e-2,
        _ => 4e-4,
    }
}

/// Whether products with that many inputs may differ from those of the other instruction sets.
pub fn has_own_bits(isa: Isa, inputs: usize) -> bool {
    isa.is_factored() && inputs >= 512
}

pub struct Weights {
    shape: (usize, usize),
    encoding: Encoding,
    is_vocabulary: bool,
    stored: RowBlock,
    pub real: Vec<f32>,
}

impl Weights {
    pub fn dense(shape: (usize, usize), float: Float, values: &[f32]) -> Self {
        let encode = |&value: &f32| match float {
            Float::Bf16 => bf16::from_f32(value).to_le_bytes().to_vec(),
            Float::F16 => f16::from_f32(value).to_le_bytes().to_vec(),
            Float::F32 => value.to_le_bytes().to_vec(),
        };
        let stored = RowBlock { bytes: values.iter().flat_map(encode).collect(), ..RowBlock::default() };
        Self {
            shape,
            encoding: Encoding::Dense(float),
            is_vocabulary: false,
            real: float.decode(&stored.bytes).collect(),
            stored,
        }
    }

    pub fn random(rng: &mut fastrand::Rng, (outputs, inputs): (usize, usize), encoding: Encoding) -> Self {
        let (group, offsets) = match encoding {
            Encoding::Dense(float) => {
                return Self::dense((outputs, inputs), float, &uniform(rng, outputs * inputs, 1.0));
            }
            Encoding::Int { group, offsets, .. } => (group, offsets),
            Encoding::Fp8 { group } | Encoding::Table { group, .. } => (group, false),
        };
        let groups = inputs.div_ceil(group);
        let code = |_| match encoding {
            Encoding::Int { bits, .. } => (rng.i8(..) >> (8 - bits)) as u8,
            Encoding::Table { .. } => rng.u8(..16),
            _ => rng.u8(..0x7F) | rng.u8(..) & 0x80,
        };
        let level = |code: u8| match encoding {
            Encoding::Int { .. } => f32::from(code as i8),
            Encoding::Table { levels, .. } => f32::from(levels[usize::from(code)]),
            _ => decode_fp8(code),
        };
        let bytes: Vec<u8> = (0..outputs * inputs).map(code).collect();
        let scales = uniform(rng, outputs * groups, 0.1);
        let offsets = uniform(rng, outputs * groups, if offsets { 0.5 } else { 0.0 });
        let real = bytes.iter().enumerate().map(|(at, &code)| {
            let index = at / inputs * groups + at % inputs / group;
            level(code) * scales[index] + offsets[index]
        });
        Self {
            shape: (outputs, inputs),
            encoding,
            is_vocabulary: false,
            real: real.collect(),
            stored: RowBlock { bytes, scales, offsets },
        }
    }

    pub fn times(&self, input: &[f32]) -> Vec<f64> {
        let dot = |a: &[f32], b: &[f32]| a.iter().zip(b).map(|(&a, &b)| f64::from(a) * f64::from(b)).sum::<f64>();
        input.chunks(self.shape.1).flat_map(|x| self.real.chunks(self.shape.1).map(|w| dot(x, w))).collect()
    }

    pub fn load(&self, cpu: &mut Cpu) -> Linear<Cpu> {
        Linear { id: 0, matrix: cpu.load_matrix(self).unwrap(), bias: None }
    }

    /// Also sets `real` to the weights as they were packed.
    fn load_rounded(&mut self, cpu: &mut Cpu) -> Linear<Cpu> {
        let (layer, mut packed) = (self.load(cpu), Rows::default());
        cpu.embed(&layer.matrix, &Vec::from_iter(0..self.shape.0 as u32), 1.0, &mut packed);
        self.real = cpu.read(&packed).concat();
        layer
    }
}

impl MatrixSource for Weights {
    fn shape(&self) -> (usize, usize) {
        self.shape
    }

    fn encoding(&self) -> Encoding {
        self.encoding
    }

    fn info(&self) -> MatrixInfo {
        MatrixInfo { shape: self.shape, encoding: self.encoding, is_vocabulary: self.is_vocabulary }
    }

    fn read(&self, rows: Range<usize>, block: &mut RowBlock) -> anyhow::Result<()> {
        let part = |len: usize| rows.start * (len / self.shape.0)..rows.end * (len / self.shape.0);
        let RowBlock { bytes, scales, offsets } = &self.stored;
        block.bytes = bytes[part(bytes.len())].to_vec();
        block.scales = scales[part(scales.len())].to_vec();
        block.offsets = offsets[part(offsets.len())].to_vec();
        Ok(())
    }
}

fn apply(cpu: &mut Cpu, layer: &Linear<Cpu>, input: &[f32], width: usize) -> Vec<f32> {
    let (input, mut out) = (upload(cpu, input, width), Rows::default());
    cpu.linear(Input::Plain(&input), &mut [layer.store_in(&mut out)], &Default::default());
    cpu.read(&out).concat()
}

#[test]
fn products_are_right_and_have_the_same_bits_everywhere() {
    let mut rng = fastrand::Rng::with_seed(1);
    for precision in [Precision::Int16, Precision::F32] {
        for encoding in ENCODINGS {
            for (outputs, inputs, rows) in [(33, 7, 400), (70, 600, 35), (rng.usize(8..99), rng.usize(1..800), 14)] {
                let weights = Weights::random(&mut rng, (outputs, inputs), encoding);
                let input = uniform(&mut rng, rows * inputs, 3.0);
                let case = format!("{precision:?} {encoding:?} {outputs}x{inputs}");

                let mut portable = cpu(Isa::PORTABLE, 1, precision);
                let layer = weights.load(&mut portable);
                let twin = apply(&mut portable, &layer, &input, inputs);
                let error = relative_error(&twin, &weights.times(&input));
                let limit = if precision == Precision::F32 { 1e-6 } else { error_limit(encoding, inputs) };
                assert!(error < limit, "{case}: error {error}");

                for isa in Isa::available() {
                    let mut cpu = cpu(isa, 2, precision);
                    let layer = weights.load(&mut cpu);
                    let own = has_own_bits(isa, inputs).then(|| apply(&mut cpu, &layer, &input, inputs));
                    let twin = own.as_ref().unwrap_or(&twin);
                    assert!(relative_error(twin, &weights.times(&input)) < limit, "{case} on {isa}");
                    for len in (1..=13).chain([rows]) {
                        let got = apply(&mut cpu, &layer, &input[(rows - len) * inputs..], inputs);
                        assert_eq!(bits(&got), bits(&twin[(rows - len) * outputs..]), "{case}: {len} rows on {isa}");
                    }
                }
            }
        }
    }
}

/// Rows of whole numbers that narrow activations hold exactly: bytes of one sign or of both, beside outliers.
fn whole_rows(rng: &mut fastrand::Rng, rows: usize, inputs: usize) -> Vec<f32> {
    let mut values = Vec::new();
    for row in 0..rows {
        for first in (0..inputs).step_by(256) {
            let len = 256.min(inputs - first);
            let mut group = match row % 3 {
                0 => vec![[127, -127][rng.usize(..2)]; len],
                _ => Vec::from_iter((0..len).map(|at| if at % 4 == 0 && at < 20 { 127 } else { rng.i32(-60..=60) })),
            };
            for outlier in 0..[0, 1, 4][row % 3] {
                group[rng.usize(20..len)] =
                    if outlier == 0 { rng.i32(-16_000..=16_000) } else { rng.i32(-2000..=2000) };
            }
            values.extend(group.into_iter().map(|value| value as f32));
        }
    }
    values
}

#[test]
fn narrow_products_of_whole_numbers_are_those_of_the_packed_weights() {
    let mut rng = fastrand::Rng::with_seed(9);
    let (outputs, inputs, rows) = (40, 608, 15);
    let more = [(4, 16, false), (4, 64, false), (4, 1000, true), (5, 16, true), (6, 128, false)];
    let more = more.map(|(bits, group, offsets)| Encoding::Int { bits, group, offsets });
    for encoding in ENCODINGS.into_iter().chain(more).filter(|&encoding| error_limit(encoding, inputs) > 1e-3) {
        let mut weights = Weights::random(&mut rng, (outputs, inputs), encoding);
        // The extreme codes come closest to overflowing a sum of 16 bits.
        let extremes = match encoding {
            Encoding::Int { bits, .. } => [i8::MIN, i8::MAX].map(|code| (code >> (8 - bits)) as u8),
            _ => [7, 15],
        };
        weights.stored.bytes.chunks_mut(inputs).zip(extremes).for_each(|(row, code)| row.fill(code));
        let input = whole_rows(&mut rng, rows, inputs);
        for isa in Isa::available() {
            let mut cpu = cpu(isa, 1, Precision::Int16);
            let layer = weights.load_rounded(&mut cpu);
            for len in [1, 3, rows] {
                let input = &input[..len * inputs];
                let error = relative_error(&apply(&mut cpu, &layer, input, inputs), &weights.times(input));
                assert!(error < 1e-5, "{encoding:?}, {len} rows on {isa}: {error}");
            }
        }
    }
}

#[test]
fn an_encoders_activations_stay_wide_beside_narrow_weights() {
    let mut rng = fastrand::Rng::with_seed(12);
    let (outputs, inputs, rows) = (40, 544, 17);
    let input = uniform(&mut rng, rows * inputs, 3.0);
    for encoding in ENCODINGS.into_iter().filter(|&encoding| error_limit(encoding, inputs) > 1e-3) {
        let mut weights = Weights::random(&mut rng, (outputs, inputs), encoding);
        for isa in Isa::available() {
            let mut cpu = cpu(isa, 1, Precision::Int16);
            let layer = weights.load_rounded(&mut cpu);
            for len in [1, 3, 4, 6, rows] {
                let input = &input[..len * inputs];
                let (uploaded, mut out) = (upload(&mut cpu, input, inputs), Rows::default());
                cpu.project(EncoderInput::Plain(&uploaded), &mut [layer.store_in(&mut out)]);
                let error = relative_error(&cpu.read(&out).concat(), &weights.times(input));
                assert!(error < 4e-4, "{encoding:?}, {len} rows on {isa}: {error}");
            }
        }
    }
}

#[test]
fn the_largest_tasks_sum_several_groups() {
    let mut rng = fastrand::Rng::with_seed(11);
    let (inputs, rows) = (520, 384);
    let input = uniform(&mut rng, rows * inputs, 3.0);
    for encoding in [ENCODINGS[0], ENCODINGS[3], ENCODINGS[10]] {
        let weights = Weights::random(&mut rng, (3, inputs), encoding);
        let mut cpu = cpu(Isa::best(), 1, Precision::Int16);
        let layer = weights.load(&mut cpu);
        let alone = Vec::from_iter(input.chunks(inputs).flat_map(|row| apply(&mut cpu, &layer, row, inputs)));
        assert!(bits(&apply(&mut cpu, &layer, &input, inputs)) == bits(&alone), "{encoding:?}");
    }
}

#[test]
fn the_vocabulary_is_not_rounded_to_bytes() {
    let mut rng = fastrand::Rng::with_seed(10);
    let (outputs, inputs, rows) = (40, 608, 17);
    // Int8 codes are bytes already.
    for encoding in ENCODINGS.into_iter().filter(|encoding| !matches!(encoding, Encoding::Int { bits: 8, .. })) {
        let weights = Weights { is_vocabulary: true, ..Weights::random(&mut rng, (outputs, inputs), encoding) };
        let input = uniform(&mut rng, rows * inputs, 3.0);
        for isa in Isa::available() {
            let mut cpu = cpu(isa, 1, Precision::Int16);
            let layer = weights.load(&mut cpu);
            assert_eq!(layer.matrix.bytes(), cpu.matrix_bytes(weights.info()));
            let (found, mut embedded) = (apply(&mut cpu, &layer, &input, inputs), Rows::default());
            cpu.embed(&layer.matrix, &Vec::from_iter(0..outputs as u32), 1.0, &mut embedded);
            let real = Vec::from_iter(weights.real.iter().copied().map(f64::from));
            let limit = if isa.is_factored() { error_limit(encoding, inputs) } else { 4e-4 };
            assert!(relative_error(&found, &weights.times(&input)) < limit, "{encoding:?} on {isa}");
            assert!(relative_error(&cpu.read(&embedded).concat(), &real) < limit, "{encoding:?} on {isa}");
            for len in [1, 4, 6] {
                let few = apply(&mut cpu, &layer, &input[..len * inputs], inputs);
                assert_eq!(bits(&few), bits(&found[..len * outputs]), "{encoding:?}: {len} rows on {isa}");
            }
        }
    }
}

#[test]
fn outliers_cost_the_other_narrow_activations_nothing() {
    let mut rng = fastrand::Rng::with_seed(7);
    let (outputs, inputs, rows) = (32, 544, 17);
    let weights = Weights::random(&mut rng, (outputs, inputs), Encoding::Int { bits: 8, group: 1000, offsets: false });
    let plain = uniform(&mut rng, rows * inputs, 1.0);
    let mut spiked = plain.clone();
    for group in spiked.chunks_mut(inputs).flat_map(|row| row.chunks_mut(256)) {
        (0..4).for_each(|_| group[rng.usize(..group.len())] = 360.0 * (rng.f32() - 0.5));
    }
    let results = Isa::available().into_iter().map(|isa| {
        let mut cpu = cpu(isa, 1, Precision::Int16);
        let layer = weights.load(&mut cpu);
        let [plain, spiked] = [&plain, &spiked].map(|input| {
            let found = apply(&mut cpu, &layer, input, inputs);
            let errors = found.iter().zip(weights.times(input)).map(|(&found, exact)| (f64::from(found) - exact).abs());
            (errors.sum::<f64>(), bits(&found))
        });
        assert!(spiked.0 < 1.3 * plain.0, "{isa}: {} against {}", spiked.0, plain.0);
        spiked.1
    });
    assert_eq!(results.collect::<std::collections::HashSet<_>>().len(), 1);
}

#[test]
fn parallel_vectors_of_any_size_do_not_overflow() {
    for size in [1e-12, 1.0, 1e12] {
        let flat = vec![size; 512];
        let spike: Vec<_> = (0..512).map(|at| if at % 256 == 3 { -size } else { 0.0 }).collect();
        for values in [flat, spike] {
            let weights = Weights::dense((1, 512), Float::F32, &values);
            let mut cpu = cpu(Isa::best(), 1, Precision::Int16);
            let layer = weights.load(&mut cpu);
            assert!(relative_error(&apply(&mut cpu, &layer, &values, 512), &weights.times(&values)) < 4e-4);
        }
    }
}

#[test]
fn compact_weights_times_themselves_do_not_overflow() {
    let mut rng = fastrand::Rng::with_seed(2);
    for encoding in ENCODINGS {
        let weights = Weights::random(&mut rng, (40, 512), encoding);
        let mut cpu = cpu(Isa::best(), 1, Precision::Int16);
        let layer = weights.load(&mut cpu);
        let error = relative_error(&apply(&mut cpu, &layer, &weights.real, 512), &weights.times(&weights.real));
        assert!(error < error_limit(encoding, 512), "{encoding:?}: {error}");
    }
}

#[test]
fn the_largest_weights_beside_the_largest_inputs_have_the_same_bits_everywhere() {
    let mut rng = fastrand::Rng::with_seed(6);
    for encoding in ENCODINGS {
        let mut weights = Weights::random(&mut rng, (32, 64), encoding);
        // With all but four of a row near zero, those four reach the limit on an element and not the one on the norm.
        let width = weights.stored.bytes.len() / (32 * 64);
        weights.stored.bytes.chunks_mut(64 * width).for_each(|row| row[4 * width..].fill(0));
        let input: Vec<_> =
            (0..24 * 64).map(|at| if at % 64 < 4 { [1.0, -1.0][rng.usize(..2)] } else { 0.0 }).collect();
        let results = Isa::available().into_iter().map(|isa| {
            let mut cpu = cpu(isa, 1, Precision::Int16);
            let layer = weights.load(&mut cpu);
            bits(&apply(&mut cpu, &layer, &input, 64))
        });
        assert_eq!(results.collect::<std::collections::HashSet<_>>().len(), 1, "{encoding:?}");
    }
}

#[test]
fn a_row_that_is_not_finite_stays_so_and_spares_the_others() {
    for (inputs, encoding) in [(40, ENCODINGS[0]), (520, ENCODINGS[3])] {
        let weights = Weights::random(&mut fastrand::Rng::with_seed(3), (5, inputs), encoding);
        for (isa, bad) in Isa::available().into_iter().flat_map(|isa| [(isa, f32::NAN), (isa, f32::INFINITY)]) {
            let mut input = vec![1.0; 17 * inputs];
            input[16 * inputs + 17] = bad;
            let mut cpu = cpu(isa, 1, Precision::Int16);
            let layer = weights.load(&mut cpu);
            let out = apply(&mut cpu, &layer, &input, inputs);
            assert!(out[..80].iter().all(|value| value.is_finite()) && out[80..].iter().all(|value| value.is_nan()));
        }
    }
}

#[test]
fn weights_that_are_not_finite_are_refused_by_row() {
    let mut values = vec![1.0; 50 * 9];
    values[41 * 9 + 2] = f32::NAN;
    let weights = Weights::dense((50, 9), Float::Bf16, &values);
    for precision in [Precision::Int16, Precision::F32] {
        let error = cpu(Isa::best(), 2, precision).load_matrix(&weights).err().unwrap();
        assert!(error.to_string().contains("row 41"), "{error}");
    }
}

#[test]
fn bf16_weights_are_kept_exactly_but_for_the_smallest() {
    let mut rng = fastrand::Rng::with_seed(5);
    let values: Vec<_> = (0..32 * 256).map(|_| (rng.f32() - 0.5) * 2f32.powi(rng.i32(-12..0))).collect();
    let weights = Weights::dense((32, 256), Float::Bf16, &values);
    for isa in Isa::available() {
        let (mut cpu, mut out) = (cpu(isa, 1, Precision::Int16), Rows::default());
        let table = cpu.load_matrix(&weights).unwrap();
        cpu.embed(&table, &(0..32).collect::<Vec<_>>(), 1.0, &mut out);
        for (kept, real) in cpu.read(&out).concat().into_iter().zip(&weights.real) {
            let allowed = if real.abs() >= 1.0 / 256.0 { 0.0 } else { 2f32.powi(-16) };
            assert!((kept - real).abs() <= allowed, "{isa}: {real} became {kept}");
        }
    }
}

#[test]
fn mxfp4_weights_are_kept_exactly_within_three_exponents_of_the_largest() {
    let mut rng = fastrand::Rng::with_seed(8);
    let encoding = Encoding::Table { levels: Encoding::FP4_LEVELS, group: 32 };
    let mut weights = Weights::random(&mut rng, (32, 576), encoding);
    let spans = weights.stored.bytes.chunks_mut(32).zip(weights.real.chunks_mut(32));
    for (scale, (codes, real)) in weights.stored.scales.iter_mut().zip(spans) {
        *scale = 2f32.powi(rng.i32(-9..=-6));
        if rng.u8(..10) == 0 {
            *scale = 1.0;
            codes.fill(8);
        }
        for (real, &code) in real.iter_mut().zip(&*codes) {
            *real = f32::from(Encoding::FP4_LEVELS[usize::from(code)]) * *scale;
        }
    }
    for isa in Isa::available() {
        let (mut cpu, mut out) = (cpu(isa, 1, Precision::Int16), Rows::default());
        let table = cpu.load_matrix(&weights).unwrap();
        cpu.embed(&table, &Vec::from_iter(0..32), 1.0, &mut out);
        assert!(cpu.read(&out).concat() == weights.real, "{isa}");
    }
}

#[test]
fn embeddings_are_the_rows_of_the_packed_matrix() {
    let mut rng = fastrand::Rng::with_seed(4);
    for (precision, encoding) in ENCODINGS.iter().flat_map(|&e| [(Precision::Int16, e), (Precision::F32, e)]) {
        let weights = Weights::random(&mut rng, (70, 300), encoding);
        let (mut cpu, mut out) = (cpu(Isa::best(), 2, precision), Rows::default());
        let table = cpu.load_matrix(&weights).unwrap();
        cpu.embed(&table, &[69, 0, 33], 2.0, &mut out);
        let exact = [69, 0, 33].iter().flat_map(|row| &weights.real[row * 300..][..300]).map(|&w| 2.0 * f64::from(w));
        assert!(relative_error(&cpu.read(&out).concat(), &exact.collect::<Vec<_>>()) < 4e-4, "{encoding:?}");
    }
}
