//! GGUF's block formats, as codes with a scale and perhaps an offset for each group.

use anyhow::{Result, bail};
use half::f16;
use tokenmill_backend::{Encoding, Float, RowBlock, decode_e8m0, decode_fp8};

use super::grids::GridKind;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    Dense(Float),
    /// Blocks of 32 codes of 4 or 5 bits, centred or with a minimum: Q4_0, Q4_1, Q5_0 and Q5_1.
    Small {
        bits: u8,
        minimum: bool,
    },
    Q8,
    /// Blocks of 256 codes of 4 or 5 bits, with a 6-bit scale and minimum for each 32: Q4_K and Q5_K.
    Large {
        bits: u8,
    },
    Q6K,
    Q2K,
    Q3K,
    Iq4Nl,
    Iq4Xs,
    Mxfp4,
    Nvfp4,
    Grid(GridKind),
}

/// Levels that lie closer together near zero, as weights do.
const IQ4_LEVELS: &[i8; 16] = &[-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113];

impl Kind {
    pub fn from_id(id: u32) -> Result<Self> {
        Ok(match id {
            0 => Self::Dense(Float::F32),
            1 => Self::Dense(Float::F16),
            30 => Self::Dense(Float::Bf16),
            2 | 3 => Self::Small { bits: 4, minimum: id == 3 },
            6 | 7 => Self::Small { bits: 5, minimum: id == 7 },
            8 => Self::Q8,
            12 => Self::Large { bits: 4 },
            13 => Self::Large { bits: 5 },
            14 => Self::Q6K,
            10 => Self::Q2K,
            11 => Self::Q3K,
            16 => Self::Grid(GridKind::Iq2Xxs),
            17 => Self::Grid(GridKind::Iq2Xs),
            18 => Self::Grid(GridKind::Iq3Xxs),
            19 => Self::Grid(GridKind::Iq1S),
            20 => Self::Iq4Nl,
            21 => Self::Grid(GridKind::Iq3S),
            22 => Self::Grid(GridKind::Iq2S),
            23 => Self::Iq4Xs,
            29 => Self::Grid(GridKind::Iq1M),
            39 => Self::Mxfp4,
            40 => Self::Nvfp4,
            _ => bail!(
                "the type {id} is not supported; F32, F16, BF16, Q8_0, Q4_0, Q4_1, Q5_0, Q5_1, Q2_K to Q6_K, ggml's IQ \
                 types, MXFP4 and NVFP4 are"
            ),
        })
    }

    /// The values and the bytes of a block.
    pub fn block(self) -> (usize, usize) {
        match self {
            Self::Dense(float) => (1, float.bytes()),
            Self::Small { bits, minimum } => (32, 2 + 2 * usize::from(minimum) + 4 * usize::from(bits)),
            Self::Q8 => (32, 34),
            Self::Large { bits } => (256, 16 + 32 * usize::from(bits)),
            Self::Q6K => (256, 210),
            Self::Q2K => (256, 84),
            Self::Q3K => (256, 110),
            Self::Iq4Nl => (32, 18),
            Self::Iq4Xs => (256, 136),
            Self::Mxfp4 => (32, 17),
            Self::Nvfp4 => (64, 36),
            Self::Grid(kind) => (256, kind.block_bytes()),
        }
    }

    pub fn encoding(self) -> Encoding {
        match self {
            Self::Dense(float) => Encoding::Dense(float),
            Self::Small { bits, minimum } => Encoding::Int { bits, group: 32, offsets: minimum || bits == 5 },
            Self::Q8 => Encoding::Int { bits: 8, group: 32, offsets: false },
            Self::Large { bits } => Encoding::Int { bits, group: 32, offsets: true },
            Self::Q6K => Encoding::Int { bits: 6, group: 16, offsets: false },
            // No back end packs fewer bits than four, and codes that fill them lose least to its rounding.
            Self::Q2K => Encoding::Int { bits: 4, group: 16, offsets: true },
            Self::Q3K => Encoding::Int { bits: 4, group: 16, offsets: false },
            Self::Iq4Nl | Self::Iq4Xs => Encoding::Table { levels: IQ4_LEVELS, group: 32 },
            Self::Mxfp4 => Encoding::Table { levels: Encoding::FP4_LEVELS, group: 32 },
            Self::Nvfp4 => Encoding::Table { levels: Encoding::FP4_LEVELS, group: 16 },
            Self::Grid(kind) => kind.encoding(),
        }
    }

    /// Appends the values of whole blocks to `out`.
    pub fn decode(self, bytes: &[u8], out: &mut RowBlock) {
        let blocks = bytes.chunks_exact(self.block().1);
        match self {
            Self::Dense(_) => out.bytes.extend_from_slice(bytes),
            Self::Small { bits, minimum } => blocks.for_each(|block| small(block, bits, minimum, out)),
            Self::Large { bits } => blocks.for_each(|block| large(block, bits, out)),
            Self::Q6K => blocks.for_each(|block| six_bit(block, out)),
            Self::Q2K => blocks.for_each(|block| two_bit(block, out)),
            Self::Q3K => blocks.for_each(|block| three_bit(block, out)),
            Self::Iq4Nl => blocks.for_each(|block| table_group(half_at(block, 0), &block[2..], out)),
            Self::Iq4Xs => blocks.for_each(|block| iq4_xs(block, out)),
            Self::Mxfp4 => blocks.for_each(|block| table_group(decode_e8m0(block[0]) / 2.0, &block[1..], out)),
            Self::Nvfp4 => blocks.for_each(|block| nvfp4(block, out)),
            Self::Grid(kind) => blocks.for_each(|block| kind.decode(block, out)),
            Self::Q8 => blocks.for_each(|block| {
                out.scales.push(half_at(block, 0));
                out.bytes.extend_from_slice(&block[2..]);
            }),
        }
    }
}

fn half_at(block: &[u8], at: usize) -> f32 {
    f16::from_le_bytes([block[at], block[at + 1]]).to_f32()
}

/// A scale, perhaps a minimum, perhaps a word of fifth bits, and bytes that hold codes `i` and `i + 16`.
fn small(block: &[u8], bits: u8, minimum: bool, out: &mut RowBlock) {
    let (head, nibbles) = block.split_at(block.len() - 16);
    let fifths = head.last_chunk().filter(|_| bits == 5).map_or(0, |&word| u32::from_le_bytes(word));
    let scale = half_at(head, 0);
    let middle = 1 << (bits - 1);
    out.scales.push(scale);
    out.offsets.push(if minimum { half_at(head, 2) + f32::from(middle) * scale } else { 0.0 });
    for half in 0..2 {
        let code = |(i, byte): (usize, &u8)| byte >> (4 * half) & 15 | ((fifths >> (16 * half + i)) as u8 & 1) << 4;
        out.bytes.extend(nibbles.iter().enumerate().map(|pair| code(pair).wrapping_sub(middle)));
    }
}

/// Two factors, twelve bytes of 6-bit scales and minimums, perhaps 32 bytes of fifth bits, and runs of 32 bytes that
/// each hold two groups.
fn large(block: &[u8], bits: u8, out: &mut RowBlock) {
    let packed = &block[4..16];
    let nibbles = &block[block.len() - 128..];
    let fifths = if bits == 5 { &block[16..48] } else { &[0; 32] };
    let middle = 1 << (bits - 1);
    for group in 0..8 {
        let (scale, minimum) = match group {
            ..4 => (packed[group] & 63, packed[group + 4] & 63),
            _ => (
                packed[group + 4] & 15 | (packed[group - 4] >> 6) << 4,
                packed[group + 4] >> 4 | (packed[group] >> 6) << 4,
            ),
        };
        let scale = half_at(block, 0) * f32::from(scale);
        out.scales.push(scale);
        out.offsets.push(f32::from(middle) * scale - half_at(block, 2) * f32::from(minimum));
        let code =
            |(low, high): (&u8, &u8)| (low >> (4 * (group % 2)) & 15 | (high >> group & 1) << 4).wrapping_sub(middle);
        out.bytes.extend(nibbles[group / 2 * 32..][..32].iter().zip(fifths).map(code));
    }
}

/// 128 bytes of low nibbles, 64 of high pairs of bits, a signed scale for each 16 codes, and a factor.
fn six_bit(block: &[u8], out: &mut RowBlock) {
    out.scales.extend(block[192..208].iter().map(|&scale| half_at(block, 208) * f32::from(scale as i8)));
    for (half, quarter) in (0..8).map(|run| (run / 4, run % 4)) {
        let lows = &block[64 * half + 32 * (quarter % 2)..][..32];
        let highs = &block[128 + 32 * half..][..32];
        let code = |(low, high): (&u8, &u8)| low >> (4 * (quarter / 2)) & 15 | (high >> (2 * quarter) & 3) << 4;
        out.bytes.extend(lows.iter().zip(highs).map(|pair| code(pair).wrapping_sub(32)));
    }
}

/// The two bits of each code of a `group` of 16. A run of 32 bytes holds 128 codes, in four planes.
fn bit_pairs(codes: &[u8], group: usize) -> impl Iterator<Item = u8> {
    codes[group / 8 * 32 + group % 2 * 16..][..16].iter().map(move |byte| byte >> (group / 2 % 4 * 2) & 3)
}

/// A byte with a 4-bit scale and minimum for each 16 codes, 64 bytes of codes, and two factors.
fn two_bit(block: &[u8], out: &mut RowBlock) {
    for (group, packed) in block[..16].iter().enumerate() {
        let scale = half_at(block, 80) * f32::from(packed & 15);
        out.scales.push(scale / 4.0);
        out.offsets.push(1.5 * scale - half_at(block, 82) * f32::from(packed >> 4));
        out.bytes.extend(bit_pairs(&block[16..], group).map(|code| (4 * code).wrapping_sub(6)));
    }
}

/// 32 bytes of third bits, 64 of the low two, twelve bytes of 6-bit scales for each 16 codes, and a factor.
fn three_bit(block: &[u8], out: &mut RowBlock) {
    for group in 0..16 {
        let low = block[96 + group % 8] >> (group / 8 * 4) & 15;
        let high = block[104 + group % 4] >> (group / 4 * 2) & 3;
        out.scales.push(half_at(block, 108) * (f32::from(high << 4 | low) - 32.0) / 2.0);
        let thirds = block[group % 2 * 16..][..16].iter().map(|byte| byte >> (group / 2) & 1);
        let code = |(low, third): (u8, u8)| (2 * (third << 2 | low)).wrapping_sub(8);
        out.bytes.extend(bit_pairs(&block[32..], group).zip(thirds).map(code));
    }
}

/// One group of 4-bit codes, whose first half is in the low nibbles.
fn table_group(scale: f32, nibbles: &[u8], out: &mut RowBlock) {
    out.scales.push(scale);
    out.bytes.extend(nibbles.iter().map(|byte| byte & 15));
    out.bytes.extend(nibbles.iter().map(|byte| byte >> 4));
}

/// A factor, the top two bits and the low four of a scale for each 32 codes, and the codes.
fn iq4_xs(block: &[u8], out: &mut RowBlock) {
    for (group, nibbles) in block[8..].chunks_exact(16).enumerate() {
        let high = block[2 + group / 4] >> (group % 4 * 2) & 3;
        let low = block[4 + group / 2] >> (group % 2 * 4) & 15;
        table_group(half_at(block, 0) * (f32::from(high << 4 | low) - 32.0), nibbles, out);
    }
}

/// Four unsigned E4M3 scales, and their groups. As in ggml, the code for NaN is a scale of zero.
fn nvfp4(block: &[u8], out: &mut RowBlock) {
    for (scale, nibbles) in block.iter().zip(block[4..].chunks_exact(8)) {
        table_group(decode_fp8(scale & 0x7F).max(0.0) / 2.0, nibbles, out);
    }
}

#[cfg(test)]
mod tests {
    use serde::Deserialize;

    use super::*;

    /// What `scripts/fixtures/formats.py` records of the `gguf` package.
    #[derive(Deserialize)]
    struct Recording {
        name: String,
        id: u32,
        values: usize,
        /// Bytes of a block that get the bits of one mask cleared and those of another set, to keep scales moderate.
        patches: Vec<(usize, u8, u8)>,
        norm: f64,
        /// Of equal parts of the values, each value times a random weight.
        sums: Vec<f64>,
    }

    /// The script's generator.
    fn random_bytes(mut state: u64) -> impl Iterator<Item = u8> {
        std::iter::repeat_with(move || {
            state = state.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1);
            (state >> 56) as u8
        })
    }

    fn values_of(block: &RowBlock, encoding: Encoding) -> Vec<f64> {
        let value = |(at, &code): (usize, &u8)| match encoding {
            Encoding::Table { levels, group } => f32::from(levels[usize::from(code)]) * block.scales[at / group],
            Encoding::Int { bits, group, offsets } => {
                assert_eq!((code << (8 - bits)) as i8 >> (8 - bits), code as i8, "a code fits its bits");
                f32::from(code as i8) * block.scales[at / group] + if offsets { block.offsets[at / group] } else { 0.0 }
            }
            other => unreachable!("no block is {other:?}"),
        };
        block.bytes.iter().enumerate().map(value).map(f64::from).collect()
    }

    #[test]
    fn random_blocks_of_every_type_have_the_values_that_the_gguf_package_gives() {
        let recordings: Vec<Recording> = serde_json::from_str(include_str!("blocks.json")).unwrap();
        let is_quantised = |id: &u32| Kind::from_id(*id).is_ok_and(|kind| kind.block().0 > 1);
        assert!(recordings.iter().map(|recording| recording.id).eq((0..256).filter(is_quantised)));
        for Recording { name, id, values, patches, norm, sums } in recordings {
            let kind = Kind::from_id(id).unwrap();
            let (block_values, block_bytes) = kind.block();
            let mut bytes = Vec::from_iter(random_bytes(id.into()).take(values / block_values * block_bytes));
            for block in bytes.chunks_mut(block_bytes) {
                patches.iter().for_each(|&(at, cleared, set)| block[at] = block[at] & !cleared | set);
            }
            let mut block = RowBlock::default();
            kind.decode(&bytes, &mut block);
            let found = values_of(&block, kind.encoding());
            assert_eq!(found.len(), values, "{name}");

            let mut weights = random_bytes(0).map(|byte| f64::from(byte) / 127.5 - 1.0);
            for (part, expected) in found.chunks(values / sums.len()).zip(sums) {
                let sum: f64 = part.iter().zip(&mut weights).map(|(value, weight)| value * weight).sum();
                assert!((sum - expected).abs() < 1e-6 * norm, "{name}: {sum} is not {expected}");
            }
        }
    }
}
