//! A trained model against what `scripts/record_references.py` recorded.

use serde::Deserialize;
use tokenmill_engine::{Checkpoint, Engine, EngineOptions, Request, SamplingParams, Speculation};
use tokenmill_hub::Hub;

use crate::support::{Errors, NGRAM, generate, read_json, sampling, tests_folder, watch};

#[derive(Deserialize)]
struct Recording {
    model: String,
    cases: Vec<Case>,
}

#[derive(Deserialize)]
struct Case {
    prompt: Vec<u32>,
    greedy: Vec<u32>,
    /// Of each token after the first, through the prompt and on through the greedy tokens.
    logprobs: Vec<f32>,
}

/// `TOKENMILL_REFERENCE` names the recording of another model.
fn recording() -> (Recording, Checkpoint) {
    let usual = tests_folder().join("references/smollm2-135m.json");
    let recording: Recording = read_json(&std::env::var_os("TOKENMILL_REFERENCE").map_or(usual, Into::into));
    let folder = Hub::from_env().resolve(&recording.model, None, true).unwrap();
    (recording, Checkpoint::open(&folder, &Default::default()).unwrap())
}

#[test]
fn a_real_model_matches_transformers() {
    let (Recording { model, cases }, checkpoint) = recording();
    let engine = Engine::start(&checkpoint, &EngineOptions::default()).unwrap();

    let request = |case: &Case| {
        let params = SamplingParams {
            temperature: 0.0,
            max_tokens: case.greedy.len(),
            ignore_eos: true,
            logprobs: Some(0),
            prompt_logprobs: Some(0),
            ..Default::default()
        };
        Request::new(case.prompt.clone(), params)
    };
    let (mut found, mut expected) = (Vec::new(), Vec::new());
    for (case, output) in cases.iter().zip(engine.generate(cases.iter().map(request).collect()).unwrap()) {
        assert_eq!(output.samples[0].ids(), case.greedy);
        let sampled = output.samples[0].tokens.iter().flat_map(|token| &token.scores);
        found.extend(output.prompt.scores.iter().flatten().chain(sampled).map(|scores| scores.chosen.logprob));
        expected.extend(&case.logprobs);
    }
    let errors = Errors::between(&found, &expected);
    println!("{model}, {} positions: {errors:?}", found.len());
    assert!(errors.within(0.005, 0.05), "{errors:?}");
}

#[test]
fn quoting_the_prompt_takes_far_fewer_steps_with_ngrams() {
    let (Recording { cases, .. }, checkpoint) = recording();
    let prompt = [&cases[0].prompt[..], &cases[0].prompt[..20]].concat();
    let [plain, drafted] = [None, Some(Speculation::new(NGRAM, 7))].map(|speculation| {
        let engine = Engine::start(&checkpoint, &EngineOptions { speculation, ..Default::default() }).unwrap();
        let steps = watch(&engine);
        let output = generate(&engine, &prompt, SamplingParams { temperature: 0.5, ..sampling(1, 60) });
        (output, steps.try_iter().filter(|step| step.generated_tokens > 0).count())
    });
    assert_eq!(drafted.0, plain.0);
    println!("{} steps, against {}", drafted.1, plain.1);
    assert!(drafted.1 * 3 < plain.1);
}
