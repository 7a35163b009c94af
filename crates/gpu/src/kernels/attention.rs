//! Paged attention. Keys are cut into *splits* at fixed positions, a cube attends over one, and splits merge in order.
//!
//! A KV head's queries are numbered through the step, `row * group + head`, and go in *tiles* that share their keys. A
//! token's place in the cache is its *slot*: `block * block_size + offset`.

use cubecl::prelude::*;
use tokenmill_backend::CacheLayout;

use super::widen::{self, Code};
use super::{Floats, Quad, THREADS, add_products, kernel};

pub const SPLIT: usize = THREADS;
/// A tile: its first query, its number of queries, its first item, and its number of items.
pub const TILE_WORDS: usize = 4;
/// An item: its tile's first query and their number, the position of the first, its block table, and its split.
pub const ITEM_WORDS: usize = 5;
/// Keys lie in pages of this many tokens, side by side, so that threads with a key each read neighbouring words.
const PAGE: usize = CacheLayout::BLOCK_UNIT;
/// The threads that share a query's softmax.
const LANES: usize = 16;
const SCORE_STRIDE: usize = SPLIT + 1;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Heads {
    pub size: usize,
    /// How the cache holds them.
    pub code: Code,
}

impl Heads {
    pub fn quads(self) -> usize {
        self.size.div_ceil(4 * self.code.fields())
    }

    /// A padded head's groups of four floats.
    pub fn floats(self) -> usize {
        self.quads() * self.code.fields()
    }

    /// As many as 32 KiB of shared memory allow.
    pub fn tile_queries(self) -> usize {
        if self.size <= 128 { 16 } else { 8 }
    }
}

#[cube]
fn key_at(slot: usize, kv_heads: usize, head: usize, #[comptime] quads: usize) -> usize {
    (slot / PAGE * kv_heads + head) * quads * PAGE + slot % PAGE
}

/// Normalises and rotates heads, and stores keys and values. A cube's `x` is the row, and a thread has one quad.
///
/// `layer` has an entry for each head of the queries, keys and values: its factor, where its norm's weights are or
/// else zero, and the norm's epsilon.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Store(pub Heads);

pub const HEAD_WORDS: usize = 3;

kernel!(Store, store_heads, reads [projected, rotations, layer, slots], writes [queries, keys, values],
    numbers [queries_start, keys_start, values_start, stride, rotations_stride, rotated, query_heads, kv_heads]);

#[cube]
fn store_heads(
    projected: &Array<f32>,
    rotations: &Array<f32>,
    layer: &Array<u32>,
    slots: &Array<u32>,
    queries: &mut Array<Floats>,
    keys: &mut Array<Quad>,
    values: &mut Array<Quad>,
    queries_start: usize,
    keys_start: usize,
    values_start: usize,
    stride: usize,
    rotations_stride: usize,
    rotated: usize,
    query_heads: usize,
    kv_heads: usize,
    #[comptime] variant: Store,
) {
    let (size, code, quads, fields) =
        comptime!((variant.0.size, variant.0.code, variant.0.quads(), variant.0.code.fields()));
    let (row, index) = (CUBE_POS_X as usize, CUBE_POS_Y as usize * THREADS + UNIT_POS as usize);
    let (any_head, quad) = (index / quads, index % quads);
    if any_head < query_heads + 2 * kv_heads {
        let (is_query, is_value) = (any_head < query_heads, any_head >= query_heads + kv_heads);
        let head = any_head - select(is_query, 0usize, select(is_value, query_heads + kv_heads, query_heads));
        let at =
            select(is_query, queries_start, select(is_value, values_start, keys_start)) + row * stride + head * size;
        let mut factor = f32::reinterpret(layer[any_head * HEAD_WORDS]);
        let norm = layer[any_head * HEAD_WORDS + 1] as usize;
        if norm != 0 {
            let mut squares = 0.0f32;
            for dimension in 0..size {
                squares = fma(projected[at + dimension], projected[at + dimension], squares);
            }
            factor /= (squares / comptime!(size as f32) + f32::reinterpret(layer[any_head * HEAD_WORDS + 2])).sqrt();
        }

        let (half, angles) = (select(is_value, 0usize, rotated / 2), row * rotations_stride);
        let mut packed = Quad::new(0u32);
        #[unroll]
        for field in 0..fields {
            let mut group = Floats::new(0.0f32);
            #[unroll]
            for lane in 0..4usize {
                let dimension = (quad * fields + field) * 4 + lane;
                if dimension < size {
                    let mut value = weighted(projected, at, layer, norm, dimension);
                    if dimension < 2 * half {
                        let pair = select(dimension < half, dimension, dimension - half);
                        let partner = weighted(projected, at, layer, norm, select(dimension < half, pair + half, pair));
                        let sine = rotations[angles + half + pair] * select(dimension < half, -1.0f32, 1.0f32);
                        value = fma(partner, sine, value * rotations[angles + pair]);
                    }
                    group[lane] = value * factor;
                }
            }
            if is_query {
                queries[((row * query_heads + head) * quads + quad) * fields + field] = group;
            }
            packed |= widen::narrow(group, field, code);
        }
        let slot = slots[row] as usize;
        if is_value {
            values[(slot * kv_heads + head) * quads + quad] = packed;
        } else if !is_query {
            keys[key_at(slot, kv_heads, head, quads) + quad * PAGE] = packed;
        }
    }
}

#[cube]
fn weighted(projected: &Array<f32>, at: usize, layer: &Array<u32>, norm: usize, dimension: usize) -> f32 {
    let mut value = projected[at + dimension];
    if norm != 0 {
        value *= f32::reinterpret(layer[norm + dimension]);
    }
    value
}

/// Attends over one item's split. A cube's `y` is the KV head.
///
/// For each query, `partials` gets the weighted sum of the values, and then the largest score and the sum of weights.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Attend(pub Heads);

kernel!(Attend, attend, reads [queries, keys, values, plan], writes [partials],
    numbers [items_at, group, block_size, window]);

#[cube]
fn attend(
    queries: &Array<Floats>,
    keys: &Array<Quad>,
    values: &Array<Quad>,
    plan: &Array<u32>,
    partials: &mut Array<Floats>,
    items_at: usize,
    group: usize,
    block_size: usize,
    window: usize,
    #[comptime] variant: Attend,
) {
    let (code, quads, fields) = comptime!((variant.0.code, variant.0.quads(), variant.0.code.fields()));
    let (floats, most) = comptime!((variant.0.floats(), variant.0.tile_queries()));
    let (thread, head, kv_heads) = (UNIT_POS as usize, CUBE_POS_Y as usize, CUBE_COUNT_Y as usize);
    let item = items_at + CUBE_POS_X as usize * ITEM_WORDS;
    let (first, count, position) = (plan[item] as usize, plan[item + 1] as usize, plan[item + 2] as usize);
    let first_key = plan[item + 4] as usize * SPLIT;
    let sight = Sight { position, ahead: first % group, group, window, first_key };

    let mut own = SharedMemory::<Floats>::new(comptime!(most * floats));
    let mut scores = SharedMemory::<f32>::new(comptime!(most * SCORE_STRIDE));
    let mut slots = SharedMemory::<usize>::new(SPLIT);
    let mut maxima = SharedMemory::<f32>::new(THREADS);
    let mut masses = SharedMemory::<f32>::new(THREADS);
    for index in range_stepped(thread, count * floats, THREADS) {
        let query = first + index / floats;
        own[index] = queries[((query / group * kv_heads + head) * group + query % group) * floats + index % floats];
    }
    sync_cube();

    if thread >= sight_begins(&sight, 0usize) && thread < sight_ends(&sight, count - 1) {
        let key = first_key + thread;
        let slot = plan[plan[item + 3] as usize + key / block_size] as usize * block_size + key % block_size;
        let at = key_at(slot, kv_heads, head, quads);
        slots[thread] = slot;
        for query in range_stepped(0usize, count, 4usize) {
            let mut sums = Floats::new(0.0f32);
            for quad in 0..quads {
                let packed = keys[at + quad * PAGE];
                #[unroll]
                for field in 0..fields {
                    let part = widen::field(packed, field, code);
                    #[unroll]
                    for i in 0..4usize {
                        sums[i] = add_products(sums[i], part, own[(query + i) * floats + quad * fields + field]);
                    }
                }
            }
            #[unroll]
            for i in 0..4usize {
                scores[(query + i) * SCORE_STRIDE + thread] = sums[i];
            }
        }
    }
    sync_cube();

    // A lane's keys depend only on their positions.
    let (query, lane) = (thread / LANES, thread % LANES);
    let begin = (sight_begins(&sight, query) + LANES - 1 - lane) / LANES * LANES + lane;
    let end = select(query < count, sight_ends(&sight, query), 0usize);
    let mut largest = f32::new(-3.0e38f32);
    for key in range_stepped(begin, end, LANES) {
        largest = max(largest, scores[query * SCORE_STRIDE + key]);
    }
    maxima[thread] = largest;
    sync_cube();
    for other in 0..LANES {
        largest = max(largest, maxima[query * LANES + other]);
    }
    let mut mass = 0.0f32;
    for key in range_stepped(begin, end, LANES) {
        let weight = (scores[query * SCORE_STRIDE + key] - largest).exp();
        scores[query * SCORE_STRIDE + key] = weight;
        mass += weight;
    }
    masses[thread] = mass;
    sync_cube();

    let partials_at = (CUBE_POS_X as usize * kv_heads + head) * comptime!(most * (floats + 1));
    if query < count && lane == 0 {
        for other in 1..LANES {
            mass += masses[thread + other];
        }
        let mut summary = Floats::new(largest);
        summary[1] = mass;
        partials[partials_at + query * (floats + 1) + floats] = summary;
    }
    for index in range_stepped(thread, count * quads, THREADS) {
        let (query, quad) = (index / quads, index % quads);
        let mut sums = Array::<Floats>::new(fields);
        #[unroll]
        for field in 0..fields {
            sums[field] = Floats::new(0.0f32);
        }
        for key in sight_begins(&sight, query)..sight_ends(&sight, query) {
            let packed = values[(slots[key] * kv_heads + head) * quads + quad];
            let weight = Floats::new(scores[query * SCORE_STRIDE + key]);
            #[unroll]
            for field in 0..fields {
                sums[field] = fma(widen::field(packed, field, code), weight, sums[field]);
            }
        }
        #[unroll]
        for field in 0..fields {
            partials[partials_at + query * (floats + 1) + quad * fields + field] = sums[field];
        }
    }
}

/// Which keys of a split a tile's queries see.
#[derive(CubeType)]
struct Sight {
    position: usize,
    /// The queries of the first row that come before the tile.
    ahead: usize,
    group: usize,
    window: usize,
    first_key: usize,
}

#[cube]
fn sight_begins(sight: &Sight, query: usize) -> usize {
    let end = sight.position + (sight.ahead + query) / sight.group + 1;
    ((end - end.min(sight.window)).max(sight.first_key) - sight.first_key).min(SPLIT)
}

#[cube]
fn sight_ends(sight: &Sight, query: usize) -> usize {
    let end = sight.position + (sight.ahead + query) / sight.group + 1;
    (end.max(sight.first_key) - sight.first_key).min(SPLIT)
}

/// Joins a tile's splits. A cube's `y` is the KV head, and `layer` is [`Store`]'s.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Merge(pub Heads);

kernel!(Merge, merge_splits, reads [partials, plan, layer], writes [out], numbers [tiles_at, group, scales_at, out_stride]);

#[cube]
fn merge_splits(
    partials: &Array<Floats>,
    plan: &Array<u32>,
    layer: &Array<f32>,
    out: &mut Array<f32>,
    tiles_at: usize,
    group: usize,
    scales_at: usize,
    out_stride: usize,
    #[comptime] variant: Merge,
) {
    let (size, floats, most) = comptime!((variant.0.size, variant.0.floats(), variant.0.tile_queries()));
    let (head, kv_heads) = (CUBE_POS_Y as usize, CUBE_COUNT_Y as usize);
    let tile = tiles_at + CUBE_POS_X as usize * TILE_WORDS;
    let (first_item, items) = (plan[tile + 2] as usize, plan[tile + 3] as usize);
    let step = kv_heads * comptime!(most * (floats + 1));
    for index in range_stepped(UNIT_POS as usize, plan[tile + 1] as usize * floats, THREADS) {
        let (query, part) = (index / floats, index % floats);
        let at = first_item * step + (head * most + query) * (floats + 1);
        let mut largest = f32::new(-3.0e38f32);
        for item in 0..items {
            largest = max(largest, partials[at + item * step + floats][0]);
        }
        // A split that the query does not see adds exact zeros.
        let mut sum = Floats::new(0.0f32);
        let mut mass = 0.0f32;
        for item in 0..items {
            let summary = partials[at + item * step + floats];
            let weight = (summary[0] - largest).max(-200.0f32).exp();
            sum = fma(partials[at + item * step + part], Floats::new(weight), sum);
            mass = fma(summary[1], weight, mass);
        }
        let (numbered, factor) = (plan[tile] as usize + query, layer[scales_at + head] / mass);
        let out_at = numbered / group * out_stride + (head * group + numbered % group) * size + part * 4;
        #[unroll]
        for lane in 0..4usize {
            if part * 4 + lane < size {
                out[out_at + lane] = sum[lane] * factor;
            }
        }
    }
}
