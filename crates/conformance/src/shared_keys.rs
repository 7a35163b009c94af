//! A case for attention with sinks, a score cap, and a layer that reads another's keys.

use anyhow::Result;
use tokenmill_backend::{
    Attention, Backend, CacheFormat, CacheGroup, CacheLayout, Encoding, Float, HeadShape, StateLayout, Step,
};
use tokenmill_cpu::Precision;

use crate::cases::{Case, Maker, batches, cache_tolerance, collect, values, written};

const BLOCK_SIZE: usize = 16;
const ROTATED: usize = 4;
/// The reader has a row at each multiple of this.
const READER_STEP: usize = 13;

/// A layer with sinks writes the cache. A layer with a score cap then reads it for some rows, by a second plan.
#[derive(Debug)]
pub struct SharedKeysCase {
    pub head_size: usize,
    pub format: CacheFormat,
    /// Of queries, and of keys and values.
    pub heads: [usize; 2],
    pub rows: usize,
}

impl Case for SharedKeysCase {
    fn run<B: Backend>(&self, backend: &mut B, batch: usize) -> Result<Vec<Vec<f32>>> {
        let Self { head_size, format, heads: [query_heads, kv_heads], rows } = *self;
        // The first group only gives the cache a second shape.
        let groups =
            [HeadShape { query_heads: 3, kv_heads: 3, head_size: 40 }, HeadShape { query_heads, kv_heads, head_size }];
        let groups = groups.map(|heads| CacheGroup { layers: 2, window: None, heads }).into();
        let layout = CacheLayout { block_size: BLOCK_SIZE, format, groups, state: StateLayout::default() };
        let blocks = rows.div_ceil(BLOCK_SIZE);
        let tables = [0, 1].map(|group| Vec::from_iter((0..blocks as u32).rev().map(|block| 2 * block + group)));
        let mut cache = backend.new_cache(&layout, 2 * blocks)?;

        let mut maker = Maker::new(backend, Encoding::Dense(Float::F32));
        let scale = (head_size as f32).sqrt().recip();
        let plain = || Attention { fp8_scales: vec![[0.5, 0.004]; kv_heads], ..Attention::plain(1, 1, scale) };
        let writer = Attention { sinks: values(&mut maker.rng, query_heads, 5.0), ..plain() };
        let reader = Attention { reader: 1, score_cap: Some(1.5), query_norm: Some(maker.norm(head_size)), ..plain() };
        let widths = [query_heads * head_size, kv_heads * head_size, kv_heads * head_size, ROTATED];
        let mut inputs = widths.map(|width| values(&mut maker.rng, rows * width, 1.7));
        inputs[3] = values(&mut maker.rng, rows * ROTATED, 1.0);

        let [mut of_writer, mut of_reader] = [Vec::new(), Vec::new()];
        for rows in batches(rows, batch) {
            let mut step = Step::default();
            step.push(&vec![0; rows.len()], rows.start, &tables);
            let [q, k, v, angles] = [0, 1, 2, 3].map(|which| written(backend, &inputs[which], widths[which], &rows));
            let [mut out, mut chosen_q, mut chosen_angles, unused] = <[B::Rows; 4]>::default();
            let plan = backend.plan(&cache, &step);
            backend.attention(&writer, &plan, [&q, &k, &v], &angles, &mut cache, &mut out);
            collect(backend, &[&out], &mut of_writer);

            let chosen = Vec::from_iter((0..rows.len()).filter(|row| (rows.start + row).is_multiple_of(READER_STEP)));
            if chosen.is_empty() {
                continue;
            }
            backend.gather(&q, &chosen, &mut chosen_q);
            backend.gather(&angles, &chosen, &mut chosen_angles);
            let plan = backend.plan(&cache, &step.select(&chosen));
            backend.attention(&reader, &plan, [&chosen_q, &unused, &unused], &chosen_angles, &mut cache, &mut out);
            collect(backend, &[&out], &mut of_reader);
        }
        Ok([of_writer, of_reader].concat())
    }

    /// The last batch has one to three rows, as in decode.
    fn small_batch(&self) -> usize {
        (self.rows - 1) / 3
    }

    fn tolerance(&self, _: bool, precision: Precision) -> f32 {
        cache_tolerance(self.format, precision)
    }
}
