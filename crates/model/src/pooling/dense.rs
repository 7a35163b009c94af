//! The small layers that follow pooling. They see one row an input, so they run on the host, in floats.

use std::ops::Range;

use anyhow::{Result, bail};
use tokenmill_backend::{Encoding, RowBlock};

use crate::weights::{Weights, require_sound};

/// What follows a layer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Squash {
    None,
    Tanh,
    Relu,
    Gelu,
    Silu,
    Sigmoid,
    Softmax,
    /// To a Euclidean norm of one.
    Normalize,
}

impl Squash {
    /// From the path of a PyTorch class.
    pub fn of_class(path: &str) -> Result<Self> {
        match path.rsplit('.').next() {
            Some("Identity") => Ok(Self::None),
            Some("Tanh") => Ok(Self::Tanh),
            Some("ReLU") => Ok(Self::Relu),
            Some("Sigmoid") => Ok(Self::Sigmoid),
            Some("Softmax") => Ok(Self::Softmax),
            _ => bail!("the activation `{path}` is not supported; Identity, Tanh, ReLU, Sigmoid and Softmax are"),
        }
    }

    pub fn apply(self, values: &mut [f32]) {
        let map = |values: &mut [f32], change: &dyn Fn(f32) -> f32| values.iter_mut().for_each(|x| *x = change(*x));
        match self {
            Self::None => {}
            Self::Tanh => map(values, &f32::tanh),
            Self::Relu => map(values, &|x| x.max(0.0)),
            Self::Gelu => map(values, &|x| 0.5 * x * (1.0 + libm::erff(x * std::f32::consts::FRAC_1_SQRT_2))),
            Self::Silu => map(values, &|x| x / (1.0 + (-x).exp())),
            Self::Sigmoid => map(values, &|x| 1.0 / (1.0 + (-x).exp())),
            Self::Softmax => {
                let largest = values.iter().copied().fold(f32::MIN, f32::max);
                map(values, &|x| (x - largest).exp());
                let total: f32 = values.iter().sum();
                map(values, &|x| x / total);
            }
            Self::Normalize => {
                let norm = values.iter().map(|&x| f64::from(x).powi(2)).sum::<f64>().sqrt().max(1e-12);
                map(values, &|x| (f64::from(x) / norm) as f32);
            }
        }
    }
}

pub struct Dense {
    /// A row for each output.
    pub weight: Vec<f32>,
    pub bias: Vec<f32>,
    pub squash: Squash,
    /// The weights, the biases and the epsilon of a LayerNorm that comes last.
    pub norm: Option<(Vec<f32>, Vec<f32>, f32)>,
}

impl Dense {
    pub fn read(weights: &dyn Weights, name: &str, shape: (usize, usize), bias: bool, squash: Squash) -> Result<Self> {
        let weight = read_rows(weights, name, shape, 0..shape.0)?;
        let bias = if bias { read_vector(weights, name, "bias", shape.0)? } else { vec![0.0; shape.0] };
        Ok(Self { weight, bias, squash, norm: None })
    }

    pub fn read_norm(&mut self, weights: &dyn Weights, name: &str, bias: bool, eps: f32) -> Result<()> {
        let len = self.bias.len();
        let bias = if bias { read_vector(weights, name, "bias", len)? } else { vec![0.0; len] };
        self.norm = Some((read_vector(weights, name, "weight", len)?, bias, eps));
        Ok(())
    }

    pub fn apply(&self, input: &[f32]) -> Vec<f32> {
        let rows = self.weight.chunks_exact(input.len());
        let mut output: Vec<_> = rows.zip(&self.bias).map(|(row, bias)| dot(row, input) + bias).collect();
        self.squash.apply(&mut output);
        if let Some((weights, biases, eps)) = &self.norm {
            let mean = output.iter().sum::<f32>() / output.len() as f32;
            output.iter_mut().for_each(|x| *x -= mean);
            let deviation = (dot(&output, &output) / output.len() as f32 + eps).sqrt();
            for (x, (weight, bias)) in output.iter_mut().zip(weights.iter().zip(biases)) {
                *x = *x / deviation * weight + bias;
            }
        }
        output
    }
}

fn read_vector(weights: &dyn Weights, module: &str, part: &str, len: usize) -> Result<Vec<f32>> {
    let name = format!("{module}.{part}");
    require_sound(&name, weights.vector(&name, len)?, len)
}

/// Some rows of the weight of the module `name`.
pub fn read_rows(weights: &dyn Weights, name: &str, shape: (usize, usize), rows: Range<usize>) -> Result<Vec<f32>> {
    let source = weights.matrix(name, shape)?;
    let mut block = RowBlock::default();
    let len = rows.len() * shape.1;
    let Encoding::Dense(float) = source.encoding() else { bail!("`{name}` is quantised, and a head must not be") };
    source.read(rows, &mut block)?;
    require_sound(name, float.decode_all(&block.bytes), len)
}

/// With several sums at once, so that it becomes vector code.
pub fn dot(a: &[f32], b: &[f32]) -> f32 {
    let (a, a_rest) = a.as_chunks::<16>();
    let (b, b_rest) = b.as_chunks::<16>();
    let mut sums = [0.0; 16];
    for (a, b) in a.iter().zip(b) {
        for (sum, (a, b)) in sums.iter_mut().zip(a.iter().zip(b)) {
            *sum += a * b;
        }
    }
    sums.into_iter().chain(a_rest.iter().zip(b_rest).map(|(a, b)| a * b)).sum()
}
