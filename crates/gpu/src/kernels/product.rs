//! Matrix products in `f32`: one kernel for few rows and one for many, which give the same bits.
//!
//! An output's inputs are cut into 16 *strands*. Each strand is one chain of multiply-adds, and strands add in order.
//! With few rows each strand has a thread, so that enough reads are in flight to use all of the memory's bandwidth.
//!
//! One launch serves several matrices, or all the experts of a layer. A cube's `x` is its tile of rows, `y` its tile of
//! outputs, and `z` its matrix. `parts` has an entry for each matrix of each expert, and then their biases.

use cubecl::prelude::*;

use super::widen::{self, Format, PANEL, PIECE, Panels};
use super::{Floats, Quad, THREADS, add_products, kernel};

const STRANDS: usize = THREADS / PANEL;
const PIECE_QUADS: usize = PIECE / 4;
/// An entry: its first quad, its number of outputs, the column of the first, and where its biases are, or zero.
pub const PART_WORDS: usize = 4;
/// A routed tile: its expert, its first place in the order of rows, and its number of rows.
pub const TILE_WORDS: usize = 3;

/// Numbers that every product takes. The other is `share`: so many consecutive rows of output have one row of input.
#[derive(CubeType)]
pub struct Shape {
    pub panel_stride: usize,
    pub pieces: usize,
    pub span_shift: usize,
    pub rows: usize,
    /// Where `routes` lists the rows by expert, after its tiles. Zero if there are no experts.
    pub order_at: usize,
    pub out_stride: usize,
    pub adds: usize,
}

/// What one cube works on.
#[derive(CubeType)]
pub struct Tile {
    pub panels: Panels,
    pub entry: usize,
    pub outputs: usize,
    pub first: usize,
    /// Zero if it has nothing to do.
    pub rows: usize,
}

#[cube]
pub fn locate(
    parts: &Array<u32>,
    routes: &Array<u32>,
    shape: &Shape,
    #[comptime] tile_rows: usize,
    #[comptime] tile_outputs: usize,
) -> Tile {
    let index = CUBE_POS_X as usize;
    let mut expert = 0usize;
    let mut first = index * tile_rows;
    let mut rows = (shape.rows - first).min(tile_rows);
    if shape.order_at != 0 {
        expert = routes[index * TILE_WORDS] as usize;
        first = routes[index * TILE_WORDS + 1] as usize;
        rows = routes[index * TILE_WORDS + 2] as usize;
    }
    let entry = (expert * CUBE_COUNT_Z as usize + CUBE_POS_Z as usize) * PART_WORDS;
    let (start, outputs) = (parts[entry] as usize, parts[entry + 1] as usize);
    let panels = Panels { start, stride: shape.panel_stride, pieces: shape.pieces, span_shift: shape.span_shift };
    Tile { panels, entry, outputs, first, rows: select(CUBE_POS_Y as usize * tile_outputs < outputs, rows, 0usize) }
}

/// The output row that a tile's `row` stands for.
#[cube]
pub fn output_row(routes: &Array<u32>, shape: &Shape, tile: &Tile, row: usize) -> usize {
    let mut found = tile.first + row;
    if shape.order_at != 0 {
        found = routes[shape.order_at + found] as usize;
    }
    found
}

/// Adds the bias and, if asked, what is there.
#[cube]
pub fn finish(
    parts: &Array<u32>,
    out: &mut Array<f32>,
    shape: &Shape,
    tile: &Tile,
    row: usize,
    output: usize,
    sum: f32,
) {
    let (at, biases) = (row * shape.out_stride + parts[tile.entry + 2] as usize + output, parts[tile.entry + 3]);
    let mut result = sum;
    if biases != 0 {
        result += f32::reinterpret(parts[biases as usize + output]);
    }
    if shape.adds != 0 {
        result += out[at];
    }
    out[at] = result;
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Streamed(pub Format);

pub const STREAMED_ROWS: usize = 8;

kernel!(Streamed, streamed_product, reads [quads, words, parts, routes, input], writes [out],
    numbers [panel_stride, pieces, span_shift, rows, order_at, share, out_stride, adds]);

#[cube]
fn streamed_product(
    quads: &Array<Quad>,
    words: &Array<u32>,
    parts: &Array<u32>,
    routes: &Array<u32>,
    input: &Array<Floats>,
    out: &mut Array<f32>,
    panel_stride: usize,
    pieces: usize,
    span_shift: usize,
    rows: usize,
    order_at: usize,
    share: usize,
    out_stride: usize,
    adds: usize,
    #[comptime] variant: Streamed,
) {
    let shape = Shape { panel_stride, pieces, span_shift, rows, order_at, out_stride, adds };
    let (tile, format) = (locate(parts, routes, &shape, STREAMED_ROWS, PANEL), comptime!(variant.0));
    let thread = UNIT_POS as usize;
    let (output, strand) = (CUBE_POS_Y as usize * PANEL + thread % PANEL, thread / PANEL);
    let mut strands = SharedMemory::<f32>::new(STREAMED_ROWS * THREADS);
    let mut starts = SharedMemory::<usize>::new(STREAMED_ROWS);
    if thread < tile.rows {
        starts[thread] = output_row(routes, &shape, &tile, thread) / share * pieces * PIECE_QUADS;
    }
    for row in 0..tile.rows {
        strands[row * THREADS + thread] = 0.0f32;
    }
    sync_cube();

    let length = select(tile.rows == 0, 0usize, (pieces + STRANDS - 1) / STRANDS);
    let mut raw = widen::raw_piece(format);
    let mut weights = Array::<Floats>::new(PIECE_QUADS);
    for piece in strand * length..((strand + 1) * length).min(pieces) {
        widen::fetch(quads, words, &tile.panels, output, piece, &mut raw, format);
        #[unroll]
        for index in 0..PIECE_QUADS {
            weights[index] = widen::weights(&raw, index, format);
        }
        for row in 0..tile.rows {
            let at = starts[row] + piece * PIECE_QUADS;
            let mut sum = strands[row * THREADS + thread];
            #[unroll]
            for index in 0..PIECE_QUADS {
                sum = add_products(sum, weights[index], input[at + index]);
            }
            strands[row * THREADS + thread] = sum;
        }
    }
    sync_cube();

    let row = thread / PANEL;
    if row < tile.rows && output < tile.outputs {
        let mut sum = 0.0f32;
        for strand in 0..STRANDS {
            sum += strands[row * THREADS + strand * PANEL + thread % PANEL];
        }
        finish(parts, out, &shape, &tile, output_row(routes, &shape, &tile, row), output, sum);
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Tiled(pub Format);

/// Rows and outputs in a tile. A thread has four of each.
pub const TILED_SIDE: usize = 4 * PANEL;

kernel!(Tiled, tiled_product, reads [quads, words, parts, routes, input], writes [out],
    numbers [panel_stride, pieces, span_shift, rows, order_at, share, out_stride, adds]);

#[cube]
fn tiled_product(
    quads: &Array<Quad>,
    words: &Array<u32>,
    parts: &Array<u32>,
    routes: &Array<u32>,
    input: &Array<Floats>,
    out: &mut Array<f32>,
    panel_stride: usize,
    pieces: usize,
    span_shift: usize,
    rows: usize,
    order_at: usize,
    share: usize,
    out_stride: usize,
    adds: usize,
    #[comptime] variant: Tiled,
) {
    let shape = Shape { panel_stride, pieces, span_shift, rows, order_at, out_stride, adds };
    let (tile, format) = (locate(parts, routes, &shape, TILED_SIDE, TILED_SIDE), comptime!(variant.0));
    let (thread, first_output) = (UNIT_POS as usize, CUBE_POS_Y as usize * TILED_SIDE);
    let (across, down) = (thread % PANEL, thread / PANEL);
    let mut weights = SharedMemory::<Floats>::new(PIECE_QUADS * TILED_SIDE);
    let mut inputs = SharedMemory::<Floats>::new(PIECE_QUADS * TILED_SIDE);
    let mut chains = Array::<f32>::new(16usize);
    let mut sums = Array::<f32>::new(16usize);
    #[unroll]
    for i in 0..16usize {
        chains[i] = 0.0f32;
        sums[i] = 0.0f32;
    }

    // The first quarter of the threads bring in weights, and the last half brings in inputs.
    let (own, quarter) = (thread % TILED_SIDE, thread / TILED_SIDE);
    let mut input_at = 0usize;
    if own < tile.rows {
        input_at = output_row(routes, &shape, &tile, own) / share * pieces * PIECE_QUADS;
    }
    let length = (pieces + STRANDS - 1) / STRANDS;
    let mut raw = widen::raw_piece(format);
    for piece in 0..select(tile.rows == 0, 0usize, pieces) {
        if quarter == 0 && first_output + own < tile.outputs {
            widen::fetch(quads, words, &tile.panels, first_output + own, piece, &mut raw, format);
            #[unroll]
            for index in 0..PIECE_QUADS {
                weights[index * TILED_SIDE + own] = widen::weights(&raw, index, format);
            }
        }
        if quarter >= 2 && own < tile.rows {
            for index in (quarter - 2) * 4..(quarter - 1) * 4 {
                inputs[index * TILED_SIDE + own] = input[input_at + piece * PIECE_QUADS + index];
            }
        }
        sync_cube();
        for index in 0..select(down * 4 < tile.rows, PIECE_QUADS, 0usize) {
            let mut own_weights = Array::<Floats>::new(4usize);
            #[unroll]
            for j in 0..4usize {
                own_weights[j] = weights[index * TILED_SIDE + j * PANEL + across];
            }
            #[unroll]
            for i in 0..4usize {
                let values = inputs[index * TILED_SIDE + down * 4 + i];
                #[unroll]
                for j in 0..4usize {
                    chains[i * 4 + j] = add_products(chains[i * 4 + j], own_weights[j], values);
                }
            }
        }
        if (piece + 1) % length == 0 || piece + 1 == pieces {
            #[unroll]
            for i in 0..16usize {
                sums[i] += chains[i];
                chains[i] = 0.0f32;
            }
        }
        sync_cube();
    }

    #[unroll]
    for i in 0..4usize {
        if down * 4 + i < tile.rows {
            let row = output_row(routes, &shape, &tile, down * 4 + i);
            #[unroll]
            for j in 0..4usize {
                let output = first_output + j * PANEL + across;
                if output < tile.outputs {
                    finish(parts, out, &shape, &tile, row, output, sums[i * 4 + j]);
                }
            }
        }
    }
}
