//! Products of a few rows, whose weights are unpacked in registers.

use std::mem::MaybeUninit;
use std::ops::Range;

use super::Task;
use crate::matrix::Form;
use crate::matrix::compact::{FEW_ROWS, Packed, PrefixSums};
use crate::matrix::factored::{FactoredRow, Factors, MAX_PACKED_ROWS};
use crate::matrix::input::Method;
use crate::matrix::narrow;
use crate::memory::Line;
use crate::product::{GROUP, Int16, with_rows};
use crate::simd::Simd;

/// With more, heavy weights are better widened apart from the product.
const MAX_HEAVY_ROWS: usize = 10;

/// The most rows whose compact weights are widened in registers.
const fn max_wide_rows<S: Simd>(is_heavy: bool) -> usize {
    match S::WIDE_TILE_ROWS {
        ..FEW_ROWS => 2,
        all if is_heavy && all >= MAX_HEAVY_ROWS => MAX_HEAVY_ROWS,
        _ => FEW_ROWS,
    }
}

impl Task<'_> {
    /// Whether it has few enough rows for [`Self::fused`].
    #[inline(always)]
    pub fn is_fused<S: Simd>(&self) -> bool {
        let Form::Compact(compact) = self.job.layer.matrix.layout.form else { return false };
        let max_rows = match self.method() {
            Method::Factored => MAX_PACKED_ROWS,
            Method::Bytes => S::WIDE_TILE_ROWS,
            _ if compact.is_factored => 0,
            _ => max_wide_rows::<S>(compact.is_heavy()),
        };
        self.rows.len() <= max_rows
    }

    /// Takes a run of panels at once, since memory idles during whatever is done between two.
    ///
    /// # Safety
    /// As for [`Self::tiled`] with each of `panels`, and it must be [`Self::is_fused`].
    #[inline(always)]
    pub unsafe fn fused<S: Simd>(&mut self, panels: Range<usize>, next_panel: *const u8) {
        macro_rules! tile {
            ($R:ident, $method:ident) => {
                S::outlined(
                    #[inline(always)]
                    // SAFETY: the caller's.
                    || unsafe { self.fused_tile::<S, $R, { Method::$method as u8 }>(panels, next_panel) },
                )
            };
        }
        with_rows!(S, self.rows.len(), R => match self.method() {
            Method::Factored if const { S::DOTS_BYTE_PAIRS && R <= MAX_PACKED_ROWS } => tile!(R, Factored),
            Method::Bytes if const { narrow::MIN_ROWS <= R && R <= S::WIDE_TILE_ROWS } => tile!(R, Bytes),
            _ if const { R <= max_wide_rows::<S>(true) } => tile!(R, Plain),
            _ => unreachable!("too many rows to fuse"),
        });
    }

    /// # Safety
    /// As for [`Self::fused`], with `R` rows, and the [`Method`] whose extras it is to read.
    #[inline(always)]
    unsafe fn fused_tile<S: Simd, const R: usize, const METHOD: u8>(
        &mut self,
        panels: Range<usize>,
        next_panel: *const u8,
    ) {
        let matrix = &self.job.layer.matrix;
        let layout = matrix.layout;
        let Form::Compact(compact) = layout.form else { unreachable!("the weights are compact") };
        let (stride, lookahead) = (layout.group_bytes(GROUP), compact.lookahead(R));
        // In whole groups where it can be, so that no group's prefetches straddle the end.
        let lookahead = if stride > lookahead { lookahead } else { (lookahead + stride / 2) / stride * stride };
        let end = matrix.panel(panels.start).addr() + panels.len() * layout.panel_bytes();
        let mut sums = MaybeUninit::<[[Line; 2]; R]>::uninit();
        for panel in panels {
            self.panel = panel;
            self.prefetch_output(0..R);
            for group in self.groups(sums.as_mut_ptr().cast()) {
                let ahead = group.packed.wrapping_add(lookahead);
                let ahead = ahead.addr().checked_sub(end).map_or(ahead, |beyond| next_panel.wrapping_add(beyond));
                let packed = Packed { start: group.packed, inputs: group.inputs, ahead };
                if const { METHOD == Method::Factored as u8 } {
                    let (mut factors, left) =
                        (Factors::new(compact, group.inputs), self.extras::<FactoredRow>(group, 0));
                    // SAFETY: the input has this task's rows of this group.
                    unsafe {
                        factors.load::<S>(group.packed, ahead);
                        for vector in 0..2 {
                            let sums = factors.multiply_packed::<S, R>(&*left.cast(), packed, vector);
                            self.add_group::<S, Int16, R>(&sums.map(|sum| [sum; 2]), group, 0, vector, 1);
                        }
                    }
                    continue;
                }
                if const { METHOD == Method::Bytes as u8 } {
                    // SAFETY: the input has this task's rows of this group, and the weights are narrow.
                    unsafe {
                        let sums = compact.multiply_bytes::<S, R>(packed, self.extras(group, 0));
                        self.add_group::<S, Int16, R>(&sums, group, 0, 0, 2);
                    }
                    continue;
                }
                let left = self.left::<Int16>(group, 0);
                let slot = self.slot(group.index, 0);
                let prefix_sums = self.input.sums.as_ptr().cast::<PrefixSums>().wrapping_add(slot);
                // SAFETY: the input has this task's rows of this group, and their sums if the weights have offsets.
                unsafe { self.add_group::<S, Int16, R>(&compact.multiply(packed, left, prefix_sums), group, 0, 0, 2) }
            }
        }
    }
}
