//! Loading layers by name. It is all that a model needs if it takes no adapters.

use std::sync::Arc;

use anyhow::{Context, Result};
use tokenmill_backend::{LayerNorm, Linear, Storage};

use crate::weights::{Quantizer, Source, Vocabulary, Weights, require_sound};

pub struct PlainLoader<'a, B> {
    pub storage: &'a mut B,
    pub weights: &'a dyn Weights,
    quantizer: Option<Quantizer>,
    /// As [`crate::Survey::matrices`].
    pub matrices: String,
}

impl<'a, B: Storage> PlainLoader<'a, B> {
    pub fn new(storage: &'a mut B, weights: &'a dyn Weights, quantizer: Option<Quantizer>) -> Self {
        Self { storage, weights, quantizer, matrices: String::new() }
    }

    pub fn linear(&mut self, name: &str, shape: (usize, usize), bias: bool) -> Result<Linear<B>> {
        let bias = bias.then(|| self.vector(&format!("{name}.bias"), shape.0)).transpose()?;
        Ok(Linear { id: 0, matrix: self.matrix(name, shape)?, bias: bias.map(|bias| self.storage.load_vector(&bias)) })
    }

    pub fn layer_norm(&mut self, name: &str, len: usize, eps: f32) -> Result<LayerNorm<B>> {
        // The first BERT checkpoints kept TensorFlow's names.
        let parts = if self.weights.has(&format!("{name}.gamma")) { ["gamma", "beta"] } else { ["weight", "bias"] };
        let [weight, bias] = parts.map(|part| self.vector(&format!("{name}.{part}"), len));
        Ok(LayerNorm { weight: self.storage.load_vector(&weight?), bias: self.storage.load_vector(&bias?), eps })
    }

    pub fn matrix(&mut self, name: &str, shape: (usize, usize)) -> Result<B::Matrix> {
        self.pack(name, &self.weights.matrix(name, shape)?)
    }

    /// As [`Self::matrix`], for a decoder's embedding or output layer.
    pub fn vocabulary(&mut self, name: &str, shape: (usize, usize)) -> Result<B::Matrix> {
        let source: Source = Arc::new(Vocabulary(self.quantized(name, &self.weights.matrix(name, shape)?)));
        self.pack_unrounded(name, &source)
    }

    pub fn pack(&mut self, name: &str, source: &Source) -> Result<B::Matrix> {
        self.pack_unrounded(name, &self.quantized(name, source))
    }

    fn quantized(&self, name: &str, source: &Source) -> Source {
        self.quantizer.map_or_else(|| source.clone(), |quantizer| quantizer.apply(name, source.clone()))
    }

    pub fn pack_unrounded(&mut self, name: &str, source: &Source) -> Result<B::Matrix> {
        self.matrices += &format!("{name} {:?}\n", source.info());
        self.storage.load_matrix(&**source).with_context(|| format!("cannot load `{name}`"))
    }

    /// All values of the tensor `name`.
    pub fn vector(&self, name: &str, len: usize) -> Result<Vec<f32>> {
        require_sound(name, self.weights.vector(name, len)?, len)
    }
}
