//! Mixture of experts: rows are grouped by expert, and all experts share each parallel region.

use tokenmill_backend::{AdaptedRows, Choice, Experts, Input, Linear, Mlp};

use crate::matrix::{Job, Order};
use crate::memory::Line;
use crate::rows::{Rows, add_scaled, padded_lines};
use crate::simd::with_simd;
use crate::{Backend, Cpu, Machine};

/// The results of a step's experts, before they are weighed and summed.
#[derive(Default)]
pub struct Scratch {
    logits: Rows,
    gate: Rows,
    up: Rows,
    down: Rows,
    by_token: Vec<Choice>,
    /// Each choice's row among those of all experts.
    places: Vec<usize>,
}

/// One job for each expert in use. `choices` are sorted by expert, and `out` gets a row for each. The input has a
/// row for each too, or with `shares_row` one for all.
fn jobs<'a>(
    layer: &'a Experts<Cpu>,
    (choices, shares_row): (&[Choice], bool),
    projection: fn(&Mlp<Cpu>) -> &Linear<Cpu>,
    out: &'a mut Rows,
) -> Vec<Job<'a>> {
    let width = projection(&layer.experts[0]).matrix.outputs();
    let mut lines = out.reshape(choices.len(), width);
    let mut row = 0;
    let jobs = choices.chunk_by(|a, b| a.expert == b.expert).map(|run| {
        let out = lines.split_off_mut(..run.len() * padded_lines(width)).expect("there is a row for each choice");
        let first = if shares_row { 0 } else { row };
        row += run.len();
        Job::new(projection(&layer.experts[run[0].expert]), first..first + run.len(), out, false)
    });
    jobs.collect()
}

impl Scratch {
    /// Routes each token, and runs its experts.
    pub fn run(&mut self, cpu: &mut Cpu, layer: &Experts<Cpu>, inputs: [Input<Cpu>; 2], adapted: &AdaptedRows) {
        let Self { logits, gate, up, down, by_token, places } = self;
        let [router_input, input] = inputs;
        cpu.linear(router_input, &mut [layer.router.store_in(logits)], adapted);
        by_token.clear();
        by_token.extend((0..logits.len()).flat_map(|token| layer.routing.route(token, logits.values(token))));
        let mut order = Vec::from_iter(0..by_token.len());
        order.sort_by_key(|&choice| by_token[choice].expert);
        let by_expert = Vec::from_iter(order.iter().map(|&choice| by_token[choice]));
        places.resize(order.len(), 0);
        for (place, &choice) in order.iter().enumerate() {
            places[choice] = place;
        }
        let gathered = adapted.gather(&Vec::from_iter(by_expert.iter().map(|choice| choice.token)));

        let Cpu { machine, precision, operands, .. } = cpu;
        let has_gate = layer.experts[0].gate.is_some();
        // A lone token's row needs no copy for each expert.
        let shares_row = logits.len() == 1;
        let (places, adapted) = if shares_row { (None, adapted) } else { (Some(&places[..]), &gathered) };
        let choices = (&by_expert[..], shares_row);
        let mut first = if has_gate { jobs(layer, choices, |mlp| mlp.gated()[0], gate) } else { Vec::new() };
        first.extend(jobs(layer, choices, |mlp| &mlp.up, up));
        let second = jobs(layer, (&by_expert, false), |mlp| &mlp.down, down);
        operands.apply((input, places), (&first, Order::Routed { next: &second }), adapted, (*precision, machine));
        let gated =
            Input::Gated { gate: if has_gate { gate } else { up }, up, activation: layer.experts[0].activation };
        operands.apply((gated, None), (&second, Order::Routed { next: &[] }), &gathered, (*precision, machine));
    }

    /// Adds each token's weighted results to its row of `sums`, which with `replaces` start as zeros.
    pub fn sum(&self, sums: &mut Rows, replaces: bool, machine: &Machine) {
        let Self { logits, down, by_token, places, .. } = self;
        if replaces {
            sums.clear(logits.len(), down.width());
        }
        let per_token = by_token.len() / logits.len().max(1);
        machine.update_rows(sums, per_token, &|token, sum: &mut [Line]| {
            for choice in token * per_token..(token + 1) * per_token {
                with_simd!(machine.isa, S => add_scaled::<S>(down.row(places[choice]), by_token[choice].weight, sum));
            }
        });
    }
}
