//! One task of a product: some rows times one panel.

mod fused;
mod tiled;

use std::ops::Range;

pub use fused::fused_rows;

use super::input::{Format, Method, Width};
use super::{Job, Quantized};
use crate::Isa;
use crate::memory::Line;
use crate::product::{GROUP, Product, Tile, each_row, with_product};
use crate::rows::padded_lines;
use crate::simd::{LANES, Simd, VECTOR_BYTES, prefetch_to_write, with_simd, with_tiles};

static ZEROS: [Line; 2] = [Line([0.0; LANES]); 2];

pub struct Task<'a> {
    pub input: &'a Quantized,
    pub job: &'a Job<'a>,
    pub rows: Range<usize>,
    pub panel: usize,
}

/// One group of a panel, and the running sums that it adds to.
#[derive(Clone, Copy)]
struct Group {
    index: usize,
    inputs: usize,
    packed: *const u8,
    last: bool,
    sums: *mut [Line; 2],
}

impl Task<'_> {
    /// # Safety
    /// As for [`Self::tiled`].
    pub unsafe fn run(&self, isa: Isa) {
        let Format { width, precision, .. } = self.input.format;
        // SAFETY: the caller's.
        unsafe {
            match self.method() {
                Method::Tiles if width == Width::Narrow => with_tiles!(isa, S, T => self.on_tiles::<S, T, true>()),
                Method::Tiles => with_tiles!(isa, S, T => self.on_tiles::<S, T, false>()),
                Method::Bytes => with_simd!(isa, S => self.on_bytes::<S>()),
                Method::Factored => with_simd!(isa, S => self.on_codes::<S>()),
                _ => with_product!(precision, P => with_simd!(isa, S => self.tiled::<S, P>())),
            }
        }
    }

    #[inline(always)]
    fn method(&self) -> Method {
        let method = self.input.format.method;
        if self.rows.len() >= method.min_rows() { method } else { Method::Plain }
    }

    /// A group's extras, which must be of this type, from a row of this task on.
    #[inline(always)]
    fn extras<T>(&self, group: Group, row: usize) -> *const T {
        self.input.extras.as_ptr().cast::<T>().wrapping_add(group.index * self.input.len + self.rows.start + row)
    }

    #[inline(always)]
    fn prefetch_output(&self, rows: Range<usize>) {
        rows.for_each(|row| prefetch_to_write(self.out(row).cast(), size_of::<[Line; 2]>()));
    }

    #[inline(always)]
    fn groups(&self, sums: *mut [Line; 2]) -> impl Iterator<Item = Group> + use<> {
        let matrix = &self.job.layer.matrix;
        let (layout, panel) = (matrix.layout, matrix.panel(self.panel));
        let stride = layout.group_bytes(GROUP);
        (0..layout.groups()).map(move |index| Group {
            index,
            inputs: layout.group_inputs(index),
            packed: panel.wrapping_add(index * stride),
            last: index + 1 == layout.groups(),
            sums,
        })
    }

    /// A group's quantised activations, from a row of this task on.
    #[inline(always)]
    fn left<P: Product>(&self, group: Group, row: usize) -> *const u8 {
        self.input.values.as_ptr().wrapping_add((group.index * self.input.len + self.rows.start + row) * P::ROW_BYTES)
    }

    /// This panel's two lines of a row of this task's output.
    #[inline(always)]
    fn out(&self, row: usize) -> *mut Line {
        let stride = padded_lines(self.job.layer.matrix.outputs());
        self.job.out.get().wrapping_add((self.rows.start - self.job.rows.start + row) * stride + 2 * self.panel)
    }

    /// Scales a tile's exact sums and adds them to the running ones. After the last group, writes the output.
    ///
    /// # Safety
    /// As for [`Self::tile`], and every earlier group must have been added to these rows.
    #[inline(always)]
    unsafe fn add_group<S: Simd, P: Product, const R: usize>(
        &self,
        tile: &Tile<S, R>,
        group: Group,
        row: usize,
        first_vector: usize,
        width: usize,
    ) {
        let job = self.job;
        let row_scales = &self.input.scales[group.index * self.input.len + self.rows.start + row..][..R];
        let stride = padded_lines(job.layer.matrix.outputs());
        let sums = (group.sums.wrapping_add(row).cast::<Line>(), 2);
        let bias = job.layer.bias.as_ref().map_or(ZEROS.as_ptr(), |bias| &bias.lines[2 * self.panel]);
        // Each is a first line, and the lines from one row to the next.
        let from = if group.index > 0 { sums } else { (bias.cast_mut(), 0) };
        let to = if group.last { (self.out(row), stride) } else { sums };
        // SAFETY: a group starts with its scales; `sums` has this task's rows, written by every earlier group; and the
        // output has the job's rows, padded to whole panels.
        unsafe {
            let mut scales = [S::zero(); 2];
            for v in 0..width {
                scales[v] = S::load(group.packed.add((first_vector + v) * VECTOR_BYTES));
            }
            macro_rules! finish {
                ($adds:literal) => {
                    each_row!(ROW < R => {
                        let row_scale = S::splat(row_scales[ROW]);
                        for v in 0..width {
                            let before = S::load(from.0.add(ROW * from.1 + first_vector + v).cast());
                            let total = P::to_f32(tile.as_slice()[ROW][v]).mul(scales[v]).fma(row_scale, before);
                            let to = to.0.add(ROW * to.1 + first_vector + v).cast();
                            (if $adds { total.add(S::load(to)) } else { total }).store(to);
                        }
                    })
                };
            }
            if group.last && job.add {
                finish!(true);
            } else {
                finish!(false);
            }
        }
    }
}
