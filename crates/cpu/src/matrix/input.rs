//! The left operand of a linear layer: activations, computed and quantised in one pass.

use std::cell::RefCell;
use std::mem::MaybeUninit;

use bytemuck::cast_slice;
use tokenmill_backend::Input;

use super::compact::{MIN_SPAN, PrefixSums};
use super::factored::{self, FactoredRow};
use super::narrow::{self, ByteRow};
use crate::memory::{Buffer, Line};
use crate::pairs::{self, MAX_INPUT};
use crate::pool::SharedMut;
use crate::product::{GROUP, Int16, Product, with_product};
use crate::rows::{gate, normalize, padded_lines};
use crate::simd::tiles::{SplitRow, TILE_ROWS};
use crate::simd::{LANES, Simd, prefetch_to_write, with_simd};
use crate::{Cpu, Isa, Machine, Precision};

thread_local! {
    static ROW: RefCell<Buffer> = RefCell::default();
}

/// Where a linear layer's rows come from.
pub trait RowSource: Sync {
    /// Whether narrow weights get narrow activations.
    const MAY_NARROW: bool = true;

    /// The number of rows, and their width.
    fn shape(&self) -> (usize, usize);
    /// Asks for what a group of a row is computed from.
    #[inline(always)]
    fn prefetch(&self, _row: usize, _group: usize) {}
    /// A padded row, which may be in `scratch`.
    fn compute<'a, S: Simd>(&'a self, row: usize, scratch: &'a mut [Line]) -> &'a [Line];
}

/// The form of the activations.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum Width {
    #[default]
    Wide,
    /// As in [`narrow`].
    Narrow,
    /// Narrow, within the bounds of [`factored`].
    Factored,
}

/// How a product of many rows is computed. All give the same bits, and each needs its own extra for every slot.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum Method {
    #[default]
    Plain,
    /// With [`pairs::left_term`].
    Paired,
    /// With a [`ByteRow`].
    Bytes,
    /// With a [`SplitRow`].
    Tiles,
    /// With a [`FactoredRow`], for any number of rows. It is the only one for its [`Width`].
    Factored,
}

impl Method {
    /// The fastest for products of this many rows.
    pub fn best(isa: Isa, rows: usize, precision: Precision, width: Width) -> Self {
        let candidates = [
            (Self::Factored, width == Width::Factored),
            (Self::Tiles, isa.tiles.is_some()),
            (Self::Bytes, width == Width::Narrow && with_simd!(isa, S => S::DOTS_BYTES)),
            (Self::Paired, isa.pairs()),
        ];
        let mut fitting = candidates.into_iter().filter(|&(method, can)| can && rows >= method.min_rows());
        fitting.next().filter(|_| precision == Precision::Int16).map_or(Self::Plain, |fitting| fitting.0)
    }

    pub fn min_rows(self) -> usize {
        match self {
            Self::Plain | Self::Factored => 0,
            Self::Paired => pairs::MIN_ROWS,
            Self::Bytes => narrow::MIN_ROWS,
            Self::Tiles => TILE_ROWS,
        }
    }

    fn extra_bytes(self) -> usize {
        match self {
            Self::Plain => 0,
            Self::Paired => size_of::<u32>(),
            Self::Bytes => size_of::<ByteRow>(),
            Self::Tiles => size_of::<SplitRow>(),
            Self::Factored => size_of::<FactoredRow>(),
        }
    }
}

/// How activations are to be quantised.
#[derive(Clone, Copy, Default)]
pub struct Format {
    pub precision: Precision,
    pub width: Width,
    pub method: Method,
    /// Whether each slot gets its [`PrefixSums`].
    pub has_sums: bool,
    /// Whether nothing reads the values but through the method's extras, so that they are not kept.
    pub drops_values: bool,
}

impl Format {
    fn value_bytes(self) -> usize {
        if self.drops_values { 0 } else { GROUP * self.precision.bytes() }
    }

    fn sum_bytes(self) -> usize {
        if self.has_sums { size_of::<PrefixSums>() } else { 0 }
    }
}

/// Slots of up to [`GROUP`] elements, each with a scale, ordered by group and then by row.
#[derive(Default)]
pub struct Quantized {
    pub(super) values: Buffer,
    pub(super) scales: Vec<f32>,
    pub(super) extras: Buffer,
    pub(super) sums: Buffer,
    pub(super) len: usize,
    pub(super) width: usize,
    pub(super) format: Format,
}

/// Where tasks write a [`Quantized`].
pub(super) struct Slots {
    values: SharedMut<u8>,
    scales: SharedMut<f32>,
    extras: SharedMut<u8>,
    sums: SharedMut<u8>,
    format: Format,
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
            let mut dropped = MaybeUninit::<[Line; GROUP / LANES]>::uninit();
            let to = match self.format.drops_values {
                true => dropped.as_mut_ptr().cast(),
                false => self.values.get().add(slot * P::ROW_BYTES),
            };
            let (step, outliers) = if P::INTEGER && self.format.width != Width::Wide {
                let is_factored = S::DOTS_BYTE_PAIRS && self.format.width == Width::Factored;
                let (step, outliers) =
                    narrow::unit::<S>(lines, if is_factored { factored::MAX_INPUT } else { MAX_INPUT });
                let step =
                    if is_factored && !step.is_nan() { step.max(factored::step_for_sums::<S>(lines)) } else { step };
                Int16::store::<S>(lines, step, to);
                (step, outliers)
            } else {
                (P::quantize::<S>(lines, MAX_INPUT, to), Default::default())
            };
            self.scales.get().add(slot).write(step * unit);
            let (quads, extras) = (std::slice::from_raw_parts(to.cast(), lines.len() * LANES / 4), self.extras.get());
            if P::INTEGER && self.format.has_sums {
                let sums = &mut *self.sums.get().cast::<PrefixSums>().add(slot);
                sums[0] = 0;
                for (part, values) in cast_slice::<u64, [i16; MIN_SPAN]>(quads).iter().enumerate() {
                    sums[part + 1] = sums[part] + values.iter().map(|&value| i32::from(value)).sum::<i32>();
                }
            }
            match self.format.method {
                _ if !P::INTEGER => {}
                Method::Plain => {}
                Method::Paired => {
                    let row = std::slice::from_raw_parts(to.cast(), lines.len() / 2);
                    extras.cast::<u32>().add(slot).write(pairs::left_term::<S>(row))
                }
                Method::Bytes => (*extras.cast::<ByteRow>().add(slot)).fill::<S>(quads, outliers),
                Method::Tiles => (*extras.cast::<SplitRow>().add(slot)).fill(0, quads),
                Method::Factored if const { S::DOTS_BYTE_PAIRS } => {
                    (*extras.cast::<FactoredRow>().add(slot)).fill(quads, outliers)
                }
                Method::Factored => unreachable!("no weights are factored"),
            }
        }
    }

    /// Asks to own a slot, which other cores have read since it was last written.
    #[inline(always)]
    fn prefetch(&self, slot: usize) {
        let format = self.format;
        for (array, bytes) in [(self.values, format.value_bytes()), (self.extras, format.method.extra_bytes())] {
            prefetch_to_write(array.get().wrapping_add(slot * bytes), bytes);
        }
    }

    /// # Safety
    /// Both slots must exist and be no other task's, and they must differ.
    #[inline(always)]
    unsafe fn copy(&self, from: usize, to: usize) {
        let arrays = [
            (self.values.get(), self.format.value_bytes()),
            (self.scales.get().cast(), size_of::<f32>()),
            (self.extras.get(), self.format.method.extra_bytes()),
            (self.sums.get(), self.format.sum_bytes()),
        ];
        for (array, bytes) in arrays {
            // SAFETY: the caller's.
            unsafe { array.add(to * bytes).copy_from_nonoverlapping(array.add(from * bytes), bytes) };
        }
    }
}

impl Quantized {
    /// The caller writes every slot.
    pub(super) fn reshape(&mut self, len: usize, width: usize, format: Format) -> Slots {
        (self.len, self.width, self.format) = (len, width, format);
        let slots = len * width.div_ceil(GROUP);
        self.scales.resize(slots, 0.0);
        let bytes = |buffer: &mut Buffer, bytes| SharedMut::new(buffer.reserve(bytes).as_mut_ptr().cast::<u8>());
        Slots {
            values: bytes(&mut self.values, slots * format.value_bytes()),
            scales: SharedMut::new(self.scales.as_mut_ptr()),
            // A tile reads 16 rows, however few are left.
            extras: bytes(&mut self.extras, (slots + TILE_ROWS) * format.method.extra_bytes()),
            sums: bytes(&mut self.sums, slots * format.sum_bytes()),
            format,
        }
    }

    /// With `places`, each row of the source goes to an equal share of them in turn. They name every row once.
    pub(super) fn fill(
        &mut self,
        source: &impl RowSource,
        places: Option<&[usize]>,
        format: Format,
        machine: &Machine,
    ) {
        let (rows, width) = source.shape();
        let len = places.map_or(rows, <[_]>::len);
        let slots = self.reshape(len, width, format);
        machine.for_rows(rows, width * len.div_ceil(rows.max(1)), &|range| {
            ROW.with_borrow_mut(|scratch| {
                let scratch = scratch.reserve(padded_lines(width) * size_of::<Line>());
                with_simd!(machine.isa, S => for row in range {
                    let own = places.map_or(std::slice::from_ref(&row), |places| &places[row * (len / rows)..][..len / rows]);
                    assert!(own.iter().all(|&place| place < len), "the places exist");
                    let computed = source.compute::<S>(row, scratch);
                    for (group, lines) in computed.chunks(GROUP / LANES).enumerate() {
                        let first = group * len + own[0];
                        source.prefetch(row + 1, group);
                        if places.is_none() {
                            slots.prefetch(first + 1);
                        }
                        // SAFETY: the row's places have this group, and belong to this task alone.
                        unsafe {
                            with_product!(format.precision, P => slots.write::<S, P>(first, lines, 1.0));
                            own[1..].iter().for_each(|place| slots.copy(first, group * len + place));
                        }
                    }
                })
            });
        });
    }
}

impl RowSource for Input<'_, Cpu> {
    fn shape(&self) -> (usize, usize) {
        let (Input::Plain(rows) | Input::Normed(rows, _) | Input::Gated { up: rows, .. }) = *self;
        (rows.len(), rows.width())
    }

    #[inline(always)]
    fn prefetch(&self, row: usize, group: usize) {
        let (Input::Plain(rows) | Input::Normed(rows, _) | Input::Gated { up: rows, .. }) = *self;
        rows.prefetch(row, group * GROUP..(group + 1) * GROUP);
        if let Input::Gated { gate, .. } = *self {
            gate.prefetch(row, group * GROUP..(group + 1) * GROUP);
        }
    }

    #[inline(always)]
    fn compute<'a, S: Simd>(&'a self, row: usize, scratch: &'a mut [Line]) -> &'a [Line] {
        match *self {
            Input::Plain(rows) => return rows.row(row),
            Input::Normed(rows, norm) => {
                scratch.copy_from_slice(rows.row(row));
                normalize::<S>(scratch, &norm.weight, norm.eps);
            }
            Input::Gated { gate: gates, up, activation } => gate::<S>([gates, up], row, activation, scratch),
        }
        scratch
    }
}
