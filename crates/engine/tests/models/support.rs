use std::num::NonZeroUsize;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::mpsc::{Receiver, channel};

use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::Value;
use tempfile::TempDir;
use tokenmill_engine::{
    Adapter, AdapterWeights, CacheFormat, Checkpoint, CheckpointOptions, Control, DraftMethod, Engine, EngineOptions,
    Lifecycle, ModuleWeights, Request, RequestOutput, SamplingParams, Speculation, StepStats,
};

/// A checkpoint from `scripts/record_fixtures.py`, with what Transformers made of it.
#[derive(Deserialize)]
pub struct Fixture {
    #[serde(skip)]
    pub name: String,
    pub prompt: Vec<u32>,
    /// Of each token after the first.
    pub logprobs: Vec<f32>,
}

pub fn tests_folder() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("tests")
}

pub fn read_json<T: DeserializeOwned>(path: &Path) -> T {
    serde_json::from_slice(&std::fs::read(path).unwrap()).unwrap()
}

impl Fixture {
    pub fn named(name: &str) -> Self {
        Self { name: name.into(), ..read_json(&tests_folder().join(format!("fixtures/{name}/expected.json"))) }
    }

    pub fn all() -> Vec<Self> {
        let entries = std::fs::read_dir(tests_folder().join("fixtures")).unwrap();
        let mut all: Vec<_> = entries.map(|entry| Self::named(entry.unwrap().file_name().to_str().unwrap())).collect();
        all.sort_by(|a, b| a.name.cmp(&b.name));
        assert!(all.len() >= 65, "a fixture is missing");
        all
    }

    pub fn folder(&self) -> PathBuf {
        tests_folder().join("fixtures").join(&self.name)
    }

    pub fn checkpoint(&self) -> Checkpoint {
        Checkpoint::open(&self.folder(), &Default::default()).unwrap_or_else(|error| panic!("{}: {error:#}", self.name))
    }

    pub fn start(&self, options: &EngineOptions) -> Engine {
        Engine::start(&self.checkpoint(), options).unwrap_or_else(|error| panic!("{}: {error:#}", self.name))
    }

    /// A cache with so many blocks of 16 tokens in each group, and so many recurrent states.
    pub fn blocks(&self, in_each_group: usize, states: usize) -> usize {
        self.blocks_in(CacheFormat::Native, in_each_group, states)
    }

    pub fn blocks_in(&self, format: CacheFormat, in_each_group: usize, states: usize) -> usize {
        let layout = self.checkpoint().spec.cache_layout(16, format);
        in_each_group * layout.groups.len() + states * layout.state.blocks
    }

    /// How far an engine's logprobs are from the recorded ones.
    pub fn errors(&self, engine: &Engine) -> Errors {
        Errors::between(&score(engine, &self.prompt), &self.logprobs)
    }
}

/// Tests run side by side, so each engine gets one thread and a small cache.
pub fn options() -> EngineOptions {
    EngineOptions { threads: NonZeroUsize::new(1), num_blocks: Some(1024), ..Default::default() }
}

pub const WEIGHTS: &str = "model.safetensors";

/// A copy of a fixture whose bf16 values are all changed by `change`.
pub fn changed(fixture: &Fixture, change: fn(u16) -> u16) -> TempDir {
    let folder = tempfile::tempdir().unwrap();
    std::fs::copy(fixture.folder().join("config.json"), folder.path().join("config.json")).unwrap();
    let mut bytes = std::fs::read(fixture.folder().join(WEIGHTS)).unwrap();
    let data = 8 + u64::from_le_bytes(bytes[..8].try_into().unwrap()) as usize;
    for value in bytes[data..].as_chunks_mut().0 {
        *value = change(u16::from_le_bytes(*value)).to_le_bytes();
    }
    std::fs::write(folder.path().join(WEIGHTS), bytes).unwrap();
    folder
}

pub fn retrained(fixture: &Fixture) -> TempDir {
    changed(fixture, |bits| bits ^ 0x20)
}

pub fn overriding(overrides: Value) -> CheckpointOptions {
    CheckpointOptions { overrides: serde_json::from_value(overrides).unwrap(), ..Default::default() }
}

/// Draws exactly `max_tokens`, with alternatives.
pub fn sampling(seed: i64, max_tokens: usize) -> SamplingParams {
    SamplingParams { seed: Some(seed), max_tokens, ignore_eos: true, logprobs: Some(2), ..Default::default() }
}

pub fn generate(engine: &Engine, prompt: &[u32], params: SamplingParams) -> RequestOutput {
    engine.generate(vec![Request::new(prompt.to_vec(), params)]).unwrap().remove(0)
}

pub fn adapted(prompt: &[u32], params: SamplingParams, adapter: &Adapter) -> Request {
    Request { adapter: Some(adapter.clone()), ..Request::new(prompt.to_vec(), params) }
}

/// On most of a model's linear layers, at various ranks.
pub fn random_adapter(engine: &Engine, seed: u64) -> Adapter {
    let (mut rng, mut weights) = (fastrand::Rng::with_seed(seed), AdapterWeights::default());
    for (name, module) in engine.model().layers().unwrap().modules.iter().filter(|(_, module)| !module.is_absorbed) {
        let rank = rng.usize(0..5) * 5;
        let [a, b] = [module.inputs, module.outputs].map(|len| (0..len * rank).map(|_| rng.f32() - 0.5).collect());
        weights.modules.extend((rank > 0).then(|| (name.clone(), ModuleWeights { rank, a, b, scale: 0.1 })));
    }
    engine.load_adapter(&weights).unwrap()
}

/// The logprob of each token after the first.
pub fn score(engine: &Engine, tokens: &[u32]) -> Vec<f32> {
    let params = SamplingParams { max_tokens: 0, prompt_logprobs: Some(0), ..Default::default() };
    generate(engine, tokens, params).prompt.scores.unwrap().iter().map(|scores| scores.chosen.logprob).collect()
}

/// The statistics of every step from now on. A request's steps are all there by the time that it has its answer.
pub fn watch(engine: &Engine) -> Receiver<StepStats> {
    let (sender, steps) = channel();
    engine.control(Control::Observe(Box::new(move |stats| drop(sender.send(stats.clone()))))).unwrap();
    steps
}

pub const NGRAM: DraftMethod = DraftMethod::Ngram { min_match: 1, max_match: 3 };

pub fn draft_model(checkpoint: Checkpoint) -> DraftMethod {
    DraftMethod::Model(Arc::new(checkpoint))
}

/// Drafts whether it pays or not.
pub fn always(method: DraftMethod, max_tokens: usize) -> Option<Speculation> {
    Some(Speculation { adaptive: false, ..Speculation::new(method, max_tokens) })
}

/// How many drafted tokens were accepted, and how many were not.
pub fn verdicts<'a>(steps: impl IntoIterator<Item = &'a StepStats>) -> (usize, usize) {
    steps.into_iter().map(|step| &step.speculation).fold((0, 0), |(accepted, rejected), drafts| {
        (accepted + drafts.accepted_tokens, rejected + drafts.draft_tokens - drafts.accepted_tokens)
    })
}

#[derive(Debug)]
pub struct Errors {
    pub mean: f32,
    pub p99: f32,
}

impl Errors {
    pub fn between(found: &[f32], expected: &[f32]) -> Self {
        assert_eq!(found.len(), expected.len());
        let mut errors: Vec<_> = found.iter().zip(expected).map(|(found, expected)| (found - expected).abs()).collect();
        errors.sort_by(f32::total_cmp);
        Self { mean: errors.iter().sum::<f32>() / errors.len() as f32, p99: errors[errors.len() * 99 / 100] }
    }

    pub fn within(&self, mean: f32, p99: f32) -> bool {
        self.mean <= mean && self.p99 <= p99
    }
}
