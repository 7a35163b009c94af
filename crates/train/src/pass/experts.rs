//! The backward pass of a mixture of experts. Gradients flow through the router's weights, but not through its choice.

use anyhow::Result;
use tokenmill_backend::{Activation, Backend, Choice, Experts, Input, Linear, Mlp, Norm};
use tokenmill_cpu::backward::gate_gradient;
use tokenmill_cpu::{Cpu, Rows};
use tokenmill_model::MoeBlock;

use super::kernels::{Kernels, MlpRows};

#[derive(Default)]
pub struct Scratch {
    logits: Rows,
    d_logits: Rows,
    d_routed: Rows,
    /// The shared expert's gate, and what that multiplies.
    weight: Rows,
    inner: Rows,
    /// The rest are one expert's.
    input: Rows,
    mlp: MlpRows,
    output: Rows,
    d_output: Rows,
    d_input: Rows,
}

impl Scratch {
    /// Sets `d_normed`, the gradient of `norm(input)`.
    pub fn backward(
        &mut self,
        kernels: &mut Kernels,
        block: &MoeBlock<Cpu>,
        (input, norm): (&Rows, &Norm<Cpu>),
        d_output: &Rows,
        d_normed: &mut Rows,
    ) -> Result<()> {
        self.through_routed(kernels, &block.experts, (input, norm), d_output, d_normed)?;
        if let Some(shared) = &block.shared {
            let to_weight = block.shared_gate.as_ref().expect("training refuses a shared expert without a gate");
            self.through_shared(kernels, (shared, to_weight), Input::Normed(input, norm), d_output)?;
            kernels.cpu.add(&self.d_input, d_normed);
        }
        Ok(())
    }

    /// Sets [`Self::d_input`].
    fn through_shared(
        &mut self,
        kernels: &mut Kernels,
        (mlp, to_weight): (&Mlp<Cpu>, &Linear<Cpu>),
        input: Input<Cpu>,
        d_output: &Rows,
    ) -> Result<()> {
        let Self { weight, inner, mlp: rows, d_input, .. } = self;
        kernels.mlp_begin(mlp, input, rows);
        kernels.linear(input, &mut [to_weight.store_in(weight)]);
        let MlpRows { gate, up, d_gated } = rows;
        kernels.cpu.activate([gate, up], mlp.activation, inner);
        let weighted = Input::Gated { gate: weight, up: inner, activation: Activation::Sigmoid };
        kernels.linear_backward(weighted, &[(&mlp.down, d_output)], d_gated)?;
        gate_gradient(weight, inner, Activation::Sigmoid, d_gated, kernels.machine);
        gate_gradient(gate, up, mlp.activation, inner, kernels.machine);
        kernels.linear_backward(input, &[(mlp.gated()[0], gate), (&mlp.up, up), (to_weight, weight)], d_input)
    }

    fn through_routed(
        &mut self,
        kernels: &mut Kernels,
        layer: &Experts<Cpu>,
        (input, norm): (&Rows, &Norm<Cpu>),
        d_output: &Rows,
        d_normed: &mut Rows,
    ) -> Result<()> {
        kernels.linear(Input::Normed(input, norm), &mut [layer.router.store_in(&mut self.logits)]);
        let by_token: Vec<_> =
            (0..input.len()).flat_map(|row| layer.routing.route(row, self.logits.values(row))).collect();
        let mut by_expert: Vec<_> = by_token.iter().collect();
        by_expert.sort_by_key(|choice| choice.expert);
        self.d_logits.clear(input.len(), layer.experts.len());
        d_normed.clear(input.len(), input.width());

        for choices in by_expert.chunk_by(|a, b| a.expert == b.expert) {
            let mlp = &layer.experts[choices[0].expert];
            let tokens = Vec::from_iter(choices.iter().map(|c| c.token));
            kernels.cpu.gather(input, &tokens, &mut self.input);
            kernels.cpu.gather(d_output, &tokens, &mut self.d_output);
            kernels.mlp_begin(mlp, Input::Normed(&self.input, norm), &mut self.mlp);
            kernels.linear(self.mlp.gated(mlp), &mut [mlp.down.store_in(&mut self.output)]);
            for (row, (choice, d_output)) in choices.iter().zip(self.d_output.iter_mut()).enumerate() {
                for value in d_output.iter_mut() {
                    *value *= choice.weight;
                }
                let d_log_weight = d_output.iter().zip(self.output.values(row)).map(|(d, value)| d * value).sum();
                self.d_logits.values_mut(choice.token)[choice.expert] = d_log_weight;
            }
            let normed = Input::Normed(&self.input, norm);
            kernels.mlp_backward(mlp, normed, &mut self.mlp, &self.d_output, &mut self.d_input)?;
            for (row, &token) in tokens.iter().enumerate() {
                add(self.d_input.values(row), d_normed.values_mut(token));
            }
        }

        for (choices, d_logits) in by_token.chunks(layer.routing.per_token).zip(self.d_logits.iter_mut()) {
            through_softmax(choices, self.logits.values(choices[0].token), layer.routing.renormalize, d_logits);
        }
        kernels.linear_backward(Input::Normed(input, norm), &[(&layer.router, &self.d_logits)], &mut self.d_routed)?;
        for (token, sum) in d_normed.iter_mut().enumerate() {
            add(self.d_routed.values(token), sum);
        }
        Ok(())
    }
}

/// Turns the gradients of the logarithms of a token's weights into those of its logits.
fn through_softmax(choices: &[Choice], logits: &[f32], renormalize: bool, gradients: &mut [f32]) {
    let total: f32 = gradients.iter().sum();
    if renormalize {
        return choices.iter().for_each(|choice| gradients[choice.expert] -= total * choice.weight);
    }
    let best = choices.iter().max_by(|a, b| a.weight.total_cmp(&b.weight)).expect("a token has experts");
    for (gradient, logit) in gradients.iter_mut().zip(logits) {
        *gradient -= total * best.weight * (logit - logits[best.expert]).exp();
    }
}

fn add(values: &[f32], sums: &mut [f32]) {
    for (sum, value) in sums.iter_mut().zip(values) {
        *sum += value;
    }
}
