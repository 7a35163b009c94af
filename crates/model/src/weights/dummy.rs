//! Made-up weights, for timing a model's shape without downloading it.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::ops::Range;
use std::sync::Arc;

use anyhow::Result;
use tokenmill_backend::{Encoding, Float, MatrixSource, RowBlock};

use super::scheme::{MX_GROUP, Method};
use super::{Scheme, Source, Weights, split_expert};
use crate::Role;

/// Rows that share a seed. Runs start at fixed rows, so that no value depends on how the matrix is read.
const RUN: usize = 32;

pub struct Dummy {
    pub scheme: Scheme,
    /// The type of what is not quantised.
    pub float: Float,
}

impl Weights for Dummy {
    fn matrix(&self, name: &str, shape: (usize, usize)) -> Result<Source> {
        let is_mxfp4 = self.scheme.method == Some(Method::Mxfp4) && split_expert(name).is_some();
        let mxfp4 = Encoding::Table { levels: Encoding::FP4_LEVELS, group: MX_GROUP };
        Ok(Noise::named(name, shape, if is_mxfp4 { mxfp4 } else { Encoding::Dense(self.float) }))
    }

    fn projection(&self, name: &str, shape: (usize, usize), role: Role) -> Result<Source> {
        // Published checkpoints do not quantise their routers.
        let encoding = match self.scheme.formats.first().filter(|_| role != Role::Router) {
            None => Encoding::Dense(self.float),
            Some(_) if self.scheme.method == Some(Method::Mxfp4) => return self.matrix(name, shape),
            Some(format) if format.is_fp4() => {
                Encoding::Table { levels: Encoding::FP4_LEVELS, group: format.block_in(shape).1 }
            }
            Some(format) if format.float => Encoding::Fp8 { group: format.block_in(shape).1 },
            Some(format) => {
                Encoding::Int { bits: format.bits, group: format.block_in(shape).1, offsets: !format.symmetric }
            }
        };
        Ok(Noise::named(name, shape, encoding))
    }

    fn vector(&self, name: &str, len: usize) -> Result<Vec<f32>> {
        Ok(vec![if name.ends_with(".bias") { 0.0 } else { 1.0 }; len])
    }

    fn has(&self, _: &str) -> bool {
        false
    }

    fn tower(&self, _: &[(&str, &str)]) -> Option<Arc<dyn Weights>> {
        Some(Arc::new(Self { scheme: Scheme::default(), float: self.float }))
    }

    fn norms_are_final(&self) -> bool {
        true
    }
}

/// Values of about 0.02 either side of zero.
struct Noise {
    seed: u64,
    shape: (usize, usize),
    encoding: Encoding,
}

impl Noise {
    fn named(name: &str, shape: (usize, usize), encoding: Encoding) -> Source {
        let mut hasher = DefaultHasher::new();
        name.hash(&mut hasher);
        Arc::new(Self { seed: hasher.finish(), shape, encoding })
    }
}

impl MatrixSource for Noise {
    fn shape(&self) -> (usize, usize) {
        self.shape
    }

    fn encoding(&self) -> Encoding {
        self.encoding
    }

    fn read(&self, rows: Range<usize>, block: &mut RowBlock) -> Result<()> {
        let width = if let Encoding::Dense(float) = self.encoding { float.bytes() } else { 1 };
        let first = rows.start / RUN * RUN;
        let row_bytes = self.shape.1 * width;
        block.bytes.resize((rows.end - first) * row_bytes, 0);
        for (start, run) in (first..).step_by(RUN).zip(block.bytes.chunks_mut(RUN * row_bytes)) {
            fastrand::Rng::with_seed(self.seed ^ start as u64).fill(run);
        }
        block.bytes.drain(..(rows.start - first) * row_bytes);
        let (group, scale) = match self.encoding {
            Encoding::Dense(float) => {
                let exponent = if float == Float::F16 { 0x24 } else { 0x3C };
                let high_bytes = block.bytes.iter_mut().skip(width - 1).step_by(width);
                for high in high_bytes {
                    *high = *high & 0x80 | exponent;
                }
                return Ok(());
            }
            Encoding::Int { bits, group, .. } => {
                block
                    .bytes
                    .iter_mut()
                    .for_each(|code| *code = (*code as i8 >> (8 - bits)).max(-127 >> (8 - bits)) as u8);
                (group, 0.03 / f32::from(1u16 << (bits - 1)))
            }
            Encoding::Fp8 { group } => {
                for code in block.bytes.iter_mut() {
                    *code = *code & 0x9E | 0x60;
                }
                (group, 1e-4)
            }
            Encoding::Table { group, .. } => {
                block.bytes.iter_mut().for_each(|code| *code &= 15);
                (group, 1.0 / 256.0)
            }
        };
        let groups = rows.len() * self.shape.1.div_ceil(group);
        block.scales = vec![scale; groups];
        block.offsets = vec![scale / 2.0; groups];
        Ok(())
    }
}
