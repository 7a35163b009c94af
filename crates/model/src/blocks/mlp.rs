//! An MLP, with or without a gate.

use anyhow::Result;
use tokenmill_backend::{Activation, Backend, Input, Mlp, Storage};

use super::pass::{Pass, Temporaries, block_input};
use crate::Role;
use crate::loading::Loader;
use crate::weights::RowMap;

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct MlpSpec {
    pub(crate) width: usize,
    pub activation: Activation,
    pub(crate) bias: bool,
    pub gate: GateLayout,
}

/// Where a checkpoint has the gate.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum GateLayout {
    None,
    Separate,
    /// The first half of `gate_up_proj`.
    Stacked,
    /// Its even rows.
    Alternating,
}

impl MlpSpec {
    pub(super) fn token_multiplies(&self, inputs: usize) -> f64 {
        let matrices = if self.gate == GateLayout::None { 2.0 } else { 3.0 };
        matrices * self.width as f64 * inputs as f64
    }

    pub(super) fn load<B: Storage>(
        &self,
        loader: &mut Loader<B>,
        name: &str,
        inputs: usize,
        role: Role,
    ) -> Result<Mlp<B>> {
        let mut load = |part: &str| loader.linear(&format!("{name}.{part}"), (self.width, inputs), self.bias, role);
        let (gate, up) = match self.gate {
            GateLayout::None => (None, load("up_proj")?),
            GateLayout::Separate => (Some(load("gate_proj")?), load("up_proj")?),
            GateLayout::Stacked | GateLayout::Alternating => {
                let run = if self.gate == GateLayout::Stacked { self.width } else { 1 };
                let parts = RowMap::parts(self.width / run, [run; 2]).map(|rows| (rows, role));
                let [gate, up] = loader.split(&format!("{name}.gate_up_proj"), inputs, parts, self.bias)?;
                (Some(gate), up)
            }
        };
        let down = loader.linear(&format!("{name}.down_proj"), (inputs, self.width), self.bias, role)?;
        Ok(Mlp { gate, up, down, activation: self.activation })
    }
}

/// Applies all but the last layer to the block's input, and returns what that layer reads.
pub(super) fn begin<'a, B: Backend>(
    mlp: &'a Mlp<B>,
    pass: &mut Pass<B>,
    gate: &'a mut B::Rows,
    up: &'a mut B::Rows,
) -> Input<'a, B> {
    match &mlp.gate {
        Some(to_gate) => pass.project(&mut [to_gate.store_in(gate), mlp.up.store_in(up)]),
        None => pass.project(&mut [mlp.up.store_in(up)]),
    }
    Input::Gated { gate: if mlp.gate.is_some() { gate } else { up }, up, activation: mlp.activation }
}

pub(super) fn forward<B: Backend>(mlp: &Mlp<B>, mut pass: Pass<B>, [.., gate, up]: &mut Temporaries<B::Rows>) {
    let input = block_input(&pass.rows.residual, pass.norm);
    let is_fused = mlp.gate.as_ref().is_some_and(|to_gate| {
        pass.rows.adapted.groups().is_empty()
            && pass.backend.gated_linear(input, [to_gate, &mlp.up], mlp.activation, up)
    });
    let inner = if is_fused { Input::Plain(up) } else { begin(mlp, &mut pass, gate, up) };
    pass.finish(&mlp.down, |_| inner);
}
