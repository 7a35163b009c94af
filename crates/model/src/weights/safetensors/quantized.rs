//! The tensors of a quantised linear layer: compressed-tensors, native FP8, ModelOpt, AWQ and GPTQ.
//!
//! Four-bit floats are left to [`fp4`]. The others are a grid of codes, a grid of scales and perhaps a grid of zero
//! points. They differ in which way each grid lies and in how it is packed into 32-bit words.

use std::ops::Range;
use std::sync::{Arc, OnceLock};

use ::safetensors::Dtype;
use anyhow::{Context, Result, anyhow, bail, ensure};
use tokenmill_backend::{Encoding, MatrixSource, RowBlock};

use super::{Tensor, fp4};
use crate::weights::scheme::{Format, Method};
use crate::weights::{Index, Scheme, Source};

/// Where AWQ keeps each of a word's eight outputs.
const AWQ_PLACES: [usize; 8] = [0, 4, 1, 5, 2, 6, 3, 7];

/// How a grid of integers, indexed by output and then by input or group, is stored.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Packing {
    /// A signed byte each.
    Bytes,
    /// Unsigned fields of 32-bit words, which run along the outputs or along the other axis.
    Words { along_outputs: bool, outputs_first: bool, awq_order: bool },
}

struct Grid {
    tensor: Tensor,
    packing: Packing,
    bits: usize,
    shape: (usize, usize),
    /// The whole tensor, where an output's values are scattered over it.
    whole: OnceLock<Result<Vec<u8>>>,
}

impl Grid {
    fn new(tensor: Tensor, packing: Packing, bits: u8, shape: (usize, usize)) -> Result<Self> {
        let per_word = 32 / usize::from(bits);
        match packing {
            Packing::Bytes => {
                ensure!(tensor.len == shape.0 * shape.1, "the tensor `{}` must be {shape:?} bytes", tensor.name);
            }
            Packing::Words { along_outputs, outputs_first, .. } => {
                ensure!(tensor.element == Dtype::I32, "the tensor `{}` is {}, not I32", tensor.name, tensor.element);
                let (a, b) = if along_outputs {
                    (shape.0.div_ceil(per_word), shape.1)
                } else {
                    (shape.0, shape.1.div_ceil(per_word))
                };
                tensor.require_shape(&if outputs_first { [a, b] } else { [b, a] })?;
            }
        }
        Ok(Self { tensor, packing, bits: bits.into(), shape, whole: OnceLock::new() })
    }

    /// Reads some outputs' values as signed bytes. Half of their range is taken off unsigned fields.
    fn read(&self, rows: Range<usize>, out: &mut Vec<u8>) -> Result<()> {
        let Packing::Words { along_outputs, outputs_first, awq_order } = self.packing else {
            self.tensor.read_rows(rows, self.shape.0, out)?;
            let spare = 8 - self.bits;
            let fits = spare == 0 || out.iter().all(|&code| (code << spare) as i8 >> spare == code as i8);
            ensure!(fits, "the tensor `{}` has values of more than the config's {} bits", self.tensor.name, self.bits);
            return Ok(());
        };
        let bits = self.bits;
        let width = self.shape.1;
        let stride = self.tensor.shape[1];
        let per_word = 32 / bits;
        let signed = |word: u32, place: usize| {
            ((word >> (place * bits)) as u8 & (0xFF >> (8 - bits))).wrapping_sub(1 << (bits - 1))
        };
        out.resize(rows.len() * width, 0);

        let mut own_rows = Vec::new();
        let (bytes, first) = if outputs_first && !along_outputs {
            self.tensor.read_rows(rows.clone(), self.shape.0, &mut own_rows)?;
            (&own_rows, rows.start)
        } else {
            (self.whole.get_or_init(|| self.tensor.bytes()).as_ref().map_err(|error| anyhow!("{error:#}"))?, 0)
        };
        let words = bytes.as_chunks().0;
        let word =
            |a: usize, b: usize| u32::from_le_bytes(words[if outputs_first { a * stride + b } else { b * stride + a }]);
        for (row, out) in rows.zip(out.chunks_exact_mut(width)) {
            if along_outputs {
                let place = if awq_order { AWQ_PLACES[row % per_word] } else { row % per_word };
                let index = row / per_word;
                for (column, out) in out.iter_mut().enumerate() {
                    *out = signed(word(index, column), place);
                }
            } else {
                for (index, out) in out.chunks_mut(per_word).enumerate() {
                    let word = word(row - first, index);
                    for (place, out) in out.iter_mut().enumerate() {
                        *out = signed(word, place);
                    }
                }
            }
        }
        Ok(())
    }
}

struct Quantized {
    format: Format,
    codes: Grid,
    scales: Tensor,
    scale_values: OnceLock<Result<Vec<f32>>>,
    /// Whether scales are stored by group and then by output.
    scales_transposed: bool,
    zeros: Option<Grid>,
    zero_bias: u8,
    /// The outputs and inputs that share a scale.
    block: (usize, usize),
}

/// `None` if the module is not quantised.
pub fn open(tensors: &Index<Dtype>, scheme: &Scheme, name: &str, shape: (usize, usize)) -> Result<Option<Source>> {
    if let Some(expert) = fp4::open_stacked(tensors, name, shape)? {
        return Ok(Some(expert));
    }
    let find = |suffix: &str| tensors.find(&format!("{name}.{suffix}"));
    let narrow = || find("weight").filter(|weight| weight.element.bitsize() <= 8);
    let Some(codes) = find("qweight").or_else(|| find("weight_packed")).or_else(narrow) else { return Ok(None) };
    let method = scheme
        .method
        .with_context(|| format!("`{}` is quantised, but the config has no `quantization_config`", codes.name))?;
    if codes.element == Dtype::U8 {
        return fp4::open(tensors, scheme, name, codes, shape).map(Some);
    }
    let by_columns = matches!(method, Method::Awq | Method::Gptq { .. });
    let scales = match find("weight_scale_inv") {
        Some(scales) => scales,
        None => tensors.get(&format!("{name}.{}", if by_columns { "scales" } else { "weight_scale" }))?,
    };
    scales.float()?;
    let zeros = find("qzeros").or_else(|| find("weight_zero_point"));
    let order = find("g_idx").or_else(|| find("weight_g_idx"));

    // Formats may differ in nothing but symmetry. Some symmetric layers store their zero points all the same.
    let mut formats = Vec::from_iter(scheme.formats.iter().copied().filter(|format| !format.is_fp4()));
    formats.sort_by_key(|format| format.symmetric == zeros.is_some());
    // Unpacked codes do not show their width, and the widest holds any of them.
    if codes.element == Dtype::I8 {
        let widest = formats.iter().filter(|format| !format.float).map(|format| format.bits).max();
        for format in &mut formats {
            format.bits = widest.unwrap_or(format.bits);
        }
    }
    let mut first_error = None;
    for format in formats {
        match Quantized::new(method, format, codes.clone(), scales.clone(), zeros.clone(), shape) {
            Ok(layer) => {
                order.iter().try_for_each(|order| require_plain_order(order, layer.block.1))?;
                return Ok(Some(Arc::new(layer)));
            }
            Err(error) => first_error = first_error.or(Some(error)),
        }
    }
    Err(first_error.unwrap_or_else(|| anyhow!("`{}` is quantised, but the config has no format for it", codes.name)))
}

fn require_plain_order(order: &Tensor, group: usize) -> Result<()> {
    let groups = order.bytes()?.as_chunks().0.iter().map(|&bytes| i32::from_le_bytes(bytes)).collect::<Vec<_>>();
    let plain = groups.iter().enumerate().all(|(input, &index)| index == (input / group) as i32);
    ensure!(
        plain || groups.iter().all(|&index| index == -1),
        "`{}` reorders the inputs (desc_act, or actorder \"group\"), which is not supported; use a checkpoint without it",
        order.name
    );
    Ok(())
}

impl Quantized {
    fn new(
        method: Method,
        format: Format,
        codes: Tensor,
        scales: Tensor,
        zeros: Option<Tensor>,
        shape: (usize, usize),
    ) -> Result<Self> {
        let words = |along_outputs, outputs_first| Packing::Words {
            along_outputs,
            outputs_first,
            awq_order: method == Method::Awq,
        };
        let (packing, zero_packing) = match (method, codes.element, format.float) {
            (Method::Awq, ..) => (words(true, false), words(true, false)),
            (Method::Gptq { .. }, ..) => (words(false, false), words(true, false)),
            (_, Dtype::I32, false) => (words(false, true), words(true, true)),
            (_, Dtype::I8, false) | (_, Dtype::F8_E4M3, true) => {
                codes.require_shape(&[shape.0, shape.1])?;
                (Packing::Bytes, Packing::Bytes)
            }
            (_, other, _) => {
                bail!("the tensor `{}` is {other}, which its `quantization_config` does not call for", codes.name)
            }
        };
        let scales_transposed = matches!(method, Method::Awq | Method::Gptq { .. });
        let block = if scales.shape.iter().product::<usize>() == 1 { shape } else { format.block_in(shape) };
        let grid = (shape.0.div_ceil(block.0), shape.1.div_ceil(block.1));
        if grid.0 * grid.1 > 1 && scales.shape != [grid.0 * grid.1] {
            scales.require_shape(&if scales_transposed { [grid.1, grid.0] } else { [grid.0, grid.1] })?;
        }
        let zeros = match zeros {
            _ if format.symmetric || format.float => None,
            None => bail!("`{}` is asymmetric, but has no zero points", codes.name),
            Some(zeros) => {
                let packing = if zeros.element == Dtype::I8 { Packing::Bytes } else { zero_packing };
                Some(Grid::new(zeros, packing, format.bits, grid)?)
            }
        };
        Ok(Self {
            format,
            codes: Grid::new(codes, packing, format.bits, shape)?,
            scales,
            scale_values: OnceLock::new(),
            scales_transposed,
            zeros,
            zero_bias: if let Method::Gptq { zero_bias } = method { zero_bias } else { 0 },
            block,
        })
    }

    fn scales(&self) -> Result<&[f32]> {
        let read = || {
            let scales = self.scales.floats()?;
            ensure!(scales.iter().all(|scale| scale.is_finite()), "`{}` has a NaN or infinite scale", self.scales.name);
            Ok(scales)
        };
        self.scale_values.get_or_init(read).as_deref().map_err(|error| anyhow!("{error:#}"))
    }
}

impl MatrixSource for Quantized {
    fn shape(&self) -> (usize, usize) {
        self.codes.shape
    }

    fn encoding(&self) -> Encoding {
        match (self.format.float, self.block.1) {
            (true, group) => Encoding::Fp8 { group },
            (false, group) => Encoding::Int { bits: self.format.bits, group, offsets: self.zeros.is_some() },
        }
    }

    fn read(&self, rows: Range<usize>, block: &mut RowBlock) -> Result<()> {
        self.codes.read(rows.clone(), &mut block.bytes)?;
        let scales = self.scales()?;
        let groups = self.shape().1.div_ceil(self.block.1);
        let bands = rows.clone().map(|row| row / self.block.0);
        let cells = bands.flat_map(|band| (0..groups).map(move |group| (band, group)));
        let index = |(band, group)| {
            if self.scales_transposed { group * (scales.len() / groups) + band } else { band * groups + group }
        };
        block.scales.clear();
        block.scales.extend(cells.clone().map(|cell| scales[index(cell)]));

        let Some(grid) = &self.zeros else { return Ok(()) };
        let first = rows.start / self.block.0;
        let mut zeros = Vec::new();
        grid.read(first..rows.end.div_ceil(self.block.0), &mut zeros)?;
        // The bias wraps within the field: a zero point of 0 is stored as all ones.
        let spare = 8 - self.format.bits;
        let zero = |(band, group): (usize, usize)| {
            ((zeros[(band - first) * groups + group].wrapping_add(self.zero_bias) << spare) as i8) >> spare
        };
        block.offsets.clear();
        block.offsets.extend(cells.zip(&block.scales).map(|(cell, scale)| -f32::from(zero(cell)) * scale));
        Ok(())
    }
}
