//! LFM2's gated short convolution: `out(C * conv(B * x))`.

use anyhow::Result;
use tokenmill_backend::{Activation, Backend, Convolution, Input, Linear, Storage, convolution_state};

use super::pass::{Context, Part, Pass, Temporaries};
use super::recurrent::Conv1d;
use crate::Role;
use crate::loading::Loader;
use crate::weights::RowMap;

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct ShortConvSpec {
    pub(crate) taps: usize,
    pub(crate) bias: bool,
}

pub struct ShortConvBlock<B: Storage> {
    /// To B, C and x.
    projections: [Linear<B>; 3],
    convolution: Convolution<B>,
    output: Linear<B>,
}

impl ShortConvSpec {
    pub(super) fn token_multiplies(&self, hidden_size: usize) -> f64 {
        4.0 * (hidden_size as f64).powi(2)
    }

    pub(super) fn state_values(&self, hidden_size: usize) -> usize {
        convolution_state(hidden_size, self.taps)
    }

    pub(super) fn load<B: Storage>(&self, loader: &mut Loader<B>, name: &str) -> Result<ShortConvBlock<B>> {
        let width = loader.hidden_size();
        let parts = RowMap::parts(1, [width; 3]).map(|rows| (rows, Role::Mixer));
        let stored = Conv1d::read(loader, &format!("{name}.conv"), width, self.taps, self.bias)?;
        Ok(ShortConvBlock {
            projections: loader.split(&format!("{name}.in_proj"), width, parts, self.bias)?,
            convolution: stored.load(loader, 0..width, false),
            output: loader.linear(&format!("{name}.out_proj"), (width, width), self.bias, Role::Mixer)?,
        })
    }
}

impl<B: Storage> ShortConvBlock<B> {
    pub(super) fn parts(&self) -> Vec<Part<'_, B>> {
        let linears = self.projections.iter().chain([&self.output]).map(Part::Linear);
        linears.chain([Part::Convolution(&self.convolution)]).collect()
    }
}

impl<B: Backend> ShortConvBlock<B> {
    pub(super) fn mix(&self, mut pass: Pass<B>, context: &mut Context<B>, temporaries: &mut Temporaries<B::Rows>) {
        let [b, c, x, gated, convolved, ..] = temporaries;
        let [to_b, to_c, to_x] = &self.projections;
        pass.project(&mut [to_b.store_in(b), to_c.store_in(c), to_x.store_in(x)]);
        let Pass { backend, rows, .. } = pass;
        assert!(backend.activate([b, x], Activation::Identity, gated), "the back end can gate rows");
        backend.convolve(&self.convolution, &context.plan, gated, context.cache, convolved);
        backend.activate([c, convolved], Activation::Identity, &mut rows.mixed);
    }

    pub(super) fn finish(&self, mut pass: Pass<B>) {
        pass.finish(&self.output, Input::Plain);
    }
}
