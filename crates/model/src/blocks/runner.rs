//! Blocks one at a time, for a caller that keeps the rows between them.

use tokenmill_backend::{Backend, Step};

use super::{Activations, Block, Context, Scratch};

/// It gives the decoder's bits, in a model whose layers have no inputs of their own.
#[derive(Default)]
pub struct BlockRunner<Rows> {
    rows: Activations<Rows>,
    scratch: Scratch<Rows>,
}

impl<Rows> BlockRunner<Rows> {
    /// Takes all rows of `step` through `block`, and calls `pause` after each half of the work.
    pub fn run<B: Backend<Rows = Rows>>(
        &mut self,
        backend: &mut B,
        block: &Block<B>,
        (step, rotations, cache): (&Step, &[Rows], &mut B::Cache),
        residual: &mut Rows,
        mut pause: impl FnMut(),
    ) {
        let Self { rows, scratch } = self;
        std::mem::swap(residual, &mut rows.residual);
        rows.adapted = step.adapted_rows();
        if block.writes_cache() || block.only_reads_cache() {
            let mut context = Context { step, plan: backend.plan(cache, step), cache, rotations };
            block.mix(backend, &mut context, rows, scratch);
            pause();
        }
        block.finish(backend, rows, scratch);
        pause();
        std::mem::swap(residual, &mut rows.residual);
    }
}
