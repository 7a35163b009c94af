//! One decoder layer. The forward operations are the decoder's own, in its order, so they give its bits.

use anyhow::Result;
use tokenmill_backend::{Backend, Input, Linear, Norm};
use tokenmill_cpu::backward::add_norm_gradient;
use tokenmill_cpu::{Cache, Cpu, Rows};

use super::batch::{Batch, Piece};
use super::kernels::{Kernels, MlpRows};
use super::{Pass, experts};
use crate::support::{FeedForward, Layer, norm_of};

/// Those of one piece, except for attention's inputs: its backward pass needs the whole sequence's.
#[derive(Default)]
pub struct Activations {
    query_key_value: Vec<[Rows; 3]>,
    attended: Rows,
    attention_end: BlockEnd,
    /// The residual between attention and the MLP.
    middle: Rows,
    mlp: MlpRows,
    mlp_end: BlockEnd,
    experts: experts::Scratch,
    d_attended: Rows,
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

impl Pass<'_> {
    pub(super) fn layer_forward(&mut self, layer: &Layer, batch: &mut Batch, residuals: &mut [Rows]) {
        let kernels = &mut self.kernels;
        let rows = &mut self.activations;
        let block = layer.mlp_block;
        for (piece, residual) in batch.pieces.iter().zip(residuals) {
            rows.attention_block(kernels, layer, (piece, 0), &mut batch.cache, residual);
            std::mem::swap(residual, &mut rows.middle);
            match layer.feed_forward {
                FeedForward::Dense(mlp) => {
                    kernels.mlp_begin(mlp, Input::Normed(residual, norm_of(block)), &mut rows.mlp);
                    rows.mlp_end.join(kernels, rows.mlp.gated(mlp), &mlp.down, &block.output_norm, residual);
                }
                FeedForward::Experts(experts) => {
                    let adapted = kernels.adapted(residual);
                    kernels.cpu.experts(experts, norm_of(block), residual, None, &adapted);
                    kernels.turn.share();
                }
            }
        }
    }

    /// Turns `d_residuals` from the gradients of the layer's outputs into those of its `inputs`.
    pub(super) fn layer_backward(
        &mut self,
        layer: &Layer,
        batch: &mut Batch,
        inputs: &[Rows],
        d_residuals: &mut [Rows],
    ) -> Result<()> {
        let Self { kernels, activations: rows, attention, .. } = self;
        let block = layer.attention_block;
        for (index, (piece, d_residual)) in batch.pieces.iter().zip(&mut *d_residuals).enumerate() {
            rows.attention_block(kernels, layer, (piece, index), &mut batch.cache, &inputs[index]);
            rows.feed_forward_backward(kernels, layer, d_residual)?;
            let d_output = rows.attention_end.gradient(kernels, &block.output_norm, d_residual);
            kernels.linear_backward(
                Input::Plain(&rows.attended),
                &[(&layer.mixer.output, d_output)],
                &mut rows.d_attended,
            )?;
            let projected = &rows.query_key_value[index];
            let rotations = &piece.rotations[layer.mixer.rope];
            attention.put(&layer.mixer.attention, piece.first_row, projected, rotations, &rows.d_attended);
        }
        attention.run(&layer.mixer.attention, &mut kernels.turn);
        for (index, (piece, d_residual)) in batch.pieces.iter().zip(d_residuals).enumerate() {
            let input = &inputs[index];
            let projected = &mut rows.query_key_value[index];
            attention.take(&layer.mixer.attention, piece.first_row, projected, &piece.rotations[layer.mixer.rope]);
            let d_outputs = [0, 1, 2].map(|part| (&layer.mixer.projections[part], &projected[part]));
            kernels.linear_backward(Input::Normed(input, norm_of(block)), &d_outputs, &mut rows.d_normed)?;
            add_norm_gradient(input, norm_of(block), &rows.d_normed, d_residual, kernels.machine);
        }
        Ok(())
    }
}

impl Activations {
    /// From the layer's input to [`Self::middle`]. Queries, keys and values stay in `slot`.
    fn attention_block(
        &mut self,
        kernels: &mut Kernels,
        layer: &Layer,
        (piece, slot): (&Piece, usize),
        cache: &mut Cache,
        input: &Rows,
    ) {
        if self.query_key_value.len() == slot {
            self.query_key_value.push(Default::default());
        }
        let [to_q, to_k, to_v] = [0, 1, 2].map(|part| &layer.mixer.projections[part]);
        let [q, k, v] = &mut self.query_key_value[slot];
        let block = layer.attention_block;
        let rotations = &piece.rotations[layer.mixer.rope];
        kernels
            .linear(Input::Normed(input, norm_of(block)), &mut [to_q.store_in(q), to_k.store_in(k), to_v.store_in(v)]);
        kernels.cpu.attention(&layer.mixer.attention, &piece.plan, [q, k, v], rotations, cache, &mut self.attended);
        kernels.turn.share();
        kernels.copy(input, &mut self.middle);
        self.attention_end.join(
            kernels,
            Input::Plain(&self.attended),
            &layer.mixer.output,
            &block.output_norm,
            &mut self.middle,
        );
    }

    /// Turns `d_residual` from the gradient of the layer's output into that of [`Self::middle`].
    fn feed_forward_backward(&mut self, kernels: &mut Kernels, layer: &Layer, d_residual: &mut Rows) -> Result<()> {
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
