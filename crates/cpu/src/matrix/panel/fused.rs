//! Products of a few rows, whose weights widen in registers.

use std::mem::MaybeUninit;
use std::ops::Range;

use super::Task;
use crate::matrix::Form;
use crate::matrix::compact::{FEW_ROWS, Packed, PrefixSums};
use crate::matrix::factored::{FactoredRow, Factors, MAX_PACKED_ROWS};
use crate::matrix::input::Width;
use crate::memory::Line;
use crate::product::{GROUP, Int16, with_rows};
use crate::simd::Simd;

/// With more, heavy weights are better widened apart from the product.
const MAX_HEAVY_ROWS: usize = 10;

/// Up to this many rows, compact weights are widened in registers.
pub const fn fused_rows<S: Simd>(is_heavy: bool) -> usize {
    match S::WIDE_TILE_ROWS {
        ..FEW_ROWS => 2,
        all if is_heavy && all >= MAX_HEAVY_ROWS => MAX_HEAVY_ROWS,
        _ => FEW_ROWS,
    }
}

impl Task<'_> {
    /// Takes a run of panels at once, since memory idles during whatever is done between two.
    ///
    /// # Safety
    /// As for [`Self::tiled`] with each of `panels`, and with at most [`fused_rows`].
    #[inline(always)]
    pub unsafe fn fused<S: Simd>(&mut self, panels: Range<usize>, next_panel: *const u8) {
        let is_factored = self.input.format.width == Width::Factored;
        with_rows!(S, self.rows.len(), R => if const { S::DOTS_BYTE_PAIRS && R <= MAX_PACKED_ROWS } && is_factored {
            // SAFETY: the caller's.
            S::outlined(#[inline(always)] || unsafe { self.fused_tile::<S, R, true>(panels, next_panel) })
        } else if const { R <= fused_rows::<S>(true) } {
            // SAFETY: the caller's.
            S::outlined(#[inline(always)] || unsafe { self.fused_tile::<S, R, false>(panels, next_panel) })
        } else {
            unreachable!("too many rows to fuse")
        });
    }

    /// # Safety
    /// As for [`Self::fused`], with `R` rows.
    #[inline(always)]
    unsafe fn fused_tile<S: Simd, const R: usize, const FACTORED: bool>(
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
                if FACTORED {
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
                let left = self.left::<Int16>(group, 0);
                let slot = self.slot(group.index, 0);
                let prefix_sums = self.input.sums.as_ptr().cast::<PrefixSums>().wrapping_add(slot);
                // SAFETY: the input has this task's rows of this group, and their sums if the weights have offsets.
                unsafe { self.add_group::<S, Int16, R>(&compact.multiply(packed, left, prefix_sums), group, 0, 0, 2) }
            }
        }
    }
}
