//! The few forms in which any checkpoint's matrices reach a back end.

use std::ops::Range;

use anyhow::Result;
use half::slice::HalfFloatSliceExt;
use half::{bf16, f16};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Float {
    Bf16,
    F16,
    F32,
}

impl Float {
    pub fn bytes(self) -> usize {
        if self == Self::F32 { 4 } else { 2 }
    }

    /// Reads little-endian values, aligned or not.
    pub fn decode(self, bytes: &[u8]) -> impl Iterator<Item = f32> {
        bytes.chunks_exact(self.bytes()).map(move |b| match self {
            Self::Bf16 => bf16::from_le_bytes([b[0], b[1]]).to_f32(),
            Self::F16 => f16::from_le_bytes([b[0], b[1]]).to_f32(),
            Self::F32 => f32::from_le_bytes([b[0], b[1], b[2], b[3]]),
        })
    }

    /// As [`Self::decode`], with vector instructions.
    pub fn decode_all(self, bytes: &[u8]) -> Vec<f32> {
        let mut pairs = bytes.as_chunks().0.iter().map(|&pair| u16::from_le_bytes(pair));
        match self {
            Self::Bf16 => pairs.map(|bits| f32::from_bits(u32::from(bits) << 16)).collect(),
            Self::F16 => {
                let mut values = vec![0.0; pairs.len()];
                let mut halves = Vec::new();
                for values in values.chunks_mut(4096) {
                    halves.clear();
                    halves.extend(pairs.by_ref().take(values.len()).map(f16::from_bits));
                    halves.convert_to_f32_slice(values);
                }
                values
            }
            Self::F32 => bytes.as_chunks().0.iter().map(|&four| f32::from_le_bytes(four)).collect(),
        }
    }
}

/// How a matrix's values are coded. `group` consecutive inputs of a row share a scale; the last group may be short.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Encoding {
    Dense(Float),
    /// `code * scale + offset`, each code a signed byte that fits in `bits`.
    Int {
        bits: u8,
        group: usize,
        offsets: bool,
    },
    /// `code * scale`, each code in FP8 E4M3.
    Fp8 {
        group: usize,
    },
    /// `levels[code] * scale`, each code below 16 and each level from -127 to 127.
    Table {
        levels: &'static [i8; 16],
        group: usize,
    },
}

impl Encoding {
    /// FP4 E2M1, doubled. Bit 3 is the sign.
    pub const FP4_LEVELS: &[i8; 16] = &[0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12];

    /// The encoding that [`MatrixSource::read_levels`] gives.
    pub fn without_table(self) -> Self {
        match self {
            Self::Table { group, .. } => Self::Int { bits: 8, group, offsets: false },
            other => other,
        }
    }
}

/// Some rows of a matrix, one after another.
#[derive(Default)]
pub struct RowBlock {
    /// Little-endian floats, or a byte for each code.
    pub bytes: Vec<u8>,
    /// One for each group of each row; unused for dense rows.
    pub scales: Vec<f32>,
    /// Like `scales`, where the encoding has offsets.
    pub offsets: Vec<f32>,
}

/// All that a back end knows of a matrix before it reads the values.
#[derive(Clone, Copy, Debug)]
pub struct MatrixInfo {
    /// Outputs and inputs.
    pub shape: (usize, usize),
    pub encoding: Encoding,
    /// Whether it is a decoder's embedding or output layer, where rounding costs the most accuracy.
    pub is_vocabulary: bool,
}

/// A matrix in a checkpoint. Many threads read it at once, a few rows each.
pub trait MatrixSource: Sync {
    /// Outputs (rows) and inputs (columns).
    fn shape(&self) -> (usize, usize);
    fn encoding(&self) -> Encoding;
    /// Replaces the contents of `block`.
    fn read(&self, rows: Range<usize>, block: &mut RowBlock) -> Result<()>;

    fn info(&self) -> MatrixInfo {
        MatrixInfo { shape: self.shape(), encoding: self.encoding(), is_vocabulary: false }
    }

    /// As [`Self::read`], with a table's levels in place of its codes. It is for back ends that look up no tables.
    fn read_levels(&self, rows: Range<usize>, block: &mut RowBlock) -> Result<()> {
        self.read(rows, block)?;
        if let Encoding::Table { levels, .. } = self.encoding() {
            block.bytes.iter_mut().for_each(|code| *code = levels[usize::from(*code & 15)] as u8);
        }
        Ok(())
    }
}

/// The value of an FP8 E4M3 code.
pub const fn decode_fp8(code: u8) -> f32 {
    let exponent = (code >> 3) & 15;
    let mantissa = code & 7;
    let magnitude = match (exponent, mantissa) {
        (15, 7) => f32::NAN,
        (0, _) => mantissa as f32 / 512.0,
        _ => (((8 + mantissa) as u32) << exponent) as f32 / 1024.0,
    };
    if code & 0x80 == 0 { magnitude } else { -magnitude }
}

/// The value of an E8M0 code, which is a scale of the MX formats.
pub const fn decode_e8m0(code: u8) -> f32 {
    match code {
        0 => f32::MIN_POSITIVE / 2.0,
        255 => f32::NAN,
        _ => f32::from_bits((code as u32) << 23),
    }
}
