//! Weights of 4 to 12 bits, which widen to the int16 form in registers or into a scratch group.
//!
//! A code, or its level in a table, moves to the top of an `i16`, is scaled by its span's multiplier and gains its span's
//! offset. So every format shares one kernel and one form of activations, and both routes give the same integers.

mod codes;
mod sinks;

use std::mem::MaybeUninit;

use tokenmill_backend::{Encoding, Float, MatrixInfo};

use self::codes::{Factors, pack_bytes, pack_plane, pack_six_bits, top_aligned, widen_bytes};
use self::sinks::{ByteDot, Dot, Sink, Store, StoreBytes};
use super::narrow::ByteRow;
use super::{WORD_BYTES, bf16, factored, narrow};
use crate::Isa;
use crate::product::{GROUP, Tile};
use crate::simd::{Simd, VECTOR_BYTES, prefetch, prefetch_all};

pub const UNIT: usize = 32;
/// The fewest inputs that can share a multiplier.
pub const MIN_SPAN: usize = 16;
/// The steps in that many inputs.
const STEPS: usize = MIN_SPAN / 2;

/// For more rows than this, only [heavy](Compact::is_heavy) weights are widened to `i16` in registers.
pub const FEW_ROWS: usize = 4;

/// The sum of a row's activations up to each place in a group where a span can begin or end.
pub type PrefixSums = [i32; GROUP / MIN_SPAN + 1];

/// A packed group, and the memory to prefetch while reading it.
#[derive(Clone, Copy)]
pub struct Packed {
    pub start: *const u8,
    pub inputs: usize,
    pub ahead: *const u8,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Code {
    Int4,
    Int5,
    Int6,
    Int8,
    Fp8,
    /// Four bits that pick one of [`Compact::levels`].
    Table,
    /// It has no multipliers, and a layout of its own.
    Bf16,
    /// Narrow int8. It has no multipliers either, and is stored as [`Simd::dot8`] takes it.
    Byte,
}

impl Code {
    /// By discriminant, which is how a constant parameter names one.
    pub const ALL: [Self; 8] =
        [Self::Int4, Self::Int5, Self::Int6, Self::Int8, Self::Fp8, Self::Table, Self::Bf16, Self::Byte];

    const fn may_have_offsets(self) -> bool {
        matches!(self, Self::Int4 | Self::Int5 | Self::Int8)
    }

    const fn has_factors(self) -> bool {
        !matches!(self, Self::Bf16 | Self::Byte)
    }

    pub const fn bits(self) -> usize {
        match self {
            Self::Int4 | Self::Table => 4,
            Self::Int5 => 5,
            Self::Int6 => 6,
            Self::Int8 | Self::Fp8 | Self::Byte => 8,
            Self::Bf16 => bf16::BITS,
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Compact {
    pub code: Code,
    /// Inputs that share a multiplier: a power of two.
    pub span: usize,
    pub offsets: bool,
    /// Whether its values fit a byte, and meet [`narrow`] activations.
    pub is_narrow: bool,
    /// Whether its codes and offsets are those of [`factored`] products.
    pub is_factored: bool,
    /// A table's levels, each shifted left by its [`headroom`].
    pub levels: [u8; 16],
}

impl Compact {
    /// `None` for wider weights, and for groups too small or odd to share multipliers.
    pub fn new(matrix: MatrixInfo, isa: Isa) -> Option<Self> {
        let MatrixInfo { shape: (_, inputs), encoding, is_vocabulary } = matrix;
        let (code, group, offsets) = match encoding {
            Encoding::Dense(Float::Bf16) => (Code::Bf16, inputs, false),
            Encoding::Dense(_) => return None,
            Encoding::Fp8 { group } => (Code::Fp8, group, false),
            Encoding::Table { group, .. } => (Code::Table, group, false),
            Encoding::Int { bits: ..=4, group, offsets } => (Code::Int4, group, offsets),
            Encoding::Int { bits: 5, group, offsets: true } => (Code::Int5, group, true),
            Encoding::Int { bits: ..=6, group, offsets: false } => (Code::Int6, group, false),
            Encoding::Int { group, offsets, .. } => (Code::Int8, group, offsets),
        };
        let span = if group >= inputs { GROUP } else { GROUP.min(1 << group.trailing_zeros()) };
        // A byte holds codes of up to six bits in a unit that a whole group shares. It would blur those of eight.
        let fits_a_byte = code.bits() <= 6 || (code == Code::Int8 && span == GROUP && !offsets);
        let may_narrow = fits_a_byte && inputs >= narrow::MIN_INPUTS;
        let code = if may_narrow && code == Code::Int8 { Code::Byte } else { code };
        let levels = match encoding {
            Encoding::Table { levels, .. } => levels.map(|level| (level << headroom(levels)) as u8),
            _ => [0; 16],
        };
        let is_factored = may_narrow && isa.is_factored() && factored::fits(code, levels);
        // Rounding the vocabulary to bytes can add more error than rounding all other layers.
        let bytes_would_round = code.has_factors() && !is_factored;
        let is_narrow = may_narrow && !(is_vocabulary && bytes_would_round);
        (span >= MIN_SPAN).then_some(Self { code, span, offsets, is_narrow, is_factored, levels })
    }

    /// Whether it has so many bits that even a whole tile of rows waits for memory, and no faster product.
    #[inline(always)]
    pub fn is_heavy(self) -> bool {
        self.code.bits() >= 8 && !self.is_narrow && !self.offsets
    }

    /// How far ahead of the codes in use to prefetch, in bytes. Narrow codes leave the core less time to wait in, and
    /// with many rows it cannot run ahead by itself.
    #[inline(always)]
    pub fn lookahead(self, rows: usize) -> usize {
        match rows {
            FEW_ROWS.. if self.is_heavy() => 12_288,
            _ if self.code.bits() > 8 => 4096,
            _ => 8192,
        }
    }

    /// A group that prefetches what follows it.
    #[inline(always)]
    fn packed(self, start: *const u8, inputs: usize) -> Packed {
        Packed { start, inputs, ahead: start.wrapping_add(self.lookahead(1)) }
    }

    /// Whether a factor is one byte, and not two.
    #[inline(always)]
    pub fn has_byte_factors(self) -> bool {
        self.is_narrow && self.code.has_factors()
    }

    /// Words of a group's factors: each span's multiplier, followed by its offset if there are any.
    #[inline(always)]
    pub fn factor_words(self, inputs: usize) -> usize {
        let spans = (inputs + self.span - 1) >> self.span.trailing_zeros();
        let factors = if self.code.has_factors() { spans << usize::from(self.offsets) } else { 0 };
        if self.has_byte_factors() { factors.div_ceil(4) } else { factors.div_ceil(2) }
    }

    /// Of a group's scale and factors.
    #[inline(always)]
    pub fn head_bytes(self, inputs: usize) -> usize {
        (1 + self.factor_words(inputs)) * WORD_BYTES
    }

    #[inline(always)]
    pub fn code_words(self, inputs: usize) -> usize {
        inputs / UNIT * self.code.bits()
    }

    /// Packs one unit's codes into `words`.
    #[inline(always)]
    pub fn pack_unit<S: Simd>(self, codes: &[u8; UNIT], words: &mut [u32]) {
        match self.code.bits() {
            _ if self.is_factored => factored::pack_unit(self.code, codes, words),
            _ if self.code == Code::Byte => pack_bytes::<S>(codes, words),
            8 => pack_plane::<8>(codes, 0, words),
            4 => pack_plane::<4>(codes, 0, words),
            5 => {
                pack_plane::<4>(codes, 1, words);
                pack_plane::<1>(codes, 0, &mut words[4..]);
            }
            _ => pack_six_bits(codes, words),
        }
    }

    /// Writes a group's values in the plain int16 form, and returns `to`.
    ///
    /// # Safety
    /// `group` must be a packed group of `inputs`, and `to` must have room for its values.
    #[inline(always)]
    pub unsafe fn widen<S: Simd>(self, group: *const u8, inputs: usize, to: *mut u8) -> *const u8 {
        S::outlined(
            #[inline(always)]
            // SAFETY: the caller's.
            move || unsafe {
                if const { S::DOTS_BYTE_PAIRS } && self.is_factored {
                    return factored::widen::<S>(self, group, inputs, to);
                }
                self.visit::<S, _>(self.packed(group, inputs), &mut Store(to));
            },
        );
        to
    }

    /// Writes a narrow group's values as bytes: for [`Simd::dot8`], or with `TILES` as a right operand of tiles.
    ///
    /// # Safety
    /// As for [`Self::widen`].
    #[inline(always)]
    pub unsafe fn to_bytes<S: Simd, const TILES: bool>(self, group: *const u8, inputs: usize, to: *mut u8) {
        S::outlined(
            #[inline(always)]
            // SAFETY: the caller's.
            move || unsafe { self.visit::<S, _>(self.packed(group, inputs), &mut StoreBytes::<S, TILES>::new(to)) },
        );
    }

    /// Multiplies `R` rows by a narrow group. Codes become bytes on the pipes that the multiplications leave idle.
    ///
    /// # Safety
    /// `group` must be of this form, and `left` must have `R` rows of its inputs, at most [`Simd::WIDE_TILE_ROWS`].
    #[inline(always)]
    pub unsafe fn multiply_bytes<S: Simd, const R: usize>(self, group: Packed, left: *const ByteRow) -> Tile<S, R> {
        // SAFETY: the caller's, and the buffer has room for any group.
        unsafe {
            if self.code == Code::Byte {
                prefetch_all(group.ahead, WORD_BYTES);
                return narrow::multiply_group(
                    left,
                    group.start.add(WORD_BYTES),
                    group.inputs,
                    group.ahead.wrapping_add(WORD_BYTES),
                );
            }
            let mut buffer = MaybeUninit::<narrow::Bytes>::uninit();
            let weights = buffer.as_mut_ptr().cast();
            let mut dot = ByteDot { bytes: StoreBytes::new(weights), left, sums: [[S::zero(); 2]; R] };
            self.visit::<S, _>(group, &mut dot);
            narrow::add_outliers(dot.sums, left, weights)
        }
    }

    /// Multiplies `R` rows by a group without storing its values.
    ///
    /// # Safety
    /// `group` must be of this form, and `left` must hold `R` rows of its inputs. With offsets, so must `prefix_sums`.
    #[inline(always)]
    pub unsafe fn multiply<S: Simd, const R: usize>(
        self,
        group: Packed,
        left: *const u8,
        prefix_sums: *const PrefixSums,
    ) -> Tile<S, R> {
        let mut dot = Dot::new(left, prefix_sums);
        // SAFETY: the caller's.
        unsafe { self.visit::<S, _>(group, &mut dot) };
        dot.total()
    }

    /// # Safety
    /// `group` must be of this form, and `sink` must be able to take all of its steps.
    #[inline(always)]
    unsafe fn visit<S: Simd, K: Sink<S>>(self, group: Packed, sink: &mut K) {
        macro_rules! visit {
            ($code:ident, $offsets:literal) => {
                // SAFETY: the caller's.
                unsafe { self.visit_as::<S, K, { Code::$code as u8 }, $offsets>(group, sink) }
            };
        }
        // The constant guards keep a sink from being compiled for forms that it never meets.
        match (self.code, self.offsets && K::ADDS_OFFSETS) {
            (Code::Int4, true) if const { K::ADDS_OFFSETS } => visit!(Int4, true),
            (Code::Int4, _) if const { !K::IS_HEAVY } => visit!(Int4, false),
            (Code::Int5, _) if const { K::ADDS_OFFSETS } => visit!(Int5, true),
            (Code::Int5, _) if const { !K::ADDS_OFFSETS && !K::IS_HEAVY } => visit!(Int5, false),
            (Code::Int6, _) if const { !K::IS_HEAVY } => visit!(Int6, false),
            (Code::Int8, true) if const { K::ADDS_OFFSETS } => visit!(Int8, true),
            (Code::Int8, _) if const { !K::IS_NARROW } => visit!(Int8, false),
            (Code::Byte, _) if const { !K::IS_HEAVY && !K::HAS_FACTORS } => visit!(Byte, false),
            (Code::Table, _) if const { !K::IS_HEAVY } => visit!(Table, false),
            (Code::Fp8, _) if const { !K::IS_NARROW } => visit!(Fp8, false),
            (Code::Bf16, _) if const { !K::IS_NARROW } => visit!(Bf16, false),
            _ => unreachable!("the sink never meets this form"),
        }
    }

    /// # Safety
    /// As for [`Self::visit`]. `CODE` must be this form's, and `ADDS` tell whether the sink needs offsets added.
    #[inline(always)]
    unsafe fn visit_as<S: Simd, K: Sink<S>, const CODE: u8, const ADDS: bool>(self, group: Packed, sink: &mut K) {
        let (code, bits) = const { (Code::ALL[CODE as usize], Code::ALL[CODE as usize].bits()) };
        let head_bytes = self.head_bytes(group.inputs);
        let codes = group.start.wrapping_add(head_bytes);
        let levels = S::splat128(self.levels);
        let mut factors = Factors::new(group.start, self.has_byte_factors());
        let has_offsets = ADDS || (!K::ADDS_OFFSETS && !K::IS_HEAVY && code.may_have_offsets() && self.offsets);
        let (parts, parts_in_span) = (group.inputs / MIN_SPAN, self.span / MIN_SPAN);
        // Each part also fetches up to a line of the factors. In one burst they cost a tenth of the bandwidth.
        let lines = bits + usize::from(code.has_factors());
        let share = (head_bytes / (GROUP / MIN_SPAN)).min((lines - bits) * VECTOR_BYTES);
        let burst = head_bytes - parts * share;
        prefetch_all(group.ahead, burst);
        let (mut multipliers, mut offsets) = ([S::zero(); 2], [S::zero(); 2]);
        // Half a unit at a time, since that is where a span can begin.
        for part in 0..parts {
            let ahead = group.ahead.wrapping_add(burst + part * (bits * VECTOR_BYTES + share));
            if const { Code::ALL[CODE as usize].has_factors() } && part & (parts_in_span - 1) == 0 {
                // SAFETY: the group has this span's factors, and the sink room for its parts.
                unsafe {
                    multipliers = factors.next();
                    if has_offsets {
                        offsets = factors.next();
                        sink.take_offsets(part..parts.min(part + parts_in_span), offsets);
                    }
                }
            }
            macro_rules! steps {
                ($($step:literal)*) => {$(
                    // A few with each step: in one burst they cost Zen 4's AVX-512 a quarter of its bandwidth.
                    for line in (lines * $step).div_ceil(STEPS)..(lines * ($step + 1)).div_ceil(STEPS) {
                        prefetch(ahead.wrapping_add(line * VECTOR_BYTES));
                    }
                    for v in 0..2 {
                        // SAFETY: the group has this part, and the sink room for this step.
                        unsafe {
                            let codes = codes.add(v * VECTOR_BYTES);
                            let scaled = if const { CODE == Code::Bf16 as u8 } {
                                bf16::widen(codes.add(part * bits / 2 * WORD_BYTES), $step)
                            } else if const { CODE == Code::Byte as u8 } {
                                widen_bytes(codes.add(part * bits / 2 * WORD_BYTES), $step)
                            } else {
                                top_aligned::<S, CODE, $step>(codes, part, levels).scale16(multipliers[v])
                            };
                            sink.take::<$step>(part, v, if ADDS { scaled.add16(offsets[v]) } else { scaled });
                        }
                    }
                )*};
            }
            steps!(0 1 2 3 4 5 6 7);
        }
    }
}

/// How far a table's levels can be shifted left and still fit a byte.
pub fn headroom(levels: &[i8; 16]) -> u32 {
    let largest = levels.iter().fold(1, |largest, level| level.unsigned_abs().max(largest));
    assert!(largest <= 127, "a table's levels can be negated");
    largest.leading_zeros() - 1
}
