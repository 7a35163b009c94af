//! The host's side of `experts.cu`: the same few launches however many experts there are.

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use tokenmill_backend::{AdaptedRows, Choice, DividedExperts, Experts, Input, Linear, Norm, Router, Routing};
use tokenmill_common::or_unwind;

use crate::kernels::{Code, Tile, int, records};
use crate::linear::{ProductArgs, layouts};
use crate::low_rank::{AdaptedLayers, Choices};
use crate::matrix::{Layout, Part, Weights};
use crate::memory::{Address, Buffer, Scratch};
use crate::rows::Slots;
use crate::{Cuda, Rows};

pub const MAX_EXPERTS: usize = 1024;

#[derive(Default)]
pub struct Buffers {
    /// Each choice's expert and weight.
    choices: [Scratch; 2],
    /// Each choice's slot, each slot's choice, and the tiles.
    groups: [Scratch; 3],
    /// Logits, gates, up projections and results.
    rows: [Rows; 4],
    /// By the buffer of a product's first matrix, which the entry keeps alive.
    tables: HashMap<usize, Arc<Tables>>,
    /// The context's count when the tables were made.
    evictions: u64,
}

/// Where the weights of one product's experts are, for each layout among them.
struct Tables {
    by_layout: Vec<(Layout, Arc<Buffer>)>,
    _weights: Vec<Arc<Buffer>>,
}

/// A step's choices, grouped by expert.
struct Groups {
    first_expert: usize,
    experts: usize,
    choices: Choices,
    count: usize,
    slots: Slots,
    tile_rows: usize,
    args: ProductArgs,
}

records! {
    struct RouteArgs {
        logits: Address,
        chosen: Address,
        weights: Address,
        tokens: i32,
        experts: i32,
        per_token: i32,
        renormalizes: i32,
    }

    struct GroupArgs {
        chosen: Address,
        row_slots: Address,
        slot_rows: Address,
        tiles: Address,
        choices: i32,
        experts: i32,
        tile_rows: i32,
        tile_count: i32,
    }

    struct MixArgs {
        results: Address,
        weights: Address,
        sums: Address,
        chosen: Address,
        first_rows: Address,
        width: usize,
        per_token: i32,
        adds: i32,
    }
}

/// As the part of a single rank.
pub fn undivided(layer: &Experts<Cuda>) -> DividedExperts<'_, Cuda> {
    DividedExperts {
        router: &layer.router,
        cuts: std::iter::once(0..layer.experts.len()).collect(),
        own: layer.experts.iter().map(|mlp| mlp.gated()).collect(),
        activation: layer.experts[0].activation,
        routing: &layer.routing,
    }
}

impl Cuda {
    pub(crate) fn run_experts(
        &mut self,
        layer: &DividedExperts<Self>,
        rank: usize,
        norm: &Norm<Self>,
        residual: &mut Rows,
        out: Option<&mut Rows>,
        adapted: &AdaptedRows,
    ) {
        let [mut logits, mut gate, mut up, mut down] = std::mem::take(&mut self.experts.rows);
        let &mut Rows { len: tokens, width, .. } = residual;
        let normed = Input::Normed(residual, norm);
        self.apply_layers(&normed, &mut [layer.router.store_in(&mut logits)], adapted);
        let [chosen, weights] = self.route(&logits, layer.routing.per_token, layer.routing.renormalize);

        let count = tokens * layer.routing.per_token;
        let results = down.reshape(&mut self.queue, count, width);
        if let Some([first_gate, ..]) = layer.own.first() {
            let choices =
                Choices { experts: chosen, per_token: layer.routing.per_token, per_input: layer.routing.per_token };
            let mut groups =
                self.group(choices, count, layer.cuts[rank].start, logits.width, first_gate.matrix.outputs);
            let layers = Vec::from_iter(layer.own.iter().flat_map(|&[gate, up, _]| [gate, up]));
            self.multiply_experts(&normed, &layers, &groups, &mut [&mut gate, &mut up], adapted);

            groups.choices.per_input = 1;
            groups.slots.copies = 1;
            let layers = Vec::from_iter(layer.own.iter().map(|&[.., down]| down));
            let gated = Input::Gated { gate: &gate, up: &up, activation: layer.activation };
            self.multiply_experts(&gated, &layers, &groups, &mut [&mut down], adapted);
        }

        let mut args =
            MixArgs { results, weights, width, per_token: int(layer.routing.per_token), ..Default::default() };
        if layer.cuts.len() > 1 {
            // Sizes must not depend on the routing, so each rank sends a row for every choice.
            args.results = self.all_gather(results, 4 * count * width, layer.cuts.len());
            let first_rows =
                layer.cuts.iter().enumerate().flat_map(|(rank, cut)| cut.clone().map(move |_| int(rank * count)));
            args.first_rows = self.queue.stage(&Vec::from_iter(first_rows));
            args.chosen = chosen;
        }
        args.adds = out.is_none().into();
        args.sums = out.unwrap_or(residual).reshape(&mut self.queue, tokens, width);
        self.queue.launch("mix_experts", [tokens, width.div_ceil(256), 1], args);
        self.experts.rows = [logits, gate, up, down];
    }

    /// Returns each choice's expert and weight.
    fn route(&mut self, logits: &Rows, per_token: usize, renormalize: bool) -> [Address; 2] {
        assert!(per_token <= logits.width && logits.width <= MAX_EXPERTS, "the experts are enough, and not too many");
        let bytes = 4 * logits.len * per_token;
        let [chosen, weights] = self.experts.choices.each_mut().map(|scratch| self.queue.reserve(scratch, bytes));
        let args = RouteArgs {
            logits: logits.address(&mut self.queue),
            chosen,
            weights,
            tokens: int(logits.len),
            experts: int(logits.width),
            per_token: int(per_token),
            renormalizes: renormalize.into(),
        };
        self.queue.launch("route", [logits.len.div_ceil(4), 1, 1], args);
        [chosen, weights]
    }

    fn group(&mut self, choices: Choices, count: usize, first_expert: usize, experts: usize, outputs: usize) -> Groups {
        // Each expert in use may end with slots and a tile that are not full.
        let in_use = experts.min(count);
        let slots = (count + 7 * in_use).next_multiple_of(8);
        let tile_rows = self.tile(Code::F16, count.div_ceil(experts), in_use * outputs).rows;
        let tile_count = in_use + (count - in_use) / tile_rows;
        let [row_slots, slot_rows, tiles] = &mut self.experts.groups;
        let args = GroupArgs {
            chosen: choices.experts,
            row_slots: self.queue.reserve(row_slots, 4 * count),
            slot_rows: self.queue.reserve(slot_rows, 4 * slots),
            tiles: self.queue.reserve(tiles, 12 * tile_count),
            choices: int(count),
            experts: int(experts),
            tile_rows: int(tile_rows),
            tile_count: int(tile_count),
        };
        self.queue.launch("group_by_expert", [1, 1, 1], args);
        Groups {
            first_expert,
            experts,
            choices,
            count,
            slots: Slots { count: slots, of_rows: args.row_slots, copies: choices.per_input },
            tile_rows,
            args: ProductArgs {
                expert_tiles: args.tiles,
                slot_rows: args.slot_rows,
                row_tiles: args.tile_count,
                ..Default::default()
            },
        }
    }

    /// `layers` are by expert and then by part. Each of `results` is one part's, with a row for each choice.
    fn multiply_experts(
        &mut self,
        input: &Input<Self>,
        layers: &[&Linear<Self>],
        groups: &Groups,
        results: &mut [&mut Rows],
        adapted: &AdaptedRows,
    ) {
        let outputs = layers[0].matrix.outputs;
        let parts = Vec::from_iter(results.iter_mut().map(|rows| Part {
            weights: Weights { outputs, ..Default::default() },
            results: rows.reshape(&mut self.queue, groups.count, outputs),
            ..Default::default()
        }));
        let tables = self.tables(layers, groups, parts.len());
        for (layout, table) in &tables.by_layout {
            let tiles = self.settings.products.tiles(self.code(*layout));
            let tile: Tile =
                tiles.into_iter().find(|tile| tile.rows == groups.tile_rows).expect("codes share their heights");
            let args = ProductArgs { experts: self.queue.address(table), ..groups.args };
            self.multiply(input, groups.slots, *layout, tile, &parts, args);
        }
        self.queue.hold(tables);
        let layers =
            AdaptedLayers { layers, first_expert: groups.first_expert, experts: groups.experts, parts: &parts };
        self.adapt(input, &layers, groups.choices, adapted);
    }

    fn tables(&mut self, layers: &[&Linear<Self>], groups: &Groups, parts: usize) -> Arc<Tables> {
        let context = self.queue.context;
        let evictions = context.evictions.load(Relaxed);
        if std::mem::replace(&mut self.experts.evictions, evictions) != evictions {
            self.experts.tables.clear();
        }
        let make = || {
            let mut weights = Vec::new();
            let mut address = |buffer: &Arc<Buffer>| {
                weights.push(buffer.clone());
                or_unwind(buffer.address())
            };
            let mut by_layout = Vec::new();
            for layout in layouts(layers.iter().copied()) {
                let mut table = vec![Weights::default(); groups.experts * parts];
                for (entry, layer) in table[groups.first_expert * parts..].iter_mut().zip(layers) {
                    assert_eq!(layer.matrix.outputs, layers[0].matrix.outputs, "experts have one width");
                    if layer.matrix.layout == layout {
                        let bias = layer.bias.as_ref().map(|bias| address(&bias.0)).unwrap_or_default();
                        *entry = layer.matrix.weights(address(&layer.matrix.buffer), bias);
                    }
                }
                let buffer = or_unwind(Buffer::new(context, size_of_val(&table[..])));
                or_unwind(buffer.write(0, &table));
                by_layout.push((layout, buffer));
            }
            Arc::new(Tables { by_layout, _weights: weights })
        };
        self.experts.tables.entry(Arc::as_ptr(&layers[0].matrix.buffer).addr()).or_insert_with(make).clone()
    }
}

impl Router<Rows> for Cuda {
    fn choose(&mut self, logits: &Rows, routing: &Routing) -> Vec<Choice> {
        let Routing { per_token, renormalize, .. } = *routing;
        let [chosen, weights] = self.route(logits, per_token, renormalize);
        let count = logits.len * per_token;
        let chosen = self.download::<u32>(chosen, count);
        let weights = self.download::<f32>(weights, count);
        (0..count)
            .map(|at| Choice { expert: chosen[at] as usize, token: at / per_token, weight: weights[at] })
            .collect()
    }

    fn mix(&mut self, choices: &[Choice], results: &Rows, sums: &mut Rows) {
        assert_eq!(choices.len(), results.len, "each result has a weight");
        let tokens = sums.len;
        let args = MixArgs {
            results: results.address(&mut self.queue),
            weights: self.queue.stage(&Vec::from_iter(choices.iter().map(|choice| choice.weight))),
            sums: sums.modify(&mut self.queue, tokens, results.width),
            width: results.width,
            per_token: int(choices.len() / tokens),
            adds: 1,
            ..Default::default()
        };
        self.queue.launch("mix_experts", [tokens, results.width.div_ceil(256), 1], args);
    }
}
