//! Against what `scripts/record_training.py` recorded of PEFT with PyTorch.

use std::path::Path;

use safetensors::SafeTensors;
use serde_json::{Value, json};
use tokenmill_engine::{Engine, EngineOptions, MaxModelLen, Precision};
use tokenmill_train::{AdamW, Example, LoraConfig, Loss, Trainer};

use crate::{CONFIG, flat, options, relative_error, start_with, with_weights};

const STEPS: [(&[(&str, Loss)], f64); 3] = [
    (&[("cross_entropy", Loss::CrossEntropy)], 0.0),
    (&[("importance_sampling", Loss::ImportanceSampling), ("ppo", Loss::Ppo { low: 0.8, high: 1.2 })], 5.0),
    (&[("cispo", Loss::Cispo { low: 0.8, high: 1.2 })], 1e6),
];
const ADAMW: AdamW =
    AdamW { learning_rate: 0.01, beta1: 0.8, beta2: 0.9, eps: 0.01, weight_decay: 0.5, grad_clip_norm: 0.0 };

/// Each with the relative error that it is allowed.
const FLOATS: (Precision, f64) = (Precision::F32, 2e-4);
const BOTH: &[(Precision, f64)] = &[FLOATS, (Precision::Int16, 2e-2)];

struct Recording<'a>(SafeTensors<'a>);

impl Recording<'_> {
    fn get(&self, name: &str) -> Option<Vec<f32>> {
        Some(self.0.tensor(name).ok()?.data().as_chunks().0.iter().map(|&bytes| f32::from_le_bytes(bytes)).collect())
    }

    /// One field of every example of a loss.
    fn joined(&self, loss: &str, field: &str) -> Vec<f32> {
        (0..).map_while(|index| self.get(&format!("{loss}.{index}.{field}"))).flatten().collect()
    }

    fn example(&self, loss: &str, index: usize) -> Option<Example> {
        let field = |field: &str| self.get(&format!("{loss}.{index}.{field}"));
        let ids = |name| Some(field(name)?.into_iter().map(|id| id as u32).collect());
        let (factors, sampled_logprobs) = (field("factors"), field("sampled"));
        let (weights, advantages) = if sampled_logprobs.is_some() { (None, factors) } else { (factors, None) };
        Some(Example { tokens: ids("tokens")?, targets: ids("targets")?, weights, advantages, sampled_logprobs })
    }
}

pub fn starting_point(engine: &Engine) -> Trainer {
    let config = LoraConfig { rank: 2, alpha: 3.0, ..CONFIG };
    let mut weights = Trainer::new(engine, &config).unwrap().weights();
    let values = weights.modules.values_mut().flat_map(|module| module.a.iter_mut().chain(&mut module.b));
    values.zip(0i64..).for_each(|(value, i)| *value = ((i * i * 31 + i * 7) % 257 - 128) as f32 / 1024.0);
    with_weights(engine, &config, &weights)
}

fn check(name: &str, fixture: &str, overrides: Value, context: usize, precisions: &[(Precision, f64)]) {
    let path = Path::new(env!("CARGO_MANIFEST_DIR")).join(format!("tests/recordings/{name}.safetensors"));
    let bytes = std::fs::read(path).unwrap();
    let recording = Recording(SafeTensors::deserialize(&bytes).unwrap());
    for (precision, tolerance) in precisions.iter().copied() {
        let mut worst: f64 = 0.0;
        let mut close = |what: &str, found: &[f32], expected: &[f32]| {
            let error = relative_error(found, expected);
            worst = worst.max(error);
            assert!(error < tolerance, "{name} in {precision:?}: the error in {what} is {error}");
        };
        let max_model_len = MaxModelLen::Exactly(context);
        let options = EngineOptions { precision, max_model_len, allow_long_context: true, ..options() };
        let mut trainer = starting_point(&start_with(fixture, overrides.clone(), &options));
        let start = flat(&trainer.weights());

        for (step, (losses, grad_clip_norm)) in STEPS.into_iter().enumerate() {
            for &(loss_name, loss) in losses {
                let examples: Vec<_> = (0..).map_while(|index| recording.example(loss_name, index)).collect();
                let found = trainer.forward_backward(&examples, loss).unwrap();
                close("logprobs", &found.logprobs.concat(), &recording.joined(loss_name, "logprobs"));
                // Terms of both signs cancel, so the error is measured against their sizes.
                let size: f32 = recording.joined(loss_name, "factors").iter().map(|factor| factor.abs()).sum();
                let error = found.loss as f32 - recording.joined(loss_name, "loss").iter().sum::<f32>();
                close(loss_name, &[size + error], &[size]);
            }
            if step == 0 {
                let mut expected = &recording.get("gradients").unwrap()[..];
                for (module, found) in trainer.gradients().modules {
                    close(&format!("{module}'s A"), &found.a, expected.split_off(..found.a.len()).unwrap());
                    close(&format!("{module}'s B"), &found.b, expected.split_off(..found.b.len()).unwrap());
                }
            }
            let norm = trainer.step(&AdamW { grad_clip_norm, ..ADAMW }).unwrap();
            close("the norm", &[norm as f32], &recording.get(&format!("norm.{step}")).unwrap());
        }
        let change = |end: Vec<f32>| end.iter().zip(&start).map(|(end, start)| end - start).collect::<Vec<_>>();
        close("the weights' change", &change(flat(&trainer.weights())), &change(recording.get("weights").unwrap()));
        println!("{name} in {precision:?}: the largest relative error is {worst:e}");
    }
}

#[test]
fn llama() {
    check("llama", "llama3", json!({}), 128, BOTH);
}

#[test]
fn llama_with_biases() {
    check("llama-biases", "llama3-biases-f32", json!({}), 128, BOTH);
}

#[test]
fn mistral() {
    check("mistral", "mistral-window", json!({}), 128, BOTH);
}

#[test]
fn qwen2_with_an_example_of_several_pieces() {
    check("qwen2", "qwen2-yarn-window", json!({}), 1100, BOTH);
}

#[test]
fn qwen3() {
    check("qwen3", "qwen3-yarn", json!({}), 128, BOTH);
}

#[test]
fn gemma3() {
    check("gemma3", "gemma3", json!({}), 128, BOTH);
}

#[test]
fn phi3() {
    check("phi3", "phi3-partial-rotary", json!({}), 128, BOTH);
}

#[test]
fn qwen3_moe() {
    check("qwen3-moe", "qwen3-moe", json!({}), 128, BOTH);
}

/// The router's gradient is the same code at either precision.
#[test]
fn qwen3_moe_without_renormalizing() {
    check("qwen3-moe-unnormalized", "qwen3-moe", json!({"norm_topk_prob": false}), 128, &[FLOATS]);
}

#[test]
fn qwen3_5_with_an_example_of_several_pieces() {
    check("qwen3.5", "qwen3.5", json!({}), 2100, BOTH);
}

#[test]
fn qwen3_5_moe() {
    check("qwen3.5-moe", "qwen3.5-moe", json!({}), 128, BOTH);
}

#[test]
fn qwen3_next() {
    check("qwen3-next", "qwen3-next", json!({}), 128, BOTH);
}

#[test]
fn gpt_oss() {
    check("gpt-oss", "gpt-oss", json!({}), 128, BOTH);
}

#[test]
fn qwen2_moe() {
    check("qwen2-moe", "qwen2-moe", json!({}), 128, BOTH);
}

#[test]
fn mixtral() {
    check("mixtral", "mixtral", json!({}), 128, BOTH);
}
