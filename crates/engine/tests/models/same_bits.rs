//! However a request is scheduled, it gets the tokens and logprobs that it gets alone.

use std::num::NonZeroUsize;
use std::sync::LazyLock;

use tokenmill_engine::{
    Adapter, CacheFormat, Engine, EngineOptions, Finish, MaxModelLen, Precision, Request, RequestOutput, SamplingParams,
};

use crate::support::{
    Fixture, NGRAM, adapted, always, draft_model, options, random_adapter, sampling, verdicts, watch,
};

/// The cache's format and the arithmetic do change results, so each has a baseline of its own.
const MODES: [(Precision, CacheFormat); 3] = [
    (Precision::Int16, CacheFormat::Native),
    (Precision::Int16, CacheFormat::Fp8),
    (Precision::F32, CacheFormat::Native),
];

struct Case {
    fixture: Fixture,
    options: EngineOptions,
    adapters: [Adapter; 2],
    /// One request at a time, in one chunk, with no prefix cache.
    alone: Vec<RequestOutput>,
}

static CASES: LazyLock<Vec<Case>> = LazyLock::new(|| {
    let case = |fixture: Fixture, (precision, format)| {
        let options = EngineOptions { precision, cache_format: Some(format), ..options() };
        let engine = fixture.start(&EngineOptions { prefix_caching: false, max_num_seqs: 1, ..options.clone() });
        let adapters = [1, 2].map(|seed| random_adapter(&engine, seed));
        let alone = one_by_one(&engine, requests(&fixture, &adapters));
        assert!(alone[2].prompt.scores != alone[5].prompt.scores, "{}", fixture.name);
        let mut samples = alone.iter().flat_map(|output| &output.samples);
        assert!(samples.all(|sample| sample.finish == Finish::Length), "{}", fixture.name);
        Case { fixture, options, adapters, alone }
    };
    // Float32 has one form of weights, so the formats add nothing to the families there.
    let runs =
        |fixture: &Fixture, precision| precision == Precision::Int16 || fixture.checkpoint().quantization.is_none();
    let fixtures = MODES.into_iter().flat_map(|mode| Fixture::all().into_iter().map(move |fixture| (fixture, mode)));
    fixtures.filter(|(fixture, mode)| runs(fixture, mode.0)).map(|(fixture, mode)| case(fixture, mode)).collect()
});

/// Long and short, sampled and greedy, scored and not, with and without a common prefix or an adapter.
fn requests(fixture: &Fixture, [first, second]: &[Adapter; 2]) -> Vec<Request> {
    let prompt = &fixture.prompt;
    vec![
        Request::new(prompt[..250].to_vec(), sampling(1, 20)),
        Request::new(prompt[..141].to_vec(), SamplingParams { temperature: 0.0, ..sampling(2, 6) }),
        Request::new(prompt[200..245].to_vec(), SamplingParams { prompt_logprobs: Some(1), ..sampling(3, 20) }),
        adapted(&prompt[260..293], SamplingParams { n: 3, temperature: 2.0, top_p: 0.99, ..sampling(4, 8) }, first),
        Request::new(prompt[299..].to_vec(), SamplingParams { top_k: 20, ..sampling(5, 18) }),
        adapted(&prompt[200..245], SamplingParams { prompt_logprobs: Some(1), ..sampling(6, 10) }, second),
        adapted(&prompt[..35], sampling(7, 10), first),
    ]
}

fn one_by_one(engine: &Engine, requests: Vec<Request>) -> Vec<RequestOutput> {
    requests.into_iter().flat_map(|request| engine.generate(vec![request]).unwrap()).collect()
}

impl Case {
    fn start(&self, adjust: impl FnOnce(&mut EngineOptions)) -> Engine {
        let mut options = self.options.clone();
        adjust(&mut options);
        self.fixture.start(&options)
    }

    fn requests(&self) -> Vec<Request> {
        requests(&self.fixture, &self.adapters)
    }

    fn label(&self) -> String {
        format!("{} in {:?} with a {:?} cache", self.fixture.name, self.options.precision, self.options.cache_format)
    }

    #[track_caller]
    fn check(&self, outputs: &[RequestOutput]) {
        assert_eq!(outputs.len(), self.alone.len());
        for (index, (output, alone)) in outputs.iter().zip(&self.alone).enumerate() {
            let same = output.samples == alone.samples && output.prompt.scores == alone.prompt.scores;
            assert!(same, "request {index} differs on {}", self.label());
        }
    }

    #[track_caller]
    fn check_crowd(&self, engine: &Engine) {
        self.check(&engine.generate(self.requests()).unwrap());
    }
}

#[test]
fn in_a_crowd_and_then_from_the_prefix_cache() {
    for case in CASES.iter() {
        // Snapshots take only spare blocks.
        let state = case.fixture.checkpoint().spec.cache_layout(16, case.options.cache_format.unwrap()).state;
        let engine = case.start(|options| options.num_blocks = Some(1024 + 64 * state.blocks));
        let steps = watch(&engine);
        case.check_crowd(&engine);
        assert!(steps.try_iter().any(|step| step.running >= 5), "{}", case.label());

        let again = one_by_one(&engine, case.requests());
        case.check(&again);
        let cached: Vec<_> = again.iter().map(|output| output.prompt.cached_tokens).collect();
        assert_eq!(cached, [240, 128, 16, 32, 0, 16, 32], "{}", case.label());
    }
}

#[test]
fn at_odd_chunk_sizes() {
    for case in CASES.iter() {
        for tokens in [7, 53] {
            case.check_crowd(&case.start(|options| options.max_num_batched_tokens = tokens));
        }
    }
}

#[test]
fn at_each_block_size() {
    for case in CASES.iter() {
        for size in [32, 64, 128] {
            case.check_crowd(&case.start(|options| (options.block_size, options.num_blocks) = (size, Some(256))));
        }
    }
}

#[test]
fn on_two_threads() {
    for case in CASES.iter() {
        case.check_crowd(&case.start(|options| options.threads = NonZeroUsize::new(2)));
    }
}

#[test]
fn with_speculation() {
    // An unrelated model is right by chance, and more often where the shared noise decides the draw.
    for method in [NGRAM, draft_model(Fixture::named("mistral-window").checkpoint())] {
        let mut steps = Vec::new();
        for case in CASES.iter() {
            let engine = case.start(|options| options.speculation = always(method.clone(), 3));
            let watched = watch(&engine);
            case.check_crowd(&engine);
            steps.extend(watched.try_iter());
        }
        let (accepted, rejected) = verdicts(&steps);
        assert!(accepted > CASES.len() && rejected > CASES.len(), "{method:?}: {accepted} and {rejected}");
    }
}

#[test]
fn under_preemption() {
    for case in CASES.iter() {
        // Short prompts are all admitted, and then outgrow a cache that holds little more than one sequence.
        let prompt = &case.fixture.prompt;
        let requests = || {
            vec![
                Request::new(prompt[..1].to_vec(), sampling(1, 40)),
                adapted(&prompt[..17], SamplingParams { n: 2, ..sampling(2, 30) }, &case.adapters[0]),
                Request::new(prompt[9..14].to_vec(), SamplingParams { prompt_logprobs: Some(1), ..sampling(3, 40) }),
            ]
        };
        let max_model_len = MaxModelLen::Exactly(48);
        let expected = case.start(|options| options.max_model_len = max_model_len).generate(requests()).unwrap();
        for prefix_caching in [true, false] {
            let num_blocks = Some(case.fixture.blocks_in(case.options.cache_format.unwrap(), 4, 4));
            let engine = case.fixture.start(&EngineOptions {
                num_blocks,
                max_model_len,
                prefix_caching,
                ..case.options.clone()
            });
            let steps = watch(&engine);
            let outputs = engine.generate(requests()).unwrap();
            assert!(steps.try_iter().any(|step| step.preemptions > 0), "nothing was preempted on {}", case.label());
            assert!(outputs == expected, "{}", case.label());
        }
    }
}

#[test]
fn between_sampling_a_token_and_scoring_it() {
    for case in CASES.iter() {
        let engine = case.start(|_| {});
        for (request, alone) in case.requests().into_iter().zip(&case.alone).skip(2) {
            let sample = alone.samples.last().unwrap();
            let params = SamplingParams { max_tokens: 0, prompt_logprobs: Some(2), ..Default::default() };
            let (prompt_len, whole) = (request.prompt.len(), [request.prompt, sample.ids()].concat());
            let scores =
                engine.generate(vec![Request { prompt: whole, params, ..request }]).unwrap().remove(0).prompt.scores;
            let sampled: Vec<_> = sample.tokens.iter().map(|token| token.scores.clone().unwrap()).collect();
            assert!(scores.unwrap()[prompt_len - 1..] == sampled, "{}", case.label());
        }
    }
}

#[test]
fn whatever_the_number_of_samples() {
    for case in CASES.iter() {
        let three = &case.alone[3].samples;
        assert!(three[0] != three[1] || three[1] != three[2], "{}", case.label());
        for n in [1, 5] {
            let mut request = case.requests().remove(3);
            request.params.n = n;
            let output = case.start(|_| {}).generate(vec![request]).unwrap().remove(0);
            assert_eq!(output.samples.len(), n);
            assert!(output.samples[..n.min(3)] == three[..n.min(3)], "{}", case.label());
        }
    }
}

#[test]
fn a_context_that_is_cut_to_fit_memory_keeps_the_models_rope_table() {
    use crate::support::score;

    let fixture = Fixture::named("phi3-longrope");
    let (ample, short) =
        (fixture.start(&options()), fixture.start(&EngineOptions { num_blocks: Some(2), ..options() }));
    assert_eq!(short.info().limits.max_model_len, 32);
    assert_eq!(score(&short, &fixture.prompt[..30]), score(&ample, &fixture.prompt[..30]));
}
