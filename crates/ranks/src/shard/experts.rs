//! A mixture of experts, of which each rank has some. All ranks route every token, and add up every expert's output.

use tokenmill_backend::{AdaptedRows, Backend, Choice, DividedExperts, Experts, Input, Linear, Norm};

use super::cuts::part;
use super::exchange::grown;
use super::{Shard, whole};
use crate::Audience;

/// Whole rows, and the norm that they pass.
type Normed<'a, B> = (&'a <B as Backend>::Rows, Option<&'a Norm<B>>);

fn input_of<B: Backend>((rows, norm): Normed<B>) -> Input<B> {
    norm.map_or(Input::Plain(rows), |norm| Input::Normed(rows, norm))
}

impl<B: Backend> Shard<B> {
    pub(super) fn mix(
        &mut self,
        layer: &Experts<Self>,
        norm: &Norm<Self>,
        residual: &mut B::Rows,
        separate: Option<&mut B::Rows>,
        adapted: &AdaptedRows,
    ) {
        let share = self.share.clone();
        let norm = share.norm(norm);
        let own = |whole: &Linear<Self>| &share.part(&whole.matrix).linear;
        if let Some(collective) = self.inner.collective() {
            let ranks = self.exchange.group.size();
            let cuts = Vec::from_iter((0..ranks).map(|rank| part(layer.experts.len(), ranks, rank)));
            let experts = &layer.experts[cuts[self.exchange.group.rank()].clone()];
            let divided = DividedExperts {
                router: own(&layer.router),
                own: experts.iter().flat_map(|mlp| mlp.linears().map(own)).collect(),
                has_gates: layer.experts[0].gate.is_some(),
                cuts,
                activation: layer.experts[0].activation,
                routing: &layer.routing,
            };
            return collective.divided_experts(&divided, norm, residual, separate, adapted);
        }
        let choices = self.run_experts(layer, [(residual, Some(norm)); 2], adapted);
        let replaces = separate.is_some();
        self.sum_experts(layer, choices, separate.unwrap_or(residual), replaces);
    }

    pub(super) fn mix_routed(
        &mut self,
        layer: &Experts<Self>,
        inputs: [Input<Self>; 2],
        out: &mut B::Rows,
        adapted: &AdaptedRows,
    ) {
        let share = self.share.clone();
        let mut joined = std::mem::take(&mut self.scratch[4]);
        let [router_input, (rows, norm)] = inputs.map(|input| match input {
            Input::Plain(rows) => (rows, None),
            Input::Normed(rows, norm) => (rows, Some(share.norm(norm))),
            Input::Gated { .. } => unreachable!("experts read no gated rows"),
        });
        let rows = whole((&mut self.inner, &mut self.exchange, &mut self.host), rows, &mut joined);
        let choices = self.run_experts(layer, [(router_input.0.undivided(), router_input.1), (rows, norm)], adapted);
        self.scratch[4] = joined;
        self.sum_experts(layer, choices, out, true);
    }

    /// Routes every token, and readies the results of this rank's experts for the exchange. Returns all ranks' choices,
    /// by expert.
    fn run_experts(&mut self, layer: &Experts<Self>, inputs: [Normed<B>; 2], adapted: &AdaptedRows) -> Vec<Choice> {
        let Self { inner, share, exchange, scratch: [chosen, gate, up, out, _], .. } = self;
        let [router_input, (rows, norm)] = inputs;
        let own = |whole: &Linear<Self>| &share.part(&whole.matrix).linear;
        inner.linear(input_of(router_input), &mut [own(&layer.router).store_in(out)], adapted);
        let route = |(token, logits)| layer.routing.route(token, logits);
        let mut choices = match inner.router() {
            Some(router) => router.choose(out, &layer.routing),
            None => inner.read(out).into_iter().enumerate().flat_map(route).collect(),
        };
        choices.sort_by_key(|choice| choice.expert);

        let experts = part(layer.experts.len(), exchange.group.size(), exchange.group.rank());
        for run in choices.chunk_by(|a, b| a.expert == b.expert).filter(|run| experts.contains(&run[0].expert)) {
            let mlp = &layer.experts[run[0].expert];
            let tokens = Vec::from_iter(run.iter().map(|choice| choice.token));
            let adapted = adapted.gather(&tokens);
            inner.gather(rows, &tokens, chosen);
            let mut outputs = Vec::from_iter(mlp.gate.as_ref().map(|layer| own(layer).store_in(gate)));
            outputs.push(own(&mlp.up).store_in(up));
            inner.linear(input_of((chosen, norm)), &mut outputs, &adapted);
            let gated =
                Input::Gated { gate: if mlp.gate.is_some() { gate } else { up }, up, activation: mlp.activation };
            inner.linear(gated, &mut [own(&mlp.down).store_in(out)], &adapted);
            for row in inner.read(out) {
                exchange.mine.extend_from_slice(row);
            }
        }
        choices
    }

    /// Adds all ranks' weighted results to `total`, which with `replaces` starts as zeros.
    fn sum_experts(&mut self, layer: &Experts<Self>, choices: Vec<Choice>, total: &mut B::Rows, replaces: bool) {
        let Self { inner, exchange, host, scratch: [out, ..], .. } = self;
        let width = layer.experts[0].down.matrix.info.shape.0;
        if replaces {
            inner.write(&vec![0.0; choices.len() / layer.routing.per_token * width], width, total);
        }
        // Ranks have consecutive experts, so their outputs arrive in the order of `choices`.
        let ranks = exchange.group.size();
        let before = |expert| choices.partition_point(|choice| choice.expert < expert);
        let counts = (0..ranks)
            .map(|rank| part(layer.experts.len(), ranks, rank))
            .map(|own| before(own.end) - before(own.start));
        let outputs = exchange.concatenate(counts.map(|count| count * width), Audience::All);
        if inner.router().is_some() {
            let mut by_token = Vec::from_iter(choices.into_iter().zip(outputs.chunks_exact(width)));
            by_token.sort_by_key(|(choice, _)| choice.token);
            let (choices, outputs): (Vec<_>, Vec<_>) = by_token.into_iter().unzip();
            inner.write(&outputs.concat(), width, out);
            return inner.router().expect("it has one").mix(&choices, out, total);
        }
        let rows = inner.read(total);
        let sums = grown(host, rows.len() * width);
        for (sum, row) in sums.chunks_exact_mut(width).zip(rows) {
            sum.copy_from_slice(row);
        }
        add_weighted(&choices, outputs, width, sums);
        inner.write(sums, width, total);
    }
}

/// With one rounding for each term, as the CPU's own kernel has it.
#[allow(unsafe_code)]
fn add_weighted(choices: &[Choice], outputs: &[f32], width: usize, sums: &mut [f32]) {
    #[inline(always)]
    fn add(choices: &[Choice], outputs: &[f32], width: usize, sums: &mut [f32]) {
        for (choice, output) in choices.iter().zip(outputs.chunks_exact(width)) {
            for (sum, value) in sums[choice.token * width..][..width].iter_mut().zip(output) {
                *sum = value.mul_add(choice.weight, *sum);
            }
        }
    }

    #[cfg(target_arch = "x86_64")]
    if is_x86_feature_detected!("fma") {
        #[target_feature(enable = "fma")]
        fn add_fast(choices: &[Choice], outputs: &[f32], width: usize, sums: &mut [f32]) {
            add(choices, outputs, width, sums);
        }
        // SAFETY: the processor has the feature.
        return unsafe { add_fast(choices, outputs, width, sums) };
    }
    add(choices, outputs, width, sums);
}
