//! A trained model against what `scripts/record_references.py` recorded.

use serde::Deserialize;
use tokenmill_engine::{Checkpoint, Engine, EngineOptions, Request, SamplingParams};
use tokenmill_hub::Hub;

use crate::support::{Errors, read_json, tests_folder};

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
#[test]
fn a_real_model_matches_transformers() {
    let usual = tests_folder().join("references/smollm2-135m.json");
    let Recording { model, cases } = read_json(&std::env::var_os("TOKENMILL_REFERENCE").map_or(usual, Into::into));
    let folder = Hub::from_env().resolve(&model, None, true).unwrap();
    let checkpoint = Checkpoint::open(&folder, &Default::default()).unwrap();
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
