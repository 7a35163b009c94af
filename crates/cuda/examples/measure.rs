//! Prints JSON for `benchmarks/gpu_check`: `measure probes`, or `measure timings [small] [portable] [fp8] [KEY=A,B...]`.
//!
//! The keys choose the cases: `only` (kinds of weights, and `attention`), `shape` (as in `5120x27648`) and `rows`.

use std::time::Instant;

use anyhow::{Result, bail};
use serde_json::{Value, json};
use tokenmill_backend::{
    AdaptedRows, Attention, Backend, CacheFormat, CacheGroup, CacheLayout, Encoding, Float, HeadShape, Input, Linear,
    MatrixInfo, Step, Storage,
};
use tokenmill_conformance::{MadeUp, values};
use tokenmill_cpu::{Isa, Machine};
use tokenmill_cuda::{Cuda, CudaDevice, Options, Rows};

const ENCODINGS: [(&str, Encoding); 4] = [
    ("bf16", Encoding::Dense(Float::Bf16)),
    ("fp8", Encoding::Fp8 { group: usize::MAX }),
    ("int4", Encoding::Int { bits: 4, group: 128, offsets: true }),
    ("mxfp4", Encoding::Table { levels: Encoding::FP4_LEVELS, group: 32 }),
];

struct Sizes {
    /// Outputs and inputs.
    matrices: &'static [(usize, usize)],
    rows: &'static [usize],
    /// Operands take turns until they are this large together, so that none stays in the L2 cache.
    rotated_bytes: usize,
    heads: HeadShape,
    context: usize,
    repeats: u32,
}

/// Those of Qwen2.5-32B.
const REAL: Sizes = Sizes {
    matrices: &[(7168, 5120), (5120, 5120), (55296, 5120), (5120, 27648)],
    rows: &[1, 8, 16, 64, 256, 8192],
    rotated_bytes: 256 << 20,
    heads: HeadShape { query_heads: 40, kv_heads: 8, head_size: 128 },
    context: 10_000,
    repeats: 10,
};

/// For a rehearsal on the stand-in.
const SMALL: Sizes = Sizes {
    matrices: &[(128, 256)],
    rows: &[1, 130],
    rotated_bytes: 1,
    heads: HeadShape { query_heads: 2, kv_heads: 1, head_size: 64 },
    context: 96,
    repeats: 1,
};

/// What the command line lists for a key.
fn listed<T>(key: &str, parse: impl Fn(&str) -> Option<T>) -> Option<Vec<T>> {
    let values = std::env::args().find_map(|word| Some(word.strip_prefix(key)?.strip_prefix('=')?.to_owned()))?;
    Some(values.split(',').map(|value| parse(value).unwrap_or_else(|| panic!("`{key}` cannot be {value}"))).collect())
}

fn wants(name: &str) -> bool {
    listed("only", |own| Some(own == name)).is_none_or(|found| found.contains(&true))
}

fn random_rows(backend: &mut Cuda, len: usize, width: usize) -> Rows {
    let mut rows = Rows::default();
    backend.write(&values(&mut fastrand::Rng::with_seed(1), len * width, 1.0), width, &mut rows);
    rows
}

/// The seconds of one call of `work`, once its graph has been captured.
fn time(backend: &mut Cuda, repeats: u32, mut work: impl FnMut(&mut Cuda)) -> Result<f64> {
    let mut run = |count| -> Result<f64> {
        let began = Instant::now();
        for _ in 0..count {
            work(backend);
            backend.flush()?;
        }
        backend.finite(&Rows::default());
        Ok(began.elapsed().as_secs_f64() / f64::from(count))
    };
    run(5)?;
    run(repeats)
}

/// Whether the last row of `out` has the bits that it has alone. Only at these sizes is the card full enough for races.
fn has_its_own_bits(backend: &mut Cuda, layer: &Linear<Cuda>, input: &Rows, out: &Rows, rows: usize) -> bool {
    let [mut last, mut among_all, mut alone] = <[Rows; 3]>::default();
    backend.gather(input, &[rows - 1], &mut last);
    backend.gather(out, &[rows - 1], &mut among_all);
    backend.linear(Input::Plain(&last), &mut [layer.store_in(&mut alone)], &AdaptedRows::default());
    backend.read(&among_all) == backend.read(&alone)
}

/// Each time includes the kernel that prepares the input.
fn products(device: &CudaDevice, sizes: &Sizes) -> Result<Vec<Value>> {
    let shapes = listed("shape", |shape| shape.split_once('x').and_then(|(a, b)| a.parse().ok().zip(b.parse().ok())));
    let row_counts = listed("rows", |rows| rows.parse().ok());
    let mut results = Vec::new();
    for (name, encoding) in ENCODINGS.into_iter().filter(|(name, _)| wants(name)) {
        for &(outputs, inputs) in shapes.as_deref().unwrap_or(sizes.matrices) {
            let mut backend = device.backend();
            let bytes = backend.matrix_bytes(MatrixInfo { shape: (outputs, inputs), encoding, is_vocabulary: false });
            let mut layers = Vec::new();
            for id in 0..sizes.rotated_bytes.div_ceil(bytes).max(2) {
                let matrix = backend.load_matrix(&MadeUp { seed: id as u64, shape: (outputs, inputs), encoding })?;
                layers.push(Linear { id, matrix, bias: None });
            }
            for &rows in row_counts.as_deref().unwrap_or(sizes.rows) {
                let input = random_rows(&mut backend, rows, inputs);
                let mut out = Rows::default();
                let all = time(&mut backend, sizes.repeats, |backend| {
                    for layer in &layers {
                        backend.linear(Input::Plain(&input), &mut [layer.store_in(&mut out)], &AdaptedRows::default());
                    }
                })?;
                let seconds = all / layers.len() as f64;
                results.push(json!({
                    "weights": name, "outputs": outputs, "inputs": inputs, "rows": rows, "bytes": bytes, "seconds": seconds,
                    "same_bits": has_its_own_bits(&mut backend, &layers[layers.len() - 1], &input, &out, rows),
                }));
            }
        }
    }
    Ok(results)
}

fn attention(device: &CudaDevice, sizes: &Sizes, format: CacheFormat, users: usize) -> Result<Vec<Value>> {
    const BLOCK: usize = 16;
    let &Sizes { heads, context, .. } = sizes;
    let layers = sizes.rotated_bytes.div_ceil(2 * users * context * heads.kv_heads * heads.head_size);
    let layout = CacheLayout {
        block_size: BLOCK,
        format,
        groups: vec![CacheGroup { layers, window: None, heads }],
        state: Default::default(),
    };
    let blocks = context.div_ceil(BLOCK) as u32;
    let mut backend = device.backend();
    let mut cache = backend.new_cache(&layout, users * blocks as usize)?;
    let mut results = Vec::new();
    // The prompts fill the cache that decode then reads.
    for (phase, tokens) in [("prefill", context), ("decode", 1)] {
        let mut step = Step::default();
        for user in 0..users as u32 {
            step.push(&vec![0; tokens], context - tokens, &[Vec::from_iter(user * blocks..(user + 1) * blocks)]);
        }
        let widths = [heads.query_heads, heads.kv_heads, heads.kv_heads, 1].map(|count| count * heads.head_size);
        let [queries, keys, values, rotations] = widths.map(|width| random_rows(&mut backend, users * tokens, width));
        let plan = backend.plan(&cache, &step);
        let mut out = Rows::default();
        let all = time(&mut backend, if tokens == 1 { sizes.repeats } else { 1 }, |backend| {
            for slot in 0..layers {
                let fp8_scales = vec![[1.0; 2]; heads.kv_heads];
                let layer = Attention { fp8_scales, ..Attention::plain(0, slot, 0.1) };
                backend.attention(&layer, &plan, [&queries, &keys, &values], &rotations, &mut cache, &mut out);
            }
        })?;
        results.push(json!({
            "phase": phase, "cache": format!("{format:?}"), "users": users, "context": context,
            "query_heads": heads.query_heads, "kv_heads": heads.kv_heads, "head_size": heads.head_size,
            "bytes": users * blocks as usize * backend.block_bytes(&layout) / layers, "seconds": all / layers as f64,
        }));
    }
    Ok(results)
}

fn main() -> Result<()> {
    let words = Vec::from_iter(std::env::args().skip(1));
    let has = |word: &str| words.iter().any(|own| own == word);
    let machine = Machine::new(Isa::best(), std::thread::available_parallelism()?)?;
    let options = Options { portable_kernels: has("portable"), fp8_activations: has("fp8"), ..Default::default() };
    let report = if has("probes") {
        // They explain a self-test that fails, and so must run without one.
        let device = CudaDevice::untested(0, machine, options)?;
        json!({ "device": device.to_string(), "probes": device.probe()? })
    } else if has("timings") {
        let device = CudaDevice::open(0, machine, options)?;
        let sizes = if has("small") { &SMALL } else { &REAL };
        let mut attended = Vec::new();
        for format in [CacheFormat::Native, CacheFormat::Fp8].into_iter().filter(|_| wants("attention")) {
            for users in [1, 8] {
                attended.extend(attention(&device, sizes, format, users)?);
            }
        }
        json!({ "arithmetic": device.arithmetic(), "products": products(&device, sizes)?, "attention": attended })
    } else {
        bail!("the first word is `probes` or `timings`");
    };
    println!("{report}");
    Ok(())
}
