//! Narrow products of too many rows to be fused.
//!
//! A tile's low bytes keep the multipliers busy, while its outliers and scaling wait for loads and stores. So each tile
//! is finished a row at a time inside the next one's loop.

use std::mem::MaybeUninit;

use super::{Destination, Task};
use crate::matrix::narrow::{self, ByteRow, Bytes, ROUND_INPUTS};
use crate::matrix::tasks::MAX_TASK_ROWS;
use crate::matrix::{Code, Form, WORD_BYTES};
use crate::memory::Line;
use crate::product::{GROUP, Int16, MAX_TILE_ROWS, Prefetch, even_parts, tile_width, with_rows};
use crate::simd::{Simd, VECTOR_BYTES};

/// Bytes of weights to prefetch for each row and quad. More would stall a short tile, so `to_bytes` fetches the rest.
const MAX_FETCH_PER_ROW: usize = 8;

/// One group of some rows, and its weights as bytes.
#[derive(Clone, Copy)]
struct ByteTile<'a, S> {
    rows: *const ByteRow,
    len: usize,
    weights: *const u8,
    /// Where the sums of each row's low bytes wait. All tiles share it.
    low_sums: *mut [S; 2],
    destination: Destination<'a>,
}

impl<S: Simd> ByteTile<'_, S> {
    /// Stores the sums of the low bytes, and meanwhile finishes `previous`, which has at most `rounds` rows.
    ///
    /// # Safety
    /// It must have `R` rows and that many rounds, and `previous` must be as for [`Self::finish`].
    #[inline(always)]
    unsafe fn begin<const R: usize>(&self, rounds: usize, previous: Self, ahead: &mut [Prefetch; 2]) {
        let width = tile_width::<S>(R);
        for vector in (0..2).step_by(width) {
            let (mut sums, right) = ([[S::zero(); 2]; R], self.weights.wrapping_add(vector * VECTOR_BYTES));
            // SAFETY: the caller's.
            unsafe {
                for round in 0..previous.len {
                    previous.finish(round, vector, width);
                    narrow::multiply::<S, R>(&mut sums, self.rows, right, round, ahead);
                }
                for round in previous.len..rounds {
                    narrow::multiply::<S, R>(&mut sums, self.rows, right, round, ahead);
                }
                for r in 0..R {
                    for v in 0..width {
                        (*self.low_sums.add(r))[vector + v] = sums[r][v];
                    }
                }
            }
        }
    }

    /// Adds a row's outliers, and then its sums to the running ones, for `width` vectors from `vector` on.
    ///
    /// # Safety
    /// It must have the row, and be the last tile to have stored those sums. Its weights must still be in their buffer.
    #[inline(always)]
    unsafe fn finish(&self, row: usize, vector: usize, width: usize) {
        // SAFETY: the caller's.
        unsafe {
            let mut sums = (*self.rows.add(row)).high_sums::<S>(self.weights.add(vector * VECTOR_BYTES), width);
            for v in 0..width {
                sums[v] = sums[v].add32((*self.low_sums.add(row))[vector + v]);
            }
            self.destination.add::<S, Int16, 1>(&[sums], row, vector, width);
        }
    }

    /// Finishes all but the first `len` rows.
    ///
    /// # Safety
    /// As for [`Self::finish`].
    #[inline(always)]
    unsafe fn finish_down_to(&mut self, len: usize) {
        while self.len > len {
            self.len -= 1;
            // SAFETY: the caller's.
            unsafe { self.finish(self.len, 0, 2) };
        }
    }
}

impl Task<'_> {
    /// # Safety
    /// As for [`Self::tiled`], with [`Method::Bytes`](crate::matrix::input::Method::Bytes).
    #[inline(always)]
    pub(super) unsafe fn on_bytes<S: Simd>(&self) {
        let layout = &self.job.layer.matrix.layout;
        let (Form::Compact(compact), true) = (layout.form, S::DOTS_BYTES) else {
            unreachable!("the weights are narrow")
        };
        let mut sums = MaybeUninit::<[[Line; 2]; MAX_TASK_ROWS]>::uninit();
        let mut low_sums = MaybeUninit::<[[S; 2]; MAX_TILE_ROWS]>::uninit();
        // Groups take turns at two buffers, since a group's last tile is finished during the next group.
        let mut buffers = MaybeUninit::<[Bytes; 2]>::uninit();
        let (low_sums, buffers) = (low_sums.as_mut_ptr().cast::<[S; 2]>(), buffers.as_mut_ptr().cast::<Bytes>());
        let tiles = even_parts(self.rows.len(), S::TILE_ROWS);
        // A lone tile has all of the weights to fetch, and its few rows stay in the cache. So both walkers take weights.
        let walkers = if tiles.len() == 1 { 2 } else { 1 };
        let mut unfinished = None;
        for group in self.groups(sums.as_mut_ptr().cast()) {
            let rounds = group.inputs / ROUND_INPUTS;
            let mut stride = layout.group_bytes(group.inputs).div_ceil(tiles.len() * group.inputs / 4);
            let mut weights = group.packed.wrapping_add(WORD_BYTES);
            if compact.code != Code::Byte {
                let buffer = buffers.wrapping_add(group.index % 2).cast::<u8>();
                // SAFETY: a buffer has room for any group.
                unsafe { compact.to_bytes::<S, false>(group.packed, group.inputs, buffer) };
                weights = buffer;
                stride = stride.min(self.rows.len() * MAX_FETCH_PER_ROW);
            }
            let stride = stride.div_ceil(walkers).min(VECTOR_BYTES);
            // Two groups ahead, since the next would leave `to_bytes` to fetch its own lookahead in one burst.
            let next = group.packed.wrapping_add(2 * layout.group_bytes(GROUP));
            let mut ahead = Prefetch { next, stride }.shared_by(walkers);
            for rows in tiles.clone() {
                if group.last {
                    self.prefetch_output(rows.clone());
                }
                let destination = self.destination(group, rows.clone());
                let tile =
                    ByteTile { rows: self.extras(group, rows.start), len: rows.len(), weights, low_sums, destination };
                if walkers == 1 {
                    let stride = tile.len * size_of::<ByteRow>() / (GROUP / 4);
                    ahead[1] = Prefetch { next: self.extras_after::<ByteRow>(group, rows.end), stride };
                }
                let mut previous = unfinished.replace(tile).unwrap_or(ByteTile { len: 0, ..tile });
                // SAFETY: the input has these rows of this group, and the tiles are begun and finished in order.
                unsafe {
                    previous.finish_down_to(rounds);
                    with_rows!(S, tile.len, R => tile.begin::<R>(rounds, previous, &mut ahead));
                }
            }
        }
        if let Some(mut last) = unfinished {
            // SAFETY: no tile has begun since.
            unsafe { last.finish_down_to(0) };
        }
    }
}
