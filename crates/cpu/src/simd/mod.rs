//! One 512-bit vector type for each instruction set, so that each kernel is written once.
//!
//! All implementations give the same bits. [`portable`] is the plain twin that the others are tested against.

#[cfg(target_arch = "x86_64")]
pub mod amx;
#[cfg(target_arch = "x86_64")]
pub mod avx2;
#[cfg(target_arch = "x86_64")]
pub mod avx512;
mod isa;
#[cfg(target_arch = "aarch64")]
pub mod neon;
pub mod portable;
pub mod tiles;

pub use isa::Isa;
pub(crate) use isa::{Kind, TileKind, with_simd, with_tiles};

/// 32-bit lanes in a vector.
pub const LANES: usize = 16;
pub const VECTOR_BYTES: usize = 64;

/// 512 untyped bits. Plain names work on `f32` lanes, and names that end in 16 or 32 on integer lanes of that width.
///
/// Only [`with_simd`] names an implementation, and only once the processor is known to have it, which is why the
/// arithmetic is safe to call. Code that is generic over this trait must be `#[inline(always)]` and must not put
/// vector operations in closures, or it is compiled without the instruction set.
pub trait Simd: Copy {
    /// The most rows of a product whose accumulators fit in registers at one vector a row.
    const TILE_ROWS: usize;
    /// The same at two vectors a row.
    const WIDE_TILE_ROWS: usize;

    /// The most rows that share one widening of the weights. More pay where the second-level cache has 1 MiB.
    const TASK_ROWS: usize = 192;

    /// The most rows of a product in [`crate::pairs`], or 0 where those never pay.
    const PAIRED_ROWS: usize = 0;
    /// Whether it takes two instructions to multiply and add, so that no row of a paired product is better left plain.
    const PAIRS_EVERY_ROW: bool = false;

    /// Whether it has [`Self::dot8`].
    const DOTS_BYTES: bool;
    /// What [`Self::dot8`] needs added to each signed byte of its right operand.
    const BYTE_BIAS: u8 = 128;

    /// Whether it has [`Self::pair_dot8`] and the like, for factored products.
    const DOTS_BYTE_PAIRS: bool = false;

    /// Calls an `#[inline(always)]` closure as a function of its own, with this instruction set. A large kernel is then
    /// compiled once for all its callers, and in far less time than as part of a larger one.
    fn outlined<T>(kernel: impl FnOnce() -> T) -> T;

    fn splat32(bits: u32) -> Self;
    /// # Safety
    /// 64 bytes must be readable.
    unsafe fn load(from: *const u8) -> Self;
    /// # Safety
    /// 32 bytes must be readable.
    unsafe fn load_bf16(from: *const u8) -> Self;
    /// # Safety
    /// 32 bytes must be readable.
    unsafe fn load_f16(from: *const u8) -> Self;
    /// # Safety
    /// 64 bytes must be writable.
    unsafe fn store(self, to: *mut u8);
    /// The `f32` of `self` and then of `next`, each as the nearest `i16`, ties to even. A value out of range gives anything.
    fn round16(self, next: Self) -> Self;

    fn add(self, other: Self) -> Self;
    fn sub(self, other: Self) -> Self;
    fn mul(self, other: Self) -> Self;
    fn div(self, other: Self) -> Self;
    /// `self * factor + addend`, rounded once.
    fn fma(self, factor: Self, addend: Self) -> Self;
    /// Gives `other` if either is NaN, as does `min`.
    fn max(self, other: Self) -> Self;
    fn min(self, other: Self) -> Self;
    /// Adds the upper half of the lanes to the lower, until one is left.
    fn sum(self) -> f32;
    /// The largest lane, found in the order of [`Self::sum`].
    fn largest(self) -> f32;

    fn and(self, other: Self) -> Self;
    fn or(self, other: Self) -> Self;
    fn xor(self, other: Self) -> Self;

    fn f32_from32(self) -> Self;
    fn add32(self, other: Self) -> Self;
    fn sub32(self, other: Self) -> Self;
    /// Keeps the low half of each product.
    fn mul32(self, other: Self) -> Self;
    fn shl32(self, count: u32) -> Self;
    fn shr32(self, count: u32) -> Self;
    /// Keeps the sign.
    fn sar32(self, count: u32) -> Self;
    /// Adds both `i16` products of each 32-bit lane of `a` and `b` to that lane of `self`, wrapping.
    fn dot16(self, a: Self, b: Self) -> Self;
    /// The same for the four bytes of each lane. Those of `a` are signed.
    fn dot8(self, a: Self, b: Self) -> Self;
    fn add16(self, other: Self) -> Self;
    fn shl16(self, count: u32) -> Self;
    /// The signed top nine bits of each lane, shifted right by the low three bits of its lane of `counts`: from 1 to 7.
    fn shifted_top16(self, counts: Self) -> Self;
    /// Keeps the sign.
    fn sar16(self, count: u32) -> Self;
    /// `(self * other + 0x4000) >> 15`: multiplies by a fraction of 32,768.
    fn scale16(self, other: Self) -> Self;
    /// `0x4000 >> lane`, for lanes from 0 to 15.
    fn halvings16(self) -> Self;
    /// Each byte of `indices`, from 0 to 15, picks a byte from its own 128 bits of `self`.
    fn shuffle8(self, indices: Self) -> Self;

    /// [`Self::dot16`] of `b` and the lane `AT` bytes after `lanes`.
    ///
    /// # Safety
    /// It must be readable and aligned.
    #[inline(always)]
    unsafe fn lane_dot16<const AT: usize>(self, lanes: *const u8, b: Self) -> Self {
        // SAFETY: the caller's.
        self.dot16(Self::splat32(unsafe { lanes.add(AT).cast::<u32>().read() }), b)
    }

    /// [`Self::dot16`] of `a[0] + b[1]` and `a[1] + b[0]`, where `a` is the two lanes `AT` bytes after `lanes`.
    ///
    /// # Safety
    /// They must be readable and aligned.
    #[inline(always)]
    unsafe fn crossed_dot16<const AT: usize>(self, lanes: *const u8, b: [Self; 2]) -> Self {
        // SAFETY: the caller's.
        let a = unsafe { lanes.add(AT).cast::<[u32; 2]>().read() };
        self.dot16(Self::splat32(a[0]).add16(b[1]), Self::splat32(a[1]).add16(b[0]))
    }

    /// Sums both byte products of each 16-bit lane, which must not overflow. The bytes of `self` are unsigned.
    #[inline(always)]
    fn pair_dot8(self, _signed: Self) -> Self {
        unreachable!("it has no such instruction")
    }

    /// Adds [`Self::pair_dot8`] of `unsigned` and the lane `AT` bytes after `lanes`, wrapping.
    ///
    /// # Safety
    /// It must be readable and aligned.
    #[inline(always)]
    unsafe fn lane_pair_dot8<const AT: usize>(self, _lanes: *const u8, _unsigned: Self) -> Self {
        unreachable!("it has no such instruction")
    }

    /// [`Self::dot16`] with nothing to add to.
    #[inline(always)]
    fn mul_add16(self, other: Self) -> Self {
        Self::zero().dot16(self, other)
    }

    #[inline(always)]
    fn zero() -> Self {
        Self::splat32(0)
    }

    #[inline(always)]
    fn splat(value: f32) -> Self {
        Self::splat32(value.to_bits())
    }

    #[inline(always)]
    fn splat16(bits: u16) -> Self {
        Self::splat32(u32::from(bits) * 0x1_0001)
    }

    /// The same 16 bytes in each 128 bits.
    #[inline(always)]
    fn splat128(bytes: [u8; 16]) -> Self {
        // SAFETY: the array is 64 bytes.
        unsafe { Self::load([bytes; 4].as_ptr().cast()) }
    }

    #[inline(always)]
    fn read(from: &[f32; LANES]) -> Self {
        // SAFETY: the array is 64 bytes.
        unsafe { Self::load(from.as_ptr().cast()) }
    }

    #[inline(always)]
    fn write(self, to: &mut [f32; LANES]) {
        // SAFETY: the array is 64 bytes.
        unsafe { self.store(to.as_mut_ptr().cast()) }
    }

    #[inline(always)]
    fn abs(self) -> Self {
        self.and(Self::splat32(0x7FFF_FFFF))
    }

    /// `2^self` to a relative error of 3e-7. It is exactly zero from -127 down, stops growing at 127, and keeps NaN.
    #[inline(always)]
    fn exp2(self) -> Self {
        Self::splat(127.0).min(self).exp2_below_128()
    }

    /// [`Self::exp2`] for lanes known to be at most 127.
    #[inline(always)]
    fn exp2_below_128(self) -> Self {
        let x = Self::splat(-127.0).max(self);
        // Adding this rounds to an integer, and leaves the biased exponent of its power of two in the low bits.
        let magic = Self::splat(12_582_912.0 + 127.0);
        let rounded = x.add(magic);
        let fraction = x.sub(rounded.sub(magic));
        let mut power = Self::splat(0.001_338_145_7);
        for coefficient in [0.009_666_368, 0.055_503_804, 0.240_223_5, std::f32::consts::LN_2, 1.0] {
            power = power.fma(fraction, Self::splat(coefficient));
        }
        power.mul(rounded.shl32(23))
    }
}

/// Asks for a cache line. Any address will do.
#[inline(always)]
pub fn prefetch(address: *const u8) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: a prefetch never faults.
    unsafe {
        std::arch::x86_64::_mm_prefetch::<{ std::arch::x86_64::_MM_HINT_T0 }>(address.cast());
    }
    #[cfg(target_arch = "aarch64")]
    // SAFETY: a prefetch never faults.
    unsafe {
        std::arch::asm!("prfm pldl1keep, [{}]", in(reg) address, options(nostack, readonly, preserves_flags));
    }
    let _ = address;
}

/// Asks for the cache lines of `bytes` from `start` on.
#[inline(always)]
pub fn prefetch_all(start: *const u8, bytes: usize) {
    for line in 0..bytes.div_ceil(VECTOR_BYTES) {
        prefetch(start.wrapping_add(line * VECTOR_BYTES));
    }
}

/// As [`prefetch_all`], and takes the lines from the other cores, so that a store need not wait for that.
#[inline(always)]
pub fn prefetch_to_write(start: *const u8, bytes: usize) {
    for line in 0..bytes.div_ceil(VECTOR_BYTES) {
        let address = start.wrapping_add(line * VECTOR_BYTES);
        #[cfg(target_arch = "x86_64")]
        // SAFETY: a prefetch never faults.
        unsafe {
            std::arch::asm!("prefetchw [{}]", in(reg) address, options(nostack, readonly, preserves_flags));
        }
        #[cfg(target_arch = "aarch64")]
        // SAFETY: a prefetch never faults.
        unsafe {
            std::arch::asm!("prfm pstl1keep, [{}]", in(reg) address, options(nostack, readonly, preserves_flags));
        }
        let _ = address;
    }
}

/// Implements lane-wise [`Simd`] methods. Each body runs once for every register `a`, `b`, ... of its arguments.
#[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
macro_rules! lanewise {
    ($registers:tt $(fn $name:ident($a:ident $(, $b:ident)* $(; $count:ident)?) $body:block)*) => {
        $($crate::simd::lanewise!(@one $registers $name [$a $($b)*] [$($count)?] $body);)*
    };
    (@one [$($index:tt)*] $name:ident $all:tt $count:tt $body:block) => {
        $crate::simd::lanewise!(@fn $name $all $count [$($crate::simd::lanewise!(@register $index $all $body)),*]);
    };
    (@fn $name:ident [$a:ident $($b:ident)*] [$($count:ident)?] $registers:expr) => {
        #[inline(always)]
        fn $name(self $(, $b: Self)* $(, $count: u32)?) -> Self {
            let $a = self;
            // SAFETY: the type is only named where the processor has these instructions.
            Self(unsafe { $registers })
        }
    };
    (@register $index:tt [$($argument:ident)*] $body:block) => {{
        $(let $argument = bytemuck::cast($argument.0[$index]);)*
        bytemuck::cast($body)
    }};
}
#[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
use lanewise;
