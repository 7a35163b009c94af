//! The forward and backward passes over some examples.
//!
//! The forward pass runs the decoder's own blocks, so it has the sampler's bits. It keeps each layer's input, and the
//! recurrent states between pieces. The backward pass computes a layer again just before it needs its activations.

mod attention;
mod batch;
mod delta_net;
mod experts;
mod head;
mod kernels;
mod layer;
mod peak;

use anyhow::Result;
use tokenmill_backend::Backend;
use tokenmill_cpu::backward::AttentionGradient;
use tokenmill_cpu::{Cpu, Rows};
use tokenmill_engine::{Adapter, SharedModel};
use tokenmill_model::{BlockRunner, Layers};

use self::batch::Batch;
use self::kernels::Kernels;
use self::layer::LayerGradient;
pub use self::peak::peak_bytes;
use crate::lora::Gradients;
use crate::support::Mixer;
use crate::{Example, Loss, support};

struct Pass<'a> {
    model: &'a SharedModel,
    weights: &'a Layers<Cpu>,
    examples: &'a [Example],
    loss: Loss,
    logprobs: Vec<Vec<f32>>,
    kernels: Kernels<'a>,
    blocks: BlockRunner<Rows>,
    layer_gradient: LayerGradient,
    attention_gradient: AttentionGradient,
    attention: attention::Scratch,
    delta_net: delta_net::Scratch,
    head: head::Scratch,
}

/// Returns each example's logprobs, and adds to `gradients` if there are any.
pub fn run(
    model: &SharedModel,
    weights: &Layers<Cpu>,
    adapter: &Adapter,
    examples: &[Example],
    loss: Loss,
    gradients: Option<&mut Gradients>,
) -> Result<Vec<Vec<f32>>> {
    let (learning, scored): (Vec<_>, Vec<_>) = (0..examples.len())
        .partition(|&index| gradients.is_some() && loss.factors(&examples[index]).iter().any(|&factor| factor != 0.0));
    let mut pass = Pass {
        model,
        weights,
        examples,
        loss,
        logprobs: examples.iter().map(|example| vec![0.0; example.targets.len()]).collect(),
        kernels: Kernels::new(model, adapter, gradients.map_or(&mut [], Vec::as_mut_slice)),
        blocks: Default::default(),
        layer_gradient: Default::default(),
        attention_gradient: AttentionGradient::new(&batch::layout(model), &model.devices.cpu.machine),
        attention: Default::default(),
        delta_net: Default::default(),
        head: Default::default(),
    };
    let mut inputs = Vec::new();
    for (indices, learns) in [(learning, true), (scored, false)] {
        for members in batch::group(examples, &indices) {
            let mut batch = Batch::new(model, &mut pass.kernels.cpu, adapter, examples, members, learns)?;
            pass.run(&mut batch, &mut inputs)?;
        }
    }
    Ok(pass.logprobs)
}

impl Pass<'_> {
    /// `inputs` holds each piece's input to each layer.
    fn run(&mut self, batch: &mut Batch, inputs: &mut Vec<Vec<Rows>>) -> Result<()> {
        let weights = self.weights;
        let pieces = batch.pieces.len();
        let layers = support::layers(weights);
        let through_layers = batch.learns && self.kernels.adapts_other_than(&weights.head);
        inputs.resize_with(if through_layers { layers.len() } else { 0 }, Vec::new);
        for inputs in inputs.iter_mut() {
            inputs.resize_with(pieces, Rows::default);
        }

        let mut residuals: Vec<_> = std::iter::repeat_with(Rows::default).take(pieces).collect();
        let table = weights.embedding.as_ref().unwrap_or(&weights.head.matrix);
        for (piece, residual) in batch.pieces.iter().zip(&mut residuals) {
            self.kernels.cpu.embed(table, piece.step.tokens(), self.model.spec.embedding_scale, residual);
        }
        for (index, layer) in layers.iter().enumerate() {
            for (kept, residual) in inputs.get_mut(index).into_iter().flatten().zip(&residuals) {
                self.kernels.copy(residual, kept);
            }
            let Kernels { cpu, turn, .. } = &mut self.kernels;
            for (piece, residual) in batch.pieces.iter().zip(&mut residuals) {
                for block in [layer.mixer_block, layer.mlp_block] {
                    let context = (&piece.step, &piece.rotations[..], &mut batch.cache);
                    self.blocks.run(cpu, block, context, residual, || turn.share());
                }
            }
        }

        for (piece, residual) in batch.pieces.iter().zip(&mut residuals) {
            self.head(piece, batch.learns, residual)?;
        }
        let mut d_residuals = residuals;
        if through_layers {
            self.attention_gradient.begin(batch.lengths.iter().copied());
        }
        for (layer, inputs) in layers.iter().zip(inputs).rev() {
            match layer.mixer {
                Mixer::Attention(block) => self.attention_backward((layer, block), batch, inputs, &mut d_residuals)?,
                Mixer::DeltaNet(block) => self.delta_net_backward((layer, block), batch, inputs, &mut d_residuals)?,
            }
        }
        Ok(())
    }
}
