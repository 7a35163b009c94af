//! Which modules are adapted, and their weights as one flat vector.

use std::ops::Range;

use anyhow::{Result, ensure};
use serde::{Deserialize, Serialize};
use tokenmill_cpu::backward::LowRankGradient;
use tokenmill_cpu::{Cpu, Precision};
use tokenmill_engine::{AdapterWeights, ModuleWeights};
use tokenmill_model::{Layers, Module, Role, RowMap};

use crate::memory::resident_zeros;

/// Keeps a mistaken rank from taking all memory.
const MAX_RANK: usize = 1024;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct LoraConfig {
    pub rank: usize,
    /// Updates are scaled by `alpha / rank`.
    pub alpha: f32,
    /// For the first values of A. By default they differ from run to run.
    pub seed: Option<u64>,
    /// The projections of attention and of DeltaNet.
    pub attention: bool,
    /// The gate, up and down projections, of every expert too.
    pub mlp: bool,
    /// The output layer.
    pub head: bool,
}

impl Default for LoraConfig {
    fn default() -> Self {
        Self { rank: 32, alpha: 32.0, seed: None, attention: true, mlp: true, head: true }
    }
}

impl LoraConfig {
    fn check(&self) -> Result<()> {
        ensure!((1..=MAX_RANK).contains(&self.rank), "the rank must be from 1 to {MAX_RANK}, not {}", self.rank);
        ensure!(self.alpha.is_finite() && self.alpha > 0.0, "alpha must be finite and positive, not {}", self.alpha);
        ensure!(self.attention || self.mlp || self.head, "at least one of attention, MLP and head must be trained");
        Ok(())
    }

    fn scale(&self) -> f32 {
        self.alpha / self.rank as f32
    }

    fn adapts(&self, role: Role) -> bool {
        match role {
            Role::Head => self.head,
            Role::Query(_) | Role::Key(_) | Role::Value(_) | Role::AttentionOutput => self.attention,
            Role::Mlp | Role::Expert { .. } => self.mlp,
            Role::Mixer | Role::SmallMixer => self.attention,
            Role::Router | Role::OfHead { .. } | Role::LayerInput => false,
        }
    }

    fn targets<'a>(&self, layers: &'a Layers<Cpu>) -> impl Iterator<Item = (&'a String, &'a Module)> {
        layers.modules.iter().filter(|(_, module)| module.parts.iter().all(|(id, _)| self.adapts(layers.roles[*id])))
    }
}

pub(crate) struct Lora {
    pub config: LoraConfig,
    /// Each module's A and then its B, in the order of the modules' names.
    pub values: Vec<f32>,
    targets: Vec<Target>,
    /// How many linear layers the model has.
    linears: usize,
}

/// An adapted module, and where its matrices lie.
struct Target {
    name: String,
    module: Module,
    a: Range<usize>,
    b: Range<usize>,
}

/// The bytes that each form of an adapter takes.
#[derive(Clone, Copy, Default)]
pub(crate) struct Sizes {
    /// One float for each weight.
    pub plain: usize,
    /// At most, in the form that the forward pass reads.
    pub packed: usize,
    /// The [`Gradients`] of one backward pass.
    pub gradients: usize,
}

impl Sizes {
    pub fn of(config: &LoraConfig, layers: &Layers<Cpu>, precision: Precision) -> Result<Self> {
        config.check()?;
        let mut sizes = Self::default();
        let padded_rank = config.rank.next_multiple_of(16);
        let element = if precision == Precision::Int16 { size_of::<i16>() } else { size_of::<f32>() };
        for (_, Module { inputs, outputs, parts, .. }) in config.targets(layers) {
            // Each of a module's stacked layers has its own copy of A.
            let inputs_of_parts = parts.len() * (inputs + 32);
            let outputs_of_parts = outputs + 16 * parts.len();
            sizes.plain += config.rank * (inputs + outputs) * size_of::<f32>();
            sizes.packed += (inputs_of_parts + outputs_of_parts) * (padded_rank * element * 17 / 16 + size_of::<f32>());
            sizes.gradients += (3 * inputs_of_parts + 2 * outputs_of_parts) * padded_rank * size_of::<f32>();
        }
        // The allocator rounds each block up, by as much as this.
        Ok(Self { packed: sizes.packed / 4 * 5, gradients: sizes.gradients / 4 * 5, ..sizes })
    }
}

/// What a backward pass sums, by the id of the linear layer.
pub(crate) type Gradients = Vec<Option<LowRankGradient>>;

impl Lora {
    pub fn zeros(config: &LoraConfig, layers: &Layers<Cpu>) -> Result<Self> {
        config.check()?;
        let (mut targets, mut len) = (Vec::new(), 0);
        for (name, module) in config.targets(layers) {
            let a = len..len + config.rank * module.inputs;
            len = a.end + module.outputs * config.rank;
            targets.push(Target { name: name.clone(), module: module.clone(), b: a.end..len, a });
        }
        let linears = layers.modules.values().map(|module| module.parts.len()).sum();
        Ok(Self { config: config.clone(), values: resident_zeros(len), targets, linears })
    }

    /// Draws each A from He's uniform distribution.
    pub fn initialize(&mut self) {
        let mut rng = self.config.seed.map_or_else(fastrand::Rng::new, fastrand::Rng::with_seed);
        for target in &self.targets {
            let limit = (6.0 / target.module.inputs as f32).sqrt();
            self.values[target.a.clone()].fill_with(|| (2.0 * rng.f32() - 1.0) * limit);
        }
    }

    pub fn from_weights(config: &LoraConfig, layers: &Layers<Cpu>, weights: &AdapterWeights) -> Result<Self> {
        let mut this = Self::zeros(config, layers)?;
        ensure!(
            weights.modules.keys().eq(this.targets.iter().map(|target| &target.name)),
            "it is for another model: it adapts {} modules, and its settings select {} of this one's",
            weights.modules.len(),
            this.targets.len()
        );
        for (Target { name, a, b, .. }, found) in this.targets.iter().zip(weights.modules.values()) {
            let fits = (found.a.len(), found.b.len(), found.scale) == (a.len(), b.len(), config.scale());
            ensure!(fits, "its `{name}` does not have the rank and alpha that its settings name");
            this.values[a.clone()].copy_from_slice(&found.a);
            this.values[b.clone()].copy_from_slice(&found.b);
        }
        Ok(this)
    }

    pub fn weights(&self) -> AdapterWeights {
        self.shaped(&self.values)
    }

    /// Cuts a vector that is laid out like the weights into matrices.
    pub fn shaped(&self, values: &[f32]) -> AdapterWeights {
        let rank = self.config.rank;
        let scale = self.config.scale();
        let modules = self.targets.iter().map(|Target { name, a, b, .. }| {
            (name.clone(), ModuleWeights { rank, a: values[a.clone()].to_vec(), b: values[b.clone()].to_vec(), scale })
        });
        AdapterWeights { modules: modules.collect() }
    }

    /// Each adapted linear layer's id, with its module and its rows of that one's B. Stacked layers share their A.
    fn parts(&self) -> impl Iterator<Item = (usize, &Target, RowMap)> {
        self.targets.iter().flat_map(|target| target.module.parts.iter().map(move |&(id, rows)| (id, target, rows)))
    }

    /// Zeros, for a backward pass with the present weights.
    pub fn gradients(&self) -> Gradients {
        let mut gradients: Gradients = std::iter::repeat_with(|| None).take(self.linears).collect();
        let rank = self.config.rank;
        let mut b = Vec::new();
        for (id, target, rows) in self.parts() {
            let a = &self.values[target.a.clone()];
            b.clear();
            for output in 0..rows.count() {
                b.extend_from_slice(&self.values[target.b.start + rows.get(output) * rank..][..rank]);
            }
            gradients[id] = Some(LowRankGradient::new(a, &b, rank, self.config.scale()));
        }
        gradients
    }

    pub fn add_gradients(&self, gradients: &Gradients, sums: &mut [f32]) {
        for (id, target, rows) in self.parts() {
            let gradient = gradients[id].as_ref().expect("the layer is adapted");
            let [d_a, d_b] = sums.get_disjoint_mut([target.a.clone(), target.b.clone()]).expect("A and B lie apart");
            gradient.add_to(d_a, d_b, |output| rows.get(output));
        }
    }
}
