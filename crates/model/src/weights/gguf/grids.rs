//! GGUF's IQ1, IQ2 and IQ3 types, whose blocks pick runs of four or eight values from a fixed grid.
//!
//! No type has more than 16 signed levels, so each becomes a table.

use half::f16;
use tokenmill_backend::{Encoding, RowBlock};

/// The grids of ggml (MIT licence, copyright the ggml authors), in the order of the constants below.
///
/// A point is a little-endian `u16`, with the rank of each value's level in two or three bits, the first lowest.
static POINTS: &[u8; 2 * 4608] = include_bytes!("grids.bin");

struct Grid {
    first_point: usize,
    /// The values in a point.
    len: usize,
}

const IQ2_XXS: Grid = Grid { first_point: 0, len: 8 };
const IQ2_XS: Grid = Grid { first_point: 256, len: 8 };
const IQ2_S: Grid = Grid { first_point: 768, len: 8 };
const IQ3_XXS: Grid = Grid { first_point: 1792, len: 4 };
const IQ3_S: Grid = Grid { first_point: 2048, len: 4 };
const IQ1: Grid = Grid { first_point: 2560, len: 8 };

/// In eighths: -1, 0 and 1 with an eighth added, and from code 8 on with an eighth taken away.
const IQ1_LEVELS: &[i8; 16] = &[-7, 1, 9, 0, 0, 0, 0, 0, -9, -1, 7, 0, 0, 0, 0, 0];
const IQ2_LEVELS: &[i8; 16] = &[8, 25, 43, 0, 0, 0, 0, 0, -8, -25, -43, 0, 0, 0, 0, 0];
const IQ3_XXS_LEVELS: &[i8; 16] = &[4, 12, 20, 28, 36, 44, 52, 62, -4, -12, -20, -28, -36, -44, -52, -62];
const IQ3_S_LEVELS: &[i8; 16] = &[1, 3, 5, 7, 9, 11, 13, 15, -1, -3, -5, -7, -9, -11, -13, -15];

impl Grid {
    /// Appends a point's codes. Each bit of `signs`, from the lowest up, becomes bit 3 of one.
    fn push(&self, index: usize, signs: u8, out: &mut RowBlock) {
        let point = u16_at(POINTS, self.first_point + index);
        let bits = if self.len == 8 { 2 } else { 3 };
        let rank = |at: usize| (point >> (at * bits)) as u8 & ((1 << bits) - 1);
        out.bytes.extend((0..self.len).map(|at| rank(at) | (signs >> at & 1) << 3));
    }

    /// Appends two points of four values, which share a byte of signs.
    fn push_pair(&self, indices: [usize; 2], signs: u8, out: &mut RowBlock) {
        self.push(indices[0], signs, out);
        self.push(indices[1], signs >> 4, out);
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum GridKind {
    Iq1S,
    Iq1M,
    Iq2Xxs,
    Iq2Xs,
    Iq2S,
    Iq3Xxs,
    Iq3S,
}

impl GridKind {
    /// A block has 256 values.
    pub fn block_bytes(self) -> usize {
        match self {
            Self::Iq1S => 50,
            Self::Iq1M => 56,
            Self::Iq2Xxs => 66,
            Self::Iq2Xs => 74,
            Self::Iq2S => 82,
            Self::Iq3Xxs => 98,
            Self::Iq3S => 110,
        }
    }

    pub fn encoding(self) -> Encoding {
        let (levels, group) = match self {
            Self::Iq1S => (IQ1_LEVELS, 32),
            Self::Iq1M => (IQ1_LEVELS, 16),
            Self::Iq2Xxs => (IQ2_LEVELS, 32),
            Self::Iq2Xs | Self::Iq2S => (IQ2_LEVELS, 16),
            Self::Iq3Xxs => (IQ3_XXS_LEVELS, 32),
            Self::Iq3S => (IQ3_S_LEVELS, 32),
        };
        Encoding::Table { levels, group }
    }

    /// Appends a block's values to `out`.
    pub fn decode(self, block: &[u8], out: &mut RowBlock) {
        // Every block but IQ1_M's starts with its factor.
        let factor = f16::from_bits(u16_at(block, 0)).to_f32();
        let rest = &block[2..];
        match self {
            Self::Iq1S => iq1_s(factor / 8.0, rest, out),
            Self::Iq1M => iq1_m(block, out),
            Self::Iq2Xxs => iq2_xxs(factor / 8.0, rest, out),
            Self::Iq2Xs => iq2_xs(factor / 8.0, rest, out),
            Self::Iq2S => iq2_s(factor / 8.0, rest, out),
            Self::Iq3Xxs => iq3_xxs(factor / 4.0, rest, out),
            Self::Iq3S => iq3_s(factor, rest, out),
        }
    }
}

fn u16_at(bytes: &[u8], index: usize) -> u16 {
    u16::from_le_bytes(bytes.as_chunks().0[index])
}

fn u32_at(bytes: &[u8], index: usize) -> u32 {
    u32::from_le_bytes(bytes.as_chunks().0[index])
}

fn nibbles(bytes: &[u8]) -> impl Iterator<Item = u8> {
    bytes.iter().flat_map(|byte| [byte & 15, byte >> 4])
}

/// A group's scale is an odd multiple of its block's factor.
fn scale(factor: f32, stored: u8) -> f32 {
    factor * f32::from(2 * stored + 1)
}

/// Completes the low seven `bits` with the sign that makes the number of negative values even.
fn even_signs(bits: u32) -> u8 {
    let seven = bits as u8 & 0x7F;
    seven | (seven.count_ones() as u8 & 1) << 7
}

/// The low bytes of 32 indices. Then 16 bits for each four: their top three bits, a scale, and the sign of the eighth.
fn iq1_s(factor: f32, block: &[u8], out: &mut RowBlock) {
    for (group, lows) in block[..32].chunks_exact(4).enumerate() {
        let word = u16_at(&block[32..], group);
        out.scales.push(scale(factor, (word >> 12) as u8 & 7));
        let signs = if word >> 15 == 0 { 0 } else { 0xFF };
        for (run, &low) in lows.iter().enumerate() {
            IQ1.push(usize::from(word >> (3 * run) & 7) << 8 | usize::from(low), signs, out);
        }
    }
}

/// The low bytes of 32 indices, and a nibble for each with its top three bits and the sign of the eighth.
/// Then four words of 16 bits, each with four 3-bit scales below a nibble of the factor.
fn iq1_m(block: &[u8], out: &mut RowBlock) {
    let words = [0, 1, 2, 3].map(|index| u16_at(&block[48..], index));
    let factor = f16::from_bits(words.iter().rfold(0, |bits, word| bits << 4 | word >> 12)).to_f32() / 8.0;
    out.scales.extend((0..16).map(|group| scale(factor, (words[group / 4] >> (group % 4 * 3)) as u8 & 7)));
    for (&low, high) in block.iter().zip(nibbles(&block[32..48])) {
        IQ1.push(usize::from(high & 7) << 8 | usize::from(low), if high < 8 { 0 } else { 0xFF }, out);
    }
}

/// For each 32 values: four indices, and a word with seven signs for each below a scale.
fn iq2_xxs(factor: f32, block: &[u8], out: &mut RowBlock) {
    for group in block.chunks_exact(8) {
        let word = u32_at(group, 1);
        out.scales.push(scale(factor, (word >> 28) as u8));
        for (run, &index) in group[..4].iter().enumerate() {
            IQ2_XXS.push(index.into(), even_signs(word >> (7 * run)), out);
        }
    }
}

/// 32 words of 16 bits, each with seven signs above an index, and 16 scales.
fn iq2_xs(factor: f32, block: &[u8], out: &mut RowBlock) {
    out.scales.extend(nibbles(&block[64..]).map(|stored| scale(factor, stored)));
    for word in (0..32).map(|run| u16_at(block, run)) {
        IQ2_XS.push(usize::from(word & 511), even_signs(u32::from(word >> 9)), out);
    }
}

/// The low bytes of 32 indices, a byte of signs for each, their top two bits, and 16 scales.
fn iq2_s(factor: f32, block: &[u8], out: &mut RowBlock) {
    out.scales.extend(nibbles(&block[72..]).map(|stored| scale(factor, stored)));
    for run in 0..32 {
        let high = block[64 + run / 4] >> (run % 4 * 2) & 3;
        IQ2_S.push(usize::from(high) << 8 | usize::from(block[run]), block[32 + run], out);
    }
}

/// 64 indices. Then a word for each eight, with seven signs for each pair below a scale.
fn iq3_xxs(factor: f32, block: &[u8], out: &mut RowBlock) {
    for (group, indices) in block[..64].chunks_exact(8).enumerate() {
        let word = u32_at(&block[64..], group);
        out.scales.push(scale(factor, (word >> 28) as u8));
        for (run, pair) in indices.as_chunks::<2>().0.iter().enumerate() {
            IQ3_XXS.push_pair(pair.map(usize::from), even_signs(word >> (7 * run)), out);
        }
    }
}

/// The low bytes of 64 indices, their top bits, a byte of signs for each pair, and eight scales.
fn iq3_s(factor: f32, block: &[u8], out: &mut RowBlock) {
    out.scales.extend(nibbles(&block[104..]).map(|stored| scale(factor, stored)));
    let index = |at: usize| usize::from(block[64 + at / 8] >> (at % 8) & 1) << 8 | usize::from(block[at]);
    for (run, &signs) in block[72..104].iter().enumerate() {
        IQ3_S.push_pair([index(2 * run), index(2 * run + 1)], signs, out);
    }
}
