//! Adapted linear layers in both directions. After each operation, the engine may have a turn.

use anyhow::Result;
use tokenmill_backend::{AdaptedRows, Backend, Input, Linear, Mlp, Output};
use tokenmill_cpu::backward::{LowRankGradient, Transposer, evaluate, gate_gradient};
use tokenmill_cpu::{Cpu, Machine, Rows, Turn};
use tokenmill_engine::{Adapter, SharedModel};

pub struct Kernels<'a> {
    pub cpu: Cpu,
    pub machine: &'a Machine,
    pub turn: Turn,
    adapter: &'a Adapter,
    gradients: &'a mut [Option<LowRankGradient>],
    transposer: Transposer,
    evaluated: Rows,
}

/// An MLP's activations, which [`Kernels::mlp_backward`] uses up.
#[derive(Default)]
pub struct MlpRows {
    pub gate: Rows,
    pub up: Rows,
    pub d_gated: Rows,
}

impl MlpRows {
    /// The input of the down projection.
    pub fn gated(&self, mlp: &Mlp<Cpu>) -> Input<'_, Cpu> {
        Input::Gated { gate: &self.gate, up: &self.up, activation: mlp.activation }
    }
}

impl<'a> Kernels<'a> {
    pub fn new(model: &'a SharedModel, adapter: &'a Adapter, gradients: &'a mut [Option<LowRankGradient>]) -> Self {
        Self {
            cpu: model.backend(),
            machine: &model.devices.cpu.machine,
            turn: model.devices.cpu.machine.turns.take(),
            adapter,
            gradients,
            transposer: Transposer::new(&model.devices.cpu.machine, model.devices.cpu.precision),
            evaluated: Rows::default(),
        }
    }

    pub fn adapts_other_than(&self, layer: &Linear<Cpu>) -> bool {
        self.gradients.iter().enumerate().any(|(id, gradient)| id != layer.id && gradient.is_some())
    }

    fn adapted(&self, rows: &Rows) -> AdaptedRows {
        AdaptedRows::new(std::iter::repeat_n(Some(self.adapter), rows.len()))
    }

    pub fn copy(&mut self, from: &Rows, to: &mut Rows) {
        self.cpu.gather(from, &(0..from.len()).collect::<Vec<_>>(), to);
    }

    pub fn linear(&mut self, input: Input<Cpu>, outputs: &mut [Output<Cpu>]) {
        let (Input::Plain(rows) | Input::Normed(rows, _) | Input::Gated { gate: rows, .. }) = input;
        let adapted = self.adapted(rows);
        self.cpu.linear(input, outputs, &adapted);
        self.turn.share();
    }

    /// From the gradient of each layer's output, sets that of the values which `input` stands for.
    pub fn linear_backward(
        &mut self,
        input: Input<Cpu>,
        d_outputs: &[(&Linear<Cpu>, &Rows)],
        d_input: &mut Rows,
    ) -> Result<()> {
        let input = evaluate(input, &mut self.evaluated, self.machine);
        d_input.clear(input.len(), input.width());
        for (layer, d_output) in d_outputs {
            self.transposer.multiply_add(d_output, &layer.matrix, d_input)?;
            if let Some(gradient) = &mut self.gradients[layer.id] {
                gradient.backward(input, d_output, d_input, self.machine);
            }
            self.turn.share();
        }
        Ok(())
    }

    /// The part of an MLP before its down projection.
    pub fn mlp_begin(&mut self, mlp: &Mlp<Cpu>, input: Input<Cpu>, rows: &mut MlpRows) {
        self.linear(input, &mut [mlp.gated()[0].store_in(&mut rows.gate), mlp.up.store_in(&mut rows.up)]);
    }

    pub fn mlp_backward(
        &mut self,
        mlp: &Mlp<Cpu>,
        input: Input<Cpu>,
        rows: &mut MlpRows,
        d_output: &Rows,
        d_input: &mut Rows,
    ) -> Result<()> {
        let MlpRows { gate, up, d_gated } = rows;
        self.linear_backward(Input::Gated { gate, up, activation: mlp.activation }, &[(&mlp.down, d_output)], d_gated)?;
        gate_gradient(gate, up, mlp.activation, d_gated, self.machine);
        self.linear_backward(input, &[(mlp.gated()[0], gate), (&mlp.up, up)], d_input)
    }
}
