//! Quantised activations times packed panels.

use std::marker::PhantomData;
use std::mem::MaybeUninit;
use std::ops::Range;

use tokenmill_backend::Linear;

use super::{Form, PANEL, Quantized, WORD_BYTES, Widened};
use crate::memory::Line;
use crate::pool::SharedMut;
use crate::product::{Int16, Prefetch, Product, Tile, accumulate, even_parts, tile_width, with_product, with_rows};
use crate::rows::padded_lines;
use crate::simd::{Simd, VECTOR_BYTES, prefetch, with_simd};
use crate::{Cpu, Machine, pairs};

/// The most rows in a task. Their sums stay in the first-level cache beside a group of weights.
const BLOCK_ROWS: usize = 192;
/// Up to this many rows, compact weights are widened in registers.
const FUSED_ROWS: usize = 2;
/// How far ahead to prefetch when one pass over the weights is all there is, in bytes.
const STREAM_LOOKAHEAD: usize = 4096;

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
}

/// Runs all jobs in one parallel region, a task for each panel and block of rows.
pub fn multiply(input: &Quantized, jobs: &[Job], machine: &Machine) {
    let mut blocks = Vec::new();
    let mut tasks = 0;
    for job in jobs {
        let layout = &job.layer.matrix.layout;
        assert!(layout.inputs == input.width && job.rows.end <= input.len, "the input does not fit the layer");
        assert!(matches!(layout.form, Form::Compact(_)) || layout.form == Form::Plain(input.precision));
        for part in even_parts(job.rows.len(), BLOCK_ROWS) {
            blocks.push((tasks, job, job.rows.start + part.start..job.rows.start + part.end));
            tasks += layout.panels();
        }
    }
    machine.pool.run(tasks, &|task| {
        let (first, job, rows) = &blocks[blocks.partition_point(|block| block.0 <= task) - 1];
        let task = Task { input, job, rows: rows.clone(), panel: task - first };
        match job.layer.matrix.layout.form {
            // SAFETY: the shapes were checked above, and no other task has these rows of this panel.
            Form::Compact(_) if rows.len() <= FUSED_ROWS => with_simd!(machine.isa, S => unsafe { task.fused::<S>() }),
            // SAFETY: as above.
            _ => with_product!(input.precision, P => with_simd!(machine.isa, S => unsafe { task.tiled::<S, P>() })),
        }
    });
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
    #[inline(always)]
    fn groups(&self, sums: *mut [Line; 2]) -> impl Iterator<Item = Group> {
        let matrix = &self.job.layer.matrix;
        let (layout, panel) = (matrix.layout, matrix.panel(self.panel));
        let stride = layout.group_bytes(crate::product::GROUP);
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
        let paired =
            S::PAIRED_ROWS > 0 && P::INTEGER && !self.input.pair_terms.is_empty() && self.rows.len() >= pairs::MIN_ROWS;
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
            let lookahead = if streams { STREAM_LOOKAHEAD } else { layout.group_bytes(crate::product::GROUP) };
            let stride = bytes.div_ceil(tiles * 2 * P::steps(group.inputs)).min(VECTOR_BYTES);
            let mut ahead = Prefetch { next: group.packed.wrapping_add(lookahead), stride };
            let terms =
                // SAFETY: `values` has all of the group's steps.
                if paired { unsafe { pairs::right_terms(values, P::steps(group.inputs)) } } else { [S::zero(); 2] };
            for tile in even_parts(self.rows.len(), tile_rows) {
                if group.last && tiles > 1 {
                    tile.clone()
                        .flat_map(|row| [0, 1].map(|line| self.out(row).wrapping_add(line)))
                        .for_each(|line| prefetch(line.cast()));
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
        let terms = &self.input.pair_terms[group.index * self.input.len + self.rows.start + row..][..R];
        let (left, width) = (self.left::<Int16>(group, row), pairs::tile_width::<S>());
        let pace = pairs::steps_per_fetch::<S>();
        // The next tile's rows follow these. With many inputs they are far from the core, and too strided to be foreseen.
        let next_rows = Prefetch { next: left.wrapping_add(R * Int16::ROW_BYTES), stride: 2 * R * width * pace };
        let weights = Prefetch { stride: ahead.stride * pace, ..*ahead }.shared_by(width);
        let mut walkers = [next_rows, weights[0], weights[1]];
        for vector in (0..2).step_by(width) {
            let mut tile = pairs::start::<S, R>(terms, [right_terms[vector], right_terms[1]]);
            let operands = (left, values.wrapping_add(vector * VECTOR_BYTES));
            // SAFETY: as in `tile`.
            unsafe {
                pairs::accumulate::<S, R>(&mut tile, operands, Int16::steps(group.inputs), &mut walkers[..=width]);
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
    /// As for [`Self::tiled`], with at most [`FUSED_ROWS`] rows.
    #[inline(always)]
    unsafe fn fused<S: Simd>(&self) {
        type P = Int16;
        let Form::Compact(compact) = self.job.layer.matrix.layout.form else { unreachable!("the weights are compact") };
        let mut sums = MaybeUninit::<[[Line; 2]; FUSED_ROWS]>::uninit();
        for group in self.groups(sums.as_mut_ptr().cast()) {
            let left = self.left::<P>(group, 0);
            // SAFETY: the input has this task's rows of this group.
            unsafe {
                if self.rows.len() == 1 {
                    self.add_group::<S, P, 1>(&compact.multiply(group.packed, group.inputs, left), group, 0, 0, 2);
                } else {
                    self.add_group::<S, P, 2>(&compact.multiply(group.packed, group.inputs, left), group, 0, 0, 2);
                }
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
        let out = self.out(row);
        for v in 0..width {
            let (vector, line) = (first_vector + v, self.panel * PANEL / crate::simd::LANES + first_vector + v);
            // SAFETY: a group starts with its scales; `sums` has this task's rows, written by every earlier group; and
            // `out` has the job's rows, padded to whole panels.
            unsafe {
                let scales = S::load(group.packed.add(vector * VECTOR_BYTES));
                let mut totals = [S::zero(); R];
                let sums = group.sums.add(row).cast::<u8>().add(vector * VECTOR_BYTES);
                if group.index > 0 {
                    for r in 0..R {
                        totals[r] = S::load(sums.add(r * WORD_BYTES));
                    }
                } else if let Some(bias) = &job.layer.bias {
                    totals = [S::read(&bias.lines[line].0); R];
                }
                for r in 0..R {
                    totals[r] = P::to_f32(tile[r][v]).mul(scales).fma(S::splat(row_scales[r]), totals[r]);
                }
                if group.last && job.add {
                    for r in 0..R {
                        totals[r] = totals[r].add(S::load(out.add(r * stride + vector).cast()));
                    }
                }
                let (to, step) =
                    if group.last { (out.add(vector).cast(), stride * VECTOR_BYTES) } else { (sums, WORD_BYTES) };
                for r in 0..R {
                    totals[r].store(to.add(r * step));
                }
            }
        }
    }
}
