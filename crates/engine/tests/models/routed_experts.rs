//! The experts that each token was routed to.

use std::collections::BTreeMap;

use tokenmill_engine::{Engine, EngineOptions, Precision, Request, RoutedExperts, SamplingParams};

use crate::support::{Fixture, NGRAM, always, generate, options, read_json, sampling, tests_folder, verdicts, watch};

fn with_experts(params: SamplingParams) -> SamplingParams {
    SamplingParams { routed_experts: Some(0), ..params }
}

fn experts_of(engine: &Engine, tokens: &[u32]) -> RoutedExperts {
    generate(engine, tokens, with_experts(sampling(0, 1))).samples.remove(0).report.routed_experts.unwrap()
}

/// By layer and then by token, in the order of the experts' ids.
pub fn chosen_experts(engine: &Engine, tokens: &[u32]) -> Vec<Vec<Vec<usize>>> {
    let RoutedExperts { shape, ids } = experts_of(engine, tokens);
    let sorted = |ids: &[u16]| {
        let mut ids = Vec::from_iter(ids.iter().map(|&id| usize::from(id)));
        ids.sort_unstable();
        ids
    };
    let of_layer = |layer| ids.chunks(shape.per_token).skip(layer).step_by(shape.layers).map(sorted).collect();
    (0..shape.layers).map(of_layer).collect()
}

#[test]
fn they_are_those_of_transformers_and_a_dense_layer_has_zeros() {
    type Layers = BTreeMap<usize, Vec<Vec<usize>>>;
    let recorded: BTreeMap<String, Layers> = read_json(&tests_folder().join("references/experts.json"));
    assert!(recorded.len() == 6 && recorded.values().all(|layers| !layers.is_empty()));
    for (name, expected) in recorded {
        let fixture = Fixture::named(&name);
        let engine = fixture.start(&EngineOptions { precision: Precision::F32, ..options() });
        for (layer, found) in chosen_experts(&engine, &fixture.prompt[..24]).iter().enumerate() {
            let zeros = vec![vec![0; found[0].len()]; 24];
            assert_eq!(found, expected.get(&layer).unwrap_or(&zeros), "{name}, layer {layer}");
        }
    }
}

#[test]
fn they_depend_on_no_chunk_cache_preemption_or_draft_and_change_no_token() {
    for fixture in ["deepseek-v3", "gemma4-moe", "qwen3.5-moe"].map(Fixture::named) {
        let params = |seed| SamplingParams { n: 2, allowed_token_ids: Some(vec![3, 4]), ..sampling(seed, 50) };
        let requests = || {
            (0..4).map(|seed| Request::new(fixture.prompt[..60 + 9 * seed].into(), with_experts(params(seed as i64))))
        };
        let plain = fixture.start(&EngineOptions { prefix_caching: false, ..options() });
        let right = plain.generate(requests().collect()).unwrap();
        assert_eq!(generate(&plain, &fixture.prompt[..60], params(0)).samples[1].tokens, right[0].samples[1].tokens);
        let whole = [&fixture.prompt[..60], &right[0].samples[1].ids()[..49]].concat();
        assert_eq!(Some(experts_of(&plain, &whole)), right[0].samples[1].report.routed_experts);

        let strained = fixture.start(&EngineOptions {
            max_num_batched_tokens: 23,
            num_blocks: Some(fixture.blocks(14, 5)),
            max_model_len: tokenmill_engine::MaxModelLen::Exactly(160),
            speculation: always(NGRAM, 3),
            ..options()
        });
        let steps = watch(&strained);
        // These blocks have no experts, and so must not be hit.
        generate(&strained, &fixture.prompt[..90], sampling(0, 1));
        for (found, right) in strained.generate(requests().collect()).unwrap().iter().zip(&right) {
            assert!(found.samples == right.samples, "{}", fixture.name);
        }
        let steps = Vec::from_iter(steps.try_iter());
        let (accepted, rejected) = verdicts(&steps);
        assert!(accepted > 0 && rejected > 0 && steps.iter().any(|step| step.preemptions > 0), "{}", fixture.name);

        let cached = fixture.start(&EngineOptions { speculation: always(NGRAM, 3), ..options() });
        cached.generate(requests().take(1).collect()).unwrap();
        let next_turn = generate(&cached, &whole, with_experts(sampling(0, 1)));
        assert_eq!(next_turn.prompt.cached_tokens, 96, "{}", fixture.name);
        assert_eq!(next_turn.samples[0].report.routed_experts, right[0].samples[1].report.routed_experts);
    }
}
