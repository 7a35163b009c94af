//! What a product is asked for.

use std::marker::PhantomData;
use std::ops::Range;

use tokenmill_backend::Linear;

use super::Form;
use super::compact::FEW_ROWS;
use super::input::Method;
use crate::Cpu;
use crate::memory::Line;
use crate::pool::SharedMut;
use crate::rows::padded_lines;

/// One layer applied to some rows of the input.
pub struct Job<'a> {
    pub(super) layer: &'a Linear<Cpu>,
    pub(super) rows: Range<usize>,
    pub(super) out: SharedMut<Line>,
    pub(super) add: bool,
    borrow: PhantomData<&'a mut [Line]>,
}

impl<'a> Job<'a> {
    /// `out` has one padded row for each of `rows`.
    pub fn new(layer: &'a Linear<Cpu>, rows: Range<usize>, out: &'a mut [Line], add: bool) -> Self {
        let outputs = layer.matrix.outputs();
        assert_eq!(out.len(), rows.len() * padded_lines(outputs));
        assert!(layer.bias.as_ref().is_none_or(|bias| bias.len == outputs));
        Self { layer, rows, out: SharedMut::new(out.as_mut_ptr()), add, borrow: PhantomData }
    }

    /// Whether all of its tasks are byte products, given the input's `method`.
    pub(super) fn reads_only_bytes(&self, method: Method) -> bool {
        method == Method::Bytes && self.rows.len() >= method.min_rows()
    }

    /// Whether it may apply offsets to the sums of the activations.
    pub(super) fn needs_sums(&self, method: Method) -> bool {
        let has_offsets =
            matches!(self.layer.matrix.layout.form, Form::Compact(compact) if compact.offsets && !compact.is_factored);
        has_offsets && self.rows.len() <= FEW_ROWS && !self.reads_only_bytes(method)
    }
}
