//! A draft that a model is writing. It uses the request's sampling settings and noise, and so tends to agree.

use super::Candidate;
use crate::sampling::{Mask, RowOutput, SampleRequest, SamplingContext, masks};
use crate::{Constraint, guarded};

pub struct PartialDraft<'a> {
    pub candidate: &'a Candidate<'a>,
    constraint: Option<Box<dyn Constraint>>,
    /// The constraint's for the next token, where the device samples.
    mask: Option<Mask>,
    pub tokens: &'a mut Vec<u32>,
    /// The length at which it is done.
    len: usize,
    /// The row of the last pass that its next token is drawn from.
    pub row: usize,
}

impl<'a> PartialDraft<'a> {
    /// `None` if the request's constraint panics, which sampling from the target then reports.
    pub fn new(candidate: &'a Candidate, tokens: &'a mut Vec<u32>, len: usize, row: usize) -> Option<Self> {
        let constraint = guarded(|| candidate.constraint.map(Constraint::fork)).ok()?;
        Some(Self { candidate, constraint, mask: None, tokens, len, row })
    }

    pub fn is_done(&self) -> bool {
        self.tokens.len() == self.len
    }

    pub fn compute_mask(&mut self) {
        self.mask = self.constraint.as_deref_mut().and_then(|constraint| masks(constraint, &[]).pop());
    }

    pub fn request(&self, row: usize) -> SampleRequest<'_> {
        let context = SamplingContext { drafted: self.tokens, logprobs: None, ..self.candidate.context };
        SampleRequest { row, context, mask: self.mask.as_ref() }
    }

    pub fn draw(&mut self, row_output: &RowOutput) {
        let context = SamplingContext { drafted: self.tokens, logprobs: None, ..self.candidate.context };
        match context.choose_from(row_output, &mut self.constraint) {
            Ok(token) if self.candidate.may_draft(token.id) => self.tokens.push(token.id),
            // End the draft. If the request is at fault, sampling from the target reports it.
            _ => self.len = self.tokens.len(),
        }
    }
}
