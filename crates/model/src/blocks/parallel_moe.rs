//! Gemma 4's experts, which run beside a dense MLP. Each of the two has its own norms, and so has the router.

use anyhow::Result;
use tokenmill_backend::{Backend, Experts, Input, Mlp, Norm, Storage};

use super::mlp::{self, MlpSpec};
use super::moe::{self, MoeSpec};
use super::pass::{Part, Pass, Temporaries};
use crate::Role;
use crate::loading::{Loader, NormSpec};

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct ParallelMoeSpec {
    pub(crate) mlp: MlpSpec,
    /// Its tensors are the layer's own.
    pub experts: MoeSpec,
    pub(crate) mlp_output_norm: NormSpec,
    pub(crate) experts_input_norm: NormSpec,
    pub(crate) experts_output_norm: NormSpec,
}

pub struct ParallelMoeBlock<B: Storage> {
    mlp: Mlp<B>,
    pub(super) experts: Experts<B>,
    mlp_output_norm: Norm<B>,
    router_norm: Norm<B>,
    experts_input_norm: Norm<B>,
    experts_output_norm: Norm<B>,
    width: usize,
}

impl ParallelMoeSpec {
    pub(super) fn token_multiplies(&self, hidden_size: usize) -> f64 {
        self.mlp.token_multiplies(hidden_size) + self.experts.token_multiplies(hidden_size)
    }

    pub(super) fn load<B: Storage>(
        &self,
        loader: &mut Loader<B>,
        layer: &str,
        name: &str,
    ) -> Result<ParallelMoeBlock<B>> {
        let width = loader.hidden_size();
        let mlp = self.mlp.load(loader, name, width, Role::Mlp)?;
        let mut experts = self.experts.load_experts(loader, layer)?;
        experts.routing.scales = loader.values(&format!("{layer}.router.per_expert_scale"), self.experts.experts)?;
        let router_scale = loader.values(&format!("{layer}.router.scale"), width)?;
        let router_weights = Vec::from_iter(router_scale.iter().map(|scale| scale / (width as f32).sqrt()));
        Ok(ParallelMoeBlock {
            mlp,
            experts,
            mlp_output_norm: loader.norm(layer, self.mlp_output_norm, width)?,
            router_norm: loader.norm_of(&router_weights, self.experts_input_norm.eps),
            experts_input_norm: loader.norm(layer, self.experts_input_norm, width)?,
            experts_output_norm: loader.norm(layer, self.experts_output_norm, width)?,
            width,
        })
    }
}

impl<B: Storage> ParallelMoeBlock<B> {
    pub(super) fn parts(&self) -> Vec<Part<'_, B>> {
        let norms = [&self.mlp_output_norm, &self.router_norm, &self.experts_input_norm, &self.experts_output_norm];
        let linears = self.mlp.linears().chain(moe::linears(&self.experts));
        linears.map(Part::Linear).chain(norms.map(Part::Norm)).collect()
    }
}

impl<B: Backend> ParallelMoeBlock<B> {
    pub(super) fn finish(&self, mut pass: Pass<B>, [result, .., gate, up]: &mut Temporaries<B::Rows>) {
        pass.record_router(&self.experts.router, Some(&self.router_norm));
        let inner = mlp::begin(&self.mlp, &mut pass, gate, up);
        let Pass { backend, rows, out, .. } = pass;
        let out = out.expect("the sum has a norm");
        backend.linear(inner, &mut [self.mlp.down.store_in(result)], &rows.adapted);
        backend.normalize(result, &self.mlp_output_norm, self.width, out);
        let inputs = [&self.router_norm, &self.experts_input_norm].map(|norm| Input::Normed(&rows.residual, norm));
        backend.routed_experts(&self.experts, inputs, result, &rows.adapted);
        backend.add_normed(result, &self.experts_output_norm, out);
    }
}
