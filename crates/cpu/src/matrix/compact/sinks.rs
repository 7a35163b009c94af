//! What becomes of a group's widened values: they are stored or multiplied, as `i16` or as bytes.

use std::ops::Range;

use super::{FEW_ROWS, PrefixSums, STEPS};
use crate::matrix::WORD_BYTES;
use crate::matrix::narrow::{self, ByteRow};
use crate::product::{Int16, Product, Tile};
use crate::simd::tiles::row_offset;
use crate::simd::{Simd, VECTOR_BYTES};

/// Receives a group's int16 values, a vector at a time.
pub trait Sink<S> {
    /// Whether its values include their offsets. Otherwise it applies those itself, in [`Self::take_offsets`].
    const ADDS_OFFSETS: bool = true;
    /// Whether it only meets narrow forms.
    const IS_NARROW: bool = false;
    /// Whether it only meets heavy ones.
    const IS_HEAVY: bool = false;
    /// Whether it only meets those with factors.
    const HAS_FACTORS: bool = false;

    /// # Safety
    /// `part` must be one of the group that the sink was made for, `STEP` below 8, and `vector` below 2.
    unsafe fn take<const STEP: usize>(&mut self, part: usize, vector: usize, values: S);

    /// # Safety
    /// `parts` must be of that group.
    #[inline(always)]
    unsafe fn take_offsets(&mut self, _parts: Range<usize>, _offsets: [S; 2]) {}
}

pub struct Store(pub *mut u8);

impl<S: Simd> Sink<S> for Store {
    #[inline(always)]
    unsafe fn take<const STEP: usize>(&mut self, part: usize, vector: usize, values: S) {
        // SAFETY: `widen`'s caller gave room for the group.
        unsafe { values.store(self.0.add((part * STEPS + STEP) * WORD_BYTES + vector * VECTOR_BYTES)) }
    }
}

/// Makes both bytes of an `i16` unsigned, so that one sum gives both and neither borrows from the other.
const BIASES: u16 = 0x8080;

pub struct StoreBytes<S, const TILES: bool> {
    to: *mut u8,
    /// The step before an odd one.
    even: [S; 2],
    /// The last quad that was stored.
    quad: [S; 2],
    /// The span's offsets in both bytes, plus [`BIASES`].
    bases: [S; 2],
}

impl<S: Simd, const TILES: bool> StoreBytes<S, TILES> {
    #[inline(always)]
    pub fn new(to: *mut u8) -> Self {
        Self { to, even: [S::zero(); 2], quad: [S::zero(); 2], bases: [S::splat16(BIASES); 2] }
    }
}

impl<S: Simd, const TILES: bool> Sink<S> for StoreBytes<S, TILES> {
    const ADDS_OFFSETS: bool = false;
    const IS_NARROW: bool = true;

    #[inline(always)]
    unsafe fn take<const STEP: usize>(&mut self, part: usize, vector: usize, values: S) {
        if const { STEP.is_multiple_of(2) } {
            self.even[vector] = values;
            return;
        }
        let bytes = self.even[vector].add16(self.bases[vector]).add16(values.shl16(8));
        let quad = (part * STEPS + STEP) / 2;
        let (bias, at) = match TILES {
            true => (0, row_offset(quad, vector)),
            false => (S::BYTE_BIAS, quad * WORD_BYTES + vector * VECTOR_BYTES),
        };
        self.quad[vector] = bytes.xor(S::splat16(u16::from_ne_bytes([bias; 2]) ^ BIASES));
        // SAFETY: `to` has room for the group.
        unsafe { self.quad[vector].store(self.to.add(at)) }
    }

    #[inline(always)]
    unsafe fn take_offsets(&mut self, _parts: Range<usize>, offsets: [S; 2]) {
        for v in 0..2 {
            self.bases[v] = offsets[v].add16(offsets[v].shl16(8)).add16(S::splat16(BIASES));
        }
    }
}

pub struct ByteDot<S, const R: usize> {
    /// The outliers read them again.
    pub bytes: StoreBytes<S, false>,
    pub left: *const ByteRow,
    pub sums: Tile<S, R>,
}

impl<S: Simd, const R: usize> Sink<S> for ByteDot<S, R> {
    const ADDS_OFFSETS: bool = false;
    const IS_NARROW: bool = true;
    const HAS_FACTORS: bool = true;

    #[inline(always)]
    unsafe fn take<const STEP: usize>(&mut self, part: usize, vector: usize, values: S) {
        // SAFETY: the caller's, and `multiply_bytes`'s caller gave `R` rows.
        unsafe {
            self.bytes.take::<STEP>(part, vector, values);
            if STEP % 2 == 1 && vector == 1 {
                narrow::add_quad::<S, R>(&mut self.sums, self.left, (part * STEPS + STEP) / 2, self.bytes.quad);
            }
        }
    }

    #[inline(always)]
    unsafe fn take_offsets(&mut self, parts: Range<usize>, offsets: [S; 2]) {
        // SAFETY: the caller's.
        unsafe { self.bytes.take_offsets(parts, offsets) }
    }
}

const MAX_CHAINS: usize = 4;

pub struct Dot<S, const R: usize> {
    left: *const u8,
    prefix_sums: *const PrefixSums,
    sums: [Tile<S, R>; MAX_CHAINS],
}

impl<S: Simd, const R: usize> Dot<S, R> {
    /// Steps take turns at this many sums, so that none waits for the last multiplication.
    const CHAINS: usize =
        if S::WIDE_TILE_ROWS >= MAX_CHAINS * 2 { MAX_CHAINS.div_ceil(R.next_power_of_two()) } else { 1 };

    #[inline(always)]
    pub fn new(left: *const u8, prefix_sums: *const PrefixSums) -> Self {
        Self { left, prefix_sums, sums: [[[S::zero(); 2]; R]; MAX_CHAINS] }
    }

    #[inline(always)]
    pub fn total(self) -> Tile<S, R> {
        let mut sums = self.sums[0];
        for chain in 1..Self::CHAINS {
            for r in 0..R {
                for v in 0..2 {
                    sums[r][v] = sums[r][v].add32(self.sums[chain][r][v]);
                }
            }
        }
        sums
    }
}

impl<S: Simd, const R: usize> Sink<S> for Dot<S, R> {
    const ADDS_OFFSETS: bool = false;
    const IS_HEAVY: bool = R > FEW_ROWS;

    #[inline(always)]
    unsafe fn take<const STEP: usize>(&mut self, part: usize, vector: usize, values: S) {
        for r in 0..R {
            let lane = self.left.wrapping_add(r * Int16::ROW_BYTES + (part * STEPS + STEP) * 4);
            // SAFETY: `multiply`'s caller gave `R` rows.
            let a = S::splat32(unsafe { lane.cast::<u32>().read() });
            let sum = &mut self.sums[STEP % Self::CHAINS][r][vector];
            *sum = sum.dot16(a, values);
        }
    }

    /// An offset multiplies the sum of its span's activations, which is exact and saves an addition at each step.
    #[inline(always)]
    unsafe fn take_offsets(&mut self, parts: Range<usize>, offsets: [S; 2]) {
        for r in 0..R {
            let prefix_sums = self.prefix_sums.wrapping_add(r).cast::<i32>();
            // SAFETY: `multiply`'s caller gave sums for `R` rows.
            let total = unsafe { prefix_sums.add(parts.end).read() - prefix_sums.add(parts.start).read() };
            for v in 0..2 {
                let sum = &mut self.sums[Self::CHAINS - 1][r][v];
                *sum = sum.add32(offsets[v].sar32(16).mul32(S::splat32(total as u32)));
            }
        }
    }
}
