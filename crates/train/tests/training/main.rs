//! Training on the engine's tiny checkpoints.

mod checkpoints;
mod exports;
mod invariance;
mod pytorch;
mod refusals;

use std::num::NonZeroUsize;
use std::path::{Path, PathBuf};

use serde_json::{Value, json};
use tokenmill_engine::{AdapterWeights, Checkpoint, CheckpointOptions, Engine, EngineOptions};
use tokenmill_train::{AdamW, Example, LoraConfig, Loss, Trainer};

const CONFIG: LoraConfig = LoraConfig { rank: 4, alpha: 8.0, seed: Some(1), attention: true, mlp: true, head: true };

fn fixtures() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../engine/tests/fixtures")
}

/// Tests run side by side, so each engine gets one thread and a small cache.
fn options() -> EngineOptions {
    EngineOptions { threads: NonZeroUsize::new(1), num_blocks: Some(1024), ..Default::default() }
}

/// The names of the fixtures that training accepts.
fn trainable() -> Vec<String> {
    let entries = std::fs::read_dir(fixtures()).unwrap();
    let names = entries.map(|entry| entry.unwrap().file_name().into_string().unwrap());
    let spec = |name: &str| Checkpoint::open(&fixtures().join(name), &Default::default()).unwrap().spec;
    let names = Vec::from_iter(names.filter(|name| tokenmill_train::supports(&spec(name)).is_ok()));
    assert!(names.len() >= 45, "only {names:?} can be trained");
    names
}

fn start_with(fixture: &str, overrides: Value, options: &EngineOptions) -> Engine {
    let overrides = CheckpointOptions { overrides: serde_json::from_value(overrides).unwrap(), ..Default::default() };
    Engine::start(&Checkpoint::open(&fixtures().join(fixture), &overrides).unwrap(), options).unwrap()
}

fn start(fixture: &str) -> Engine {
    start_with(fixture, json!({}), &options())
}

/// Random text, to be learnt with cross-entropy.
fn example(seed: u64, len: usize) -> Example {
    let mut rng = fastrand::Rng::with_seed(seed);
    let text: Vec<_> = (0..=len).map(|_| rng.u32(..64)).collect();
    let (tokens, targets) = (text[..len].to_vec(), text[1..].to_vec());
    Example { tokens, targets, weights: Some(vec![1.0; len]), ..Default::default() }
}

fn train(trainer: &mut Trainer, seed: u64) {
    trainer.forward_backward(&[example(seed, 20)], Loss::CrossEntropy).unwrap();
    trainer.step(&AdamW { learning_rate: 0.01, ..Default::default() }).unwrap();
}

/// A trainer whose B is not zero.
fn trained(engine: &Engine) -> Trainer {
    let mut trainer = Trainer::new(engine, &CONFIG).unwrap();
    train(&mut trainer, 0);
    trainer
}

fn with_weights(engine: &Engine, config: &LoraConfig, weights: &AdapterWeights) -> Trainer {
    let root = tempfile::tempdir().unwrap();
    tokenmill_train::save_weights(root.path().join("start"), weights, config, Default::default()).unwrap();
    Trainer::load(engine, root.path().join("start"), false).unwrap()
}

fn flat(weights: &AdapterWeights) -> Vec<f32> {
    weights.modules.values().flat_map(|module| module.a.iter().chain(&module.b)).copied().collect()
}

/// The norm of the difference over the norm of `expected`.
fn relative_error(found: &[f32], expected: &[f32]) -> f64 {
    assert_eq!(found.len(), expected.len());
    let error: f64 = found.iter().zip(expected).map(|(&found, &expected)| f64::from(found - expected).powi(2)).sum();
    (error / expected.iter().map(|&value| f64::from(value).powi(2)).sum::<f64>()).sqrt()
}

#[track_caller]
fn assert_refused<T>(result: anyhow::Result<T>, cause: &str) {
    let error = format!("{:#}", result.err().unwrap_or_else(|| panic!("it was not refused with `{cause}`")));
    assert!(error.contains(cause), "`{error}` does not say `{cause}`");
}
