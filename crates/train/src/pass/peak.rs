//! The most memory that a pass takes, worked out before it begins.

use tokenmill_backend::{Backend, CacheLayout};
use tokenmill_cpu::Cpu;
use tokenmill_engine::SharedModel;
use tokenmill_model::Layers;

use super::batch::PIECE_ROWS;
use super::head::SLICE_LOGITS;
use crate::Example;
use crate::support::{self, FeedForward};

/// Transposed weights, the kernels' small buffers, and the rounding of regions to huge pages.
const FIXED_BYTES: usize = 24 << 20;

/// For all but the adapter and its gradients. `learns` says whether a backward pass follows.
pub fn peak_bytes(
    model: &SharedModel,
    weights: &Layers<Cpu>,
    examples: &[Example],
    rank: usize,
    learns: bool,
) -> usize {
    let lengths = || examples.iter().map(|example| example.tokens.len());
    let piece_rows = lengths().sum::<usize>().min(PIECE_ROWS);
    let longest = lengths().max().unwrap_or(0);
    // Buffers are kept from batch to batch, so each piece may come to have the most rows.
    let rows = longest.div_ceil(PIECE_ROWS) * piece_rows;

    let layout = CacheLayout { block_size: CacheLayout::BLOCK_UNIT, ..model.layout.clone() };
    let layers = support::layers(weights);
    let heads = layers[0].mixer.heads;
    let head = heads.head_size.next_multiple_of(32);
    let hidden = weights.head.matrix.inputs();
    let queries = heads.query_heads * head;
    let keys = heads.kv_heads * head;
    let projected = queries + 2 * keys;
    let feed_forward = layers.iter().map(|layer| match layer.feed_forward {
        FeedForward::Dense(mlp) => 6 * mlp.up.matrix.outputs(),
        FeedForward::Experts(layer) => {
            let inner = layer.experts[0].up.matrix.outputs();
            layer.routing.per_token * (3 * inner + 2 * hidden) + 3 * layer.experts.len() + 6 * (inner + hidden)
        }
    });
    let for_piece = 14 * hidden + 4 * queries + projected + feed_forward.max().unwrap_or(0) + 2 * rank;
    // Each layer's input, attention's inputs and gradients, and each thread's scores for a block of 32 tokens.
    let for_backward =
        layers.len() * hidden + 3 * projected + queries + 2 * 32 * model.devices.cpu.machine.pool.threads();
    let for_row = hidden + 4 * head + if learns { for_backward } else { 0 };
    let vocabulary = model.spec.vocab_size;
    // A buffer that grows is there twice for a moment.
    let logits = 2 * (piece_rows * vocabulary).min(SLICE_LOGITS + vocabulary);
    let logprobs = 2 * examples.iter().map(|example| example.targets.len() + 8).sum::<usize>();
    let floats = piece_rows * for_piece + rows * for_row + logits + logprobs;

    // Each example of a batch may leave its last block almost empty.
    let blocks = rows.div_ceil(layout.block_size) + examples.len().min(PIECE_ROWS);
    FIXED_BYTES + floats * size_of::<f32>() / 4 * 5 + blocks * model.backend().block_bytes(&layout)
}
