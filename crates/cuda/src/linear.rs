//! The host's side of `product.cuh`: which tile a product takes, and its launch.

use tokenmill_backend::{Activation, AdaptedRows, Input, Linear, Output};

use crate::kernels::{Code, Kernel, Tile, int, records};
use crate::low_rank::{AdaptedLayers, Choices};
use crate::matrix::{Layout, LayoutRecord, MAX_PARTS, Part};
use crate::memory::Address;
use crate::rows::{Gating, Rows, Slots, source};
use crate::{Cuda, Settings};

records! {
    pub struct ProductArgs {
        pub parts: [Part; MAX_PARTS],
        pub experts: Address,
        pub expert_tiles: Address,
        pub slot_rows: Address,
        pub inputs: Address,
        pub input_scales: Address,
        pub layout: LayoutRecord,
        pub part_count: i32,
        pub rows: i32,
        pub slots: i32,
        pub row_tiles: i32,
        pub output_tiles: i32,
        pub padding: i32,
        pub gating: Gating,
    }
}

impl ProductArgs {
    fn jobs(&self) -> usize {
        self.row_tiles as usize * self.output_tiles as usize
    }
}

/// Each layout once.
pub fn layouts<'a>(layers: impl IntoIterator<Item = &'a Linear<Cuda>>) -> Vec<Layout> {
    let mut layouts = Vec::new();
    for layer in layers {
        if !layouts.contains(&layer.matrix.layout) {
            layouts.push(layer.matrix.layout);
        }
    }
    layouts
}

impl Cuda {
    pub(crate) fn apply_layers(&mut self, input: &Input<Self>, outputs: &mut [Output<Self>], adapted: &AdaptedRows) {
        let rows = source(input).len;
        for outputs in outputs.chunks_mut(MAX_PARTS) {
            let layers = Vec::from_iter(outputs.iter().map(|output| output.layer));
            let parts = Vec::from_iter(outputs.iter_mut().map(|output| self.part(output, rows)));
            for layout in layouts(layers.iter().copied()) {
                let own = parts.iter().zip(&layers).filter(|(_, layer)| layer.matrix.layout == layout);
                let own = Vec::from_iter(own.map(|(part, _)| *part));
                let tile = self.tile(rows, &Vec::from_iter(own.iter().map(|part| part.weights.outputs)), 1);
                let args =
                    ProductArgs { rows: int(rows), row_tiles: int(rows.div_ceil(tile.rows)), ..Default::default() };
                self.multiply(input, Slots::in_order(rows), layout, tile, &own, args);
            }
            let layers = AdaptedLayers { layers: &layers, first_expert: 0, experts: 1, parts: &parts };
            self.adapt(input, &layers, (Choices::NONE, Slots::in_order(rows)), adapted);
        }
    }

    /// Where the widest tile would serve, one launch gates its results, which halves what it stores and the next reads.
    pub(crate) fn apply_gated(
        &mut self,
        input: &Input<Self>,
        layers: [&Linear<Self>; 2],
        activation: Activation,
        out: &mut Rows,
    ) -> bool {
        let (rows, [gate, up]) = (source(input).len, layers.map(|layer| &layer.matrix));
        let tile = self.tile(rows, &[gate.outputs, up.outputs], 1);
        if !self.can_gate(tile, activation) || (gate.layout, gate.outputs) != (up.layout, up.outputs) {
            return false;
        }
        let parts = layers.map(|layer| self.part(&mut layer.store_in(out), rows));
        let args = ProductArgs { rows: int(rows), row_tiles: int(rows.div_ceil(tile.rows)), ..Default::default() };
        self.multiply_gated(input, Slots::in_order(rows), gate.layout, activation, parts, args);
        true
    }

    pub(crate) fn can_gate(&self, tile: Tile, activation: Activation) -> bool {
        matches!(activation, Activation::Silu | Activation::GeluTanh | Activation::ClampedSwiglu { .. })
            && tile == Tile::WIDEST
    }

    /// As [`Self::multiply`].
    pub(crate) fn multiply_gated(
        &mut self,
        input: &Input<Self>,
        slots: Slots,
        layout: Layout,
        activation: Activation,
        [gate, up]: [Part; 2],
        args: ProductArgs,
    ) {
        let output_tiles = int(gate.weights.outputs.div_ceil(Tile::GATED.outputs));
        let mut args = ProductArgs {
            part_count: 2,
            output_tiles,
            gating: Gating::new(activation, false),
            ..self.with_inputs(input, slots, layout, Tile::GATED, args)
        };
        args.parts[..2].copy_from_slice(&[gate, Part { first_tile: output_tiles, ..up }]);
        let blocks = self.settings.products.blocks(Tile::GATED, args.jobs(), self.settings.processors);
        self.queue.launch(Kernel::GatedProduct(self.code(layout)), [blocks, 1, 1], args);
    }

    fn with_inputs(
        &mut self,
        input: &Input<Self>,
        slots: Slots,
        layout: Layout,
        tile: Tile,
        args: ProductArgs,
    ) -> ProductArgs {
        assert_eq!(source(input).width, layout.inputs, "the input has the matrix's width");
        let [inputs, input_scales] =
            self.prepare(input, self.code(layout), slots, self.settings.products.is_narrow(tile));
        ProductArgs {
            inputs,
            input_scales,
            slot_rows: slots.rows,
            layout: layout.record(),
            slots: int(slots.count),
            ..args
        }
    }

    fn part(&mut self, Output { layer, rows, add }: &mut Output<Self>, len: usize) -> Part {
        let outputs = layer.matrix.outputs;
        let bias = layer.bias.as_ref().map(|bias| self.vector(bias, outputs)).unwrap_or_default();
        let queue = &mut self.queue;
        let results = if *add { rows.modify(queue, len, outputs) } else { rows.reshape(queue, len, outputs) };
        let weights = layer.matrix.weights(queue.address(&layer.matrix.buffer), bias);
        Part { weights, results, adds: (*add).into(), first_tile: 0 }
    }

    /// The kernel's code for weights of this layout.
    pub(crate) fn code(&self, layout: Layout) -> Code {
        if layout.code == Code::Fp8 && self.settings.fp8_activations { Code::Fp8Native } else { layout.code }
    }

    /// The tile that should be fastest for `groups` products of so many rows, each with matrices of these outputs.
    pub(crate) fn tile(&self, rows: usize, outputs: &[usize], groups: usize) -> Tile {
        let cycles = |(tile, cycles): &(Tile, usize)| {
            let output_tiles: usize = outputs.iter().map(|outputs| outputs.div_ceil(tile.outputs)).sum();
            (groups * rows.div_ceil(tile.rows) * output_tiles).div_ceil(self.settings.processors) * cycles
        };
        self.forced_tile
            .unwrap_or_else(|| self.settings.products.tiles().min_by_key(cycles).expect("there are tiles").0)
    }

    /// `args` says which rows each block takes, and this fills in the rest.
    pub(crate) fn multiply(
        &mut self,
        input: &Input<Self>,
        slots: Slots,
        layout: Layout,
        tile: Tile,
        parts: &[Part],
        args: ProductArgs,
    ) {
        let mut args = self.with_inputs(input, slots, layout, tile, args);
        args.part_count = int(parts.len());
        let mut output_tiles = 0;
        for (own, part) in args.parts.iter_mut().zip(parts) {
            *own = Part { first_tile: int(output_tiles), ..*part };
            output_tiles += part.weights.outputs.div_ceil(tile.outputs);
        }
        args.output_tiles = int(output_tiles);
        let Settings { products, processors, .. } = self.settings;
        let blocks = products.blocks(tile, args.jobs(), processors);
        self.queue.launch(Kernel::Product(products, self.code(layout), tile), [blocks, 1, 1], args);
    }
}
