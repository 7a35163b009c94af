//! Gradients times a packed matrix's transpose.
//!
//! A slab of the matrix's panels at a time is repacked along the other axis, and goes through the forward kernel.

use std::cell::RefCell;
use std::ops::Range;

use anyhow::Result;
use bytemuck::cast_slice_mut;
use tokenmill_backend::Linear;

use super::input::{Format, Method, Width};
use super::multiply::{Order, multiply};
use super::{Form, Job, Layout, Matrix, PANEL, Quantized, WORD_BYTES, Widened};
use crate::memory::{Allocation, Buffer, Line};
use crate::pairs::MAX_WEIGHT;
use crate::product::{GROUP, Product, with_product};
use crate::simd::{LANES, Simd, VECTOR_BYTES, with_simd};
use crate::{Cpu, Machine, Precision, Rows};

/// The most weights in a slab, unless one group of outputs has more.
const SLAB_WEIGHTS: usize = 1 << 21;
/// Lines in a group of floats.
const GROUP_LINES: usize = GROUP / LANES;

thread_local! {
    static WIDENED: RefCell<Buffer> = RefCell::default();
}

pub struct Transposer {
    machine: Machine,
    precision: Precision,
    gradients: Quantized,
    /// The largest slab so far, and its bytes.
    slab: Option<(Linear<Cpu>, usize)>,
}

impl Transposer {
    pub fn new(machine: &Machine, precision: Precision) -> Self {
        Self { machine: machine.clone(), precision, gradients: Quantized::default(), slab: None }
    }

    /// `d_input += d_output * matrix`. Fails if there is no memory for a slab.
    pub fn multiply_add(&mut self, d_output: &Rows, matrix: &Matrix, d_input: &mut Rows) -> Result<()> {
        let (machine, len) = (&self.machine, d_output.len());
        assert_eq!((d_output.width(), d_input.width(), d_input.len()), (matrix.outputs(), matrix.inputs(), len));
        let slab_outputs = (SLAB_WEIGHTS / matrix.inputs() / GROUP).max(1) * GROUP;
        for first in (0..matrix.outputs()).step_by(slab_outputs) {
            let outputs = first..matrix.outputs().min(first + slab_outputs);
            let layout = Layout { outputs: matrix.inputs(), inputs: outputs.len(), form: Form::Plain(self.precision) };
            let slab = match &mut self.slab {
                Some((slab, bytes)) if *bytes >= layout.bytes() => slab,
                other => {
                    let data = Allocation::alone(layout.bytes(), "transposed weights", &machine.pool)?;
                    let slab = Linear { id: usize::MAX, matrix: Matrix { layout, data }, bias: None };
                    &mut other.insert((slab, layout.bytes())).0
                }
            };
            slab.matrix.layout = layout;
            slab.matrix.fill_transposed(matrix, first, self.precision, machine);
            self.gradients.fill_rescaled(d_output, outputs, self.precision, machine);
            multiply(
                &self.gradients,
                &[&Job::new(slab, 0..len, d_input.lines_mut(), true)],
                Order::Fixed,
                &mut Default::default(),
                machine,
            );
        }
        Ok(())
    }
}

impl Matrix {
    /// Takes as its inputs the outputs of `source` from `first` on. A task transposes a group by a group.
    fn fill_transposed(&mut self, source: &Matrix, first: usize, precision: Precision, machine: &Machine) {
        let source_groups = source.layout.groups();
        machine.pool.run(self.layout.groups() * source_groups, &|task| {
            WIDENED.with_borrow_mut(|widened| {
                let widened = cast_slice_mut(widened.reserve(GROUP / PANEL * size_of::<Widened>()));
                let (group, source_group) = (task / source_groups, task % source_groups);
                // SAFETY: no other task has this group of the panels that `source_group` becomes.
                with_product!(precision, P => with_simd!(machine.isa, S => unsafe {
                    self.transpose_square::<S, P>(group, source, first / PANEL, source_group, widened);
                }));
            });
        });
    }

    /// # Safety
    /// Nobody else may use `group` of the panels that hold the inputs of `source_group`.
    #[inline(always)]
    unsafe fn transpose_square<S: Simd, P: Product>(
        &self,
        group: usize,
        source: &Matrix,
        first_panel: usize,
        source_group: usize,
        widened: &mut [Widened],
    ) {
        let (from, lines) = (&source.layout, self.layout.group_inputs(group) / LANES);
        assert_eq!(matches!(from.form, Form::Plain(Precision::F32)), !P::INTEGER, "the matrix has another precision");
        let inputs = from.group_inputs(source_group);
        let mut scales = [Line::default(); GROUP_LINES];
        let mut words = [std::ptr::null::<u8>(); GROUP_LINES];
        for panel in 0..lines / 2 {
            let packed = source.panel(first_panel + group * GROUP / PANEL + panel);
            // SAFETY: the panel has this group, which starts with its scales, and `widened` has room for any group.
            unsafe {
                let packed = packed.add(source_group * from.group_bytes(GROUP));
                let values = match from.form {
                    Form::Plain(_) => packed.add(WORD_BYTES),
                    Form::Compact(compact) => compact.widen::<S>(packed, inputs, widened[panel].as_mut_ptr().cast()),
                };
                for v in 0..2 {
                    S::load(packed.add(v * VECTOR_BYTES)).write(&mut scales[2 * panel + v].0);
                    words[2 * panel + v] = values.add(v * VECTOR_BYTES);
                }
            }
        }

        let (mut weights, mut quantized) = ([Line::default(); GROUP_LINES], [0u32; GROUP]);
        for input in 0..inputs {
            for line in 0..lines {
                // SAFETY: the group has a word for each step.
                let word = unsafe { S::load(words[line].add(P::steps(input) * WORD_BYTES)) };
                let half = if input % 2 == 0 { word.shl32(16) } else { word.and(S::splat32(0xFFFF_0000)) };
                let value = if P::INTEGER { half.f32_from32().mul(S::splat(1.0 / 65_536.0)) } else { word };
                value.mul(S::read(&scales[line].0)).write(&mut weights[line].0);
            }
            let output = source_group * GROUP + input;
            // SAFETY: `quantized` has room for any group, and the panel has this group, which is the caller's.
            unsafe {
                let scale = P::quantize::<S>(&weights[..lines], MAX_WEIGHT, quantized.as_mut_ptr().cast());
                let packed = self.panel(output / PANEL).add(group * self.layout.group_bytes(GROUP));
                let column = packed.cast_mut().cast::<u32>().add(output % PANEL);
                // Codes with offsets do not pad with zeros.
                column.write(if output < from.inputs { scale.to_bits() } else { 0 });
                for (step, &word) in quantized[..P::steps(lines * LANES)].iter().enumerate() {
                    column.add((1 + step) * PANEL).write(word);
                }
            }
        }
    }
}

impl Quantized {
    /// Takes some columns of `rows`. Gradients can be of any size, and [`Product::quantize`] is made for moderate ones,
    /// so each group is first brought near one by a power of two.
    fn fill_rescaled(&mut self, rows: &Rows, columns: Range<usize>, precision: Precision, machine: &Machine) {
        let (len, width) = (rows.len(), columns.len());
        let method = Method::best(machine.isa, len, precision, Width::Wide);
        let slots = self.reshape(len, width, Format { precision, method, ..Format::default() });
        let lines = columns.start / LANES..columns.end.next_multiple_of(PANEL) / LANES;
        machine.for_rows(len, width, &|range| {
            let mut rescaled = [Line::default(); GROUP_LINES];
            with_product!(precision, P => with_simd!(machine.isa, S => for row in range {
                for (group, lines) in rows.row(row)[lines.clone()].chunks(GROUP_LINES).enumerate() {
                    let rescaled = &mut rescaled[..lines.len()];
                    let unit = rescale::<S>(lines, rescaled);
                    // SAFETY: the row has this group, and belongs to this task alone.
                    unsafe { slots.write::<S, P>(group * len + row, rescaled, unit) };
                }
            }))
        });
    }
}

/// Divides `values` by a power of two near the largest of them, and returns it.
#[inline(always)]
fn rescale<S: Simd>(values: &[Line], out: &mut [Line]) -> f32 {
    let mut largest = S::splat(f32::MIN_POSITIVE);
    for line in values {
        largest = largest.max(S::read(&line.0).abs());
    }
    let unit = f32::from_bits(largest.largest().to_bits() & 0x7F80_0000);
    for (line, out) in values.iter().zip(out) {
        S::read(&line.0).mul(S::splat(1.0 / unit)).write(&mut out.0);
    }
    unit
}
