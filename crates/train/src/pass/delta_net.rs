//! The backward pass of a layer with gated DeltaNet.
//!
//! Pieces go last to first. Each is computed again from the state that the forward pass left before it.

use anyhow::Result;
use tokenmill_backend::{Activation, Backend, Input, ScanInput};
use tokenmill_cpu::backward::{ConvolutionGradient, ScanGradient, gate_gradient, group_norm_gradient};
use tokenmill_cpu::{Cache, Cpu, Plan, Rows};
use tokenmill_model::{DeltaNetBlock, Recurrence};

use super::Pass;
use super::batch::Batch;
use super::kernels::Kernels;
use crate::support::{Layer, norm_of};

#[derive(Default)]
pub struct Scratch {
    /// In the order of [`DeltaNetBlock::projections`].
    projected: [Rows; 5],
    convolved: [Rows; 3],
    scanned: Rows,
    normed: Rows,
    gate: Rows,
    d_mixed: Rows,
    convolutions: [ConvolutionGradient; 3],
    scan: ScanGradient,
}

impl Pass<'_> {
    /// Turns `d_residuals` from the gradients of the layer's outputs into those of its `inputs`.
    pub(super) fn delta_net_backward(
        &mut self,
        (layer, block): (&Layer, &DeltaNetBlock<Cpu>),
        batch: &mut Batch,
        inputs: &[Rows],
        d_residuals: &mut [Rows],
    ) -> Result<()> {
        let Self { kernels, layer_gradient, delta_net: rows, .. } = self;
        for ((piece, input), d_residual) in batch.pieces.iter().zip(inputs).zip(d_residuals).rev() {
            let normed = Input::Normed(input, norm_of(layer.mixer_block));
            rows.forward(kernels, block, normed, (&piece.plan, &mut batch.cache));
            let mixed = Input::Gated { gate: &rows.gate, up: &rows.normed, activation: Activation::Silu };
            let last = (&block.output, mixed);
            layer_gradient.back_to_mixer(kernels, (layer, input), last, d_residual, &mut rows.d_mixed)?;
            rows.backward(kernels, block, (&piece.plan, &mut batch.cache));
            let d_outputs = block.projections.iter().zip(&rows.projected).chain([(&block.gate, &rows.gate)]);
            layer_gradient.back_to_input(kernels, (layer, input), &Vec::from_iter(d_outputs), d_residual)?;
        }
        Ok(())
    }
}

impl Scratch {
    /// Up to the two factors that the last projection reads.
    fn forward(
        &mut self,
        kernels: &mut Kernels,
        block: &DeltaNetBlock<Cpu>,
        input: Input<Cpu>,
        (plan, cache): (&Plan, &mut Cache),
    ) {
        let Recurrence { convolutions, scan } = &block.recurrence;
        let outputs = block.projections.iter().zip(&mut self.projected).map(|(layer, rows)| layer.store_in(rows));
        kernels.linear(input, &mut Vec::from_iter(outputs));
        kernels.linear(input, &mut [block.gate.store_in(&mut self.gate)]);
        for ((layer, rows), out) in convolutions.iter().zip(&self.projected).zip(&mut self.convolved) {
            kernels.cpu.convolve(layer, plan, rows, cache, out);
        }
        let [.., betas, time_steps] = &self.projected;
        let input = ScanInput { query_key_value: self.convolved.each_ref(), time_steps, betas: Some(betas) };
        kernels.cpu.scan(scan, plan, input, cache, &mut self.scanned);
        kernels.cpu.normalize(&self.scanned, &block.norm, scan.shape.value_size, &mut self.normed);
        kernels.turn.share();
    }

    /// From [`Self::d_mixed`], replaces the projections and the gate with their gradients.
    fn backward(&mut self, kernels: &mut Kernels, block: &DeltaNetBlock<Cpu>, (plan, cache): (&Plan, &mut Cache)) {
        let Recurrence { convolutions, scan } = &block.recurrence;
        let machine = kernels.machine;
        gate_gradient(&mut self.gate, &mut self.normed, Activation::Silu, &self.d_mixed, machine);
        group_norm_gradient(&self.scanned, &block.norm, scan.shape.value_size, &mut self.normed, machine);
        let [.., betas, time_steps] = &mut self.projected;
        let [q, k, v] = &mut self.convolved;
        self.scan.backward(scan, (plan, cache), [q, k, v, betas, time_steps], &self.normed, machine);
        kernels.turn.share();
        for (part, gradient) in self.convolutions.iter_mut().enumerate() {
            let input = &mut self.projected[part];
            gradient.backward(&convolutions[part], (plan, cache), input, &mut self.convolved[part], machine);
        }
        kernels.turn.share();
    }
}
