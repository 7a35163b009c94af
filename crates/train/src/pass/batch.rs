//! Examples as the steps that the forward pass takes: short ones together, and a long one in several.

use std::ops::Range;

use anyhow::Result;
use tokenmill_backend::{Backend, CacheLayout, ChunkStates, Step};
use tokenmill_cpu::{Cache, Cpu, Plan, Rows};
use tokenmill_engine::{Adapter, SharedModel};

use crate::Example;

/// The most rows in a piece: enough to pay for transposing the weights, and few enough to keep each operation short.
pub const PIECE_ROWS: usize = 1024;

/// Whole examples that go through the layers together.
pub struct Batch {
    pub pieces: Vec<Piece>,
    pub lengths: Vec<usize>,
    /// Whether a backward pass follows.
    pub learns: bool,
    pub cache: Cache,
}

pub struct Piece {
    /// Where its rows begin among the batch's.
    pub first_row: usize,
    pub step: Step,
    /// Each row's example, and its position there.
    pub origins: Vec<(usize, usize)>,
    pub plan: Plan,
    /// For each of the model's ropes.
    pub rotations: Vec<Rows>,
}

/// Cuts `indices` into runs that fit one piece, and single examples that do not.
pub fn group<'a>(examples: &[Example], mut indices: &'a [usize]) -> impl Iterator<Item = &'a [usize]> {
    std::iter::from_fn(move || {
        let mut rows = 0;
        let fitting = indices.iter().take_while(|&&index| {
            rows += examples[index].tokens.len();
            rows <= PIECE_ROWS
        });
        indices.split_off(..fitting.count().max(1))
    })
}

/// That of a batch's cache.
pub fn layout(model: &SharedModel) -> CacheLayout {
    model.spec.cache_layout(CacheLayout::BLOCK_UNIT, model.layout.format)
}

/// How many recurrent states an example of so many pieces has. Without a backward pass, two take turns.
pub fn kept_states(pieces: usize, learns: bool) -> usize {
    let between = pieces.saturating_sub(1);
    if learns { between } else { between.min(2) }
}

impl Batch {
    pub fn new(
        model: &SharedModel,
        cpu: &mut Cpu,
        adapter: &Adapter,
        examples: &[Example],
        members: &[usize],
        learns: bool,
    ) -> Result<Self> {
        let layout = layout(model);
        let lengths: Vec<_> = members.iter().map(|&index| examples[index].tokens.len()).collect();
        let mut steps = vec![(Step::default(), Vec::new())];
        let mut blocks = 0;
        let mut take_blocks = |count: usize| {
            blocks += count as u32;
            Vec::from_iter(blocks - count as u32..blocks)
        };
        for (&index, &len) in members.iter().zip(&lengths) {
            // A layer is done with its keys before the next begins, so all cache groups can have the same blocks.
            let tables = vec![take_blocks(len.div_ceil(layout.block_size)); layout.groups.len()];
            let states = (0..kept_states(len.div_ceil(PIECE_ROWS), learns)).map(|_| take_blocks(layout.state.blocks));
            let mut states = Vec::from_iter(states).into_iter().cycle();
            let mut initial = Vec::new();
            for positions in even_cuts(len) {
                if positions.start > 0 {
                    steps.push(Default::default());
                }
                let (step, origins) = steps.last_mut().expect("there is a step");
                step.push_adapted(&examples[index].tokens[positions.clone()], positions.start, &tables, Some(adapter));
                let next = states.next().filter(|_| positions.end < len);
                let outputs = Vec::from_iter(next.clone().map(|state| (positions.end, state)));
                step.set_states(ChunkStates { initial, outputs });
                initial = next.unwrap_or_default();
                origins.extend(positions.map(|position| (index, position)));
            }
        }

        let cache = cpu.new_cache(&layout, blocks as usize)?;
        let (mut pieces, mut first_row) = (Vec::new(), 0);
        for (step, origins) in steps {
            let plan = cpu.plan(&cache, &step);
            let rotations = rotations(model, cpu, &step);
            let len = step.tokens().len();
            pieces.push(Piece { first_row, step, origins, plan, rotations });
            first_row += len;
        }
        Ok(Self { pieces, lengths, learns, cache })
    }
}

fn even_cuts(len: usize) -> impl Iterator<Item = Range<usize>> {
    let parts = len.div_ceil(PIECE_ROWS);
    (0..parts).map(move |part| len * part / parts..len * (part + 1) / parts)
}

fn rotations(model: &SharedModel, cpu: &mut Cpu, step: &Step) -> Vec<Rows> {
    let tables = model.spec.rotations(model.stated_context).map(|rotations| {
        let mut rows = Rows::default();
        cpu.write_rotations(&rotations, &rotations.places(step), &mut rows);
        rows
    });
    tables.collect()
}
