//! The layers that models are built from, and the arguments of a linear operation.

use std::ops::Range;

use crate::{Backend, Routing, Storage};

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

/// What is applied to a gate before it multiplies `up`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Activation {
    Silu,
    GeluTanh,
    Sigmoid,
    Relu,
    Identity,
    /// `g * sigmoid(alpha * g) * (u + 1)`, where the gate is capped at `limit`, and `up` on both sides.
    ClampedSwiglu {
        alpha: f32,
        limit: f32,
    },
}

/// A function of each value alone.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Map {
    Scale(f32),
    /// `cap * tanh(x / cap)`.
    SoftCap(f32),
    /// To a least and a greatest value.
    Clamp([f32; 2]),
}

/// `down(activation(gate(x)) * up(x))`.
pub struct Mlp<B: Storage> {
    /// Without one, `up(x)` is its own gate. With [`Activation::Relu`] that is the squared ReLU.
    pub gate: Option<Linear<B>>,
    pub up: Linear<B>,
    pub down: Linear<B>,
    pub activation: Activation,
}

impl<B: Storage> Mlp<B> {
    pub fn linears(&self) -> impl Iterator<Item = &Linear<B>> {
        self.gate.iter().chain([&self.up, &self.down])
    }

    /// The gate, the up and the down projection, for a caller that has refused MLPs without a gate.
    pub fn gated(&self) -> [&Linear<B>; 3] {
        [self.gate.as_ref().expect("the MLP has a gate"), &self.up, &self.down]
    }
}

/// A mixture of experts.
pub struct Experts<B: Storage> {
    pub router: Linear<B>,
    pub experts: Vec<Mlp<B>>,
    pub routing: Routing,
}

/// One layer's attention, between its projections.
pub struct Attention<B: Storage> {
    /// The layer's cache group, and its place within that group's blocks.
    pub group: usize,
    pub slot: usize,
    /// Zero for the layer that writes the slot. Others ignore keys and values, and each has a number of its own.
    pub reader: usize,
    /// Multiplies each score.
    pub scale: f32,
    /// A [`Map::SoftCap`] on the scaled scores.
    pub score_cap: Option<f32>,
    /// Applied to each head before rotation.
    pub query_norm: Option<Norm<B>>,
    pub key_norm: Option<Norm<B>>,
    /// Empty, or a score for each query head that joins its softmax and has no value.
    pub sinks: Vec<f32>,
    /// For an FP8 cache: the key scale and the value scale of each KV head.
    pub fp8_scales: Vec<[f32; 2]>,
}

impl<B: Storage> Attention<B> {
    pub fn plain(group: usize, slot: usize, scale: f32) -> Self {
        Self {
            group,
            slot,
            reader: 0,
            scale,
            score_cap: None,
            query_norm: None,
            key_norm: None,
            sinks: Vec::new(),
            fp8_scales: Vec::new(),
        }
    }
}

/// The same columns of each head of some rows.
pub struct Columns<'a, B: Backend> {
    pub rows: &'a B::Rows,
    /// Counted from the start of a head.
    pub range: Range<usize>,
}

/// A linear operation's input. Naming the step before it lets a back end fuse the two.
pub enum Input<'a, B: Backend> {
    Plain(&'a B::Rows),
    Normed(&'a B::Rows, &'a Norm<B>),
    /// A gate of one column gates all of its row.
    Gated {
        gate: &'a B::Rows,
        up: &'a B::Rows,
        activation: Activation,
    },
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

impl<B: Backend> Clone for Input<'_, B> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<B: Backend> Copy for Input<'_, B> {}
