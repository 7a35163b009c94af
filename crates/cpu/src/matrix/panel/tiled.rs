//! Products of many rows. Each group of weights is widened once, and tiles of rows take turns at it.

use std::mem::MaybeUninit;

use super::{Group, Task};
use crate::matrix::compact::{Code, FEW_ROWS};
use crate::matrix::factored::{self, FactoredRow, Factors};
use crate::matrix::input::Method;
use crate::matrix::tasks::MAX_TASK_ROWS;
use crate::matrix::{Form, WORD_BYTES, Widened, bf16};
use crate::memory::Line;
use crate::pairs;
use crate::product::{GROUP, Int16, Prefetch, Product, accumulate, even_parts, tile_width, with_rows};
use crate::simd::tiles::{Block, SplitRow, TILE_INPUTS, TILE_ROWS, Tiles, split_steps};
use crate::simd::{Simd, VECTOR_BYTES};

/// How far ahead to prefetch when one pass over the weights is all there is, in bytes.
const STREAM_LOOKAHEAD: usize = 4096;

impl Task<'_> {
    /// # Safety
    /// The input must be in `P`, fit the layer and have the task's rows, which are at most [`MAX_TASK_ROWS`] and of this
    /// panel no other task's.
    #[inline(always)]
    pub(super) unsafe fn tiled<S: Simd, P: Product>(&self) {
        let mut sums = MaybeUninit::<[[Line; 2]; MAX_TASK_ROWS]>::uninit();
        let mut widened = MaybeUninit::<Widened>::uninit();
        let layout = &self.job.layer.matrix.layout;
        let paired = S::PAIRED_ROWS > 0 && P::INTEGER && self.method() == Method::Paired;
        let tile_rows = if paired { S::PAIRED_ROWS } else { S::TILE_ROWS };
        let tiles = self.rows.len().div_ceil(tile_rows);
        for group in self.groups(sums.as_mut_ptr().cast()) {
            let mut terms = None;
            let values = match layout.form {
                Form::Compact(compact) if const { S::PAIRS_EVERY_ROW } && paired && compact.code == Code::Bf16 => {
                    let (words, to) = (group.packed.wrapping_add(WORD_BYTES), widened.as_mut_ptr().cast());
                    terms = Some(S::outlined(
                        #[inline(always)]
                        // SAFETY: the group has these steps after its scales, and `widened` room for any group.
                        move || unsafe { bf16::widen_with_terms::<S>(words, P::steps(group.inputs), to) },
                    ));
                    to.cast_const()
                }
                Form::Compact(compact) if P::INTEGER => {
                    // SAFETY: `widened` has room for any group.
                    unsafe { compact.widen::<S>(group.packed, group.inputs, widened.as_mut_ptr().cast()) }
                }
                _ => group.packed.wrapping_add(WORD_BYTES),
            };
            // All tiles together fetch as much as this group holds, so that memory and arithmetic overlap.
            let bytes = layout.group_bytes(group.inputs);
            let streams = tiles == 1 && matches!(layout.form, Form::Plain(_));
            let lookahead = match self.rows.len() {
                _ if !streams => layout.group_bytes(GROUP),
                ..=FEW_ROWS => STREAM_LOOKAHEAD,
                _ => 2 * STREAM_LOOKAHEAD,
            };
            let stride = bytes.div_ceil(tiles * 2 * P::steps(group.inputs)).min(VECTOR_BYTES);
            let mut ahead = Prefetch { next: group.packed.wrapping_add(lookahead), stride };
            let right = [values, values.wrapping_add(VECTOR_BYTES)];
            let terms = match terms {
                Some(terms) => terms,
                // SAFETY: `values` has all of the group's steps.
                None if paired => unsafe { pairs::right_terms(right, WORD_BYTES, P::steps(group.inputs)) },
                None => [S::zero(); 2],
            };
            for tile in even_parts(self.rows.len(), tile_rows) {
                // A group early, since another core may hold these lines.
                if group.index == layout.groups().saturating_sub(2) {
                    self.prefetch_output(tile.clone());
                }
                // SAFETY: the caller's.
                with_rows!(S, tile.len(), R => unsafe {
                    // That many rows never make a smaller tile.
                    if const { R <= S::PAIRED_ROWS && 2 * R >= S::PAIRED_ROWS } && paired {
                        self.paired_tile::<S, R>(group, (values, terms), tile.start, &mut ahead)
                    } else {
                        self.tile::<S, P, R>(group, values, tile.start, &mut ahead)
                    }
                });
            }
        }
    }

    /// # Safety
    /// As for [`Self::tile`].
    #[inline(always)]
    unsafe fn paired_tile<S: Simd, const R: usize>(
        &self,
        group: Group,
        (values, right_terms): (*const u8, [S; 2]),
        row: usize,
        ahead: &mut Prefetch,
    ) {
        // SAFETY: the input has a term for each of these rows.
        let terms = unsafe { std::slice::from_raw_parts(self.extras(group, row), R) };
        let (left, width) = (self.left::<Int16>(group, row), pairs::tile_width::<S>());
        let pace = pairs::steps_per_fetch::<S>();
        // With many inputs, the next tile's rows are far from the core, and too strided to be foreseen.
        let next = self.input.values.as_ptr().wrapping_add(self.slot_after(group, row + R) * Int16::ROW_BYTES);
        let next_rows = Prefetch { next, stride: 2 * R * pace }.shared_by(width);
        let weights = Prefetch { stride: ahead.stride * pace, ..*ahead }.shared_by(width);
        let mut walkers = [next_rows[0], weights[0], next_rows[1], weights[1]];
        for vector in (0..2).step_by(width) {
            let mut tile = pairs::start::<S, R>(terms, [right_terms[vector], right_terms[1]]);
            let right = [values.wrapping_add(vector * VECTOR_BYTES), values.wrapping_add(VECTOR_BYTES)];
            // SAFETY: as in `tile`.
            unsafe {
                pairs::accumulate::<S, R>(
                    &mut tile,
                    left,
                    right,
                    WORD_BYTES,
                    Int16::steps(group.inputs),
                    &mut walkers[..2 * width],
                );
                self.add_group::<S, Int16, R>(&tile, group, row, vector, width);
            }
        }
        ahead.next = walkers[1].next;
    }

    /// # Safety
    /// As for [`Self::tiled`]. The task must have `R` rows from `row` on, and `values` all of the group's steps.
    #[inline(always)]
    unsafe fn tile<S: Simd, P: Product, const R: usize>(
        &self,
        group: Group,
        values: *const u8,
        row: usize,
        ahead: &mut Prefetch,
    ) {
        let width = tile_width::<S>(R);
        for vector in (0..2).step_by(width) {
            let mut tile = [[S::zero(); 2]; R];
            let right = [values.wrapping_add(vector * VECTOR_BYTES), values.wrapping_add(VECTOR_BYTES)];
            // SAFETY: the input has these rows of this group, and `values` all of the group's steps.
            unsafe {
                let left = self.left::<P>(group, row);
                let mut walkers = ahead.shared_by(width);
                accumulate::<S, P, R>(&mut tile, left, right, WORD_BYTES, P::steps(group.inputs), &mut walkers);
                ahead.next = walkers[0].next;
                self.add_group::<S, P, R>(&tile, group, row, vector, width);
            }
        }
    }

    /// # Safety
    /// As for [`Self::tiled`], with [`Method::Factored`].
    #[inline(always)]
    pub(super) unsafe fn on_codes<S: Simd>(&self) {
        let layout = &self.job.layer.matrix.layout;
        let (Form::Compact(compact), true) = (layout.form, const { S::DOTS_BYTE_PAIRS }) else {
            unreachable!("the weights are factored")
        };
        let mut sums = MaybeUninit::<[[Line; 2]; MAX_TASK_ROWS]>::uninit();
        let mut bytes = MaybeUninit::<Widened>::uninit();
        let bytes = bytes.as_mut_ptr().cast::<u8>();
        let tiles = even_parts(self.rows.len(), S::TILE_ROWS);
        for group in self.groups(sums.as_mut_ptr().cast()) {
            let mut factors = Factors::new(compact, group.inputs);
            // SAFETY: `bytes` has room for any group.
            unsafe {
                factors.load::<S>(group.packed, group.packed);
                factored::unpack::<S>(compact, group.packed, group.inputs, bytes);
            }
            let stride = layout.group_bytes(group.inputs).div_ceil(tiles.len() * group.inputs / 4).min(VECTOR_BYTES);
            let mut weights = Prefetch { next: group.packed.wrapping_add(layout.group_bytes(GROUP)), stride };
            for tile in tiles.clone() {
                if group.last {
                    self.prefetch_output(tile.clone());
                }
                let left = self.extras::<FactoredRow>(group, tile.start);
                let stride = tile.len() * size_of::<FactoredRow>() / 64;
                let mut ahead = [weights, Prefetch { next: self.extras_after::<FactoredRow>(group, tile.end), stride }];
                with_rows!(S, tile.len(), R => for vector in 0..2 {
                    // SAFETY: the input has these rows of this group, and `bytes` all of its quads.
                    unsafe {
                        let sums = factors.multiply_unpacked::<S, R>(&*left.cast(), bytes, vector, &mut ahead);
                        self.add_group::<S, Int16, R>(&sums.map(|sum| [sum; 2]), group, tile.start, vector, 1);
                    }
                });
                weights = ahead[0];
            }
        }
    }

    /// # Safety
    /// As for [`Self::tiled`] and [`Tiles::new`], with [`Method::Tiles`].
    #[inline(always)]
    pub(super) unsafe fn on_tiles<S: Simd, T: Tiles, const NARROW: bool>(&self) {
        const HALF_BYTES: usize = size_of::<Widened>() / 2;
        let layout = &self.job.layer.matrix.layout;
        let mut sums = MaybeUninit::<[[Line; 2]; MAX_TASK_ROWS]>::uninit();
        let mut widened = MaybeUninit::<Widened>::uninit();
        // Tiles read on to a multiple of 64 inputs, where the activations are zero.
        let mut right: Widened = bytemuck::Zeroable::zeroed();
        let right = right.as_mut_ptr().cast::<u8>();
        let mut block = Block::<NARROW>::default();
        let width = if NARROW { 2 } else { 1 };
        let blocks = self.rows.len().div_ceil(TILE_ROWS) * 2 / width;
        // SAFETY: the caller's. The buffers have room for any group, and the input for a whole tile at its last row.
        unsafe {
            let mut tiles = T::new();
            for group in self.groups(sums.as_mut_ptr().cast()) {
                let values = match layout.form {
                    Form::Compact(compact) if NARROW => {
                        compact.to_bytes::<S, true>(group.packed, group.inputs, right);
                        right
                    }
                    Form::Compact(compact) => {
                        compact.widen::<S>(group.packed, group.inputs, widened.as_mut_ptr().cast())
                    }
                    Form::Plain(_) => group.packed.add(WORD_BYTES),
                };
                for half in 0..if NARROW { 0 } else { 2 } {
                    let steps = (values.add(half * VECTOR_BYTES), WORD_BYTES);
                    split_steps::<S>(steps, Int16::steps(group.inputs), right.add(half * HALF_BYTES), 0);
                }

                let bytes = layout.group_bytes(GROUP);
                let mut ahead = Prefetch { next: group.packed.wrapping_add(bytes), stride: VECTOR_BYTES };
                for first in (0..self.rows.len()).step_by(TILE_ROWS) {
                    let rows = TILE_ROWS.min(self.rows.len() - first);
                    if group.last {
                        self.prefetch_output(first..first + rows);
                    }
                    for vector in (0..2).step_by(width) {
                        let runs = 0..group.inputs.div_ceil(TILE_INPUTS);
                        block.multiply(
                            &mut tiles,
                            self.extras::<SplitRow>(group, first),
                            right.add(vector * HALF_BYTES),
                            runs,
                        );
                        (0..bytes.div_ceil(blocks * VECTOR_BYTES)).for_each(|_| ahead.advance());
                        for row in (0..rows / 4 * 4).step_by(4) {
                            let tile = [block.row(row), block.row(row + 1), block.row(row + 2), block.row(row + 3)];
                            self.add_group::<S, Int16, 4>(&tile, group, first + row, vector, width);
                        }
                        for row in rows / 4 * 4..rows {
                            self.add_group::<S, Int16, 1>(&[block.row(row)], group, first + row, vector, width);
                        }
                    }
                }
            }
        }
    }
}
