//! Attention's two products as [`pairs`]. A tile's terms are computed once, for all the rows that meet it.

use std::ops::Range;

use super::cache::{MAX_KEY, MAX_VALUE, PAGE};
use super::softmax::{WEIGHT_NORM, padded};
use super::tile::{MAX_BLOCK_ROWS, Queries, RUN_PAGES, TILE, TILE_PAGES, Tile, Workspace, runs};
use crate::memory::Line;
use crate::product::{GROUP, Int16, MAX_TILE_ROWS, Prefetch, Product, even_parts, with_rows};
use crate::rows::PADDING;
use crate::simd::{LANES, Simd, VECTOR_BYTES, with_simd};
use crate::{Isa, Precision, pairs};

// A query is bounded as a key is.
const _: () = assert!(2.0 * MAX_KEY < 32_767.0 && WEIGHT_NORM + MAX_VALUE < 32_767.0);

const SLICE_BYTES: usize = PAGE * PADDING * Int16::BYTES;
/// The `i16` in a line.
const LINE_ELEMENTS: usize = 2 * LANES;

/// Only where a whole tile of rows fits in registers at two vectors. With fewer, plain products are as fast.
const fn pays<S: Simd>() -> bool {
    S::PAIRED_ROWS == MAX_TILE_ROWS && S::WIDE_TILE_ROWS == MAX_TILE_ROWS
}

/// Where the terms of a line of the values lie, summed over the pages before `page`. Those of the keys come first.
#[inline(always)]
fn value_terms_at(line: usize, page: usize) -> usize {
    TILE_PAGES + line * (TILE_PAGES + 1) + page
}

/// Evaluates `$body` as `with_rows` does, for the sizes that [`pairs::MIN_ROWS`] or more are cut into.
macro_rules! with_paired_rows {
    ($S:ident, $rows:expr, $R:ident => $body:expr) => {
        with_rows!($S, $rows, $R => if const { pays::<$S>() && 2 * $R >= MAX_TILE_ROWS } {
            $body
        } else {
            unreachable!("too few rows to pair")
        })
    };
}

impl Tile {
    pub(super) fn uses_pairs(&self, (isa, precision): (Isa, Precision)) -> bool {
        let is_int16 = precision == Precision::Int16 && !self.shape.is_fp8();
        self.rows >= pairs::MIN_ROWS && is_int16 && isa.pairs() && with_simd!(isa, S => pays::<S>())
    }

    /// # Safety
    /// As for [`Self::attend`].
    #[inline(always)]
    pub(super) unsafe fn store_terms<S: Simd>(&self, pages: Range<usize>, work: &mut Workspace) {
        let (shape, lines) = (self.shape, self.shape.dimensions / LANES);
        let terms = work.planes.reserve(value_terms_at(lines, 0) * size_of::<Line>());
        for first in pages.clone().step_by(2) {
            let pair = [first, (first + 1).min(pages.end - 1)];
            let keys = [self.pages[pair[0]], self.pages[pair[1]]];
            // SAFETY: the caller's.
            let sums = unsafe { pairs::right_terms::<S>(keys, VECTOR_BYTES, Int16::steps(shape.dimensions)) };
            for v in 0..2 {
                sums[v].write(&mut terms[pair[v]].0);
            }
        }
        // Only differences of these are used, so they may start from anything.
        for page in pages {
            for slice in 0..lines / 2 {
                let values = self.pages[page].wrapping_add(shape.values_at() + slice * SLICE_BYTES);
                let right = [values, values.wrapping_add(VECTOR_BYTES)];
                // SAFETY: the caller's.
                let sums = unsafe { pairs::right_terms::<S>(right, 2 * VECTOR_BYTES, Int16::steps(PAGE)) };
                for v in 0..2 {
                    let at = value_terms_at(2 * slice + v, page);
                    S::read(&terms[at].0).add32(sums[v]).write(&mut terms[at + 1].0);
                }
            }
        }
    }

    /// As [`Self::attend`], after [`Self::store_terms`].
    ///
    /// # Safety
    /// As for that.
    #[inline(always)]
    pub(super) unsafe fn attend_in_pairs<S: Simd>(&self, queries: &Queries, pages: Range<usize>, work: &mut Workspace) {
        let (rows, dimensions) = (queries.visible.len(), self.shape.dimensions);
        let mut terms = [0u32; MAX_BLOCK_ROWS];
        for group in 0..dimensions.div_ceil(GROUP) {
            let lines = GROUP.min(dimensions - group * GROUP) / LINE_ELEMENTS;
            for r in 0..rows {
                let query = queries.values.wrapping_add(group * queries.group_stride + r * Int16::ROW_BYTES);
                // SAFETY: the caller's. A query is whole lines.
                let query = unsafe { std::slice::from_raw_parts(query.cast(), lines) };
                terms[r] = terms[r].wrapping_add(pairs::left_term::<S>(query));
            }
        }
        let (parts, fetches) = (even_parts(rows, MAX_TILE_ROWS), self.fetches(pages.clone(), false));
        for (run, _) in runs(&pages, RUN_PAGES) {
            for part in parts.clone() {
                let left = (part.start, &terms[part.clone()]);
                // SAFETY: the caller's.
                with_paired_rows!(S, part.len(), R => unsafe {
                    self.scores::<S, Int16, R, true>(queries, left, run.clone(), &fetches, work)
                });
            }
        }

        // SAFETY: the caller's.
        unsafe { self.weights::<S, Int16>(queries, pages.clone(), work) };
        let span = padded(&pages);
        let lines = span.start * PAGE / LINE_ELEMENTS..span.end * PAGE / LINE_ELEMENTS;
        for (term, row) in terms[..rows].iter_mut().zip(work.weights.as_flattened().chunks_exact(TILE / LINE_ELEMENTS))
        {
            *term = pairs::left_term::<S>(&row[lines.clone()]);
        }
        for slice in 0..dimensions / PADDING {
            for part in parts.clone() {
                let left = (part.start, &terms[part.clone()]);
                // SAFETY: the caller's.
                with_paired_rows!(S, part.len(), R => unsafe {
                    self.paired_values::<S, R>(queries, left, slice, pages.clone(), work)
                });
            }
        }
    }

    /// # Safety
    /// As for [`Self::attend_in_pairs`].
    #[inline(always)]
    unsafe fn paired_values<S: Simd, const R: usize>(
        &self,
        queries: &Queries,
        (row, left_terms): (usize, &[u32]),
        slice: usize,
        pages: Range<usize>,
        work: &Workspace,
    ) {
        let (partials, terms) = (&queries.partials[row..][..R], work.planes.lines());
        let (offset, stride) = self.share(queries.earlier_rows + row, R, SLICE_BYTES / 2);
        let stride = stride * pairs::steps_per_fetch::<S>();
        let mut right_terms = [S::zero(); 2];
        for v in 0..2 {
            let [before, after] = [pages.start, pages.end].map(|page| &terms[value_terms_at(2 * slice + v, page)].0);
            right_terms[v] = S::read(after).sub32(S::read(before));
        }
        let mut sums = pairs::start::<S, R>(left_terms, right_terms);
        let at = self.shape.values_at() + slice * SLICE_BYTES;
        for page in pages {
            let (values, next) = (self.pages[page].wrapping_add(at), self.next_pages[page].wrapping_add(at + offset));
            let weights = work.weights.as_ptr().cast::<u8>().wrapping_add((row * TILE + page * PAGE) * Int16::BYTES);
            let mut ahead = [Prefetch { next, stride }, Prefetch { next: next.wrapping_add(SLICE_BYTES / 2), stride }];
            let (right, steps) = ([values, values.wrapping_add(VECTOR_BYTES)], Int16::steps(PAGE));
            // SAFETY: the caller's.
            unsafe { pairs::accumulate::<S, R>(&mut sums, weights, right, 2 * VECTOR_BYTES, steps, &mut ahead) };
        }
        for r in 0..R {
            for v in 0..2 {
                // SAFETY: the caller's.
                unsafe { sums[r][v].f32_from32().store(partials[r].add(2 * slice + v).cast()) };
            }
        }
    }
}
