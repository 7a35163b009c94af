//! Drafts change how many steps a request takes, and nothing else.

use serde_json::json;
use tokenmill_engine::{
    Checkpoint, CheckpointOptions, Constraint, DraftMethod, Engine, EngineOptions, Finish, MaxModelLen, Request,
    SamplingParams, Speculation, StepStats,
};

use crate::doubles::{Fault, start_faulty, submit_stopping};
use crate::support::{Fixture, NGRAM, always, draft_model, generate, options, overriding, sampling, verdicts, watch};

/// No window, a window in every layer, both kinds of layer, and recurrent layers.
const FAMILIES: [&str; 4] = ["llama3", "mistral-window", "gemma3", "qwen3.5"];
/// The fixtures' end of sequence.
const EOS: u32 = 1;

/// Allows three tokens that depend on all that it has accepted, and then only the end.
#[derive(Clone)]
struct Maze {
    state: u32,
    left: usize,
}

impl Constraint for Maze {
    fn allowed(&mut self) -> Result<Vec<u32>, String> {
        Ok(vec![if self.left == 0 { 1 << EOS } else { 0b111 << (4 + self.state % 3) }])
    }

    fn accept(&mut self, token: u32) -> Result<(), String> {
        self.state += token;
        self.left = self.left.saturating_sub(1);
        Ok(())
    }

    fn fork(&self) -> Box<dyn Constraint> {
        Box::new(self.clone())
    }
}

/// Random weights only repeat themselves if they have few tokens to choose from.
fn narrow(seed: i64) -> SamplingParams {
    SamplingParams { allowed_token_ids: Some(vec![7, 8, 9]), ..sampling(seed, 45) }
}

/// One for each thing that a draw depends on.
fn requests(fixture: &Fixture) -> Vec<Request> {
    let ending = SamplingParams { allowed_token_ids: Some(vec![EOS, 7, 8, 9]), ignore_eos: false, ..narrow(1) };
    let all = [
        SamplingParams { temperature: 0.0, allowed_token_ids: Some((7..15).collect()), ..sampling(2, 45) },
        SamplingParams { n: 3, temperature: 2.0, prompt_logprobs: Some(1), ..narrow(3) },
        SamplingParams { presence_penalty: 1.0, frequency_penalty: 0.7, repetition_penalty: 1.5, ..narrow(4) },
        SamplingParams { logit_bias: vec![(20, 30.0), (21, 31.0)], top_p: 0.95, min_p: 0.01, ..sampling(5, 45) },
        SamplingParams { min_tokens: 30, stop_token_ids: vec![9], logit_bias: vec![(9, 30.0)], ..ending },
        SamplingParams { bad_sequences: vec![vec![7, 7, 7], vec![8, 9]], ..narrow(6) },
        SamplingParams { n: 2, ..sampling(7, 45) },
    ];
    let request = |(index, params)| Request::new(fixture.prompt[..4 + 5 * index].to_vec(), params);
    let mut requests: Vec<_> = all.into_iter().enumerate().map(request).collect();
    requests.last_mut().unwrap().constraint = Some(Box::new(Maze { state: 0, left: 40 }));
    requests
}

fn methods() -> [DraftMethod; 2] {
    [NGRAM, draft_model(Fixture::named("qwen2-yarn-window").checkpoint())]
}

fn start(fixture: &Fixture, speculation: Option<Speculation>) -> Engine {
    fixture.start(&EngineOptions { speculation, ..options() })
}

/// Checks that `engine` answers as `plain` does, and returns its steps.
#[track_caller]
fn compare(engine: &Engine, plain: &Engine, requests: impl Fn() -> Vec<Request>) -> Vec<StepStats> {
    let steps = watch(engine);
    for (found, expected) in engine.generate(requests()).unwrap().iter().zip(plain.generate(requests()).unwrap()) {
        assert!(expected.samples.iter().all(|sample| !matches!(sample.finish, Finish::Error(_))));
        assert_eq!((&found.samples, &found.prompt.scores), (&expected.samples, &expected.prompt.scores));
    }
    steps.try_iter().collect()
}

#[test]
fn every_kind_of_draw_keeps_its_bits_through_right_and_wrong_drafts() {
    for method in methods() {
        let mut steps = vec![Vec::new(); requests(&Fixture::named("llama3")).len()];
        for fixture in FAMILIES.map(Fixture::named) {
            let (engine, plain) = (start(&fixture, always(method.clone(), 5)), start(&fixture, None));
            for (index, steps) in steps.iter_mut().enumerate() {
                steps.extend(compare(&engine, &plain, || vec![requests(&fixture).remove(index)]));
            }
        }
        for (index, (accepted, rejected)) in steps.iter().map(verdicts).enumerate() {
            assert!(accepted > 0 && rejected > 0, "{method:?}, request {index}: {accepted} and {rejected}");
        }
    }
}

#[test]
fn under_preemption_and_in_short_steps() {
    for fixture in FAMILIES.map(Fixture::named) {
        for (method, prefix_caching) in
            methods().into_iter().flat_map(|method| [(method.clone(), true), (method, false)])
        {
            let engine = fixture.start(&EngineOptions {
                speculation: always(method, 20),
                num_blocks: Some(fixture.blocks(6, 4)),
                max_model_len: MaxModelLen::Exactly(80),
                max_num_batched_tokens: 23,
                prefix_caching,
                ..options()
            });
            let steps = compare(&engine, &start(&fixture, None), || requests(&fixture));
            let (accepted, rejected) = verdicts(&steps);
            assert!(accepted > 0 && rejected > 0 && steps.iter().any(|step| step.preemptions > 0), "{}", fixture.name);
            assert!(steps.iter().all(|step| step.speculation.drafts + step.speculation.draft_tokens <= 23));
            assert_eq!(steps.last().unwrap().cache_usage, 0.0);
        }
    }
}

#[test]
fn a_model_that_drafts_for_itself_is_always_right() {
    for fixture in FAMILIES.map(Fixture::named) {
        let (engine, plain) = (start(&fixture, always(draft_model(fixture.checkpoint()), 4)), start(&fixture, None));
        let (accepted, rejected) = verdicts(&compare(&engine, &plain, || requests(&fixture)));
        // Only a stop token leaves drafted tokens over.
        assert!(accepted > 300 && rejected < 4, "{}: {accepted} and {rejected}", fixture.name);

        let steps = compare(&engine, &plain, || {
            vec![Request::new(fixture.prompt[..9].to_vec(), SamplingParams { max_tokens: 9, ..narrow(1) })]
        });
        let drafts = steps.iter().map(|step| &step.speculation).filter(|drafts| drafts.drafts > 0);
        let counts: Vec<_> = drafts.map(|it| (it.drafts, it.draft_tokens, it.accepted_per_position.clone())).collect();
        assert_eq!(counts, [(1, 4, vec![1; 4]), (1, 2, vec![1; 2])]);
    }
}

#[test]
fn a_stop_within_a_draft_leaves_the_rest_unsaid_and_uncached() {
    let fixture = Fixture::named("gemma3");
    let prompt = &fixture.prompt[..10];
    let whole = generate(&start(&fixture, None), prompt, narrow(1)).samples.remove(0);
    let next_turn = [prompt, &whole.ids()].concat();
    // One draft spans the ends of two blocks. A token is computed once another follows it.
    for (stop_after, cached) in [(6, 0), (7, 16), (22, 16), (23, 32)] {
        let engine = start(&fixture, always(draft_model(fixture.checkpoint()), 40));
        let steps = watch(&engine);
        let (_submission, outcome) = submit_stopping(&engine, prompt, narrow(1), stop_after).unwrap();
        assert_eq!(outcome.recv().unwrap().tokens, whole.tokens[..stop_after]);
        assert_eq!(verdicts(&steps.try_iter().collect::<Vec<_>>()), (stop_after - 1, 41 - stop_after));

        let output = generate(&engine, &next_turn, sampling(2, 5));
        assert_eq!(output.prompt.cached_tokens, cached);
        assert_eq!(output.samples, generate(&start(&fixture, None), &next_turn, sampling(2, 5)).samples);
    }
}

#[test]
fn the_prefix_cache_keeps_nothing_of_wrong_drafts() {
    for (fixture, method) in FAMILIES.iter().flat_map(|name| methods().map(|method| (Fixture::named(name), method))) {
        let (engine, prompt) = (start(&fixture, always(method, 20)), &fixture.prompt[..10]);
        let next_turn = [prompt, &generate(&engine, prompt, narrow(1)).samples[0].ids()].concat();
        let steps = compare(&engine, &start(&fixture, None), || vec![Request::new(next_turn.clone(), narrow(2))]);
        assert!(steps.iter().any(|step| step.cache_lookups == [(55, 48)]), "{}", fixture.name);
    }
}

#[test]
fn a_fault_in_the_row_of_a_wrong_draft_fails_nothing() {
    let fixture = Fixture::named("llama3");
    // Whichever token comes first, the prompt has it followed by one that cannot be drawn.
    let requests = || vec![Request::new(vec![7, 50, 8, 50, 9, 50, 3], narrow(1))];
    for fault in Fault::ALL {
        let options = EngineOptions { speculation: always(NGRAM, 2), ..options() };
        let engine = start_faulty(&fixture, &options, fault, |token, position| token == 50 && position > 6);
        assert!(verdicts(&compare(&engine, &start(&fixture, None), requests)).0 > 0, "{fault:?}");
    }
}

#[test]
fn a_fault_in_the_row_of_a_right_draft_ends_the_request_where_it_would_have() {
    let fixture = Fixture::named("llama3");
    for fault in Fault::ALL {
        let [plain, drafted] = [None, always(draft_model(fixture.checkpoint()), 9)].map(|speculation| {
            let engine = start_faulty(&fixture, &EngineOptions { speculation, ..options() }, fault, |_, at| at == 15);
            generate(&engine, &fixture.prompt[..10], narrow(1)).samples.remove(0)
        });
        assert!(plain.tokens.len() == 6 && matches!(plain.finish, Finish::Error(_)), "{fault:?}");
        assert_eq!(drafted, plain, "{fault:?}");
    }
}

#[test]
fn a_draft_stops_before_an_end_of_sequence() {
    let engine = start(&Fixture::named("llama3"), always(NGRAM, 5));
    let steps = watch(&engine);
    generate(&engine, &[7, 8, 9, EOS, 3], SamplingParams { allowed_token_ids: Some(vec![7]), ..narrow(1) });
    assert_eq!(steps.try_iter().map(|step| step.speculation.draft_tokens).find(|&tokens| tokens > 0), Some(2));
}

#[test]
fn drafts_shrink_as_the_batch_grows() {
    let fixture = Fixture::named("llama3");
    let (engine, plain) = (start(&fixture, Some(Speculation::new(NGRAM, 20))), start(&fixture, None));
    let repeating = SamplingParams { allowed_token_ids: Some(vec![7]), ..narrow(1) };
    let most_drafted = [1, 3, 8].map(|batch| {
        let steps =
            compare(&engine, &plain, || (0..batch).map(|_| Request::new(vec![7; 3], repeating.clone())).collect());
        steps.iter().filter(|step| step.running == batch).map(|step| step.speculation.draft_tokens).max()
    });
    assert_eq!(most_drafted, [Some(7), Some(5), Some(0)]);
}

#[test]
fn drafts_that_keep_failing_become_rare() {
    let fixture = Fixture::named("llama3");
    let requests =
        || vec![Request::new(fixture.prompt.clone(), SamplingParams { temperature: 2.0, ..sampling(1, 200) })];
    let [fixed, adaptive] = [always(NGRAM, 5), Some(Speculation::new(NGRAM, 5))]
        .map(|speculation| verdicts(&compare(&start(&fixture, speculation), &start(&fixture, None), requests)).1);
    assert!(adaptive > 0 && adaptive * 5 < fixed, "{adaptive} wrong tokens, against {fixed}");
}

#[test]
fn a_draft_model_sits_out_a_crowd_and_then_catches_up() {
    let fixture = Fixture::named("gemma3");
    let shallow = Checkpoint::open(&fixture.folder(), &overriding(json!({"num_hidden_layers": 1}))).unwrap();
    let engine = start(&fixture, Some(Speculation::new(draft_model(shallow), 4)));
    let request = |seed| {
        let max_tokens = if seed == 0 { 100 } else { 20 };
        Request::new(fixture.prompt[..10].to_vec(), SamplingParams { temperature: 2.0, ..sampling(seed, max_tokens) })
    };
    let steps = compare(&engine, &start(&fixture, None), || (0..8).map(request).collect());
    let (crowded, lone): (Vec<_>, Vec<_>) = steps.iter().partition(|step| step.running == 8);
    assert_eq!((crowded.len(), verdicts(crowded)), (19, (0, 0)));
    let (accepted, rejected) = verdicts(lone);
    assert!(accepted > 0 && rejected > 0, "{accepted} and {rejected}");
}

#[test]
fn a_draft_model_stops_at_the_end_of_its_own_context() {
    let fixture = Fixture::named("mistral-window");
    let short = Checkpoint::open(&fixture.folder(), &overriding(json!({"max_position_embeddings": 20}))).unwrap();
    let requests = || vec![Request::new(fixture.prompt[..15].to_vec(), narrow(1))];
    let steps = compare(&start(&fixture, always(draft_model(short), 9)), &start(&fixture, None), requests);
    assert_eq!(verdicts(&steps), (4, 0));
}

#[test]
fn a_draft_model_shares_the_memory_budget() {
    let fixture = Fixture::named("gemma3");
    let [plain, double] = [None, always(draft_model(fixture.checkpoint()), 1)].map(|speculation| {
        let options = EngineOptions { speculation, num_blocks: None, cache_bytes: Some(8 << 20), ..options() };
        fixture.start(&options).info().clone()
    });
    assert_eq!((double.weight_bytes, double.blocks), (2 * plain.weight_bytes, plain.blocks / 2));
}

#[test]
fn unusable_settings_are_refused_by_name() {
    let wider = CheckpointOptions { dummy_weights: true, ..overriding(json!({"vocab_size": 200})) };
    let wider = Checkpoint::open(&Fixture::named("gemma3").folder(), &wider).unwrap();
    let cases = [
        (draft_model(wider), 3, "gemma3 has a vocabulary of 200 tokens"),
        (NGRAM, 0, "num_speculative_tokens must be"),
        (DraftMethod::Ngram { min_match: 0, max_match: 2 }, 3, "prompt_lookup_min must be"),
        (DraftMethod::Ngram { min_match: 3, max_match: 2 }, 3, "prompt_lookup_min must be"),
        (DraftMethod::Ngram { min_match: 1, max_match: 99 }, 3, "prompt_lookup_max must be"),
    ];
    for (method, max_tokens, cause) in cases {
        let options = EngineOptions { speculation: always(method, max_tokens), ..options() };
        let refusal = Engine::start(&Fixture::named("llama3").checkpoint(), &options).err().unwrap().to_string();
        assert!(refusal.contains(cause), "{refusal}");
    }
}
