//! An adapter's weights after two steps, which depend on every gradient.

use tokenmill_engine::Engine;
use tokenmill_train::{AdamW, Example, LoraConfig, Loss, Trainer};

use crate::{Digests, PRECISIONS, engine_options, open_fixture, random_tokens};

const FIXTURES: [&str; 8] = [
    "gemma3",
    "gpt-oss",
    "llama3-biases-f32",
    "mistral-window",
    "phi3-partial-rotary",
    "qwen3-moe",
    "qwen3.5-moe",
    "w4a16",
];

#[test]
fn gradients() {
    let text = random_tokens(41);
    let example = Example {
        tokens: text[..40].to_vec(),
        targets: text[1..].to_vec(),
        weights: Some(vec![1.0; 40]),
        ..Default::default()
    };
    let mut digests = Digests::default();
    for name in FIXTURES {
        for precision in PRECISIONS {
            let engine = Engine::start(&open_fixture(name), &engine_options(precision)).unwrap();
            let config = LoraConfig { rank: 2, seed: Some(1), ..Default::default() };
            let mut trainer = Trainer::new(&engine, &config).unwrap();
            let mut values = Vec::new();
            for _ in 0..2 {
                trainer.forward_backward(std::slice::from_ref(&example), Loss::CrossEntropy).unwrap();
                values.push(trainer.step(&AdamW { learning_rate: 0.01, ..Default::default() }).unwrap() as f32);
            }
            for module in trainer.weights().modules.into_values() {
                values.extend(module.a.into_iter().chain(module.b));
            }
            digests.add((name, precision), values);
        }
    }
    digests.check("gradients");
}
