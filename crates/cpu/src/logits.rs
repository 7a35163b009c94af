//! Whole-vocabulary passes for a sampler. Each reduces runs of [`RUN`] logits, so that the rest can skip most runs.

use std::f32::consts::LOG2_E;

use crate::simd::{Isa, LANES, Simd, with_simd};

pub const RUN: usize = 8 * LANES;

/// `logits` as whole runs, and the last few padded with minus infinity.
#[inline(always)]
fn runs(logits: &[f32]) -> (&[[f32; RUN]], Option<[f32; RUN]>) {
    let (whole, rest) = logits.as_chunks();
    let mut last = [f32::NEG_INFINITY; RUN];
    last[..rest.len()].copy_from_slice(rest);
    (whole, (!rest.is_empty()).then_some(last))
}

/// The largest logit of each run, or `None` if any logit is NaN or plus infinity.
pub fn run_maxima(isa: Isa, logits: &[f32]) -> Option<Vec<f32>> {
    let (whole, last) = runs(logits);
    let mut maxima = Vec::with_capacity(whole.len() + 1);
    let poison = with_simd!(isa, S => {
        let mut poison = S::zero();
        for run in whole.iter().chain(&last) {
            let (mut largest, mut positive) = (S::splat(f32::NEG_INFINITY), S::zero());
            for lanes in run.as_chunks().0 {
                largest = largest.max(S::read(lanes));
                positive = positive.add(S::zero().max(S::read(lanes)));
            }
            poison = positive.fma(S::zero(), poison);
            maxima.push(largest.largest());
        }
        poison.sum()
    });
    (poison == 0.0).then_some(maxima)
}

/// The sum of `exp((logit - largest) / temperature)` over each run.
pub fn run_masses(isa: Isa, logits: &[f32], largest: f32, temperature: f32) -> Vec<f32> {
    let (whole, last) = runs(logits);
    let mut masses = Vec::with_capacity(whole.len() + 1);
    with_simd!(isa, S => for run in whole.iter().chain(&last) {
        let mut mass = S::zero();
        for lanes in run.as_chunks().0 {
            let exponent = S::read(lanes).sub(S::splat(largest)).mul(S::splat(LOG2_E / temperature));
            mass = mass.add(exponent.exp2_below_128());
        }
        masses.push(mass.sum());
    });
    masses
}
