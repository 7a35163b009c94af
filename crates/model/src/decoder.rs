//! The forward pass.

use anyhow::Result;
use tokenmill_backend::{Backend, CacheLayout, Input, Linear, Norm, Step};

use crate::config::Rotations;
use crate::layers::{FeedForward, Layer, Loader};
use crate::{Checkpoint, Model};

pub struct Decoder<B: Backend> {
    backend: B,
    /// The output layer, and the embedding if that is another matrix.
    head: Linear<B>,
    embedding: Option<B::Matrix>,
    embedding_scale: f32,
    layers: Vec<Layer<B>>,
    final_norm: Norm<B>,
    ropes: Vec<(Rotations, B::Rows)>,
    cache: B::Cache,
    /// Every row of the step, and the rows that need logits.
    all: Stream<B::Rows>,
    chosen: Stream<B::Rows>,
    query_key_value: [B::Rows; 3],
    scratch: Scratch<B::Rows>,
    logits: B::Rows,
}

#[derive(Default)]
struct Stream<Rows> {
    residual: Rows,
    attended: Rows,
}

#[derive(Default)]
struct Scratch<Rows> {
    gate: Rows,
    up: Rows,
    /// A block's output on its way to a norm.
    unnormed: Rows,
}

impl<B: Backend> Decoder<B> {
    /// Packs the weights and reserves a cache of `blocks`.
    pub fn load(
        mut backend: B,
        checkpoint: &Checkpoint,
        layout: &CacheLayout,
        blocks: usize,
        max_model_len: usize,
    ) -> Result<Self> {
        let config = &checkpoint.config;
        let weights = Loader::new(&mut backend, checkpoint).load()?;
        let (head, embedding) = match weights.head {
            Some(head) => (head, Some(weights.embedding)),
            None => (weights.embedding, None),
        };
        Ok(Self {
            head: Linear { matrix: head, bias: None },
            embedding,
            embedding_scale: config.embedding_scale,
            layers: weights.layers,
            final_norm: weights.final_norm,
            ropes: config.ropes.iter().map(|rope| (rope.rotations(max_model_len), B::Rows::default())).collect(),
            cache: backend.new_cache(layout, blocks)?,
            all: Default::default(),
            chosen: Default::default(),
            query_key_value: Default::default(),
            scratch: Default::default(),
            logits: Default::default(),
            backend,
        })
    }
}

impl<B: Backend> Model for Decoder<B> {
    /// Stops after the last layer's attention: the rest of that layer only matters to rows that need logits.
    fn forward(&mut self, step: &Step) -> Vec<bool> {
        let Self { backend, all, query_key_value: [q, k, v], .. } = self;
        for (rotations, rows) in &mut self.ropes {
            let mut table = Vec::with_capacity(step.tokens().len() * rotations.width());
            step.positions().for_each(|position| rotations.append(position, &mut table));
            backend.write(&table, rotations.width(), rows);
        }
        let plan = backend.plan(&self.cache, step);
        let table = self.embedding.as_ref().unwrap_or(&self.head.matrix);
        backend.embed(table, step.tokens(), self.embedding_scale, &mut all.residual);

        for (index, layer) in self.layers.iter().enumerate() {
            let [to_q, to_k, to_v] = &layer.query_key_value;
            let normed = Input::Normed(&all.residual, &layer.attention_norms.input);
            backend.linear(normed, &mut [to_q.store_in(q), to_k.store_in(k), to_v.store_in(v)]);
            let rotations = &self.ropes[layer.rope].1;
            backend.attention(&layer.attention, &plan, [q, k, v], rotations, &mut self.cache, &mut all.attended);
            if index + 1 < self.layers.len() {
                layer.finish(backend, all, &mut self.scratch);
            }
        }
        let finite = backend.finite(&all.residual).into_iter().zip(backend.finite(&all.attended));
        finite.map(|(residual, attended)| residual && attended).collect()
    }

    fn logits(&mut self, rows: &[usize]) -> Vec<&[f32]> {
        let Self { backend, all, chosen, logits, .. } = self;
        backend.gather(&all.residual, rows, &mut chosen.residual);
        backend.gather(&all.attended, rows, &mut chosen.attended);
        self.layers.last().expect("a model has layers").finish(backend, chosen, &mut self.scratch);
        backend.linear(Input::Normed(&chosen.residual, &self.final_norm), &mut [self.head.store_in(logits)]);
        backend.read(logits)
    }
}

impl<B: Backend> Layer<B> {
    /// All that follows attention.
    fn finish(&self, backend: &mut B, stream: &mut Stream<B::Rows>, scratch: &mut Scratch<B::Rows>) {
        let (Stream { residual, attended }, Scratch { gate, up, unnormed }) = (stream, scratch);
        // Ends a block: its last projection joins the residual, through a norm if it has one.
        let mut join =
            |backend: &mut B, input: Input<B>, last: &Linear<B>, norm: &Option<Norm<B>>, residual: &mut B::Rows| {
                let Some(norm) = norm else { return backend.linear(input, &mut [last.add_to(residual)]) };
                backend.linear(input, &mut [last.store_in(unnormed)]);
                backend.add_normed(unnormed, norm, residual);
            };
        join(backend, Input::Plain(attended), &self.output, &self.attention_norms.output, residual);

        let norms = &self.mlp_norms;
        match &self.feed_forward {
            FeedForward::Dense(mlp) => {
                let normed = Input::Normed(residual, &norms.input);
                backend.linear(normed, &mut [mlp.gate.store_in(gate), mlp.up.store_in(up)]);
                let gated = Input::Gated { gate, up, activation: mlp.activation };
                join(backend, gated, &mlp.down, &norms.output, residual);
            }
            FeedForward::Experts(experts) => backend.experts(experts, &norms.input, residual),
        }
    }
}
