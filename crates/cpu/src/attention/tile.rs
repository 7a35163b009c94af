//! The two products of attention over one tile of keys.

use std::ops::Range;

use super::cache::{PAGE, PageShape};
use super::softmax::Bias;
use crate::memory::{Buffer, Line};
use crate::product::{GROUP, Prefetch, Product, accumulate, even_parts, tile_width, with_product, with_rows};
use crate::rows::PADDING;
use crate::simd::{Simd, VECTOR_BYTES, prefetch_all, with_simd};
use crate::{Isa, Precision, pairs};

/// Keys in a tile.
pub const TILE: usize = GROUP;
pub const TILE_PAGES: usize = TILE / PAGE;
/// The most rows that meet a tile at once. They take turns at each part of it while that is in the first-level cache.
const BLOCK_ROWS: usize = 24;
/// The same on AMX, whose tiles have 16 rows.
pub const MAX_BLOCK_ROWS: usize = 32;
/// The pages whose keys are such a part, and that a loop of the softmax takes at once.
pub const RUN_PAGES: usize = 4;
/// How far ahead a few rows fetch.
const NEAR_BYTES: usize = 8192;

/// An address for each page of a tile.
pub type Pages = [*const u8; TILE_PAGES];

/// Scores and quantised weights for one block of rows.
pub struct Workspace {
    pub scores: [[Line; TILE_PAGES]; MAX_BLOCK_ROWS],
    pub weights: [[Line; TILE_PAGES]; MAX_BLOCK_ROWS],
    /// For AMX: the split keys and values, and the split queries or weights. For paired products: the tile's terms.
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
    pub pages: Pages,
    /// The pages that this thread is likely to need next.
    pub next_pages: Pages,
    pub shape: PageShape,
    /// The rows that will meet the tile. Each fetches its share of the next pages, so that memory keeps an even pace.
    pub rows: usize,
}

/// What to fetch while each page of a tile is read.
pub struct Fetches {
    pub with_keys: Pages,
    /// They are fetched with the keys too.
    pub scales: Pages,
    pub with_values: Pages,
    /// How many pages' values to read at a time.
    pub value_pages: usize,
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

/// Cuts `pages` into runs of `len`, each with whether it is the first and whether the last.
#[inline(always)]
pub fn runs(pages: &Range<usize>, len: usize) -> impl Iterator<Item = (Range<usize>, [bool; 2])> + use<> {
    let Range { start, end } = *pages;
    (start..end).step_by(len).map(move |first| (first..end.min(first + len), [first == start, first + len >= end]))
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
        } else if self.uses_pairs(kernels) {
            // SAFETY: the caller's.
            with_simd!(kernels.0, S => unsafe { self.store_terms::<S>(pages, work) });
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
        if self.uses_pairs((isa, precision)) {
            // SAFETY: the caller's.
            return with_simd!(isa, S => unsafe { self.attend_in_pairs::<S>(queries, pages, work) });
        }
        let rows = queries.visible.len();
        // SAFETY: the caller's.
        with_product!(precision, P => with_simd!(isa, S => unsafe {
            let parts = even_parts(rows, S::TILE_ROWS);
            let fetches = self.fetches(pages.clone(), self.rows <= S::TILE_ROWS);
            for (run, _) in runs(&pages, RUN_PAGES) {
                for part in parts.clone() {
                    let left = (part.start, &[][..]);
                    with_rows!(S, part.len(), R => self.scores::<S, P, R, false>(queries, left, run.clone(), &fetches, work));
                }
            }
            self.weights::<S, P>(queries, pages.clone(), work);
            for run in runs(&pages, fetches.value_pages) {
                for slice in 0..self.shape.dimensions / PADDING {
                    for part in parts.clone() {
                        with_rows!(S, part.len(), R => self.values::<S, P, R>(queries, part.start, slice, run.clone(), &fetches.with_values, work));
                    }
                }
            }
        }))
    }

    #[inline(always)]
    pub(super) fn fetches(&self, pages: Range<usize>, is_near: bool) -> Fetches {
        let (values_at, scales_at) = (self.shape.values_at(), self.shape.scales_at());
        let [with_keys, with_values, scales] =
            [0, values_at, scales_at].map(|at| self.next_pages.map(|page| page.wrapping_add(at)));
        let mut fetches = Fetches { with_keys, scales, with_values, value_pages: TILE_PAGES };
        if !is_near {
            return fetches;
        }
        // So few rows wait for memory. They fetch only a short way ahead, so that it stays in the first-level cache.
        let (distance, len) = ((NEAR_BYTES / values_at).max(2), pages.len());
        // Both are in the order of reading, on into the next tile. A page's halves are its keys and its values.
        let (mut halves, mut scales) = ([self.pages[0]; 3 * TILE_PAGES], [self.pages[0]; 2 * TILE_PAGES]);
        for (index, &page) in self.pages[pages.clone()].iter().enumerate() {
            (halves[index], halves[len + index]) = (page, page.wrapping_add(values_at));
            scales[index] = page.wrapping_add(scales_at);
        }
        halves[2 * len..][..TILE_PAGES].copy_from_slice(&self.next_pages);
        scales[len..][..TILE_PAGES].copy_from_slice(&fetches.scales);
        fetches.with_keys[pages.clone()].copy_from_slice(&halves[distance..][..len]);
        fetches.with_values[pages.clone()].copy_from_slice(&halves[len + distance..][..len]);
        fetches.scales[pages].copy_from_slice(&scales[distance..][..len]);
        Fetches { value_pages: distance, ..fetches }
    }

    /// Where `count` rows from `row` on start to fetch their share of `bytes`, and their stride, if a step takes a vector.
    #[inline(always)]
    pub(super) fn share(&self, row: usize, count: usize, bytes: usize) -> (usize, usize) {
        (bytes * row / self.rows, (VECTOR_BYTES * count).div_ceil(self.rows))
    }

    /// Multiplies `R` query rows by the keys. Only `PAIRED` products need the rows' terms, and the tile's in `work`.
    ///
    /// # Safety
    /// As for [`Self::attend`].
    #[inline(always)]
    pub(super) unsafe fn scores<S: Simd, P: Product, const R: usize, const PAIRED: bool>(
        &self,
        queries: &Queries,
        (row, left_terms): (usize, &[u32]),
        pages: Range<usize>,
        fetches: &Fetches,
        work: &mut Workspace,
    ) {
        let (shape, width) = (self.shape, tile_width::<S>(R));
        let scores = &mut work.scores[row..][..R];
        let (offset, stride) = self.share(queries.earlier_rows + row, R, shape.values_at());
        let stride = if PAIRED { stride * pairs::steps_per_fetch::<S>() } else { stride };
        let terms = &work.planes.lines()[..if PAIRED { TILE_PAGES } else { 0 }];
        for first in pages.clone().step_by(width) {
            let pair = [first % TILE_PAGES, (first + 1).min(pages.end - 1) % TILE_PAGES];
            let keys = [self.pages[pair[0]], self.pages[pair[1]]];
            let mut sums = if PAIRED {
                pairs::start::<S, R>(left_terms, [S::read(&terms[pair[0]].0), S::read(&terms[pair[1]].0)])
            } else {
                [[S::zero(); 2]; R]
            };
            let mut ahead = [Prefetch { next: keys[0], stride }; 2];
            for v in 0..width {
                ahead[v].next = fetches.with_keys[pair[v]].wrapping_add(offset);
                prefetch_all(fetches.scales[pair[v]], 2 * VECTOR_BYTES);
            }
            // SAFETY: the caller's.
            unsafe {
                for group in 0..shape.dimensions.div_ceil(GROUP) {
                    let skipped = group * GROUP * PAGE * P::BYTES;
                    let left = queries.values.add(group * queries.group_stride + row * P::ROW_BYTES);
                    let right = [keys[0].add(skipped), keys[1].add(skipped)];
                    let steps = P::steps(GROUP.min(shape.dimensions - group * GROUP));
                    if PAIRED {
                        pairs::accumulate::<S, R>(&mut sums, left, right, VECTOR_BYTES, steps, &mut ahead);
                    } else {
                        accumulate::<S, P, R>(&mut sums, left, right, VECTOR_BYTES, steps, &mut ahead);
                    }
                }
                for v in 0..width {
                    let scales = S::load(keys[v].add(shape.scales_at()));
                    for r in 0..R {
                        P::to_f32(sums[r][v]).mul(scales).write(&mut scores[r][pair[v]].0);
                    }
                }
            }
        }
    }

    /// Multiplies the weights by the values. Until the last pages, the partial results hold the sums as they are.
    ///
    /// # Safety
    /// As for [`Self::attend`].
    #[inline(always)]
    unsafe fn values<S: Simd, P: Product, const R: usize>(
        &self,
        queries: &Queries,
        row: usize,
        slice: usize,
        (pages, [is_first, is_last]): (Range<usize>, [bool; 2]),
        fetches: &Pages,
        work: &Workspace,
    ) {
        let (shape, width) = (self.shape, tile_width::<S>(R));
        let slice_bytes = PAGE * PADDING * P::BYTES;
        let partials = &queries.partials[row..][..R];
        let (offset, stride) = self.share(queries.earlier_rows + row, R, slice_bytes / 2);
        for line in (2 * slice..2 * slice + 2).step_by(width) {
            let at = line / 2 * slice_bytes + line % 2 * VECTOR_BYTES;
            let mut sums = [[S::zero(); 2]; R];
            for r in 0..if is_first { 0 } else { R } {
                for v in 0..width {
                    // SAFETY: the caller's.
                    sums[r][v] = unsafe { S::load(partials[r].add(line + v).cast()) };
                }
            }
            for page in pages.clone() {
                let values = self.pages[page].wrapping_add(shape.values_at() + at);
                let weights =
                    work.weights.as_ptr().cast::<u8>().wrapping_add(row * P::ROW_BYTES + page * PAGE * P::BYTES);
                let next = fetches[page].wrapping_add(line * slice_bytes / 2 + offset);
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
                    unsafe {
                        (if is_last { P::to_f32(sums[r][v]) } else { sums[r][v] })
                            .store(partials[r].add(line + v).cast())
                    };
                }
            }
        }
    }
}
