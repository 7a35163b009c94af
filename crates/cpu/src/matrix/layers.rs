//! Applying layers to one input: quantising it, the products, and the adapters' updates.

use tokenmill_backend::AdaptedRows;

use super::input::{Format, Method, Quantized, RowSource};
use super::low_rank::adapt;
use super::multiply::{Job, multiply};
use crate::{Machine, Precision};

/// The input for wide matrices, and for narrow ones.
#[derive(Default)]
pub struct Operands([Quantized; 2]);

impl Operands {
    /// `places` are as in [`Quantized::fill`].
    pub fn apply<R: RowSource>(
        &mut self,
        (source, places): (R, Option<&[usize]>),
        jobs: &[Job],
        adapted: &AdaptedRows,
        (precision, machine): (Precision, &Machine),
    ) {
        for (input, is_narrow) in self.0.iter_mut().zip([false, true]) {
            let own = Vec::from_iter(
                jobs.iter().filter(|job| (R::MAY_NARROW && job.layer.matrix.layout.is_narrow()) == is_narrow),
            );
            let Some(rows) = own.iter().map(|job| job.rows.len()).max() else { continue };
            let method = Method::best(machine.isa, rows, precision, is_narrow);
            let has_sums = own.iter().any(|job| job.needs_sums());
            input.fill(&source, places, Format { precision, is_narrow, method, has_sums }, machine);
            multiply(input, &own, machine);
            adapt(input, &own, adapted, machine);
        }
    }
}
