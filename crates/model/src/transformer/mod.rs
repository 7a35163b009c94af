//! Layers whose attention looks both ways. Text encoders and vision towers are made of them.

mod spec;

use std::ops::Range;

pub use spec::{LayerNames, LayerSpec, Nonlinearity, NormKind, NormNames, TransformerSpec};
use tokenmill_backend::{
    Activation, Backend, Columns, EncoderInput, Keys, LayerNorm, Linear, Map, Norm, Output, Scoring, Span, Storage,
};

pub enum AnyNorm<B: Storage> {
    Layer(LayerNorm<B>),
    /// With its width.
    Rms(Norm<B>, usize),
}

struct Norms<B: Storage> {
    input: Option<AnyNorm<B>>,
    result: Option<Norm<B>>,
    residual: Option<AnyNorm<B>>,
}

struct Projection<B: Storage> {
    linear: Linear<B>,
    /// Of its inputs and of its outputs.
    bounds: Option<[[f32; 2]; 2]>,
}

pub struct Layer<B: Storage> {
    pub spec: LayerSpec,
    attention_norms: Norms<B>,
    query_key_value: Vec<Projection<B>>,
    head_norms: [Option<Norm<B>>; 3],
    output: Projection<B>,
    mlp_norms: Norms<B>,
    /// The gate, if there is one, and the up projection.
    gate_up: Vec<Projection<B>>,
    down: Projection<B>,
}

/// Which of the queries, keys and values to compute.
pub const ALL_HEADS: Range<usize> = 0..3;
pub const QUERIES: Range<usize> = 0..1;
pub const KEYS_AND_VALUES: Range<usize> = 1..3;

#[derive(Default)]
pub struct Buffers<Rows> {
    query_key_value: [Rows; 3],
    gate_up: [Rows; 2],
    mixed: Rows,
    normed: Rows,
    clamped: Rows,
    result: Rows,
}

/// One layer's turn at some rows.
pub struct Pass<'a, B: Backend> {
    pub backend: &'a mut B,
    pub spec: &'a TransformerSpec,
    pub layer: &'a Layer<B>,
    pub buffers: &'a mut Buffers<B::Rows>,
}

impl<B: Backend> AnyNorm<B> {
    pub fn apply(&self, backend: &mut B, rows: &mut B::Rows, scratch: &mut B::Rows) {
        match self {
            Self::Layer(norm) => backend.layer_norm(rows, norm),
            Self::Rms(norm, width) => {
                backend.normalize(rows, norm, *width, scratch);
                std::mem::swap(rows, scratch);
            }
        }
    }
}

impl<B: Backend> Norms<B> {
    fn input<'a>(&'a self, backend: &mut B, hidden: &'a B::Rows, normed: &'a mut B::Rows) -> EncoderInput<'a, B> {
        match &self.input {
            None => EncoderInput::Plain(hidden),
            Some(AnyNorm::Layer(norm)) => EncoderInput::Normed(hidden, norm),
            Some(AnyNorm::Rms(norm, width)) => {
                backend.normalize(hidden, norm, *width, normed);
                EncoderInput::Plain(normed)
            }
        }
    }

    /// A block's last projection, whose input has `width`.
    fn finish(
        &self,
        backend: &mut B,
        projection: &Projection<B>,
        input: (EncoderInput<B>, usize),
        [hidden, result, clamped]: [&mut B::Rows; 3],
    ) {
        if let Some(norm) = &self.result {
            project(backend, input, std::slice::from_ref(projection), std::slice::from_mut(result), clamped);
            backend.add_normed(result, norm, hidden);
        } else {
            assert!(projection.bounds.is_none(), "a clamped layer has a norm on its result");
            backend.project(input.0, &mut [projection.linear.add_to(hidden)]);
        }
        if let Some(norm) = &self.residual {
            norm.apply(backend, hidden, result);
        }
    }
}

fn project<B: Backend>(
    backend: &mut B,
    (input, width): (EncoderInput<B>, usize),
    projections: &[Projection<B>],
    outs: &mut [B::Rows],
    clamped: &mut B::Rows,
) {
    let pairs = projections.iter().zip(outs);
    if projections[0].bounds.is_none() {
        let mut outputs: Vec<Output<B>> = pairs.map(|(projection, out)| projection.linear.store_in(out)).collect();
        return backend.project(input, &mut outputs);
    }
    let EncoderInput::Plain(rows) = input else { panic!("a clamped layer reads plain rows") };
    for (projection, out) in pairs {
        let [of_input, of_output] = projection.bounds.expect("all of a model's layers are clamped, or none");
        backend.concatenate(&[Columns { rows, range: 0..width }], 1, clamped);
        backend.map(clamped, Map::Clamp(of_input));
        backend.project(EncoderInput::Plain(clamped), &mut [projection.linear.store_in(out)]);
        backend.map(out, Map::Clamp(of_output));
    }
}

impl<B: Backend> Pass<'_, B> {
    /// `rotations` has the rows of `hidden`, for each of the model's rotary embeddings.
    pub fn project_heads(&mut self, hidden: &B::Rows, rotations: &[B::Rows], which: Range<usize>) {
        let Self { backend, spec, layer, buffers: Buffers { query_key_value, normed, clamped, .. } } = self;
        let input = (layer.attention_norms.input(backend, hidden, normed), spec.width);
        project(*backend, input, &layer.query_key_value[which.clone()], &mut query_key_value[which.clone()], clamped);
        let head_size = spec.heads.head_size;
        for index in which {
            let rows = &mut query_key_value[index];
            if let Some(norm) = &layer.head_norms[index] {
                backend.normalize(rows, norm, head_size, normed);
                std::mem::swap(rows, normed);
            }
            if let Some(rope) = layer.spec.rope.filter(|_| index < 2) {
                backend.rotate(rows, &rotations[rope], head_size / spec.rotation_groups);
            }
        }
    }

    /// Stores the keys and values that were projected last. The arguments are as in [`Keys`].
    pub fn memorize(&mut self, sequences: &[Range<usize>], first_row: usize, memory: &mut B::Memory) {
        let [_, keys, values] = &self.buffers.query_key_value;
        self.backend.memorize([keys, values], Keys { sequences, first_row, heads: self.spec.heads.kv_heads }, memory);
    }

    /// Attends with the queries that were projected last, and runs the MLP. `bias` is as in [`Scoring`].
    pub fn finish(&mut self, hidden: &mut B::Rows, spans: &[Span<B>], bias: &[Vec<f32>]) {
        let Self { backend, spec, layer, buffers } = self;
        let Buffers { query_key_value: [queries, ..], gate_up, mixed, normed, clamped, result } = buffers;
        backend.attend(queries, spans, Scoring { scale: spec.scale, radius: layer.spec.radius, bias }, mixed);
        let input = (EncoderInput::Plain(mixed), spec.heads.query_heads * spec.heads.head_size);
        layer.attention_norms.finish(backend, &layer.output, input, [hidden, result, clamped]);

        let input = (layer.mlp_norms.input(backend, hidden, normed), spec.width);
        project(*backend, input, &layer.gate_up, gate_up, clamped);
        let [first, second] = gate_up;
        let input = match (layer.gate_up.len(), spec.nonlinearity) {
            (1, Nonlinearity::Gelu) => EncoderInput::Gelu(first),
            (1, _) => EncoderInput::GeluTanh(first),
            (_, nonlinearity) => {
                let activation = match nonlinearity {
                    Nonlinearity::Silu => Activation::Silu,
                    Nonlinearity::GeluTanh => Activation::GeluTanh,
                    Nonlinearity::Gelu => {
                        backend.gelu(first);
                        Activation::Identity
                    }
                };
                assert!(backend.activate([first, second], activation, mixed), "the back end can gate rows");
                EncoderInput::Plain(mixed)
            }
        };
        layer.mlp_norms.finish(backend, &layer.down, (input, spec.intermediate_size), [hidden, result, clamped]);
    }
}
