//! The CPU back end.
//!
//! Products are exact int16 sums over scaled groups, added in f32 in a fixed order. So a result has the same bits for
//! any batch, tiling, thread count and instruction set.

#![allow(unsafe_code)]
// Kernels index several arrays by a constant range, which must unroll into registers.
#![allow(clippy::needless_range_loop)]

mod attention;
pub mod backward;
mod device;
mod encoder;
mod experts;
mod fp8;
mod heads;
mod limits;
pub mod logits;
mod machine;
mod matrix;
mod memory;
mod numa;
mod pairs;
mod pool;
mod product;
mod recurrent;
mod rows;
mod simd;
mod turns;
mod weights;

use anyhow::Result;
pub use attention::{Cache, Memory, Plan};
use bytemuck::cast_slice_mut;
pub use machine::Machine;
pub use matrix::{LowRank, Matrix};
#[doc(hidden)]
pub use memory::{Edge, guard_regions};
pub use pool::Pool;
pub use product::Precision;
pub use rows::{Rows, Vector};
pub use simd::Isa;
use tokenmill_backend::{
    Activation, AdaptedRows, Attention, Backend, CacheLayout, Columns, Convolution, EncoderInput, Experts, Input, Keys,
    LayerNorm, Linear, LowRankSource, Map, MatrixInfo, MatrixSource, Norm, Output, Scan, ScanInput, Scoring, Span,
    Step, Storage,
};
pub use turns::{Turn, Turns};
pub use weights::{CachedWeights, CpuWeights, PACKING_VERSION, WeightBuffer, WeightCache};

use crate::matrix::{Job, Layout, Operands, Order, RowSource};
use crate::memory::{Arena, ArenaKind};
use crate::simd::with_simd;

pub struct Cpu {
    machine: Machine,
    precision: Precision,
    arena: Arena,
    /// Held while it packs a buffer.
    turn: Option<Turn>,
    operands: Operands,
    /// No operation expects it to survive.
    temporary: Rows,
    attention: attention::Scratch,
    experts: experts::Scratch,
}

impl Cpu {
    pub fn new(machine: Machine, precision: Precision) -> Self {
        Self {
            machine,
            precision,
            arena: Arena::default(),
            turn: None,
            operands: Operands::default(),
            temporary: Rows::default(),
            attention: attention::Scratch::default(),
            experts: experts::Scratch::default(),
        }
    }

    /// Packs the matrices that `load` loads into one buffer of `len` bytes, taking turns with the machine's other jobs.
    pub fn pack_buffer<T>(
        len: usize,
        machine: Machine,
        precision: Precision,
        load: impl FnOnce(&mut Self) -> Result<T>,
    ) -> Result<(T, WeightBuffer)> {
        let (buffer, turn) = (WeightBuffer::blank(len)?, Some(machine.turns.take()));
        let arena = Arena::within(buffer.region.clone(), ArenaKind::Blank);
        let mut backend = Self { arena, turn, ..Self::new(machine, precision) };
        let loaded = load(&mut backend);
        // Whoever has taken the arena could write to a buffer that others read.
        assert!(backend.turn.is_some(), "the back end was replaced while it packed");
        buffer.note_matrices(backend.arena.ends);
        Ok((loaded?, buffer))
    }

    /// Gives `load` the matrices of a buffer that was packed by the same calls, and reads none from their sources.
    pub fn unpack_from<T>(
        buffer: &WeightBuffer,
        machine: Machine,
        precision: Precision,
        load: impl FnOnce(&mut Self) -> Result<T>,
    ) -> Result<T> {
        buffer.count_as_used();
        let arena = Arena::within(buffer.region.clone(), ArenaKind::Filled);
        let mut backend = Self { arena, ..Self::new(machine, precision) };
        let loaded = load(&mut backend)?;
        buffer.note_matrices(backend.arena.ends);
        Ok(loaded)
    }

    fn apply(&mut self, input: impl RowSource, outputs: &mut [Output<Self>], adapted: &AdaptedRows) {
        let (len, _) = input.shape();
        let jobs = outputs.iter_mut().map(|Output { layer, rows, add }| {
            let width = layer.matrix.outputs();
            assert!(!*add || (rows.len(), rows.width()) == (len, width), "the sum has another shape");
            Job::new(layer, 0..len, rows.reshape(len, width), *add)
        });
        let jobs: Vec<_> = jobs.collect();
        self.operands.apply((input, None), (&jobs, Order::Fixed), adapted, (self.precision, &self.machine));
    }
}

/// This process's CPU as an engine's device.
#[derive(Clone, Debug)]
pub struct CpuDevice {
    pub machine: Machine,
    pub precision: Precision,
    /// Keeps packed weights on disk, from where they are mapped.
    pub weight_cache: Option<WeightCache>,
}

impl CpuDevice {
    /// A back end with buffers of its own.
    pub fn backend(&self) -> Cpu {
        Cpu::new(self.machine.clone(), self.precision)
    }
}

impl Storage for Cpu {
    type Matrix = Matrix;
    type Vector = Vector;

    fn load_matrix(&mut self, source: &dyn MatrixSource) -> Result<Matrix> {
        self.turn.iter_mut().for_each(Turn::share);
        Matrix::pack(source, self.precision, &mut self.arena, &self.machine)
    }

    fn load_vector(&mut self, values: &[f32]) -> Vector {
        Vector::new(values)
    }
}

impl Backend for Cpu {
    type Rows = Rows;
    type Cache = Cache;
    type Plan = Plan;
    type LowRank = LowRank;
    type Memory = Memory;

    fn matrix_bytes(&self, matrix: MatrixInfo) -> usize {
        Layout::new(matrix, self.precision, self.machine.isa).bytes()
    }

    fn load_low_rank(&self, source: LowRankSource) -> Result<LowRank> {
        LowRank::pack(source, self.precision, self.machine.isa)
    }

    fn block_bytes(&self, layout: &CacheLayout) -> usize {
        Cache::block_bytes(layout, self.precision)
    }

    fn new_cache(&mut self, layout: &CacheLayout, blocks: usize) -> Result<Cache> {
        Cache::new(layout, blocks, self.precision)
    }

    fn plan(&mut self, cache: &Cache, step: &Step) -> Plan {
        let plan = Plan::new(cache, step, self.machine.pool.threads());
        cache.commit(&plan, &self.machine.pool);
        plan
    }

    fn export_blocks(&mut self, cache: &Cache, blocks: &[u32]) -> Result<Vec<u8>> {
        Ok(cache.export(blocks))
    }

    fn import_blocks(&mut self, cache: &mut Cache, blocks: &[u32], bytes: &[u8]) -> Result<()> {
        cache.import(blocks, bytes, &self.machine.pool);
        Ok(())
    }

    fn write(&mut self, values: &[f32], width: usize, out: &mut Rows) {
        let lines = out.reshape(values.len() / width, width).chunks_exact_mut(rows::padded_lines(width));
        values.chunks_exact(width).zip(lines).for_each(|(values, lines)| rows::copy_padded(values, lines));
    }

    fn read<'a>(&mut self, rows: &'a Rows) -> Vec<&'a [f32]> {
        (0..rows.len()).map(|row| rows.values(row)).collect()
    }

    fn finite(&mut self, rows: &Rows) -> Vec<bool> {
        let mut finite = Vec::with_capacity(rows.len());
        with_simd!(self.machine.isa, S => for row in 0..rows.len() {
            finite.push(rows::sum_of_squares::<S>(rows.row(row)).is_finite());
        });
        finite
    }

    fn gather(&mut self, rows: &Rows, indices: &[usize], out: &mut Rows) {
        out.reshape(indices.len(), rows.width());
        self.machine.update_rows(out, 1, &|row, lines| lines.copy_from_slice(rows.row(indices[row])));
    }

    fn place(&mut self, values: &[f32], first: usize, adds: bool, rows: &mut Rows) {
        assert!(first * rows.width() + values.len() <= rows.len() * rows.width(), "the rows exist");
        for (row, values) in (first..).zip(values.chunks_exact(rows.width())) {
            for (old, new) in rows.values_mut(row).iter_mut().zip(values) {
                *old = if adds { *old + new } else { *new };
            }
        }
    }

    fn embed(&mut self, table: &Matrix, tokens: &[u32], scale: f32, out: &mut Rows) {
        out.reshape(tokens.len(), table.inputs());
        self.machine.update_rows(out, 8, &|row, lines| {
            with_simd!(self.machine.isa, S => table.read_row::<S>(tokens[row] as usize, scale, cast_slice_mut(lines)));
        });
    }

    fn linear(&mut self, input: Input<Self>, outputs: &mut [Output<Self>], adapted: &AdaptedRows) {
        self.apply(input, outputs, adapted);
    }

    fn activate(&mut self, [gate, up]: [&Rows; 2], activation: Activation, out: &mut Rows) -> bool {
        out.reshape(up.len(), up.width());
        self.machine.update_rows(out, 2, &|row, lines| {
            with_simd!(self.machine.isa, S => rows::gate::<S>([gate, up], row, activation, lines));
        });
        true
    }

    fn add_normed(&mut self, rows: &Rows, norm: &Norm<Self>, residual: &mut Rows) {
        let (machine, normed) = (&self.machine, &mut self.temporary);
        normed.reshape(rows.len(), rows.width());
        machine.update_rows(normed, 1, &|row, lines| {
            lines.copy_from_slice(rows.row(row));
            with_simd!(machine.isa, S => rows::normalize::<S>(lines, &norm.weight, norm.eps));
        });
        machine.update_rows(residual, 1, &|row, sum| {
            with_simd!(machine.isa, S => rows::add_scaled::<S>(normed.row(row), 1.0, sum));
        });
    }

    fn experts(
        &mut self,
        layer: &Experts<Self>,
        norm: &Norm<Self>,
        residual: &mut Rows,
        out: Option<&mut Rows>,
        adapted: &AdaptedRows,
    ) {
        let mut scratch = std::mem::take(&mut self.experts);
        scratch.run(self, layer, [Input::Normed(residual, norm); 2], adapted);
        let replaces = out.is_some();
        scratch.sum(out.unwrap_or(residual), replaces, &self.machine);
        self.experts = scratch;
    }

    fn routed_experts(
        &mut self,
        layer: &Experts<Self>,
        inputs: [Input<Self>; 2],
        out: &mut Rows,
        adapted: &AdaptedRows,
    ) {
        let mut scratch = std::mem::take(&mut self.experts);
        scratch.run(self, layer, inputs, adapted);
        scratch.sum(out, true, &self.machine);
        self.experts = scratch;
    }

    fn map(&mut self, rows: &mut Rows, map: Map) {
        let (isa, width) = (self.machine.isa, rows.width());
        self.machine.update_rows(rows, 1, &|_, row| with_simd!(isa, S => rows::map::<S>(row, width, map)));
    }

    fn normalize(&mut self, rows: &Rows, norm: &Norm<Self>, group: usize, out: &mut Rows) {
        out.reshape(rows.len(), rows.width());
        self.machine.update_rows(out, 2, &|row, out| {
            let norm = (&norm.weight, norm.eps);
            with_simd!(self.machine.isa, S => rows::normalize_groups::<S>(rows.values(row), norm, group, out));
        });
    }

    fn concatenate(&mut self, parts: &[Columns<Self>], heads: usize, out: &mut Rows) {
        heads::concatenate(parts, heads, out, &self.machine);
    }

    fn linear_by_head(&mut self, input: Columns<Self>, layers: &[&Linear<Self>], out: &mut Rows) {
        heads::linear(self, input, layers, out);
    }

    fn convolve(&mut self, layer: &Convolution<Self>, plan: &Plan, rows: &Rows, cache: &mut Cache, out: &mut Rows) {
        recurrent::convolve(layer, &cache.states(plan), rows, out, &self.machine);
    }

    fn scan(&mut self, layer: &Scan<Self>, plan: &Plan, input: ScanInput<Self>, cache: &mut Cache, out: &mut Rows) {
        recurrent::scan(layer, &cache.states(plan), &input, &mut self.temporary, out, &self.machine);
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
        let pass = attention::Pass::new(layer, plan, cache, self.precision, &self.machine);
        pass.run(query_key_value, rotations, &mut self.attention, out);
    }

    fn project(&mut self, input: EncoderInput<Self>, outputs: &mut [Output<Self>]) {
        self.apply(input, outputs, &AdaptedRows::default());
    }

    fn layer_norm(&mut self, rows: &mut Rows, norm: &LayerNorm<Self>) {
        let isa = self.machine.isa;
        self.machine.update_rows(rows, 1, &|_, row| with_simd!(isa, S => encoder::layer_norm::<S>(row, norm)));
    }

    fn gelu(&mut self, rows: &mut Rows) {
        let isa = self.machine.isa;
        self.machine.update_rows(rows, 1, &|_, row| {
            with_simd!(isa, S => encoder::gelu_row::<S>(row));
        });
    }

    fn add(&mut self, rows: &Rows, sum: &mut Rows) {
        assert_eq!((rows.len(), rows.width()), (sum.len(), sum.width()), "the sum has another shape");
        let isa = self.machine.isa;
        self.machine.update_rows(
            sum,
            1,
            &|row, sum| with_simd!(isa, S => rows::add_scaled::<S>(rows.row(row), 1.0, sum)),
        );
    }

    fn rotate(&mut self, rows: &mut Rows, rotations: &Rows, group: usize) {
        let width = rows.width();
        assert!(width.is_multiple_of(rotations.width()) && rotations.width().is_multiple_of(group));
        self.machine.update_rows(rows, 2, &|row, lines| {
            encoder::rotate(&mut cast_slice_mut(lines)[..width], rotations.values(row), group);
        });
    }

    fn memorize(&mut self, keys_and_values: [&Rows; 2], keys: Keys, memory: &mut Memory) {
        memory.fill(keys_and_values, keys, (self.precision, &self.machine));
    }

    fn attend(&mut self, queries: &Rows, spans: &[Span<Self>], scoring: Scoring, out: &mut Rows) {
        attention::attend(queries, spans, scoring, (self.precision, &self.machine), out);
    }
}
