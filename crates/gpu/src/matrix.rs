//! Packing a checkpoint's matrix into the panels that [`crate::kernels::widen`] describes.

use std::ops::Range;

use anyhow::{Result, ensure};
use tokenmill_backend::{Encoding, Float, MatrixSource, RowBlock, decode_fp8};
use tokenmill_cpu::Pool;

use crate::kernels::widen::{Code, FP8_DIVISOR, Format, MIN_SPAN, PANEL, PIECE};
use crate::queue::Queue;
use crate::store::{Extent, Store};
use crate::tables::Identity;

/// Packed on the host at a time.
const UPLOAD_WORDS: usize = 4 << 20;

pub struct Matrix {
    pub(crate) identity: Identity,
    pub(crate) outputs: usize,
    pub(crate) layout: Layout,
    /// No two are in the same segment.
    pub(crate) parts: Vec<(Extent, Range<usize>)>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Layout {
    pub format: Format,
    pub inputs: usize,
    pub span_shift: usize,
}

impl Layout {
    pub fn new(inputs: usize, encoding: Encoding) -> Self {
        let dense = |code| Self { format: Format { code, span_words: 0 }, inputs, span_shift: 0 };
        let (code, group, span_words) = match encoding {
            Encoding::Dense(Float::Bf16) => return dense(Code::Bf16),
            Encoding::Dense(Float::F16) => return dense(Code::F16),
            Encoding::Dense(Float::F32) => return dense(Code::F32),
            Encoding::Fp8 { group } => (Code::Fp8, group, 1),
            Encoding::Int { bits: ..=4, group, offsets } => (Code::Int4, group, 1 + usize::from(offsets)),
            Encoding::Int { group, offsets, .. } => (Code::Int8, group, 1 + usize::from(offsets)),
            Encoding::Table { group, .. } => (Code::Int8, group, 1),
        };
        let span_shift = if group >= inputs { 31 } else { group.trailing_zeros() as usize };
        if 1 << span_shift < MIN_SPAN {
            return dense(Code::F32);
        }
        Self { format: Format { code, span_words }, inputs, span_shift }
    }

    pub fn pieces(&self) -> usize {
        self.inputs.div_ceil(PIECE)
    }

    fn spans(&self) -> usize {
        (self.pieces() * PIECE).div_ceil(1 << self.span_shift)
    }

    fn code_words(&self) -> usize {
        self.pieces() * self.format.code.bits() * PANEL
    }

    pub fn panel_words(&self) -> usize {
        self.code_words() + (1 + self.spans() * self.format.span_words) * PANEL
    }

    pub fn bytes(&self, outputs: usize) -> usize {
        outputs.div_ceil(PANEL).saturating_mul(4 * self.panel_words())
    }

    fn pack_panel(&self, source: &dyn MatrixSource, outputs: Range<usize>, panel: &mut [u32]) -> Result<()> {
        let (mut block, mut codes) = (RowBlock::default(), Vec::new());
        source.read_levels(outputs.clone(), &mut block)?;
        let (code, (code_words, rest)) = (self.format.code, panel.split_at_mut(self.code_words()));
        for lane in 0..outputs.len() {
            let row = Row::of(&block, lane, outputs.len(), source.encoding());
            let largest = row.codes(code, &mut codes);
            ensure!(largest < f32::INFINITY.to_bits(), "it has NaN or infinite values");
            // Padding meets zeros, but must not overflow half precision on its way.
            codes.resize(self.pieces() * PIECE, codes[self.inputs - 1]);
            for (quad, codes) in codes.chunks_exact(4 * code.fields()).enumerate() {
                let words = &mut code_words[(quad * PANEL + lane) * 4..][..4];
                for (field, codes) in codes.chunks_exact(4).enumerate() {
                    words.iter_mut().zip(codes).for_each(|(word, bits)| *word |= bits << (field * code.bits()));
                }
            }
            // Divided by this, the largest weight is below 2^15.
            rest[lane] = ((largest >> 23).max(64) - 14) << 23;
            for span in 0..self.spans() * self.format.span_words.min(1) {
                let group = ((span << self.span_shift) / row.group).min(row.scales.len() - 1);
                let scale = row.scales[group] * if code == Code::Fp8 { FP8_DIVISOR } else { 1.0 };
                for (word, value) in [scale].iter().chain(row.offsets.get(group)).enumerate() {
                    rest[(1 + span * self.format.span_words + word) * PANEL + lane] = value.to_bits();
                }
            }
        }
        Ok(())
    }
}

/// One row as [`MatrixSource::read_levels`] gives it.
struct Row<'a> {
    encoding: Encoding,
    bytes: &'a [u8],
    group: usize,
    scales: &'a [f32],
    offsets: &'a [f32],
}

impl<'a> Row<'a> {
    fn of(block: &'a RowBlock, index: usize, rows: usize, encoding: Encoding) -> Self {
        fn share<T>(all: &[T], index: usize, rows: usize) -> &[T] {
            &all[index * (all.len() / rows)..][..all.len() / rows]
        }
        let (group, has_offsets) = match encoding {
            Encoding::Dense(_) => (usize::MAX, false),
            Encoding::Fp8 { group } | Encoding::Table { group, .. } => (group, false),
            Encoding::Int { group, offsets, .. } => (group, offsets),
        };
        let offsets = if has_offsets { share(&block.offsets, index, rows) } else { &[] };
        Self {
            encoding,
            bytes: share(&block.bytes, index, rows),
            group,
            scales: share(&block.scales, index, rows),
            offsets,
        }
    }

    /// Replaces `codes` with the row's in `code`, and returns the bits of its largest magnitude.
    fn codes(&self, code: Code, codes: &mut Vec<u32>) -> u32 {
        const FP8: [f32; 256] = {
            let (mut values, mut code) = ([0.0; 256], 0);
            while code < 256 {
                (values[code], code) = (decode_fp8(code as u8), code + 1);
            }
            values
        };
        codes.clear();
        match self.encoding {
            Encoding::Dense(float) => codes.extend(float.decode(self.bytes).map(f32::to_bits)),
            encoding => {
                for (index, bytes) in self.bytes.chunks(self.group).enumerate() {
                    let (scale, offset) = (self.scales[index], self.offsets.get(index).copied().unwrap_or(0.0));
                    let is_fp8 = matches!(encoding, Encoding::Fp8 { .. });
                    let value = |byte: u8| if is_fp8 { FP8[usize::from(byte)] } else { f32::from(byte as i8) };
                    codes.extend(bytes.iter().map(|&byte| (value(byte) * scale + offset).to_bits()));
                }
            }
        }
        let largest = codes.iter().fold(0, |largest, bits| largest.max(bits & 0x7FFF_FFFF));
        let bytes = self.bytes.iter().map(|&byte| u32::from(byte));
        let mut replace =
            |new: &mut dyn Iterator<Item = u32>| codes.iter_mut().zip(new).for_each(|(old, new)| *old = new);
        match code {
            Code::F32 => {}
            Code::Bf16 | Code::F16 => {
                replace(&mut self.bytes.as_chunks().0.iter().map(|&pair| u16::from_le_bytes(pair).into()))
            }
            Code::Fp8 => replace(&mut { bytes }),
            Code::Int8 => replace(&mut bytes.map(|byte| byte ^ 0x80)),
            Code::Int4 => replace(&mut bytes.map(|byte| (byte + 8) & 15)),
        }
        largest
    }
}

impl Matrix {
    pub(crate) fn pack(source: &dyn MatrixSource, store: &mut Store, queue: &Queue, pool: &Pool) -> Result<Self> {
        let (outputs, inputs) = source.shape();
        let layout = Layout::new(inputs, source.encoding());
        let (panel_words, all_panels) = (layout.panel_words(), outputs.div_ceil(PANEL));
        let rows_of = |panels: Range<usize>| panels.start * PANEL..outputs.min(panels.end * PANEL);
        let (mut parts, mut done) = (Vec::new(), 0);
        while done < all_panels {
            let (extent, panels) = store.reserve(queue, panel_words, all_panels - done)?;
            let (buffer, at_a_time) = (extent.segment.buffer(queue)?, UPLOAD_WORDS.div_ceil(panel_words));
            for first in (0..panels).step_by(at_a_time) {
                let mut words = vec![0; at_a_time.min(panels - first) * panel_words];
                let mut jobs: Vec<_> = words.chunks_exact_mut(panel_words).map(|panel| (panel, Ok(()))).collect();
                pool.for_each(&mut jobs, |index, (panel, result)| {
                    let own = done + first + index;
                    *result = layout.pack_panel(source, rows_of(own..own + 1), panel);
                });
                jobs.into_iter().try_for_each(|job| job.1)?;
                queue.write(&buffer, extent.start + first * panel_words, words);
                queue.settle(&buffer)?;
            }
            parts.push((extent, rows_of(done..done + panels)));
            done += panels;
        }
        Ok(Self { identity: Identity::new(), outputs, layout, parts })
    }
}
