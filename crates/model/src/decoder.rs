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
    rows: Activations<B::Rows>,
}

#[derive(Default)]
struct Activations<Rows> {
    residual: Rows,
    query_key_value: [Rows; 3],
    attended: Rows,
    gate: Rows,
    up: Rows,
    /// A block's output on its way to a norm, or the rows on their way to the output layer.
    passing: Rows,
    logits: Rows,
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
            rows: Activations::default(),
            backend,
        })
    }
}

impl<B: Backend> Model for Decoder<B> {
    fn forward(&mut self, step: &Step) -> Vec<bool> {
        let backend = &mut self.backend;
        let Activations { residual, query_key_value: [q, k, v], attended, gate, up, passing, .. } = &mut self.rows;
        for (rotations, rows) in &mut self.ropes {
            let mut table = Vec::with_capacity(step.tokens().len() * rotations.width());
            step.positions().for_each(|position| rotations.append(position, &mut table));
            backend.write(&table, rotations.width(), rows);
        }
        let plan = backend.plan(&self.cache, step);
        backend.embed(
            self.embedding.as_ref().unwrap_or(&self.head.matrix),
            step.tokens(),
            self.embedding_scale,
            residual,
        );

        // Ends a block: its last projection joins the residual, through a norm if it has one.
        let mut join =
            |backend: &mut B, input: Input<B>, last: &Linear<B>, norm: &Option<Norm<B>>, residual: &mut B::Rows| {
                let Some(norm) = norm else { return backend.linear(input, &mut [last.add_to(residual)]) };
                backend.linear(input, &mut [last.store_in(passing)]);
                backend.add_normed(passing, norm, residual);
            };
        for layer in &self.layers {
            let [to_q, to_k, to_v] = &layer.query_key_value;
            let normed = Input::Normed(residual, &layer.attention_norms.input);
            backend.linear(normed, &mut [to_q.store_in(q), to_k.store_in(k), to_v.store_in(v)]);
            backend.attention(&layer.attention, &plan, [q, k, v], &self.ropes[layer.rope].1, &mut self.cache, attended);
            join(backend, Input::Plain(attended), &layer.output, &layer.attention_norms.output, residual);

            let norms = &layer.mlp_norms;
            match &layer.feed_forward {
                FeedForward::Dense(mlp) => {
                    backend.linear(
                        Input::Normed(residual, &norms.input),
                        &mut [mlp.gate.store_in(gate), mlp.up.store_in(up)],
                    );
                    join(
                        backend,
                        Input::Gated { gate, up, activation: mlp.activation },
                        &mlp.down,
                        &norms.output,
                        residual,
                    );
                }
                FeedForward::Experts(experts) => backend.experts(experts, &norms.input, residual),
            }
        }
        backend.finite(residual)
    }

    fn logits(&mut self, rows: &[usize]) -> Vec<&[f32]> {
        let Activations { residual, passing, logits, .. } = &mut self.rows;
        self.backend.gather(residual, rows, passing);
        self.backend.linear(Input::Normed(passing, &self.final_norm), &mut [self.head.store_in(logits)]);
        self.backend.read(logits)
    }
}
