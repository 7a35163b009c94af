//! The most memory that a pass takes, worked out before it begins.

use tokenmill_backend::{Backend, Mlp, ScanShape};
use tokenmill_cpu::Cpu;
use tokenmill_cpu::backward::ScanGradient;
use tokenmill_engine::SharedModel;
use tokenmill_model::Layers;

use super::batch::{self, PIECE_ROWS};
use super::head::SLICE_LOGITS;
use crate::Example;
use crate::support::{self, FeedForward, Layer, Mixer};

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
    let pieces = longest.div_ceil(PIECE_ROWS);
    // Buffers are kept from batch to batch, so each piece may come to have the most rows.
    let rows = pieces * piece_rows;

    let layout = batch::layout(model);
    let layers = support::layers(weights);
    let threads = model.devices.cpu.machine.pool.threads();
    let heads = layout.uniform_heads().expect("training refuses layers whose heads differ");
    let head = heads.head_size.next_multiple_of(32);
    let hidden = weights.head.matrix.inputs();
    let queries = heads.query_heads * head;
    let keys = heads.kv_heads * head;
    let projected = queries + 2 * keys;
    let attention = 6 * queries + 2 * projected;
    let scans = layers.iter().filter_map(scan_shape).map(|shape| delta_net(shape, piece_rows, threads, learns));
    let feed_forward = layers.iter().map(|layer| feed_forward(layer.feed_forward, hidden));
    let for_piece = 15 * hidden + attention + feed_forward.max().unwrap_or(0) + 2 * rank;
    // Each layer's input, attention's inputs and gradients, and each thread's scores for a block of 32 tokens.
    let for_backward = layers.len() * hidden + 3 * projected + queries + 2 * 32 * threads;
    let for_row = hidden + 4 * head + if learns { for_backward } else { 0 };
    let vocabulary = model.spec.vocab_size;
    // A buffer that grows is there twice for a moment.
    let logits = 2 * (piece_rows * vocabulary).min(SLICE_LOGITS + vocabulary);
    let logprobs = 2 * examples.iter().map(|example| example.targets.len() + 8).sum::<usize>();
    let floats = piece_rows * for_piece + scans.max().unwrap_or(0) + rows * for_row + logits + logprobs;

    // Each example of a batch may leave its last block almost empty.
    let key_blocks = rows.div_ceil(layout.block_size) + examples.len().min(PIECE_ROWS);
    let blocks = key_blocks + batch::kept_states(pieces, learns) * layout.state.blocks;
    FIXED_BYTES + floats * size_of::<f32>() / 4 * 5 + blocks * model.backend().block_bytes(&layout)
}

fn scan_shape(layer: &Layer) -> Option<ScanShape> {
    let Mixer::DeltaNet(block) = layer.mixer else { return None };
    Some(block.recurrence.scan.shape)
}

/// Floats for a piece of `rows`.
fn delta_net(shape: ScanShape, rows: usize, threads: usize, learns: bool) -> usize {
    let gates = shape.value_heads.next_multiple_of(32);
    let forward = rows * (6 * shape.key_width() + 6 * shape.value_width() + 4 * gates);
    let backward = rows * (4 * shape.key_width() + 7 * shape.value_width() + 2 * gates);
    let [for_row, for_states] = ScanGradient::floats(shape, threads);
    forward + if learns { backward + rows * for_row + for_states } else { 0 }
}

/// Floats for each row of a piece.
fn feed_forward(block: FeedForward, hidden: usize) -> usize {
    let width = |mlp: &Mlp<Cpu>| mlp.up.matrix.outputs();
    match block {
        FeedForward::Dense(mlp) => 8 * width(mlp),
        FeedForward::Experts(block) => {
            let layer = &block.experts;
            let inner = width(&layer.experts[0]);
            let shared = block.shared.as_ref().map_or(0, |shared| 10 * width(shared));
            layer.routing.per_token * (3 * inner + 2 * hidden) + 3 * layer.experts.len() + 6 * (inner + hidden) + shared
        }
    }
}
