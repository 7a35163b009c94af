//! A mixture of experts, in the same few launches however many experts there are.

use tokenmill_backend::{AdaptedRows, Choice, Experts, Input, Norm, Router};
use tokenmill_common::or_unwind;

use crate::kernels::THREADS;
use crate::kernels::experts::{Choose, MAX_EXPERTS, Mix, Route};
use crate::kernels::product::TILE_WORDS;
use crate::linear::{Routing, Stack};
use crate::queue::Buffer;
use crate::{Gpu, Rows};

impl Gpu {
    pub(crate) fn run_experts(
        &mut self,
        layer: &Experts<Self>,
        norm: &Norm<Self>,
        sums: &mut Rows,
        mut out: Option<&mut Rows>,
        adapted: &AdaptedRows,
    ) {
        let (queue, tokens, experts, per_token) =
            (self.queue.clone(), sums.len, layer.experts.len(), layer.routing.per_token);
        assert!(per_token <= experts && experts <= MAX_EXPERTS, "a GPU takes up to {MAX_EXPERTS} experts");
        let (input, choices, mut logits) = (Input::Normed(sums, norm), tokens * per_token, Rows::default());
        self.apply_layers(Input::Normed(sums, norm), &mut [layer.router.store_in(&mut logits)], adapted);
        assert_eq!(logits.width, experts, "the router has an output for each expert");

        let (chosen, weights) = self.choose_experts(&logits, per_token, layer.routing.renormalize);
        let tiling = self.tiling(choices / experts);
        // Each expert in use may end with a tile that is not full.
        let tiles = choices.min(experts + choices / tiling.rows);
        let routes = queue.scratch(tiles * TILE_WORDS + choices);
        queue.launch(Route, [1, 1, 1], &[&chosen, &routes], &[choices, experts, tiling.rows, tiles]);
        let routing = Some(&Routing { per_token, chosen, routes, tiling, tiles });

        let layers = layer.experts.iter().flat_map(|mlp| [mlp.gated()[0], &mlp.up]).collect();
        let wide = self.results(&input, &Stack { layers, per_expert: 2, routing, share: per_token }, adapted, choices);
        let gated = Input::Gated { gate: &wide[0], up: &wide[1], activation: layer.experts[0].activation };
        let layers = layer.experts.iter().map(|mlp| &mlp.down).collect();
        let down = &self.results(&gated, &Stack { layers, per_expert: 1, routing, share: 1 }, adapted, choices)[0];
        if let Some(out) = &mut out {
            self.write_rows(&vec![0.0; tokens * sums.width], sums.width, out);
        }
        self.add_weighted(down, &weights, per_token, out.unwrap_or(sums));
    }

    /// The expert and the weight of each choice.
    fn choose_experts(&self, logits: &Rows, per_token: usize, renormalize: bool) -> (Buffer, Buffer) {
        assert!(logits.start == 0 && per_token <= logits.width, "logits begin their buffer, and are enough");
        let (queue, choices) = (&self.queue, logits.len * per_token);
        let (chosen, weights) = (queue.scratch(choices), queue.scratch(choices));
        let numbers = [logits.stride, logits.len, logits.width, per_token, renormalize.into()];
        queue.launch(Choose, [logits.len.div_ceil(THREADS), 1, 1], &[logits.buffer(), &chosen, &weights], &numbers);
        (chosen, weights)
    }

    fn add_weighted(&self, results: &Rows, weights: &Buffer, per_token: usize, sums: &mut Rows) {
        assert_eq!((results.start, results.len), (0, sums.len * per_token), "each choice has a result");
        let buffers = [results.buffer(), weights, &sums.buffer_to_change((sums.len, results.width))];
        let numbers = [results.stride, per_token, sums.start, sums.stride, sums.width];
        self.queue.launch(Mix, [sums.len, sums.width.div_ceil(THREADS), 1], &buffers, &numbers);
    }
}

impl Router<Rows> for Gpu {
    fn choose(&mut self, logits: &Rows, routing: &tokenmill_backend::Routing) -> Vec<Choice> {
        let tokenmill_backend::Routing { per_token, renormalize, .. } = *routing;
        let downloads = <[_; 2]>::from(self.choose_experts(logits, per_token, renormalize));
        let downloads = downloads.map(|buffer| self.queue.start_read(&buffer));
        let [chosen, weights] = downloads.map(|download| or_unwind(self.queue.finish_read(download)));
        let choice = |at: usize| Choice {
            expert: chosen[at] as usize,
            token: at / per_token,
            weight: f32::from_bits(weights[at]),
        };
        (0..logits.len * per_token).map(choice).collect()
    }

    fn mix(&mut self, choices: &[Choice], results: &Rows, sums: &mut Rows) {
        assert_eq!(choices.len(), results.len, "each result has a weight");
        let weights = self.queue.upload(choices.iter().map(|choice| choice.weight.to_bits()).collect());
        self.add_weighted(results, &weights, choices.len() / sums.len, sums);
    }
}
