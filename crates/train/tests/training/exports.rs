//! Against what `scripts/record_exports.py` recorded of PEFT with the very files that training saves.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use tokenmill_engine::{EngineOptions, Precision};
use tokenmill_train::{Loss, Trainer};

use crate::pytorch::starting_point;
use crate::{example, options, start_with};

const FIXTURES: [&str; 9] = [
    "gemma3-vision",
    "gpt-oss",
    "granite-moe",
    "mixtral",
    "qwen2-moe",
    "qwen3-moe-stacked",
    "qwen3-next",
    "qwen3.5",
    "qwen3.5-moe",
];

#[derive(Serialize, Deserialize)]
struct Recording {
    /// As in `training.json`.
    blake3: Value,
    logprobs: Vec<f32>,
}

fn read_json<T: serde::de::DeserializeOwned>(path: &Path) -> T {
    serde_json::from_slice(&std::fs::read(path).unwrap()).unwrap()
}

#[test]
fn peft_gives_the_trainers_logprobs() {
    let temporary = tempfile::tempdir().unwrap();
    let root = std::env::var_os("TOKENMILL_EXPORTS").map_or(temporary.path().into(), PathBuf::from);
    let batch = [example(1, 40)];
    let text = json!({"tokens": batch[0].tokens, "targets": batch[0].targets}).to_string();
    let found = FIXTURES.map(|name| {
        let engine = start_with(name, json!({}), &EngineOptions { precision: Precision::F32, ..options() });
        let folder = root.join(name);
        let mut trainer = starting_point(&engine);
        trainer.save_with(&folder, name, false, &[("example.json", text.as_bytes())]).unwrap();
        assert!(Trainer::load(&engine, &folder, false).unwrap().weights() == trainer.weights(), "{name}");
        let logprobs = trainer.forward(&batch, Loss::CrossEntropy).unwrap().logprobs.remove(0);
        Recording { blake3: read_json::<Value>(&folder.join("training.json"))["blake3"].take(), logprobs }
    });

    let path = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/recordings/exports.json");
    let recordings: BTreeMap<String, Recording> = read_json(&path);
    for (name, found) in FIXTURES.into_iter().zip(found) {
        let expected = &recordings[name];
        assert_eq!(found.blake3, expected.blake3, "{name}: PEFT has not been tried on these files");
        assert_eq!(found.logprobs.len(), expected.logprobs.len());
        let errors = found.logprobs.iter().zip(&expected.logprobs).map(|(found, expected)| (found - expected).abs());
        let error = errors.sum::<f32>() / found.logprobs.len() as f32;
        println!("{name}: {error:e}");
        assert!(error < 5e-5, "{name}: {error}");
    }
}
