//! Cases for the operations that treat each row alone, and that only some families need.

use anyhow::{Result, ensure};
use tokenmill_backend::{Activation, Backend, Columns, Encoding, Float, Input, Map};

use crate::cases::{Case, Maker, batches, collect, values, written};

const ACTIVATIONS: [Activation; 4] =
    [Activation::Sigmoid, Activation::Relu, Activation::Identity, Activation::ClampedSwiglu { alpha: 1.7, limit: 2.0 }];

/// Each further activation, a gate of one column, and norms, sums and maps.
#[derive(Debug)]
pub struct GatesCase {
    pub groups: usize,
    /// The columns of a group.
    pub group: usize,
    pub rows: usize,
}

impl Case for GatesCase {
    fn run<B: Backend>(&self, backend: &mut B, batch: usize) -> Result<Vec<Vec<f32>>> {
        let width = self.groups * self.group;
        let mut maker = Maker::new(backend, Encoding::Dense(Float::Bf16));
        let layer = maker.linear((20, width))?;
        let norm = maker.norm(width);
        let widths = [width, width, 1];
        let inputs = widths.map(|width| values(&mut maker.rng, self.rows * width, 3.0));
        let adapted = maker.finish();
        let mut results = Vec::new();
        for rows in batches(self.rows, batch) {
            let [gate, up, one_gate] = [0, 1, 2].map(|which| written(backend, &inputs[which], widths[which], &rows));
            let mut activated = <[B::Rows; 4]>::default();
            for (activation, out) in ACTIVATIONS.into_iter().zip(&mut activated) {
                ensure!(backend.activate([&gate, &up], activation, out), "it cannot gate rows");
            }
            let [mut weighed, mut projected, mut normed] = <[B::Rows; 3]>::default();
            backend.activate([&one_gate, &up], Activation::Identity, &mut weighed);
            let gated = Input::Gated { gate: &one_gate, up: &up, activation: Activation::Sigmoid };
            backend.linear(gated, &mut [layer.store_in(&mut projected)], &adapted(&rows));
            backend.normalize(&gate, &norm, self.group, &mut normed);
            backend.map(&mut normed, Map::Scale(0.7));
            backend.add(&up, &mut normed);
            backend.map(&mut normed, Map::SoftCap(2.5));
            let all = Vec::from_iter(activated.iter().chain([&weighed, &projected, &normed]));
            collect(backend, &all, &mut results);
        }
        Ok(results)
    }

    fn small_batch(&self) -> usize {
        1
    }
}

/// A layer for each head on some of its columns, and the result joined with some others.
#[derive(Debug)]
pub struct HeadsCase {
    pub encoding: Encoding,
    pub heads: usize,
    /// Of each head's layer.
    pub inputs: usize,
    pub outputs: usize,
    pub rows: usize,
}

impl Case for HeadsCase {
    fn run<B: Backend>(&self, backend: &mut B, batch: usize) -> Result<Vec<Vec<f32>>> {
        let Self { encoding, heads, inputs, outputs, rows } = *self;
        let width = heads * (inputs + 5);
        let mut maker = Maker::new(backend, encoding);
        let layers = (0..heads).map(|_| maker.linear((outputs, inputs))).collect::<Result<Vec<_>>>()?;
        let input = values(&mut maker.rng, rows * width, 1.0);
        let mut results = Vec::new();
        for rows in batches(rows, batch) {
            let input = written(backend, &input, width, &rows);
            let [mut projected, mut joined] = <[B::Rows; 2]>::default();
            let columns = Columns { rows: &input, range: 3..3 + inputs };
            backend.linear_by_head(columns, &Vec::from_iter(&layers), &mut projected);
            let parts = [Columns { rows: &input, range: 1..4 }, Columns { rows: &projected, range: 1..outputs }];
            backend.concatenate(&parts, heads, &mut joined);
            collect(backend, &[&projected, &joined], &mut results);
        }
        Ok(results)
    }
}
