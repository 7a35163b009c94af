//! The inner loop of every matrix product, in int16 or in f32.
//!
//! The right operand's lanes run across outputs, and each 32-bit lane holds one step's inputs: two `i16` or one `f32`.
//! The left operand's rows are broadcast a lane at a time, so no horizontal sum is ever needed.

use std::ops::Range;

use crate::memory::Line;
use crate::simd::{LANES, Simd, VECTOR_BYTES, prefetch};

/// The most inputs in one exact sum: a group of a weight row, a head, or a tile of keys.
pub const GROUP: usize = 256;
/// The most rows that any instruction set multiplies at once.
pub const MAX_TILE_ROWS: usize = 12;
/// Two vectors within this norm have a dot product that fits an `i32`, with room for rounding.
pub const MAX_NORM: f32 = 46_000.0;
/// Keeps a step's reciprocal finite, and a group whose squares underflow within the norm.
pub const MIN_STEP: f32 = 1e-20;

/// The arithmetic of matrix products and of the cache.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Precision {
    /// Exact integer sums over scaled groups.
    #[default]
    Int16,
    /// Plain floats: the yardstick.
    F32,
}

impl Precision {
    pub(crate) fn bytes(self) -> usize {
        with_product!(self, P => P::BYTES)
    }
}

pub trait Product {
    /// The size of an element.
    const BYTES: usize;
    const INTEGER: bool = Self::BYTES == 2;
    /// The distance between the left operand's rows.
    const ROW_BYTES: usize = GROUP * Self::BYTES;

    /// The steps that `inputs` take.
    #[inline(always)]
    fn steps(inputs: usize) -> usize {
        inputs * Self::BYTES / 4
    }

    #[inline(always)]
    fn multiply_add<S: Simd>(sum: S, a: S, b: S) -> S {
        if Self::INTEGER { sum.dot16(a, b) } else { a.fma(b, sum) }
    }

    #[inline(always)]
    fn to_f32<S: Simd>(sum: S) -> S {
        if Self::INTEGER { sum.f32_from32() } else { sum }
    }

    /// Writes `values / step` as elements.
    ///
    /// # Safety
    /// `to` must have room for them.
    #[inline(always)]
    unsafe fn store<S: Simd>(values: &[Line], step: f32, to: *mut u8) {
        // SAFETY: the caller's.
        unsafe {
            if !Self::INTEGER {
                return to.copy_from_nonoverlapping(values.as_ptr().cast(), size_of_val(values));
            }
            let (inverse, (pairs, rest)) = (S::splat(1.0 / step), values.as_chunks());
            for (index, [first, second]) in pairs.iter().enumerate() {
                let (first, second) = (S::read(&first.0).mul(inverse), S::read(&second.0).mul(inverse));
                first.round16(second).store(to.add(index * VECTOR_BYTES));
            }
            if let [last] = rest {
                let mut rounded = [0.0; LANES];
                S::read(&last.0).mul(inverse).round16(S::zero()).write(&mut rounded);
                to.add(pairs.len() * VECTOR_BYTES).copy_from_nonoverlapping(rounded.as_ptr().cast(), VECTOR_BYTES / 2);
            }
        }
    }

    /// Writes `values` as elements within [`MAX_NORM`] and `max_element`, and returns the value of one unit: NaN if
    /// they are not finite, which the integers could not show.
    ///
    /// # Safety
    /// `to` must have room for them.
    #[inline(always)]
    unsafe fn quantize<S: Simd>(values: &[Line], max_element: f32, to: *mut u8) -> f32 {
        let step = finest_step::<S>(values, max_element);
        // SAFETY: the caller's.
        unsafe { Self::store::<S>(values, step, to) };
        if Self::INTEGER || step.is_nan() { step } else { 1.0 }
    }
}

pub struct Int16;
pub struct Float32;

impl Product for Int16 {
    const BYTES: usize = 2;
}

impl Product for Float32 {
    const BYTES: usize = 4;
}

/// The smallest unit in which `values` stay within [`MAX_NORM`] and `max_element`, or NaN if they are not finite.
#[inline(always)]
pub fn finest_step<S: Simd>(values: &[Line], max_element: f32) -> f32 {
    let (mut squares, mut largest) = (S::zero(), S::zero());
    for line in values {
        let x = S::read(&line.0);
        squares = x.fma(x, squares);
        largest = largest.max(x.abs());
    }
    let squares = squares.sum();
    let step = (squares.sqrt() * (1.0 / MAX_NORM)).max(largest.largest() / max_element).max(MIN_STEP);
    if squares.is_finite() { step } else { f32::NAN }
}

/// Walks through memory that will be needed soon, at the pace of the arithmetic.
#[derive(Clone, Copy)]
pub struct Prefetch {
    pub next: *const u8,
    /// Bytes to advance at each step.
    pub stride: usize,
}

impl Prefetch {
    /// Walkers of which the first `width` take turns along this walk.
    #[inline(always)]
    pub fn shared_by(self, width: usize) -> [Self; 2] {
        let stride = width * self.stride;
        [Self { stride, ..self }, Self { next: self.next.wrapping_add(self.stride), stride }]
    }

    #[inline(always)]
    pub fn advance(&mut self) {
        prefetch(self.next);
        self.next = self.next.wrapping_add(self.stride);
    }
}

/// Sums for `R` rows and two vectors of outputs.
pub type Tile<S, const R: usize> = [[S; 2]; R];

/// How many of a tile's two vectors fit in registers at once.
#[inline(always)]
pub fn tile_width<S: Simd>(rows: usize) -> usize {
    if rows <= S::WIDE_TILE_ROWS { 2 } else { 1 }
}

/// Adds `steps` steps to the first [`tile_width`] vectors of each row of `sums`, and advances as many of `ahead`.
///
/// # Safety
/// `left` must hold `R` rows of `steps` lanes, and each of `right` a vector every `right_stride` bytes.
#[inline(always)]
pub unsafe fn accumulate<S: Simd, P: Product, const R: usize>(
    sums: &mut Tile<S, R>,
    left: *const u8,
    right: [*const u8; 2],
    right_stride: usize,
    steps: usize,
    ahead: &mut [Prefetch; 2],
) {
    let width = tile_width::<S>(R);
    let (mut left, mut right) = (left, right);
    for _ in 0..steps {
        let mut b = [S::zero(); 2];
        for v in 0..width {
            ahead[v].advance();
            // SAFETY: the caller's.
            b[v] = unsafe { S::load(right[v]) };
            right[v] = right[v].wrapping_add(right_stride);
        }
        each_row!(ROW < R => for v in 0..width {
            let row = &mut sums.as_mut_slice()[ROW];
            // SAFETY: the caller's.
            row[v] = unsafe {
                if P::INTEGER {
                    row[v].lane_dot16::<{ ROW * Int16::ROW_BYTES }>(left, b[v])
                } else {
                    S::splat(left.add(ROW * P::ROW_BYTES).cast::<f32>().read()).fma(b[v], row[v])
                }
            };
        });
        left = left.wrapping_add(4);
    }
}

/// Evaluates `$body` with each index below `$R` as the constant `$ROW`.
macro_rules! each_row {
    ($ROW:ident < $R:ident => $body:expr) => {
        each_row!(@ $ROW < $R => $body, 0 1 2 3 4 5 6 7 8 9 10 11)
    };
    (@ $ROW:ident < $R:ident => $body:expr, $($n:literal)*) => {$(
        if const { $n < $R } {
            const $ROW: usize = $n;
            $body
        }
    )*};
}
pub(crate) use each_row;

/// Cuts `0..len` into the fewest parts of at most `limit`, all of nearly one size.
#[inline(always)]
pub fn even_parts(len: usize, limit: usize) -> impl ExactSizeIterator<Item = Range<usize>> + Clone {
    split(len, len.div_ceil(limit))
}

/// Cuts `0..len` into `parts` of nearly one size.
#[inline(always)]
pub fn split(len: usize, parts: usize) -> impl ExactSizeIterator<Item = Range<usize>> + Clone {
    let (size, larger) = (len / parts.max(1), len % parts.max(1));
    // Each end follows from the last. LLVM would compute a closed form again in a kernel's inner loop.
    let mut end = 0;
    (0..parts).map(move |part| {
        let start = end;
        end += size + usize::from(part < larger);
        start..end
    })
}

/// Evaluates `$body` with `$P` as the [`Product`] of a [`Precision`].
macro_rules! with_product {
    ($precision:expr, $P:ident => $body:expr) => {
        match $precision {
            $crate::Precision::Int16 => {
                type $P = $crate::product::Int16;
                $body
            }
            $crate::Precision::F32 => {
                type $P = $crate::product::Float32;
                $body
            }
        }
    };
}
pub(crate) use with_product;

/// Evaluates `$body` with `$R` as a constant equal to `$rows`, which is from 1 to `$S::TILE_ROWS`.
macro_rules! with_rows {
    ($S:ident, $rows:expr, $R:ident => $body:expr) => {
        with_rows!(@ $S, $rows, $R => $body, 1 2 3 4 5 6 7 8 9 10 11 12)
    };
    (@ $S:ident, $rows:expr, $R:ident => $body:expr, $($n:literal)*) => {
        match $rows {
            $($n if const { $n <= $S::TILE_ROWS } => {
                const $R: usize = $n;
                $body
            })*
            _ => unreachable!("too many rows for a tile"),
        }
    };
}
pub(crate) use with_rows;
