//! Narrow products for plain AVX2, whose byte multiplication sums into 16 bits and so cannot take whole bytes of weight.
//!
//! It multiplies unsigned codes instead, and then each short run's sum by its span's multiplier. A weight is therefore
//! `code * multiplier - drop * centre` exactly, where other instruction sets round it to a byte, and the bits differ.
//! The centre is half of the codes' range. A form with offsets stores a drop after each multiplier, and in any other
//! the two are equal.
//!
//! Codes come in units of 32 inputs, which take one word per bit. Each byte of a word serves one input of a quad.

mod codes;
mod kernel;
mod row;

pub use codes::{pack_unit, unpack, widen};
pub use kernel::{Factors, MAX_PACKED_ROWS};
pub use row::{FactoredRow, MAX_INPUT, step_for_sums};

use super::compact::Code;

/// Quads in a unit.
const QUADS: usize = 8;

/// Of a form's unsigned codes. A table's levels stand in for its codes.
pub const fn bits(code: Code) -> u32 {
    if matches!(code, Code::Table) { 5 } else { code.bits() as u32 }
}

/// Whether the codes, or a table's levels, are small enough.
pub fn fits(code: Code, levels: [u8; 16]) -> bool {
    code.bits() <= 6 && levels.iter().all(|level| level % 8 == 0)
}
