//! A trained model against what `scripts/record_references.py` recorded.

use serde::Deserialize;
use tokenmill_engine::{Checkpoint, Engine, EngineOptions, SamplingParams, Speculation};
use tokenmill_hub::Hub;

use crate::routed_experts::chosen_experts;
use crate::support::{Errors, NGRAM, generate, read_json, sampling, tests_folder, watch};

/// Rounding may put two tokens in either order if their logprobs are this close.
const NEAR_TIE: f32 = 0.01;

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
    /// For a mixture of experts, as [`chosen_experts`].
    routing: Option<Vec<Vec<Vec<usize>>>>,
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

    let (mut found, mut expected) = (Vec::new(), Vec::new());
    let mut routes_agree = Vec::new();
    let mut greedy_gaps = Vec::new();
    for Case { prompt, greedy, logprobs, routing } in cases {
        if let Some(expected) = routing {
            let tokens = [&prompt[..], &greedy[..greedy.len() - 1]].concat();
            let found = chosen_experts(&engine, &tokens);
            routes_agree.extend(found.iter().flatten().zip(expected.iter().flatten()).map(|(a, b)| a == b));
        }
        let scoring = SamplingParams { max_tokens: 0, prompt_logprobs: Some(1), ..Default::default() };
        let scores = generate(&engine, &[&prompt[..], &greedy].concat(), scoring).prompt.scores.unwrap();
        found.extend(scores.iter().map(|scores| scores.chosen.logprob));
        expected.extend(logprobs);

        let continuation = &scores[prompt.len() - 1..];
        greedy_gaps.extend(continuation.iter().map(|scores| scores.top[0].logprob - scores.chosen.logprob));
        let agreed = continuation.iter().take_while(|scores| scores.top[0].id == scores.chosen.id).count();
        let output = generate(&engine, &prompt, SamplingParams { temperature: 0.0, ..sampling(0, agreed) });
        assert_eq!(output.samples[0].ids(), greedy[..agreed]);
    }
    let errors = Errors::between(&found, &expected);
    println!("{model}, {} positions: {errors:?}", found.len());
    if !routes_agree.is_empty() {
        let differing = routes_agree.iter().filter(|&&agrees| !agrees).count();
        println!("the experts differ in {differing} of {} choices", routes_agree.len());
    }
    assert!(errors.within(0.005, 0.05), "{errors:?}");
    assert!(greedy_gaps.iter().all(|&gap| gap < NEAR_TIE), "our best leads Transformers' greedy by {greedy_gaps:?}");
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
