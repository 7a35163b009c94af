//! Quantising to 8 bits while loading.

use std::ops::Range;
use std::sync::Arc;

use anyhow::Result;
use serde::{Deserialize, Serialize};
use tokenmill_backend::{Encoding, Float, MatrixSource, RowBlock};

use super::{EMBEDDING, HEAD, Source};

const LARGEST_FP8: f32 = 448.0;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Quantizer {
    Int8,
    /// E4M3. As in vLLM, it leaves the embedding and the output layer as they are.
    Fp8,
}

struct Quantized {
    dense: Source,
    float: Float,
    quantizer: Quantizer,
}

impl Quantizer {
    /// `fp8` also names a checkpoint's own method, and then asks for nothing more.
    pub(crate) fn beside(asked: Option<Self>, own_method: Option<&str>) -> Option<Self> {
        asked.filter(|&asked| asked == Self::Int8 || own_method.is_none())
    }

    /// A matrix that already has 8 bits or fewer stays as it is.
    pub(crate) fn apply(self, name: &str, source: Source) -> Source {
        match source.encoding() {
            _ if self == Self::Fp8 && [EMBEDDING, HEAD].contains(&name) => source,
            Encoding::Dense(float) => Arc::new(Quantized { dense: source, float, quantizer: self }),
            _ => source,
        }
    }

    /// Inputs that share a scale. With fewer, a CPU could not multiply int8 codes as bytes.
    fn group(self) -> usize {
        if self == Self::Int8 { 256 } else { 128 }
    }
}

/// Rounds to the nearest, and a tie to even.
fn encode_fp8(value: f32) -> u8 {
    let magnitude = value.abs().min(LARGEST_FP8);
    let sign = (value.to_bits() >> 24) as u8 & 0x80;
    if magnitude < 1.0 / 64.0 {
        return sign | (magnitude * 512.0).round_ties_even() as u8;
    }
    let bits = magnitude.to_bits() - (120 << 23);
    sign | ((bits + 0x7_FFFF + (bits >> 20 & 1)) >> 20) as u8
}

impl MatrixSource for Quantized {
    fn shape(&self) -> (usize, usize) {
        self.dense.shape()
    }

    fn encoding(&self) -> Encoding {
        let group = self.quantizer.group();
        match self.quantizer {
            Quantizer::Int8 => Encoding::Int { bits: 8, group, offsets: false },
            Quantizer::Fp8 => Encoding::Fp8 { group },
        }
    }

    fn read(&self, rows: Range<usize>, block: &mut RowBlock) -> Result<()> {
        self.dense.read(rows, block)?;
        let values = self.float.decode_all(&block.bytes);
        block.bytes.clear();
        block.scales.clear();
        let largest_code = if self.quantizer == Quantizer::Int8 { 127.0 } else { LARGEST_FP8 };
        for group in values.chunks(self.shape().1).flat_map(|row| row.chunks(self.quantizer.group())) {
            // By their bits, so that NaN wins and the back end refuses it.
            let largest = f32::from_bits(group.iter().fold(0, |largest, value| largest.max(value.abs().to_bits())));
            let inverse = largest_code / largest.max(1e-30);
            let scaled = group.iter().map(|value| value * inverse);
            match self.quantizer {
                // Adding this rounds to a whole number, and leaves that in the low bits.
                Quantizer::Int8 => block.bytes.extend(scaled.map(|value| (value + 12_582_912.0).to_bits() as u8)),
                Quantizer::Fp8 => block.bytes.extend(scaled.map(encode_fp8)),
            }
            block.scales.push(largest / largest_code);
        }
        Ok(())
    }
}

#[test]
fn an_fp8_code_is_the_nearest_and_a_tie_is_even() {
    use tokenmill_backend::decode_fp8;

    for code in (0..0x7E).chain(0x80..0xFE) {
        let [low, high] = [code, code + 1].map(decode_fp8);
        let found = [0.0, 0.49, 0.5, 0.51, 1.0]
            .map(|share| encode_fp8(if share == 0.0 { low } else { low + (high - low) * share }));
        assert_eq!(found, [code, code, code + code % 2, code + 1, code + 1]);
    }
}
