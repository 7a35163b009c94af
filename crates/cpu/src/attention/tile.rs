//! Attention over one tile of keys, and the merging of tiles.
//!
//! A partial result is one line for each 16 dimensions of the weighted values, a line of weights still to be summed, and
//! a line with its [`EXPONENT`] and [`STEP`]. Exponents are whole numbers, so bringing two results to one exponent is
//! exact.

use std::f32::consts::LOG2_E;
use std::ops::Range;

use bytemuck::cast_slice_mut;

use super::cache::{PAGE, PageShape};
use crate::memory::{Buffer, Line};
use crate::product::{GROUP, MIN_STEP, Prefetch, Product, accumulate, even_parts, tile_width, with_product, with_rows};
use crate::rows::{PADDING, soft_cap};
use crate::simd::{LANES, Simd, VECTOR_BYTES, prefetch, with_simd};
use crate::{Isa, Precision};

/// Keys in a tile.
pub const TILE: usize = GROUP;
pub const TILE_PAGES: usize = TILE / PAGE;
/// The most rows that meet a tile at once. They take turns at each part of it while that is in the first-level cache.
const BLOCK_ROWS: usize = 24;
/// The same on AMX, whose tiles have 16 rows.
pub const MAX_BLOCK_ROWS: usize = 32;
/// The pages whose keys are such a part.
const RUN_PAGES: usize = 4;
/// The norm of a row's quantised weights. Over 256 keys they then sum to at most 16 times this, plus rounding.
pub const WEIGHT_NORM: f32 = 23_000.0;
/// Weights are `2^(score - exponent)`.
const EXPONENT: usize = 0;
/// The value of one unit of the weighted values.
const STEP: usize = 1;

pub fn partial_lines(dimensions: usize) -> usize {
    dimensions / LANES + 2
}

/// Scores and quantised weights for one block of rows.
pub struct Workspace {
    pub scores: [[Line; TILE_PAGES]; MAX_BLOCK_ROWS],
    pub weights: [[Line; TILE_PAGES]; MAX_BLOCK_ROWS],
    /// For AMX: the split keys and values, and the split queries or weights.
    pub planes: Buffer,
    pub left: Buffer,
}

impl Default for Workspace {
    fn default() -> Self {
        let zeros = bytemuck::Zeroable::zeroed();
        Self { scores: zeros, weights: zeros, planes: Buffer::default(), left: Buffer::default() }
    }
}

/// One head's keys and values in one tile.
pub struct Tile {
    /// Every entry is a readable page, also where no row sees it.
    pub pages: [*const u8; TILE_PAGES],
    /// The pages that this thread is likely to need next.
    pub next_pages: [*const u8; TILE_PAGES],
    pub shape: PageShape,
    /// The rows that will meet the tile. Each fetches its share of the next pages, so that memory keeps an even pace.
    pub rows: usize,
}

/// A few query rows at a tile.
pub struct Queries<'a> {
    /// Quantised rows, [`Product::ROW_BYTES`] apart.
    pub values: *const u8,
    /// Bytes from a row's first [`GROUP`] dimensions to its next.
    pub group_stride: usize,
    /// What turns each row's dot products into base-2 scores.
    pub scales: &'a [f32],
    /// A soft cap on those scores.
    pub cap: Option<f32>,
    pub bias: Option<Bias<'a>>,
    /// The tile's keys that each row sees.
    pub visible: &'a [Range<usize>],
    /// Where each row's partial result goes.
    pub partials: &'a [*mut Line],
    /// How many of [`Tile::rows`] met the tile before these.
    pub earlier_rows: usize,
}

/// What is added to the scores of queries at consecutive positions.
#[derive(Clone, Copy)]
pub struct Bias<'a> {
    /// One head's part of [`tokenmill_backend::Scoring::bias`].
    pub by_offset: &'a [f32],
    /// Of the tile's first key from the first query.
    pub offset: isize,
}

impl Bias<'_> {
    /// `scale` is as in [`Queries::scales`].
    fn add(self, row: usize, scale: f32, keys: Range<usize>, scores: &mut [f32]) {
        let (reach, factor) = (self.by_offset.len() as isize / 2, LOG2_E / scale);
        for key in keys {
            let offset = (self.offset + key as isize - row as isize).clamp(-reach, reach);
            scores[key] += self.by_offset[(offset + reach) as usize] * factor;
        }
    }
}

impl Tile {
    /// Readies the tile for rows that see nothing outside `pages`, and returns the blocks in which they are to attend.
    ///
    /// # Safety
    /// As for [`Self::attend`].
    pub unsafe fn begin(
        &self,
        kernels: (Isa, Precision),
        pages: Range<usize>,
        work: &mut Workspace,
    ) -> impl Iterator<Item = Range<usize>> + use<> {
        let uses_tiles = self.uses_tiles(kernels);
        if uses_tiles {
            // SAFETY: the caller's.
            unsafe { self.split(kernels.0, pages, work) };
        }
        even_parts(self.rows, if uses_tiles { MAX_BLOCK_ROWS } else { BLOCK_ROWS })
    }

    /// Writes the partial result of each query row. They see nothing outside `pages`, and are at most a block.
    ///
    /// # Safety
    /// The pointers of `self` and `queries` must be as their fields say, and the partial results ours alone.
    #[inline(never)]
    pub unsafe fn attend(
        &self,
        (isa, precision): (Isa, Precision),
        queries: &Queries,
        pages: Range<usize>,
        work: &mut Workspace,
    ) {
        if self.shape.is_fp8() {
            // SAFETY: the caller's.
            return unsafe { self.attend_to_fp8(isa, queries, pages, work) };
        }
        if self.uses_tiles((isa, precision)) {
            // SAFETY: the caller's.
            return unsafe { self.attend_on_tiles(isa, queries, pages, work) };
        }
        let rows = queries.visible.len();
        // SAFETY: the caller's.
        with_product!(precision, P => with_simd!(isa, S => unsafe {
            let parts = even_parts(rows, S::TILE_ROWS);
            for first in pages.clone().step_by(RUN_PAGES) {
                let run = first..pages.end.min(first + RUN_PAGES);
                for part in parts.clone() {
                    with_rows!(S, part.len(), R => self.scores::<S, P, R>(queries, part.start, run.clone(), work));
                }
            }
            self.weights::<S, P>(queries, pages.clone(), work);
            for slice in 0..self.shape.dimensions / PADDING {
                for part in parts.clone() {
                    with_rows!(S, part.len(), R => self.values::<S, P, R>(queries, part.start, slice, pages.clone(), work));
                }
            }
        }))
    }

    /// Where `count` rows from `row` on start to fetch their share of `bytes`, and their stride, if a step takes a vector.
    #[inline(always)]
    fn share(&self, row: usize, count: usize, bytes: usize) -> (usize, usize) {
        (bytes * row / self.rows, (VECTOR_BYTES * count).div_ceil(self.rows))
    }

    /// Multiplies `R` query rows by the keys.
    ///
    /// # Safety
    /// As for [`Self::attend`].
    #[inline(always)]
    unsafe fn scores<S: Simd, P: Product, const R: usize>(
        &self,
        queries: &Queries,
        row: usize,
        pages: Range<usize>,
        work: &mut Workspace,
    ) {
        let (shape, width) = (self.shape, tile_width::<S>(R));
        let scores = &mut work.scores[row..][..R];
        let (offset, stride) = self.share(queries.earlier_rows + row, R, shape.values_at());
        for first in pages.clone().step_by(width) {
            let pair = [first, (first + 1).min(pages.end - 1)];
            let keys = [self.pages[pair[0]], self.pages[pair[1]]];
            let mut sums = [[S::zero(); 2]; R];
            let mut ahead = [Prefetch { next: keys[0], stride }; 2];
            for v in 0..width {
                let next = self.next_pages[pair[v]];
                ahead[v].next = next.wrapping_add(offset);
                prefetch(next.wrapping_add(shape.scales_at()));
                prefetch(next.wrapping_add(shape.scales_at() + VECTOR_BYTES));
            }
            // SAFETY: the caller's.
            unsafe {
                for group in 0..shape.dimensions.div_ceil(GROUP) {
                    let skipped = group * GROUP * PAGE * P::BYTES;
                    accumulate::<S, P, R>(
                        &mut sums,
                        queries.values.add(group * queries.group_stride + row * P::ROW_BYTES),
                        [keys[0].add(skipped), keys[1].add(skipped)],
                        VECTOR_BYTES,
                        P::steps(GROUP.min(shape.dimensions - group * GROUP)),
                        &mut ahead,
                    );
                }
                for v in 0..width {
                    let scales = S::load(keys[v].add(shape.scales_at()));
                    for r in 0..R {
                        P::to_f32(sums[r][v]).mul(scales).write(&mut scores[r][pair[v] % TILE_PAGES].0);
                    }
                }
            }
        }
    }

    /// Turns scores into quantised weights, with each value's scale folded in.
    ///
    /// # Safety
    /// As for [`Self::attend`].
    #[inline(always)]
    pub(super) unsafe fn weights<S: Simd, P: Product>(
        &self,
        queries: &Queries,
        pages: Range<usize>,
        work: &mut Workspace,
    ) {
        let lines = self.shape.dimensions / LANES;
        let rows = queries.visible.len();
        // One pass over all rows at a time, so that the rows' chains of reductions overlap.
        let mut exponents = [0.0; MAX_BLOCK_ROWS];
        for (r, visible) in queries.visible.iter().enumerate() {
            if let Some(cap) = queries.cap {
                let scale = S::splat(queries.scales[r]);
                for line in &mut work.scores[r][pages.clone()] {
                    soft_cap(S::read(&line.0).mul(scale), cap).div(scale).write(&mut line.0);
                }
            }
            if let Some(bias) = queries.bias {
                bias.add(r, queries.scales[r], visible.clone(), cast_slice_mut(&mut work.scores[r]));
            }
            let span = pages.start * PAGE..pages.end * PAGE;
            if *visible != span {
                let scores: &mut [f32] = cast_slice_mut(&mut work.scores[r]);
                scores[span.start..visible.start.clamp(span.start, span.end)].fill(f32::NEG_INFINITY);
                scores[visible.end.clamp(span.start, span.end)..span.end].fill(f32::NEG_INFINITY);
            }
            let mut largest = [S::splat(f32::NEG_INFINITY); 2];
            for pair in work.scores[r][pages.clone()].chunks(2) {
                largest[0] = largest[0].max(S::read(&pair[0].0));
                largest[1] = largest[1].max(S::read(&pair[pair.len() - 1].0));
            }
            exponents[r] = (largest[0].max(largest[1]).largest() * queries.scales[r]).ceil().max(f32::MIN);
        }
        // Each short pass keeps more lines in flight than one long chain would.
        for r in 0..rows {
            let (scale, shift) = (S::splat(queries.scales[r]), S::splat(-exponents[r]));
            for line in &mut work.scores[r][pages.clone()] {
                S::read(&line.0).fma(scale, shift).exp2_below_128().write(&mut line.0);
            }
        }
        let mut value_scales = [Line::default(); TILE_PAGES];
        for page in pages.clone() {
            let scales = self.pages[page].wrapping_add(self.shape.scales_at());
            // SAFETY: a page ends with its values' scales.
            let scales = unsafe {
                if self.shape.is_fp8() { S::load_bf16(scales.add(2 * PAGE)) } else { S::load(scales.add(4 * PAGE)) }
            };
            scales.write(&mut value_scales[page].0);
        }
        let mut steps = [1.0; MAX_BLOCK_ROWS];
        for r in 0..rows {
            let (mut total, mut squares) = (S::zero(), S::zero());
            for (line, scales) in work.scores[r][pages.clone()].iter_mut().zip(&value_scales[pages.clone()]) {
                let weight = S::read(&line.0);
                let folded = weight.mul(S::read(&scales.0));
                total = total.add(weight);
                squares = folded.fma(folded, squares);
                folded.write(&mut line.0);
            }
            if P::INTEGER {
                steps[r] = (squares.sum().sqrt() * (1.0 / WEIGHT_NORM)).max(MIN_STEP);
            }
            // SAFETY: the caller's.
            let tail = unsafe { &mut *queries.partials[r].add(lines).cast::<[Line; 2]>() };
            total.write(&mut tail[0].0);
            (tail[1].0[EXPONENT], tail[1].0[STEP]) = (exponents[r], steps[r]);
        }
        for r in 0..rows {
            let at = r * P::ROW_BYTES + pages.start * PAGE * P::BYTES;
            // SAFETY: `weights` has room for all rows in either precision.
            unsafe {
                P::store::<S>(&work.scores[r][pages.clone()], steps[r], work.weights.as_mut_ptr().cast::<u8>().add(at))
            };
        }
    }

    /// Multiplies the weights by the values.
    ///
    /// # Safety
    /// As for [`Self::attend`].
    #[inline(always)]
    unsafe fn values<S: Simd, P: Product, const R: usize>(
        &self,
        queries: &Queries,
        row: usize,
        slice: usize,
        pages: Range<usize>,
        work: &Workspace,
    ) {
        let (shape, width) = (self.shape, tile_width::<S>(R));
        let slice_bytes = PAGE * PADDING * P::BYTES;
        let partials = &queries.partials[row..][..R];
        let (offset, stride) = self.share(queries.earlier_rows + row, R, slice_bytes / 2);
        for line in (2 * slice..2 * slice + 2).step_by(width) {
            let at = line / 2 * slice_bytes + line % 2 * VECTOR_BYTES;
            let mut sums = [[S::zero(); 2]; R];
            for page in pages.clone() {
                let values = self.pages[page].wrapping_add(shape.values_at() + at);
                let weights =
                    work.weights.as_ptr().cast::<u8>().wrapping_add(row * P::ROW_BYTES + page * PAGE * P::BYTES);
                let next = self.next_pages[page].wrapping_add(shape.values_at() + line * slice_bytes / 2 + offset);
                let mut ahead =
                    [Prefetch { next, stride }, Prefetch { next: next.wrapping_add(slice_bytes / 2), stride }];
                let right = [values, values.wrapping_add(VECTOR_BYTES)];
                // SAFETY: the caller's.
                unsafe {
                    accumulate::<S, P, R>(&mut sums, weights, right, 2 * VECTOR_BYTES, P::steps(PAGE), &mut ahead)
                };
            }
            for r in 0..R {
                for v in 0..width {
                    // SAFETY: the caller's.
                    unsafe { P::to_f32(sums[r][v]).store(partials[r].add(line + v).cast()) };
                }
            }
        }
    }
}

/// Makes `state` the result of no keys.
#[inline(always)]
pub fn clear(state: &mut [Line]) {
    state.fill(Line::default());
    state[state.len() - 1].0[EXPONENT] = f32::MIN;
}

/// Adds the next tile's partial result to `state`.
#[inline(always)]
pub fn merge<S: Simd>(partial: &[Line], state: &mut [Line]) {
    let ([values @ .., weights, own], [sums @ .., total, merged]) = (partial, state) else {
        unreachable!("a partial result has at least two lines")
    };
    let exponent = own.0[EXPONENT].max(merged.0[EXPONENT]);
    let power = |from: f32| f32::from_bits(((from - exponent + 127.0) as u32) << 23);
    let (old, new) = (S::splat(power(merged.0[EXPONENT])), power(own.0[EXPONENT]));
    merged.0[EXPONENT] = exponent;
    S::read(&weights.0).fma(S::splat(new), S::read(&total.0).mul(old)).write(&mut total.0);
    for (values, sum) in values.iter().zip(sums) {
        S::read(&values.0).fma(S::splat(new * own.0[STEP]), S::read(&sum.0).mul(old)).write(&mut sum.0);
    }
}

/// Writes the weighted mean of the values, times `scale`.
#[inline(always)]
pub fn finish<S: Simd>(state: &mut [Line], scale: f32, out: &mut [f32]) {
    let [sums @ .., total, _] = state else { unreachable!("a partial result has at least two lines") };
    let factor = scale / S::read(&total.0).sum();
    out.iter_mut().zip(cast_slice_mut::<_, f32>(sums)).for_each(|(out, sum)| *out = *sum * factor);
}

/// Adds a key that has no value, and this base-2 score.
#[inline(always)]
pub fn add_sink(state: &mut [Line], score: f32) {
    let [.., total, merged] = state else { unreachable!("a partial result has at least two lines") };
    total.0[0] += (score - merged.0[EXPONENT]).exp2();
}
