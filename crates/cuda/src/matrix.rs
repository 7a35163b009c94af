//! Packing a checkpoint's matrix into the tiles that `layout.cuh` describes.

use std::sync::Arc;

use anyhow::{Result, ensure};
use half::f16;
use half::slice::HalfFloatSliceExt;
use tokenmill_backend::{Encoding, MatrixSource, RowBlock, decode_fp8};
use tokenmill_cpu::Pool;

use crate::kernels::{Code, Products, int, records};
use crate::memory::{Address, Buffer, Uploader};

pub const PANEL: usize = 64;
pub const CHUNK: usize = 128;
pub const MAX_PARTS: usize = 5;
/// A scale of integer codes covers at least one step of the tensor cores.
const MIN_SPAN: usize = 16;
/// Packed on the host at a time.
const UPLOAD_BYTES: usize = 64 << 20;
pub const NOT_FINITE: &str = "it has NaN or infinite values";

pub struct Matrix {
    pub(crate) outputs: usize,
    pub(crate) layout: Layout,
    /// The tiles, and then the scales.
    pub(crate) buffer: Arc<Buffer>,
}

/// Matrices with the same one can share a launch.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Layout {
    pub code: Code,
    pub inputs: usize,
    span: usize,
    has_chunk_scales: bool,
}

records! {
    pub struct Weights {
        pub tiles: Address,
        pub scales: Address,
        pub bias: Address,
        pub outputs: usize,
    }

    /// One of the matrices that a launch applies.
    pub struct Part {
        pub weights: Weights,
        pub results: Address,
        pub adds: i32,
        pub first_tile: i32,
    }

    /// `Layout` in the kernels.
    pub struct LayoutRecord {
        inputs: i32,
        chunks: i32,
        span_shift: u32,
        scale_chunks: i32,
    }
}

impl Layout {
    /// Groups that fit no span or chunk are widened to float16.
    pub fn new(inputs: usize, encoding: Encoding, products: Products) -> Self {
        let dense = Self { code: Code::F16, inputs, span: CHUNK, has_chunk_scales: false };
        let span_of = |group: usize| if group >= inputs { CHUNK } else { CHUNK.min(1 << group.trailing_zeros()) };
        match encoding.without_table() {
            _ if products == Products::Fma => Self { code: Code::F32, ..dense },
            Encoding::Fp8 { group } if span_of(group) == CHUNK => {
                Self { code: Code::Fp8, has_chunk_scales: group < inputs, ..dense }
            }
            Encoding::Int { bits, group, .. } if span_of(group) >= MIN_SPAN => {
                let code = match encoding {
                    Encoding::Table { levels, .. } if levels == Encoding::FP4_LEVELS => Code::Fp4,
                    _ if bits <= 4 => Code::Int4,
                    _ => Code::Int8,
                };
                Self { code, span: span_of(group), ..dense }
            }
            _ => dense,
        }
    }

    pub fn record(&self) -> LayoutRecord {
        LayoutRecord {
            inputs: int(self.inputs),
            chunks: int(self.chunks()),
            span_shift: self.span.ilog2(),
            scale_chunks: int(self.scale_chunks()),
        }
    }

    fn chunks(&self) -> usize {
        self.inputs.div_ceil(CHUNK)
    }

    fn scale_chunks(&self) -> usize {
        if self.has_chunk_scales { self.chunks() } else { 1 }
    }

    fn bits(&self) -> usize {
        match self.code {
            Code::F32 => 32,
            Code::F16 => 16,
            Code::Fp8 | Code::Fp8Native | Code::Int8 => 8,
            Code::Int4 | Code::Fp4 => 4,
        }
    }

    fn code_bytes(&self) -> usize {
        PANEL * CHUNK * self.bits() / 8
    }

    fn tile_bytes(&self) -> usize {
        let span_bytes = match self.code {
            Code::Int8 | Code::Int4 => 4,
            Code::Fp4 => 2,
            _ => 0,
        };
        self.code_bytes() + CHUNK / self.span * PANEL * span_bytes
    }

    fn panel_bytes(&self) -> usize {
        if self.code == Code::F32 { 4 * PANEL * self.inputs } else { self.chunks() * self.tile_bytes() }
    }

    pub fn bytes(&self, outputs: usize) -> usize {
        outputs.div_ceil(PANEL).saturating_mul(self.panel_bytes() + 4 * PANEL * self.scale_chunks())
    }

    /// The place within a tile of a row's four codes from `column` on. The rows 8 apart share a word of 4-bit codes.
    fn place(&self, row: usize, column: usize) -> usize {
        let unit = if self.bits() == 4 { 8 } else { 16 };
        let is_lower = usize::from(row % 16 >= 8 && self.bits() != 4);
        let byte = (column / 16 * 8 + is_lower * 4) * self.bits() / 8;
        let lane = row % 8 * 4 + column % 16 / 4;
        row / 16 * (self.code_bytes() / 4) + (byte / unit * 32 + lane) * unit + byte % unit
    }

    /// Gives `store` the bytes of the panel from each place on, with the four codes that go there.
    fn scatter<T: Copy + Default>(&self, row: usize, codes: &[T], panel: &mut [u8], store: impl Fn(&mut [u8], [T; 4])) {
        let places: [_; CHUNK / 4] = std::array::from_fn(|quad| self.place(row, 4 * quad));
        for (tile, codes) in panel.chunks_exact_mut(self.tile_bytes()).zip(codes.chunks(CHUNK)) {
            let mut padded = [T::default(); CHUNK];
            padded[..codes.len()].copy_from_slice(codes);
            for (&place, &quad) in places.iter().zip(padded.as_chunks().0) {
                store(&mut tile[place..], quad);
            }
        }
    }

    /// `scales` are the panel's.
    fn pack_row(&self, source: &SourceRow, row: usize, panel: &mut [u8], scales: &mut [f32]) -> Result<()> {
        match self.code {
            Code::F32 => {
                let values = source.values();
                ensure!(largest_magnitude(values.iter().copied()).is_finite(), NOT_FINITE);
                panel[4 * row * self.inputs..][..4 * self.inputs].copy_from_slice(bytemuck::cast_slice(&values));
            }
            Code::F16 => {
                let mut values = source.values();
                scales[row] = row_scale(largest_magnitude(values.iter().copied()))?;
                for value in &mut values {
                    *value /= scales[row];
                }
                let mut halves = vec![f16::ZERO; values.len()];
                halves.convert_from_f32_slice(&values);
                self.scatter(row, halves.reinterpret_cast(), panel, |to, quad| {
                    to[..8].copy_from_slice(bytemuck::bytes_of(&quad));
                });
            }
            Code::Fp8 | Code::Fp8Native => {
                let has_nan = source.bytes.iter().fold(false, |found, code| found | (code & 0x7F == 0x7F));
                ensure!(!has_nan && source.scales.iter().all(|scale| scale.is_finite()), NOT_FINITE);
                for chunk in 0..self.scale_chunks() {
                    scales[chunk * PANEL + row] = source.scales[chunk * CHUNK / source.group];
                }
                self.scatter(row, source.bytes, panel, |to, quad| to[..4].copy_from_slice(&quad));
            }
            Code::Int8 => {
                scales[row] = self.pack_spans(source, row, panel)?;
                self.scatter(row, source.bytes, panel, |to, quad| {
                    to[..4].copy_from_slice(&quad.map(|code| code ^ 0x80))
                });
            }
            Code::Int4 => {
                scales[row] = self.pack_spans(source, row, panel)?;
                let shift = row % 16 / 8 * 4;
                self.scatter(row, source.bytes, panel, |to, [a, b, c, d]| {
                    for (byte, code) in to.iter_mut().zip([a, c, b, d]) {
                        *byte |= (code.wrapping_add(8) & 15) << shift;
                    }
                });
            }
            Code::Fp4 => {
                scales[row] = self.pack_fp4_spans(source, row, panel)?;
                // As `fp4_sign_shift` and `fp4_magnitude_shift` undo it.
                let spread = |i: usize| -> [u32; 16] {
                    std::array::from_fn(|code| {
                        (code as u32 >> 3) << (15 - [0, 3, 1, 2][i]) | (code as u32 & 7) << (9 - 3 * i)
                    })
                };
                let [first, second] = [0, 2].map(|pair| spread(pair + row % 16 / 8));
                self.scatter(row, source.bytes, panel, |to, quad| {
                    let [a, b, c, d] = quad.map(|code| usize::from(code & 15));
                    let word = to.first_chunk_mut().expect("the word is in the tile");
                    *word =
                        (u32::from_le_bytes(*word) | first[a] | second[c] | (first[b] | second[d]) << 16).to_le_bytes();
                });
            }
        }
        Ok(())
    }

    /// Stores a row's scales and offsets in float16, and returns the factor that they leave out.
    fn pack_spans(&self, source: &SourceRow, row: usize, panel: &mut [u8]) -> Result<f32> {
        let largest_code = (1 << (self.bits() - 1)) as f32;
        let bound = |group: usize| source.scales[group].abs() * largest_code + source.offset(group).abs();
        let factor = row_scale(largest_magnitude((0..source.scales.len()).map(bound)))?;
        for column in (0..self.inputs).step_by(self.span) {
            let group = column / source.group;
            let both =
                [source.scales[group], source.offset(group)].map(|value| f16::from_f32(value / factor).to_bits());
            let at =
                column / CHUNK * self.tile_bytes() + self.code_bytes() + (column % CHUNK / self.span * PANEL + row) * 4;
            panel[at..][..4].copy_from_slice(bytemuck::bytes_of(&both));
        }
        Ok(factor)
    }

    /// As [`Self::pack_spans`], for FP4's scales.
    fn pack_fp4_spans(&self, source: &SourceRow, row: usize, panel: &mut [u8]) -> Result<f32> {
        let factor = row_scale(largest_magnitude(source.scales.iter().copied()))?;
        let place = (row / 16 * 8 + row % 8) * 2 + row % 16 / 8;
        for column in (0..self.inputs).step_by(self.span) {
            let at = column / CHUNK * self.tile_bytes()
                + self.code_bytes()
                + (column % CHUNK / self.span * PANEL + place) * 2;
            panel[at..][..2]
                .copy_from_slice(&f16::from_f32(source.scales[column / source.group] / factor).to_le_bytes());
        }
        // A widened code is 2^-15 of its level.
        Ok(factor * 32768.0)
    }

    fn pack_panel(&self, source: &dyn MatrixSource, index: usize, panel: &mut [u8], scales: &mut [f32]) -> Result<()> {
        let outputs = index * PANEL..source.shape().0.min((index + 1) * PANEL);
        let mut block = RowBlock::default();
        match self.code {
            Code::Fp4 => source.read(outputs.clone(), &mut block)?,
            _ => source.read_levels(outputs.clone(), &mut block)?,
        }
        for row in 0..outputs.len() {
            self.pack_row(&SourceRow::of(&block, row, outputs.len(), source.encoding()), row, panel, scales)?;
        }
        Ok(())
    }
}

/// NaN if any value is.
pub fn largest_magnitude(values: impl Iterator<Item = f32>) -> f32 {
    f32::from_bits(values.map(|value| value.abs().to_bits()).max().unwrap_or(0))
}

/// The power of two that brings `largest` between 2^14 and 2^15. Float16 then holds bfloat16 weights exactly, down to
/// 2^-31 of the largest.
fn row_scale(largest: f32) -> Result<f32> {
    ensure!(largest.is_finite(), NOT_FINITE);
    Ok(f32::from_bits(((largest.to_bits() >> 23).max(64) - 14) << 23))
}

/// One row as [`MatrixSource::read_levels`] gives it, or with its own codes if it is packed as FP4.
pub struct SourceRow<'a> {
    encoding: Encoding,
    bytes: &'a [u8],
    group: usize,
    scales: &'a [f32],
    offsets: &'a [f32],
}

impl<'a> SourceRow<'a> {
    pub fn of(block: &'a RowBlock, index: usize, rows: usize, encoding: Encoding) -> Self {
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

    fn offset(&self, group: usize) -> f32 {
        self.offsets.get(group).copied().unwrap_or(0.0)
    }

    pub fn values(&self) -> Vec<f32> {
        let level: fn(u8) -> f32 = match self.encoding {
            Encoding::Dense(float) => return float.decode_all(self.bytes),
            Encoding::Fp8 { .. } => decode_fp8,
            Encoding::Int { .. } | Encoding::Table { .. } => |code| f32::from(code as i8),
        };
        let mut values = Vec::with_capacity(self.bytes.len());
        for (group, codes) in self.bytes.chunks(self.group).enumerate() {
            values.extend(codes.iter().map(|&code| level(code) * self.scales[group] + self.offset(group)));
        }
        values
    }
}

impl Matrix {
    pub(crate) fn pack(
        source: &dyn MatrixSource,
        products: Products,
        uploader: &Uploader,
        pool: &Pool,
    ) -> Result<Self> {
        let (outputs, inputs) = source.shape();
        let layout = Layout::new(inputs, source.encoding(), products);
        let buffer = uploader.allocate(layout.bytes(outputs))?;
        let panel_bytes = layout.panel_bytes();
        let panel_scales = PANEL * layout.scale_chunks();
        let at_a_time = UPLOAD_BYTES.div_ceil(panel_bytes);
        let mut scales = vec![0.0; outputs.div_ceil(PANEL) * panel_scales];
        for (round, scales) in scales.chunks_mut(at_a_time * panel_scales).enumerate() {
            let mut bytes = vec![0; scales.len() / panel_scales * panel_bytes];
            let panels = bytes.chunks_exact_mut(panel_bytes).zip(scales.chunks_exact_mut(panel_scales));
            let mut jobs = Vec::from_iter(panels.map(|panel| (panel, Ok(()))));
            pool.for_each(&mut jobs, |index, ((panel, scales), result)| {
                *result = layout.pack_panel(source, round * at_a_time + index, panel, scales);
            });
            jobs.into_iter().try_for_each(|(_, result)| result)?;
            buffer.write(round * at_a_time * panel_bytes, &bytes)?;
        }
        buffer.write(outputs.div_ceil(PANEL) * panel_bytes, &scales)?;
        Ok(Self { outputs, layout, buffer })
    }

    /// `tiles` is the address of its buffer.
    pub(crate) fn weights(&self, tiles: Address, bias: Address) -> Weights {
        let scales = tiles.offset(self.outputs.div_ceil(PANEL) * self.layout.panel_bytes());
        Weights { tiles, scales, bias, outputs: self.outputs }
    }
}
