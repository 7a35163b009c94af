//! The plain twin of every vector operation.
//!
//! The larger operations are not inlined, since unrolled kernels of them would take minutes to compile.

use std::array::from_fn;

use bytemuck::cast;

use super::{LANES, Simd};

#[derive(Clone, Copy)]
pub struct Portable([u32; LANES]);

#[inline(never)]
pub fn enable<T>(kernel: impl FnOnce() -> T) -> T {
    kernel()
}

/// Passes a closure through, because stable Rust takes attributes on a closure only in an argument.
#[inline(always)]
pub fn once<T, F: FnOnce() -> T>(kernel: F) -> F {
    kernel
}

fn larger(a: f32, b: f32) -> f32 {
    if a > b { a } else { b }
}

impl Portable {
    #[inline(never)]
    fn floats(self, other: Self, op: impl Fn(f32, f32) -> f32) -> Self {
        self.words(other, |a, b| op(f32::from_bits(a), f32::from_bits(b)).to_bits())
    }

    #[inline]
    fn words(self, other: Self, op: impl Fn(u32, u32) -> u32) -> Self {
        Self(from_fn(|lane| op(self.0[lane], other.0[lane])))
    }

    #[inline(never)]
    fn shorts(self, other: Self, op: impl Fn(i16, i16) -> i16) -> Self {
        let (a, b): ([i16; 32], [i16; 32]) = (cast(self.0), cast(other.0));
        Self(cast::<[i16; 32], _>(from_fn(|lane| op(a[lane], b[lane]))))
    }

    #[inline]
    fn fold(self, op: impl Fn(f32, f32) -> f32) -> f32 {
        let mut lanes: [f32; LANES] = cast(self.0);
        for half in [8, 4, 2, 1] {
            for lane in 0..half {
                lanes[lane] = op(lanes[lane], lanes[lane + half]);
            }
        }
        lanes[0]
    }
}

impl Simd for Portable {
    const DOTS_BYTES: bool = true;
    const TILE_ROWS: usize = 2;
    const WIDE_TILE_ROWS: usize = 1;

    fn outlined<T>(kernel: impl FnOnce() -> T) -> T {
        enable(kernel)
    }

    fn splat32(bits: u32) -> Self {
        Self([bits; LANES])
    }

    unsafe fn load(from: *const u8) -> Self {
        // SAFETY: the caller's.
        Self(unsafe { from.cast::<[u32; LANES]>().read_unaligned() })
    }

    unsafe fn load_bf16(from: *const u8) -> Self {
        // SAFETY: the caller's.
        Self(unsafe { from.cast::<[u16; LANES]>().read_unaligned() }.map(|bits| u32::from(bits) << 16))
    }

    #[inline(never)]
    unsafe fn load_f16(from: *const u8) -> Self {
        // SAFETY: the caller's.
        Self(unsafe { from.cast::<[half::f16; LANES]>().read_unaligned() }.map(|value| value.to_f32().to_bits()))
    }

    unsafe fn store(self, to: *mut u8) {
        // SAFETY: the caller's.
        unsafe { to.cast::<[u32; LANES]>().write_unaligned(self.0) }
    }

    #[inline(never)]
    fn round16(self, next: Self) -> Self {
        Self(cast(cast::<_, [f32; 2 * LANES]>([self.0, next.0]).map(|value| value.round_ties_even() as i16)))
    }

    fn add(self, other: Self) -> Self {
        self.floats(other, |a, b| a + b)
    }

    fn sub(self, other: Self) -> Self {
        self.floats(other, |a, b| a - b)
    }

    fn mul(self, other: Self) -> Self {
        self.floats(other, |a, b| a * b)
    }

    fn div(self, other: Self) -> Self {
        self.floats(other, |a, b| a / b)
    }

    #[inline(never)]
    fn fma(self, factor: Self, addend: Self) -> Self {
        let [a, b, c]: [[f32; LANES]; 3] = cast([self.0, factor.0, addend.0]);
        Self(from_fn(|lane| a[lane].mul_add(b[lane], c[lane]).to_bits()))
    }

    fn max(self, other: Self) -> Self {
        self.floats(other, larger)
    }

    fn min(self, other: Self) -> Self {
        self.floats(other, |a, b| if a < b { a } else { b })
    }

    fn sum(self) -> f32 {
        self.fold(|a, b| a + b)
    }

    fn largest(self) -> f32 {
        self.fold(larger)
    }

    fn and(self, other: Self) -> Self {
        self.words(other, |a, b| a & b)
    }

    fn or(self, other: Self) -> Self {
        self.words(other, |a, b| a | b)
    }

    fn xor(self, other: Self) -> Self {
        self.words(other, |a, b| a ^ b)
    }

    fn f32_from32(self) -> Self {
        Self(self.0.map(|lane| (lane as i32 as f32).to_bits()))
    }

    fn add32(self, other: Self) -> Self {
        self.words(other, u32::wrapping_add)
    }

    fn sub32(self, other: Self) -> Self {
        self.words(other, u32::wrapping_sub)
    }

    fn mul32(self, other: Self) -> Self {
        self.words(other, u32::wrapping_mul)
    }

    fn shl32(self, count: u32) -> Self {
        Self(self.0.map(|lane| lane << count))
    }

    fn shr32(self, count: u32) -> Self {
        Self(self.0.map(|lane| lane >> count))
    }

    fn sar32(self, count: u32) -> Self {
        Self(self.0.map(|lane| (lane as i32 >> count) as u32))
    }

    #[inline(never)]
    fn dot16(self, a: Self, b: Self) -> Self {
        let product = |a: u32, b: u32| (i32::from(a as i16) * i32::from(b as i16)) as u32;
        self.add32(a.words(b, |a, b| product(a, b).wrapping_add(product(a >> 16, b >> 16))))
    }

    #[inline(never)]
    fn dot8(self, a: Self, b: Self) -> Self {
        let product = |a: u32, b: u32, shift: u32| i32::from((a >> shift) as i8) * i32::from((b >> shift) as u8);
        self.add32(a.words(b, |a, b| [0, 8, 16, 24].iter().map(|&shift| product(a, b, shift)).sum::<i32>() as u32))
    }

    fn add16(self, other: Self) -> Self {
        self.shorts(other, i16::wrapping_add)
    }

    fn shl16(self, count: u32) -> Self {
        self.shorts(self, |a, _| a << count)
    }

    fn sar16(self, count: u32) -> Self {
        self.shorts(self, |a, _| a >> count)
    }

    fn scale16(self, other: Self) -> Self {
        self.shorts(other, |a, b| ((i32::from(a) * i32::from(b) + 0x4000) >> 15) as i16)
    }

    fn shifted_top16(self, counts: Self) -> Self {
        self.shorts(counts, |a, count| (a & !0x7F) >> (count & 7))
    }

    #[inline(never)]
    fn shuffle8(self, indices: Self) -> Self {
        let [bytes, indices]: [[u8; 64]; 2] = cast([self.0, indices.0]);
        Self(cast::<[u8; 64], _>(from_fn(|at| bytes[at / 16 * 16 + usize::from(indices[at] & 15)])))
    }

    fn halvings16(self) -> Self {
        self.shorts(self, |a, _| 0x4000 >> a)
    }
}
