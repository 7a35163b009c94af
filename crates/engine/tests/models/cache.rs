//! What the KV cache holds.

use tokenmill_engine::{CacheFormat, EngineOptions, Finish, MaxModelLen, SamplingParams};

use crate::support::{Fixture, generate, options, sampling, watch};

#[test]
fn an_fp8_cache_holds_twice_the_tokens() {
    for fixture in Fixture::all() {
        let [native, fp8] = [CacheFormat::Native, CacheFormat::Fp8].map(|format| {
            let options =
                EngineOptions { cache_format: Some(format), num_blocks: None, cache_bytes: Some(8 << 20), ..options() };
            fixture.start(&options).info().blocks
        });
        assert!(fp8 >= 2 * native, "{}: {fp8} blocks against {native}", fixture.name);
    }
}

#[test]
fn a_sliding_window_frees_the_blocks_behind_it() {
    let fixture = Fixture::named("mistral-window");
    let roomy = generate(&fixture.start(&options()), &fixture.prompt, sampling(1, 200));
    // Five blocks are 80 tokens.
    let small = EngineOptions {
        num_blocks: Some(5),
        max_num_batched_tokens: 32,
        max_model_len: MaxModelLen::Exactly(500),
        ..options()
    };
    let output = generate(&fixture.start(&small), &fixture.prompt, sampling(1, 200));
    assert_eq!((output.samples[0].tokens.len(), &output.samples[0].finish), (200, &Finish::Length));
    assert!(output == roomy);
}

#[test]
fn only_the_full_layers_of_a_mixed_model_keep_every_block() {
    let fixture = Fixture::named("gemma3");
    let engine = fixture.start(&options());
    let steps = watch(&engine);
    generate(&engine, &fixture.prompt, sampling(1, 2));
    let decoding = steps.try_iter().find(|step| step.generated_tokens == 1).unwrap();
    // One full layer has 300 tokens, and four with a window of 37 have those from position 264 on.
    assert_eq!(decoding.cache_usage * 1024.0, f64::from(19 + 4 * 3));
}

#[test]
fn samples_share_their_prompt() {
    let fixture = Fixture::named("llama3");
    for prefix_caching in [true, false] {
        let engine = fixture.start(&EngineOptions { prefix_caching, ..options() });
        let steps = watch(&engine);
        generate(&engine, &fixture.prompt[..161], SamplingParams { n: 8, ..sampling(1, 4) });
        let peak = steps.try_iter().map(|step| step.cache_usage).fold(0.0, f64::max);
        assert_eq!(peak * 1024.0, f64::from(10 + 8));
    }
}

#[test]
fn a_reset_or_another_salt_finds_nothing_cached() {
    let fixture = Fixture::named("llama3");
    let engine = fixture.start(&options());
    let cached = |salt: &str| {
        let mut request = tokenmill_engine::Request::new(fixture.prompt[..40].to_vec(), sampling(1, 1));
        request.cache_salt = Some(salt.into());
        engine.generate(vec![request]).unwrap()[0].prompt.cached_tokens
    };
    assert_eq!(["a", "a", "b"].map(cached), [0, 32, 0]);
    engine.reset_prefix_cache().unwrap();
    assert_eq!(cached("a"), 0);
}
