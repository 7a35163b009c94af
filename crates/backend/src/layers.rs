//! The layers that models are built from, and the arguments of a linear operation.

use crate::{Backend, Storage};

pub struct Linear<B: Storage> {
    /// Its number among the model's linear layers, by which adapters find it.
    pub id: usize,
    pub matrix: B::Matrix,
    pub bias: Option<B::Vector>,
}

/// RMS normalisation.
pub struct Norm<B: Storage> {
    pub weight: B::Vector,
    pub eps: f32,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Activation {
    Silu,
    GeluTanh,
}

/// `down(activation(gate(x)) * up(x))`.
pub struct Mlp<B: Storage> {
    pub gate: Linear<B>,
    pub up: Linear<B>,
    pub down: Linear<B>,
    pub activation: Activation,
}

/// A mixture of experts with a softmax router.
pub struct Experts<B: Storage> {
    pub router: Linear<B>,
    pub experts: Vec<Mlp<B>>,
    pub per_token: usize,
    /// Whether the chosen experts' weights are rescaled to sum to one.
    pub renormalize: bool,
}

/// One layer's attention, between its projections.
pub struct Attention<B: Storage> {
    /// The layer's cache group, and its place within that group's blocks.
    pub group: usize,
    pub slot: usize,
    /// Multiplies each score.
    pub scale: f32,
    /// Applied to each head before rotation.
    pub query_norm: Option<Norm<B>>,
    pub key_norm: Option<Norm<B>>,
    /// For an FP8 cache: the key scale and the value scale of each KV head.
    pub fp8_scales: Vec<[f32; 2]>,
}

/// A linear operation's input. Naming the step before it lets a back end fuse the two.
pub enum Input<'a, B: Backend> {
    Plain(&'a B::Rows),
    Normed(&'a B::Rows, &'a Norm<B>),
    Gated { gate: &'a B::Rows, up: &'a B::Rows, activation: Activation },
}

/// A layer and where its result goes.
pub struct Output<'a, B: Backend> {
    pub layer: &'a Linear<B>,
    pub rows: &'a mut B::Rows,
    /// Add to `rows` rather than replace them.
    pub add: bool,
}

impl<B: Backend> Linear<B> {
    pub fn store_in<'a>(&'a self, rows: &'a mut B::Rows) -> Output<'a, B> {
        Output { layer: self, rows, add: false }
    }

    pub fn add_to<'a>(&'a self, rows: &'a mut B::Rows) -> Output<'a, B> {
        Output { layer: self, rows, add: true }
    }
}
