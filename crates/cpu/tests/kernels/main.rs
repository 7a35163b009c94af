//! Each kernel against plain f64 arithmetic, and each instruction set against the portable twin, bit for bit.

mod attention;
mod backward;
mod backward_recurrent;
mod edges;
mod encoder;
mod experts;
mod guards;
mod linear;
mod logits;
mod low_rank;
mod recurrent;

use std::num::NonZeroUsize;

use tokenmill_backend::Backend;
use tokenmill_cpu::{Cpu, Isa, Machine, Precision, Rows};

fn cpu(isa: Isa, threads: usize, precision: Precision) -> Cpu {
    Cpu::new(Machine::new(isa, NonZeroUsize::new(threads).unwrap()).unwrap(), precision)
}

fn uniform(rng: &mut fastrand::Rng, len: usize, limit: f32) -> Vec<f32> {
    (0..len).map(|_| (2.0 * rng.f32() - 1.0) * limit).collect()
}

fn upload(cpu: &mut Cpu, values: &[f32], width: usize) -> Rows {
    let mut rows = Rows::default();
    cpu.write(values, width, &mut rows);
    rows
}

fn bits(values: &[f32]) -> Vec<u32> {
    values.iter().map(|value| value.to_bits()).collect()
}

/// The norm of the difference over the norm of `exact`.
fn relative_error(got: &[f32], exact: &[f64]) -> f64 {
    assert_eq!(got.len(), exact.len());
    let error: f64 = got.iter().zip(exact).map(|(&got, exact)| (f64::from(got) - exact).powi(2)).sum();
    (error / exact.iter().map(|value| value * value).sum::<f64>()).sqrt()
}
