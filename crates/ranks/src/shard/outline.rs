//! A model's layers with no matrices in them, and what falls to one rank.
//!
//! It is enough to plan memory and adapters with. The rank's rows are read only when [`Outline::pack`] is called.

use std::ops::Range;

use anyhow::{Result, ensure};
use tokenmill_backend::{Backend, CacheLayout, Encoding, MatrixInfo, MatrixSource, RowBlock, Storage};
use tokenmill_model::{Checkpoint, Layers, Part, Role};

use super::Shard;
use super::cuts::{Cuts, Heads, evenly, layout_of_rank, part, scaled};

/// A matrix, by its place in the order of loading.
pub struct Numbered {
    pub number: usize,
    pub info: MatrixInfo,
}

/// A norm's weights or a bias, and its place in the order of loading.
pub struct Values {
    pub number: usize,
    pub values: Vec<f32>,
}

pub struct Outline<B: Backend> {
    pub layers: std::sync::Arc<Layers<Shard<B>>>,
    pub rank: usize,
    pub ranks: usize,
    /// In the order of the matrices' numbers.
    pub placements: Vec<Placement>,
    /// As [`tokenmill_model::Survey::vectors`].
    pub digest: u64,
}

pub struct Placement {
    pub number: usize,
    /// `None` for an embedding.
    pub linear_id: Option<usize>,
    /// Each rank's outputs.
    pub cuts: Cuts,
    /// This rank's.
    pub info: MatrixInfo,
    pub bias: Option<Vec<f32>>,
}

impl<B: Backend> Outline<B> {
    pub fn new(checkpoint: &Checkpoint, mut shard: Shard<B>) -> Result<Self> {
        let rank = shard.exchange.group.rank();
        let ranks = shard.exchange.group.size();
        let (layers, digest) = checkpoint.load_with_digest(&mut shard)?;
        let place = |matrix: &Numbered, cuts: Cuts| Placement {
            number: matrix.number,
            linear_id: None,
            info: MatrixInfo { shape: (cuts[rank].len(), matrix.info.shape.1), ..matrix.info },
            bias: None,
            cuts,
        };
        let mut placements = Vec::new();
        for part in layers.parts() {
            let Part::Linear(linear) = part else { continue };
            let cuts = cuts_for(layers.roles[linear.id], linear.matrix.info.shape.0, ranks)?;
            placements.push(Placement {
                linear_id: Some(linear.id),
                bias: linear.bias.as_ref().map(|bias| bias.values[cuts[rank].clone()].to_vec()),
                ..place(&linear.matrix, cuts)
            });
        }
        for table in layers.tables() {
            placements.push(place(table, evenly(table.info.shape.0, ranks)));
        }
        placements.sort_by_key(|placement| placement.number);
        assert!(placements.iter().enumerate().all(|(index, at)| at.number == index), "a matrix has no place");
        Ok(Self { layers: layers.into(), rank, ranks, placements, digest })
    }

    /// The cache of this rank's heads.
    pub fn own_layout(&self, whole: CacheLayout) -> Result<CacheLayout> {
        layout_of_rank(whole, self.rank, self.ranks)
    }

    /// The memory of this rank's matrices, and of its biases.
    pub fn bytes(&self, backend: &B) -> (usize, usize) {
        let held = self.placements.iter().filter(|placement| placement.info.shape.0 > 0);
        let matrices = held.clone().map(|placement| backend.matrix_bytes(placement.info)).sum();
        (matrices, held.filter_map(|placement| placement.bias.as_deref()).map(size_of_val).sum())
    }

    /// This rank's outputs, by [`tokenmill_backend::Linear::id`].
    pub fn outputs_by_id(&self) -> Vec<Range<usize>> {
        let mut outputs = vec![0..0; self.placements.len()];
        for Placement { linear_id, cuts, .. } in &self.placements {
            if let Some(id) = *linear_id {
                outputs[id] = cuts[self.rank].clone();
            }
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

/// Each rank's outputs of a matrix.
fn cuts_for(role: Role, outputs: usize, ranks: usize) -> Result<Cuts> {
    let whole_on =
        |holds: &dyn Fn(usize) -> bool| (0..ranks).map(|rank| 0..outputs * usize::from(holds(rank))).collect();
    Ok(match role {
        Role::Query(heads) => scaled(&Heads::divide(heads, ranks)?.queries, heads.head_size),
        Role::Key(heads) | Role::Value(heads) => scaled(&Heads::divide(heads, ranks)?.keys, heads.head_size),
        Role::OfHead { index, heads } => {
            let queries = Heads::divide(heads, ranks)?.queries;
            whole_on(&|rank| queries[rank].contains(&index))
        }
        Role::Router | Role::SmallMixer => whole_on(&|_| true),
        Role::Expert { index, count } => whole_on(&|rank| part(count, ranks, rank).contains(&index)),
        Role::Head | Role::AttentionOutput | Role::Mixer | Role::Mlp | Role::LayerInput => {
            ensure!(outputs >= ranks, "--tensor-parallel-size {ranks} is more than a layer's {outputs} outputs");
            evenly(outputs, ranks)
        }
    })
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

    fn info(&self) -> MatrixInfo {
        MatrixInfo { shape: self.shape(), ..self.whole.info() }
    }

    fn read(&self, Range { start, end }: Range<usize>, block: &mut RowBlock) -> Result<()> {
        self.whole.read(self.rows.start + start..self.rows.start + end, block)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    struct Head;

    impl MatrixSource for Head {
        fn shape(&self) -> (usize, usize) {
            (100, 512)
        }

        fn encoding(&self) -> Encoding {
            Encoding::Int { bits: 6, group: 16, offsets: false }
        }

        fn info(&self) -> MatrixInfo {
            MatrixInfo { shape: self.shape(), encoding: self.encoding(), is_vocabulary: true }
        }

        fn read(&self, _: Range<usize>, _: &mut RowBlock) -> Result<()> {
            unreachable!("no values are needed")
        }
    }

    #[test]
    fn a_rank_packs_its_share_of_the_output_layer_as_one_process_would() {
        let info = Slice { whole: &Head, rows: &(50..80) }.info();
        assert_eq!((info.shape, info.encoding, info.is_vocabulary), ((30, 512), Head.encoding(), true));
    }
}
