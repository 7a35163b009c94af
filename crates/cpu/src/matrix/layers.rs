//! Applying layers to one input: quantising it, the products, and the adapters' updates.

use tokenmill_backend::AdaptedRows;

use super::Job;
use super::forecast::Forecast;
use super::input::{Format, Method, Quantized, RowSource, Width};
use super::low_rank::adapt;
use super::multiply::{Order, multiply};
use crate::{Machine, Precision};

#[derive(Default)]
pub struct Operands {
    /// One at each [`Width`].
    inputs: [Quantized; 3],
    forecast: Forecast,
}

impl Operands {
    /// `places` are as in [`Quantized::fill`].
    pub fn apply<R: RowSource>(
        &mut self,
        (source, places): (R, Option<&[usize]>),
        (jobs, order): (&[Job], Order),
        adapted: &AdaptedRows,
        (precision, machine): (Precision, &Machine),
    ) {
        let width_of = |job: &Job| if R::MAY_NARROW { job.layer.matrix.layout.width() } else { Width::Wide };
        for (input, width) in self.inputs.iter_mut().zip([Width::Wide, Width::Narrow, Width::Factored]) {
            let own = Vec::from_iter(jobs.iter().filter(|job| width_of(job) == width));
            let Some(rows) = own.iter().map(|job| job.rows.len()).max() else { continue };
            let method = Method::best(machine.isa, rows, precision, width);
            let has_sums = own.iter().any(|job| job.needs_sums(method));
            let drops_values = adapted.groups().is_empty() && own.iter().all(|job| job.reads_only_bytes(method));
            input.fill(&source, places, Format { precision, width, method, has_sums, drops_values }, machine);
            multiply(input, &own, order, &mut self.forecast, machine);
            adapt(input, &own, adapted, machine);
        }
    }
}
