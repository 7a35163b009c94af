//! The part of a layer's backward pass that is the same for every mixer.

use anyhow::Result;
use tokenmill_backend::{Backend, Input, Linear, Norm};
use tokenmill_cpu::backward::add_norm_gradient;
use tokenmill_cpu::{Cpu, Rows};

use super::experts;
use super::kernels::{Kernels, MlpRows};
use crate::support::{FeedForward, Layer, norm_of};

/// The activations of one piece.
#[derive(Default)]
pub struct LayerGradient {
    mixer_end: BlockEnd,
    /// The residual between the mixer and the MLP.
    middle: Rows,
    mlp: MlpRows,
    mlp_end: BlockEnd,
    experts: experts::Scratch,
    d_normed: Rows,
}

/// A block's output on its way to a norm, in the families that have one there.
#[derive(Default)]
struct BlockEnd {
    unnormed: Rows,
    d_unnormed: Rows,
}

impl BlockEnd {
    /// Adds a block's last projection to the residual.
    fn join(
        &mut self,
        kernels: &mut Kernels,
        input: Input<Cpu>,
        last: &Linear<Cpu>,
        norm: &Option<Norm<Cpu>>,
        residual: &mut Rows,
    ) {
        let Some(norm) = norm else { return kernels.linear(input, &mut [last.add_to(residual)]) };
        kernels.linear(input, &mut [last.store_in(&mut self.unnormed)]);
        kernels.cpu.add_normed(&self.unnormed, norm, residual);
    }

    /// The gradient of that projection's output.
    fn gradient<'a>(&'a mut self, kernels: &Kernels, norm: &Option<Norm<Cpu>>, d_residual: &'a Rows) -> &'a Rows {
        let Some(norm) = norm else { return d_residual };
        self.d_unnormed.clear(d_residual.len(), d_residual.width());
        add_norm_gradient(&self.unnormed, norm, d_residual, &mut self.d_unnormed, kernels.machine);
        &self.d_unnormed
    }
}

impl LayerGradient {
    /// Goes forward from the mixer's `last` projection to the end of the layer, and back.
    ///
    /// It sets the gradient of `mixed`, and turns `d_residual` into that of the residual after the mixer.
    pub fn back_to_mixer(
        &mut self,
        kernels: &mut Kernels,
        (layer, input): (&Layer, &Rows),
        (last, mixed): (&Linear<Cpu>, Input<Cpu>),
        d_residual: &mut Rows,
        d_mixed: &mut Rows,
    ) -> Result<()> {
        let norm = &layer.mixer_block.output_norm;
        kernels.copy(input, &mut self.middle);
        self.mixer_end.join(kernels, mixed, last, norm, &mut self.middle);
        self.through_feed_forward(kernels, layer, d_residual)?;
        let d_output = self.mixer_end.gradient(kernels, norm, d_residual);
        kernels.linear_backward(mixed, &[(last, d_output)], d_mixed)
    }

    /// Adds to `d_residual` what flows to the layer's `input` from some of the mixer's first projections.
    pub fn back_to_input(
        &mut self,
        kernels: &mut Kernels,
        (layer, input): (&Layer, &Rows),
        d_outputs: &[(&Linear<Cpu>, &Rows)],
        d_residual: &mut Rows,
    ) -> Result<()> {
        let norm = norm_of(layer.mixer_block);
        kernels.linear_backward(Input::Normed(input, norm), d_outputs, &mut self.d_normed)?;
        add_norm_gradient(input, norm, &self.d_normed, d_residual, kernels.machine);
        Ok(())
    }

    /// Turns `d_residual` from the gradient of the layer's output into that of [`Self::middle`].
    fn through_feed_forward(&mut self, kernels: &mut Kernels, layer: &Layer, d_residual: &mut Rows) -> Result<()> {
        let block = layer.mlp_block;
        let middle = &self.middle;
        let normed = || Input::Normed(middle, norm_of(block));
        match layer.feed_forward {
            FeedForward::Dense(mlp) => {
                kernels.mlp_begin(mlp, normed(), &mut self.mlp);
                // Only a norm's gradient depends on what the down projection gave.
                if block.output_norm.is_some() {
                    kernels.linear(self.mlp.gated(mlp), &mut [mlp.down.store_in(&mut self.mlp_end.unnormed)]);
                }
                let d_output = self.mlp_end.gradient(kernels, &block.output_norm, d_residual);
                kernels.mlp_backward(mlp, normed(), &mut self.mlp, d_output, &mut self.d_normed)?;
            }
            FeedForward::Experts(experts) => {
                self.experts.backward(kernels, experts, (middle, norm_of(block)), d_residual, &mut self.d_normed)?;
            }
        }
        add_norm_gradient(middle, norm_of(block), &self.d_normed, d_residual, kernels.machine);
        Ok(())
    }
}
