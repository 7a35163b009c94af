//! What one adapter adds to a product's results: `b * (a * input)`.
//!
//! A cube's `x` counts the adapter's rows, or their choices of experts, and its `z` is the matrix. `table` has an entry
//! for each matrix of each expert, and then the adapter's rows.

use cubecl::prelude::*;

use super::{Floats, THREADS, add_products, kernel};

/// An entry: the first words of `a` and of `b` transposed, the rank or else zero, the outputs, and their first column.
pub const UPDATE_WORDS: usize = 5;
/// The ranks that a cube shrinks to.
pub const RANKS: usize = 16;
const LANES: usize = THREADS / RANKS;

/// The output row and the entry of this cube. `choices` is zero where there are no experts.
#[cube]
fn locate(table: &Array<u32>, experts: &Array<u32>, rows_at: usize, choices: usize) -> (usize, usize) {
    let (index, per_row) = (CUBE_POS_X as usize, choices.max(1usize));
    let row = table[rows_at + index / per_row] as usize * per_row + index % per_row;
    let mut expert = 0usize;
    if choices != 0 {
        expert = experts[row] as usize;
    }
    (row, (expert * CUBE_COUNT_Z as usize + CUBE_POS_Z as usize) * UPDATE_WORDS)
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Shrink;

kernel!(Shrink, shrink, reads [weights, table, experts, input], writes [small],
    numbers [rows_at, choices, most_ranks, share, input_quads]);

#[cube]
fn shrink(
    weights: &Array<Floats>,
    table: &Array<u32>,
    experts: &Array<u32>,
    input: &Array<Floats>,
    small: &mut Array<f32>,
    rows_at: usize,
    choices: usize,
    most_ranks: usize,
    share: usize,
    input_quads: usize,
    #[comptime] _variant: Shrink,
) {
    let (row, entry) = locate(table, experts, rows_at, choices);
    let thread = UNIT_POS as usize;
    let rank = CUBE_POS_Y as usize * RANKS + thread / LANES;
    let is_used = rank < table[entry + 2] as usize;
    let (weights_at, input_at) = (table[entry] as usize / 4 + rank * input_quads, row / share * input_quads);
    let mut sum = 0.0f32;
    for quad in range_stepped(thread % LANES, select(is_used, input_quads, 0usize), LANES) {
        sum = add_products(sum, weights[weights_at + quad], input[input_at + quad]);
    }
    let mut lanes = SharedMemory::<f32>::new(THREADS);
    lanes[thread] = sum;
    sync_cube();
    if is_used && thread % LANES == 0 {
        for lane in 1..LANES {
            sum += lanes[thread + lane];
        }
        small[(CUBE_POS_X * CUBE_COUNT_Z + CUBE_POS_Z) as usize * most_ranks + rank] = sum;
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Grow;

kernel!(Grow, grow, reads [weights, table, experts, small], writes [out],
    numbers [rows_at, choices, most_ranks, out_stride]);

#[cube]
fn grow(
    weights: &Array<f32>,
    table: &Array<u32>,
    experts: &Array<u32>,
    small: &Array<f32>,
    out: &mut Array<f32>,
    rows_at: usize,
    choices: usize,
    most_ranks: usize,
    out_stride: usize,
    #[comptime] _variant: Grow,
) {
    let (row, entry) = locate(table, experts, rows_at, choices);
    let (ranks, outputs) = (table[entry + 2] as usize, table[entry + 3] as usize);
    let output = CUBE_POS_Y as usize * THREADS + UNIT_POS as usize;
    if ranks != 0 && output < outputs {
        let small_at = (CUBE_POS_X * CUBE_COUNT_Z + CUBE_POS_Z) as usize * most_ranks;
        let weights_at = table[entry + 1] as usize + output;
        let mut sum = 0.0f32;
        for rank in 0..ranks {
            sum = fma(weights[weights_at + rank * outputs], small[small_at + rank], sum);
        }
        let at = row * out_stride + table[entry + 4] as usize + output;
        out[at] += sum;
    }
}
