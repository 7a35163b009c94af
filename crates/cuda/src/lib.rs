//! The CUDA back end. Its kernels, in `kernels/`, are compiled ahead of time, and it needs only NVIDIA's driver.
//!
//! Operations are recorded, and start at the next flush. Only reading waits.

#![allow(unsafe_code)]

mod attention;
mod attention_plan;
mod collective;
mod context;
mod device;
mod experts;
mod graphs;
mod heads;
mod kernels;
mod linear;
mod low_rank;
mod matrix;
mod memory;
mod nccl;
mod probes;
mod queue;
mod recurrent;
mod rows;
mod sampler;
mod self_test;
#[cfg(test)]
mod tests;
mod tower;

use std::sync::Arc;

use anyhow::Result;
pub use attention::{Cache, Plan};
pub use device::{CudaDevice, Options};
pub use low_rank::LowRank;
pub use matrix::Matrix;
pub use memory::Vector;
pub use rows::Rows;
use tokenmill_backend::{
    Activation, AdaptedRows, Attention, Backend, CacheLayout, Collective, Columns, Convolution, EncoderInput, Experts,
    Input, Keys, LayerNorm, Linear, LowRankSource, Map, MatrixInfo, MatrixSource, Norm, Output, Rotations, Router,
    Sampler, Scan, ScanInput, Scoring, Span, Step, Storage,
};
use tokenmill_common::or_unwind;
pub use tower::Memory;

use crate::kernels::{Products, Tile};
use crate::memory::{Scratch, Uploader};
use crate::queue::Queue;

/// What decides a back end's kernels, and with them its bits.
#[derive(Clone, Copy, Debug)]
struct Settings {
    products: Products,
    fp8_activations: bool,
    /// Whether a cache that is not FP8 is float32.
    wide_cache: bool,
    uses_graphs: bool,
    processors: usize,
}

pub struct Cuda {
    queue: Queue,
    settings: Settings,
    /// For the self-test, which must reach every kernel with small matrices.
    forced_tile: Option<Tile>,
    uploader: Uploader,
    /// Its threads pack matrices.
    machine: tokenmill_cpu::Machine,
    communicator: Option<Arc<nccl::Communicator>>,
    /// A product's inputs, and their scales.
    operand: [Scratch; 2],
    /// An adapter's inputs, and its shrunk rows.
    low_rank: [Scratch; 2],
    /// A rank's part of an exchange, and all parts.
    exchange: [Scratch; 2],
    attention: attention::Buffers,
    recurrent: recurrent::Buffers,
    /// An operation's input, once that is rearranged or computed.
    temporary: Rows,
    /// The experts' input, before it goes to their slots.
    normed: Rows,
    experts: experts::Buffers,
    sampler: sampler::Buffers,
    flags: Scratch,
}

impl Storage for Cuda {
    type Matrix = Matrix;
    type Vector = Vector;

    fn load_matrix(&mut self, source: &dyn MatrixSource) -> Result<Matrix> {
        Matrix::pack(source, self.settings.products, &self.uploader, &self.machine.pool)
    }

    fn load_vector(&mut self, values: &[f32]) -> Vector {
        Vector::new(self.uploader.upload(values))
    }
}

impl Backend for Cuda {
    type Rows = Rows;
    type Cache = Cache;
    type Plan = Plan;
    type LowRank = LowRank;
    type Memory = Memory;

    fn matrix_bytes(&self, MatrixInfo { shape: (outputs, inputs), encoding, .. }: MatrixInfo) -> usize {
        matrix::Layout::new(inputs, encoding, self.settings.products).bytes(outputs)
    }

    fn load_low_rank(&self, source: LowRankSource) -> Result<LowRank> {
        LowRank::pack(source, &self.uploader)
    }

    fn block_bytes(&self, layout: &CacheLayout) -> usize {
        attention::block_bytes(layout, self.settings)
    }

    fn new_cache(&mut self, layout: &CacheLayout, blocks: usize) -> Result<Cache> {
        Cache::new(self.queue.context, layout, self.settings, blocks)
    }

    fn plan(&mut self, cache: &Cache, step: &Step) -> Plan {
        self.plan_attention(cache, step)
    }

    fn export_blocks(&mut self, cache: &Cache, blocks: &[u32]) -> Result<Vec<u8>> {
        self.queue.flush()?;
        let (base, len) = (cache.buffer.address()?, self.block_bytes(&cache.layout));
        let mut bytes = Vec::with_capacity(blocks.len() * len);
        for &block in blocks {
            assert!((block as usize) < cache.blocks, "the block exists");
            bytes.extend(self.queue.context.download::<u8>(base.offset(block as usize * len), len)?);
        }
        Ok(bytes)
    }

    fn import_blocks(&mut self, cache: &mut Cache, blocks: &[u32], bytes: &[u8]) -> Result<()> {
        self.queue.flush()?;
        let len = self.block_bytes(&cache.layout);
        assert_eq!(bytes.len(), blocks.len() * len, "the bytes fill the blocks");
        blocks
            .iter()
            .zip(bytes.chunks_exact(len))
            .try_for_each(|(&block, own)| cache.buffer.write(block as usize * len, own))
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

    fn place(&mut self, values: &[f32], first: usize, adds: bool, rows: &mut Rows) {
        self.place_rows(values, first, adds, rows);
    }

    fn write_rotations(&mut self, rotations: &Rotations, places: &[[u32; 3]], out: &mut Rows) {
        self.compute_rotations(rotations, places, out);
    }

    fn embed(&mut self, table: &Matrix, tokens: &[u32], scale: f32, out: &mut Rows) {
        self.embed_rows(table, tokens, scale, out);
    }

    fn linear(&mut self, input: Input<Self>, outputs: &mut [Output<Self>], adapted: &AdaptedRows) {
        self.apply_layers(&input, outputs, adapted);
    }

    fn gated_linear(
        &mut self,
        input: Input<Self>,
        layers: [&Linear<Self>; 2],
        activation: Activation,
        out: &mut Rows,
    ) -> bool {
        self.apply_gated(&input, layers, activation, out)
    }

    fn activate(&mut self, [gate, up]: [&Rows; 2], activation: Activation, out: &mut Rows) -> bool {
        let values = out.reshape(&mut self.queue, up.len, up.width);
        self.prepare_plain(&Input::Gated { gate, up, activation }, values);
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
        self.experts_on_residual(&experts::undivided(layer), 0, norm, residual, out, adapted);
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

    fn add(&mut self, rows: &Rows, sum: &mut Rows) {
        self.add_rows(rows, sum);
    }

    fn map(&mut self, rows: &mut Rows, map: Map) {
        self.map_rows(rows, map);
    }

    fn normalize(&mut self, rows: &Rows, norm: &Norm<Self>, group: usize, out: &mut Rows) {
        self.normalize_groups(rows, norm, group, out);
    }

    fn concatenate(&mut self, parts: &[Columns<Self>], heads: usize, out: &mut Rows) {
        self.concatenate_heads(parts, heads, out);
    }

    fn linear_by_head(&mut self, input: Columns<Self>, layers: &[&Linear<Self>], out: &mut Rows) {
        self.apply_by_head(input, layers, out);
    }

    fn routed_experts(
        &mut self,
        layer: &Experts<Self>,
        inputs: [Input<Self>; 2],
        out: &mut Rows,
        adapted: &AdaptedRows,
    ) {
        let results = self.run_experts(&experts::undivided(layer), 0, inputs, adapted);
        self.mix_experts(results, out, false);
    }

    fn convolve(&mut self, layer: &Convolution<Self>, plan: &Plan, rows: &Rows, cache: &mut Cache, out: &mut Rows) {
        self.run_convolution(layer, plan, rows, cache, out);
    }

    fn scan(&mut self, layer: &Scan<Self>, plan: &Plan, input: ScanInput<Self>, cache: &mut Cache, out: &mut Rows) {
        self.run_scan(layer, plan, &input, cache, out);
    }

    fn project(&mut self, input: EncoderInput<Self>, outputs: &mut [Output<Self>]) {
        self.project_rows(input, outputs);
    }

    fn layer_norm(&mut self, rows: &mut Rows, norm: &LayerNorm<Self>) {
        self.layer_norm_rows(rows, norm);
    }

    fn gelu(&mut self, rows: &mut Rows) {
        self.gelu_rows(rows, true);
    }

    fn rotate(&mut self, rows: &mut Rows, rotations: &Rows, group: usize) {
        self.rotate_rows(rows, rotations, group);
    }

    fn memorize(&mut self, keys_and_values: [&Rows; 2], keys: Keys, memory: &mut Memory) {
        self.memorize_rows(keys_and_values, keys, memory);
    }

    fn attend(&mut self, queries: &Rows, spans: &[Span<Self>], scoring: Scoring, out: &mut Rows) {
        self.attend_to_memory(queries, spans, scoring, out);
    }

    fn flush(&mut self) -> Result<()> {
        self.queue.flush()
    }

    fn collective(&mut self) -> Option<&mut dyn Collective<Self>> {
        self.communicator.is_some().then_some(self)
    }

    fn router(&mut self) -> Option<&mut dyn Router<Rows>> {
        Some(self)
    }

    fn sampler(&mut self) -> Option<&mut dyn Sampler<Rows>> {
        Some(self)
    }
}

impl Cuda {
    /// Waits for all that was recorded, and reads `len` values.
    fn download<T: bytemuck::Pod>(&mut self, from: memory::Address, len: usize) -> Vec<T> {
        or_unwind(self.queue.flush().and_then(|()| self.queue.context.download(from, len)))
    }
}
