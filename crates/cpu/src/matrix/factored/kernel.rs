//! The inner loop of a factored product.

use std::mem::{MaybeUninit, offset_of};

use super::codes::{levels, quad};
use super::row::{FactoredRow, HIGH_SHIFT};
use super::{QUADS, bits};
use crate::matrix::WORD_BYTES;
use crate::matrix::compact::{Code, Compact, MIN_SPAN, Packed, UNIT};
use crate::matrix::narrow::OUTLIERS;
use crate::memory::Line;
use crate::product::{GROUP, Prefetch, each_row};
use crate::simd::{Simd, VECTOR_BYTES, prefetch};

/// Up to this many rows, codes are unpacked in registers.
pub const MAX_PACKED_ROWS: usize = 4;
const ROW_BYTES: usize = size_of::<FactoredRow>();
const MAX_SPANS: usize = GROUP / MIN_SPAN;

/// How many quads' products are summed in 16 bits, where they must fit.
const EIGHT: u8 = 0;
const FOUR: u8 = 1;
/// Four, from [`FactoredRow::centres`].
const CENTRED: u8 = 2;

/// A group's factors, widened for both vectors of outputs.
pub struct Factors {
    form: Compact,
    /// From a quad to its span.
    span_shift: u32,
    inputs: usize,
    /// Each in both halves of its lane.
    multipliers: MaybeUninit<[[Line; 2]; MAX_SPANS]>,
    /// Times the centre. Those of two spans share a lane. Six-bit codes are centred instead.
    drops: MaybeUninit<[[Line; 2]; MAX_SPANS / 2]>,
}

/// Two signed bytes of each lane, as its halves.
#[inline(always)]
fn spread<S: Simd, const LOW: u8, const HIGH: u8>(word: S) -> S {
    let lane = |first: u8| [first + LOW, first + LOW, first + HIGH, first + HIGH];
    word.shuffle8(S::splat128(bytemuck::cast([lane(0), lane(4), lane(8), lane(12)]))).sar16(8)
}

impl Factors {
    #[inline(always)]
    pub fn new(form: Compact, inputs: usize) -> Self {
        let span_shift = (form.span / 4).trailing_zeros();
        Self { form, span_shift, inputs, multipliers: MaybeUninit::uninit(), drops: MaybeUninit::uninit() }
    }

    /// It prefetches as much from `ahead` as it reads.
    ///
    /// # Safety
    /// `group` must be a packed group of this form and size.
    #[inline(always)]
    pub unsafe fn load<S: Simd>(&mut self, group: *const u8, ahead: *const u8) {
        (0..2).for_each(|v| prefetch(ahead.wrapping_add(v * VECTOR_BYTES)));
        let (multipliers, drops) = (self.multipliers.as_mut_ptr().cast::<u8>(), self.drops.as_mut_ptr().cast::<u8>());
        let centre = bits(self.form.code) - 1;
        for index in 0..self.form.factor_words(self.inputs) {
            for v in 0..2 {
                let at = |first: *mut u8, index: usize| first.wrapping_add(index * WORD_BYTES + v * VECTOR_BYTES);
                prefetch(at(ahead.cast_mut(), 1 + index));
                // SAFETY: the caller's, and the arrays have room for any group's.
                unsafe {
                    let word = S::load(at(group.cast_mut(), 1 + index));
                    if self.form.offsets {
                        spread::<S, 0, 0>(word).store(at(multipliers, 2 * index));
                        spread::<S, 2, 2>(word).store(at(multipliers, 2 * index + 1));
                        word.sar16(8).shl16(centre).store(at(drops, index));
                        continue;
                    }
                    spread::<S, 0, 0>(word).store(at(multipliers, 4 * index));
                    spread::<S, 1, 1>(word).store(at(multipliers, 4 * index + 1));
                    spread::<S, 2, 2>(word).store(at(multipliers, 4 * index + 2));
                    spread::<S, 3, 3>(word).store(at(multipliers, 4 * index + 3));
                    if self.form.code == Code::Int6 {
                        continue;
                    }
                    spread::<S, 0, 1>(word).shl16(centre).store(at(drops, 2 * index));
                    spread::<S, 2, 3>(word).shl16(centre).store(at(drops, 2 * index + 1));
                }
            }
        }
    }

    #[inline(always)]
    pub(super) fn span_of(&self, quad: usize) -> usize {
        quad >> self.span_shift
    }

    /// # Safety
    /// It must have been loaded.
    #[inline(always)]
    pub(super) unsafe fn multiplier<S: Simd>(&self, span: usize, vector: usize) -> S {
        // SAFETY: the caller's.
        unsafe { S::load(self.multipliers.as_ptr().cast::<Line>().add(2 * span + vector).cast()) }
    }

    /// # Safety
    /// They must have been loaded.
    #[inline(always)]
    pub(super) unsafe fn drops<S: Simd>(&self, pair: usize, vector: usize) -> S {
        // SAFETY: the caller's.
        unsafe { S::load(self.drops.as_ptr().cast::<Line>().add(2 * pair + vector).cast()) }
    }

    /// The sums of `R` rows for one vector of the group whose factors were loaded.
    ///
    /// # Safety
    /// The rows must be of the group's size.
    #[inline(always)]
    pub unsafe fn multiply_packed<S: Simd, const R: usize>(
        &self,
        left: &[FactoredRow; R],
        group: Packed,
        vector: usize,
    ) -> [S; R] {
        // Each vector's turn prefetches half of the codes. One row does a quarter of that beside its outliers.
        let (head, code_bytes) = (self.form.head_bytes(self.inputs), self.form.code_words(self.inputs) * WORD_BYTES);
        let next = group.ahead.wrapping_add(head + vector * code_bytes / 2);
        let ahead = &mut [Prefetch { next, stride: if R == 1 { VECTOR_BYTES * 3 / 4 } else { VECTOR_BYTES } }];
        let codes = group.start.wrapping_add(head + vector * VECTOR_BYTES);
        macro_rules! multiply {
            ($code:ident, $run:ident) => {
                // SAFETY: the caller's.
                unsafe { self.multiply::<S, R, { Code::$code as u8 }, $run>(left, codes, vector, ahead) }
            };
        }
        match (self.form.code, self.run()) {
            (Code::Int4, EIGHT) => multiply!(Int4, EIGHT),
            (Code::Int4, _) => multiply!(Int4, FOUR),
            (Code::Int5, _) => multiply!(Int5, FOUR),
            (Code::Int6, _) => multiply!(Int6, CENTRED),
            _ => multiply!(Table, FOUR),
        }
    }

    /// The same from what [`super::unpack`] wrote. `ahead` advance at every other quad.
    ///
    /// # Safety
    /// As for [`Self::multiply_packed`].
    #[inline(always)]
    pub unsafe fn multiply_unpacked<S: Simd, const R: usize>(
        &self,
        left: &[FactoredRow; R],
        bytes: *const u8,
        vector: usize,
        ahead: &mut [Prefetch; 2],
    ) -> [S; R] {
        const BYTES: u8 = Code::Int8 as u8;
        let codes = bytes.wrapping_add(vector * VECTOR_BYTES);
        // SAFETY: the caller's.
        unsafe {
            match self.run() {
                EIGHT => self.multiply::<S, R, BYTES, EIGHT>(left, codes, vector, ahead),
                FOUR => self.multiply::<S, R, BYTES, FOUR>(left, codes, vector, ahead),
                _ => self.multiply::<S, R, BYTES, CENTRED>(left, codes, vector, ahead),
            }
        }
    }

    #[inline(always)]
    fn run(&self) -> u8 {
        match self.form.code {
            Code::Int4 if self.form.span >= UNIT => EIGHT,
            Code::Int6 => CENTRED,
            _ => FOUR,
        }
    }

    /// What the high bytes of a row's outliers add to its sums.
    ///
    /// # Safety
    /// As for [`Self::multiply`].
    #[inline(always)]
    unsafe fn outliers<S: Simd, const CODE: u8, const RUN: u8>(
        &self,
        row: &FactoredRow,
        (codes, levels): (*const u8, S),
        vector: usize,
        ahead: &mut [Prefetch],
    ) -> S {
        let words = const { Code::ALL[CODE as usize].bits() };
        let mut total = S::zero();
        for slot in 0..OUTLIERS {
            // Memory would otherwise idle meanwhile.
            for _ in 0..(words * 2).div_ceil(3) {
                ahead.iter_mut().for_each(Prefetch::advance);
            }
            let index = row.outliers[slot] as usize;
            // SAFETY: an outlier is one of the group's quads.
            unsafe {
                let weights = if const { CODE == Code::Int8 as u8 } {
                    S::load(codes.add(index * WORD_BYTES))
                } else {
                    quad::<S, CODE>(codes.add(index / QUADS * words * WORD_BYTES), index % QUADS, levels)
                };
                let mut sums = weights.pair_dot8(S::splat32(row.high[slot]));
                if const { RUN == CENTRED } {
                    sums = sums.add16(S::splat32(bytemuck::cast(row.high_centres[slot])));
                }
                total = total.add32(sums.mul_add16(self.multiplier(self.span_of(index), vector)));
            }
        }
        total.shl32(HIGH_SHIFT)
    }

    /// Takes from each row's total its spans' sums times their drops.
    ///
    /// # Safety
    /// As for [`Self::multiply`].
    #[inline(always)]
    unsafe fn apply_drops<S: Simd, const R: usize>(&self, totals: &mut [S; R], left: &[FactoredRow; R], vector: usize) {
        let first = offset_of!(FactoredRow, sums) + self.span_of(GROUP / 4) / 2 * 4;
        let mut sums = *totals;
        // A lone last span is paired with a drop of zero.
        for pair in 0..self.span_of(self.inputs / 4 - 1) / 2 + 1 {
            // SAFETY: the rows have the sums of these spans.
            unsafe {
                let (lanes, drops) = (left.as_ptr().cast::<u8>().add(first + 4 * pair), self.drops(pair, vector));
                each_row!(ROW < R => {
                    let sum = &mut sums.as_mut_slice()[ROW];
                    *sum = sum.lane_dot16::<{ ROW * ROW_BYTES }>(lanes, drops);
                });
            }
        }
        *totals = sums;
    }

    /// # Safety
    /// `codes` must be that vector of the first word of the group's codes, in the layout of `CODE`.
    #[inline(always)]
    unsafe fn multiply<S: Simd, const R: usize, const CODE: u8, const RUN: u8>(
        &self,
        left: &[FactoredRow; R],
        mut codes: *const u8,
        vector: usize,
        ahead: &mut [Prefetch],
    ) -> [S; R] {
        let (words, levels) = (const { Code::ALL[CODE as usize].bits() }, levels::<S>(self.form));
        let run = if RUN == EIGHT { 8 } else { 4 };
        let mut totals = [S::zero(); R];
        for (total, row) in totals.iter_mut().zip(left) {
            let ahead = if const { CODE != Code::Int8 as u8 && R == 1 } { &mut *ahead } else { &mut [] };
            // SAFETY: the caller's.
            *total = unsafe { self.outliers::<S, CODE, RUN>(row, (codes, levels), vector, ahead) };
        }
        if const { RUN != CENTRED } {
            // SAFETY: the caller's.
            unsafe { self.apply_drops(&mut totals, left, vector) };
        }
        // Beyond two rows, the totals must stay in memory and leave the registers to the runs.
        let totals = if R > 2 { std::hint::black_box(&mut totals) } else { &mut totals };
        let mut sums = [S::zero(); R];
        for unit in 0..self.inputs / UNIT {
            let lanes = left.as_ptr().cast::<u8>().wrapping_add(unit * QUADS * 4);
            let centres = left.as_ptr().cast::<u8>().wrapping_add(offset_of!(FactoredRow, centres) + unit * 8);
            macro_rules! quads {
                ($($quad:literal)*) => {$(
                    // A packed unit has a line of this vector for each word.
                    if if const { CODE == Code::Int8 as u8 } { $quad % 2 == 0 } else { $quad * words % QUADS < words } {
                        ahead.iter_mut().for_each(Prefetch::advance);
                    }
                    // SAFETY: the group and the rows have this quad.
                    unsafe {
                        let weights = quad::<S, CODE>(codes, $quad, levels);
                        each_row!(ROW < R => {
                            const AT: usize = ROW * ROW_BYTES + 4 * $quad;
                            let sum = &mut sums.as_mut_slice()[ROW];
                            *sum = if $quad % run != 0 {
                                sum.lane_pair_dot8::<AT>(lanes, weights)
                            } else if const { RUN == CENTRED } {
                                let centre = centres.add(ROW * ROW_BYTES + $quad).cast::<u32>().read();
                                S::splat32(centre).lane_pair_dot8::<AT>(lanes, weights)
                            } else {
                                weights.pair_dot8(S::splat32(lanes.add(AT).cast::<u32>().read()))
                            };
                        });
                        if $quad % run == run - 1 {
                            let multiplier = self.multiplier(self.span_of(unit * QUADS + $quad), vector);
                            each_row!(ROW < R => {
                                let total = &mut totals.as_mut_slice()[ROW];
                                *total = total.add32(sums.as_slice()[ROW].mul_add16(multiplier));
                            });
                        }
                    }
                )*};
            }
            quads!(0 1 2 3 4 5 6 7);
            codes = codes.wrapping_add(words * WORD_BYTES);
        }
        *totals
    }
}
