//! NEON, with or without its dot product, as four registers to a vector.

use std::arch::aarch64::*;
use std::arch::asm;

use bytemuck::cast;

use super::{Simd, lanewise};

#[derive(Clone, Copy)]
pub struct Quad<const DOT: bool>([float32x4_t; 4]);
pub type Neon = Quad<false>;
pub type NeonDot = Quad<true>;

/// Every 64-bit Arm processor has NEON, so there is nothing to turn on.
#[inline(never)]
pub fn enable<T>(kernel: impl FnOnce() -> T) -> T {
    kernel()
}

#[inline(never)]
#[target_feature(enable = "dotprod")]
pub fn enable_dot<T>(kernel: impl FnOnce() -> T) -> T {
    kernel()
}

/// In assembly, because the intrinsic is unstable.
#[inline]
#[target_feature(enable = "dotprod")]
fn signed_dot(mut sum: int32x4_t, a: int8x16_t, b: int8x16_t) -> int32x4_t {
    // SAFETY: it only touches its registers.
    unsafe {
        asm!("sdot {:v}.4s, {:v}.16b, {:v}.16b", inout(vreg) sum, in(vreg) a, in(vreg) b, options(pure, nomem, nostack))
    };
    sum
}

/// NEON's own maximum treats NaN and signed zeros otherwise than x86's.
#[inline]
#[target_feature(enable = "neon")]
fn larger(a: float32x4_t, b: float32x4_t) -> float32x4_t {
    vbslq_f32(vcgtq_f32(a, b), a, b)
}

/// The first and the second `i16` of each 32-bit lane of two registers.
#[inline]
#[target_feature(enable = "neon")]
fn unzip(low: float32x4_t, high: float32x4_t) -> [int16x8_t; 2] {
    [vuzp1q_s16(cast(low), cast(high)), vuzp2q_s16(cast(low), cast(high))]
}

macro_rules! reduce {
    ($vector:expr, $op:ident) => {{
        let [a, b, c, d] = $vector.0;
        // SAFETY: every 64-bit Arm processor has these instructions.
        unsafe {
            let four = $op($op(a, c), $op(b, d));
            let two = $op(four, vextq_f32::<2>(four, four));
            vgetq_lane_f32::<0>($op(two, vextq_f32::<1>(two, two)))
        }
    }};
}

impl<const DOT: bool> Simd for Quad<DOT> {
    const DOTS_BYTES: bool = DOT;
    const BYTE_BIAS: u8 = 0;
    const TILE_ROWS: usize = 6;
    const WIDE_TILE_ROWS: usize = 2;

    #[inline(always)]
    fn outlined<T>(kernel: impl FnOnce() -> T) -> T {
        // SAFETY: the type is only named where the processor has these instructions.
        if DOT { unsafe { enable_dot(kernel) } } else { enable(kernel) }
    }

    #[inline(always)]
    fn splat32(bits: u32) -> Self {
        Self([cast([bits; 4]); 4])
    }

    #[inline(always)]
    unsafe fn load(from: *const u8) -> Self {
        // SAFETY: the caller's.
        Self(unsafe { from.cast::<[float32x4_t; 4]>().read_unaligned() })
    }

    #[inline(always)]
    unsafe fn load_bf16(from: *const u8) -> Self {
        // SAFETY: the caller's.
        Self(unsafe { from.cast::<[uint16x4_t; 4]>().read_unaligned().map(|four| cast(vshll_n_u16::<16>(four))) })
    }

    #[inline(always)]
    unsafe fn load_f16(from: *const u8) -> Self {
        let convert = |four: uint16x4_t| {
            let floats;
            // SAFETY: it only touches its registers.
            unsafe { asm!("fcvtl {:v}.4s, {:v}.4h", out(vreg) floats, in(vreg) four, options(pure, nomem, nostack)) };
            floats
        };
        // SAFETY: the caller's.
        Self(unsafe { from.cast::<[uint16x4_t; 4]>().read_unaligned() }.map(convert))
    }

    #[inline(always)]
    unsafe fn store(self, to: *mut u8) {
        // SAFETY: the caller's.
        unsafe { to.cast::<[float32x4_t; 4]>().write_unaligned(self.0) }
    }

    #[inline(always)]
    fn round16(self, next: Self) -> Self {
        // SAFETY: every 64-bit Arm processor has these instructions.
        Self(bytemuck::cast([self.0, next.0].map(|all| all.map(|four| unsafe { vmovn_s32(vcvtnq_s32_f32(four)) }))))
    }

    #[inline(always)]
    fn sum(self) -> f32 {
        reduce!(self, vaddq_f32)
    }

    #[inline(always)]
    fn largest(self) -> f32 {
        reduce!(self, larger)
    }

    /// A tile unzips each operand once, which leaves two instructions for a register of sums.
    #[inline(always)]
    fn dot16(mut self, a: Self, b: Self) -> Self {
        for low in [0, 2] {
            // SAFETY: every 64-bit Arm processor has these instructions.
            unsafe {
                for (a, b) in unzip(a.0[low], a.0[low + 1]).into_iter().zip(unzip(b.0[low], b.0[low + 1])) {
                    self.0[low] = cast(vmlal_s16(cast(self.0[low]), vget_low_s16(a), vget_low_s16(b)));
                    self.0[low + 1] = cast(vmlal_high_s16(cast(self.0[low + 1]), a, b));
                }
            }
        }
        self
    }

    lanewise! { [0 1 2 3]
        fn add(a, b) { vaddq_f32(a, b) }
        fn sub(a, b) { vsubq_f32(a, b) }
        fn mul(a, b) { vmulq_f32(a, b) }
        fn div(a, b) { vdivq_f32(a, b) }
        fn fma(a, b, c) { vfmaq_f32(c, a, b) }
        fn max(a, b) { larger(a, b) }
        fn min(a, b) { vbslq_f32(vcltq_f32(a, b), a, b) }
        fn and(a, b) { vandq_u32(a, b) }
        fn or(a, b) { vorrq_u32(a, b) }
        fn xor(a, b) { veorq_u32(a, b) }
        fn f32_from32(a) { vcvtq_f32_s32(a) }
        fn add32(a, b) { vaddq_u32(a, b) }
        fn sub32(a, b) { vsubq_u32(a, b) }
        fn mul32(a, b) { vmulq_u32(a, b) }
        fn shl32(a; count) { vshlq_u32(a, vdupq_n_s32(count as i32)) }
        fn shr32(a; count) { vshlq_u32(a, vdupq_n_s32(-(count as i32))) }
        fn sar32(a; count) { vshlq_s32(a, vdupq_n_s32(-(count as i32))) }
        fn dot8(sum, a, b) { if DOT { signed_dot(sum, a, b) } else { unreachable!("it takes the dot product") } }
        fn add16(a, b) { vaddq_s16(a, b) }
        fn shl16(a; count) { vshlq_s16(a, vdupq_n_s16(count as i16)) }
        fn sar16(a; count) { vshlq_s16(a, vdupq_n_s16(-(count as i16))) }
        fn shifted_top16(a, counts) { vshlq_s16(vshrq_n_s16::<7>(a), vbicq_s16(vdupq_n_s16(7), counts)) }
        fn scale16(a, b) { vqrdmulhq_s16(a, b) }
        fn shuffle8(a, indices) { vqtbl1q_u8(a, indices) }
        fn halvings16(a) { vshlq_s16(vdupq_n_s16(0x4000), vnegq_s16(a)) }
    }
}
