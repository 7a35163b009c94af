//! Multi-head latent attention, always in its absorbed form, so that prefill and decode give the same bits.
//!
//! The cache has one KV head: the rotated part of the key, and then the latent. Each query head is carried into the
//! latent's space by its rows of `kv_b_proj`, and its result out of it.

use anyhow::Result;
use tokenmill_backend::{Attention, Backend, Columns, HeadShape, Input, Linear, Norm, Storage};

use super::attention::{CacheSpec, fp8_scales};
use super::pass::{Context, Part, Pass, Temporaries};
use crate::Role;
use crate::config::Rope;
use crate::loading::{Loader, NormSpec};
use crate::weights::RowMap;

#[derive(Clone, Debug, PartialEq)]
pub struct MlaSpec {
    pub(crate) query_heads: usize,
    /// `None` where one layer makes the queries.
    pub(crate) query_rank: Option<usize>,
    pub(crate) latent_size: usize,
    /// The parts of a query head that are rotated and that are not.
    pub(crate) rope_size: usize,
    pub(crate) nope_size: usize,
    pub(crate) value_size: usize,
    pub(crate) rope: Rope,
    /// Whether each rotated pair is stored side by side.
    pub(crate) interleaves_pairs: bool,
    pub(crate) scale: f32,
    pub(crate) norm_eps: f32,
    pub(crate) bias: bool,
}

pub struct MlaBlock<B: Storage> {
    query_down: Option<(Linear<B>, Norm<B>)>,
    query_nope: Linear<B>,
    query_rope: Linear<B>,
    latent: Linear<B>,
    latent_norm: Norm<B>,
    key_rope: Linear<B>,
    /// These have a layer for each head.
    into_latent: Vec<Linear<B>>,
    from_latent: Vec<Linear<B>>,
    attention: Attention<B>,
    output: Linear<B>,
    spec: MlaSpec,
    rope: usize,
}

impl MlaSpec {
    pub fn heads(&self) -> HeadShape {
        HeadShape { query_heads: self.query_heads, kv_heads: 1, head_size: self.rope_size + self.latent_size }
    }

    pub(super) fn cache(&self) -> CacheSpec<'_> {
        CacheSpec { window: None, heads: self.heads(), rope: &self.rope, shares_layer: None }
    }

    pub(super) fn token_multiplies(&self, hidden_size: usize) -> f64 {
        let product = |a: usize, b: usize| a as f64 * b as f64;
        let heads = self.query_heads;
        product(hidden_size, self.query_rank.unwrap_or(0) + self.heads().head_size + heads * self.value_size)
            + product(self.query_rank.unwrap_or(hidden_size), heads * (self.nope_size + self.rope_size))
            + product(self.latent_size, heads * (self.nope_size + self.value_size))
    }

    pub(super) fn load<B: Storage>(&self, loader: &mut Loader<B>, name: &str) -> Result<MlaBlock<B>> {
        let Self { query_heads, latent_size, rope_size, nope_size, value_size, .. } = *self;
        let hidden_size = loader.hidden_size();
        let heads = self.heads();
        let norm = |name| NormSpec { name, eps: self.norm_eps, offset: 0.0 };

        let mut query_down = None;
        if let Some(rank) = self.query_rank {
            let layer = loader.linear(&format!("{name}.q_a_proj"), (rank, hidden_size), self.bias, Role::SmallMixer)?;
            query_down = Some((layer, loader.norm(name, norm("q_a_layernorm"), rank)?));
        }
        let [nope, rope] = RowMap::parts(query_heads, [nope_size, rope_size]);
        let parts = [
            (nope, Role::Query(HeadShape { head_size: nope_size, ..heads })),
            (rope.splitting_pairs(self.interleaves_pairs), Role::Query(HeadShape { head_size: rope_size, ..heads })),
        ];
        let module = format!("{name}.{}", if query_down.is_some() { "q_b_proj" } else { "q_proj" });
        let [query_nope, query_rope] = loader.split(&module, self.query_rank.unwrap_or(hidden_size), parts, false)?;

        let [latent, rope] = RowMap::parts(1, [latent_size, rope_size]);
        let parts = [latent, rope.splitting_pairs(self.interleaves_pairs)].map(|rows| (rows, Role::SmallMixer));
        let [latent, key_rope] = loader.split(&format!("{name}.kv_a_proj_with_mqa"), hidden_size, parts, self.bias)?;
        let latent_norm = loader.norm(name, norm("kv_a_layernorm"), latent_size)?;

        let module = format!("{name}.kv_b_proj");
        let size = nope_size + value_size;
        let whole = (query_heads * size, latent_size);
        let weights = loader.plain.weights;
        let mut into_latent = Vec::new();
        let mut from_latent = Vec::new();
        for index in 0..query_heads {
            let role = Role::OfHead { index, heads };
            let keys = RowMap::range(index * size..index * size + nope_size);
            into_latent.push(loader.absorbed(
                &module,
                keys,
                &weights.transposed_rows(&module, whole, role, keys)?,
                role,
            )?);
            let values = RowMap::range(index * size + nope_size..(index + 1) * size);
            from_latent.push(loader.absorbed(&module, values, &weights.rows(&module, whole, role, values)?, role)?);
        }

        let attention = Attention { fp8_scales: fp8_scales(loader, name, 1)?, ..loader.next_attention(self.scale) };
        let shape = (hidden_size, query_heads * value_size);
        Ok(MlaBlock {
            query_down,
            query_nope,
            query_rope,
            latent,
            latent_norm,
            key_rope,
            into_latent,
            from_latent,
            attention,
            output: loader.linear(&format!("{name}.o_proj"), shape, self.bias, Role::AttentionOutput)?,
            spec: self.clone(),
            rope: loader.rope_index(&self.rope),
        })
    }
}

impl<B: Storage> MlaBlock<B> {
    pub(super) fn parts(&self) -> Vec<Part<'_, B>> {
        let shared = [&self.query_nope, &self.query_rope, &self.latent, &self.key_rope, &self.output];
        let mut parts =
            Vec::from_iter(self.into_latent.iter().chain(&self.from_latent).chain(shared).map(Part::Linear));
        parts.extend(self.query_down.iter().flat_map(|(layer, norm)| [Part::Linear(layer), Part::Norm(norm)]));
        parts.extend([Part::Norm(&self.latent_norm), Part::Attention(&self.attention, self.spec.heads())]);
        parts
    }
}

impl<B: Backend> MlaBlock<B> {
    pub(super) fn mix(&self, mut pass: Pass<B>, context: &mut Context<B>, temporaries: &mut Temporaries<B::Rows>) {
        let MlaSpec { query_heads, latent_size, rope_size, nope_size, .. } = self.spec;
        let [q, k, v, latent, key_rope, query_nope, query_rope, other] = temporaries;
        let queries = [self.query_nope.store_in(query_nope), self.query_rope.store_in(query_rope)];
        let mut outputs = vec![self.latent.store_in(latent), self.key_rope.store_in(key_rope)];
        match &self.query_down {
            Some((layer, norm)) => {
                outputs.push(layer.store_in(other));
                pass.project(&mut outputs);
                pass.backend.linear(Input::Normed(other, norm), &mut { queries }, &pass.rows.adapted);
            }
            None => {
                outputs.extend(queries);
                pass.project(&mut outputs);
            }
        }
        let Pass { backend, rows, .. } = pass;
        let first = |rows, size| Columns { rows, range: 0..size };
        backend.linear_by_head(first(query_nope, nope_size), &Vec::from_iter(&self.into_latent), other);
        backend.concatenate(&[first(query_rope, rope_size), first(other, latent_size)], query_heads, q);

        let normed = query_nope;
        backend.normalize(latent, &self.latent_norm, latent_size, normed);
        let first = |rows, size| Columns { rows, range: 0..size };
        backend.concatenate(&[first(key_rope, rope_size), first(normed, latent_size)], 1, k);
        // A value must be as wide as a key. Filling it from the latent keeps its scale, and the filling is never read.
        backend.concatenate(&[first(normed, latent_size), first(normed, rope_size)], 1, v);
        let rotations = &context.rotations[self.rope];
        backend.attention(&self.attention, &context.plan, [q, k, v], rotations, context.cache, &mut rows.mixed);
    }

    pub(super) fn finish(&self, mut pass: Pass<B>, [values, ..]: &mut Temporaries<B::Rows>) {
        let latents = Columns { rows: &pass.rows.mixed, range: 0..self.spec.latent_size };
        pass.backend.linear_by_head(latents, &Vec::from_iter(&self.from_latent), values);
        pass.finish(&self.output, |_| Input::Plain(values));
    }
}
