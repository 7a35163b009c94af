//! Products and attention against plain loops in float64, and a row's bits in batches of every kind of size.

use fastrand::Rng;
use tokenmill_backend::{
    AdaptedRows, Attention, Backend, CacheFormat, CacheGroup, CacheLayout, Encoding, HeadShape, Input, Linear,
    MatrixSource, RowBlock, Step, Storage,
};
use tokenmill_conformance::{MadeUp, values};

use super::kernels::ENCODINGS;
use super::{devices, share_card};
use crate::kernels::Products;
use crate::matrix::SourceRow;
use crate::{Cuda, Rows};

const BATCHES: [usize; 6] = [1, 7, 8, 9, 64, 129];

fn written(backend: &mut Cuda, values: &[f32], width: usize) -> Rows {
    let mut rows = Rows::default();
    backend.write(values, width, &mut rows);
    rows
}

fn dot(a: &[f32], b: &[f32]) -> f64 {
    a.iter().zip(b).map(|(&a, &b)| f64::from(a) * f64::from(b)).sum()
}

/// The norm of the difference, over that of `expected`.
fn relative_error(found: &[f32], expected: &[f64]) -> f64 {
    assert_eq!(found.len(), expected.len());
    let wrong: f64 = found.iter().zip(expected).map(|(&found, expected)| (f64::from(found) - expected).powi(2)).sum();
    (wrong / expected.iter().map(|value| value * value).sum::<f64>()).sqrt()
}

fn bits(values: &[f32]) -> &[u32] {
    bytemuck::cast_slice(values)
}

#[test]
fn products() {
    const ROWS: usize = 2048;
    const CHECKED_ROWS: usize = 16;
    let _card = share_card();
    let (outputs, inputs) = (40, 200);
    let mut input = values(&mut Rng::with_seed(1), ROWS * inputs, 1.0);
    // Trained models have channels that are far larger than float16 can hold.
    input[3] = 1e6;
    for device in devices() {
        for encoding in [ENCODINGS[0], ENCODINGS[3], ENCODINGS[6], ENCODINGS[9], ENCODINGS[12]] {
            let is_fp8 = matches!(encoding, Encoding::Fp8 { .. });
            let limit = match device.settings.products {
                Products::Fma if encoding == ENCODINGS[0] => 1e-6,
                _ if device.settings.fp8_activations && is_fp8 => 4e-2,
                Products::Mma | Products::Wgmma if !device.settings.fp8_activations => 1e-3,
                // Another device has the same kernel.
                _ => continue,
            };
            let mut backend = device.test_backend();
            let source = MadeUp { seed: 1, shape: (outputs, inputs), encoding };
            let layer = Linear { id: 0, matrix: backend.load_matrix(&source).unwrap(), bias: None };
            let mut multiply = |input: &[f32]| {
                let mut out = Rows::default();
                let input = written(&mut backend, input, inputs);
                backend.linear(Input::Plain(&input), &mut [layer.store_in(&mut out)], &AdaptedRows::default());
                backend.read(&out).concat()
            };
            let all = multiply(&input);

            let mut block = RowBlock::default();
            source.read_levels(0..outputs, &mut block).unwrap();
            let weights =
                Vec::from_iter((0..outputs).map(|row| SourceRow::of(&block, row, outputs, encoding).values()));
            let errors = input.chunks(inputs).zip(all.chunks(outputs)).take(CHECKED_ROWS).map(|(row, found)| {
                relative_error(found, &Vec::from_iter(weights.iter().map(|weights| dot(weights, row))))
            });
            let error = errors.fold(0.0, |largest, error| if error < largest { largest } else { error });
            println!("{encoding:?} {}: {error:.1e}", device.arithmetic());
            assert!(error <= limit);

            // The last rows move to other places of other tiles.
            for rows in BATCHES {
                let found = multiply(&input[(ROWS - rows) * inputs..]);
                assert!(bits(&found) == bits(&all[(ROWS - rows) * outputs..]), "the bits differ among {rows} rows");
            }
        }
    }
}

#[test]
fn attention() {
    const LEN: usize = 1100;
    const SIZE: usize = 32;
    let _card = share_card();
    let mut rng = Rng::with_seed(1);
    let [queries, keys, own_values] = [(); 3].map(|()| values(&mut rng, LEN * SIZE, 2.0));
    let scale = 0.3;
    let query = &queries[(LEN - 1) * SIZE..];
    let weights = Vec::from_iter(keys.chunks(SIZE).map(|key| (dot(key, query) * f64::from(scale)).exp()));
    let weighted = |at: usize| {
        weights.iter().zip(own_values.chunks(SIZE)).map(|(weight, value)| weight * f64::from(value[at])).sum::<f64>()
    };
    let expected = Vec::from_iter((0..SIZE).map(|at| weighted(at) / weights.iter().sum::<f64>()));

    let heads = HeadShape { query_heads: 1, kv_heads: 1, head_size: SIZE };
    let groups = vec![CacheGroup { layers: 1, window: None, heads }];
    let layout = CacheLayout { block_size: 16, format: CacheFormat::Native, groups, state: Default::default() };
    let table = [Vec::from_iter(0..LEN.div_ceil(16) as u32)];
    let layer = Attention::plain(0, 0, scale);
    for (device, limit) in devices().into_iter().zip([1e-5, 2e-3]) {
        let mut backend = device.backend();
        let mut cache = backend.new_cache(&layout, table[0].len()).unwrap();
        let mut attend = |rows: usize| {
            let mut step = Step::default();
            step.push(&vec![0; rows], LEN - rows, &table);
            let inputs =
                [&queries, &keys, &own_values].map(|all| written(&mut backend, &all[(LEN - rows) * SIZE..], SIZE));
            let plan = backend.plan(&cache, &step);
            let mut out = Rows::default();
            backend.attention(&layer, &plan, inputs.each_ref(), &Rows::default(), &mut cache, &mut out);
            backend.read(&out).concat()
        };
        let all = attend(LEN);
        let error = relative_error(&all[(LEN - 1) * SIZE..], &expected);
        println!("attention {}: {error:.1e}", device.arithmetic());
        assert!(error <= limit);
        for rows in BATCHES {
            assert!(bits(&attend(rows)) == bits(&all[(LEN - rows) * SIZE..]), "the bits differ among {rows} rows");
        }
    }
}
