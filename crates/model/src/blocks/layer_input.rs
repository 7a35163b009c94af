//! Per-layer embeddings: a token gives each layer a small input of its own, which gates a projection of the residual.

use std::f32::consts::FRAC_1_SQRT_2;

use anyhow::Result;
use tokenmill_backend::{Activation, Backend, Columns, Input, Linear, Norm, Storage};

use super::pass::{Activations, Part, Pass, Temporaries};
use crate::Role;
use crate::loading::{Loader, NormSpec};

/// What makes all layers' inputs at once.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct LayerEmbeddingSpec {
    pub(crate) vocab_size: usize,
    /// The token that is looked up for an image's rows.
    pub(crate) padding: u32,
    pub(crate) layers: usize,
    /// Of one layer's input.
    pub(crate) size: usize,
    pub(crate) norm: NormSpec,
}

pub struct LayerEmbedding<B: Storage> {
    pub table: B::Matrix,
    pub projection: Linear<B>,
    pub norm: Norm<B>,
    size: usize,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct LayerInputSpec {
    pub(crate) layer: usize,
    pub(crate) size: usize,
    pub(crate) activation: Activation,
}

pub struct LayerInputBlock<B: Storage> {
    gate: Linear<B>,
    output: Linear<B>,
    spec: LayerInputSpec,
}

impl LayerEmbeddingSpec {
    pub(crate) fn load<B: Storage>(&self, loader: &mut Loader<B>) -> Result<LayerEmbedding<B>> {
        let width = self.layers * self.size;
        let inputs = loader.hidden_size();
        let weights = loader.norm_weights("model", self.norm, self.size, FRAC_1_SQRT_2)?;
        Ok(LayerEmbedding {
            table: loader.plain.matrix("model.embed_tokens_per_layer", (self.vocab_size, width))?,
            projection: loader.linear("model.per_layer_model_projection", (width, inputs), false, Role::LayerInput)?,
            // The projection is to be divided by the root of its inputs, and the norm sees that only in its epsilon.
            norm: loader.norm_of(&weights.repeat(self.layers), self.norm.eps * inputs as f32),
            size: self.size,
        })
    }
}

impl<B: Backend> LayerEmbedding<B> {
    /// Fills `rows.layer_inputs`, while the residual is still the tokens' embeddings.
    pub(crate) fn run(
        &self,
        backend: &mut B,
        tokens: &[u32],
        rows: &mut Activations<B::Rows>,
        [part, ..]: &mut Temporaries<B::Rows>,
    ) {
        backend.linear(Input::Plain(&rows.residual), &mut [self.projection.store_in(part)], &rows.adapted);
        backend.normalize(part, &self.norm, self.size, &mut rows.layer_inputs);
        backend.embed(&self.table, tokens, (self.size as f32).sqrt() * FRAC_1_SQRT_2, part);
        backend.add(part, &mut rows.layer_inputs);
    }
}

impl LayerInputSpec {
    /// With its share of [`LayerEmbedding::projection`].
    pub(super) fn token_multiplies(&self, hidden_size: usize) -> f64 {
        3.0 * self.size as f64 * hidden_size as f64
    }

    pub(super) fn load<B: Storage>(&self, loader: &mut Loader<B>, layer: &str) -> Result<LayerInputBlock<B>> {
        let width = loader.hidden_size();
        let mut load = |name, shape| loader.linear(&format!("{layer}.{name}"), shape, false, Role::LayerInput);
        Ok(LayerInputBlock {
            gate: load("per_layer_input_gate", (self.size, width))?,
            output: load("per_layer_projection", (width, self.size))?,
            spec: *self,
        })
    }
}

impl<B: Storage> LayerInputBlock<B> {
    pub(super) fn parts(&self) -> Vec<Part<'_, B>> {
        vec![Part::Linear(&self.gate), Part::Linear(&self.output)]
    }
}

impl<B: Backend> LayerInputBlock<B> {
    pub(super) fn finish(&self, mut pass: Pass<B>, [gate, own, ..]: &mut Temporaries<B::Rows>) {
        let LayerInputSpec { layer, size, activation } = self.spec;
        pass.project(&mut [self.gate.store_in(gate)]);
        let columns = Columns { rows: &pass.rows.layer_inputs, range: layer * size..(layer + 1) * size };
        pass.backend.concatenate(&[columns], 1, own);
        pass.finish(&self.output, |_| Input::Gated { gate, up: own, activation });
    }
}
