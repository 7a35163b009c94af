//! From a checkpoint's rows to packed panels.

use std::cell::RefCell;
use std::sync::{LazyLock, Mutex, PoisonError};

use anyhow::{Result, ensure};
use bytemuck::{cast_slice, cast_slice_mut};
use tokenmill_backend::{Encoding, Float, MatrixSource, RowBlock, decode_fp8};

use super::compact::{UNIT, headroom};
use super::{Code, Compact, Form, Layout, Matrix, PANEL, WORD_BYTES, bf16, factored, narrow};
use crate::memory::{Arena, Line};
use crate::pairs::MAX_WEIGHT;
use crate::product::{GROUP, MIN_STEP, Product, finest_step, with_product};
use crate::simd::{LANES, Simd, with_simd};
use crate::{Machine, Precision, fp8};

/// Leaves room for the rounding of a multiplier, an offset and their product.
const MAX_COMPACT_ELEMENT: f32 = MAX_WEIGHT - 32.0;
const MAX_FACTOR: f32 = 32_700.0;

static FP8_VALUES: LazyLock<[f32; 256]> = LazyLock::new(|| std::array::from_fn(|code| decode_fp8(code as u8)));

thread_local! {
    static BLOCK: RefCell<RowBlock> = RefCell::default();
}

impl Matrix {
    pub(crate) fn pack(
        source: &dyn MatrixSource,
        precision: Precision,
        arena: &mut Arena,
        machine: &Machine,
    ) -> Result<Self> {
        let encoding = source.encoding();
        let layout = Layout::new(source.info(), precision, machine.isa);
        ensure!(layout.outputs > 0 && layout.inputs > 0, "the matrix is empty");
        let matrix = Self { layout, data: arena.allocate(layout.bytes(), &machine.pool)? };
        if arena.is_filled() {
            return Ok(matrix);
        }
        let failure = Mutex::new(None);
        machine.pool.run(layout.panels(), &|panel| {
            let rows = panel * PANEL..layout.outputs.min((panel + 1) * PANEL);
            // SAFETY: the panel lies in the new allocation, aligned, and this task alone has it.
            let out =
                unsafe { std::slice::from_raw_parts_mut(matrix.panel(panel) as *mut u32, layout.panel_bytes() / 4) };
            let packed = BLOCK.with_borrow_mut(|block| {
                source.read(rows.clone(), block)?;
                let rows = SourceRows { block, encoding, inputs: layout.inputs, first: rows.start, len: rows.len() };
                with_simd!(machine.isa, S => rows.pack::<S>(&layout, out))
            });
            if let Err(error) = packed {
                failure.lock().unwrap_or_else(PoisonError::into_inner).get_or_insert(error);
            }
        });
        failure.into_inner().unwrap_or_else(PoisonError::into_inner).map_or(Ok(matrix), Err)
    }
}

/// One panel's rows as the checkpoint has them.
struct SourceRows<'a> {
    block: &'a RowBlock,
    encoding: Encoding,
    inputs: usize,
    first: usize,
    len: usize,
}

impl SourceRows<'_> {
    #[inline(always)]
    fn pack<S: Simd>(&self, layout: &Layout, mut out: &mut [u32]) -> Result<()> {
        let mut values = [Line::default(); GROUP / LANES];
        let mut words = [0u32; 1 + GROUP];
        for group in 0..layout.groups() {
            let (start, inputs) = (group * GROUP, layout.group_inputs(group));
            let (values, words) =
                (&mut values[..inputs / LANES], &mut words[..layout.group_bytes(inputs) / WORD_BYTES]);
            let (packed, rest) = out.split_at_mut(words.len() * PANEL);
            out = rest;
            for row in 0..self.len {
                self.decode::<S>(row, start, cast_slice_mut(values));
                let scale = match layout.form {
                    Form::Plain(precision) => {
                        let to = words[1..].as_mut_ptr().cast();
                        // SAFETY: `words` has room for the group's values after its scale.
                        with_product!(precision, P => unsafe { P::quantize::<S>(values, MAX_WEIGHT, to) })
                    }
                    Form::Compact(Compact { code: Code::Bf16, .. }) => bf16::pack::<S>(values, &mut words[1..]),
                    Form::Compact(compact) => self.compact::<S>(compact, row, start, values, &mut words[1..]),
                };
                ensure!(scale.is_finite(), "row {} has a weight or scale that is NaN or too large", self.first + row);
                words[0] = scale.to_bits();
                for (word, outputs) in words.iter().zip(packed.as_chunks_mut::<PANEL>().0) {
                    outputs[row % PANEL] = *word;
                }
            }
        }
        Ok(())
    }

    /// The scale and offset that apply to an input.
    #[inline(always)]
    fn factors(&self, row: usize, input: usize) -> (f32, f32) {
        let (group, offsets) = match self.encoding {
            Encoding::Dense(_) => return (1.0, 0.0),
            Encoding::Int { group, offsets, .. } => (group, offsets),
            Encoding::Fp8 { group } | Encoding::Table { group, .. } => (group, false),
        };
        let index = row * self.inputs.div_ceil(group) + input / group;
        (self.block.scales[index], if offsets { self.block.offsets[index] } else { 0.0 })
    }

    /// Fills `out` with a row's real values from `start` on, and with zeros past the row's end.
    #[inline(always)]
    fn decode<S: Simd>(&self, row: usize, start: usize, out: &mut [f32]) {
        let (out, padding) = out.split_at_mut(out.len().min(self.inputs - start));
        padding.fill(0.0);
        let first = row * self.inputs + start;
        let group = match self.encoding {
            Encoding::Dense(float) => {
                return decode_floats::<S>(float, &self.block.bytes[first * float.bytes()..], out);
            }
            Encoding::Int { group, .. } | Encoding::Fp8 { group } | Encoding::Table { group, .. } => group,
        };
        let fp8_values = &*FP8_VALUES;
        let mut at = 0;
        while at < out.len() {
            let end = out.len().min(at + group - (start + at) % group);
            let (scale, offset) = self.factors(row, start + at);
            let pairs = out[at..end].iter_mut().zip(&self.block.bytes[first + at..first + end]);
            match self.encoding {
                Encoding::Fp8 { .. } => pairs.for_each(|(out, &code)| *out = fp8_values[usize::from(code)] * scale),
                Encoding::Table { levels, .. } => {
                    pairs.for_each(|(out, &code)| *out = f32::from(levels[usize::from(code & 15)]) * scale);
                }
                _ => pairs.for_each(|(out, &code)| *out = f32::from(code as i8) * scale + offset),
            }
            at = end;
        }
    }

    /// Writes a group's factors and codes, and returns its scale.
    #[inline(always)]
    fn compact<S: Simd>(&self, form: Compact, row: usize, start: usize, values: &[Line], words: &mut [u32]) -> f32 {
        let mut step = finest_step::<S>(values, if form.is_narrow { narrow::MAX_WEIGHT } else { MAX_COMPACT_ELEMENT });
        if step.is_nan() {
            return step;
        }
        let inputs = values.len() * LANES;
        let present = inputs.min(self.inputs - start);
        let mut codes = [0; GROUP];
        codes[..present].copy_from_slice(&self.block.bytes[row * self.inputs + start..][..present]);
        if form.code == Code::Table {
            // A paired product adds padding to one of the last inputs, and code 0 may have any level.
            let last = codes[present - 1];
            codes[present..inputs].fill(last);
        }

        // The real value of a full-scale code, and the real offset, for each span.
        let max_factor = if form.has_byte_factors() { 127.0 } else { MAX_FACTOR };
        let mut factors = [[0.0; 2]; GROUP / 16];
        for (span, codes) in codes[..present].chunks_mut(form.span).enumerate() {
            let (scale, offset) = self.factors(row, start + span * form.span);
            let full_scale = match self.encoding {
                Encoding::Fp8 { .. } => transcode_fp8(codes),
                // A span of zeros may have any scale, which must not coarsen the unit of the others.
                Encoding::Table { levels, .. } if codes.iter().all(|code| levels[usize::from(code & 15)] == 0) => 0.0,
                Encoding::Table { levels, .. } => (128 >> headroom(levels)) as f32,
                _ => (1 << (form.code.bits() - 1)) as f32,
            };
            factors[span] = [scale * full_scale, offset];
            step = step.max((scale * full_scale).abs().max(offset.abs()) / max_factor);
            if !present.is_multiple_of(4) {
                // Padding widens to the offset, and a paired product adds it to one of the last inputs.
                step = step.max(offset.abs() / MAX_COMPACT_ELEMENT);
            }
        }

        let centre = (1 << (factored::bits(form.code) - 1)) as f32;
        if form.is_factored {
            // A drop must fit a byte, and the finer unit must keep the bound on the norm, with room for rounding.
            let drops = factors.iter().map(|[multiplier, offset]| (multiplier - offset).abs() / 126.0);
            step = drops.fold(step, f32::max).max(finest_step::<S>(values, f32::INFINITY) * centre * 1.03);
        }
        if form.code == Code::Byte {
            // The codes are the values.
            step = self.factors(row, start).0;
        }
        if form.is_narrow && form.code == Code::Table {
            // The largest multiplier becomes -128, the one byte that leaves levels as they are. MXFP4's scales are powers
            // of two, so its weights stay exact in every span whose scale is at least an eighth of the largest.
            let multipliers = factors.iter().map(|[multiplier, _]| *multiplier);
            let largest = multipliers.max_by(|a, b| a.abs().total_cmp(&b.abs())).unwrap_or(0.0);
            step = (largest.abs() / 128.0).max(MIN_STEP).copysign(-largest);
        }

        let (factor_words, code_words) = words.split_at_mut(form.factor_words(inputs));
        let rounded = (0..factors.len() << usize::from(form.offsets)).map(|index| {
            let pair = factors[index >> usize::from(form.offsets)];
            let [multiplier, offset] = pair.map(|real| (real / step).round_ties_even() as i16);
            match form.offsets && index % 2 == 1 {
                true if form.is_factored => multiplier - offset,
                true => offset,
                false => multiplier,
            }
        });
        if form.has_byte_factors() {
            cast_slice_mut(factor_words)
                .iter_mut()
                .zip(rounded)
                .for_each(|(byte, factor): (&mut i8, _)| *byte = factor.min(127) as i8);
        } else {
            cast_slice_mut(factor_words)
                .iter_mut()
                .zip(rounded)
                .for_each(|(half, factor): (&mut i16, _)| *half = factor);
        }
        let units: &[[u8; UNIT]] = cast_slice(&codes[..inputs]);
        for (codes, words) in units.iter().zip(code_words.chunks_exact_mut(form.code.bits())) {
            form.pack_unit::<S>(codes, words);
        }
        if form.is_factored { step / centre } else { step }
    }
}

/// Rewrites E4M3 codes as [`fp8`] bytes, and returns the E4M3 value that 32,768 then stands for.
#[inline(always)]
fn transcode_fp8(codes: &mut [u8]) -> f32 {
    let values = &*FP8_VALUES;
    let largest = codes.iter().fold(1, |largest, code| largest.max(code & 0x7F));
    let step = fp8::power_of_two_step(values[usize::from(largest)] / fp8::MAX_WIDENED);
    let inverse = 1.0 / step;
    codes.iter_mut().for_each(|code| *code = fp8::encode(values[usize::from(*code)] * inverse));
    step * 32_768.0
}

#[inline(always)]
fn decode_floats<S: Simd>(float: Float, bytes: &[u8], out: &mut [f32]) {
    let bytes = &bytes[..out.len() * float.bytes()];
    let (lines, tail) = out.as_chunks_mut::<LANES>();
    let vectors = bytes.chunks_exact(LANES * float.bytes());
    tail.iter_mut().zip(float.decode(vectors.remainder())).for_each(|(out, value)| *out = value);
    for (line, bytes) in lines.iter_mut().zip(vectors) {
        // SAFETY: `bytes` holds sixteen values.
        let vector = unsafe {
            match float {
                Float::Bf16 => S::load_bf16(bytes.as_ptr()),
                Float::F16 => S::load_f16(bytes.as_ptr()),
                Float::F32 => S::load(bytes.as_ptr()),
            }
        };
        vector.write(line);
    }
}

#[cfg(test)]
mod tests {
    use std::num::NonZeroUsize;
    use std::ops::Range;

    use tokenmill_backend::{MatrixInfo, Storage};

    use super::*;
    use crate::{Cpu, Isa, PACKING_VERSION};

    const INPUTS: usize = 544;

    struct Noise {
        encoding: Encoding,
        is_vocabulary: bool,
    }

    impl MatrixSource for Noise {
        fn shape(&self) -> (usize, usize) {
            (PANEL, INPUTS)
        }

        fn encoding(&self) -> Encoding {
            self.encoding
        }

        fn info(&self) -> MatrixInfo {
            MatrixInfo { shape: self.shape(), encoding: self.encoding, is_vocabulary: self.is_vocabulary }
        }

        fn read(&self, _rows: Range<usize>, block: &mut RowBlock) -> Result<()> {
            let mut rng = fastrand::Rng::with_seed(1);
            let (Encoding::Int { group, .. } | Encoding::Table { group, .. }) = self.encoding else { unreachable!() };
            let code = |_| match self.encoding {
                Encoding::Int { bits, .. } => (rng.i8(..) >> (8 - bits)) as u8,
                _ => rng.u8(..16),
            };
            block.bytes = (0..PANEL * INPUTS).map(code).collect();
            block.scales = (0..PANEL * INPUTS.div_ceil(group)).map(|_| rng.f32()).collect();
            block.offsets = block.scales.iter().map(|_| rng.f32()).collect();
            Ok(())
        }
    }

    /// The engine's test does this for its fixtures, which all have too few inputs for these forms.
    #[test]
    fn narrow_weights_pack_as_their_version_says() {
        let ints = [(4, 32, false), (4, 32, true), (5, 32, true), (6, 16, false), (8, INPUTS, false)];
        let ints = ints.map(|(bits, group, offsets)| Encoding::Int { bits, group, offsets });
        let factored = Isa::available().into_iter().find(|isa| isa.is_factored());
        for isa in factored.into_iter().chain([Isa::PORTABLE]) {
            let mut cpu = Cpu::new(Machine::new(isa, NonZeroUsize::MIN).unwrap(), Precision::Int16);
            let mut hasher = blake3::Hasher::new();
            for encoding in ints.into_iter().chain([Encoding::Table { levels: Encoding::FP4_LEVELS, group: 32 }]) {
                for is_vocabulary in [false, true] {
                    let matrix = cpu.load_matrix(&Noise { encoding, is_vocabulary }).unwrap();
                    // SAFETY: the matrix has that many bytes, all written.
                    hasher.update(unsafe { std::slice::from_raw_parts(matrix.panel(0), matrix.bytes()) });
                }
            }
            let expected = if isa.is_factored() { "ce33be14960d43a7" } else { "bed1cf54410ade7e" };
            let found = (PACKING_VERSION, &hasher.finalize().to_hex()[..16]);
            assert_eq!(found, (6, expected), "on {isa}: unless this test changed, raise PACKING_VERSION");
        }
    }
}
