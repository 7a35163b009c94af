//! The host's side of `experts.cu`: the same few launches however many experts there are.

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use tokenmill_backend::{
    Activation, AdaptedRows, Choice, DividedExperts, Experts, Input, Linear, Mlp, Norm, Router, Routing,
};
use tokenmill_common::or_unwind;

use crate::kernels::{Tile, int, records};
use crate::linear::{ProductArgs, layouts};
use crate::low_rank::{AdaptedLayers, Choices};
use crate::matrix::{Layout, Part, Weights};
use crate::memory::{Address, Buffer, Scratch};
use crate::rows::{Slots, source};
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

/// Each token's results, before they are weighed and summed.
pub struct Unmixed {
    args: MixArgs,
    tokens: usize,
}

/// A step's choices, grouped by expert.
struct Groups {
    first_expert: usize,
    experts: usize,
    choices: Choices,
    count: usize,
    slots: Slots,
    tile: Tile,
    args: ProductArgs,
}

records! {
    struct RouteArgs {
        logits: Address,
        bias: Address,
        scales: Address,
        chosen: Address,
        weights: Address,
        tokens: i32,
        experts: i32,
        per_token: i32,
        renormalizes: i32,
        groups: i32,
        kept_groups: i32,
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
        slots: i32,
        padding: i32,
    }

    struct HeadGroupArgs {
        row_slots: Address,
        slot_rows: Address,
        tiles: Address,
        tokens: i32,
        heads: i32,
        head_slots: i32,
        tile_rows: i32,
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
        own: layer.experts.iter().flat_map(Mlp::linears).collect(),
        has_gates: layer.experts[0].gate.is_some(),
        activation: layer.experts[0].activation,
        routing: &layer.routing,
    }
}

impl Cuda {
    pub(crate) fn experts_on_residual(
        &mut self,
        layer: &DividedExperts<Self>,
        rank: usize,
        norm: &Norm<Self>,
        residual: &mut Rows,
        out: Option<&mut Rows>,
        adapted: &AdaptedRows,
    ) {
        let results = self.run_experts(layer, rank, [Input::Normed(residual, norm); 2], adapted);
        let adds = out.is_none();
        self.mix_experts(results, out.unwrap_or(residual), adds);
    }

    /// Routes each token, and runs its experts.
    pub(crate) fn run_experts(
        &mut self,
        layer: &DividedExperts<Self>,
        rank: usize,
        [router_input, input]: [Input<Self>; 2],
        adapted: &AdaptedRows,
    ) -> Unmixed {
        let [mut logits, mut gate, mut up, mut down] = std::mem::take(&mut self.experts.rows);
        let &Rows { len: tokens, width, .. } = source(&input);
        let per_token = layer.routing.per_token;
        self.apply_layers(&router_input, &mut [layer.router.store_in(&mut logits)], adapted);
        let [chosen, weights] = self.route(&logits, layer.routing);

        let count = tokens * per_token;
        let results = down.reshape(&mut self.queue, count, width);
        if let Some(first) = layer.own.first() {
            let choices = Choices { experts: chosen, per_token, per_input: per_token };
            let mut groups = self.group(choices, count, layer.cuts[rank].start, logits.width, first.matrix.outputs);
            let parts = 1 + usize::from(layer.has_gates);
            let experts = layer.own.chunks_exact(parts + 1);
            let layers = Vec::from_iter(experts.clone().flat_map(|expert| &expert[..parts]).copied());
            let is_gated = layer.has_gates
                && adapted.groups().is_empty()
                && self.multiply_and_gate(&input, &layers, &groups, layer.activation, &mut up);
            if !is_gated {
                self.multiply_experts(&input, &layers, &groups, &mut [&mut gate, &mut up][2 - parts..], adapted);
            }

            groups.choices.per_input = 1;
            groups.slots.copies = 1;
            let layers = Vec::from_iter(experts.map(|expert| expert[parts]));
            let gate = if layer.has_gates { &gate } else { &up };
            let gated =
                if is_gated { Input::Plain(&up) } else { Input::Gated { gate, up: &up, activation: layer.activation } };
            self.multiply_experts(&gated, &layers, &groups, &mut [&mut down], adapted);
        }

        let mut args = MixArgs { results, weights, width, per_token: int(per_token), ..Default::default() };
        if layer.cuts.len() > 1 {
            // Sizes must not depend on the routing, so each rank sends a row for every choice.
            args.results = self.all_gather(results, 4 * count * width, layer.cuts.len());
            let first_rows =
                layer.cuts.iter().enumerate().flat_map(|(rank, cut)| cut.clone().map(move |_| int(rank * count)));
            args.first_rows = self.queue.stage(&Vec::from_iter(first_rows));
            args.chosen = chosen;
        }
        self.experts.rows = [logits, gate, up, down];
        Unmixed { args, tokens }
    }

    pub(crate) fn mix_experts(&mut self, Unmixed { mut args, tokens }: Unmixed, sums: &mut Rows, adds: bool) {
        args.adds = adds.into();
        args.sums = sums.reshape(&mut self.queue, tokens, args.width);
        self.queue.launch("mix_experts", [tokens, args.width.div_ceil(256), 1], args);
    }

    /// Returns each choice's expert and weight.
    fn route(&mut self, logits: &Rows, routing: &Routing) -> [Address; 2] {
        let Routing { per_token, groups: [groups, kept_groups], .. } = *routing;
        let experts = logits.width;
        assert!(per_token <= experts && experts <= MAX_EXPERTS, "the experts are enough, and not too many");
        assert!(experts.is_multiple_of(groups), "the groups have one size");
        let bytes = 4 * logits.len * per_token;
        let [chosen, weights] = self.experts.choices.each_mut().map(|scratch| self.queue.reserve(scratch, bytes));
        let args = RouteArgs {
            logits: logits.address(&mut self.queue),
            bias: self.queue.stage_optional(&routing.bias, experts),
            scales: self.queue.stage_optional(&routing.scales, experts),
            chosen,
            weights,
            tokens: int(logits.len),
            experts: int(experts),
            per_token: int(per_token),
            renormalizes: routing.renormalize.into(),
            groups: int(groups),
            kept_groups: int(kept_groups),
        };
        let kernel = if routing.sigmoid { "route_by_sigmoid" } else { "route_by_softmax" };
        self.queue.launch(kernel, [logits.len.div_ceil(4), 1, 1], args);
        [chosen, weights]
    }

    fn group(&mut self, choices: Choices, count: usize, first_expert: usize, experts: usize, outputs: usize) -> Groups {
        // Each expert in use may end with slots and a tile that are not full.
        let in_use = experts.min(count);
        let slots = (count + 7 * in_use).next_multiple_of(8);
        // Experts differ in their rows, and a second tile costs more than one that is partly empty.
        let tile = self.tile((count + (count - in_use) / 2).div_ceil(in_use.max(1)), &[outputs], in_use);
        let tile_rows = tile.rows;
        let tile_count = in_use + (count - in_use) / tile_rows;
        let [row_slots, slot_rows, tiles] = self.reserve_groups(count, slots, tile_count);
        let args = GroupArgs {
            chosen: choices.experts,
            row_slots,
            slot_rows,
            tiles,
            choices: int(count),
            experts: int(experts),
            tile_rows: int(tile_rows),
            tile_count: int(tile_count),
            slots: int(slots),
            padding: 0,
        };
        self.queue.launch("group_by_expert", [1, 1, 1], args);
        Groups {
            first_expert,
            experts,
            choices,
            count,
            slots: Slots { count: slots, of_rows: row_slots, rows: slot_rows, copies: choices.per_input },
            tile,
            args: ProductArgs { expert_tiles: args.tiles, row_tiles: args.tile_count, ..Default::default() },
        }
    }

    /// Applies a layer of its own to each head, as if it were an expert. Both sides have a row for each token and head.
    pub(crate) fn multiply_heads(&mut self, input: &Rows, layers: &[&Linear<Self>], out: &mut Rows) {
        let heads = layers.len();
        let tokens = input.len / heads;
        let head_slots = tokens.next_multiple_of(8);
        let tile = self.tile(tokens, &[layers[0].matrix.outputs], heads);
        let tile_rows = tile.rows;
        let tile_count = heads * tokens.div_ceil(tile_rows);
        let [row_slots, slot_rows, tiles] = self.reserve_groups(input.len, heads * head_slots, tile_count);
        let args = HeadGroupArgs {
            row_slots,
            slot_rows,
            tiles,
            tokens: int(tokens),
            heads: int(heads),
            head_slots: int(head_slots),
            tile_rows: int(tile_rows),
        };
        self.queue.launch("group_by_head", [tokens.div_ceil(128), heads, 1], args);
        let groups = Groups {
            first_expert: 0,
            experts: heads,
            choices: Choices::NONE,
            count: input.len,
            slots: Slots { count: heads * head_slots, of_rows: row_slots, rows: slot_rows, copies: 1 },
            tile,
            args: ProductArgs { expert_tiles: tiles, row_tiles: int(tile_count), ..Default::default() },
        };
        self.multiply_experts(&Input::Plain(input), layers, &groups, &mut [out], &AdaptedRows::default());
    }

    fn reserve_groups(&mut self, choices: usize, slots: usize, tile_count: usize) -> [Address; 3] {
        let bytes = [4 * choices, 4 * slots, 12 * tile_count];
        std::array::from_fn(|index| self.queue.reserve(&mut self.experts.groups[index], bytes[index]))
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
        let parts = Vec::from_iter(results.iter_mut().map(|rows| self.experts_part(layers, groups, rows)));
        let tables = self.tables(layers, groups, parts.len());
        for (layout, table) in &tables.by_layout {
            let args = ProductArgs { experts: self.queue.address(table), ..groups.args };
            self.multiply(input, groups.slots, *layout, groups.tile, &parts, args);
        }
        self.queue.hold(tables);
        let layers =
            AdaptedLayers { layers, first_expert: groups.first_expert, experts: groups.experts, parts: &parts };
        self.adapt(input, &layers, (groups.choices, groups.slots), adapted);
    }

    /// As [`Self::apply_gated`].
    fn multiply_and_gate(
        &mut self,
        input: &Input<Self>,
        layers: &[&Linear<Self>],
        groups: &Groups,
        activation: Activation,
        out: &mut Rows,
    ) -> bool {
        if !self.can_gate(groups.tile, activation) {
            return false;
        }
        let tables = self.tables(layers, groups, 2);
        let [(layout, table)] = &tables.by_layout[..] else { return false };
        let part = self.experts_part(layers, groups, out);
        let args = ProductArgs { experts: self.queue.address(table), ..groups.args };
        self.multiply_gated(input, groups.slots, *layout, activation, [part; 2], args);
        self.queue.hold(tables);
        true
    }

    fn experts_part(&mut self, layers: &[&Linear<Self>], groups: &Groups, results: &mut Rows) -> Part {
        let outputs = layers[0].matrix.outputs;
        let results = results.reshape(&mut self.queue, groups.count, outputs);
        Part { weights: Weights { outputs, ..Default::default() }, results, ..Default::default() }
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
        let per_token = routing.per_token;
        let [chosen, weights] = self.route(logits, routing);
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
