//! From a tile's scores to quantised weights.

use std::f32::consts::LOG2_E;
use std::mem::MaybeUninit;
use std::ops::Range;

use bytemuck::cast_slice_mut;

use super::cache::PAGE;
use super::partial::{EXPONENT, STEP};
use super::tile::{MAX_BLOCK_ROWS, Queries, RUN_PAGES, TILE_PAGES, Tile, Workspace};
use crate::memory::Line;
use crate::product::{MIN_STEP, Product};
use crate::rows::soft_cap;
use crate::simd::{LANES, Simd};

/// The norm of a row's quantised weights. Over 256 keys they then sum to at most 16 times this, plus rounding.
pub const WEIGHT_NORM: f32 = 23_000.0;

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

/// The whole runs around `pages`. Their other weights are zero.
#[inline(always)]
pub fn padded(pages: &Range<usize>) -> Range<usize> {
    pages.start / RUN_PAGES * RUN_PAGES..pages.end.next_multiple_of(RUN_PAGES)
}

impl Tile {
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
        // SAFETY: the caller's.
        S::outlined(
            #[inline(always)]
            || unsafe { self.softmax::<S, P>(queries, pages, work) },
        )
    }

    /// # Safety
    /// As for [`Self::attend`].
    #[inline(always)]
    unsafe fn softmax<S: Simd, P: Product>(&self, queries: &Queries, pages: Range<usize>, work: &mut Workspace) {
        let (rows, span) = (queries.visible.len(), padded(&pages));
        let (scores, scales) = (&mut work.scores[..rows], &queries.scales[..rows]);
        let mut value_scales = [Line::default(); TILE_PAGES];
        for page in pages.clone() {
            let scales = self.pages[page].wrapping_add(self.shape.scales_at());
            // SAFETY: a page ends with its values' scales.
            let scales = unsafe {
                if self.shape.is_fp8() { S::load_bf16(scales.add(2 * PAGE)) } else { S::load(scales.add(4 * PAGE)) }
            };
            scales.write(&mut value_scales[page].0);
        }
        adjust::<S>(queries, pages, scores);

        // One pass over all rows at a time, so that the rows' chains of reductions overlap.
        let mut exponents = [0.0; MAX_BLOCK_ROWS];
        for r in 0..rows {
            let mut largest = S::splat(f32::NEG_INFINITY);
            for [a, b, c, d] in scores[r][span.clone()].as_chunks::<RUN_PAGES>().0 {
                largest = largest.max(S::read(&a.0).max(S::read(&b.0)).max(S::read(&c.0).max(S::read(&d.0))));
            }
            exponents[r] = (largest.largest() * scales[r]).ceil().max(f32::MIN);
        }
        let lines = self.shape.dimensions / LANES;
        let mut norms = [MaybeUninit::<S>::uninit(); MAX_BLOCK_ROWS];
        for r in 0..rows {
            let (scale, shift) = (S::splat(scales[r]), S::splat(-exponents[r]));
            let (mut total, mut squares) = (S::zero(), S::zero());
            let runs = scores[r][span.clone()].as_chunks_mut::<RUN_PAGES>().0;
            for (run, value_scales) in runs.iter_mut().zip(value_scales[span.clone()].as_chunks::<RUN_PAGES>().0) {
                let mut weights = [S::zero(); RUN_PAGES];
                for page in 0..RUN_PAGES {
                    weights[page] = S::read(&run[page].0).fma(scale, shift).exp2_below_128();
                }
                for page in 0..RUN_PAGES {
                    let folded = weights[page].mul(S::read(&value_scales[page].0));
                    total = total.add(weights[page]);
                    squares = folded.fma(folded, squares);
                    folded.write(&mut run[page].0);
                }
            }
            // SAFETY: the caller's.
            unsafe { total.store(queries.partials[r].add(lines).cast()) };
            norms[r].write(squares);
        }
        let mut steps = [1.0; MAX_BLOCK_ROWS];
        for r in 0..rows {
            if P::INTEGER {
                // SAFETY: the last pass wrote it.
                steps[r] = (unsafe { norms[r].assume_init() }.sum().sqrt() * (1.0 / WEIGHT_NORM)).max(MIN_STEP);
            }
            // SAFETY: the caller's.
            let tail = unsafe { &mut *queries.partials[r].add(lines + 1) };
            (tail.0[EXPONENT], tail.0[STEP]) = (exponents[r], steps[r]);
        }
        for r in 0..rows {
            let at = r * P::ROW_BYTES + span.start * PAGE * P::BYTES;
            // SAFETY: `weights` has room for all rows in either precision.
            unsafe {
                P::store::<S>(&scores[r][span.clone()], steps[r], work.weights.as_mut_ptr().cast::<u8>().add(at))
            };
        }
    }
}

/// Caps and biases the scores of `pages`, and masks the keys of the [`padded`] pages that a row does not see.
#[inline(always)]
fn adjust<S: Simd>(queries: &Queries, pages: Range<usize>, scores: &mut [[Line; TILE_PAGES]]) {
    let span = padded(&pages);
    let span = span.start * PAGE..span.end * PAGE;
    for (r, (visible, scores)) in queries.visible.iter().zip(scores).enumerate() {
        if let Some(cap) = queries.cap {
            let scale = S::splat(queries.scales[r]);
            for line in &mut scores[pages.clone()] {
                soft_cap(S::read(&line.0).mul(scale), cap).div(scale).write(&mut line.0);
            }
        }
        let scores: &mut [f32] = cast_slice_mut(scores);
        if let Some(bias) = queries.bias {
            bias.add(r, queries.scales[r], visible.clone(), scores);
        }
        if *visible != span {
            scores[span.start..visible.start.clamp(span.start, span.end)].fill(f32::NEG_INFINITY);
            scores[visible.end.clamp(span.start, span.end)..span.end].fill(f32::NEG_INFINITY);
        }
    }
}
