//! Work on whole rows, a cube for each. A row lies at `start + row * stride`, which are multiples of four.

use cubecl::prelude::*;
use tokenmill_backend::PENDING_TOKEN;

use super::widen::{self, Format, PIECE, Panels};
use super::{Floats, Halves, Quad, THREADS, add_products, kernel, reduce};

/// Makes a product's input: whole pieces, padded with zeros.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Prepare {
    pub step: Step,
    /// Half precision, with a power of two for each row.
    pub halves: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Step {
    Copy,
    /// The second input has the weights, and then epsilon.
    Normalize,
    /// The first input is the gate.
    Silu,
    GeluTanh,
}

kernel!(Prepare, prepare, reads [first, second], writes [floats, halves, magnitudes],
    numbers [first_start, first_stride, second_start, second_stride, width]);

#[cube]
fn prepare(
    first: &Array<Floats>,
    second: &Array<Floats>,
    floats: &mut Array<Floats>,
    halves: &mut Array<Halves>,
    magnitudes: &mut Array<f32>,
    first_start: usize,
    first_stride: usize,
    second_start: usize,
    second_stride: usize,
    width: usize,
    #[comptime] variant: Prepare,
) {
    let (row, step) = (CUBE_POS_X as usize, comptime!(variant.step));
    let (first_at, second_at) = (first_start + row * first_stride, second_start + row * second_stride);
    let quads = (width + PIECE - 1) / PIECE * (PIECE / 4);
    let mut shared = SharedMemory::<u32>::new(reduce::SHARED_WORDS);
    let mut factor = 1.0f32;
    if comptime!(step == Step::Normalize) {
        factor = norm_factor(first, first_at, second, width, &mut shared);
    }
    if comptime!(variant.halves) {
        let mut largest = 0u32;
        for quad in range_stepped(UNIT_POS as usize, quads, THREADS) {
            let values = combine(first, first_at, second, second_at, quad, width, step) * Floats::new(factor);
            let bits = Quad::reinterpret(values) & Quad::new(0x7F80_0000u32);
            largest = max(largest, bits[0].max(bits[1]).max(bits[2].max(bits[3])));
        }
        // The largest value comes to between 2^14 and 2^15.
        let exponent = (reduce::largest(largest, &mut shared) >> 23).clamp(64u32, 254u32) - 14;
        factor *= f32::reinterpret((254u32 - exponent) << 23);
        if UNIT_POS == 0 {
            magnitudes[row] = f32::reinterpret(exponent << 23);
        }
    }
    for quad in range_stepped(UNIT_POS as usize, quads, THREADS) {
        let values = combine(first, first_at, second, second_at, quad, width, step) * Floats::new(factor);
        if comptime!(variant.halves) {
            halves[row * quads + quad] = Halves::cast_from(values);
        } else {
            floats[row * quads + quad] = values;
        }
    }
}

#[cube]
fn combine(
    first: &Array<Floats>,
    first_at: usize,
    second: &Array<Floats>,
    second_at: usize,
    quad: usize,
    width: usize,
    #[comptime] step: Step,
) -> Floats {
    let mut values = padded(first, first_at, quad, width);
    if comptime!(matches!(step, Step::Silu | Step::GeluTanh)) {
        // Both activations are `x * sigmoid(y)`.
        let mut exponent = values;
        if comptime!(step == Step::GeluTanh) {
            exponent = values * fma(values * values, Floats::new(0.071_354_82f32), Floats::new(1.595_769f32));
        }
        values /= Floats::new(1.0f32) + (Floats::new(0.0f32) - exponent).min(Floats::new(80.0f32)).exp();
    }
    if comptime!(step != Step::Copy) {
        values *= padded(second, second_at, quad, width);
    }
    values
}

/// Four values of the row at `at`, with zeros past its end.
#[cube]
fn padded(rows: &Array<Floats>, at: usize, quad: usize, width: usize) -> Floats {
    let mut values = Floats::new(0.0f32);
    if quad * 4 < width {
        let read = rows[at / 4 + quad];
        #[unroll]
        for lane in 0..4usize {
            values[lane] = select(quad * 4 + lane < width, read[lane], 0.0f32);
        }
    }
    values
}

#[cube]
fn squares(rows: &Array<Floats>, at: usize, width: usize, shared: &mut SharedMemory<u32>) -> f32 {
    let mut sum = 0.0f32;
    for quad in range_stepped(UNIT_POS as usize, (width + 3) / 4, THREADS) {
        let values = padded(rows, at, quad, width);
        sum = add_products(sum, values, values);
    }
    reduce::sum(sum, shared)
}

#[cube]
fn norm_factor(
    rows: &Array<Floats>,
    at: usize,
    norm: &Array<Floats>,
    width: usize,
    shared: &mut SharedMemory<u32>,
) -> f32 {
    let eps = norm[(width + 3) / 4][0];
    let sum = squares(rows, at, width, shared);
    let factor = u32::reinterpret(1.0f32 / (sum / f32::cast_from(width) + eps).sqrt());
    // An overflow must show as NaN, and not as a row of zeros.
    f32::reinterpret(select(u32::reinterpret(sum) >= 0x7F80_0000u32, 0x7FC0_0000u32, factor))
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct AddNormed;

kernel!(AddNormed, add_normed, reads [rows, norm], writes [sums], numbers [start, stride, sums_start, sums_stride, width]);

#[cube]
fn add_normed(
    rows: &Array<Floats>,
    norm: &Array<Floats>,
    sums: &mut Array<Floats>,
    start: usize,
    stride: usize,
    sums_start: usize,
    sums_stride: usize,
    width: usize,
    #[comptime] _variant: AddNormed,
) {
    let row = CUBE_POS_X as usize;
    let (at, sums_at) = (start + row * stride, (sums_start + row * sums_stride) / 4);
    let mut shared = SharedMemory::<u32>::new(reduce::SHARED_WORDS);
    let factor = Floats::new(norm_factor(rows, at, norm, width, &mut shared));
    for quad in range_stepped(UNIT_POS as usize, (width + 3) / 4, THREADS) {
        sums[sums_at + quad] = fma(padded(rows, at, quad, width) * norm[quad], factor, sums[sums_at + quad]);
    }
}

/// Each row's sum of squares.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Squares;

kernel!(Squares, row_squares, reads[rows], writes[out], numbers[start, stride, width]);

#[cube]
fn row_squares(
    rows: &Array<Floats>,
    out: &mut Array<f32>,
    start: usize,
    stride: usize,
    width: usize,
    #[comptime] _variant: Squares,
) {
    let mut shared = SharedMemory::<u32>::new(reduce::SHARED_WORDS);
    let sum = squares(rows, start + CUBE_POS_X as usize * stride, width, &mut shared);
    if UNIT_POS == 0 {
        out[CUBE_POS_X as usize] = sum;
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Gather;

kernel!(Gather, gather, reads [rows, indices], writes [out], numbers [start, stride, out_start, out_stride, width]);

#[cube]
fn gather(
    rows: &Array<Floats>,
    indices: &Array<u32>,
    out: &mut Array<Floats>,
    start: usize,
    stride: usize,
    out_start: usize,
    out_stride: usize,
    width: usize,
    #[comptime] _variant: Gather,
) {
    let row = CUBE_POS_X as usize;
    let from = (start + indices[row] as usize * stride) / 4;
    for quad in range_stepped(UNIT_POS as usize, (width + 3) / 4, THREADS) {
        out[(out_start + row * out_stride) / 4 + quad] = rows[from + quad];
    }
}

/// Writes the rows whose tokens are in one part of the table.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Embed(pub Format);

kernel!(Embed, embed, reads [quads, words, tokens, drawn], writes [out],
    numbers [start, stride, pieces, span_shift, first_token, count, drawn_stride, scale]);

#[cube]
fn embed(
    quads: &Array<Quad>,
    words: &Array<u32>,
    tokens: &Array<u32>,
    drawn: &Array<u32>,
    out: &mut Array<Floats>,
    start: usize,
    stride: usize,
    pieces: usize,
    span_shift: usize,
    first_token: u32,
    count: u32,
    drawn_stride: usize,
    scale: u32,
    #[comptime] variant: Embed,
) {
    let (row, format) = (CUBE_POS_X as usize, comptime!(variant.0));
    let panels = Panels { start, stride, pieces, span_shift };
    let mut token = tokens[row];
    if token >= PENDING_TOKEN {
        token = drawn[(token - PENDING_TOKEN) as usize * drawn_stride];
    }
    if token >= first_token && token - first_token < count {
        let mut raw = widen::raw_piece(format);
        for piece in range_stepped(UNIT_POS as usize, pieces, THREADS) {
            widen::fetch(quads, words, &panels, (token - first_token) as usize, piece, &mut raw, format);
            #[unroll]
            for index in 0..PIECE / 4 {
                let values = widen::weights(&raw, index, format) * Floats::new(f32::reinterpret(scale));
                out[(row * pieces + piece) * (PIECE / 4) + index] = values;
            }
        }
    }
}
