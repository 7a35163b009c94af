//! Causal attention with grouped queries and rotary embeddings, over the paged KV cache.

use anyhow::{Result, ensure};
use tokenmill_backend::{Activation, Attention, Backend, HeadShape, Input, Linear, Norm, Storage};

use super::pass::{Context, Part, Pass, Temporaries};
use crate::Role;
use crate::config::Rope;
use crate::loading::{Loader, NormSpec};
use crate::weights::RowMap;

#[derive(Clone, Debug, PartialEq)]
pub struct AttentionSpec {
    pub heads: HeadShape,
    pub(crate) window: Option<usize>,
    pub(crate) rope: Rope,
    /// Multiplies each score.
    pub(crate) scale: f32,
    pub score_cap: Option<f32>,
    pub norms: QueryKeyNorms,
    pub values: Values,
    /// Whether `q_proj` follows each head with a gate, whose sigmoid multiplies that head's result.
    pub is_gated: bool,
    pub has_sinks: bool,
    /// The earlier layer whose keys and values it reads. It then has none of its own.
    pub shares_layer: Option<usize>,
    /// `beta` and `period`, where queries are multiplied by `1 + beta * ln(1 + floor(position / period))`.
    pub query_growth: Option<(f32, usize)>,
    /// On queries, keys and values.
    pub(crate) input_bias: bool,
    pub(crate) output_bias: bool,
    /// The module that stacks queries, keys and values, if one does.
    pub(crate) fused: Option<&'static str>,
}

/// The norms of the queries and of the keys.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum QueryKeyNorms {
    None,
    EachHead([NormSpec; 2]),
    AllHeads([NormSpec; 2]),
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Values {
    Plain,
    /// Each head is normalised with no weights. With `are_keys`, they are the keys as projected.
    Normed {
        eps: f32,
        are_keys: bool,
    },
}

/// What the cache needs to know of a block that attends.
#[derive(Clone, Copy)]
pub(crate) struct CacheSpec<'a> {
    pub window: Option<usize>,
    pub heads: HeadShape,
    pub rope: &'a Rope,
    pub shares_layer: Option<usize>,
}

pub struct AttentionBlock<B: Storage> {
    /// The projections of queries, keys and values, as far as the block has them.
    pub projections: Vec<Linear<B>>,
    pub gate: Option<Linear<B>>,
    /// For [`QueryKeyNorms::AllHeads`].
    pub row_norms: Option<[Norm<B>; 2]>,
    pub value_norm: Option<Norm<B>>,
    pub query_growth: Option<(f32, usize)>,
    pub attention: Attention<B>,
    pub output: Linear<B>,
    pub heads: HeadShape,
    /// An index into [`crate::ModelSpec::rotations`].
    pub rope: usize,
}

impl AttentionSpec {
    pub(super) fn cache(&self) -> CacheSpec<'_> {
        CacheSpec { window: self.window, heads: self.heads, rope: &self.rope, shares_layer: self.shares_layer }
    }

    /// How many of keys and values it projects.
    fn kv_projections(&self) -> usize {
        match (self.shares_layer, self.values) {
            (Some(_), _) => 0,
            (None, Values::Normed { are_keys: true, .. }) => 1,
            (None, _) => 2,
        }
    }

    pub(super) fn token_multiplies(&self, hidden_size: usize) -> f64 {
        let HeadShape { query_heads, kv_heads, head_size } = self.heads;
        let heads = (2 + usize::from(self.is_gated)) * query_heads + self.kv_projections() * kv_heads;
        (heads * head_size) as f64 * hidden_size as f64
    }

    pub(super) fn load<B: Storage>(&self, loader: &mut Loader<B>, name: &str) -> Result<AttentionBlock<B>> {
        let heads = self.heads;
        let query_width = heads.query_heads * heads.head_size;
        let kv_width = heads.kv_heads * heads.head_size;
        let has_keys = self.shares_layer.is_none();
        let mut attention = Attention { score_cap: self.score_cap, ..loader.next_attention(self.scale) };
        let mut row_norms = None;
        match self.norms {
            QueryKeyNorms::None => {}
            QueryKeyNorms::EachHead([query, key]) => {
                attention.query_norm = Some(loader.norm(name, query, heads.head_size)?);
                attention.key_norm = has_keys.then(|| loader.norm(name, key, heads.head_size)).transpose()?;
            }
            QueryKeyNorms::AllHeads([query, key]) => {
                row_norms = Some([loader.norm(name, query, query_width)?, loader.norm(name, key, kv_width)?]);
            }
        }
        let mut projections = self.load_projections(loader, name)?;
        let gate = self.is_gated.then(|| projections.remove(1));
        let value_norm = match self.values {
            Values::Normed { eps, .. } if has_keys => Some(loader.norm_of(&vec![1.0; kv_width], eps)),
            _ => None,
        };
        let slot = (attention.group, attention.slot);
        if has_keys {
            let scales = fp8_scales(loader, name, heads.kv_heads)?;
            loader.fp8_scales.insert(slot, scales);
        }
        attention.fp8_scales = loader.fp8_scales[&slot].clone();
        if self.has_sinks {
            attention.sinks = loader.values(&format!("{name}.sinks"), heads.query_heads)?;
        }
        let shape = (loader.hidden_size(), query_width);
        let output = loader.linear(&format!("{name}.o_proj"), shape, self.output_bias, Role::AttentionOutput)?;
        Ok(AttentionBlock {
            projections,
            gate,
            row_norms,
            value_norm,
            query_growth: self.query_growth,
            attention,
            output,
            heads,
            rope: loader.rope_index(&self.rope),
        })
    }

    /// [`AttentionBlock::projections`], with the gate second if there is one.
    fn load_projections<B: Storage>(&self, loader: &mut Loader<B>, name: &str) -> Result<Vec<Linear<B>>> {
        let heads = self.heads;
        let inputs = loader.hidden_size();
        let widths = [heads.query_heads, heads.kv_heads, heads.kv_heads].map(|count| count * heads.head_size);
        let roles = [Role::Query(heads), Role::Key(heads), Role::Value(heads)];
        if let Some(fused) = self.fused {
            let rows = RowMap::parts(1, widths);
            let parts = [0, 1, 2].map(|part| (rows[part], roles[part]));
            return Ok(loader.split(&format!("{name}.{fused}"), inputs, parts, self.input_bias)?.into());
        }
        let mut projections = Vec::new();
        for (part, module) in ["q_proj", "k_proj", "v_proj"].into_iter().enumerate().take(1 + self.kv_projections()) {
            let module = format!("{name}.{module}");
            if part == 0 && self.is_gated {
                let parts = RowMap::parts(heads.query_heads, [heads.head_size; 2]).map(|rows| (rows, roles[0]));
                projections.extend(loader.split(&module, inputs, parts, self.input_bias)?);
            } else {
                projections.push(loader.linear(&module, (widths[part], inputs), self.input_bias, roles[part])?);
            }
        }
        Ok(projections)
    }
}

/// The checkpoint's scales for the keys and values of an FP8 cache, or ones.
pub(super) fn fp8_scales<B: Storage>(loader: &mut Loader<B>, module: &str, heads: usize) -> Result<Vec<[f32; 2]>> {
    let mut of = |x: &str| {
        for name in [&format!("{x}_scale"), &format!("{x}_proj.{x}_scale"), &format!("attn.{x}_scale"), "kv_scale"] {
            let name = format!("{module}.{name}");
            let Some(scales) = loader.optional_values(&name)? else { continue };
            ensure!(scales.len() == 1 || scales.len() == heads, "`{name}` must be one scale, or one for each KV head");
            ensure!(scales.iter().all(|scale| scale.is_finite() && *scale > 0.0), "`{name}` is NaN or not positive");
            return Ok(scales.repeat(heads / scales.len()));
        }
        Ok(vec![1.0; heads])
    };
    Ok(of("k")?.into_iter().zip(of("v")?).map(Into::into).collect())
}

impl<B: Storage> AttentionBlock<B> {
    pub(super) fn parts(&self) -> Vec<Part<'_, B>> {
        let linears = self.projections.iter().chain(&self.gate).chain([&self.output]).map(Part::Linear);
        let norms = self.row_norms.iter().flatten().chain(&self.value_norm).map(Part::Norm);
        linears.chain(norms).chain([Part::Attention(&self.attention, self.heads)]).collect()
    }
}

impl<B: Backend> AttentionBlock<B> {
    pub(super) fn mix(&self, mut pass: Pass<B>, context: &mut Context<B>, temporaries: &mut Temporaries<B::Rows>) {
        let outputs = self.projections.iter().zip(&mut *temporaries).map(|(layer, rows)| layer.store_in(rows));
        pass.project(&mut Vec::from_iter(outputs));
        let Pass { backend, rows, .. } = pass;
        let [q, k, v, normed_q, normed_k, normed_v, factors, grown_q] = temporaries;
        let [mut q, mut k, mut v] = [&*q, &*k, &*v];
        let HeadShape { query_heads, kv_heads, head_size } = self.heads;
        if let Some(norm) = &self.value_norm {
            backend.normalize(if self.projections.len() == 3 { v } else { k }, norm, head_size, normed_v);
            v = normed_v;
        }
        if let Some([query_norm, key_norm]) = &self.row_norms {
            backend.normalize(q, query_norm, query_heads * head_size, normed_q);
            backend.normalize(k, key_norm, kv_heads * head_size, normed_k);
            [q, k] = [normed_q, normed_k];
        }
        if let Some((beta, period)) = self.query_growth {
            let factor = |position: usize| 1.0 + beta * ((position / period) as f32).ln_1p();
            backend.write(&Vec::from_iter(context.step.positions().map(factor)), 1, factors);
            assert!(backend.activate([factors, q], Activation::Identity, grown_q), "the back end can gate rows");
            q = grown_q;
        }
        let rotations = &context.rotations[self.rope];
        backend.attention(&self.attention, &context.plan, [q, k, v], rotations, context.cache, &mut rows.mixed);
    }

    pub(super) fn finish(&self, mut pass: Pass<B>, [gate, ..]: &mut Temporaries<B::Rows>) {
        let Some(to_gate) = &self.gate else { return pass.finish(&self.output, Input::Plain) };
        pass.project(&mut [to_gate.store_in(gate)]);
        pass.finish(&self.output, |up| Input::Gated { gate, up, activation: Activation::Sigmoid });
    }
}
