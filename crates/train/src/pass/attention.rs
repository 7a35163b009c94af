//! The backward pass of a layer that attends.

use anyhow::Result;
use tokenmill_backend::{Activation, Backend, Input};
use tokenmill_cpu::backward::gate_gradient;
use tokenmill_cpu::{Cpu, Rows};
use tokenmill_model::AttentionBlock;

use super::Pass;
use super::batch::Batch;
use crate::support::{Layer, norm_of};

#[derive(Default)]
pub struct Scratch {
    /// For each piece, since a key's gradient needs the whole sequence.
    query_key_value: Vec<[Rows; 3]>,
    attended: Rows,
    gate: Rows,
    d_mixed: Rows,
}

impl Pass<'_> {
    /// Turns `d_residuals` from the gradients of the layer's outputs into those of its `inputs`.
    pub(super) fn attention_backward(
        &mut self,
        (layer, block): (&Layer, &AttentionBlock<Cpu>),
        batch: &mut Batch,
        inputs: &[Rows],
        d_residuals: &mut [Rows],
    ) -> Result<()> {
        let Self { kernels, layer_gradient, attention_gradient, .. } = self;
        let Scratch { query_key_value, attended, gate, d_mixed } = &mut self.attention;
        let [to_q, to_k, to_v] = [0, 1, 2].map(|part| &block.projections[part]);
        query_key_value.resize_with(batch.pieces.len().max(query_key_value.len()), Default::default);
        for (index, (piece, d_residual)) in batch.pieces.iter().zip(&mut *d_residuals).enumerate() {
            let start = (layer, &inputs[index]);
            let normed = Input::Normed(&inputs[index], norm_of(layer.mixer_block));
            let rotations = &piece.rotations[block.rope];
            let [q, k, v] = &mut query_key_value[index];
            kernels.linear(normed, &mut [to_q.store_in(q), to_k.store_in(k), to_v.store_in(v)]);
            kernels.cpu.attention(&block.attention, &piece.plan, [q, k, v], rotations, &mut batch.cache, attended);
            kernels.turn.share();
            if let Some(to_gate) = &block.gate {
                kernels.linear(normed, &mut [to_gate.store_in(gate)]);
                let mixed = Input::Gated { gate, up: attended, activation: Activation::Sigmoid };
                layer_gradient.back_to_mixer(kernels, start, (&block.output, mixed), d_residual, d_mixed)?;
                gate_gradient(gate, attended, Activation::Sigmoid, d_mixed, kernels.machine);
                layer_gradient.back_to_input(kernels, start, &[(to_gate, gate)], d_residual)?;
                std::mem::swap(attended, d_mixed);
            } else {
                let mixed = Input::Plain(attended);
                layer_gradient.back_to_mixer(kernels, start, (&block.output, mixed), d_residual, d_mixed)?;
            }
            attention_gradient.put(&block.attention, piece.first_row, &query_key_value[index], rotations, d_mixed);
        }
        attention_gradient.run(&block.attention, &mut kernels.turn);
        for (index, (piece, d_residual)) in batch.pieces.iter().zip(d_residuals).enumerate() {
            let projected = &mut query_key_value[index];
            attention_gradient.take(&block.attention, piece.first_row, projected, &piece.rotations[block.rope]);
            let d_outputs = [0, 1, 2].map(|part| (&block.projections[part], &projected[part]));
            layer_gradient.back_to_input(kernels, (layer, &inputs[index]), &d_outputs, d_residual)?;
        }
        Ok(())
    }
}
