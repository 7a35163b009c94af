//! Activations on their way between ranks, which pass through the host's memory.

use std::ops::Range;
use std::sync::Arc;

use bytemuck::{cast_slice, cast_slice_mut};

use crate::{Audience, Group};

pub struct Exchange {
    pub group: Arc<dyn Group>,
    /// What this rank sends next.
    pub mine: Vec<f32>,
    by_rank: Vec<f32>,
}

impl Exchange {
    pub fn new(group: Arc<dyn Group>) -> Self {
        Self { group, mine: Vec::new(), by_rank: Vec::new() }
    }

    /// Takes `mine`, and returns every rank's, one after another. They have `lens` values.
    pub fn concatenate(&mut self, lens: impl Iterator<Item = usize>, audience: Audience) -> &[f32] {
        let lens: Vec<_> = lens.map(|len| len * size_of::<f32>()).collect();
        let total = if self.group.is_in(audience) { lens.iter().sum::<usize>() / size_of::<f32>() } else { 0 };
        let joined = grown(&mut self.by_rank, total);
        self.group.gather(cast_slice(&self.mine), &lens, audience, cast_slice_mut(joined));
        self.mine.clear();
        joined
    }

    /// Whole rows, from each rank's columns of them. Outside the audience there are none.
    pub fn join<'a>(
        &mut self,
        rows: &[&[f32]],
        cuts: &[Range<usize>],
        audience: Audience,
        whole: &'a mut Vec<f32>,
    ) -> &'a [f32] {
        for row in rows.iter() {
            self.mine.extend_from_slice(row);
        }
        let mut by_rank = self.concatenate(cuts.iter().map(|cut| rows.len() * cut.len()), audience);
        // Cuts overlap where ranks keep copies of a KV head.
        let whole = grown(whole, if by_rank.is_empty() { 0 } else { rows.len() * width(cuts) });
        for cut in cuts {
            for row in whole.chunks_exact_mut(width(cuts)) {
                row[cut.clone()].copy_from_slice(by_rank.split_off(..cut.len()).expect("each rank sent each row"));
            }
        }
        whole
    }

    /// Whether each flag is set on every rank.
    pub fn all(&mut self, flags: &[bool]) -> Vec<bool> {
        self.mine.extend(flags.iter().copied().map(f32::from));
        let by_rank = self.concatenate(std::iter::repeat_n(flags.len(), self.group.size()), Audience::All);
        (0..flags.len()).map(|at| by_rank[at..].iter().step_by(flags.len()).all(|&flag| flag == 1.0)).collect()
    }
}

pub fn width(cuts: &[Range<usize>]) -> usize {
    cuts.last().map_or(0, |cut| cut.end)
}

/// A buffer for `len` values. Sizes alternate, and shrinking would mean zeroing it again each time.
pub fn grown(buffer: &mut Vec<f32>, len: usize) -> &mut [f32] {
    buffer.resize(buffer.len().max(len), 0.0);
    &mut buffer[..len]
}
