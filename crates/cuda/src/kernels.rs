//! The kernels' names.

use std::fmt::{Display, Formatter, Result};

/// How weights are coded, as `Code` in `layout.cuh`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Code {
    F16,
    Fp8,
    Int8,
    Int4,
    Fp4,
    /// FP8 weights that meet FP8 inputs.
    Fp8Native,
    F32,
}

/// The instruction that multiplies.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Products {
    /// No tensor cores, in attention either.
    Fma,
    Mma,
    Wgmma,
}

/// The results of one job of a product.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Tile {
    pub rows: usize,
    pub outputs: usize,
}

impl Tile {
    pub const MAX_ROWS: usize = 128;
    pub const WIDEST: Self = Self { rows: 128, outputs: 256 };
    /// The widest tile, with half of its outputs for the gate.
    pub const GATED: Self = Self { outputs: Self::WIDEST.outputs / 2, ..Self::WIDEST };
}

impl Products {
    /// From the smallest to the largest, each with about the cycles that an H100's processor takes for a chunk of it.
    pub fn tiles(self) -> impl Iterator<Item = (Tile, usize)> {
        let sizes: &[_] = match self {
            Self::Fma => &[(8, 8, 1)],
            Self::Mma => &[(8, 64, 600), (32, 64, 900), (64, 128, 1800)],
            Self::Wgmma => &[
                (8, 64, 320),
                (16, 64, 360),
                (32, 64, 560),
                (64, 64, 690),
                (64, 128, 950),
                (128, 128, 1600),
                (128, 256, 2700),
            ],
        };
        sizes.iter().map(|&(rows, outputs, cycles)| (Tile { rows, outputs }, cycles))
    }

    /// Whether `product_narrow.cu` has the kernel.
    pub fn is_narrow(self, tile: Tile) -> bool {
        self == Self::Wgmma && tile.rows <= 16
    }

    /// Hopper's blocks do several jobs each.
    pub fn blocks(self, tile: Tile, jobs: usize, processors: usize) -> usize {
        const MAX_NARROW_JOBS: usize = 64;
        match self {
            Self::Wgmma if self.is_narrow(tile) => {
                jobs.min(jobs.div_ceil(MAX_NARROW_JOBS).next_multiple_of(processors))
            }
            Self::Wgmma => jobs.min(processors),
            Self::Fma | Self::Mma => jobs,
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum AttentionKernel {
    /// For prompts and shared prefixes, and for decode with many of the widest heads.
    Mma,
    /// For prompts and shared prefixes.
    Wgmma,
    Decode,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Kernel {
    Named(&'static str),
    Product(Products, Code, Tile),
    /// Hopper's, for a gate and what it gates. Its tile is [`Tile::GATED`].
    GatedProduct(Code),
    Attention {
        kind: AttentionKernel,
        is_fp8: bool,
        padded_size: usize,
    },
}

impl From<&'static str> for Kernel {
    fn from(name: &'static str) -> Self {
        Self::Named(name)
    }
}

impl Display for Kernel {
    fn fmt(&self, formatter: &mut Formatter) -> Result {
        match *self {
            Self::Named(name) => formatter.write_str(name),
            Self::Product(products, code, Tile { rows, outputs }) => {
                formatter.write_str(&format!("{products:?}_{code:?}_{rows}x{outputs}").to_lowercase())
            }
            Self::GatedProduct(code) => formatter.write_str(&format!("wgmma_gated_{code:?}").to_lowercase()),
            Self::Attention { kind, is_fp8, padded_size } => {
                let cache = if is_fp8 { "fp8" } else { "f16" };
                formatter.write_str(&format!("{kind:?}_attention_{cache}_{padded_size}").to_lowercase())
            }
        }
    }
}

/// Defines a kernel's arguments, or a record that it reads, with the layout of the C++ struct of the same name.
macro_rules! records {
    ($($(#[$meta:meta])* $visibility:vis struct $name:ident $fields:tt)*) => {$(
        $(#[$meta])*
        #[derive(Clone, Copy, Default, bytemuck::Pod, bytemuck::Zeroable)]
        #[repr(C)]
        $visibility struct $name $fields
    )*};
}

pub(crate) use records;

/// A count as kernels take it.
pub fn int(count: usize) -> i32 {
    count.try_into().expect("counts fit 31 bits")
}
