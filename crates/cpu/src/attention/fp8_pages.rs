//! Attention's two products for a few rows, on FP8 pages that widen in registers.

use std::ops::Range;

use super::cache::PAGE;
use super::tile::{Fetches, Pages, Queries, Tile, Workspace, runs};
use crate::product::{GROUP, Int16, Product, Tile as Sums, even_parts};
use crate::rows::PADDING;
use crate::simd::{Simd, VECTOR_BYTES, prefetch, with_simd};
use crate::{Isa, fp8};

/// The most rows that share one widening.
const fn part_rows<S: Simd>() -> usize {
    if S::WIDE_TILE_ROWS < 4 { S::WIDE_TILE_ROWS } else { 4 }
}

/// Whether this many rows are faster here than on pages that were widened once for all.
pub fn suits(isa: Isa, rows: usize, dimensions: usize) -> bool {
    dimensions <= GROUP && rows <= 2 * with_simd!(isa, S => part_rows::<S>())
}

/// Adds `vectors` stored vectors, each of which holds two widened ones, and fetches as much from `next`.
///
/// With `STEPS` of 2 the two are successive steps, and with 1 they are two lines of one step.
///
/// # Safety
/// `right` must have the vectors, and `left` as many times `STEPS` lanes for each row.
#[inline(always)]
unsafe fn accumulate<S: Simd, const R: usize, const STEPS: usize>(
    sums: &mut Sums<S, R>,
    left: *const u8,
    (right, next): (*const u8, *const u8),
    vectors: usize,
) {
    for vector in 0..vectors {
        prefetch(next.wrapping_add(vector * VECTOR_BYTES));
        // SAFETY: the caller's.
        let both = unsafe { S::load(right.add(vector * VECTOR_BYTES)) };
        let widened = [fp8::widen(both), fp8::widen(both.shl16(8))];
        for r in 0..R {
            for v in 0..2 {
                let lane = r * Int16::ROW_BYTES + 4 * (vector * STEPS + v % STEPS);
                // SAFETY: the caller's.
                sums[r][v] = sums[r][v].dot16(S::splat32(unsafe { left.add(lane).cast::<u32>().read() }), widened[v]);
            }
        }
    }
}

macro_rules! with_part {
    ($S:ident, $rows:expr, $R:ident => $body:expr) => {
        with_part!(@ $S, $rows, $R => $body, 1 2 3 4)
    };
    (@ $S:ident, $rows:expr, $R:ident => $body:expr, $($n:literal)*) => {
        match $rows {
            $($n if const { $n <= part_rows::<$S>() } => {
                const $R: usize = $n;
                $body
            })*
            _ => unreachable!("too many rows for a part"),
        }
    };
}

impl Tile {
    /// # Safety
    /// As for [`Self::attend`].
    pub(super) unsafe fn attend_to_fp8(&self, isa: Isa, queries: &Queries, pages: Range<usize>, work: &mut Workspace) {
        // SAFETY: the caller's.
        with_simd!(isa, S => unsafe {
            let parts = even_parts(queries.visible.len(), part_rows::<S>());
            let fetches = self.fetches(pages.clone(), true);
            for page in pages.clone() {
                for part in parts.clone() {
                    with_part!(S, part.len(), R => self.fp8_scores::<S, R>(queries, part.start, page, &fetches, work));
                }
            }
            self.weights::<S, Int16>(queries, pages.clone(), work);
            for run in runs(&pages, fetches.value_pages) {
                for slice in 0..self.shape.dimensions / PADDING {
                    for part in parts.clone() {
                        with_part!(S, part.len(), R => self.fp8_values::<S, R>(queries, part.start, slice, run.clone(), &fetches.with_values, work));
                    }
                }
            }
        })
    }

    /// # Safety
    /// As for [`Self::attend`].
    #[inline(always)]
    unsafe fn fp8_scores<S: Simd, const R: usize>(
        &self,
        queries: &Queries,
        row: usize,
        page: usize,
        fetches: &Fetches,
        work: &mut Workspace,
    ) {
        let keys = self.pages[page];
        let mut sums = [[S::zero(); 2]; R];
        prefetch(fetches.scales[page]);
        // SAFETY: the caller's.
        unsafe {
            let left = queries.values.add(row * Int16::ROW_BYTES);
            accumulate::<S, R, 2>(
                &mut sums,
                left,
                (keys, fetches.with_keys[page]),
                self.shape.values_at() / VECTOR_BYTES,
            );
            let scales = S::load_bf16(keys.add(self.shape.scales_at()));
            for r in 0..R {
                sums[r][0].add32(sums[r][1]).f32_from32().mul(scales).write(&mut work.scores[row + r][page].0);
            }
        }
    }

    /// # Safety
    /// As for [`Self::attend`].
    #[inline(always)]
    unsafe fn fp8_values<S: Simd, const R: usize>(
        &self,
        queries: &Queries,
        row: usize,
        slice: usize,
        (pages, [is_first, is_last]): (Range<usize>, [bool; 2]),
        fetches: &Pages,
        work: &Workspace,
    ) {
        let at = slice * PAGE * PADDING;
        let mut sums = [[S::zero(); 2]; R];
        // SAFETY: the caller's.
        unsafe {
            for r in 0..if is_first { 0 } else { R } {
                for v in 0..2 {
                    sums[r][v] = S::load(queries.partials[row + r].add(2 * slice + v).cast());
                }
            }
            for page in pages {
                let left = work.weights.as_ptr().cast::<u8>().add(row * Int16::ROW_BYTES + page * PAGE * Int16::BYTES);
                let right = (self.pages[page].add(self.shape.values_at() + at), fetches[page].wrapping_add(at));
                accumulate::<S, R, 1>(&mut sums, left, right, Int16::steps(PAGE));
            }
            for r in 0..R {
                for v in 0..2 {
                    (if is_last { sums[r][v].f32_from32() } else { sums[r][v] })
                        .store(queries.partials[row + r].add(2 * slice + v).cast());
                }
            }
        }
    }
}
