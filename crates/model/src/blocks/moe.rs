//! A mixture of experts, perhaps beside one that every token uses. The back end groups rows by expert.

use anyhow::{Result, ensure};
use tokenmill_backend::{Activation, Backend, Experts, Input, Linear, Mlp, Routing, Storage};

use super::mlp::{self, MlpSpec};
use super::pass::{Part, Pass, Temporaries, block_input};
use crate::Role;
use crate::loading::Loader;

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct MoeSpec {
    pub experts: usize,
    pub(crate) per_token: usize,
    /// Whether the chosen experts' weights are rescaled to sum to one.
    pub(crate) renormalize: bool,
    /// `None` for a softmax.
    pub sigmoid: Option<SigmoidSpec>,
    /// The router's module within the block.
    pub(crate) router: &'static str,
    pub(crate) router_bias: bool,
    pub expert: MlpSpec,
    pub shared: Option<SharedExpertSpec>,
    /// The narrower width that the routed experts work in, between two projections.
    pub latent_size: Option<usize>,
    /// Whether PEFT reads an adapter that has a module for each expert. If not, exports stack the experts.
    pub peft_reads_experts: bool,
}

/// As the fields of [`Routing`].
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct SigmoidSpec {
    /// The tensor within the block.
    pub(crate) bias: Option<&'static str>,
    pub(crate) groups: [usize; 2],
    pub(crate) scale: f32,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct SharedExpertSpec {
    /// The module within the layer.
    pub(crate) name: &'static str,
    pub(crate) mlp: MlpSpec,
    /// Whether the sigmoid of the module's `_gate` weighs it.
    pub is_gated: bool,
}

pub struct MoeBlock<B: Storage> {
    pub experts: Experts<B>,
    pub shared: Option<Mlp<B>>,
    pub shared_gate: Option<Linear<B>>,
    /// Into the routed experts' width, and out of it.
    pub latent: Option<[Linear<B>; 2]>,
}

impl MoeSpec {
    /// With a softmax router that is called `gate`, and nothing else.
    pub(crate) fn new(experts: usize, per_token: usize, renormalize: bool, expert: MlpSpec) -> Self {
        Self {
            experts,
            per_token,
            renormalize,
            sigmoid: None,
            router: "gate",
            router_bias: false,
            expert,
            shared: None,
            latent_size: None,
            peft_reads_experts: true,
        }
    }

    pub(crate) fn check(&self) -> Result<()> {
        let Self { experts, per_token, .. } = *self;
        let [groups, kept] = self.sigmoid.map_or([1, 1], |sigmoid| sigmoid.groups);
        let has_pairs = kept == groups || experts / groups >= 2;
        ensure!(
            kept <= groups && experts.is_multiple_of(groups) && has_pairs,
            "{experts} experts cannot be chosen from {kept} of {groups} groups"
        );
        let candidates = experts / groups * kept;
        ensure!(per_token <= candidates, "a token cannot use {per_token} of {candidates} experts");
        Ok(())
    }

    /// The share of the experts that a token is routed to.
    pub fn used_share(&self) -> f64 {
        self.per_token as f64 / self.experts as f64
    }

    /// Those in the experts that a token is routed to.
    pub(crate) fn routed_multiplies(&self, hidden_size: usize) -> f64 {
        self.per_token as f64 * self.expert.token_multiplies(self.latent_size.unwrap_or(hidden_size))
    }

    pub(super) fn token_multiplies(&self, hidden_size: usize) -> f64 {
        let shared = self.shared.map_or(0.0, |shared| shared.mlp.token_multiplies(hidden_size));
        self.routed_multiplies(hidden_size) + shared + 2.0 * self.latent_size.unwrap_or(0) as f64 * hidden_size as f64
    }

    pub(super) fn load_experts<B: Storage>(&self, loader: &mut Loader<B>, name: &str) -> Result<Experts<B>> {
        let shape = (self.experts, loader.hidden_size());
        let router = loader.linear(&format!("{name}.{}", self.router), shape, self.router_bias, Role::Router)?;
        let mut routing = Routing::softmax(self.per_token, self.renormalize);
        if let Some(SigmoidSpec { bias, groups, scale }) = self.sigmoid {
            let bias = bias.map(|bias| loader.values(&format!("{name}.{bias}"), self.experts)).transpose()?;
            let scales = vec![scale; self.experts];
            routing = Routing { sigmoid: true, bias: bias.unwrap_or_default(), groups, scales, ..routing };
        }
        let mut experts = Vec::new();
        for index in 0..self.experts {
            let role = Role::Expert { index, count: self.experts };
            let inputs = self.latent_size.unwrap_or(shape.1);
            experts.push(self.expert.load(loader, &format!("{name}.experts.{index}"), inputs, role)?);
        }
        Ok(Experts { router, experts, routing })
    }

    pub(super) fn load<B: Storage>(&self, loader: &mut Loader<B>, layer: &str, name: &str) -> Result<MoeBlock<B>> {
        let width = loader.hidden_size();
        let experts = self.load_experts(loader, name)?;
        let mut block = MoeBlock { experts, shared: None, shared_gate: None, latent: None };
        if let Some(shared) = self.shared {
            let name = format!("{layer}.{}", shared.name);
            block.shared = Some(shared.mlp.load(loader, &name, width, Role::Mlp)?);
            if shared.is_gated {
                block.shared_gate = Some(loader.linear(&format!("{name}_gate"), (1, width), false, Role::Router)?);
            }
        }
        if let Some(latent) = self.latent_size {
            let mut load = |part, shape| loader.linear(&format!("{name}.{part}"), shape, self.expert.bias, Role::Mlp);
            block.latent = Some([load("fc1_latent_proj", (latent, width))?, load("fc2_latent_proj", (width, latent))?]);
        }
        Ok(block)
    }
}

pub(super) fn linears<B: Storage>(layer: &Experts<B>) -> impl Iterator<Item = &Linear<B>> {
    layer.experts.iter().flat_map(Mlp::linears).chain([&layer.router])
}

impl<B: Storage> MoeBlock<B> {
    pub(super) fn parts(&self) -> Vec<Part<'_, B>> {
        let shared = self.shared.iter().flat_map(Mlp::linears).chain(&self.shared_gate);
        linears(&self.experts).chain(shared).chain(self.latent.iter().flatten()).map(Part::Linear).collect()
    }
}

impl<B: Backend> MoeBlock<B> {
    pub(super) fn finish(&self, mut pass: Pass<B>, temporaries: &mut Temporaries<B::Rows>) {
        let [weight, inner, latent, routed, .., gate, up] = temporaries;
        pass.record_router(&self.experts.router, pass.norm);
        // The shared expert reads the residual before the others add to it.
        let mut shared_input = self.shared.as_ref().map(|shared| mlp::begin(shared, &mut pass, gate, up));
        if let (Some(to_weight), Some(Input::Gated { gate, up, activation })) = (&self.shared_gate, shared_input) {
            pass.project(&mut [to_weight.store_in(weight)]);
            assert!(pass.backend.activate([gate, up], activation, inner), "the back end can gate rows");
            shared_input = Some(Input::Gated { gate: weight, up: inner, activation: Activation::Sigmoid });
        }

        if let Some([into_latent, from_latent]) = &self.latent {
            pass.project(&mut [into_latent.store_in(latent)]);
            let inputs = [block_input(&pass.rows.residual, pass.norm), Input::Plain(latent)];
            pass.backend.routed_experts(&self.experts, inputs, routed, &pass.rows.adapted);
            pass.finish(from_latent, |_| Input::Plain(routed));
        } else {
            let norm = pass.norm.expect("experts read a normalised residual");
            let out = pass.out.as_deref_mut();
            pass.backend.experts(&self.experts, norm, &mut pass.rows.residual, out, &pass.rows.adapted);
        }

        if let (Some(shared), Some(input)) = (&self.shared, shared_input) {
            let sums = pass.out.unwrap_or(&mut pass.rows.residual);
            pass.backend.linear(input, &mut [shared.down.add_to(sums)], &pass.rows.adapted);
        }
    }
}
