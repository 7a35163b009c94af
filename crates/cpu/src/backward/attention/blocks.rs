//! The products of attention's backward pass.
//!
//! A task owns a block of one head's tokens, which it lays across the lanes, and goes through the tokens that those
//! meet. Blocks of queries come first, and leave their softmax's sums for the blocks of keys. Scores are computed twice
//! this way, but no two tasks add to one gradient.

use std::cell::RefCell;
use std::f32::consts::LOG2_E;
use std::ops::Range;

use bytemuck::{cast_slice, cast_slice_mut};

use super::Heads;
use crate::backward::floats::{Left, multiply_add};
use crate::memory::{Buffer, Line};
use crate::simd::{LANES, Simd, with_simd};
use crate::{Machine, Turn};

/// Tokens in a block, and the lines that they take.
const BLOCK: usize = 32;
const LINES: usize = BLOCK / LANES;
/// The other tokens are taken this many at a time, which keeps them in the first-level cache.
const TILE: usize = 64;
/// How many tokens each thread's blocks meet in one parallel region: a few milliseconds' work.
const REGION_TOKENS: usize = 32_768;

thread_local! {
    static SCRATCH: RefCell<[Buffer; 6]> = RefCell::default();
}

pub struct Blocks<'a> {
    pub machine: &'a Machine,
    pub sequences: &'a [Range<usize>],
    pub inputs: &'a [Heads; 3],
    pub d_output: &'a Heads,
    pub window: usize,
    pub scale: f32,
    /// As [`tokenmill_backend::Attention::sinks`].
    pub sinks: &'a [f32],
}

struct Block<'a> {
    head: usize,
    tokens: Range<usize>,
    sequence: &'a Range<usize>,
}

/// What turns a query's scores, and the gradients of their weights, into the gradients of those scores.
#[derive(Clone, Copy, Default)]
struct Softmax {
    largest: f32,
    inverse_total: f32,
    mean_d_weight: f32,
}

impl Blocks<'_> {
    pub fn run(&self, [d_queries, d_keys, d_values]: &mut [Heads; 3], turn: &mut Turn) {
        let (stride, per_key) = (d_keys.stride(), d_queries.heads / d_keys.heads);
        let mut softmaxes = vec![Softmax::default(); d_queries.heads * d_queries.tokens];
        let blocks = self.blocks(d_queries.heads);
        let outputs = split(d_queries.lines_mut(), stride, &blocks).zip(split(&mut softmaxes, 1, &blocks));
        self.in_regions(outputs.zip(&blocks).collect(), 1, turn, |((d_queries, softmaxes), block)| {
            self.queries(block, block.head / per_key, d_queries, softmaxes);
        });

        let blocks = self.blocks(d_keys.heads);
        let outputs = split(d_keys.lines_mut(), stride, &blocks).zip(split(d_values.lines_mut(), stride, &blocks));
        self.in_regions(outputs.zip(&blocks).collect(), per_key, turn, |((d_keys, d_values), block)| {
            self.keys(block, block.head * per_key..(block.head + 1) * per_key, &softmaxes, d_keys, d_values);
        });
    }

    /// In the order in which their rows lie.
    fn blocks(&self, heads: usize) -> Vec<Block<'_>> {
        let sequences = (0..heads).flat_map(|head| self.sequences.iter().map(move |sequence| (head, sequence)));
        let blocks = sequences.flat_map(|(head, sequence)| {
            cut(sequence.clone(), BLOCK).map(move |tokens| Block { head, tokens, sequence })
        });
        blocks.collect()
    }

    fn in_regions<T: Send>(&self, mut tasks: Vec<T>, heads_met: usize, turn: &mut Turn, job: impl Fn(&mut T) + Sync) {
        let longest = self.sequences.iter().map(|sequence| sequence.len().min(self.window)).max().unwrap_or(1);
        for region in tasks.chunks_mut(self.machine.pool.threads() * REGION_TOKENS.div_ceil(heads_met * longest)) {
            self.machine.pool.for_each(region, |_, task| job(task));
            turn.share();
        }
    }

    fn queries(&self, block: &Block, kv_head: usize, d_queries: &mut [Line], softmaxes: &mut [Softmax]) {
        let ([queries, keys, values], isa) = (self.inputs, self.machine.isa);
        let seen = (block.tokens.start + 1).saturating_sub(self.window).max(block.sequence.start)..block.tokens.end;
        SCRATCH.with_borrow_mut(|[own, d_output, scores, d_weights, sums, _]| {
            let (own, d_output) = (across_lanes(queries, block, own), across_lanes(self.d_output, block, d_output));
            let (scores, d_weights) = (zeroed(scores, seen.len()), zeroed(d_weights, seen.len()));
            multiply_add(isa, left(keys, kv_head, seen.clone()), own, scores);
            multiply_add(isa, left(values, kv_head, seen.clone()), d_output, d_weights);
            mask(scores, seen.clone(), block, |key| key..key + self.window);
            let sink = self.sinks.get(block.head).map(|sink| sink / self.scale);
            with_simd!(isa, S => self.softmax_gradient::<S>(scores, sink, d_weights, softmaxes));

            let sums = zeroed(sums, keys.size);
            for (tile, d_scores) in cut(seen, TILE).zip(d_weights.chunks(TILE * LINES)) {
                multiply_add(isa, left(keys, kv_head, tile).transposed(), d_scores, sums);
            }
            by_token(sums, d_queries, keys.stride());
        });
    }

    /// Turns `d_weights` into the gradients of the unscaled scores, for queries that lie across the lanes.
    ///
    /// `sink` is one more unscaled score, which has no value.
    #[inline(always)]
    fn softmax_gradient<S: Simd>(
        &self,
        scores: &mut [Line],
        sink: Option<f32>,
        d_weights: &mut [Line],
        softmaxes: &mut [Softmax],
    ) {
        for (line, softmaxes) in softmaxes.chunks_mut(LANES).enumerate() {
            let keys = (line..scores.len()).step_by(LINES);
            let (mut largest, mut total, mut weighted) = (S::splat(f32::MIN), S::zero(), S::zero());
            for key in keys.clone() {
                largest = largest.max(S::read(&scores[key].0));
            }
            if let Some(sink) = sink {
                largest = largest.max(S::splat(sink));
                total = self.mass(S::splat(sink), largest);
            }
            for key in keys.clone() {
                let mass = self.mass(S::read(&scores[key].0), largest);
                (total, weighted) = (total.add(mass), mass.fma(S::read(&d_weights[key].0), weighted));
                mass.write(&mut scores[key].0);
            }
            let inverse_total = S::splat(1.0).div(total);
            let mean = weighted.mul(inverse_total);
            for key in keys {
                self.score_gradient(S::read(&scores[key].0).mul(inverse_total), mean, &mut d_weights[key]);
            }
            let mut lanes = [[0.0; LANES]; 3];
            largest.write(&mut lanes[0]);
            inverse_total.write(&mut lanes[1]);
            mean.write(&mut lanes[2]);
            for (i, softmax) in softmaxes.iter_mut().enumerate() {
                *softmax = Softmax { largest: lanes[0][i], inverse_total: lanes[1][i], mean_d_weight: lanes[2][i] };
            }
        }
    }

    fn keys(&self, block: &Block, heads: Range<usize>, all: &[Softmax], d_keys: &mut [Line], d_values: &mut [Line]) {
        let ([queries, keys, values], isa) = (self.inputs, self.machine.isa);
        let seen_by = block.tokens.start..(block.tokens.end - 1 + self.window).min(block.sequence.end);
        SCRATCH.with_borrow_mut(|[own_keys, own_values, scores, d_weights, key_sums, value_sums]| {
            let (own_keys, own_values) = (across_lanes(keys, block, own_keys), across_lanes(values, block, own_values));
            let (key_sums, value_sums) = (zeroed(key_sums, keys.size), zeroed(value_sums, keys.size));
            for (head, tile) in heads.flat_map(|head| cut(seen_by.clone(), TILE).map(move |tile| (head, tile))) {
                let softmaxes = &all[head * queries.tokens..][tile.clone()];
                let (queries, d_output) = (left(queries, head, tile.clone()), left(self.d_output, head, tile.clone()));
                let (scores, d_weights) = (zeroed(scores, tile.len()), zeroed(d_weights, tile.len()));
                multiply_add(isa, queries, own_keys, scores);
                multiply_add(isa, d_output, own_values, d_weights);
                mask(scores, tile, block, |query| (query + 1).saturating_sub(self.window)..query + 1);
                with_simd!(isa, S => for (index, (score, d_weight)) in scores.iter_mut().zip(&mut *d_weights).enumerate() {
                    let Softmax { largest, inverse_total, mean_d_weight } = softmaxes[index / LINES];
                    let weight = self.mass(S::read(&score.0), S::splat(largest)).mul(S::splat(inverse_total));
                    weight.write(&mut score.0);
                    self.score_gradient(weight, S::splat(mean_d_weight), d_weight);
                });
                multiply_add(isa, d_output.transposed(), scores, value_sums);
                multiply_add(isa, queries.transposed(), d_weights, key_sums);
            }
            by_token(key_sums, d_keys, keys.stride());
            by_token(value_sums, d_values, keys.stride());
        });
    }

    #[inline(always)]
    fn mass<S: Simd>(&self, score: S, largest: S) -> S {
        score.sub(largest).mul(S::splat(self.scale * LOG2_E)).exp2()
    }

    /// Replaces a weight's gradient with that of its unscaled score.
    #[inline(always)]
    fn score_gradient<S: Simd>(&self, weight: S, mean_d_weight: S, d_weight: &mut Line) {
        S::read(&d_weight.0).sub(mean_d_weight).mul(weight.mul(S::splat(self.scale))).write(&mut d_weight.0);
    }
}

fn cut(range: Range<usize>, len: usize) -> impl Iterator<Item = Range<usize>> {
    range.clone().step_by(len).map(move |start| start..range.end.min(start + len))
}

/// Each block's share of `items`.
fn split<'a, T>(mut items: &'a mut [T], per_token: usize, blocks: &[Block]) -> impl Iterator<Item = &'a mut [T]> {
    blocks.iter().map(move |block| items.split_off_mut(..block.tokens.len() * per_token).expect("each token has room"))
}

fn left(heads: &Heads, head: usize, tokens: Range<usize>) -> Left<'_> {
    Left::new(cast_slice(heads.get(head, tokens.clone())), tokens.len(), heads.size, heads.stride() * LANES)
}

/// Rows with a lane for each token of a block.
fn zeroed(buffer: &mut Buffer, rows: usize) -> &mut [Line] {
    let lines = buffer.reserve(rows * LINES * size_of::<Line>());
    lines.fill(Line::default());
    lines
}

/// A block's tokens with a row for each dimension.
fn across_lanes<'a>(heads: &Heads, block: &Block, buffer: &'a mut Buffer) -> &'a [Line] {
    let out = zeroed(buffer, heads.size);
    let dimensions = cast_slice_mut::<_, f32>(out).as_chunks_mut::<BLOCK>().0;
    for (lane, token) in heads.get(block.head, block.tokens.clone()).chunks_exact(heads.stride()).enumerate() {
        dimensions.iter_mut().zip(cast_slice(token)).for_each(|(lanes, value)| lanes[lane % BLOCK] = *value);
    }
    out
}

/// The inverse of [`across_lanes`], with padding.
fn by_token(sums: &[Line], out: &mut [Line], stride: usize) {
    let dimensions = cast_slice::<_, f32>(sums).as_chunks::<BLOCK>().0;
    for (lane, token) in out.chunks_exact_mut(stride).enumerate() {
        let (values, padding) = cast_slice_mut::<_, f32>(token).split_at_mut(dimensions.len());
        values.iter_mut().zip(dimensions).for_each(|(value, lanes)| *value = lanes[lane % BLOCK]);
        padding.fill(0.0);
    }
}

/// Hides from each of `tokens` those of the block that it does not meet.
fn mask(scores: &mut [Line], tokens: Range<usize>, block: &Block, meets: impl Fn(usize) -> Range<usize>) {
    let lane = |token: usize| token.saturating_sub(block.tokens.start).min(BLOCK);
    for (lanes, met) in cast_slice_mut::<_, f32>(scores).chunks_exact_mut(BLOCK).zip(tokens.map(meets)) {
        lanes[..lane(met.start)].fill(f32::NEG_INFINITY);
        lanes[lane(met.end)..].fill(f32::NEG_INFINITY);
    }
}
