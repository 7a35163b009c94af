//! A case for experts beyond a plain softmax over gated MLPs.

use anyhow::Result;
use tokenmill_backend::{Activation, Backend, Encoding, Experts, Float, Input, Mlp, Routing};

use crate::cases::{Case, Maker, batches, collect, values, written};

/// The router's and the experts'.
const WIDTHS: [usize; 2] = [40, 24];

/// Experts with a scale each, whose router reads another input than they do.
#[derive(Debug)]
pub struct RoutingCase {
    pub experts: usize,
    pub per_token: usize,
    /// Sigmoid scores have a bias.
    pub sigmoid: bool,
    pub groups: [usize; 2],
    pub renormalize: bool,
    pub has_gates: bool,
    pub rows: usize,
}

impl Case for RoutingCase {
    fn run<B: Backend>(&self, backend: &mut B, batch: usize) -> Result<Vec<Vec<f32>>> {
        let Self { experts: count, per_token, sigmoid, groups, renormalize, has_gates, rows } = *self;
        let mut maker = Maker::new(backend, Encoding::Dense(Float::Bf16));
        let mut experts = Vec::new();
        for _ in 0..count {
            let mlp = maker.mlp(WIDTHS[1], 20, Activation::Silu)?;
            experts.push(if has_gates { mlp } else { Mlp { gate: None, activation: Activation::Relu, ..mlp } });
        }
        let bias = values(&mut maker.rng, if sigmoid { count } else { 0 }, 0.2);
        let scales = (0..count).map(|_| 0.5 + maker.rng.f32()).collect();
        let routing = Routing { per_token, renormalize, sigmoid, bias, groups, scales };
        let layer = Experts { router: maker.linear((count, WIDTHS[0]))?, experts, routing };
        let norm = maker.norm(WIDTHS[0]);
        let inputs = WIDTHS.map(|width| values(&mut maker.rng, rows * width, 2.0));
        let adapted = maker.finish();
        let mut results = Vec::new();
        for rows in batches(rows, batch) {
            let [routed, input] = [0, 1].map(|which| written(backend, &inputs[which], WIDTHS[which], &rows));
            // It starts with values, which must be replaced and not added to.
            let mut out = written(backend, &inputs[1], WIDTHS[1], &rows);
            let inputs = [Input::Normed(&routed, &norm), Input::Plain(&input)];
            backend.routed_experts(&layer, inputs, &mut out, &adapted(&rows));
            collect(backend, &[&out], &mut results);
        }
        Ok(results)
    }
}
