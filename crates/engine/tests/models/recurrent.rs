//! What recurrent models promise beyond `same_bits`: cache hits, and a state that survives work which is undone.

use tokenmill_engine::{
    Control, Engine, EngineOptions, Finish, Lifecycle, MaxModelLen, PauseMode, Request, RequestOutput, SamplingParams,
};

use crate::doubles::{Fault, start_faulty, start_gated, start_overlapping, start_spied, submit};
use crate::support::{Fixture, NGRAM, always, draft_model, generate, options, retrained, sampling, verdicts, watch};

/// DeltaNet, short convolutions and Mamba2.
fn fixtures() -> [Fixture; 3] {
    ["qwen3.5", "lfm2", "nemotron-h"].map(Fixture::named)
}

fn uncached(fixture: &Fixture) -> Engine {
    fixture.start(&EngineOptions { prefix_caching: false, ..options() })
}

/// Checks the answer against an engine with no cache. Returns how many tokens were cached, and the whole text.
#[track_caller]
fn turn(engine: &Engine, plain: &Engine, prompt: &[u32], max_tokens: usize) -> (usize, Vec<u32>) {
    let [output, expected] = [engine, plain].map(|engine| generate(engine, prompt, sampling(1, max_tokens)));
    assert!(output.samples == expected.samples && output.samples[0].finish == Finish::Length);
    (output.prompt.cached_tokens, [prompt, &output.samples[0].ids()].concat())
}

fn same_samples(found: &[RequestOutput], expected: &[RequestOutput]) -> bool {
    found.iter().map(|output| &output.samples).eq(expected.iter().map(|output| &output.samples))
}

#[test]
fn a_chat_recomputes_only_what_is_new() {
    for fixture in fixtures() {
        for speculation in [None, always(draft_model(fixture.checkpoint()), 5)] {
            let engine = fixture.start(&EngineOptions { speculation, ..options() });
            let plain = uncached(&fixture);
            let cached = |prompt: &[u32]| turn(&engine, &plain, prompt, 3).0;
            let prompt = &fixture.prompt[..210];
            let question = &fixture.prompt[250..280];
            let (_, chat) = turn(&engine, &plain, prompt, 65);
            assert_eq!(cached(prompt), 208, "the same prompt on {}", fixture.name);
            assert_eq!(cached(&[&chat, question].concat()), 272, "the next turn");
            assert_eq!(cached(&[&chat[..270], question].concat()), 256, "the answer without its stop string");
            assert_eq!(cached(&[&prompt[..206], question].concat()), 192, "the prompt without its last tokens");
        }
    }
}

#[test]
fn a_system_prompt_hits_from_its_third_use_or_at_once_in_a_crowd() {
    for fixture in fixtures() {
        let plain = uncached(&fixture);
        let prompts = [200, 230, 260].map(|own| [&fixture.prompt[..100], &fixture.prompt[own..own + 40]].concat());
        let engine = fixture.start(&options());
        assert_eq!(prompts.each_ref().map(|prompt| turn(&engine, &plain, prompt, 3).0), [0, 0, 96], "{}", fixture.name);

        let requests = || Vec::from(prompts.clone().map(|prompt| Request::new(prompt, sampling(1, 3))));
        let outputs = fixture.start(&options()).generate(requests()).unwrap();
        assert!(same_samples(&outputs, &plain.generate(requests()).unwrap()));
        assert_eq!(Vec::from_iter(outputs.iter().map(|output| output.prompt.cached_tokens)), [0, 96, 96]);
    }
}

#[test]
fn a_long_prompt_hits_at_the_interval() {
    let fixture = Fixture::named("lfm2");
    let engine = fixture.start(&options());
    let plain = uncached(&fixture);
    turn(&engine, &plain, &fixture.prompt, 1);
    assert_eq!(turn(&engine, &plain, &[&fixture.prompt[..280], &[7; 9]].concat(), 3).0, 256);
}

#[test]
fn samples_share_a_prefill() {
    for fixture in fixtures() {
        for (prefix_caching, len) in [(true, 163), (false, 163), (false, 160)] {
            let (engine, chunks) = start_spied(&fixture.checkpoint(), &EngineOptions { prefix_caching, ..options() });
            generate(&engine, &fixture.prompt[..len], SamplingParams { n: 8, ..sampling(1, 4) });
            let rows: usize = chunks.try_iter().map(|(_, tokens)| tokens.len()).sum();
            assert_eq!(rows, len + 7 * (len % 16) + 8 * 3, "{}", fixture.name);
        }
    }
}

#[test]
fn a_step_that_is_run_again_starts_from_the_same_state() {
    for fixture in fixtures() {
        // Only the second request gets as far as the fault.
        let requests = || {
            let request = |len: usize| Request::new(fixture.prompt[len..2 * len].to_vec(), sampling(1, 20));
            Vec::from([40, 66, 13].map(request))
        };
        let healthy = uncached(&fixture).generate(requests()).unwrap();
        for (fault, speculation) in Fault::ALL.into_iter().zip([None, always(NGRAM, 3)].into_iter().cycle()) {
            let engine = start_faulty(&fixture, &EngineOptions { speculation, ..options() }, fault, |_, at| at == 70);
            let steps = watch(&engine);
            let outputs = engine.generate(requests()).unwrap();
            assert!(matches!(outputs[1].samples[0].finish, Finish::Error(_)), "{fault:?}");
            assert!(outputs[1].samples[0].tokens == healthy[1].samples[0].tokens[..5], "{fault:?}");
            assert!([0, 2].iter().all(|&index| outputs[index].samples == healthy[index].samples), "{fault:?}");
            assert_eq!(steps.try_iter().last().unwrap().cache_usage, 0.0);
        }
    }
}

#[test]
fn a_step_that_starts_early_may_be_used_or_dropped() {
    for fixture in fixtures() {
        let greedy = |max_tokens| SamplingParams { temperature: 0.0, logprobs: None, ..sampling(1, max_tokens) };
        let expected = [9, 30].map(|len| generate(&uncached(&fixture), &fixture.prompt[..len], greedy(40)));
        let (engine, early_steps) = start_overlapping(&fixture, &options(), |_, _| false);
        let first = submit(&engine, &fixture.prompt[..9], greedy(40)).unwrap();
        // A newcomer makes the scheduler decide on another step than the one that is under way.
        let held = early_steps.iter().nth(10).unwrap();
        let second = submit(&engine, &fixture.prompt[..30], greedy(40)).unwrap();
        drop((held, early_steps));
        for ((_submission, outcome), expected) in [first, second].into_iter().zip(expected) {
            assert!(outcome.recv().unwrap().tokens == expected.samples[0].tokens, "{}", fixture.name);
        }
    }
}

#[test]
fn a_sleep_keeps_the_bits_and_new_weights_find_no_snapshot() {
    for fixture in fixtures() {
        let prompt = &fixture.prompt[..40];
        let expected = generate(&uncached(&fixture), prompt, sampling(1, 30)).samples.remove(0);
        let (engine, gate) = start_gated(&fixture, &options());
        let running = submit(&engine, prompt, sampling(1, 30)).unwrap();
        let step = gate.iter().nth(12).unwrap();
        engine.control(Control::Pause(PauseMode::Keep, Box::new(|| ()))).unwrap();
        drop((step, gate));
        engine.sleep(PauseMode::Keep).unwrap();
        engine.control(Control::Resume).unwrap();
        engine.wake().unwrap();
        assert!(running.1.recv().unwrap().tokens == expected.tokens, "{}", fixture.name);

        assert_eq!(generate(&engine, prompt, sampling(1, 1)).prompt.cached_tokens, 32);
        let update = retrained(&fixture);
        engine.update_weights(update.path()).unwrap();
        let plain = uncached(&fixture);
        plain.update_weights(update.path()).unwrap();
        assert_eq!(turn(&engine, &plain, prompt, 5).0, 0);
    }
}

#[test]
fn a_recurrent_model_drafts_for_one_that_is_not() {
    let target = Fixture::named("llama3");
    let params = SamplingParams { allowed_token_ids: Some(vec![7, 8, 9]), ..sampling(1, 40) };
    let expected = generate(&target.start(&options()), &target.prompt[..5], params.clone());
    for fixture in fixtures() {
        // The target's few blocks would not pay for the draft model's states.
        let speculation = always(draft_model(fixture.checkpoint()), 4);
        let engine = target.start(&EngineOptions { speculation, num_blocks: Some(4), ..options() });
        let steps = watch(&engine);
        assert!(generate(&engine, &target.prompt[..5], params.clone()).samples == expected.samples);
        let (accepted, rejected) = verdicts(&Vec::from_iter(steps.try_iter()));
        assert!(accepted > 0 && rejected > 0, "{}: {accepted} and {rejected}", fixture.name);
    }
}

#[test]
fn the_least_cache_holds_two_states_and_one_block_less_is_refused() {
    for fixture in fixtures() {
        let least = fixture.blocks(4, 2);
        let start = |num_blocks, max_model_len| {
            let speculation = always(NGRAM, 3);
            let options = EngineOptions { num_blocks: Some(num_blocks), max_model_len, speculation, ..options() };
            Engine::start(&fixture.checkpoint(), &options).map_err(|error| error.to_string())
        };
        let engine = start(least, MaxModelLen::Exactly(64)).unwrap();
        assert_eq!(engine.info().cache_tokens(), 64);
        let requests = || vec![Request::new(fixture.prompt[..35].to_vec(), SamplingParams { n: 3, ..sampling(1, 29) })];
        assert!(same_samples(&engine.generate(requests()).unwrap(), &uncached(&fixture).generate(requests()).unwrap()));

        assert_eq!(start(least - 1, MaxModelLen::Auto).unwrap().info().limits.max_model_len, 48);
        for refusal in [start(least - 1, MaxModelLen::Exactly(64)), start(fixture.blocks(0, 2), MaxModelLen::Auto)] {
            let refusal = refusal.err().unwrap();
            assert!(refusal.contains("for recurrent states), and the cache has"), "{refusal}");
        }
    }
}
