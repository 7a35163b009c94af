//! Faults in what a request brings along: its constraint, its sink and its adapter.

use std::ops::{ControlFlow, Range};
use std::sync::mpsc::{Sender, channel};

use tokenmill_engine::{
    AdapterWeights, CacheFormat, Constraint, Control, Engine, EngineOptions, Finish, Lifecycle, ModuleWeights,
    Precision, PromptReport, Request, SamplingParams, Sink, Token,
};

use crate::doubles::{Fault, start_faulty, start_overlapping};
use crate::support::{Fixture, NGRAM, adapted, always, draft_model, generate, options, sampling, watch};

const PLANTED: &str = "a planted fault";

/// Allows a few tokens, which depend on all before them. It panics in the method that it names.
#[derive(Clone)]
struct Walk(u32, &'static str);

impl Constraint for Walk {
    fn allowed(&mut self) -> Result<Vec<u32>, String> {
        assert!(self.1 != "allowed" || self.0 == 0, "{PLANTED}");
        Ok(vec![0b111 << (4 + self.0 % 5)])
    }

    fn accept(&mut self, token: u32) -> Result<(), String> {
        assert_ne!(self.1, "accept", "{PLANTED}");
        self.0 += token;
        Ok(())
    }

    fn fork(&self) -> Box<dyn Constraint> {
        assert_ne!(self.1, "fork", "{PLANTED}");
        Box::new(self.clone())
    }
}

fn walking(prompt: &[u32], fault: &'static str) -> Request {
    let params = SamplingParams { n: 2, ..sampling(1, 20) };
    Request { constraint: Some(Box::new(Walk(0, fault))), ..Request::new(prompt.to_vec(), params) }
}

/// Runs `victim` between two requests with constraints, and gives its last sample's end.
#[track_caller]
fn among_others(fixture: &Fixture, engine: &Engine, victim: Request) -> Finish {
    let others = || [walking(&fixture.prompt[..20], ""), walking(&fixture.prompt[100..120], "")];
    let (healthy, [first, last], steps) =
        (fixture.start(&options()).generate(others().into()).unwrap(), others(), watch(engine));
    let mut outputs = engine.generate(vec![first, victim, last]).unwrap();
    assert!(outputs[0].samples == healthy[0].samples && outputs[2].samples == healthy[1].samples);
    assert_eq!(steps.try_iter().last().unwrap().cache_usage, 0.0);
    outputs[1].samples.pop().unwrap().finish
}

fn says(finish: &Finish, cause: &str) -> bool {
    matches!(finish, Finish::Error(said) if said.contains(cause))
}

#[test]
fn the_others_keep_their_constraints_when_a_step_is_run_again() {
    let fixture = Fixture::named("llama3");
    for fault in Fault::ALL {
        let engine = start_faulty(&fixture, &options(), fault, |_, position| position == 70);
        for len in [66, 71] {
            let finish = among_others(&fixture, &engine, walking(&fixture.prompt[..len], ""));
            assert!(matches!(finish, Finish::Error(_)), "{fault:?}");
        }
    }
}

#[test]
fn a_constraint_that_panics_fails_its_request_alone() {
    let fixture = Fixture::named("llama3");
    for speculation in [None, always(NGRAM, 3), always(draft_model(fixture.checkpoint()), 3)] {
        let engine = fixture.start(&EngineOptions { speculation, ..options() });
        for method in ["allowed", "accept", "fork"] {
            assert!(says(&among_others(&fixture, &engine, walking(&fixture.prompt[..30], method)), PLANTED));
        }
    }
}

/// Panics in the method that it names, and reports its end.
struct Brittle(&'static str, Sender<Finish>);

impl Brittle {
    fn reach(&self, method: &str) {
        assert_ne!(self.0, method, "{PLANTED}");
    }
}

impl Sink for Brittle {
    fn wanted_states(&self) -> Option<Range<usize>> {
        self.reach("wanted_states");
        (self.0 == "states").then_some(0..1)
    }

    fn states(&mut self, _: &[&[f32]]) -> Result<(), String> {
        self.reach("states");
        Ok(())
    }

    fn prompt(&mut self, _: PromptReport) {
        self.reach("prompt");
    }

    fn output(&mut self, _: usize, _: Option<Token>, finish: Option<Finish>) -> ControlFlow<()> {
        finish.into_iter().for_each(|finish| self.1.send(finish).unwrap());
        self.reach("output");
        ControlFlow::Continue(())
    }

    fn flush(&mut self, _: bool) {
        self.reach("flush");
    }
}

impl Drop for Brittle {
    fn drop(&mut self) {
        self.reach("drop");
    }
}

#[test]
fn a_sink_or_an_observer_that_panics_leaves_the_engine_running() {
    let fixture = Fixture::named("llama3");
    let engine = fixture.start(&options());
    engine.control(Control::Observe(Box::new(|step| assert!(step.prompts.is_empty(), "{PLANTED}")))).unwrap();
    for method in ["wanted_states", "states", "prompt", "output", "flush", "drop"] {
        let ((sender, ends), request) = (channel(), Request::new(fixture.prompt[..30].to_vec(), sampling(1, 9)));
        let _submission = engine.submit(vec![(request, Box::new(Brittle(method, sender)))]).unwrap();
        assert_eq!(among_others(&fixture, &engine, walking(&[5], "")), Finish::Length);
        let end = ends.recv().unwrap();
        assert!(if method == "drop" { end == Finish::Length } else { says(&end, PLANTED) }, "{method}: {end:?}");
    }
}

#[test]
fn nan_that_is_left_in_freed_blocks_reaches_nobody() {
    let fixture = Fixture::named("gemma3");
    let kinds = [Precision::Int16, Precision::F32].map(|kind| [(kind, CacheFormat::Native), (kind, CacheFormat::Fp8)]);
    for (precision, cache_format) in kinds.into_iter().flatten() {
        let options = EngineOptions { precision, cache_format: Some(cache_format), ..options() };
        let (engine, mut weights) = (fixture.start(&options), AdapterWeights::default());
        // Its weights are finite, and their products are not.
        for (name, module) in &engine.model().layers().unwrap().modules {
            let [a, b] = [module.inputs, module.outputs].map(|len| vec![1e15; len]);
            weights.modules.insert(name.clone(), ModuleWeights { rank: 1, a, b, scale: 1e15 });
        }
        let adapter = engine.load_adapter(&weights).unwrap();
        let good =
            || Vec::from_iter((1..9).map(|at| Request::new(fixture.prompt[..at * 11].to_vec(), sampling(1, 20))));
        let healthy = fixture.start(&options).generate(good()).unwrap();
        // It runs before the others, and then beside them.
        for mut requests in [Vec::new(), good(), good()] {
            requests.push(adapted(&fixture.prompt, sampling(1, 1), &adapter));
            let mut outputs = engine.generate(requests).unwrap();
            let spoilt = outputs.pop().unwrap();
            assert!(says(&spoilt.samples[0].finish, "NaN"));
            assert!(outputs.iter().zip(&healthy).all(|(output, healthy)| output.samples == healthy.samples));
        }
    }
}

#[test]
fn an_overlapped_step_whose_draw_fails_publishes_no_block() {
    let fixture = Fixture::named("llama3");
    // The last token of the second block fails.
    let (engine, _) = start_overlapping(&fixture, &options(), |_, position| position == 31);
    let params = |max_tokens| SamplingParams { logprobs: None, ..sampling(1, max_tokens) };
    let failed = generate(&engine, &fixture.prompt[..10], params(40)).samples.remove(0);
    assert!(says(&failed.finish, "NaN"));
    let known = fixture.prompt[..10].iter().copied().chain(failed.tokens.iter().map(|token| token.id));
    let longer = Vec::from_iter(known.chain([5]));
    assert_eq!(longer.len(), 33);
    assert_eq!(generate(&engine, &longer, params(1)).prompt.cached_tokens, 16);
}
