//! An adapter's experts in the one form that PEFT reads rightly.
//!
//! PEFT stacks a layer's experts as it loads them. It needs all their projections for that, and gives them the config's
//! `r` and `lora_alpha` whatever the patterns say.

use std::borrow::Cow;
use std::collections::BTreeMap;

use super::stacks::{DOWN, GATE_UP, first_parameter};
use super::{AdapterWeights, ModuleWeights};
use crate::GateLayout;
use crate::weights::split_expert;

impl AdapterWeights {
    fn experts(&self) -> impl Iterator<Item = (&String, &ModuleWeights)> + Clone {
        self.modules.iter().filter(|(name, _)| split_expert(name).is_some())
    }

    /// The same updates, with one rank and scale for all experts and zeros for the projections that they lack.
    pub(super) fn with_uniform_experts(&self, gate: GateLayout) -> Cow<'_, Self> {
        let Some((_, first)) = self.experts().next() else { return Cow::Borrowed(self) };
        let rank = self.experts().map(|(_, module)| module.rank).fold(first.rank, usize::max);
        let scale = if self.experts().all(|(_, module)| module.scale == first.scale) { first.scale } else { 1.0 };
        let (_, first_projections) = first_parameter(gate);
        let mut changes = BTreeMap::new();
        for (name, module) in self.experts() {
            if (module.rank, module.scale) != (rank, scale) {
                changes.insert(name.clone(), module.padded(rank, scale));
            }
            let (expert, own) = name.rsplit_once('.').expect("an expert's name has dots");
            let inputs = module.a.len() / module.rank;
            let outputs = module.b.len() / module.rank;
            let fused = |projection: &str| if projection == GATE_UP { 2 } else { 1 };
            let [hidden, width] = if own == DOWN { [outputs, inputs] } else { [inputs, outputs / fused(own)] };
            for &projection in first_projections.iter().chain(&[DOWN]) {
                let name = format!("{expert}.{projection}");
                if !self.modules.contains_key(&name) {
                    let sizes = if projection == DOWN { [width, hidden] } else { [hidden, width * fused(projection)] };
                    let [a, b] = sizes.map(|size| vec![0.0; rank * size]);
                    changes.insert(name, ModuleWeights { rank, a, b, scale });
                }
            }
        }
        let mut uniform = Cow::Borrowed(self);
        for (name, module) in changes {
            uniform.to_mut().modules.insert(name, module);
        }
        uniform
    }
}

impl ModuleWeights {
    /// With zeros up to `rank`. `scale` is either its own, or 1, and then B takes its own.
    fn padded(&self, rank: usize, scale: f32) -> Self {
        let mut a = self.a.clone();
        let factor = if scale == self.scale { 1.0 } else { self.scale };
        a.resize(self.a.len() / self.rank * rank, 0.0);
        let row = |row: &[f32]| (0..rank).map(|at| row.get(at).map_or(0.0, |value| value * factor)).collect::<Vec<_>>();
        Self { rank, a, b: self.b.chunks(self.rank).flat_map(row).collect(), scale }
    }
}
