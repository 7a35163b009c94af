//! Each kernel against the CPU's on seeded shapes, and against itself in smaller batches.

use fastrand::Rng;
use tokenmill_backend::{
    Backend, CacheFormat, CacheGroup, CacheLayout, Encoding, Float, HeadShape, MatrixSource, Rotations, RowBlock,
    ScanShape, Storage,
};
use tokenmill_conformance::{
    AttentionCase, ExpertsCase, GatesCase, HeadsCase, MadeUp, ProductCase, RecurrentCase, RoutingCase, RowsCase,
    SharedKeysCase, draws, values,
};
use tokenmill_cpu::Precision;
use tokenmill_model::Feature;

use super::{device, devices, share_card};
use crate::self_test::compare_tiles;
use crate::{Options, Rows};

pub const ENCODINGS: [Encoding; 15] = [
    Encoding::Dense(Float::Bf16),
    Encoding::Dense(Float::F16),
    Encoding::Dense(Float::F32),
    Encoding::Fp8 { group: 4096 },
    Encoding::Fp8 { group: 256 },
    Encoding::Fp8 { group: 96 },
    Encoding::Int { bits: 4, group: 128, offsets: true },
    Encoding::Int { bits: 4, group: 96, offsets: false },
    Encoding::Int { bits: 5, group: 64, offsets: true },
    Encoding::Int { bits: 6, group: 16, offsets: false },
    Encoding::Int { bits: 8, group: 4096, offsets: false },
    Encoding::Int { bits: 8, group: 12, offsets: true },
    Encoding::Table { levels: Encoding::FP4_LEVELS, group: 16 },
    Encoding::Table { levels: Encoding::FP4_LEVELS, group: 32 },
    Encoding::Table { levels: &[-127, -99, -80, -60, -45, -30, -17, -5, 1, 9, 20, 33, 50, 70, 90, 113], group: 32 },
];

#[test]
fn the_self_test_passes() {
    let _card = share_card();
    let groups =
        vec![CacheGroup { layers: 1, window: None, heads: HeadShape { query_heads: 2, kv_heads: 1, head_size: 64 } }];
    for device in devices() {
        device.test_products().unwrap();
        device
            .test_the_rest(&CacheLayout {
                block_size: 16,
                format: CacheFormat::Fp8,
                groups: groups.clone(),
                state: Default::default(),
            })
            .unwrap();
    }
}

#[test]
fn the_self_test_of_newer_blocks_passes() {
    let _card = share_card();
    let heads = HeadShape { query_heads: 2, kv_heads: 1, head_size: HeadShape::MAX_SIZE };
    let groups = vec![CacheGroup { layers: 1, window: None, heads }];
    let layout = CacheLayout { block_size: 16, format: CacheFormat::Native, groups, state: Default::default() };
    let features = [Feature::LatentAttention, Feature::SigmoidRouting, Feature::AttentionSinks];
    let device = device(Options::default());
    device.test_features(&features.into(), &layout).unwrap();
    for is_delta in [true, false] {
        device.test_recurrence(128, is_delta).unwrap();
    }
}

#[test]
fn products_of_any_shape() {
    let _card = share_card();
    for device in devices() {
        let mut rng = Rng::with_seed(1);
        for encoding in ENCODINGS {
            for inputs in [rng.usize(8..40), rng.usize(130..700)] {
                let outputs = [rng.usize(16..20), rng.usize(20..140), rng.usize(16..300)];
                device.test_product(&ProductCase { encoding, inputs, outputs, rows: rng.usize(12..140) }).unwrap();
            }
        }
    }
}

#[test]
fn adapters_of_many_inputs_and_outputs() {
    let _card = share_card();
    let case = ProductCase { encoding: ENCODINGS[0], inputs: 2100, outputs: [516, 16, 21], rows: 21 };
    device(Options::default()).test_product(&case).unwrap();
}

#[test]
fn every_tile_and_the_gated_product_give_the_same_bits() {
    let _card = share_card();
    for device in devices() {
        // Blocks go round their rings, and take whole tiles and ragged ones, several each.
        for (encoding, shape, rows) in [
            (4, (300, 390), 130),
            (6, (64, 4200), 3),
            (0, (70, 140), 130),
            (7, (70, 140), 130),
            (9, (70, 140), 130),
            (13, (70, 140), 130),
        ] {
            compare_tiles(&mut device.test_backend(), ENCODINGS[encoding], shape, rows).unwrap();
        }
    }
}

#[test]
fn rows_and_experts_of_any_shape() {
    let _card = share_card();
    for device in devices().into_iter().filter(|device| !device.settings.fp8_activations) {
        for width in [5, 64, 2051] {
            device.test_case(&RowsCase { encoding: ENCODINGS[0], width, rows: 2 }).unwrap();
        }
        for (encoding, experts, per_token, renormalize, rows) in
            [(ENCODINGS[0], 2, 2, true, 150), (ENCODINGS[3], 9, 1, false, 12), (ENCODINGS[6], 260, 4, true, 12)]
        {
            device.test_case(&ExpertsCase { encoding, experts, per_token, renormalize, rows }).unwrap();
        }
    }
}

#[test]
fn attention_of_any_shape() {
    use CacheFormat::{Fp8, Native};
    let _card = share_card();
    let plain = Options::default();
    let single = Options { precision: Precision::F32, ..plain };
    for (options, format, head_size, heads, window, block_size, rows) in [
        (plain, Native, 128, [5, 1], None, 16, 520),
        (plain, Native, 256, [2, 1], Some(40), 48, 550),
        (plain, Native, 64, [70, 1], Some(1), 16, 20),
        (plain, Native, 6, [1, 1], None, 16, 1100),
        (plain, Fp8, 96, [2, 2], Some(257), 32, 600),
        (plain, Fp8, 20, [4, 2], None, 16, 33),
        (plain, Fp8, 160, [3, 1], None, 512, 70),
        (plain, Fp8, 256, [2, 1], None, 16, 140),
        (single, Native, 6, [3, 3], Some(256), 512, 300),
        (single, Fp8, 256, [2, 1], None, 16, 40),
        (Options { no_tensor_cores: true, ..plain }, Native, 40, [2, 1], None, 16, 40),
    ] {
        device(options).test_case(&AttentionCase { head_size, format, heads, window, block_size, rows }).unwrap();
    }
}

#[test]
fn sequences_that_share_a_prefix_have_their_own_bits() {
    use CacheFormat::{Fp8, Native};
    let _card = share_card();
    for (portable_kernels, format, head_size, [query_heads, kv_heads], block_size) in [
        (false, Fp8, 128, [10, 2], 16),
        (false, Native, 64, [31, 1], 48),
        (false, Fp8, 256, [4, 1], 16),
        (false, Native, 21, [2, 2], 32),
        (true, Native, 128, [20, 1], 16),
        (true, Fp8, 200, [2, 1], 16),
        (true, Fp8, 512, [4, 1], 16),
        (true, Native, 576, [11, 1], 16),
    ] {
        let heads = HeadShape { query_heads, kv_heads, head_size };
        device(Options { portable_kernels, ..Options::default() })
            .test_shared_prefixes(heads, format, block_size)
            .unwrap();
    }
}

#[test]
fn wide_heads_sinks_score_caps_and_shared_keys() {
    use CacheFormat::{Fp8, Native};
    let _card = share_card();
    let plain = Options::default();
    let single = Options { precision: Precision::F32, ..plain };
    for (options, format, head_size, heads, window, rows) in [
        (plain, Native, 576, [2, 1], Some(40), 520),
        (plain, Fp8, 512, [6, 2], None, 40),
        (plain, Fp8, 570, [40, 1], None, 19),
        (single, Native, 576, [2, 1], None, 40),
    ] {
        device(options).test_case(&AttentionCase { head_size, format, heads, window, block_size: 16, rows }).unwrap();
    }
    for (options, format, head_size, heads, rows) in [
        (plain, Native, 8, [2, 1], 535),
        (plain, Fp8, 128, [4, 2], 40),
        (plain, Native, 256, [2, 1], 40),
        (plain, Native, 300, [35, 1], 19),
        (single, Native, 20, [4, 2], 40),
    ] {
        device(options).test_case(&SharedKeysCase { head_size, format, heads, rows }).unwrap();
    }
}

#[test]
fn gates_heads_and_routing_of_any_shape() {
    let _card = share_card();
    for device in devices().into_iter().filter(|device| !device.settings.fp8_activations) {
        for (groups, group) in [(1, 5), (9, 32), (3, 257)] {
            device.test_case(&GatesCase { groups, group, rows: 3 }).unwrap();
        }
        for (encoding, heads, inputs, outputs, rows) in [(ENCODINGS[0], 2, 7, 130, 140), (ENCODINGS[6], 5, 260, 9, 12)]
        {
            device.test_case(&HeadsCase { encoding, heads, inputs, outputs, rows }).unwrap();
        }
        for (experts, per_token, sigmoid, groups, renormalize, has_gates) in [
            (5, 2, false, [1, 1], true, true),
            (7, 7, true, [1, 1], false, false),
            (12, 3, true, [3, 1], true, true),
            (80, 4, true, [40, 3], true, false),
        ] {
            let case = RoutingCase { experts, per_token, sigmoid, groups, renormalize, has_gates, rows: 12 };
            device.test_case(&case).unwrap();
        }
    }
}

#[test]
fn recurrences_of_any_shape() {
    let _card = share_card();
    let device = device(Options::default());
    for (key_heads, value_heads, key_size, value_size, taps, rows) in [
        (1, 2, 128, 32, 4, 41),
        (2, 6, 13, 10, 2, 9),
        (3, 3, 256, 7, 16, 21),
        (1, 1, 130, 70, 3, 5),
        (1, 131, 5, 2, 4, 5),
    ] {
        let shape = ScanShape { key_heads, value_heads, key_size, value_size };
        for is_delta in [true, false] {
            device.test_case(&RecurrentCase { shape, is_delta, taps, rows }).unwrap();
        }
    }
}

#[test]
fn rotations_are_the_hosts_at_any_position() {
    let _card = share_card();
    let mut backend = device(Options::default()).backend();
    let mut rng = Rng::with_seed(1);
    let places = Vec::from_iter((0..24).map(|bits| [(); 3].map(|()| rng.u32(..1 << bits))));
    for sections in [None, Some([11, 10])] {
        let frequencies = Vec::from_iter((0..70).map(|pair| 0.8f32.powi(pair)));
        let (rotations, mut rows) = (Rotations { frequencies, amplitude: 1.25, sections }, Rows::default());
        backend.write_rotations(&rotations, &places, &mut rows);
        let (found, expected) = (backend.read(&rows).concat(), rotations.table(&places));
        assert_eq!(found.len(), expected.len());
        assert!(found.iter().zip(expected).all(|(found, expected)| (found - expected).abs() < 1e-6));
    }
}

#[test]
fn values_arrive_whole_as_the_staging_memory_grows() {
    let _card = share_card();
    let mut backend = device(Options::default()).backend();
    for lens in [[10, 20], [200_000, 100_000], [200_000, 100_000], [10, 600_000], [10, 20]] {
        let written = lens.map(|len| {
            let (values, mut rows) = (values(&mut Rng::with_seed(len as u64), len, 1.0), Rows::default());
            backend.write(&values, len, &mut rows);
            (values, rows)
        });
        for (values, rows) in written {
            assert!(backend.read(&rows) == [values]);
        }
    }
}

#[test]
fn sampling() {
    let _card = share_card();
    draws::examine_thoroughly(&mut device(Options::default()).backend()).unwrap();
}

/// A matrix whose last value or scale is not finite.
struct Flawed(MadeUp);

impl MatrixSource for Flawed {
    fn shape(&self) -> (usize, usize) {
        self.0.shape
    }

    fn encoding(&self) -> Encoding {
        self.0.encoding
    }

    fn read(&self, rows: std::ops::Range<usize>, block: &mut RowBlock) -> anyhow::Result<()> {
        self.0.read(rows, block)?;
        match block.scales.last_mut() {
            Some(scale) => *scale = f32::INFINITY,
            None => *block.bytes.last_chunk_mut().unwrap() = [0xFF; 2],
        }
        Ok(())
    }
}

#[test]
fn weights_that_are_not_finite_are_refused() {
    let _card = share_card();
    for device in devices() {
        for encoding in ENCODINGS {
            let loaded = device.backend().load_matrix(&Flawed(MadeUp { seed: 1, shape: (3, 300), encoding }));
            assert_eq!(loaded.err().map(|error| error.to_string()).as_deref(), Some("it has NaN or infinite values"));
        }
    }
}
