//! Operations on rows whose columns are a run of heads.

use bytemuck::cast_slice_mut;
use tokenmill_backend::{AdaptedRows, Columns, Linear};

use crate::matrix::{Job, Order, RowSource};
use crate::memory::Line;
use crate::rows::{Rows, copy_padded, padded_lines};
use crate::simd::Simd;
use crate::{Cpu, Machine};

#[inline(always)]
fn head_of<'a>(columns: &Columns<'a, Cpu>, heads: usize, row: usize, head: usize) -> &'a [f32] {
    let size = columns.rows.width() / heads;
    &columns.rows.values(row)[head * size..][..size][columns.range.clone()]
}

/// Fills a padded row with `pieces`, one after another.
fn join<'a>(pieces: impl Iterator<Item = &'a [f32]>, out: &mut [Line]) {
    let mut out: &mut [f32] = cast_slice_mut(out);
    for piece in pieces {
        out.split_off_mut(..piece.len()).expect("the row is as wide as its pieces").copy_from_slice(piece);
    }
    out.fill(0.0);
}

pub fn concatenate(parts: &[Columns<Cpu>], heads: usize, out: &mut Rows, machine: &Machine) {
    out.reshape(parts[0].rows.len(), heads * parts.iter().map(|part| part.range.len()).sum::<usize>());
    machine.update_rows(out, 1, &|row, out| {
        join((0..heads).flat_map(|head| parts.iter().map(move |part| head_of(part, heads, row, head))), out);
    });
}

/// A row for each head and token, by head first.
struct ByHead<'a> {
    columns: Columns<'a, Cpu>,
    heads: usize,
}

impl RowSource for ByHead<'_> {
    /// These products stand in for part of attention, which is never narrow.
    const MAY_NARROW: bool = false;

    fn shape(&self) -> (usize, usize) {
        (self.heads * self.columns.rows.len(), self.columns.range.len())
    }

    #[inline(always)]
    fn compute<'a, S: Simd>(&'a self, row: usize, scratch: &'a mut [Line]) -> &'a [Line] {
        let tokens = self.columns.rows.len();
        copy_padded(head_of(&self.columns, self.heads, row % tokens, row / tokens), scratch);
        scratch
    }
}

/// All heads share one parallel region, as experts do.
pub fn linear(cpu: &mut Cpu, columns: Columns<Cpu>, layers: &[&Linear<Cpu>], out: &mut Rows) {
    let Cpu { machine, precision, operands, temporary, .. } = cpu;
    let tokens = columns.rows.len();
    let heads = layers.len();
    let width = layers[0].matrix.outputs();
    let results = temporary.reshape(heads * tokens, width).chunks_exact_mut(tokens * padded_lines(width));
    let job = |(head, results)| Job::new(layers[head], head * tokens..(head + 1) * tokens, results, false);
    let jobs = Vec::from_iter(results.enumerate().map(job));
    operands.apply(
        (ByHead { columns, heads }, None),
        (&jobs, Order::Fixed),
        &AdaptedRows::default(),
        (*precision, machine),
    );

    out.reshape(tokens, heads * width);
    machine.update_rows(out, 1, &|row, out| join((0..heads).map(|head| temporary.values(head * tokens + row)), out));
}
