//! Matrix products on tensor cores, with the launch that [`super::product`] describes.
//!
//! Weights and inputs are brought to half precision, each row by its own power of two, and sums are `f32`. An output is
//! one chain of matrix instructions over all inputs, whatever the tile's size, so its bits do not depend on the batch.

use cubecl::cmma::{Matrix, MatrixIdent, MatrixLayout};
use cubecl::prelude::*;
use half::f16;

use super::product::{Shape, finish, locate, output_row};
use super::widen::{self, Format, PIECE};
use super::{Floats, Halves, Quad, THREADS, kernel};

/// A device's matrix instruction: `[m, k]` times `[k, n]`, by a plane of threads.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct TensorCores {
    pub m: usize,
    pub n: usize,
    pub k: usize,
    pub plane: usize,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Tensor {
    pub format: Format,
    pub cores: TensorCores,
    /// A tile's size. The fewer its outputs, the more inputs a round brings in: one piece for each thread.
    pub rows: usize,
    pub outputs: usize,
}

impl Tensor {
    fn round_pieces(self) -> usize {
        THREADS / self.outputs
    }

    /// In groups of four. The padding spreads rows over the memory's banks.
    fn shared_stride(self) -> usize {
        (self.round_pieces() * PIECE + 8) / 4
    }

    /// How many planes share the tile's rows, and how many its outputs.
    fn planes(self) -> (usize, usize) {
        let all = THREADS / self.cores.plane;
        let down = (self.rows / self.cores.m).min(if all > 8 { 4 } else { 2 });
        (down, (self.outputs / self.cores.n).min(all / down))
    }
}

kernel!(Tensor, tensor_product, reads [quads, words, parts, routes, input, magnitudes], writes [out],
    numbers [panel_stride, pieces, span_shift, rows, order_at, share, out_stride, adds]);

#[cube]
fn tensor_product(
    quads: &Array<Quad>,
    words: &Array<u32>,
    parts: &Array<u32>,
    routes: &Array<u32>,
    input: &Array<Halves>,
    magnitudes: &Array<f32>,
    out: &mut Array<f32>,
    panel_stride: usize,
    pieces: usize,
    span_shift: usize,
    rows: usize,
    order_at: usize,
    share: usize,
    out_stride: usize,
    adds: usize,
    #[comptime] variant: Tensor,
) {
    let format = comptime!(variant.format);
    let (m, n, k) = comptime!((variant.cores.m, variant.cores.n, variant.cores.k));
    let (tile_rows, tile_outputs, plane_size) = comptime!((variant.rows, variant.outputs, variant.cores.plane));
    let (round_pieces, stride) = comptime!((variant.round_pieces(), variant.shared_stride()));
    let (planes_down, planes_across) = comptime!(variant.planes());
    let (tall, wide) = comptime!((tile_rows / planes_down / m, tile_outputs / planes_across / n));

    let shape = Shape { panel_stride, pieces, span_shift, rows, order_at, out_stride, adds };
    let tile = locate(parts, routes, &shape, tile_rows, tile_outputs);
    let (thread, first_output) = (UNIT_POS as usize, CUBE_POS_Y as usize * tile_outputs);
    let plane = thread / plane_size;
    let (plane_row, plane_output) = (plane / planes_across * tall * m, plane % planes_across * wide * n);
    let multiplies = plane < planes_down * planes_across && plane_row < tile.rows;

    let mut weights = SharedMemory::<Halves>::new_aligned(comptime!(tile_outputs * stride), 32usize);
    let mut inputs = SharedMemory::<Halves>::new_aligned(comptime!(tile_rows * stride), 32usize);
    let mut results = SharedMemory::<f32>::new_aligned(comptime!(planes_down * planes_across * m * n), 32usize);
    let mut out_rows = SharedMemory::<usize>::new(tile_rows);
    let mut in_rows = SharedMemory::<usize>::new(tile_rows);
    if thread < tile.rows {
        out_rows[thread] = output_row(routes, &shape, &tile, thread);
        in_rows[thread] = out_rows[thread] / share;
    }
    let mut sums = Sequence::<Matrix<f32>>::new();
    #[unroll]
    for _ in 0..comptime!(tall * wide) {
        sums.push(Matrix::<f32>::from_value(MatrixIdent::Accumulator, m, n, k, MatrixLayout::Undefined, 0.0f32));
    }

    let (own_output, own_piece) = (first_output + thread % tile_outputs, thread / tile_outputs);
    let all_pieces = select(tile.rows == 0, 0usize, pieces);
    let own_pieces = select(own_output < tile.outputs, all_pieces, 0usize);
    let mut raw = widen::raw_piece(format);
    let mut to_halves = 0.0f32;
    if own_piece < own_pieces {
        let magnitude = words[widen::magnitude_at(&tile.panels, own_output, format)];
        to_halves = f32::reinterpret(0x7F00_0000u32 - magnitude);
        widen::fetch(quads, words, &tile.panels, own_output, own_piece, &mut raw, format);
    }
    sync_cube();

    for first_piece in range_stepped(0usize, all_pieces, round_pieces) {
        if first_piece + own_piece < own_pieces {
            #[unroll]
            for index in 0..PIECE / 4 {
                let values = widen::weights(&raw, index, format) * Floats::new(to_halves);
                weights[thread % tile_outputs * stride + own_piece * (PIECE / 4) + index] = Halves::cast_from(values);
            }
        }
        let (round_quads, depth) =
            (comptime!(round_pieces * PIECE / 4), (pieces - first_piece).min(round_pieces) * PIECE);
        for index in range_stepped(thread, tile.rows * round_quads, THREADS) {
            let (row, quad) = (index / round_quads, index % round_quads);
            if quad * 4 < depth {
                inputs[row * stride + quad] = input[(in_rows[row] * pieces + first_piece) * (PIECE / 4) + quad];
            }
        }
        sync_cube();
        // The next round's weights are on their way while this one multiplies.
        if first_piece + round_pieces + own_piece < own_pieces {
            let piece = first_piece + round_pieces + own_piece;
            widen::fetch(quads, words, &tile.panels, own_output, piece, &mut raw, format);
        }
        for at in range_stepped(0usize, select(multiplies, depth / 4, 0usize), comptime!(k / 4)) {
            let mut rights = Sequence::<Matrix<f16>>::new();
            #[unroll]
            for j in 0..wide {
                let from = (plane_output + j * n) * stride + at;
                rights.push(fragment(&weights, from, MatrixIdent::B, MatrixLayout::ColMajor, variant));
            }
            #[unroll]
            for i in 0..tall {
                let from = (plane_row + i * m) * stride + at;
                let left = fragment(&inputs, from, MatrixIdent::A, MatrixLayout::RowMajor, variant);
                #[unroll]
                for j in 0..wide {
                    let sum = sums.index(comptime!(i * wide + j));
                    cmma::execute::<f16, f16, f32, f32>(&left, rights.index(j), sum, sum);
                }
            }
        }
        sync_cube();
    }

    #[unroll]
    for index in 0..comptime!(tall * wide) {
        if multiplies {
            let mut own = results.slice_mut(plane * m * n, (plane + 1) * m * n);
            cmma::store(&mut own, sums.index(index), comptime!(n as u32), MatrixLayout::RowMajor);
        }
        sync_cube();
        for place in range_stepped(thread % plane_size, select(multiplies, m * n, 0usize), plane_size) {
            let row = plane_row + comptime!(index / wide * m) + place / n;
            let output = first_output + plane_output + comptime!(index % wide * n) + place % n;
            if row < tile.rows && output < tile.outputs {
                let magnitude = f32::reinterpret(words[widen::magnitude_at(&tile.panels, output, format)]);
                let sum = results[plane * m * n + place] * magnitude * magnitudes[in_rows[row]];
                finish(parts, out, &shape, &tile, out_rows[row], output, sum);
            }
        }
        sync_cube();
    }
}

#[cube]
fn fragment(
    shared: &SharedMemory<Halves>,
    from: usize,
    #[comptime] ident: MatrixIdent,
    #[comptime] layout: MatrixLayout,
    #[comptime] variant: Tensor,
) -> Matrix<f16> {
    let (m, n, k) = comptime!((variant.cores.m, variant.cores.n, variant.cores.k));
    // SAFETY: the load fills it.
    let fragment = unsafe { Matrix::<f16>::uninitialized(ident, m, n, k, layout) };
    cmma::load(&fragment, &shared.slice(from, shared.len()), comptime!(variant.shared_stride() as u32 * 4));
    fragment
}
