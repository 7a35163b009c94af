//! Checking a checkpoint before it is loaded.

use anyhow::Result;
use tokenmill_backend::{Backend, Encoding, MatrixSource, Storage};

/// A storage that only adds up sizes, so that names, shapes and memory are checked before anything is packed.
pub struct Measure<'a, B> {
    backend: &'a B,
    pub matrix_bytes: usize,
    vector_bytes: usize,
    pub encodings: Vec<(usize, Encoding)>,
}

impl<'a, B> Measure<'a, B> {
    pub fn new(backend: &'a B) -> Self {
        Self { backend, matrix_bytes: 0, vector_bytes: 0, encodings: Vec::new() }
    }

    pub fn bytes(&self) -> usize {
        self.matrix_bytes.saturating_add(self.vector_bytes)
    }
}

impl<B: Backend> Storage for Measure<'_, B> {
    type Matrix = ();
    type Vector = ();

    fn load_matrix(&mut self, source: &dyn MatrixSource) -> Result<()> {
        let bytes = self.backend.matrix_bytes(source.info());
        let kind = (source.shape().1, source.encoding());
        if !self.encodings.contains(&kind) {
            self.encodings.push(kind);
        }
        self.matrix_bytes = self.matrix_bytes.saturating_add(bytes);
        Ok(())
    }

    fn load_vector(&mut self, values: &[f32]) {
        self.vector_bytes = self.vector_bytes.saturating_add(size_of_val(values));
    }
}

/// A storage that only counts the values of matrices.
pub struct Count(pub usize);

impl Storage for Count {
    type Matrix = ();
    type Vector = ();

    fn load_matrix(&mut self, source: &dyn MatrixSource) -> Result<()> {
        self.0 = self.0.saturating_add(source.shape().0.saturating_mul(source.shape().1));
        Ok(())
    }

    fn load_vector(&mut self, _: &[f32]) {}
}
