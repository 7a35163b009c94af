//! Loading and running what comes before a tower's layers and after them.

use std::sync::Arc;

use anyhow::Result;
use tokenmill_backend::{Backend, EncoderInput, Linear, Norm, Storage};

use super::spec::{Stage, TowerSpec};
use crate::loading::PlainLoader;
use crate::transformer::AnyNorm;
use crate::weights::{InMemory, Source, Transposed};

pub struct Stages<B: Storage>(Vec<Loaded<B>>);

enum Loaded<B: Storage> {
    Linear(Linear<B>),
    Norm(AnyNorm<B>),
    Gelu,
    AddPositions,
    /// Each with the rows of a square.
    Join(usize),
    Average(usize, f32),
    /// The biases and the scales.
    Standardize([Vec<f32>; 2]),
}

impl<B: Storage> Stages<B> {
    /// Their input has `width`.
    pub fn load(loader: &mut PlainLoader<B>, spec: &TowerSpec, stages: &[Stage], mut width: usize) -> Result<Self> {
        let mut all = Vec::new();
        for stage in stages {
            let inputs = width;
            all.push(match *stage {
                Stage::Convolution { frames, bias } => {
                    width = spec.transformer.width;
                    Loaded::Linear(convolution(loader, (width, inputs), frames, bias)?)
                }
                Stage::Linear { ref name, outputs, bias } => {
                    width = outputs;
                    Loaded::Linear(loader.linear(name, (outputs, inputs), bias)?)
                }
                Stage::TransposedLinear { ref name, outputs } => {
                    width = outputs;
                    let source = Transposed::of(loader.weights.matrix(name, (inputs, outputs))?);
                    Loaded::Linear(Linear { id: 0, matrix: loader.pack(name, &source)?, bias: None })
                }
                Stage::Norm { ref name, kind, eps } => Loaded::Norm(kind.load(loader, name, width, eps)?),
                Stage::Normalize { eps } => Loaded::Norm(AnyNorm::Rms(
                    Norm { weight: loader.storage.load_vector(&vec![1.0; width]), eps },
                    width,
                )),
                Stage::Gelu => Loaded::Gelu,
                Stage::AddPositions => Loaded::AddPositions,
                Stage::Join => {
                    width *= spec.square();
                    Loaded::Join(spec.square())
                }
                Stage::Average(factor) => Loaded::Average(spec.square(), factor),
                Stage::Standardize => {
                    Loaded::Standardize([loader.vector("v.std_bias", width)?, loader.vector("v.std_scale", width)?])
                }
            });
        }
        Ok(Self(all))
    }
}

fn convolution<B: Storage>(
    loader: &mut PlainLoader<B>,
    (outputs, inputs): (usize, usize),
    frames: usize,
    bias: bool,
) -> Result<Linear<B>> {
    let name = "v.patch_embd";
    let area = inputs / 3;
    let mut sums = Vec::new();
    // An mmproj file has a tensor for each frame, and safetensors have each colour's frames in turn.
    let tensors = if loader.weights.has("v.patch_embd.weight.1") { frames } else { 1 };
    for tensor in 0..tensors {
        let suffix = if tensor == 0 { String::new() } else { format!(".{tensor}") };
        let weights = loader.vector(&format!("{name}.weight{suffix}"), outputs * inputs * frames / tensors)?;
        sums.resize(outputs * inputs, 0.0);
        for (index, frame) in weights.chunks(area).enumerate() {
            sums[index / (frames / tensors) * area..].iter_mut().zip(frame).for_each(|(sum, weight)| *sum += weight);
        }
    }
    let source: Source = Arc::new(InMemory { values: sums, inputs });
    let bias = bias.then(|| loader.vector(&format!("{name}.bias"), outputs)).transpose()?;
    Ok(Linear { id: 0, matrix: loader.pack(name, &source)?, bias: bias.map(|bias| loader.storage.load_vector(&bias)) })
}

impl<B: Backend> Stages<B> {
    /// `positions` gives the learned embeddings of the rows' positions.
    pub fn run(
        &self,
        backend: &mut B,
        rows: &mut B::Rows,
        scratch: &mut B::Rows,
        positions: impl Fn() -> Result<Vec<f32>>,
    ) -> Result<()> {
        for stage in &self.0 {
            match *stage {
                Loaded::Linear(ref layer) => {
                    backend.project(EncoderInput::Plain(rows), &mut [layer.store_in(scratch)]);
                    std::mem::swap(rows, scratch);
                }
                Loaded::Norm(ref norm) => norm.apply(backend, rows, scratch),
                Loaded::Gelu => backend.gelu(rows),
                Loaded::AddPositions => backend.place(&positions()?, 0, true, rows),
                Loaded::Join(square) => on_host(backend, rows, square, |rows| rows.concat()),
                Loaded::Average(square, factor) => on_host(backend, rows, square, |rows| {
                    let mean = |column: usize| rows.iter().map(|row| row[column]).sum::<f32>() / square as f32;
                    (0..rows[0].len()).map(|column| mean(column) * factor).collect()
                }),
                Loaded::Standardize([ref biases, ref scales]) => on_host(backend, rows, 1, |rows| {
                    rows[0].iter().zip(biases).zip(scales).map(|((x, bias), scale)| (x - bias) * scale).collect()
                }),
            }
        }
        Ok(())
    }
}

/// Replaces each `count` rows with one.
fn on_host<B: Backend>(backend: &mut B, rows: &mut B::Rows, count: usize, combine: impl Fn(&[&[f32]]) -> Vec<f32>) {
    let combined = Vec::from_iter(backend.read(rows).chunks(count).map(combine));
    backend.write(&combined.concat(), combined[0].len(), rows);
}
