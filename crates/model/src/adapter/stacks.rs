//! PEFT's adapters for a parameter that stacks a layer's experts.
//!
//! The expert is the outer index of A's rows, and the inner one of B's columns. A meets the inputs and B makes the
//! outputs, also where the parameter itself is stored transposed.

use std::collections::BTreeMap;

use anyhow::{Result, ensure};

use super::{AdapterWeights, ModuleWeights};
use crate::GateLayout;
use crate::weights::split_expert;

pub const GATE_UP: &str = "gate_up_proj";
pub const DOWN: &str = "down_proj";

/// A stacked parameter's name, and the modules of an expert whose outputs follow one another in it.
pub type Parameter = (&'static str, &'static [&'static str]);

pub const LAST: Parameter = (DOWN, &[DOWN]);

/// The parameter that reads the experts' inputs.
pub fn first_parameter(gate: GateLayout) -> Parameter {
    match gate {
        GateLayout::None => ("up_proj", &["up_proj"]),
        GateLayout::Separate => (GATE_UP, &["gate_proj", "up_proj"]),
        GateLayout::Stacked | GateLayout::Alternating => (GATE_UP, &[GATE_UP]),
    }
}

/// Each expert's `parts` in turn, from a module whose A and B hold all experts'.
///
/// Where B is block-diagonal, as a [`Stack`] has it, each part gets only its own share of the rank.
pub fn split(all: &ModuleWeights, experts: usize, parts: usize) -> Vec<ModuleWeights> {
    let ModuleWeights { rank, scale, .. } = *all;
    let inputs = all.a.len() / experts / rank;
    let part_rows = || all.b.chunks(all.b.len() / parts).map(|rows| rows.chunks(rank * experts)).enumerate();
    let share = |part: usize| part * rank / parts..(part + 1) * rank / parts;
    let keeps_to = |row: &[f32], part: usize| {
        row.chunks(experts)
            .enumerate()
            .all(|(at, values)| share(part).contains(&at) || values.iter().all(|&b| b == 0.0))
    };
    let is_diagonal =
        rank.is_multiple_of(parts) && part_rows().all(|(part, mut rows)| rows.all(|row| keeps_to(row, part)));
    let used = |part: usize| if is_diagonal { share(part) } else { 0..rank };
    let outputs = all.b.len() / parts / (rank * experts);
    let mut modules = Vec::new();
    for a in all.a.chunks(rank * inputs) {
        for used in (0..parts).map(used) {
            let a = a[used.start * inputs..used.end * inputs].to_vec();
            modules.push(ModuleWeights { rank: used.len(), a, b: Vec::with_capacity(outputs * used.len()), scale });
        }
    }
    // A row of B holds values of every expert, so each is read once, while it is in the cache.
    for (part, rows) in part_rows() {
        for row in rows {
            for expert in 0..experts {
                modules[expert * parts + part].b.extend(used(part).map(|at| row[at * experts + expert]));
            }
        }
    }
    modules
}

/// One parameter's modules, by expert and then by part. They have one shape, rank and scale.
pub struct Stack<'a> {
    modules: Vec<&'a ModuleWeights>,
    parts: usize,
}

impl<'a> Stack<'a> {
    /// By the name of the experts' module and of the parameter. The experts of `weights` must be uniform.
    pub fn all_of(weights: &'a AdapterWeights, gate: GateLayout) -> Result<BTreeMap<(&'a str, &'static str), Self>> {
        let mut counts = BTreeMap::new();
        for (parent, expert, _) in weights.modules.keys().filter_map(|name| split_expert(name)) {
            let count = counts.entry(parent).or_insert(0);
            *count = expert.saturating_add(1).max(*count);
        }
        let mut stacks = BTreeMap::new();
        for (parent, count) in counts {
            for (parameter, parts) in [first_parameter(gate), LAST] {
                let names =
                    (0..count).flat_map(|expert| parts.iter().map(move |part| format!("{parent}.{expert}.{part}")));
                let modules = Vec::from_iter(names.map_while(|name| weights.modules.get(&name)));
                let sizes = |module: &ModuleWeights| (module.a.len(), module.b.len());
                ensure!(
                    modules.len() / parts.len() == count && modules.iter().all(|own| sizes(own) == sizes(modules[0])),
                    "`{parent}` cannot be stacked, since some of its experts are missing or differ in shape"
                );
                stacks.insert((parent, parameter), Self { modules, parts: parts.len() });
            }
        }
        Ok(stacks)
    }

    /// An expert's, which is that of all its parts.
    pub fn rank(&self) -> usize {
        self.parts * self.modules[0].rank
    }

    pub fn scale(&self) -> f32 {
        self.modules[0].scale
    }

    /// Of A and of B.
    pub fn shapes(&self) -> [[usize; 2]; 2] {
        let ModuleWeights { rank, a, b, .. } = self.modules[0];
        let inner = self.modules.len() * rank;
        [[inner, a.len() / rank], [self.parts * b.len() / rank, inner]]
    }

    pub fn a(&self) -> Vec<f32> {
        self.modules.iter().flat_map(|module| &module.a).copied().collect()
    }

    pub fn b(&self) -> Vec<f32> {
        let [_, [rows, columns]] = self.shapes();
        let experts = self.modules.len() / self.parts;
        let mut all = vec![0.0; rows * columns];
        for (index, ModuleWeights { rank, b, .. }) in self.modules.iter().enumerate() {
            let part = index % self.parts;
            let own_rows = all.chunks_mut(columns).skip(part * rows / self.parts);
            for (row, values) in own_rows.zip(b.chunks(*rank)) {
                for (at, value) in values.iter().enumerate() {
                    row[(part * rank + at) * experts + index / self.parts] = *value;
                }
            }
        }
        all
    }
}

#[test]
fn a_stack_splits_into_the_modules_that_it_was_made_of() {
    let mut rng = fastrand::Rng::with_seed(1);
    for _ in 0..50 {
        let [experts, parts, rank, inputs, outputs] = [4, 2, 3, 5, 5].map(|most| rng.usize(1..=most));
        let mut random = |len: usize| Vec::from_iter((0..len).map(|_| rng.f32() - 0.5));
        let module = |_| ModuleWeights { rank, a: random(rank * inputs), b: random(outputs * rank), scale: 0.5 };
        let modules = Vec::from_iter((0..experts * parts).map(module));
        let stack = Stack { modules: modules.iter().collect(), parts };
        let all = ModuleWeights { rank: stack.rank(), a: stack.a(), b: stack.b(), scale: stack.scale() };
        assert_eq!(split(&all, experts, parts), modules);
    }
}
