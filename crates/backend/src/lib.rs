//! The interface between models and devices: a few coarse operations on buffers that the back end owns.
//!
//! Every operation must be batch invariant: the bits of a row's result depend on that row, on its adapter and on its
//! sequence's cached keys, values and state, and on nothing else.

mod adapter;
mod cache;
mod collective;
mod encoder;
mod images;
mod layers;
mod recurrent;
mod rotations;
mod routing;
mod sampler;
mod step;
mod weights;

pub use adapter::{AdaptedRows, Adapter, LowRankSource};
use anyhow::Result;
pub use cache::{CacheFormat, CacheGroup, CacheLayout, HeadShape, StateLayout};
pub use collective::{Collective, DividedExperts};
pub use encoder::{EncoderInput, Keys, LayerNorm, MAX_ENCODER_HEAD_SIZE, Scoring, Span};
pub use images::{ChunkImages, ImageMask, ImageRows, rotary_lag};
pub use layers::{Activation, Attention, Columns, Experts, Input, Linear, Map, Mlp, Norm, Output};
pub use recurrent::{Convolution, Scan, ScanInput, ScanRule, ScanShape, convolution_state};
pub use rotations::Rotations;
pub use routing::{Choice, Router, Routing};
pub use sampler::{
    LogitEdit, PENDING_TOKEN, RandomParams, RepetitionPenalty, SampledToken, Sampler, SamplerBatch, SamplerError,
    SamplerInput, SamplingMode, TokenMask, TokenScores, TokenSet,
};
pub use step::{Chunk, ChunkStates, Step};
pub use weights::{Encoding, Float, MatrixInfo, MatrixSource, RowBlock, decode_e8m0, decode_fp8};

/// Where weights are loaded to.
pub trait Storage: Sized {
    /// A weight matrix in the device's own layout.
    type Matrix: Send + Sync;
    /// A norm's weights or a bias.
    type Vector: Send + Sync;

    /// Packs a matrix. Fails if it cannot be read or is not finite.
    fn load_matrix(&mut self, source: &dyn MatrixSource) -> Result<Self::Matrix>;
    fn load_vector(&mut self, values: &[f32]) -> Self::Vector;
}

const MISSING: &str = "the device accepted a model that needs an operation which its back end lacks";

/// A device's arithmetic.
///
/// The operations from [`Self::add`] to [`Self::scan`] are for some families only, and those from [`Self::project`] to
/// [`Self::attend`] for encoders and vision towers. A back end may leave them out, if its device refuses such models at start-up.
pub trait Backend: Storage + Send + 'static {
    /// Activations, one row a token. An operation gives its output the shape that it needs.
    type Rows: Default + Send;
    /// The paged keys, values and recurrent states of all layers.
    type Cache: Send;
    /// What attention works out once per step and reuses in every layer.
    type Plan;
    /// What an adapter adds to one linear layer, in the device's own layout.
    type LowRank: Send + Sync + 'static;
    /// An encoder's keys and values for some whole sequences.
    type Memory: Default + Send + Sync;

    /// The memory that [`Storage::load_matrix`] would take.
    fn matrix_bytes(&self, matrix: MatrixInfo) -> usize;
    /// Packs an update without holding up other users of the device. Fails if it is not finite.
    fn load_low_rank(&self, source: LowRankSource) -> Result<Self::LowRank>;
    /// The memory of one cache block.
    fn block_bytes(&self, layout: &CacheLayout) -> usize;
    /// Reserves a cache. Memory is committed as blocks are first written.
    fn new_cache(&mut self, layout: &CacheLayout, blocks: usize) -> Result<Self::Cache>;
    fn plan(&mut self, cache: &Self::Cache, step: &Step) -> Self::Plan;

    /// The bytes of some blocks. Only a device that has a cache identity is asked, as for [`Self::import_blocks`].
    fn export_blocks(&mut self, _cache: &Self::Cache, _blocks: &[u32]) -> Result<Vec<u8>> {
        panic!("{MISSING}")
    }
    /// Fills blocks with what [`Self::export_blocks`] gave for as many.
    fn import_blocks(&mut self, _cache: &mut Self::Cache, _blocks: &[u32], _bytes: &[u8]) -> Result<()> {
        panic!("{MISSING}")
    }

    /// Copies host values into rows of `width`.
    fn write(&mut self, values: &[f32], width: usize, out: &mut Self::Rows);
    /// Every row, on the host.
    fn read<'a>(&mut self, rows: &'a Self::Rows) -> Vec<&'a [f32]>;
    /// Whether each row is free of NaN and infinity.
    fn finite(&mut self, rows: &Self::Rows) -> Vec<bool>;
    /// `out[i] = rows[indices[i]]`.
    fn gather(&mut self, rows: &Self::Rows, indices: &[usize], out: &mut Self::Rows);
    /// Copies host values over the rows from `first` on, or adds them to those.
    fn place(&mut self, values: &[f32], first: usize, adds: bool, rows: &mut Self::Rows) {
        let old = self.read(rows);
        let width = old[0].len();
        let mut all = old.concat();
        for (old, new) in all[first * width..][..values.len()].iter_mut().zip(values) {
            *old = if adds { *old + new } else { *new };
        }
        self.write(&all, width, rows);
    }

    /// Stores the rotations of tokens at these times, rows and columns.
    fn write_rotations(&mut self, rotations: &Rotations, places: &[[u32; 3]], out: &mut Self::Rows) {
        self.write(&rotations.table(places), rotations.width(), out);
    }

    /// `out[i] = table[tokens[i]] * scale`.
    fn embed(&mut self, table: &Self::Matrix, tokens: &[u32], scale: f32, out: &mut Self::Rows);
    /// Applies several linear layers to one input, and then adds each row's adapter.
    fn linear(&mut self, input: Input<Self>, outputs: &mut [Output<Self>], adapted: &AdaptedRows);
    /// Stores what [`Input::Gated`] gives a linear layer, to the bit. A back end that cannot returns false.
    fn activate(&mut self, _gate_up: [&Self::Rows; 2], _activation: Activation, _out: &mut Self::Rows) -> bool {
        false
    }
    /// [`Self::linear`] without adapters and then [`Self::activate`], to the bit. It returns false, having done nothing,
    /// unless that is faster in one go.
    fn gated_linear(
        &mut self,
        _input: Input<Self>,
        _gate_up: [&Linear<Self>; 2],
        _activation: Activation,
        _out: &mut Self::Rows,
    ) -> bool {
        false
    }
    /// `residual += norm(rows)`.
    fn add_normed(&mut self, rows: &Self::Rows, norm: &Norm<Self>, residual: &mut Self::Rows);
    /// Adds `experts(norm(residual))` to the residual, or stores it in `out`. Sums run in the order of the experts' ids.
    fn experts(
        &mut self,
        experts: &Experts<Self>,
        norm: &Norm<Self>,
        residual: &mut Self::Rows,
        out: Option<&mut Self::Rows>,
        adapted: &AdaptedRows,
    );
    /// Rotates queries and keys, stores keys and values in the cache, and attends over what the cache then holds.
    ///
    /// A row of `rotations` has the token's cosines and then its sines.
    fn attention(
        &mut self,
        layer: &Attention<Self>,
        plan: &Self::Plan,
        query_key_value: [&Self::Rows; 3],
        rotations: &Self::Rows,
        cache: &mut Self::Cache,
        out: &mut Self::Rows,
    );

    /// `sum += rows`.
    fn add(&mut self, _rows: &Self::Rows, _sum: &mut Self::Rows) {
        panic!("{MISSING}")
    }
    fn map(&mut self, _rows: &mut Self::Rows, _map: Map) {
        panic!("{MISSING}")
    }
    /// Normalises each `group` columns on their own. The norm has a weight for every column of a row.
    fn normalize(&mut self, _rows: &Self::Rows, _norm: &Norm<Self>, _group: usize, _out: &mut Self::Rows) {
        panic!("{MISSING}")
    }
    /// Each of the `heads` of `out` is that head's columns from each of `parts` in turn.
    fn concatenate(&mut self, _parts: &[Columns<Self>], _heads: usize, _out: &mut Self::Rows) {
        panic!("{MISSING}")
    }
    /// Applies a layer of its own to each head. These layers have one shape, and take no adapters.
    fn linear_by_head(&mut self, _input: Columns<Self>, _layers: &[&Linear<Self>], _out: &mut Self::Rows) {
        panic!("{MISSING}")
    }
    /// As [`Self::experts`] with `out`, where the router and the experts read different inputs.
    fn routed_experts(
        &mut self,
        _experts: &Experts<Self>,
        _router_and_expert_inputs: [Input<Self>; 2],
        _out: &mut Self::Rows,
        _adapted: &AdaptedRows,
    ) {
        panic!("{MISSING}")
    }
    /// Starts from each chunk's initial state, and stores the states that the step asks for, as does [`Self::scan`].
    fn convolve(
        &mut self,
        _layer: &Convolution<Self>,
        _plan: &Self::Plan,
        _rows: &Self::Rows,
        _cache: &mut Self::Cache,
        _out: &mut Self::Rows,
    ) {
        panic!("{MISSING}")
    }
    fn scan(
        &mut self,
        _layer: &Scan<Self>,
        _plan: &Self::Plan,
        _input: ScanInput<Self>,
        _cache: &mut Self::Cache,
        _out: &mut Self::Rows,
    ) {
        panic!("{MISSING}")
    }

    /// Applies several linear layers to one input.
    fn project(&mut self, _input: EncoderInput<Self>, _outputs: &mut [Output<Self>]) {
        panic!("{MISSING}")
    }
    fn layer_norm(&mut self, _rows: &mut Self::Rows, _norm: &LayerNorm<Self>) {
        panic!("{MISSING}")
    }
    /// The exact GELU.
    fn gelu(&mut self, _rows: &mut Self::Rows) {
        panic!("{MISSING}")
    }
    /// In each `group` columns, turns each of the first half with its twin in the second.
    ///
    /// A row of `rotations` has one head's groups, each as its cosines and then its sines.
    fn rotate(&mut self, _rows: &mut Self::Rows, _rotations: &Self::Rows, _group: usize) {
        panic!("{MISSING}")
    }
    fn memorize(&mut self, _keys_and_values: [&Self::Rows; 2], _keys: Keys, _memory: &mut Self::Memory) {
        panic!("{MISSING}")
    }
    /// Attention in both directions. `spans` cover the queries in order, and query heads may share a memory's heads.
    fn attend(&mut self, _queries: &Self::Rows, _spans: &[Span<Self>], _scoring: Scoring, _out: &mut Self::Rows) {
        panic!("{MISSING}")
    }

    /// Starts the operations that a back end has only recorded so far, without waiting for them.
    fn flush(&mut self) -> Result<()> {
        Ok(())
    }

    /// Set where ranks exchange rows from device to device.
    fn collective(&mut self) -> Option<&mut dyn Collective<Self>> {
        None
    }

    /// Set unless [`Self::experts`] has the bits of [`Routing::route`], and adds each term with one rounding.
    fn router(&mut self) -> Option<&mut dyn Router<Self::Rows>> {
        None
    }

    /// Set where logits are too far from the host to be worth reading.
    fn sampler(&mut self) -> Option<&mut dyn Sampler<Self::Rows>> {
        None
    }
}
