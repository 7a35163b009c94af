//! A mixture of experts, in the same few launches however many experts there are.

use tokenmill_backend::{AdaptedRows, Experts, Input, Norm};

use crate::kernels::THREADS;
use crate::kernels::experts::{Choose, MAX_EXPERTS, Mix, Route};
use crate::kernels::product::TILE_WORDS;
use crate::linear::{Routing, Stack};
use crate::{Gpu, Rows};

impl Gpu {
    pub(crate) fn run_experts(
        &mut self,
        layer: &Experts<Self>,
        norm: &Norm<Self>,
        sums: &mut Rows,
        adapted: &AdaptedRows,
    ) {
        let (queue, tokens, experts, per_token) = (self.queue.clone(), sums.len, layer.experts.len(), layer.per_token);
        assert!(per_token <= experts && experts <= MAX_EXPERTS, "a GPU takes up to {MAX_EXPERTS} experts");
        let (input, choices, mut logits) = (Input::Normed(sums, norm), tokens * per_token, Rows::default());
        self.apply_layers(Input::Normed(sums, norm), &mut [layer.router.store_in(&mut logits)], adapted);
        assert_eq!(logits.width, experts, "the router has an output for each expert");

        let (chosen, weights) = (queue.scratch(choices), queue.scratch(choices));
        let numbers = [logits.stride, tokens, experts, per_token, layer.renormalize.into()];
        queue.launch(Choose, [tokens.div_ceil(THREADS), 1, 1], &[logits.buffer(), &chosen, &weights], &numbers);
        let tiling = self.tiling(choices / experts);
        // Each expert in use may end with a tile that is not full.
        let tiles = choices.min(experts + choices / tiling.rows);
        let routes = queue.scratch(tiles * TILE_WORDS + choices);
        queue.launch(Route, [1, 1, 1], &[&chosen, &routes], &[choices, experts, tiling.rows, tiles]);
        let routing = Some(&Routing { per_token, chosen, routes, tiling, tiles });

        let layers = layer.experts.iter().flat_map(|mlp| [&mlp.gate, &mlp.up]).collect();
        let wide = self.results(&input, &Stack { layers, per_expert: 2, routing, share: per_token }, adapted, choices);
        let gated = Input::Gated { gate: &wide[0], up: &wide[1], activation: layer.experts[0].activation };
        let layers = layer.experts.iter().map(|mlp| &mlp.down).collect();
        let down = &self.results(&gated, &Stack { layers, per_expert: 1, routing, share: 1 }, adapted, choices)[0];
        let buffers = [down.buffer(), &weights, &sums.buffer_to_change((tokens, down.width))];
        let numbers = [down.stride, per_token, sums.start, sums.stride, sums.width];
        queue.launch(Mix, [tokens, sums.width.div_ceil(THREADS), 1], &buffers, &numbers);
    }
}
