//! Exchanges between ranks that do not pass through the host.

use std::ops::Range;

use crate::{Activation, AdaptedRows, Backend, Linear, Norm, Routing};

/// Every rank makes the same calls in the same order. Values are only moved, so they keep their bits.
pub trait Collective<B: Backend> {
    /// Copies some columns of this rank's rows.
    fn take_columns(&mut self, rows: &B::Rows, columns: Range<usize>, out: &mut B::Rows);
    /// Gives every rank whole rows. `cuts` are each rank's columns, and `own` has this rank's.
    fn join_columns(&mut self, own: &B::Rows, cuts: &[Range<usize>], out: &mut B::Rows);
    /// As [`Backend::experts`], to the bit.
    fn divided_experts(
        &mut self,
        experts: &DividedExperts<B>,
        norm: &Norm<B>,
        residual: &mut B::Rows,
        out: Option<&mut B::Rows>,
        adapted: &AdaptedRows,
    );
}

/// One rank's part of [`crate::Experts`].
pub struct DividedExperts<'a, B: Backend> {
    pub router: &'a Linear<B>,
    /// Each rank's experts.
    pub cuts: Vec<Range<usize>>,
    /// The [`crate::Mlp::linears`] of each of this rank's in turn.
    pub own: Vec<&'a Linear<B>>,
    pub has_gates: bool,
    pub activation: Activation,
    pub routing: &'a Routing,
}
