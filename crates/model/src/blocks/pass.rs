//! What all kinds of block share.

use tokenmill_backend::{
    AdaptedRows, Attention, Backend, Convolution, HeadShape, Input, Linear, Norm, Output, Scan, Step, Storage,
};

/// One of the things that a block hands to its back end.
pub enum Part<'a, B: Storage> {
    Linear(&'a Linear<B>),
    Norm(&'a Norm<B>),
    Attention(&'a Attention<B>, HeadShape),
    Convolution(&'a Convolution<B>),
    Scan(&'a Scan<B>),
}

/// Some rows on their way through the blocks.
#[derive(Default)]
pub(crate) struct Activations<Rows> {
    pub residual: Rows,
    /// What [`super::Block::mix`] leaves for [`super::Block::finish`].
    pub mixed: Rows,
    /// Each layer's own input, side by side, in a model that has those.
    pub layer_inputs: Rows,
    pub adapted: AdaptedRows,
    /// If they are wanted: the logits of each router that the rows have passed.
    pub router_logits: Option<Vec<Rows>>,
}

/// Buffers that no block expects to survive it.
pub(crate) type Temporaries<Rows> = [Rows; 8];

/// What all blocks that mix tokens share in one step.
pub(crate) struct Context<'a, B: Backend> {
    pub step: &'a Step,
    pub plan: B::Plan,
    pub cache: &'a mut B::Cache,
    pub rotations: &'a [B::Rows],
}

/// One block's turn at some rows.
pub(crate) struct Pass<'a, B: Backend> {
    pub backend: &'a mut B,
    pub norm: Option<&'a Norm<B>>,
    pub rows: &'a mut Activations<B::Rows>,
    /// Where the result is stored, if it has a norm to pass. Otherwise it is added to the residual.
    pub out: Option<&'a mut B::Rows>,
}

/// What a block reads: the residual, through the block's norm if it has one.
pub(super) fn block_input<'a, B: Backend>(residual: &'a B::Rows, norm: Option<&'a Norm<B>>) -> Input<'a, B> {
    norm.map_or(Input::Plain(residual), |norm| Input::Normed(residual, norm))
}

impl<B: Backend> Pass<'_, B> {
    /// Applies layers to the block's input.
    pub(super) fn project(&mut self, outputs: &mut [Output<B>]) {
        self.backend.linear(block_input(&self.rows.residual, self.norm), outputs, &self.rows.adapted);
    }

    /// Repeats a router's product, if its logits are wanted. Back ends keep their own to themselves.
    pub(super) fn record_router(&mut self, router: &Linear<B>, norm: Option<&Norm<B>>) {
        let Activations { residual, adapted, router_logits: Some(all), .. } = &mut *self.rows else { return };
        let mut logits = B::Rows::default();
        self.backend.linear(block_input(residual, norm), &mut [router.store_in(&mut logits)], adapted);
        all.push(logits);
    }

    /// The block's last projection, whose input may draw on the mixed rows.
    pub(super) fn finish<'s>(&'s mut self, layer: &Linear<B>, input: impl FnOnce(&'s B::Rows) -> Input<'s, B>) {
        let Activations { residual, mixed, adapted, .. } = &mut *self.rows;
        let output = match &mut self.out {
            Some(out) => layer.store_in(out),
            None => layer.add_to(residual),
        };
        self.backend.linear(input(mixed), &mut [output], adapted);
    }
}
