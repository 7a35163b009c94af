//! Mamba2. Its groups are the scan's key heads.

use anyhow::Result;
use tokenmill_backend::{Activation, Backend, Input, Linear, Norm, ScanInput, ScanRule, Storage};

use super::pass::{Context, Part, Pass, Temporaries};
use super::recurrent::{Recurrence, RecurrenceSpec};
use crate::Role;
use crate::loading::{Loader, NormSpec};
use crate::weights::RowMap;

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct MambaSpec {
    pub recurrence: RecurrenceSpec,
    /// On each group of the gated result.
    pub(crate) norm: NormSpec,
    pub(crate) time_limits: [f32; 2],
    pub(crate) projection_bias: bool,
    pub(crate) convolution_bias: bool,
}

pub struct MambaBlock<B: Storage> {
    /// To C, B, x and the time steps.
    projections: [Linear<B>; 4],
    gate: Linear<B>,
    recurrence: Recurrence<B>,
    norm: Norm<B>,
    output: Linear<B>,
}

impl MambaSpec {
    pub(super) fn token_multiplies(&self, hidden_size: usize) -> f64 {
        self.recurrence.token_multiplies(hidden_size)
    }

    pub(super) fn load<B: Storage>(&self, loader: &mut Loader<B>, name: &str) -> Result<MambaBlock<B>> {
        let shape = self.recurrence.shape;
        let hidden_size = loader.hidden_size();
        let [keys, _, width] = self.recurrence.widths();
        let mut parts = RowMap::parts(1, [width, width, keys, keys, shape.value_heads]).map(|rows| (rows, Role::Mixer));
        parts[4].1 = Role::SmallMixer;
        let [gate, x, b, c, time] =
            loader.split(&format!("{name}.in_proj"), hidden_size, parts, self.projection_bias)?;
        let skip = loader.values(&format!("{name}.D"), shape.value_heads)?;
        let rule = ScanRule::Mamba { skip: loader.vector_of(&skip), time_limits: self.time_limits };
        let channels = [width + keys..width + 2 * keys, width..width + keys, 0..width];
        Ok(MambaBlock {
            projections: [c, b, x, time],
            gate,
            recurrence: self.recurrence.load(loader, name, channels, self.convolution_bias, rule)?,
            norm: loader.norm(name, self.norm, width)?,
            output: loader.linear(
                &format!("{name}.out_proj"),
                (hidden_size, width),
                self.projection_bias,
                Role::Mixer,
            )?,
        })
    }
}

impl<B: Storage> MambaBlock<B> {
    pub(super) fn parts(&self) -> Vec<Part<'_, B>> {
        let linears = self.projections.iter().chain([&self.gate, &self.output]).map(Part::Linear);
        linears.chain(self.recurrence.parts()).chain([Part::Norm(&self.norm)]).collect()
    }
}

impl<B: Backend> MambaBlock<B> {
    pub(super) fn mix(&self, mut pass: Pass<B>, context: &mut Context<B>, temporaries: &mut Temporaries<B::Rows>) {
        let outputs = self.projections.iter().zip(&mut *temporaries).map(|(layer, rows)| layer.store_in(rows));
        pass.project(&mut Vec::from_iter(outputs));
        let [c, b, x, time_steps, _, convolved @ ..] = temporaries;
        let input = ScanInput { query_key_value: [&*c, b, x], time_steps, betas: None };
        self.recurrence.run(pass.backend, context, input, convolved.each_mut(), &mut pass.rows.mixed);
    }

    pub(super) fn finish(&self, mut pass: Pass<B>, [gate, gated, normed, ..]: &mut Temporaries<B::Rows>) {
        let shape = self.recurrence.scan.shape;
        pass.project(&mut [self.gate.store_in(gate)]);
        assert!(pass.backend.activate([gate, &pass.rows.mixed], Activation::Silu, gated), "the back end can gate rows");
        pass.backend.normalize(gated, &self.norm, shape.value_width() / shape.key_heads, normed);
        pass.finish(&self.output, |_| Input::Plain(normed));
    }
}
