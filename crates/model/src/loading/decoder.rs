//! What a decoder's blocks need to load themselves.

use std::collections::BTreeMap;
use std::hash::{DefaultHasher, Hasher};

use anyhow::Result;
use tokenmill_backend::{Attention, Linear, Norm, Storage};

use super::plain::PlainLoader;
use crate::Role;
use crate::config::Rope;
use crate::weights::{RowMap, Source, require_sound};

/// An RMS norm.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct NormSpec {
    /// Relative to the module that holds it.
    pub(crate) name: &'static str,
    pub(crate) eps: f32,
    /// What is added to the stored weights.
    pub(crate) offset: f32,
}

/// An attention block's cache group, and its place in that group's blocks.
#[derive(Clone, Copy, Default)]
pub struct CacheSlot {
    pub group: usize,
    pub slot: usize,
    /// As [`Attention::reader`].
    pub reader: usize,
}

/// A linear layer as Transformers has it, which may be several of the decoder's stacked.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Module {
    pub outputs: usize,
    pub inputs: usize,
    /// Each [`Linear::id`], with its share of the outputs.
    pub parts: Vec<(usize, RowMap)>,
    /// Whether its parts are applied in another form, which an adapter cannot follow.
    pub is_absorbed: bool,
}

pub struct Loader<'a, 'b, B> {
    pub plain: &'a mut PlainLoader<'b, B>,
    hidden_size: usize,
    ropes: Vec<&'a Rope>,
    cache_slots: std::vec::IntoIter<CacheSlot>,
    /// By cache group and slot, for the layers that read what another has written.
    pub fp8_scales: BTreeMap<(usize, usize), Vec<[f32; 2]>>,
    /// The values of the recurrent state that blocks have taken so far.
    state_values: usize,
    modules: BTreeMap<String, Module>,
    roles: Vec<Role>,
    vector_digest: DefaultHasher,
}

impl<'a, 'b, B: Storage> Loader<'a, 'b, B> {
    /// `cache_slots` are those of the attention blocks, in order.
    pub fn new(
        plain: &'a mut PlainLoader<'b, B>,
        hidden_size: usize,
        ropes: Vec<&'a Rope>,
        cache_slots: Vec<CacheSlot>,
    ) -> Self {
        Self {
            plain,
            hidden_size,
            ropes,
            cache_slots: cache_slots.into_iter(),
            fp8_scales: BTreeMap::new(),
            state_values: 0,
            modules: BTreeMap::new(),
            roles: Vec::new(),
            vector_digest: DefaultHasher::new(),
        }
    }

    /// The modules that have been loaded so far.
    pub fn take_modules(&mut self) -> BTreeMap<String, Module> {
        std::mem::take(&mut self.modules)
    }

    /// The roles by [`Linear::id`], and a digest of all values but the matrices'.
    pub fn finish(self) -> (Vec<Role>, u64) {
        (self.roles, self.vector_digest.finish())
    }

    pub fn hidden_size(&self) -> usize {
        self.hidden_size
    }

    pub fn rope_index(&self, rope: &Rope) -> usize {
        self.ropes.iter().position(|known| *known == rope).expect("the rope is one of the spec's")
    }

    /// Plain attention in the next of the cache's slots.
    pub fn next_attention(&mut self, scale: f32) -> Attention<B> {
        let CacheSlot { group, slot, reader } = self.cache_slots.next().expect("each attention block has a slot");
        Attention { reader, ..Attention::plain(group, slot, scale) }
    }

    /// Takes the next `values` of a sequence's recurrent state, and returns where they start.
    pub fn take_state(&mut self, values: usize) -> usize {
        self.state_values += values;
        self.state_values - values
    }

    pub fn linear(&mut self, name: &str, shape: (usize, usize), bias: bool, role: Role) -> Result<Linear<B>> {
        let bias = self.bias(name, shape.0, bias, role)?.map(|bias| self.plain.storage.load_vector(&bias));
        let source = self.plain.weights.projection(name, shape, role)?;
        let matrix = match role {
            // A router is tiny, and its rounding would change which experts run.
            Role::Router => self.plain.pack_unrounded(name, &source)?,
            _ => self.plain.pack(name, &source)?,
        };
        Ok(Linear { id: self.register(name, shape.1, RowMap::range(0..shape.0), role), matrix, bias })
    }

    /// Layers that between them have each row of the module `name`.
    pub fn split<const N: usize>(
        &mut self,
        name: &str,
        inputs: usize,
        parts: [(RowMap, Role); N],
        bias: bool,
    ) -> Result<[Linear<B>; N]> {
        let total = parts.iter().map(|part| part.0.count()).sum();
        let biases = self.bias(name, total, bias, parts[0].1)?;
        let mut layers = Vec::new();
        for (rows, role) in parts {
            let own_bias = |all: &Vec<f32>| Vec::from_iter((0..rows.count()).map(|row| all[rows.get(row)]));
            let bias = biases.as_ref().map(|all| self.plain.storage.load_vector(&own_bias(all)));
            self.plain.matrices += &format!("{rows:?} of ");
            let source = self.plain.weights.rows(name, (total, inputs), role, rows)?;
            let matrix = self.plain.pack(name, &source)?;
            layers.push(Linear { id: self.register(name, inputs, rows, role), matrix, bias });
        }
        Ok(layers.try_into().unwrap_or_else(|_| unreachable!("there is a layer for each part")))
    }

    /// A layer that stands in for `rows` of the module `name`, in another form.
    pub fn absorbed(&mut self, name: &str, rows: RowMap, source: &Source, role: Role) -> Result<Linear<B>> {
        self.plain.matrices += &format!("{rows:?} of ");
        let matrix = self.plain.pack_unrounded(name, source)?;
        let id = self.register(name, source.shape().1, rows, role);
        self.modules.get_mut(name).expect("it was just registered").is_absorbed = true;
        Ok(Linear { id, matrix, bias: None })
    }

    pub fn norm(&mut self, parent: &str, spec: NormSpec, len: usize) -> Result<Norm<B>> {
        self.scaled_norm(parent, spec, len, 1.0)
    }

    pub fn scaled_norm(&mut self, parent: &str, spec: NormSpec, len: usize, scale: f32) -> Result<Norm<B>> {
        let weights = self.norm_weights(parent, spec, len, scale)?;
        Ok(self.norm_of(&weights, spec.eps))
    }

    pub fn norm_weights(&mut self, parent: &str, spec: NormSpec, len: usize, scale: f32) -> Result<Vec<f32>> {
        let weights = self.values(&format!("{parent}.{}.weight", spec.name), len)?;
        let offset = if self.plain.weights.norms_are_final() { 0.0 } else { spec.offset };
        Ok(weights.into_iter().map(|weight| (weight + offset) * scale).collect())
    }

    pub fn norm_of(&mut self, weights: &[f32], eps: f32) -> Norm<B> {
        Norm { weight: self.vector_of(weights), eps }
    }

    pub fn vector_of(&mut self, values: &[f32]) -> B::Vector {
        self.plain.storage.load_vector(values)
    }

    /// All values of the tensor `name`.
    pub fn values(&mut self, name: &str, len: usize) -> Result<Vec<f32>> {
        let values = self.plain.vector(name, len)?;
        self.digest(&values);
        Ok(values)
    }

    /// All values of the tensor `name`, if the checkpoint has it.
    pub fn optional_values(&mut self, name: &str) -> Result<Option<Vec<f32>>> {
        if !self.plain.weights.has(name) {
            return Ok(None);
        }
        let values = self.plain.weights.vector(name, 1)?;
        self.digest(&values);
        Ok(Some(values))
    }

    /// A layer's bias: required if the config says so, and never left behind if the checkpoint has one.
    pub fn bias(&mut self, layer: &str, len: usize, required: bool, role: Role) -> Result<Option<Vec<f32>>> {
        let name = format!("{layer}.bias");
        if !required && !self.plain.weights.has(&name) {
            return Ok(None);
        }
        let values = require_sound(&name, self.plain.weights.projection_bias(&name, len, role)?, len)?;
        self.digest(&values);
        Ok(Some(values))
    }

    fn digest(&mut self, values: &[f32]) {
        self.vector_digest.write(bytemuck::cast_slice(values));
    }

    /// Numbers a linear layer that makes some outputs of the module `name`.
    pub fn register(&mut self, name: &str, inputs: usize, rows: RowMap, role: Role) -> usize {
        let id = self.roles.len();
        self.roles.push(role);
        let empty = Module { outputs: 0, inputs, parts: Vec::new(), is_absorbed: false };
        let module = self.modules.entry(name.to_owned()).or_insert(empty);
        module.parts.push((id, rows));
        module.outputs += rows.count();
        id
    }
}
