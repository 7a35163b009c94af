//! How codes and factors lie in a packed group.
//!
//! Codes come in units of 32 inputs, which take one word per bit of the code. A word's halves hold even and odd inputs,
//! earliest in the top bits. Five-bit codes keep their top four bits in the first four words. For six-bit codes, see
//! [`pack_six_bits`].

use super::{Code, MIN_SPAN, UNIT};
use crate::fp8;
use crate::matrix::WORD_BYTES;
use crate::memory::Line;
use crate::simd::{LANES, Simd, VECTOR_BYTES};

/// Reads a group's factors in turn.
pub struct Factors {
    words: *const u8,
    /// Where the next one lies among an output's own bytes.
    at: usize,
    is_byte: bool,
}

impl Factors {
    #[inline(always)]
    pub fn new(group: *const u8, is_byte: bool) -> Self {
        Self { words: group.wrapping_add(WORD_BYTES), at: 0, is_byte }
    }

    /// The next factor of each output, in both halves of its lane.
    ///
    /// # Safety
    /// The group must have another.
    #[inline(always)]
    pub unsafe fn next<S: Simd>(&mut self) -> [S; 2] {
        /// For each byte of a word: the shuffle that takes it and the byte below it to both halves.
        static PICKS: [Line; 4] = {
            let mut picks = [Line([0.0; LANES]); 4];
            let mut index = 0;
            while index < 4 * LANES {
                let (byte, lane) = (index / LANES, index % LANES);
                let half = (byte << 8 | byte.saturating_sub(1)) + lane % 4 * 0x0404;
                picks[byte].0[lane] = f32::from_bits(half as u32 * 0x1_0001);
                index += 1;
            }
            picks
        };
        let top_byte = self.at + usize::from(!self.is_byte);
        self.at = top_byte + 1;
        let word = self.words.wrapping_add(top_byte / 4 * WORD_BYTES);
        let shift = 8 * u32::from(self.is_byte);
        let pick = S::read(&PICKS[top_byte % 4].0);
        // SAFETY: the caller's.
        unsafe {
            [S::load(word).shuffle8(pick).sar16(shift), S::load(word.add(VECTOR_BYTES)).shuffle8(pick).sar16(shift)]
        }
    }
}

/// Packs `BITS` bits of each code, from bit `low` up.
#[inline(always)]
pub fn pack_plane<const BITS: usize>(codes: &[u8; UNIT], low: usize, words: &mut [u32]) {
    for (word, codes) in words[..BITS].iter_mut().zip(codes.chunks_exact(UNIT / BITS)) {
        *word = codes.chunks_exact(2).fold(0, |word, pair| {
            let both = (u32::from(pair[0]) | u32::from(pair[1]) << 16) >> low;
            word << BITS | both & (((1 << BITS) - 1) * 0x1_0001)
        });
    }
}

/// A word holds two steps, the even one in the low byte of each half.
#[inline(always)]
pub fn pack_bytes<S: Simd>(codes: &[u8; UNIT], words: &mut [u32]) {
    for (word, &[a, b, c, d]) in words.iter_mut().zip(codes.as_chunks().0) {
        *word = u32::from_le_bytes([a, c, b, d].map(|code| code ^ S::BYTE_BIAS));
    }
}

/// One step's values, from [`pack_bytes`].
///
/// # Safety
/// `codes` must be a vector of the first word of a part that has this step.
#[inline(always)]
pub unsafe fn widen_bytes<S: Simd>(codes: *const u8, step: usize) -> S {
    // SAFETY: the caller's.
    let word = unsafe { S::load(codes.add(step / 2 * WORD_BYTES)) };
    let signed = word.xor(S::splat16(u16::from_ne_bytes([S::BYTE_BIAS; 2])));
    (if step.is_multiple_of(2) { signed.shl16(8) } else { signed }).sar16(8)
}

/// Three words hold eight steps. Each half of a word has one code in its top six bits and one in its low six.
/// The four bits between are the top bits of the seventh step, those of the eighth, and the low bits of both.
#[inline(always)]
pub fn pack_six_bits(codes: &[u8; UNIT], words: &mut [u32]) {
    for (words, codes) in words.as_chunks_mut::<3>().0.iter_mut().zip(codes.as_chunks::<MIN_SPAN>().0) {
        let step = |step: usize| (u32::from(codes[2 * step]) | u32::from(codes[2 * step + 1]) << 16) & 0x003F_003F;
        let low_bits = (step(6) & 0x0003_0003) << 2 | step(7) & 0x0003_0003;
        for (word, middle) in [step(6) >> 2, step(7) >> 2, low_bits].into_iter().enumerate() {
            words[word] = step(2 * word) << 10 | (middle & 0x000F_000F) << 6 | step(2 * word + 1);
        }
    }
}

/// The codes of one of the eight steps in a `part` of a group, as fractions of 32,768.
///
/// # Safety
/// `codes` must be a vector of the first word of a group's codes, which must have this part.
#[inline(always)]
pub unsafe fn top_aligned<S: Simd, const CODE: u8, const STEP: usize>(codes: *const u8, part: usize, levels: S) -> S {
    let bits = const { Code::ALL[CODE as usize].bits() };
    macro_rules! word {
        ($index:expr) => {
            // SAFETY: the caller's.
            unsafe { S::load(codes.add($index * WORD_BYTES)) }
        };
    }
    if const { CODE == Code::Int6 as u8 } {
        return if const { STEP >= 6 } {
            let top = word!(3 * part + STEP % 2).shl16(6).and(S::splat16(0xF000));
            top.or(word!(3 * part + 2).shl16(2 + 2 * (STEP % 2) as u32).and(S::splat16(0x0C00)))
        } else if const { STEP.is_multiple_of(2) } {
            word!(3 * part + STEP / 2).and(S::splat16(0xFC00))
        } else {
            word!(3 * part + STEP / 2).shl16(10)
        };
    }
    if const { CODE == Code::Table as u8 } {
        // A lookup serves two steps, one in each byte.
        let word = word!(2 * part + STEP / 4);
        let nibbles = if const { STEP.is_multiple_of(2) } { word.shr32(4) } else { word };
        let both = levels.shuffle8(nibbles.and(S::splat16(0x0F0F)));
        return if const { STEP % 4 < 2 } { both.and(S::splat16(0xFF00)) } else { both.shl16(8) };
    }
    let plane = if bits == 8 { 8 } else { 4 };
    let first = if bits == 5 { part / 2 * 5 + part % 2 * 2 } else { part * plane / 2 };
    let place = STEP * plane % 16;
    let shifted = word!(first + STEP * plane / 16).shl16(place as u32);
    if const { CODE == Code::Fp8 as u8 } {
        return fp8::widen(shifted);
    }
    let top = if place + plane == 16 { shifted } else { shifted.and(S::splat16(!(0xFFFF >> plane))) };
    if const { CODE != Code::Int5 as u8 } {
        return top;
    }
    let fifths = word!(part / 2 * 5 + 4).shl16(8 * (part % 2) as u32);
    let moved = if const { STEP < 4 } { fifths.sar16(4 - STEP as u32 % 4) } else { fifths.shl16(STEP as u32 % 4) };
    top.or(moved.and(S::splat16(0x0800)))
}
