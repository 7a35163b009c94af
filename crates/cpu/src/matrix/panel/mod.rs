//! One task of a product: some rows times one panel.

mod bytes;
mod fused;
mod tiled;

use std::ops::Range;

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

    /// The input's slot for a group and a row of this task.
    #[inline(always)]
    fn slot(&self, group: usize, row: usize) -> usize {
        group * self.input.len + self.rows.start + row
    }

    /// A group's extras, which must be of this type, from a row of this task on.
    #[inline(always)]
    fn extras<T>(&self, group: Group, row: usize) -> *const T {
        self.input.extras.as_ptr().cast::<T>().wrapping_add(self.slot(group.index, row))
    }

    /// The input's slot that is read after a group's rows up to `end`. The next panel starts on the same rows again.
    #[inline(always)]
    fn slot_after(&self, group: Group, end: usize) -> usize {
        let (group, row) = match group.last {
            _ if end < self.rows.len() => (group.index, end),
            false => (group.index + 1, 0),
            true => (0, 0),
        };
        self.slot(group, row)
    }

    /// The extras of [`Self::slot_after`], which must be of this type.
    #[inline(always)]
    fn extras_after<T>(&self, group: Group, end: usize) -> *const u8 {
        self.input.extras.as_ptr().wrapping_add(self.slot_after(group, end) * size_of::<T>())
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
        self.input.values.as_ptr().wrapping_add(self.slot(group.index, row) * P::ROW_BYTES)
    }

    /// This panel's two lines of a row of this task's output.
    #[inline(always)]
    fn out(&self, row: usize) -> *mut Line {
        let stride = padded_lines(self.job.layer.matrix.outputs());
        self.job.out.get().wrapping_add((self.rows.start - self.job.rows.start + row) * stride + 2 * self.panel)
    }

    /// Where a group's sums go, for `rows` of this task.
    #[inline(always)]
    fn destination(&self, group: Group, rows: Range<usize>) -> Destination<'_> {
        let layer = self.job.layer;
        let sums = (group.sums.wrapping_add(rows.start).cast::<Line>(), 2);
        let bias = layer.bias.as_ref().map_or(ZEROS.as_ptr(), |bias| &bias.lines[2 * self.panel]);
        Destination {
            row_scales: &self.input.scales[self.slot(group.index, rows.start)..][..rows.len()],
            weight_scales: group.packed,
            from: if group.index > 0 { sums } else { (bias.cast_mut(), 0) },
            to: if group.last { (self.out(rows.start), padded_lines(layer.matrix.outputs())) } else { sums },
            adds: group.last && self.job.add,
        }
    }

    /// [`Destination::add`] for a tile from `row` on.
    ///
    /// # Safety
    /// As for that.
    #[inline(always)]
    unsafe fn add_group<S: Simd, P: Product, const R: usize>(
        &self,
        tile: &Tile<S, R>,
        group: Group,
        row: usize,
        first_vector: usize,
        width: usize,
    ) {
        // SAFETY: the caller's.
        unsafe { self.destination(group, row..row + R).add::<S, P, R>(tile, 0, first_vector, width) }
    }
}

/// The running sums of some rows, and the scales of the group that is added to them.
#[derive(Clone, Copy)]
struct Destination<'a> {
    row_scales: &'a [f32],
    weight_scales: *const u8,
    /// Each is a first line, and the lines from one row to the next.
    from: (*mut Line, usize),
    to: (*mut Line, usize),
    /// Whether `to` already holds something to add to.
    adds: bool,
}

impl Destination<'_> {
    /// Scales a tile's exact sums and adds them to the running ones. After the last group, writes the output.
    ///
    /// # Safety
    /// As for [`Task::tiled`]. It must have `R` rows from `row` on, to which every earlier group has been added.
    #[inline(always)]
    unsafe fn add<S: Simd, P: Product, const R: usize>(
        &self,
        tile: &Tile<S, R>,
        row: usize,
        first_vector: usize,
        width: usize,
    ) {
        let Self { row_scales, weight_scales, from, to, adds } = *self;
        // SAFETY: a group starts with its scales; the running sums have the task's rows; and the output has the job's
        // rows, padded to whole panels.
        unsafe {
            let mut scales = [S::zero(); 2];
            for v in 0..width {
                scales[v] = S::load(weight_scales.add((first_vector + v) * VECTOR_BYTES));
            }
            macro_rules! finish {
                ($adds:literal) => {
                    each_row!(ROW < R => {
                        let row_scale = S::splat(*row_scales.get_unchecked(row + ROW));
                        for v in 0..width {
                            let before = S::load(from.0.add((row + ROW) * from.1 + first_vector + v).cast());
                            let total = P::to_f32(tile.as_slice()[ROW][v]).mul(scales[v]).fma(row_scale, before);
                            let to = to.0.add((row + ROW) * to.1 + first_vector + v).cast();
                            (if $adds { total.add(S::load(to)) } else { total }).store(to);
                        }
                    })
                };
            }
            if adds {
                finish!(true);
            } else {
                finish!(false);
            }
        }
    }
}
