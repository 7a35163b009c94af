//! Which experts a model chooses. The engine does not report that, so this runs the blocks one by one.

use tokenmill_backend::{Backend, CacheFormat, Input, Step};
use tokenmill_cpu::{Cpu, Rows};
use tokenmill_engine::SharedModel;
use tokenmill_model::{Kind, MoeBlock};

/// By layer and then by token, in the order of the experts' ids.
pub fn chosen_experts(model: &SharedModel, tokens: &[u32]) -> Vec<Vec<Vec<usize>>> {
    let weights = model.layers().unwrap();
    let mut cpu: Cpu = model.backend();
    let layout = model.spec.cache_layout(tokens.len().next_multiple_of(16), CacheFormat::Native);
    let tables = Vec::from_iter((0..layout.groups.len() as u32).map(|block| vec![block]));
    let mut cache = cpu.new_cache(&layout, tables.len()).unwrap();
    let mut step = Step::default();
    step.push(tokens, 0, &tables);
    let plan = cpu.plan(&cache, &step);
    let ropes: Vec<_> = model.spec.rotations(model.stated_context).collect();
    let adapted = &step.adapted_rows();
    let [residual, rotations, q, k, v, out] = &mut <[Rows; 6]>::default();
    let table = weights.embedding.as_ref().unwrap_or(&weights.head.matrix);
    cpu.embed(table, tokens, model.spec.embedding_scale, residual);

    let mut layers = Vec::new();
    for block in &weights.blocks {
        let norm = block.input_norm.as_ref().unwrap();
        let input = Input::Normed(residual, norm);
        match (&block.kind, &block.output_norm) {
            (Kind::Attention(block), None) => {
                let [to_q, to_k, to_v] = [0, 1, 2].map(|part| &block.projections[part]);
                cpu.linear(input, &mut [to_q.store_in(q), to_k.store_in(k), to_v.store_in(v)], adapted);
                ropes[block.rope].write(&mut cpu, &step, rotations);
                cpu.attention(&block.attention, &plan, [q, k, v], rotations, &mut cache, out);
                cpu.linear(Input::Plain(out), &mut [block.output.add_to(residual)], adapted);
            }
            (Kind::Moe(MoeBlock { experts, shared: None, .. }), None) => {
                cpu.linear(input, &mut [experts.router.store_in(out)], adapted);
                let experts_of = |token| {
                    experts.routing.route(token, out.values(token)).iter().map(|choice| choice.expert).collect()
                };
                layers.push((0..tokens.len()).map(experts_of).collect());
                cpu.experts(experts, norm, residual, None, adapted);
            }
            _ => panic!("only attention and experts, without output norms, are run here"),
        }
    }
    layers
}
