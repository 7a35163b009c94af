//! The left operand of a linear layer: activations, computed and quantised in one pass.

use std::cell::RefCell;

use tokenmill_backend::Input;

use crate::memory::{Buffer, Line};
use crate::pairs::{self, MAX_INPUT};
use crate::pool::SharedMut;
use crate::product::{GROUP, Product, with_product};
use crate::rows::{gate, normalize, padded_lines};
use crate::simd::{LANES, Simd, with_simd};
use crate::{Cpu, Machine, Precision};

thread_local! {
    static ROW: RefCell<Buffer> = RefCell::default();
}

/// Where a linear layer's rows come from.
pub trait RowSource: Sync {
    /// The number of rows, and their width.
    fn shape(&self) -> (usize, usize);
    /// A padded row, which may be in `scratch`.
    fn compute<'a, S: Simd>(&'a self, row: usize, scratch: &'a mut [Line]) -> &'a [Line];
}

/// An input, and optionally which of its rows to take.
pub struct Source<'a> {
    pub input: Input<'a, Cpu>,
    pub rows: Option<&'a [usize]>,
}

/// Rows of up to [`GROUP`] elements, each with a scale, ordered by group and then by row.
#[derive(Default)]
pub struct Quantized {
    pub(super) values: Buffer,
    pub(super) scales: Vec<f32>,
    /// Like `scales`, or empty if the product is not to be paired.
    pub(super) pair_terms: Vec<u32>,
    pub(super) len: usize,
    pub(super) width: usize,
    pub(super) precision: Precision,
}

/// Where tasks write a [`Quantized`]: a slot for each group of each row.
pub(super) struct Slots {
    values: SharedMut<u8>,
    scales: SharedMut<f32>,
    pair_terms: Option<SharedMut<u32>>,
}

impl Slots {
    /// Stores `lines * unit`.
    ///
    /// # Safety
    /// The slot must exist, be no other task's, and be of `P`; and `lines` must be at most a group.
    #[inline(always)]
    pub unsafe fn write<S: Simd, P: Product>(&self, slot: usize, lines: &[Line], unit: f32) {
        // SAFETY: the caller's.
        unsafe {
            let to = self.values.get().add(slot * P::ROW_BYTES);
            self.scales.get().add(slot).write(P::quantize::<S>(lines, MAX_INPUT, to) * unit);
            if S::PAIRED_ROWS > 0
                && let Some(terms) = self.pair_terms
            {
                let elements = std::slice::from_raw_parts(to.cast(), lines.len() * LANES);
                terms.get().add(slot).write(pairs::left_term(elements));
            }
        }
    }
}

impl Quantized {
    pub fn len(&self) -> usize {
        self.len
    }

    /// The caller writes every slot.
    pub(super) fn reshape(&mut self, len: usize, width: usize, precision: Precision, machine: &Machine) -> Slots {
        (self.len, self.width, self.precision) = (len, width, precision);
        let slots = len * width.div_ceil(GROUP);
        self.scales.resize(slots, 0.0);
        let values = SharedMut::new(self.values.reserve(slots * GROUP * precision.bytes()).as_mut_ptr().cast::<u8>());
        let paired = machine.isa.pairs() && precision == Precision::Int16 && len >= pairs::MIN_ROWS;
        self.pair_terms.resize(if paired { slots } else { 0 }, 0);
        let pair_terms = paired.then(|| SharedMut::new(self.pair_terms.as_mut_ptr()));
        Slots { values, scales: SharedMut::new(self.scales.as_mut_ptr()), pair_terms }
    }

    pub fn fill(&mut self, source: impl RowSource, precision: Precision, machine: &Machine) {
        let (len, width) = source.shape();
        let slots = self.reshape(len, width, precision, machine);
        machine.for_rows(len, width, &|rows| {
            ROW.with_borrow_mut(|scratch| {
                let scratch = scratch.reserve(padded_lines(width) * size_of::<Line>());
                with_simd!(machine.isa, S => for row in rows {
                    let computed = source.compute::<S>(row, scratch);
                    for (group, lines) in computed.chunks(GROUP / LANES).enumerate() {
                        // SAFETY: the row has this group, and belongs to this task alone.
                        with_product!(precision, P => unsafe { slots.write::<S, P>(group * len + row, lines, 1.0) });
                    }
                })
            });
        });
    }
}

impl RowSource for Source<'_> {
    fn shape(&self) -> (usize, usize) {
        let (Input::Plain(first) | Input::Normed(first, _) | Input::Gated { gate: first, .. }) = self.input;
        if let Input::Gated { up, .. } = self.input {
            assert_eq!(up.width(), first.width());
        }
        (self.rows.map_or(first.len(), <[_]>::len), first.width())
    }

    #[inline(always)]
    fn compute<'a, S: Simd>(&'a self, row: usize, scratch: &'a mut [Line]) -> &'a [Line] {
        let row = self.rows.map_or(row, |rows| rows[row]);
        match self.input {
            Input::Plain(rows) => return rows.row(row),
            Input::Normed(rows, norm) => {
                scratch.copy_from_slice(rows.row(row));
                normalize::<S>(scratch, &norm.weight, norm.eps);
            }
            Input::Gated { gate: gates, up, activation } => gate::<S>(gates.row(row), up.row(row), activation, scratch),
        }
        scratch
    }
}
