//! Routing, which never leaves the device. A token's `j`-th expert, by id, is its *choice* `token * per_token + j`.

use cubecl::prelude::*;

use super::product::TILE_WORDS;
use super::{THREADS, kernel, order_of, value_of};

pub const MAX_EXPERTS: usize = 4096;

/// A thread for each token. The lower id wins a tie.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Choose;

kernel!(Choose, choose_experts, reads [logits], writes [chosen, weights],
    numbers [stride, tokens, experts, per_token, renormalizes]);

#[cube]
fn choose_experts(
    logits: &Array<f32>,
    chosen: &mut Array<u32>,
    weights: &mut Array<f32>,
    stride: usize,
    tokens: usize,
    experts: usize,
    per_token: usize,
    renormalizes: usize,
    #[comptime] _variant: Choose,
) {
    let token = CUBE_POS_X as usize * THREADS + UNIT_POS as usize;
    if token < tokens {
        // Orders rank NaNs too, so exactly `per_token` are chosen whatever the logits are.
        let at = token * stride;
        let mut largest = 0u32;
        let mut last_order = 0u32;
        let mut last = 0usize;
        for round in 0..per_token {
            let mut best_order = 0u32;
            let mut best = 0usize;
            for back in 0..experts {
                let expert = experts - 1 - back;
                let order = order_of(logits[at + expert]);
                let is_left = round == 0 || order < last_order || (order == last_order && expert > last);
                if is_left && order >= best_order {
                    best_order = order;
                    best = expert;
                }
            }
            last_order = best_order;
            last = best;
            largest = max(largest, best_order);
        }

        let mut choice = token * per_token;
        let mut total = 0.0f32;
        for expert in 0..experts {
            let (order, weight) = (order_of(logits[at + expert]), (logits[at + expert] - value_of(largest)).exp());
            let is_chosen = order > last_order || (order == last_order && expert <= last);
            if is_chosen {
                chosen[choice] = expert as u32;
                weights[choice] = weight;
                choice += 1;
            }
            if is_chosen || renormalizes == 0 {
                total += weight;
            }
        }
        for own in token * per_token..choice {
            weights[own] /= total;
        }
    }
}

/// One cube, which writes the `routes` of a product: `tiles` tiles, and then the choices by expert.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Route;

kernel!(Route, route, reads [chosen], writes [routes], numbers [choices, experts, tile_rows, tiles]);

#[cube]
fn route(
    chosen: &Array<u32>,
    routes: &mut Array<u32>,
    choices: usize,
    experts: usize,
    tile_rows: usize,
    tiles: usize,
    #[comptime] _variant: Route,
) {
    let thread = UNIT_POS as usize;
    let mut counts = SharedMemory::<usize>::new(MAX_EXPERTS);
    for expert in range_stepped(thread, experts, THREADS) {
        let mut count = 0usize;
        for choice in 0..choices {
            count += select(chosen[choice] as usize == expert, 1usize, 0usize);
        }
        counts[expert] = count;
    }
    sync_cube();
    for expert in range_stepped(thread, experts, THREADS) {
        let mut place = 0usize;
        let mut tile = 0usize;
        for earlier in 0..expert {
            place += counts[earlier];
            tile += (counts[earlier] + tile_rows - 1) / tile_rows;
        }
        for done in range_stepped(0usize, counts[expert], tile_rows) {
            routes[tile * TILE_WORDS] = expert as u32;
            routes[tile * TILE_WORDS + 1] = (place + done) as u32;
            routes[tile * TILE_WORDS + 2] = (counts[expert] - done).min(tile_rows) as u32;
            tile += 1;
        }
        if expert + 1 == experts {
            for unused in tile * TILE_WORDS..tiles * TILE_WORDS {
                routes[unused] = 0u32;
            }
        }
        for choice in 0..choices {
            if chosen[choice] as usize == expert {
                routes[tiles * TILE_WORDS + place] = choice as u32;
                place += 1;
            }
        }
    }
}

/// Adds each token's weighted results to its row. A cube's `x` is the token.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Mix;

kernel!(Mix, mix_experts, reads [results, weights], writes [sums],
    numbers [stride, per_token, sums_start, sums_stride, width]);

#[cube]
fn mix_experts(
    results: &Array<f32>,
    weights: &Array<f32>,
    sums: &mut Array<f32>,
    stride: usize,
    per_token: usize,
    sums_start: usize,
    sums_stride: usize,
    width: usize,
    #[comptime] _variant: Mix,
) {
    let (token, column) = (CUBE_POS_X as usize, CUBE_POS_Y as usize * THREADS + UNIT_POS as usize);
    if column < width {
        let at = sums_start + token * sums_stride + column;
        let mut sum = sums[at];
        for choice in token * per_token..(token + 1) * per_token {
            sum = fma(results[choice * stride + column], weights[choice], sum);
        }
        sums[at] = sum;
    }
}
