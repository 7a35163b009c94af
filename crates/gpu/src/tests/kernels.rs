//! Each kernel against its twin on the CPU, and against itself in smaller batches.

use std::sync::Arc;

use fastrand::Rng;
use tokenmill_backend::{CacheFormat, Encoding, Float};
use tokenmill_conformance::{AttentionCase, ExpertsCase, ProductCase, RowsCase, draws};
use tokenmill_cpu::Precision;

use super::{device, every_format, machine};
use crate::open::Found;
use crate::self_test::{self, Examiner, Visitor};
use crate::store::Store;
use crate::{Gpu, GpuDevice};

const ENCODINGS: [Encoding; 11] = [
    Encoding::Dense(Float::Bf16),
    Encoding::Dense(Float::F16),
    Encoding::Dense(Float::F32),
    Encoding::Fp8 { group: 4096 },
    Encoding::Fp8 { group: 96 },
    Encoding::Int { bits: 4, group: 128, offsets: true },
    Encoding::Int { bits: 4, group: 32, offsets: false },
    Encoding::Int { bits: 5, group: 32, offsets: true },
    Encoding::Int { bits: 6, group: 16, offsets: false },
    Encoding::Int { bits: 8, group: 12, offsets: true },
    Encoding::Table { levels: Encoding::FP4_LEVELS, group: 16 },
];

fn products_of_any_shape(device: &GpuDevice) {
    let backend = || device.backend();
    self_test::run(&every_format(64, CacheFormat::Native), &backend).unwrap();
    let mut rng = Rng::with_seed(1);
    for encoding in ENCODINGS {
        for inputs in [rng.usize(8..40), rng.usize(40..1200)] {
            let outputs = [rng.usize(4..20), rng.usize(20..140), rng.usize(4..300)];
            Examiner(&backend).visit(&ProductCase { encoding, inputs, outputs, rows: rng.usize(12..140) }).unwrap();
        }
    }
    let encoding = ENCODINGS[0];
    for width in [5, 64, 2051] {
        Examiner(&backend).visit(&RowsCase { encoding, width, rows: 2 }).unwrap();
    }
    for (experts, per_token, renormalize, rows) in [(2, 2, true, 150), (9, 1, false, 12), (260, 4, true, 12)] {
        Examiner(&backend).visit(&ExpertsCase { encoding, experts, per_token, renormalize, rows }).unwrap();
    }
}

#[test]
fn products_in_single_precision() {
    products_of_any_shape(&device(Precision::F32));
}

#[test]
fn products_on_tensor_cores() {
    let device = device(Precision::Int16);
    assert_eq!(
        device.arithmetic(),
        "with tensor cores",
        "{device} has no tensor cores; lavapipe has them from Mesa 26"
    );
    products_of_any_shape(&device);
}

#[test]
fn matrices_and_adapters_may_span_buffers() {
    let mut queue = Found::new(0).unwrap().new_queue().unwrap();
    queue.traits.max_buffer_bytes = 1 << 19;
    let (queue, encoding) = (Arc::new(queue), ENCODINGS[0]);
    let backend = || Gpu::new(queue.clone(), machine(), Precision::F32, false, Store::new(Default::default(), 1 << 30));
    Examiner(&backend).visit(&ProductCase { encoding, inputs: 1200, outputs: [250, 90, 130], rows: 20 }).unwrap();
    Examiner(&backend)
        .visit(&ExpertsCase { encoding, experts: 100, per_token: 3, renormalize: true, rows: 20 })
        .unwrap();
    let (format, heads) = (CacheFormat::Native, [2, 1]);
    Examiner(&backend)
        .visit(&AttentionCase { head_size: 32, format, heads, window: None, block_size: 16, rows: 1000 })
        .unwrap();
}

#[test]
fn attention_of_any_shape() {
    use CacheFormat::{Fp8, Native};
    for (precision, format, head_size, heads, window, block_size, rows) in [
        (Precision::Int16, Native, 128, [10, 2], None, 16, 520),
        (Precision::Int16, Native, 256, [2, 1], Some(40), 48, 300),
        (Precision::Int16, Native, 64, [18, 1], Some(1), 16, 20),
        (Precision::Int16, Fp8, 128, [2, 2], Some(257), 32, 600),
        (Precision::Int16, Fp8, 20, [4, 2], None, 16, 33),
        (Precision::F32, Native, 6, [3, 3], Some(256), 512, 770),
    ] {
        let (device, case) = (device(precision), AttentionCase { head_size, format, heads, window, block_size, rows });
        Examiner(&|| device.backend()).visit(&case).unwrap();
    }
}

#[test]
fn sampling() {
    draws::examine_thoroughly(&mut device(Precision::F32).backend()).unwrap();
}
