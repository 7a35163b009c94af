//! AVX2, with or without AVX-VNNI, as two registers to a vector.

use std::arch::asm;
use std::arch::x86_64::*;

use super::{Simd, lanewise};

#[derive(Clone, Copy)]
pub struct Pair<const VNNI: bool>([__m256; 2]);
pub type Avx2 = Pair<false>;
pub type AvxVnni = Pair<true>;

#[inline(never)]
#[target_feature(enable = "avx2,fma,f16c")]
pub fn enable<T>(kernel: impl FnOnce() -> T) -> T {
    kernel()
}

#[inline(never)]
#[target_feature(enable = "avx2,fma,f16c,avxvnni")]
pub fn enable_vnni<T>(kernel: impl FnOnce() -> T) -> T {
    kernel()
}

/// In assembly, because LLVM splits the intrinsic into a multiply and an add when it tunes for no particular core.
#[inline]
#[target_feature(enable = "avx2,avxvnni")]
fn fused_dot(mut sum: __m256i, a: __m256i, b: __m256i) -> __m256i {
    // SAFETY: it only touches its registers.
    unsafe {
        asm!("{{vex}} vpdpwssd {}, {}, {}", inout(ymm_reg) sum, in(ymm_reg) a, in(ymm_reg) b,
            options(pure, nomem, nostack, preserves_flags));
    }
    sum
}

/// In assembly that is not `pure`, which keeps its place. LLVM would load far ahead, and spill sums to make room.
#[inline]
#[target_feature(enable = "avx2,avxvnni")]
fn byte_dot(mut sum: __m256i, signed: __m256i, unsigned: __m256i) -> __m256i {
    // SAFETY: it only touches its registers.
    unsafe {
        asm!("{{vex}} vpdpbusd {}, {}, {}", inout(ymm_reg) sum, in(ymm_reg) unsigned, in(ymm_reg) signed,
            options(nomem, nostack, preserves_flags));
    }
    sum
}

/// In assembly, because LLVM would gather the multiplies ahead of the adds and spill accumulators to make room.
#[inline]
#[target_feature(enable = "avx2")]
fn split_dot(mut sum: __m256i, a: __m256i, b: __m256i) -> __m256i {
    // SAFETY: it only touches its registers.
    unsafe {
        asm!("vpmaddwd {product}, {a}, {b}", "vpaddd {sum}, {sum}, {product}",
            sum = inout(ymm_reg) sum, a = in(ymm_reg) a, b = in(ymm_reg) b, product = out(ymm_reg) _,
            options(pure, nomem, nostack, preserves_flags));
    }
    sum
}

/// In assembly, because six rows leave just these two registers, and LLVM would spill sums to load `a` early.
///
/// # Safety
/// As for [`Simd::lane_dot16`].
#[inline]
#[target_feature(enable = "avx2")]
unsafe fn lane_dot<const AT: usize>([mut low, mut high]: [__m256; 2], lanes: *const u8, b: [__m256; 2]) -> [__m256; 2] {
    // SAFETY: it only touches its registers, and reads the caller's lane.
    unsafe {
        asm!(
            "vbroadcastss {a}, [{lanes} + {at}]",
            "vpmaddwd {x}, {a}, {b_low}", "vpmaddwd {a}, {a}, {b_high}",
            "vpaddd {low}, {low}, {x}", "vpaddd {high}, {high}, {a}",
            low = inout(ymm_reg) low, high = inout(ymm_reg) high, x = out(ymm_reg) _, a = out(ymm_reg) _,
            lanes = in(reg) lanes, at = const AT, b_low = in(ymm_reg) b[0], b_high = in(ymm_reg) b[1],
            options(pure, readonly, nostack, preserves_flags)
        );
    }
    [low, high]
}

/// The same for bytes.
///
/// # Safety
/// As for [`Simd::lane_pair_dot8`].
#[inline]
#[target_feature(enable = "avx2")]
unsafe fn lane_pair_dot<const AT: usize>(
    [mut low, mut high]: [__m256; 2],
    lanes: *const u8,
    b: [__m256; 2],
) -> [__m256; 2] {
    // SAFETY: it only touches its registers, and reads the caller's lane.
    unsafe {
        asm!(
            "vbroadcastss {a}, [{lanes} + {at}]",
            "vpmaddubsw {x}, {b_low}, {a}", "vpmaddubsw {a}, {b_high}, {a}",
            "vpaddw {low}, {low}, {x}", "vpaddw {high}, {high}, {a}",
            low = inout(ymm_reg) low, high = inout(ymm_reg) high, x = out(ymm_reg) _, a = out(ymm_reg) _,
            lanes = in(reg) lanes, at = const AT, b_low = in(ymm_reg) b[0], b_high = in(ymm_reg) b[1],
            options(pure, readonly, nostack, preserves_flags)
        );
    }
    [low, high]
}

/// In assembly for the same reason: four rows leave just these four registers.
///
/// # Safety
/// As for [`Simd::crossed_dot16`].
#[inline]
#[target_feature(enable = "avx2")]
unsafe fn crossed_dot<const AT: usize>(sums: [__m256; 2], lanes: *const u8, b: [[__m256; 2]; 2]) -> [__m256; 2] {
    let [mut low, mut high] = sums;
    // SAFETY: it only touches its registers, and reads the caller's two lanes.
    unsafe {
        asm!(
            "vbroadcastss {a0}, [{lanes} + {at}]", "vbroadcastss {a1}, [{lanes} + {at} + 4]",
            "vpaddw {x}, {a0}, {b1_low}", "vpaddw {y}, {a1}, {b0_low}",
            "vpaddw {a0}, {a0}, {b1_high}", "vpaddw {a1}, {a1}, {b0_high}",
            "vpmaddwd {x}, {x}, {y}", "vpmaddwd {a0}, {a0}, {a1}",
            "vpaddd {low}, {low}, {x}", "vpaddd {high}, {high}, {a0}",
            low = inout(ymm_reg) low, high = inout(ymm_reg) high, x = out(ymm_reg) _, y = out(ymm_reg) _,
            a0 = out(ymm_reg) _, a1 = out(ymm_reg) _, lanes = in(reg) lanes, at = const AT,
            b0_low = in(ymm_reg) b[0][0], b0_high = in(ymm_reg) b[0][1],
            b1_low = in(ymm_reg) b[1][0], b1_high = in(ymm_reg) b[1][1],
            options(pure, readonly, nostack, preserves_flags)
        );
    }
    [low, high]
}

#[inline]
#[target_feature(enable = "avx2")]
pub(super) fn sum_of_8(lanes: __m256) -> f32 {
    let four = _mm_add_ps(_mm256_castps256_ps128(lanes), _mm256_extractf128_ps::<1>(lanes));
    let two = _mm_add_ps(four, _mm_movehl_ps(four, four));
    _mm_cvtss_f32(_mm_add_ss(two, _mm_movehdup_ps(two)))
}

#[inline]
#[target_feature(enable = "avx2")]
pub(super) fn largest_of_8(lanes: __m256) -> f32 {
    let four = _mm_max_ps(_mm256_castps256_ps128(lanes), _mm256_extractf128_ps::<1>(lanes));
    let two = _mm_max_ps(four, _mm_movehl_ps(four, four));
    _mm_cvtss_f32(_mm_max_ss(two, _mm_movehdup_ps(two)))
}

/// AVX2 has no 16-bit variable shift. The two bytes of `0x4000 >> n` are entries `n + 1` and `n - 7` of one table, and a
/// negative index reads zero.
#[inline]
#[target_feature(enable = "avx2")]
fn halvings(counts: __m256i) -> __m256i {
    let table = _mm256_broadcastsi128_si256(_mm_setr_epi8(-128, 64, 32, 16, 8, 4, 2, 1, 0, 0, 0, 0, 0, 0, 0, 0));
    let both = _mm256_or_si256(counts, _mm256_slli_epi16::<8>(counts));
    let indices = _mm256_add_epi8(both, _mm256_set1_epi16(0x01F9));
    _mm256_shuffle_epi8(table, _mm256_min_epi8(indices, _mm256_set1_epi8(15)))
}

/// `128 >> n` for lanes from 1 to 7. Their high bytes are 0, and so read the table's first entry.
#[inline]
#[target_feature(enable = "avx2")]
fn powers_of_two(counts: __m256i) -> __m256i {
    _mm256_shuffle_epi8(_mm256_set1_epi64x(0x0102_0408_1020_4000), counts)
}

impl<const VNNI: bool> Simd for Pair<VNNI> {
    const DOTS_BYTES: bool = VNNI;
    const DOTS_BYTE_PAIRS: bool = !VNNI;
    const TILE_ROWS: usize = 6;
    const WIDE_TILE_ROWS: usize = 2;
    const PAIRED_ROWS: usize = if VNNI { 0 } else { 4 };
    const PAIRS_EVERY_ROW: bool = true;

    #[inline(always)]
    fn outlined<T>(kernel: impl FnOnce() -> T) -> T {
        // SAFETY: the type is only named where the processor has these instructions.
        unsafe { if VNNI { enable_vnni(kernel) } else { enable(kernel) } }
    }

    #[inline(always)]
    fn splat32(bits: u32) -> Self {
        // SAFETY: the type is only named where the processor has these instructions.
        Self([unsafe { _mm256_castsi256_ps(_mm256_set1_epi32(bits as i32)) }; 2])
    }

    #[inline(always)]
    unsafe fn load(from: *const u8) -> Self {
        // SAFETY: the caller's.
        Self(unsafe { [_mm256_loadu_ps(from.cast()), _mm256_loadu_ps(from.add(32).cast())] })
    }

    #[inline(always)]
    unsafe fn load_bf16(from: *const u8) -> Self {
        // SAFETY: the caller's.
        unsafe {
            let low = _mm256_cvtepu16_epi32(_mm_loadu_si128(from.cast()));
            let high = _mm256_cvtepu16_epi32(_mm_loadu_si128(from.add(16).cast()));
            Self([_mm256_castsi256_ps(low), _mm256_castsi256_ps(high)]).shl32(16)
        }
    }

    #[inline(always)]
    unsafe fn load_f16(from: *const u8) -> Self {
        // SAFETY: the caller's.
        Self(unsafe {
            [_mm256_cvtph_ps(_mm_loadu_si128(from.cast())), _mm256_cvtph_ps(_mm_loadu_si128(from.add(16).cast()))]
        })
    }

    #[inline(always)]
    unsafe fn store(self, to: *mut u8) {
        // SAFETY: the caller's.
        unsafe {
            _mm256_storeu_ps(to.cast(), self.0[0]);
            _mm256_storeu_ps(to.add(32).cast(), self.0[1]);
        }
    }

    #[inline(always)]
    fn round16(self, next: Self) -> Self {
        let mut rounded = self.0;
        for (rounded, [low, high]) in rounded.iter_mut().zip([self.0, next.0]) {
            // SAFETY: as in `splat32`.
            *rounded = unsafe {
                let interleaved = _mm256_packs_epi32(_mm256_cvtps_epi32(low), _mm256_cvtps_epi32(high));
                _mm256_castsi256_ps(_mm256_permute4x64_epi64::<0b11_01_10_00>(interleaved))
            };
        }
        Self(rounded)
    }

    #[inline(always)]
    fn sum(self) -> f32 {
        // SAFETY: as in `splat32`.
        unsafe { sum_of_8(_mm256_add_ps(self.0[0], self.0[1])) }
    }

    #[inline(always)]
    fn largest(self) -> f32 {
        // SAFETY: as in `splat32`.
        unsafe { largest_of_8(_mm256_max_ps(self.0[0], self.0[1])) }
    }

    #[inline(always)]
    unsafe fn lane_dot16<const AT: usize>(self, lanes: *const u8, b: Self) -> Self {
        // SAFETY: as in `splat32`, and the caller's.
        unsafe {
            if VNNI {
                self.dot16(Self::splat32(lanes.add(AT).cast::<u32>().read()), b)
            } else {
                Self(lane_dot::<AT>(self.0, lanes, b.0))
            }
        }
    }

    #[inline(always)]
    unsafe fn crossed_dot16<const AT: usize>(self, lanes: *const u8, b: [Self; 2]) -> Self {
        // SAFETY: as in `splat32`, and the caller's.
        Self(unsafe { crossed_dot::<AT>(self.0, lanes, [b[0].0, b[1].0]) })
    }

    #[inline(always)]
    unsafe fn lane_pair_dot8<const AT: usize>(self, lanes: *const u8, unsigned: Self) -> Self {
        // SAFETY: as in `splat32`, and the caller's.
        Self(unsafe { lane_pair_dot::<AT>(self.0, lanes, unsigned.0) })
    }

    lanewise! { [0 1]
        fn add(a, b) { _mm256_add_ps(a, b) }
        fn sub(a, b) { _mm256_sub_ps(a, b) }
        fn mul(a, b) { _mm256_mul_ps(a, b) }
        fn div(a, b) { _mm256_div_ps(a, b) }
        fn fma(a, b, c) { _mm256_fmadd_ps(a, b, c) }
        fn max(a, b) { _mm256_max_ps(a, b) }
        fn min(a, b) { _mm256_min_ps(a, b) }
        fn and(a, b) { _mm256_and_si256(a, b) }
        fn or(a, b) { _mm256_or_si256(a, b) }
        fn xor(a, b) { _mm256_xor_si256(a, b) }
        fn f32_from32(a) { _mm256_cvtepi32_ps(a) }
        fn add32(a, b) { _mm256_add_epi32(a, b) }
        fn sub32(a, b) { _mm256_sub_epi32(a, b) }
        fn mul32(a, b) { _mm256_mullo_epi32(a, b) }
        fn shl32(a; count) { _mm256_sll_epi32(a, _mm_cvtsi32_si128(count as i32)) }
        fn shr32(a; count) { _mm256_srl_epi32(a, _mm_cvtsi32_si128(count as i32)) }
        fn sar32(a; count) { _mm256_sra_epi32(a, _mm_cvtsi32_si128(count as i32)) }
        fn dot16(sum, a, b) { if VNNI { fused_dot(sum, a, b) } else { split_dot(sum, a, b) } }
        fn dot8(sum, a, b) { if VNNI { byte_dot(sum, a, b) } else { unreachable!("it takes VNNI") } }
        fn pair_dot8(a, b) { _mm256_maddubs_epi16(a, b) }
        fn mul_add16(a, b) { _mm256_madd_epi16(a, b) }
        fn add16(a, b) { _mm256_add_epi16(a, b) }
        fn shl16(a; count) { _mm256_sll_epi16(a, _mm_cvtsi32_si128(count as i32)) }
        fn sar16(a; count) { _mm256_sra_epi16(a, _mm_cvtsi32_si128(count as i32)) }
        fn shifted_top16(a, counts) { _mm256_mullo_epi16(_mm256_srai_epi16::<7>(a), powers_of_two(_mm256_and_si256(counts, _mm256_set1_epi16(7)))) }
        fn scale16(a, b) { _mm256_mulhrs_epi16(a, b) }
        fn shuffle8(a, indices) { _mm256_shuffle_epi8(a, indices) }
        fn halvings16(a) { halvings(a) }
    }
}
