//! AVX-512 with VNNI: Cascade Lake, Zen 4 and later.

use std::arch::asm;
use std::arch::x86_64::*;

use super::avx2::{largest_of_8, sum_of_8};
use super::{Simd, lanewise};

#[derive(Clone, Copy)]
pub struct Avx512([__m512; 1]);

#[inline(never)]
#[target_feature(enable = "avx512f,avx512bw,avx512dq,avx512vl,avx512vnni")]
pub fn enable<T>(kernel: impl FnOnce() -> T) -> T {
    kernel()
}

/// In assembly, because LLVM splits the intrinsic into a multiply and an add when it tunes for no particular core.
#[inline]
#[target_feature(enable = "avx512f,avx512vnni")]
fn dot(mut sum: __m512i, a: __m512i, b: __m512i) -> __m512i {
    // SAFETY: it only touches its registers.
    unsafe {
        asm!("vpdpwssd {}, {}, {}", inout(zmm_reg) sum, in(zmm_reg) a, in(zmm_reg) b,
            options(pure, nomem, nostack, preserves_flags));
    }
    sum
}

/// In assembly that is not `pure`, which keeps its place. LLVM would load far ahead, and spill sums to make room.
#[inline]
#[target_feature(enable = "avx512f,avx512vnni")]
fn byte_dot(mut sum: __m512i, signed: __m512i, unsigned: __m512i) -> __m512i {
    // SAFETY: it only touches its registers.
    unsafe {
        asm!("vpdpbusd {}, {}, {}", inout(zmm_reg) sum, in(zmm_reg) unsigned, in(zmm_reg) signed,
            options(nomem, nostack, preserves_flags));
    }
    sum
}

impl Simd for Avx512 {
    const DOTS_BYTES: bool = true;
    const PAIRED_ROWS: usize = 12;
    const TASK_ROWS: usize = 384;
    const TILE_ROWS: usize = 12;
    const WIDE_TILE_ROWS: usize = 12;

    #[inline(always)]
    fn outlined<T>(kernel: impl FnOnce() -> T) -> T {
        // SAFETY: the type is only named where the processor has these instructions.
        unsafe { enable(kernel) }
    }

    #[inline(always)]
    fn splat32(bits: u32) -> Self {
        // SAFETY: the type is only named where the processor has these instructions.
        Self([unsafe { _mm512_castsi512_ps(_mm512_set1_epi32(bits as i32)) }])
    }

    #[inline(always)]
    unsafe fn load(from: *const u8) -> Self {
        // SAFETY: the caller's.
        Self([unsafe { _mm512_loadu_ps(from.cast()) }])
    }

    #[inline(always)]
    unsafe fn load_bf16(from: *const u8) -> Self {
        // SAFETY: the caller's.
        Self([unsafe { _mm512_castsi512_ps(_mm512_cvtepu16_epi32(_mm256_loadu_si256(from.cast()))) }]).shl32(16)
    }

    #[inline(always)]
    unsafe fn load_f16(from: *const u8) -> Self {
        // SAFETY: the caller's.
        Self([unsafe { _mm512_cvtph_ps(_mm256_loadu_si256(from.cast())) }])
    }

    #[inline(always)]
    unsafe fn store(self, to: *mut u8) {
        // SAFETY: the caller's.
        unsafe { _mm512_storeu_ps(to.cast(), self.0[0]) }
    }

    #[inline(always)]
    fn round16(self, next: Self) -> Self {
        // SAFETY: as in `splat32`.
        unsafe {
            let interleaved = _mm512_packs_epi32(_mm512_cvtps_epi32(self.0[0]), _mm512_cvtps_epi32(next.0[0]));
            Self([_mm512_castsi512_ps(_mm512_permutexvar_epi64(
                _mm512_setr_epi64(0, 2, 4, 6, 1, 3, 5, 7),
                interleaved,
            ))])
        }
    }

    #[inline(always)]
    fn sum(self) -> f32 {
        // SAFETY: as in `splat32`.
        unsafe { sum_of_8(_mm256_add_ps(_mm512_castps512_ps256(self.0[0]), _mm512_extractf32x8_ps::<1>(self.0[0]))) }
    }

    #[inline(always)]
    fn largest(self) -> f32 {
        let all = self.0[0];
        // SAFETY: as in `splat32`.
        unsafe { largest_of_8(_mm256_max_ps(_mm512_castps512_ps256(all), _mm512_extractf32x8_ps::<1>(all))) }
    }

    lanewise! { [0]
        fn add(a, b) { _mm512_add_ps(a, b) }
        fn sub(a, b) { _mm512_sub_ps(a, b) }
        fn mul(a, b) { _mm512_mul_ps(a, b) }
        fn div(a, b) { _mm512_div_ps(a, b) }
        fn fma(a, b, c) { _mm512_fmadd_ps(a, b, c) }
        fn max(a, b) { _mm512_max_ps(a, b) }
        fn min(a, b) { _mm512_min_ps(a, b) }
        fn and(a, b) { _mm512_and_si512(a, b) }
        fn or(a, b) { _mm512_or_si512(a, b) }
        fn xor(a, b) { _mm512_xor_si512(a, b) }
        fn f32_from32(a) { _mm512_cvtepi32_ps(a) }
        fn add32(a, b) { _mm512_add_epi32(a, b) }
        fn sub32(a, b) { _mm512_sub_epi32(a, b) }
        fn mul32(a, b) { _mm512_mullo_epi32(a, b) }
        fn shl32(a; count) { _mm512_sll_epi32(a, _mm_cvtsi32_si128(count as i32)) }
        fn shr32(a; count) { _mm512_srl_epi32(a, _mm_cvtsi32_si128(count as i32)) }
        fn sar32(a; count) { _mm512_sra_epi32(a, _mm_cvtsi32_si128(count as i32)) }
        fn dot16(sum, a, b) { dot(sum, a, b) }
        fn dot8(sum, a, b) { byte_dot(sum, a, b) }
        fn add16(a, b) { _mm512_add_epi16(a, b) }
        fn shl16(a; count) { _mm512_sll_epi16(a, _mm_cvtsi32_si128(count as i32)) }
        fn sar16(a; count) { _mm512_sra_epi16(a, _mm_cvtsi32_si128(count as i32)) }
        // One shift, since only two pipes have them.
        fn shifted_top16(a, counts) { _mm512_srav_epi16(_mm512_and_si512(a, _mm512_set1_epi16(!0x7F)), _mm512_and_si512(counts, _mm512_set1_epi16(7))) }
        fn scale16(a, b) { _mm512_mulhrs_epi16(a, b) }
        fn shuffle8(a, indices) { _mm512_shuffle_epi8(a, indices) }
        fn halvings16(a) { _mm512_srlv_epi16(_mm512_set1_epi16(0x4000), a) }
    }
}
