//! The Vulkan back end. CubeCL compiles its kernels at start-up, and wgpu runs them.
//!
//! Operations return before the device has done them. Only reading waits.

#![allow(unsafe_code)]

mod attention;
mod device;
mod driver;
mod experts;
mod kernels;
mod linear;
mod low_rank;
mod matrix;
mod open;
mod queue;
mod rows;
mod sampler;
mod self_test;
mod store;
mod tables;
#[cfg(test)]
mod tests;

use std::sync::{Arc, Mutex};

use anyhow::Result;
pub use attention::{Cache, Plan};
pub use device::GpuDevice;
pub use low_rank::LowRank;
pub use matrix::Matrix;
pub use rows::Rows;
pub use tables::Vector;
use tokenmill_backend::{
    Activation, AdaptedRows, Attention, Backend, CacheLayout, Experts, Input, LowRankSource, MatrixInfo, MatrixSource,
    Norm, Output, Router, Sampler, Step, Storage,
};
use tokenmill_common::lock;
use tokenmill_cpu::{Machine, Precision};

use crate::kernels::tensor::TensorCores;
use crate::queue::{Buffer, Queue};
use crate::rows::{Prepared, padded};
use crate::store::Store;
use crate::tables::{Identity, Tables};

pub struct Gpu {
    queue: Arc<Queue>,
    /// Its threads pack matrices.
    machine: Machine,
    precision: Precision,
    /// They multiply any number of rows or none, so that the bits do not depend on it.
    tensor_cores: Option<TensorCores>,
    store: Mutex<Store>,
    launches: Tables<Vec<Identity>, Vec<linear::Launch>>,
    norms: Tables<(Identity, u32), Buffer>,
    /// By their contents.
    constants: Tables<Vec<u32>, Buffer>,
    draws: Option<sampler::Draws>,
}

impl Gpu {
    fn new(queue: Arc<Queue>, machine: Machine, precision: Precision, tensor_cores: bool, store: Store) -> Self {
        Self {
            tensor_cores: queue.traits.tensor_cores.filter(|_| tensor_cores),
            queue,
            machine,
            precision,
            store: Mutex::new(store),
            launches: Tables::default(),
            norms: Tables::default(),
            constants: Tables::default(),
            draws: None,
        }
    }
}

impl Storage for Gpu {
    type Matrix = Matrix;
    type Vector = Vector;

    fn load_matrix(&mut self, source: &dyn MatrixSource) -> Result<Matrix> {
        Matrix::pack(source, &mut lock(&self.store), &self.queue, &self.machine.pool)
    }

    fn load_vector(&mut self, values: &[f32]) -> Vector {
        Vector { identity: Identity::new(), values: values.to_vec() }
    }
}

impl Backend for Gpu {
    type Rows = Rows;
    type Cache = Cache;
    type Plan = Plan;
    type LowRank = LowRank;
    type Memory = ();

    fn matrix_bytes(&self, MatrixInfo { shape: (outputs, inputs), encoding, .. }: MatrixInfo) -> usize {
        matrix::Layout::new(inputs, encoding).bytes(outputs)
    }

    fn load_low_rank(&self, source: LowRankSource) -> Result<LowRank> {
        self.pack_low_rank(source)
    }

    fn block_bytes(&self, layout: &CacheLayout) -> usize {
        2 * layout.largest(|group| group.layers) * 4 * attention::block_words(layout, self.precision)
    }

    fn new_cache(&mut self, layout: &CacheLayout, blocks: usize) -> Result<Cache> {
        Cache::new(&self.queue, layout, self.precision, blocks)
    }

    fn plan(&mut self, cache: &Cache, step: &Step) -> Plan {
        Plan::new(&self.queue, cache, step)
    }

    fn write(&mut self, values: &[f32], width: usize, out: &mut Rows) {
        self.write_rows(values, width, out);
    }

    fn read<'a>(&mut self, rows: &'a Rows) -> Vec<&'a [f32]> {
        self.read_rows(rows)
    }

    fn finite(&mut self, rows: &Rows) -> Vec<bool> {
        self.finite_rows(rows)
    }

    fn gather(&mut self, rows: &Rows, indices: &[usize], out: &mut Rows) {
        self.gather_rows(rows, indices, out);
    }

    fn embed(&mut self, table: &Matrix, tokens: &[u32], scale: f32, out: &mut Rows) {
        self.embed_rows(table, tokens, scale, out);
    }

    fn linear(&mut self, input: Input<Self>, outputs: &mut [Output<Self>], adapted: &AdaptedRows) {
        self.apply_layers(input, outputs, adapted);
    }

    fn activate(&mut self, [gate, up]: [&Rows; 2], activation: Activation, out: &mut Rows) -> bool {
        let Prepared { values, len, width, .. } = self.prepare(&Input::Gated { gate, up, activation }, false);
        *out = Rows::within(values, 0, padded(width), (len, width));
        true
    }

    fn add_normed(&mut self, rows: &Rows, norm: &Norm<Self>, residual: &mut Rows) {
        self.add_normed_rows(rows, norm, residual);
    }

    fn experts(
        &mut self,
        layer: &Experts<Self>,
        norm: &Norm<Self>,
        residual: &mut Rows,
        out: Option<&mut Rows>,
        adapted: &AdaptedRows,
    ) {
        self.run_experts(layer, norm, residual, out, adapted);
    }

    fn attention(
        &mut self,
        layer: &Attention<Self>,
        plan: &Plan,
        query_key_value: [&Rows; 3],
        rotations: &Rows,
        cache: &mut Cache,
        out: &mut Rows,
    ) {
        self.paged_attention(layer, plan, query_key_value, rotations, cache, out);
    }

    fn router(&mut self) -> Option<&mut dyn Router<Rows>> {
        Some(self)
    }

    fn sampler(&mut self) -> Option<&mut dyn Sampler<Rows>> {
        Some(self)
    }
}
