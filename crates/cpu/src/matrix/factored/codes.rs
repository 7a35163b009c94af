//! The layout of unsigned codes.
//!
//! A word of four-bit codes has one quad in its low nibbles and the next in its high ones. Five-bit codes add a word with
//! a bit for each quad. Six-bit codes have a quad in each of three words, and the fourth in their top two bits.

use super::kernel::Factors;
use super::{QUADS, bits};
use crate::matrix::WORD_BYTES;
use crate::matrix::compact::{Code, Compact, UNIT};
use crate::product::each_row;
use crate::simd::{Simd, VECTOR_BYTES};

/// `codes` are signed, or a table's.
#[inline(always)]
pub fn pack_unit(code: Code, codes: &[u8; UNIT], words: &mut [u32]) {
    let (centre, mask) = (if code == Code::Table { 0 } else { 1 << (code.bits() - 1) }, (1 << code.bits()) - 1);
    let quads: [u32; QUADS] = std::array::from_fn(|quad| {
        u32::from_le_bytes([0, 2, 1, 3].map(|input| codes[4 * quad + input].wrapping_add(centre) & mask))
    });
    if code == Code::Int6 {
        for (word, to) in words.iter_mut().enumerate() {
            let quads = &quads[word / 3 * 4..];
            *to = quads[word % 3] | quads[3] << (6 - 2 * (word % 3)) & 0xC0C0_C0C0;
        }
        return;
    }
    for (word, [low, high]) in words.iter_mut().zip(quads.as_chunks().0) {
        *word = low & 0x0F0F_0F0F | (high & 0x0F0F_0F0F) << 4;
    }
    if code == Code::Int5 {
        words[4] = (0..QUADS).fold(0, |word, quad| word | (quads[quad] >> 4 & 0x0101_0101) << quad);
    }
}

/// A table's levels as unsigned codes.
#[inline(always)]
pub(super) fn levels<S: Simd>(form: Compact) -> S {
    S::splat128(form.levels.map(|level| (level ^ 0x80) >> 3))
}

/// One quad's codes, a byte each. Those of [`Code::Int8`] are already that.
///
/// # Safety
/// `unit` must be a vector of the first word of a unit, and `quad` below [`QUADS`].
#[inline(always)]
pub(super) unsafe fn quad<S: Simd, const CODE: u8>(unit: *const u8, quad: usize, levels: S) -> S {
    macro_rules! word {
        ($index:expr) => {
            // SAFETY: the caller's.
            unsafe { S::load(unit.add($index * WORD_BYTES)) }
        };
    }
    if const { CODE == Code::Int8 as u8 } {
        return word!(quad);
    }
    if const { CODE == Code::Int6 as u8 } {
        // Masks choose, since an outlier's quad would mispredict a branch.
        let (first, is_fourth) = (quad / 4 * 3, u16::from(quad % 4 == 3));
        let own = word!(first + quad % 4 % 3).shr32(6 * u32::from(is_fourth));
        let middle = word!(first + 1).shr32(4).and(S::splat16(0x0C0C * is_fourth));
        let top = word!(first + 2).shr32(2).and(S::splat16(0x3030 * is_fourth));
        return own.and(S::splat16(0x3F3F - 0x3C3C * is_fourth)).or(middle).or(top);
    }
    let nibbles = word!(quad / 2).shr32(quad as u32 % 2 * 4).and(S::splat16(0x0F0F));
    if const { CODE == Code::Int5 as u8 } {
        let fifths = word!(4).shl32(4u32.saturating_sub(quad as u32)).shr32((quad as u32).saturating_sub(4));
        return nibbles.or(fifths.and(S::splat16(0x1010)));
    }
    if const { CODE == Code::Table as u8 } { levels.shuffle8(nibbles) } else { nibbles }
}

/// Writes a group's codes in the layout of [`Code::Int8`].
///
/// # Safety
/// `group` must be a packed group of `inputs`, and `to` must have a byte for each weight.
#[inline(always)]
pub unsafe fn unpack<S: Simd>(form: Compact, group: *const u8, inputs: usize, to: *mut u8) {
    let (codes, levels) = (group.wrapping_add(form.head_bytes(inputs)), levels::<S>(form));
    macro_rules! unpack {
        ($code:ident) => {
            for unit in 0..inputs / UNIT {
                for v in 0..2 {
                    let from = codes.wrapping_add(unit * Code::$code.bits() * WORD_BYTES + v * VECTOR_BYTES);
                    each_row!(QUAD < QUADS => {
                        let to = to.wrapping_add((unit * QUADS + QUAD) * WORD_BYTES + v * VECTOR_BYTES);
                        // SAFETY: the caller's.
                        unsafe { quad::<S, { Code::$code as u8 }>(from, QUAD, levels).store(to) }
                    });
                }
            }
        };
    }
    S::outlined(
        #[inline(always)]
        move || match form.code {
            Code::Int4 => unpack!(Int4),
            Code::Int5 => unpack!(Int5),
            Code::Int6 => unpack!(Int6),
            _ => unpack!(Table),
        },
    );
}

/// Writes a group's values in the plain int16 form.
///
/// # Safety
/// `group` must be a packed group of `inputs`, and `to` must have room for its values.
#[inline(always)]
pub unsafe fn widen<S: Simd>(form: Compact, group: *const u8, inputs: usize, to: *mut u8) {
    let mut factors = Factors::new(form, inputs);
    // SAFETY: the caller's. The bytes take the second half of the room, and each is read before it is overwritten.
    unsafe {
        let bytes = to.add(inputs / 4 * WORD_BYTES);
        unpack::<S>(form, group, inputs, bytes);
        factors.load::<S>(group, group);
        for quad in 0..inputs / 4 {
            for v in 0..2 {
                let span = factors.span_of(quad);
                let multiplier: S = factors.multiplier(span, v);
                let drop = if form.offsets {
                    let drops: S = factors.drops(span / 2, v);
                    let drop = if span.is_multiple_of(2) { drops.and(S::splat32(0xFFFF)) } else { drops.shr32(16) };
                    drop.or(drop.shl32(16))
                } else {
                    multiplier.shl16(bits(form.code) - 1)
                };
                let lowest = drop.xor(S::splat16(0xFFFF)).add16(S::splat16(1));
                let codes = S::load(bytes.add(quad * WORD_BYTES + v * VECTOR_BYTES));
                for (step, byte) in [multiplier.and(S::splat16(0x00FF)), multiplier.shl16(8)].into_iter().enumerate() {
                    codes
                        .pair_dot8(byte)
                        .add16(lowest)
                        .store(to.add((2 * quad + step) * WORD_BYTES + v * VECTOR_BYTES));
                }
            }
        }
    }
}
