//! Quantised activations times packed panels.

use std::marker::PhantomData;
use std::mem::MaybeUninit;
use std::ops::Range;

use tokenmill_backend::Linear;

use super::compact::{FEW_ROWS, Packed, PrefixSums};
use super::factored::{self, FactoredRow, Factors, MAX_PACKED_ROWS};
use super::forecast::Forecast;
use super::input::{Format, Method, Width};
use super::narrow::{self, ByteRow};
use super::tasks::{BLOCK_ROWS, Tasks};
use super::{Form, Quantized, WORD_BYTES, Widened};
use crate::memory::Line;
use crate::pool::SharedMut;
use crate::product::{
    GROUP, Int16, Prefetch, Product, Tile, accumulate, each_row, even_parts, tile_width, with_product, with_rows,
};
use crate::rows::padded_lines;
use crate::simd::tiles::{Block, SplitRow, TILE_INPUTS, TILE_ROWS, Tiles, split_steps};
use crate::simd::{LANES, Simd, VECTOR_BYTES, prefetch_to_write, with_simd, with_tiles};
use crate::{Cpu, Isa, Machine, pairs};

/// Up to this many rows, tasks are so short that a thread claims several at once.
const SHORT_TASK_ROWS: usize = 48;
/// With more, heavy weights are better widened apart from the product.
const MAX_HEAVY_ROWS: usize = 10;
/// How far ahead to prefetch when one pass over the weights is all there is, in bytes.
const STREAM_LOOKAHEAD: usize = 4096;

static ZEROS: [Line; 2] = [Line([0.0; LANES]); 2];

/// Up to this many rows, compact weights are widened in registers.
const fn fused_rows<S: Simd>(is_heavy: bool) -> usize {
    match S::WIDE_TILE_ROWS {
        ..FEW_ROWS => 2,
        all if is_heavy && all >= MAX_HEAVY_ROWS => MAX_HEAVY_ROWS,
        _ => FEW_ROWS,
    }
}

/// One layer applied to some rows of the input.
pub struct Job<'a> {
    pub(super) layer: &'a Linear<Cpu>,
    pub(super) rows: Range<usize>,
    pub(super) out: SharedMut<Line>,
    add: bool,
    borrow: PhantomData<&'a mut [Line]>,
}

impl<'a> Job<'a> {
    /// `out` has one padded row for each of `rows`.
    pub fn new(layer: &'a Linear<Cpu>, rows: Range<usize>, out: &'a mut [Line], add: bool) -> Self {
        let outputs = layer.matrix.outputs();
        assert_eq!(out.len(), rows.len() * padded_lines(outputs));
        assert!(layer.bias.as_ref().is_none_or(|bias| bias.len == outputs));
        Self { layer, rows, out: SharedMut::new(out.as_mut_ptr()), add, borrow: PhantomData }
    }

    /// Whether it may apply offsets to the sums of the activations.
    pub(super) fn needs_sums(&self) -> bool {
        let has_offsets =
            matches!(self.layer.matrix.layout.form, Form::Compact(compact) if compact.offsets && !compact.is_factored);
        has_offsets && self.rows.len() <= FEW_ROWS
    }
}

/// Runs all jobs in one parallel region.
pub fn multiply(input: &Quantized, jobs: &[&Job], forecast: &mut Forecast, machine: &Machine) {
    for job in jobs {
        let layout = &job.layer.matrix.layout;
        assert!(layout.inputs == input.width && job.rows.end <= input.len, "the input does not fit the layer");
        assert!(matches!(layout.form, Form::Compact(_)) || layout.form == Form::Plain(input.format.precision));
        assert!([layout.width(), Width::Wide].contains(&input.format.width), "narrow activations meet narrow weights");
        assert!(input.format.has_sums || !job.needs_sums());
    }
    let shapes = Vec::from_iter(jobs.iter().map(|job| (job.rows.clone(), job.layer.matrix.layout.panels())));
    let most_fused = with_simd!(machine.isa, S => [false, true].map(fused_rows::<S>));
    let tasks = Tasks::new(&shapes, machine.pool.nodes());
    let run_tasks = |claimed: Range<usize>| {
        for part in tasks.parts(claimed) {
            let (job, rows, panel) = tasks.get(part.start);
            let mut task = Task { input, job: jobs[job], rows: rows.clone(), panel };
            let panels = panel..panel + part.len();
            let is_fused = match task.job.layer.matrix.layout.form {
                Form::Compact(_) if input.format.width == Width::Factored => rows.len() <= MAX_PACKED_ROWS,
                Form::Compact(compact) => {
                    !compact.is_factored && rows.len() <= most_fused[usize::from(compact.is_heavy())]
                }
                Form::Plain(_) => false,
            };
            if is_fused {
                // The thread is likely to go on with the next task, which may be another expert's.
                let (job, _, panel) = tasks.get(part.end % tasks.len);
                let next_panel = jobs[job].layer.matrix.panel(panel);
                // SAFETY: the shapes were checked above, and no other task has these rows of these panels.
                with_simd!(machine.isa, S => unsafe { task.fused::<S>(panels, next_panel) });
                continue;
            }
            for panel in panels {
                task.panel = panel;
                // SAFETY: as above.
                unsafe { task.run(machine.isa) };
            }
        }
    };
    if jobs.iter().all(|job| job.rows.len() <= SHORT_TASK_ROWS) {
        let first_weights = |thread| {
            let own = [thread, thread + 1].map(|thread| machine.pool.first_task(tasks.len, thread));
            tasks.parts(own[0]..own[1]).next().map_or(0..0, |part| {
                let (job, _, panel) = tasks.get(part.start);
                jobs[job].layer.matrix.addresses(panel..panel + part.len())
            })
        };
        let region = jobs[0].layer.matrix.panel(0).addr();
        machine.pool.expect(forecast.begin(region, machine.pool.threads(), first_weights));
        machine.pool.run_even(tasks.len, &run_tasks);
    } else {
        machine.pool.run(tasks.len, &|task| run_tasks(task..task + 1));
    }
}

struct Task<'a> {
    input: &'a Quantized,
    job: &'a Job<'a>,
    rows: Range<usize>,
    panel: usize,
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
    unsafe fn run(&self, isa: Isa) {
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

    /// # Safety
    /// The input must be in `P`, fit the layer and have the task's rows, which are at most [`BLOCK_ROWS`] and of this
    /// panel no other task's.
    #[inline(always)]
    unsafe fn tiled<S: Simd, P: Product>(&self) {
        let mut sums = MaybeUninit::<[[Line; 2]; BLOCK_ROWS]>::uninit();
        let mut widened = MaybeUninit::<Widened>::uninit();
        let layout = &self.job.layer.matrix.layout;
        let paired = S::PAIRED_ROWS > 0 && P::INTEGER && self.method() == Method::Paired;
        let tile_rows = if paired { S::PAIRED_ROWS } else { S::TILE_ROWS };
        let tiles = self.rows.len().div_ceil(tile_rows);
        for group in self.groups(sums.as_mut_ptr().cast()) {
            let values = match layout.form {
                Form::Compact(compact) if P::INTEGER => {
                    // SAFETY: `widened` has room for any group.
                    unsafe { compact.widen::<S>(group.packed, group.inputs, widened.as_mut_ptr().cast()) }
                }
                _ => group.packed.wrapping_add(WORD_BYTES),
            };
            // All tiles together fetch as much as this group holds, so that memory and arithmetic overlap.
            let bytes = layout.group_bytes(group.inputs);
            let streams = tiles == 1 && matches!(layout.form, Form::Plain(_));
            let lookahead = if streams {
                STREAM_LOOKAHEAD * self.rows.len().div_ceil(FEW_ROWS).min(2)
            } else {
                layout.group_bytes(GROUP)
            };
            let stride = bytes.div_ceil(tiles * 2 * P::steps(group.inputs)).min(VECTOR_BYTES);
            let mut ahead = Prefetch { next: group.packed.wrapping_add(lookahead), stride };
            let mut terms = [S::zero(); 2];
            if paired {
                let right = [values, values.wrapping_add(VECTOR_BYTES)];
                // SAFETY: `values` has all of the group's steps.
                terms = unsafe { pairs::right_terms(right, WORD_BYTES, P::steps(group.inputs)) };
            }
            for tile in even_parts(self.rows.len(), tile_rows) {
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
        // The next tile's rows follow these. With many inputs they are far from the core, and too strided to be foreseen.
        let next_rows =
            Prefetch { next: left.wrapping_add(R * Int16::ROW_BYTES), stride: 2 * R * pace }.shared_by(width);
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
    /// As for [`Self::tiled`], with [`Method::Bytes`].
    #[inline(always)]
    unsafe fn on_bytes<S: Simd>(&self) {
        let layout = &self.job.layer.matrix.layout;
        let (Form::Compact(compact), true) = (layout.form, S::DOTS_BYTES) else {
            unreachable!("the weights are narrow")
        };
        let mut sums = MaybeUninit::<[[Line; 2]; BLOCK_ROWS]>::uninit();
        let mut bytes = MaybeUninit::<Widened>::uninit();
        let bytes = bytes.as_mut_ptr().cast::<u8>();
        let tiles = even_parts(self.rows.len(), S::TILE_ROWS);
        for group in self.groups(sums.as_mut_ptr().cast()) {
            let quads = group.inputs / 4;
            // SAFETY: `bytes` has room for any group.
            unsafe { compact.to_bytes::<S, false>(group.packed, group.inputs, bytes) };
            let stride = layout.group_bytes(group.inputs).div_ceil(tiles.len() * quads / 2).min(VECTOR_BYTES);
            // Two groups ahead, since the next would leave `to_bytes` to fetch its own lookahead in one burst.
            let mut weights = Prefetch { next: group.packed.wrapping_add(2 * layout.group_bytes(GROUP)), stride };
            for tile in tiles.clone() {
                if group.last {
                    self.prefetch_output(tile.clone());
                }
                let left = self.extras::<ByteRow>(group, tile.start);
                with_rows!(S, tile.len(), R => for vector in (0..2).step_by(tile_width::<S>(R)) {
                    let next_rows = Prefetch { next: left.wrapping_add(R).cast(), stride: R * size_of::<ByteRow>() / 64 };
                    let mut ahead = [weights, next_rows];
                    // SAFETY: the input has these rows of this group, and `bytes` all of its quads.
                    unsafe {
                        let sums = narrow::multiply::<S, R>(&*left.cast(), bytes.add(vector * VECTOR_BYTES), quads, &mut ahead);
                        self.add_group::<S, Int16, R>(&sums, group, tile.start, vector, tile_width::<S>(R));
                    }
                    weights = ahead[0];
                });
            }
        }
    }

    /// # Safety
    /// As for [`Self::tiled`], with [`Method::Factored`].
    #[inline(always)]
    unsafe fn on_codes<S: Simd>(&self) {
        let layout = &self.job.layer.matrix.layout;
        let (Form::Compact(compact), true) = (layout.form, const { S::DOTS_BYTE_PAIRS }) else {
            unreachable!("the weights are factored")
        };
        let mut sums = MaybeUninit::<[[Line; 2]; BLOCK_ROWS]>::uninit();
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
                let mut ahead = [weights, Prefetch { next: left.wrapping_add(tile.len()).cast(), stride }];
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
    unsafe fn on_tiles<S: Simd, T: Tiles, const NARROW: bool>(&self) {
        const HALF_BYTES: usize = size_of::<Widened>() / 2;
        let layout = &self.job.layer.matrix.layout;
        let mut sums = MaybeUninit::<[[Line; 2]; BLOCK_ROWS]>::uninit();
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

    /// Takes a run of panels at once, since memory idles during whatever is done between two.
    ///
    /// # Safety
    /// As for [`Self::tiled`] with each of `panels`, and with at most [`fused_rows`].
    #[inline(always)]
    unsafe fn fused<S: Simd>(&mut self, panels: Range<usize>, next_panel: *const u8) {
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
                let slot = group.index * self.input.len + self.rows.start;
                let prefix_sums = self.input.sums.as_ptr().cast::<PrefixSums>().wrapping_add(slot);
                // SAFETY: the input has this task's rows of this group, and their sums if the weights have offsets.
                unsafe { self.add_group::<S, Int16, R>(&compact.multiply(packed, left, prefix_sums), group, 0, 0, 2) }
            }
        }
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
