//! Drafts from a model's own MTP head.

use std::collections::BTreeMap;
use std::fmt;
use std::num::NonZeroUsize;
use std::ops::Range;
use std::sync::Arc;

use anyhow::Result;
use serde::Deserialize;
use serde_json::json;
use tokenmill_backend::{Adapter, CacheLayout, Step};
use tokenmill_cpu::{Cpu, Isa, Machine};
use tokenmill_engine::{
    CacheFormat, Checkpoint, Constraint, DraftMethod, Engine, EngineOptions, Lifecycle, PauseMode, Precision, Request,
    SamplingParams,
};
use tokenmill_model::{
    AdapterModules, Decoder, Device, DeviceMemory, HiddenRows, Model, Module, MtpHead, ResidentWeights, Survey,
};

use crate::doubles::{Chunks, start_spied};
use crate::support::{
    Fixture, adapted, always, generate, options, overriding, random_adapter, read_json, retrained, sampling, verdicts,
    watch,
};

fn fixtures() -> Vec<Fixture> {
    let fixtures = Vec::from_iter(Fixture::all().into_iter().filter(|it| it.folder().join("mtp.json").exists()));
    assert!(fixtures.len() >= 10, "a fixture is missing");
    fixtures
}

/// From PyTorch: what the head drafts after each token of the prompt but the first, and by how much that token leads.
#[derive(Deserialize)]
struct Expected {
    drafts: Vec<u32>,
    margins: Vec<f32>,
    /// The same for each draft's next token.
    second: Option<Box<Expected>>,
}

/// Dictates the output. Its forks, which drafts use, allow everything.
struct Dictation(Option<std::vec::IntoIter<u32>>);

impl Constraint for Dictation {
    fn allowed(&mut self) -> Result<Vec<u32>, String> {
        let Some(tokens) = &self.0 else { return Ok(vec![u32::MAX; 4]) };
        let token = tokens.as_slice()[0] as usize;
        let mut words = vec![0; 4];
        words[token / 32] = 1 << (token % 32);
        Ok(words)
    }

    fn accept(&mut self, _: u32) -> Result<(), String> {
        self.0.as_mut().map(Iterator::next);
        Ok(())
    }

    fn fork(&self) -> Box<dyn Constraint> {
        Box::new(Self(None))
    }
}

fn drafting(max_tokens: usize) -> EngineOptions {
    EngineOptions { speculation: always(DraftMethod::Mtp, max_tokens), ..options() }
}

/// A request that samples the fixture's prompt at `positions`.
fn dictated(fixture: &Fixture, positions: Range<usize>) -> Request {
    let params = SamplingParams { temperature: 0.0, ..sampling(1, positions.len()) };
    let request = Request::new(fixture.prompt[..positions.start].to_vec(), params);
    let tokens = fixture.prompt[positions].to_vec();
    Request { constraint: Some(Box::new(Dictation(Some(tokens.into_iter())))), ..request }
}

/// Compares the first two tokens of each draft with PyTorch's, and returns how many drafts had all compared.
#[track_caller]
fn check_drafts(fixture: &Fixture, chunks: &Chunks, max_tokens: usize) -> usize {
    let first: Expected = read_json(&fixture.folder().join("mtp.json"));
    let expected = &[&first, first.second.as_ref().unwrap()][..max_tokens.min(2)];
    let mut compared = 0;
    for (position, tokens) in chunks.try_iter() {
        let is_draft = tokens != fixture.prompt[position..position + tokens.len()];
        if is_draft && expected.iter().all(|expected| expected.margins[position - 1] > 0.01) {
            for (token, expected) in tokens[1..].iter().zip(expected) {
                assert_eq!(*token, expected.drafts[position - 1], "after position {position} on {}", fixture.name);
            }
            compared += usize::from(tokens.len() > expected.len());
        }
    }
    compared
}

#[test]
fn drafts_are_pytorchs_however_the_sequence_is_scheduled() {
    for fixture in fixtures() {
        let mut checkpoint = fixture.checkpoint();
        checkpoint.spec.eos_token_ids.clear();
        let state = checkpoint.with_mtp_head().unwrap().spec.cache_layout(16, CacheFormat::Native).state;
        let tight = 10 + 6 * state.blocks;
        for (max_tokens, max_num_batched_tokens, num_blocks) in [(1, 512, 1024), (3, 13, 1024), (2, 512, tight)] {
            let options = EngineOptions {
                precision: Precision::F32,
                prefix_caching: num_blocks != tight,
                num_blocks: Some(num_blocks),
                max_num_batched_tokens,
                ..drafting(max_tokens)
            };
            let (engine, chunks) = start_spied(&checkpoint, &options);
            let steps = watch(&engine);
            // The second round starts from the cache.
            for _ in 0..2 {
                engine.generate([1, 32, 70].map(|len| dictated(&fixture, len..len + 60)).into()).unwrap();
                let compared = check_drafts(&fixture, &chunks, max_tokens);
                assert!(compared > 30, "{compared} drafts on {}", fixture.name);
            }
            assert_eq!(steps.try_iter().any(|step| step.preemptions > 0), num_blocks == tight, "{}", fixture.name);
        }
    }
}

#[test]
fn the_head_takes_rows_in_any_order() {
    let fixture = Fixture::named("deepseek-v3");
    let checkpoint = fixture.checkpoint().with_mtp_head().unwrap();
    let layout = checkpoint.spec.cache_layout(16, CacheFormat::Native);
    let mut cpu = Cpu::new(Machine::new(Isa::best(), NonZeroUsize::MIN).unwrap(), Precision::Int16);
    let weights = Arc::new(checkpoint.load(&mut cpu).unwrap());
    let groups = layout.groups.len() as u32;
    let mut decoder = Decoder::new(cpu, weights, &checkpoint.spec, &layout, 5 * layout.groups.len(), 16).unwrap();
    let step = |order: &[usize], position| {
        let mut step = Step::default();
        for &sequence in order {
            let tables = Vec::from_iter((0..groups).map(|group| vec![sequence as u32 * groups + group]));
            step.push(&[10 + sequence as u32], position, &tables);
        }
        step
    };
    // A step's sequences need not come in the order of the step before.
    let mut second_logits = |order: &[usize]| {
        let all = [0, 1, 2, 3, 4];
        decoder.submit(&step(&all, 0)).unwrap();
        decoder.submit_entries(&step(&all, 0), HiddenRows::Target(&all)).unwrap();
        decoder.draft_logits(order).unwrap();
        decoder.submit_entries(&step(order, 1), HiddenRows::Head(order)).unwrap();
        let logits = decoder.draft_logits(&all).unwrap().into_iter().map(<[f32]>::to_vec);
        BTreeMap::from_iter(order.iter().copied().zip(logits))
    };
    let expected = second_logits(&[0, 1, 2, 3, 4]);
    let mut rng = fastrand::Rng::with_seed(1);
    for _ in 0..8 {
        let mut order = [0, 1, 2, 3, 4];
        rng.shuffle(&mut order);
        assert!(second_logits(&order) == expected, "{order:?}");
    }
}

#[test]
fn the_head_is_loaded_only_when_asked_for_and_changes_no_answer() {
    for fixture in ["qwen3.5", "deepseek-v3"].map(Fixture::named) {
        let [plain, engine] = [options(), drafting(3)].map(|options| fixture.start(&options));
        assert!(engine.info().weight_bytes > plain.info().weight_bytes);
        assert_eq!(engine.model().layers().unwrap().modules, plain.model().layers().unwrap().modules);
        let answer = |engine: &Engine| {
            let params = SamplingParams { n: 2, temperature: 2.0, prompt_logprobs: Some(1), ..sampling(1, 40) };
            let request = adapted(&fixture.prompt[..32], params, &random_adapter(engine, 1));
            engine.generate(vec![request]).unwrap().remove(0)
        };
        for _ in 0..2 {
            let steps = watch(&engine);
            assert!(answer(&engine) == answer(&plain), "{}", fixture.name);
            let (accepted, rejected) = verdicts(&Vec::from_iter(steps.try_iter()));
            assert!(accepted > 0 && rejected > 0, "{}: {accepted} and {rejected}", fixture.name);
            engine.sleep(PauseMode::Wait).unwrap();
            engine.wake().unwrap();
        }
    }
}

#[test]
fn a_model_without_a_head_is_refused_by_name() {
    let cases = [
        ("llama3", json!({}), "has no MTP head"),
        ("deepseek-v3", json!({"num_nextn_predict_layers": 0}), "has no MTP head"),
        ("deepseek-v3", json!({"num_hidden_layers": 2}), "model.layers.2.enorm"),
    ];
    for (name, overrides, cause) in cases {
        let checkpoint = Checkpoint::open(&Fixture::named(name).folder(), &overriding(overrides)).unwrap();
        let refusal = format!("{:#}", Engine::start(&checkpoint, &drafting(1)).err().unwrap());
        assert!(refusal.contains(cause) && refusal.contains("MTP head"), "{refusal}");
    }
}

/// Stands for a GPU or for ranks. It is refused before it is asked for anything.
#[derive(Debug)]
struct Elsewhere;

impl fmt::Display for Elsewhere {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str("another device")
    }
}

impl Device for Elsewhere {
    fn kind(&self) -> &'static str {
        unreachable!()
    }

    fn memory(&self) -> Result<Option<DeviceMemory>> {
        unreachable!()
    }

    fn survey(&self, _: &Checkpoint, _: &CacheLayout) -> Result<Survey> {
        unreachable!()
    }

    fn block_bytes(&self, _: &CacheLayout) -> usize {
        unreachable!()
    }

    fn load(&self, _: &Checkpoint) -> Result<Arc<dyn ResidentWeights>> {
        unreachable!()
    }

    fn load_adapter(&self, _: &dyn AdapterModules, _: &BTreeMap<String, Module>) -> Result<Adapter> {
        unreachable!()
    }
}

#[test]
fn a_device_that_cannot_run_a_head_is_refused_by_name() {
    let options = EngineOptions { device: Some(Arc::new(Elsewhere)), ..drafting(1) };
    let refusal = Engine::start(&Fixture::named("qwen3.5").checkpoint(), &options).err().unwrap().to_string();
    assert!(refusal.contains("`mtp` cannot run on another device"), "{refusal}");
}

#[test]
fn a_head_takes_new_weights_with_its_model() {
    let fixture = Fixture::named("qwen3.5");
    let update = retrained(&fixture);
    let [expected, found] = [options(), drafting(2)].map(|options| {
        let engine = fixture.start(&options);
        engine.update_weights(update.path()).unwrap();
        let steps = watch(&engine);
        let output = generate(&engine, &[5, 6, 7], sampling(1, 20));
        assert_eq!(steps.try_iter().any(|step| step.speculation.drafts > 0), options.speculation.is_some());
        output
    });
    assert!(found == expected);
}
