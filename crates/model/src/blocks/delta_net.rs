//! Gated DeltaNet: linear attention whose state forgets, and is corrected towards each new value.

use anyhow::Result;
use tokenmill_backend::{Activation, Backend, Input, Linear, Norm, ScanInput, ScanRule, Storage};

use super::pass::{Context, Part, Pass, Temporaries};
use super::recurrent::{Recurrence, RecurrenceSpec};
use crate::Role;
use crate::loading::{Loader, NormSpec};
use crate::weights::RowMap;

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct DeltaNetSpec {
    pub recurrence: RecurrenceSpec,
    /// On each value head of the result.
    pub(crate) norm: NormSpec,
    /// Whether two modules hold all input projections, grouped by key head.
    pub(crate) is_fused: bool,
}

pub struct DeltaNetBlock<B: Storage> {
    /// To the queries, keys, values, betas and time steps.
    pub projections: [Linear<B>; 5],
    pub gate: Linear<B>,
    pub recurrence: Recurrence<B>,
    /// With a head's weights repeated for each.
    pub norm: Norm<B>,
    pub output: Linear<B>,
}

impl DeltaNetSpec {
    pub(super) fn token_multiplies(&self, hidden_size: usize) -> f64 {
        self.recurrence.token_multiplies(hidden_size)
    }

    pub(super) fn load<B: Storage>(&self, loader: &mut Loader<B>, name: &str) -> Result<DeltaNetBlock<B>> {
        let shape = self.recurrence.shape;
        let inputs = loader.hidden_size();
        let module = |end: &str| format!("{name}.in_proj_{end}");
        let in_order = RowMap::parts(1, self.recurrence.widths());
        let [q, k, v, gate, beta, time] = if self.is_fused {
            let per_key = shape.value_heads / shape.key_heads;
            let values = per_key * shape.value_size;
            let parts = RowMap::parts(shape.key_heads, [shape.key_size, shape.key_size, values, values]);
            let [q, k, v, gate] =
                loader.split(&module("qkvz"), inputs, parts.map(|rows| (rows, Role::Mixer)), false)?;
            let parts = RowMap::parts(shape.key_heads, [per_key; 2]).map(|rows| (rows, Role::SmallMixer));
            let [beta, time] = loader.split(&module("ba"), inputs, parts, false)?;
            [q, k, v, gate, beta, time]
        } else {
            let [q, k, v] = loader.split(&module("qkv"), inputs, in_order.map(|rows| (rows, Role::Mixer)), false)?;
            let gate = loader.linear(&module("z"), (shape.value_width(), inputs), false, Role::Mixer)?;
            let beta = loader.linear(&module("b"), (shape.value_heads, inputs), false, Role::SmallMixer)?;
            let time = loader.linear(&module("a"), (shape.value_heads, inputs), false, Role::SmallMixer)?;
            [q, k, v, gate, beta, time]
        };
        let channels = in_order.map(|rows| rows.as_range().expect("the parts of one head are consecutive"));
        let recurrence = self.recurrence.load(loader, name, channels, false, ScanRule::Delta)?;
        let weights = loader.norm_weights(name, self.norm, shape.value_size, 1.0)?;
        Ok(DeltaNetBlock {
            projections: [q, k, v, beta, time],
            gate,
            recurrence,
            norm: loader.norm_of(&weights.repeat(shape.value_heads), self.norm.eps),
            output: loader.linear(&format!("{name}.out_proj"), (inputs, shape.value_width()), false, Role::Mixer)?,
        })
    }
}

impl<B: Storage> DeltaNetBlock<B> {
    pub(super) fn parts(&self) -> Vec<Part<'_, B>> {
        let linears = self.projections.iter().chain([&self.gate, &self.output]).map(Part::Linear);
        linears.chain(self.recurrence.parts()).chain([Part::Norm(&self.norm)]).collect()
    }
}

impl<B: Backend> DeltaNetBlock<B> {
    pub(super) fn mix(&self, mut pass: Pass<B>, context: &mut Context<B>, temporaries: &mut Temporaries<B::Rows>) {
        let outputs = self.projections.iter().zip(&mut *temporaries).map(|(layer, rows)| layer.store_in(rows));
        pass.project(&mut Vec::from_iter(outputs));
        let [q, k, v, betas, time_steps, convolved @ ..] = temporaries;
        let input = ScanInput { query_key_value: [&*q, k, v], time_steps, betas: Some(betas) };
        self.recurrence.run(pass.backend, context, input, convolved.each_mut(), &mut pass.rows.mixed);
    }

    pub(super) fn finish(&self, mut pass: Pass<B>, [gate, normed, ..]: &mut Temporaries<B::Rows>) {
        pass.project(&mut [self.gate.store_in(gate)]);
        pass.backend.normalize(&pass.rows.mixed, &self.norm, self.recurrence.scan.shape.value_size, normed);
        pass.finish(&self.output, |_| Input::Gated { gate, up: normed, activation: Activation::Silu });
    }
}
