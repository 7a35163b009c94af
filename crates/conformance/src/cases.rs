//! Small computations that any back end can run, on the same made-up data each time.

use std::fmt::Debug;
use std::ops::Range;

use anyhow::Result;
use fastrand::Rng;
use half::{bf16, f16};
use tokenmill_backend::{
    Activation, AdaptedRows, Adapter, Attention, Backend, CacheFormat, CacheGroup, CacheLayout, Encoding, Experts,
    Float, HeadShape, Input, Linear, LowRankSource, MatrixSource, Mlp, Norm, Routing, RowBlock, Step,
};
use tokenmill_cpu::Precision;

/// Of a row's largest value: for sums in another order, for values in half precision, and for a different FP8 code.
pub(crate) const SINGLE: f32 = 1e-4;
const HALF: f32 = 5e-3;
const FP8: f32 = 2e-2;

pub trait Case: Debug {
    /// Rows of results, in an order that does not depend on how many rows go through at a time.
    fn run<B: Backend>(&self, backend: &mut B, batch: usize) -> Result<Vec<Vec<f32>>>;

    fn small_batch(&self) -> usize {
        11
    }

    fn tolerance(&self, tensor_cores: bool, _: Precision) -> f32 {
        if tensor_cores { HALF } else { SINGLE }
    }
}

pub fn values(rng: &mut Rng, len: usize, size: f32) -> Vec<f32> {
    (0..len).map(|_| (2.0 * rng.f32() - 1.0) * size).collect()
}

pub(crate) fn batches(rows: usize, batch: usize) -> impl Iterator<Item = Range<usize>> {
    (0..rows).step_by(batch).map(move |first| first..rows.min(first.saturating_add(batch)))
}

pub(crate) fn written<B: Backend>(backend: &mut B, values: &[f32], width: usize, rows: &Range<usize>) -> B::Rows {
    let mut written = B::Rows::default();
    backend.write(&values[rows.start * width..rows.end * width], width, &mut written);
    written
}

/// Row by row, each of `results` in turn.
pub(crate) fn collect<B: Backend>(backend: &mut B, results: &[&B::Rows], into: &mut Vec<Vec<f32>>) {
    let all: Vec<_> = results.iter().map(|rows| backend.read(rows)).collect();
    into.extend((0..all[0].len()).flat_map(|row| all.iter().map(move |rows| rows[row].to_vec())));
}

pub struct MadeUp {
    pub seed: u64,
    pub shape: (usize, usize),
    pub encoding: Encoding,
}

impl MatrixSource for MadeUp {
    fn shape(&self) -> (usize, usize) {
        self.shape
    }

    fn encoding(&self) -> Encoding {
        self.encoding
    }

    fn read(&self, rows: Range<usize>, block: &mut RowBlock) -> Result<()> {
        *block = RowBlock::default();
        let (inputs, size) = (self.shape.1, (self.shape.1 as f32).sqrt().recip());
        for row in rows {
            let mut rng = Rng::with_seed(self.seed << 20 | row as u64);
            let (group, largest, offsets) = match self.encoding {
                Encoding::Dense(float) => {
                    for value in values(&mut rng, inputs, size) {
                        match float {
                            Float::Bf16 => block.bytes.extend(bf16::from_f32(value).to_le_bytes()),
                            Float::F16 => block.bytes.extend(f16::from_f32(value).to_le_bytes()),
                            Float::F32 => block.bytes.extend(value.to_le_bytes()),
                        }
                    }
                    continue;
                }
                Encoding::Fp8 { group } => {
                    // Every other row has only small codes, so that the subnormal ones count.
                    let (end, largest) = if row % 2 == 0 { (0x7F, 448.0) } else { (0x10, 1.0 / 32.0) };
                    block.bytes.extend((0..inputs).map(|_| rng.u8(..end) | rng.u8(..) & 0x80));
                    (group, largest, false)
                }
                Encoding::Int { bits, group, offsets } => {
                    block.bytes.extend((0..inputs).map(|_| (rng.i8(..) >> (8 - bits)) as u8));
                    (group, f32::from(1u16 << (bits - 1)), offsets)
                }
                Encoding::Table { levels, group } => {
                    block.bytes.extend((0..inputs).map(|_| rng.u8(..16)));
                    (group, levels.iter().fold(1.0, |largest, &level| f32::from(level).abs().max(largest)), false)
                }
            };
            block.scales.extend((0..inputs.div_ceil(group)).map(|_| (0.5 + rng.f32()) * size / largest));
            block.offsets.extend(values(&mut rng, inputs.div_ceil(group) * usize::from(offsets), size / 4.0));
        }
        Ok(())
    }
}

/// Makes up layers, and an adapter for them.
pub(crate) struct Maker<'a, B: Backend> {
    backend: &'a mut B,
    encoding: Encoding,
    pub rng: Rng,
    updates: Vec<Option<B::LowRank>>,
}

impl<'a, B: Backend> Maker<'a, B> {
    pub fn new(backend: &'a mut B, encoding: Encoding) -> Self {
        Self { backend, encoding, rng: Rng::with_seed(1), updates: Vec::new() }
    }

    /// Layers differ in whether they have a bias and an update, and in its rank.
    pub fn linear(&mut self, (outputs, inputs): (usize, usize)) -> Result<Linear<B>> {
        let id = self.updates.len();
        let rank = [3, 18, 0, 1][id % 4];
        let (a, b) = (values(&mut self.rng, rank * inputs, 0.1), values(&mut self.rng, outputs * rank, 0.2));
        let update = (rank > 0).then(|| self.backend.load_low_rank(LowRankSource { rank, a: &a, b: &b, scale: 0.5 }));
        self.updates.push(update.transpose()?);
        let source = MadeUp { seed: id as u64, shape: (outputs, inputs), encoding: self.encoding };
        let bias = id.is_multiple_of(2).then(|| self.backend.load_vector(&values(&mut self.rng, outputs, 0.3)));
        Ok(Linear { id, matrix: self.backend.load_matrix(&source)?, bias })
    }

    pub fn mlp(&mut self, width: usize, inner: usize, activation: Activation) -> Result<Mlp<B>> {
        let (gate, up) = (self.linear((inner, width))?, self.linear((inner, width))?);
        Ok(Mlp { gate: Some(gate), up, down: self.linear((width, inner))?, activation })
    }

    pub fn vector(&mut self, len: usize, size: f32) -> B::Vector {
        self.backend.load_vector(&values(&mut self.rng, len, size))
    }

    pub fn norm(&mut self, width: usize) -> Norm<B> {
        Norm { weight: self.vector(width, 2.0), eps: 0.01 }
    }

    /// Gives the adapter to two rows in three.
    pub fn finish(self) -> impl Fn(&Range<usize>) -> AdaptedRows + use<B> {
        let adapter = Adapter::new::<B>(self.updates);
        move |rows| AdaptedRows::new(rows.clone().map(|row| (row % 3 != 1).then_some(&adapter)))
    }
}

/// Three layers on a normalised input, and the first as an embedding.
#[derive(Debug)]
pub struct ProductCase {
    pub encoding: Encoding,
    pub inputs: usize,
    pub outputs: [usize; 3],
    pub rows: usize,
}

impl Case for ProductCase {
    fn run<B: Backend>(&self, backend: &mut B, batch: usize) -> Result<Vec<Vec<f32>>> {
        let mut maker = Maker::new(backend, self.encoding);
        let [first, second, third] = self.outputs.map(|outputs| maker.linear((outputs, self.inputs)));
        let (layers, norm) = ([first?, second?, third?], maker.norm(self.inputs));
        let (input, adapted) = (values(&mut maker.rng, self.rows * self.inputs, 3.0), maker.finish());
        let mut results = Vec::new();
        for rows in batches(self.rows, batch) {
            let (input, [mut a, mut b, mut c, mut embedded]) =
                (written(backend, &input, self.inputs, &rows), <[B::Rows; 4]>::default());
            let outputs = &mut [layers[0].store_in(&mut a), layers[1].store_in(&mut b), layers[2].store_in(&mut c)];
            backend.linear(Input::Normed(&input, &norm), outputs, &adapted(&rows));
            let tokens: Vec<_> = rows.map(|row| ((self.outputs[0] - 1 + 7 * row) % self.outputs[0]) as u32).collect();
            backend.embed(&layers[0].matrix, &tokens, 1.5, &mut embedded);
            collect(backend, &[&a, &b, &c, &embedded], &mut results);
        }
        Ok(results)
    }
}

/// An MLP with each activation, and the operations around it.
#[derive(Debug)]
pub struct RowsCase {
    pub encoding: Encoding,
    pub width: usize,
    pub rows: usize,
}

impl Case for RowsCase {
    fn run<B: Backend>(&self, backend: &mut B, batch: usize) -> Result<Vec<Vec<f32>>> {
        let mut maker = Maker::new(backend, self.encoding);
        let (mlp, norm) = (maker.mlp(self.width, 21, Activation::Silu)?, maker.norm(self.width));
        let (input, adapted) = (values(&mut maker.rng, self.rows * self.width, 3.0), maker.finish());
        let mut results = Vec::new();
        for rows in batches(self.rows, batch) {
            let [mut gate, mut up, mut down, mut sums] = <[B::Rows; 4]>::default();
            let (all, adapted) = (written(backend, &input, self.width, &(0..self.rows)), adapted(&rows));
            backend.gather(&all, &Vec::from_iter(rows.map(|row| self.rows - 1 - row)), &mut sums);
            backend.linear(
                Input::Plain(&sums),
                &mut [mlp.gated()[0].store_in(&mut gate), mlp.up.store_in(&mut up)],
                &adapted,
            );
            let gated = |activation| Input::Gated { gate: &gate, up: &up, activation };
            backend.linear(gated(Activation::Silu), &mut [mlp.down.store_in(&mut down)], &adapted);
            backend.linear(gated(Activation::GeluTanh), &mut [mlp.down.add_to(&mut sums)], &adapted);
            backend.add_normed(&down, &norm, &mut sums);
            collect(backend, &[&down, &sums], &mut results);
        }
        let flawed = written(backend, &[1.0, 2.0, f32::NAN, 1.0, 1.0, f32::NEG_INFINITY], 2, &(0..3));
        results.push(backend.finite(&flawed).into_iter().map(f32::from).collect());
        // A step that overlaps the last has no check but its draws, so a norm must not turn an overflow into zeros.
        let (huge, mut out) = (written(backend, &vec![1e20; self.width], self.width, &(0..1)), B::Rows::default());
        backend.linear(Input::Normed(&huge, &norm), &mut [mlp.up.store_in(&mut out)], &Default::default());
        results.push(backend.finite(&out).into_iter().map(f32::from).collect());
        Ok(results)
    }

    fn small_batch(&self) -> usize {
        1
    }
}

#[derive(Debug)]
pub struct ExpertsCase {
    pub encoding: Encoding,
    pub experts: usize,
    pub per_token: usize,
    pub renormalize: bool,
    pub rows: usize,
}

impl Case for ExpertsCase {
    fn run<B: Backend>(&self, backend: &mut B, batch: usize) -> Result<Vec<Vec<f32>>> {
        const WIDTH: usize = 40;
        let mut maker = Maker::new(backend, self.encoding);
        let experts = (0..self.experts).map(|_| maker.mlp(WIDTH, 20, Activation::Silu)).collect::<Result<_>>()?;
        let (router, norm) = (maker.linear((self.experts, WIDTH))?, maker.norm(WIDTH));
        let layer = Experts { router, experts, routing: Routing::softmax(self.per_token, self.renormalize) };
        // The norm makes these large again, so the experts' part of each sum shows.
        let (input, adapted) = (values(&mut maker.rng, self.rows * WIDTH, 0.2), maker.finish());
        let mut results = Vec::new();
        for rows in batches(self.rows, batch) {
            let mut sums = written(backend, &input, WIDTH, &rows);
            // `alone` starts with values, which must be replaced and not added to.
            let mut alone = written(backend, &input, WIDTH, &rows);
            backend.experts(&layer, &norm, &mut sums, Some(&mut alone), &adapted(&rows));
            backend.experts(&layer, &norm, &mut sums, None, &adapted(&rows));
            let (mut again, mut unadapted) = (written(backend, &input, WIDTH, &rows), B::Rows::default());
            backend.experts(&layer, &norm, &mut again, Some(&mut unadapted), &AdaptedRows::default());
            collect(backend, &[&sums, &alone, &unadapted], &mut results);
        }
        Ok(results)
    }
}

/// One sequence, in blocks that are out of order, with norms on its heads and half of each head rotated.
#[derive(Debug)]
pub struct AttentionCase {
    pub head_size: usize,
    pub format: CacheFormat,
    /// Of queries, and of keys and values.
    pub heads: [usize; 2],
    pub window: Option<usize>,
    pub block_size: usize,
    pub rows: usize,
}

impl Case for AttentionCase {
    fn run<B: Backend>(&self, backend: &mut B, batch: usize) -> Result<Vec<Vec<f32>>> {
        let Self { head_size, format, heads: [query_heads, kv_heads], window, block_size, rows } = *self;
        let heads = HeadShape { query_heads, kv_heads, head_size };
        let layout = CacheLayout {
            block_size,
            format,
            groups: vec![CacheGroup { layers: 2, window, heads }],
            state: Default::default(),
        };
        let table = vec![Vec::from_iter((0..rows.div_ceil(block_size) as u32).rev())];
        let mut cache = backend.new_cache(&layout, table[0].len())?;
        let mut maker = Maker::new(backend, Encoding::Dense(Float::F32));
        let layer = Attention {
            query_norm: Some(maker.norm(head_size)),
            key_norm: Some(maker.norm(head_size)),
            fp8_scales: (0..kv_heads).map(|head| [0.5, 0.004 * (head + 1) as f32]).collect(),
            ..Attention::plain(0, 1, (head_size as f32).sqrt().recip())
        };
        let (widths, rotated) =
            ([query_heads, kv_heads, kv_heads].map(|heads| heads * head_size), head_size.div_ceil(4) * 2);
        let inputs = widths.map(|width| values(&mut maker.rng, rows * width, 2.0));
        let angles = values(&mut maker.rng, rows * rotated, 1.0);
        let mut results = Vec::new();
        for rows in batches(rows, batch) {
            let mut step = Step::default();
            step.push(&vec![0; rows.len()], rows.start, &table);
            let [q, k, v] = [0, 1, 2].map(|which| written(backend, &inputs[which], widths[which], &rows));
            let (angles, plan) = (written(backend, &angles, rotated, &rows), backend.plan(&cache, &step));
            let mut out = B::Rows::default();
            backend.attention(&layer, &plan, [&q, &k, &v], &angles, &mut cache, &mut out);
            collect(backend, &[&out], &mut results);
        }
        Ok(results)
    }

    /// The last batch has one to three rows, as in decode.
    fn small_batch(&self) -> usize {
        (self.rows - 1) / 3
    }

    fn tolerance(&self, _: bool, precision: Precision) -> f32 {
        cache_tolerance(self.format, precision)
    }
}

pub(crate) fn cache_tolerance(format: CacheFormat, precision: Precision) -> f32 {
    match (format, precision) {
        (CacheFormat::Fp8, _) => FP8,
        (_, Precision::F32) => SINGLE,
        _ => HALF,
    }
}
