//! A model's layers with no matrices in them, and what falls to one rank.
//!
//! A loader does not say what a matrix is for. So it runs twice: once to number the matrices, after which their places
//! among the layers show how to cut each one, and once to pack the rows that are this rank's.

use std::ops::Range;

use anyhow::{Result, ensure};
use tokenmill_backend::{Backend, Encoding, Linear, MatrixSource, RowBlock, Storage};
use tokenmill_model::{Checkpoint, FeedForward, Layers};

use super::Shard;
use super::cuts::{Cuts, Heads, evenly, part, scaled};

/// A matrix, by its place in the order of loading.
pub struct Numbered {
    pub number: usize,
    pub shape: (usize, usize),
    pub encoding: Encoding,
}

/// A norm's weights or a bias, and its place in the order of loading.
pub struct Values {
    pub number: usize,
    pub values: Vec<f32>,
}

pub struct Outline<B: Backend> {
    pub layers: std::sync::Arc<Layers<Shard<B>>>,
    pub heads: Heads,
    pub rank: usize,
    /// In the order of the matrices' numbers.
    pub placements: Vec<Placement>,
    /// As [`tokenmill_model::Survey::vectors`].
    pub digest: u64,
}

pub struct Placement {
    pub number: usize,
    /// `None` for the embedding.
    pub linear_id: Option<usize>,
    /// Each rank's outputs.
    pub cuts: Cuts,
    /// This rank's.
    pub shape: (usize, usize),
    pub encoding: Encoding,
    pub bias: Option<Vec<f32>>,
}

impl<B: Backend> Outline<B> {
    pub fn new(checkpoint: &Checkpoint, mut shard: Shard<B>) -> Result<Self> {
        let (rank, ranks) = (shard.exchange.group.rank(), shard.exchange.group.size());
        let (layers, digest) = checkpoint.load_with_digest(&mut shard)?;
        let layout = checkpoint.config.cache_layout(0, Default::default());
        let heads = Heads::divide(&layout, ranks)?;
        let [queries, keys] = [&heads.queries, &heads.keys].map(|cuts| scaled(cuts, layout.head_size));

        let place = |matrix: &Numbered, cuts: Cuts| Placement {
            number: matrix.number,
            linear_id: None,
            shape: (cuts[rank].len(), matrix.shape.1),
            encoding: matrix.encoding,
            bias: None,
            cuts,
        };
        let cut = |linear: &Linear<Shard<B>>, cuts: Cuts| Placement {
            linear_id: Some(linear.id),
            bias: linear.bias.as_ref().map(|bias| bias.values[cuts[rank].clone()].to_vec()),
            ..place(&linear.matrix, cuts)
        };
        let divided = |linear: &Linear<Shard<B>>| {
            let outputs = linear.matrix.shape.0;
            ensure!(outputs >= ranks, "--tensor-parallel-size {ranks} is more than a layer's {outputs} outputs");
            Ok(cut(linear, evenly(outputs, ranks)))
        };
        let whole = |linear: &Linear<Shard<B>>, is_on: &dyn Fn(usize) -> bool| {
            cut(linear, (0..ranks).map(|rank| 0..if is_on(rank) { linear.matrix.shape.0 } else { 0 }).collect())
        };

        let mut placements = vec![divided(&layers.head)?];
        placements.extend(layers.embedding.iter().map(|table| place(table, evenly(table.shape.0, ranks))));
        for layer in &layers.layers {
            let projections = layer.query_key_value.iter().zip([&queries, &keys, &keys]);
            placements.extend(projections.map(|(linear, cuts)| cut(linear, cuts.clone())));
            placements.push(divided(&layer.output)?);
            match &layer.feed_forward {
                FeedForward::Dense(mlp) => {
                    placements.extend([divided(&mlp.gate)?, divided(&mlp.up)?, divided(&mlp.down)?])
                }
                FeedForward::Experts(mixture) => {
                    placements.push(whole(&mixture.router, &|_| true));
                    for (expert, mlp) in mixture.experts.iter().enumerate() {
                        let is_on = |rank| part(mixture.experts.len(), ranks, rank).contains(&expert);
                        placements.extend([&mlp.gate, &mlp.up, &mlp.down].map(|linear| whole(linear, &is_on)));
                    }
                }
            }
        }
        placements.sort_by_key(|placement| placement.number);
        assert!(placements.iter().enumerate().all(|(index, at)| at.number == index), "a matrix has no place");
        Ok(Self { layers: layers.into(), heads, rank, placements, digest })
    }

    /// The memory of this rank's matrices, and of its biases.
    pub fn bytes(&self, backend: &B) -> (usize, usize) {
        let held = self.placements.iter().filter(|placement| placement.shape.0 > 0);
        let matrices = held.clone().map(|placement| backend.matrix_bytes(placement.shape, placement.encoding)).sum();
        (matrices, held.filter_map(|placement| placement.bias.as_deref()).map(size_of_val).sum())
    }

    /// This rank's outputs, by [`Linear::id`].
    pub fn outputs_by_id(&self) -> Vec<Range<usize>> {
        let mut outputs = vec![0..0; self.placements.len()];
        for Placement { linear_id, cuts, .. } in &self.placements {
            linear_id.iter().for_each(|&id| outputs[id] = cuts[self.rank].clone());
        }
        outputs
    }

    /// Reads this rank's rows, and no others. The result has an entry for each placement.
    pub fn pack(&self, checkpoint: &Checkpoint, backend: &mut B) -> Result<Vec<Option<B::Matrix>>> {
        let mut packer = Packer { outline: self, backend, matrices: Vec::new() };
        checkpoint.load(&mut packer)?;
        Ok(packer.matrices)
    }
}

struct Packer<'a, B: Backend> {
    outline: &'a Outline<B>,
    backend: &'a mut B,
    matrices: Vec<Option<B::Matrix>>,
}

impl<B: Backend> Storage for Packer<'_, B> {
    type Matrix = ();
    type Vector = ();

    fn load_matrix(&mut self, whole: &dyn MatrixSource) -> Result<()> {
        let rows = &self.outline.placements[self.matrices.len()].cuts[self.outline.rank];
        let matrix = (!rows.is_empty()).then(|| self.backend.load_matrix(&Slice { whole, rows }));
        self.matrices.push(matrix.transpose()?);
        Ok(())
    }

    fn load_vector(&mut self, _: &[f32]) {}
}

struct Slice<'a> {
    whole: &'a dyn MatrixSource,
    rows: &'a Range<usize>,
}

impl MatrixSource for Slice<'_> {
    fn shape(&self) -> (usize, usize) {
        (self.rows.len(), self.whole.shape().1)
    }

    fn encoding(&self) -> Encoding {
        self.whole.encoding()
    }

    fn read(&self, Range { start, end }: Range<usize>, block: &mut RowBlock) -> Result<()> {
        self.whole.read(self.rows.start + start..self.rows.start + end, block)
    }
}
