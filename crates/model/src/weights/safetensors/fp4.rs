//! The tensors of MXFP4 and NVFP4 matrices. A byte holds two neighbouring codes, the first in its low nibble.

use std::ops::Range;
use std::sync::Arc;

use ::safetensors::Dtype;
use anyhow::{Result, bail, ensure};
use tokenmill_backend::{Encoding, MatrixSource, RowBlock, decode_e8m0, decode_fp8};

use super::Tensor;
use crate::weights::scheme::{MX_GROUP, Method, NV_GROUP};
use crate::weights::{Index, Scheme, Source, split_expert};

struct Fp4 {
    codes: Tensor,
    scales: Tensor,
    /// NVFP4 has one, and E4M3 scales. MXFP4 has none, and E8M0 scales.
    global_scale: Option<GlobalScale>,
    shape: (usize, usize),
    /// The rows in the tensors, which may stack experts.
    stored_rows: usize,
    first_row: usize,
}

struct GlobalScale {
    tensor: Tensor,
    /// compressed-tensors divides by it, and ModelOpt multiplies.
    divides: bool,
}

/// A linear layer of compressed-tensors or ModelOpt, whose `codes` are bytes.
pub fn open(
    tensors: &Index<Dtype>,
    scheme: &Scheme,
    name: &str,
    codes: Tensor,
    shape: (usize, usize),
) -> Result<Source> {
    let scales = tensors.get(&format!("{name}.weight_scale"))?;
    let (group, global_scale) = match scales.element {
        Dtype::U8 | Dtype::F8_E8M0 => (MX_GROUP, None),
        Dtype::F8_E4M3 => {
            let divides = scheme.method != Some(Method::ModelOpt);
            let suffix = if divides { "weight_global_scale" } else { "weight_scale_2" };
            let tensor = tensors.get(&format!("{name}.{suffix}"))?;
            ensure!(tensor.len == tensor.float()?.bytes(), "the tensor `{}` must be one value", tensor.name);
            (NV_GROUP, Some(GlobalScale { tensor, divides }))
        }
        other => bail!("the tensor `{}` is {other}, where F8_E4M3 or U8 belongs beside 4-bit floats", scales.name),
    };
    ensure!(
        scheme.formats.iter().any(|format| format.is_fp4() && format.block[1] == Some(group)),
        "`{}` has 4-bit floats in groups of {group}, which its `quantization_config` does not call for",
        codes.name
    );
    ensure!(shape.1.is_multiple_of(group), "the rows of `{}` are not whole groups of {group}", codes.name);
    codes.require_shape(&[shape.0, shape.1 / 2])?;
    scales.require_shape(&[shape.0, shape.1 / group])?;
    Ok(Arc::new(Fp4 { codes, scales, global_scale, shape, stored_rows: shape.0, first_row: 0 }))
}

/// An expert's matrix from gpt-oss's MXFP4 tensors, which stack all experts. `None` if there are no such tensors.
pub fn open_stacked(tensors: &Index<Dtype>, name: &str, shape: (usize, usize)) -> Result<Option<Source>> {
    let Some((experts, expert, projection)) = split_expert(name) else { return Ok(None) };
    let Some(codes) = tensors.find(&format!("{experts}.{projection}_blocks")) else { return Ok(None) };
    let scales = tensors.get(&format!("{experts}.{projection}_scales"))?;
    for tensor in [&codes, &scales] {
        ensure!(tensor.element == Dtype::U8, "the tensor `{}` is {}, not U8", tensor.name, tensor.element);
    }
    ensure!(shape.1.is_multiple_of(MX_GROUP), "the rows of `{}` are not whole groups of {MX_GROUP}", codes.name);
    let count = codes.shape.first().map_or(0, |&count| count).max(expert + 1);
    codes.require_shape(&[count, shape.0, shape.1 / MX_GROUP, MX_GROUP / 2])?;
    scales.require_shape(&[count, shape.0, shape.1 / MX_GROUP])?;
    let stored_rows = count * shape.0;
    let first_row = expert * shape.0;
    Ok(Some(Arc::new(Fp4 { codes, scales, global_scale: None, shape, stored_rows, first_row })))
}

impl GlobalScale {
    fn factor(&self) -> Result<f32> {
        let value = self.tensor.floats()?[0];
        let factor = if self.divides { value.recip() } else { value };
        ensure!(value.is_finite() && factor.is_finite(), "`{}` is {value}, which is no scale", self.tensor.name);
        Ok(factor)
    }
}

impl MatrixSource for Fp4 {
    fn shape(&self) -> (usize, usize) {
        self.shape
    }

    fn encoding(&self) -> Encoding {
        let group = if self.global_scale.is_some() { NV_GROUP } else { MX_GROUP };
        Encoding::Table { levels: Encoding::FP4_LEVELS, group }
    }

    fn read(&self, rows: Range<usize>, block: &mut RowBlock) -> Result<()> {
        let rows = self.first_row + rows.start..self.first_row + rows.end;
        let mut bytes = Vec::new();
        self.codes.read_rows(rows.clone(), self.stored_rows, &mut bytes)?;
        block.bytes.resize(2 * bytes.len(), 0);
        for (pair, byte) in block.bytes.as_chunks_mut().0.iter_mut().zip(&bytes) {
            *pair = [byte & 15, byte >> 4];
        }

        self.scales.read_rows(rows, self.stored_rows, &mut bytes)?;
        let factor = self.global_scale.as_ref().map(GlobalScale::factor).transpose()?;
        let scale = |code: u8| factor.map_or(decode_e8m0(code), |factor| decode_fp8(code) * factor);
        block.scales.clear();
        // The levels are doubled.
        block.scales.extend(bytes.iter().map(|&code| scale(code) / 2.0));
        ensure!(
            block.scales.iter().all(|scale| scale.is_finite()),
            "`{}` has a NaN or infinite scale",
            self.scales.name
        );
        Ok(())
    }
}
