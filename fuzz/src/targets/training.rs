//! Adapters, and the checkpoints of training.

use std::collections::BTreeMap;
use std::fs;
use std::sync::LazyLock;

use serde_json::Value;
use tokenmill_engine::{AdapterWeights, Checkpoint, Engine, PeftAdapter};
use tokenmill_model::{Module, RowMap, pack_adapter};
use tokenmill_train::{LoraConfig, Trainer};

use super::models::{cpu, open, start};
use crate::folder::{Fixtures, listing, repository};

static ADAPTERS: LazyLock<Fixtures> =
    LazyLock::new(|| Fixtures::read(&repository().join("crates/engine/tests/adapters"), |_| true));
/// Some adapters have copies of their models' output layers, or stacks that only their models explain.
static BASES: LazyLock<Vec<Checkpoint>> = LazyLock::new(|| {
    let base = |folder: std::path::PathBuf| {
        let recording: Value = serde_json::from_slice(&fs::read(folder.join("expected.json")).unwrap()).unwrap();
        open(recording["base"].as_str().unwrap())
    };
    listing(&repository().join("crates/engine/tests/adapters")).into_iter().map(base).collect()
});
static ENGINE: LazyLock<Engine> = LazyLock::new(|| start("llama3"));
static STATES: LazyLock<Fixtures> = LazyLock::new(|| {
    let config = LoraConfig { rank: 2, alpha: 8.0, seed: Some(1), attention: false, mlp: true, head: true };
    let parent = tempfile::tempdir().unwrap();
    Trainer::new(&ENGINE, &config).unwrap().save(parent.path().join("state"), "tiny").unwrap();
    Fixtures::read(parent.path(), |_| true)
});

pub fn adapter_seeds() -> Vec<Vec<u8>> {
    ADAPTERS.seeds()
}

/// An adapter that fits some model can be written, and from then on reads back the same.
pub fn adapter(input: &[u8]) -> bool {
    let read =
        |folder| BASES.iter().find_map(|base| AdapterWeights::read(&PeftAdapter::open(&folder, Some(base)).ok()?).ok());
    let Some(weights) = ADAPTERS.unpack(input).and_then(read) else { return false };
    let mut modules = BTreeMap::new();
    for (id, (name, module)) in weights.modules.iter().enumerate() {
        let (inputs, outputs) = (module.a.len() / module.rank, module.b.len() / module.rank);
        modules.insert(
            name.clone(),
            Module { inputs, outputs, parts: vec![(id, RowMap::range(0..outputs))], is_absorbed: false },
        );
    }
    if pack_adapter(&weights, &modules, &cpu()).is_err() {
        return false;
    }
    let rewritten = |weights: &AdapterWeights| {
        let copy = tempfile::tempdir().unwrap();
        weights.write_peft(&copy, Default::default()).unwrap();
        AdapterWeights::read(&PeftAdapter::open(&copy, None).unwrap()).unwrap()
    };
    let once = rewritten(&weights);
    assert!(rewritten(&once).modules.into_values().eq(once.modules.into_values()));
    true
}

pub fn state_seeds() -> Vec<Vec<u8>> {
    STATES.seeds()
}

/// The manifest's hashes are put right, or nothing behind them would be read.
pub fn state(input: &[u8]) -> bool {
    let Some(folder) = STATES.unpack(input) else { return false };
    let path = folder.path().join("training.json");
    if let Ok(Value::Object(mut manifest)) = serde_json::from_slice(&fs::read(&path).unwrap_or_default()) {
        for name in ["adapter_config.json", "adapter_model.safetensors", "optimizer.safetensors"] {
            if let Some(hash) = manifest.get_mut("blake3").and_then(|hashes| hashes.get_mut(name)) {
                *hash = blake3::hash(&fs::read(folder.path().join(name)).unwrap_or_default()).to_string().into();
            }
        }
        fs::write(&path, Value::Object(manifest).to_string()).unwrap();
    }
    // A reader locks the checkpoint's parent, which would be everybody's temporary folder.
    let parent = tempfile::tempdir().unwrap();
    let moved = parent.path().join("state");
    fs::rename(folder.keep(), &moved).unwrap();
    Trainer::load(&ENGINE, &moved, true).map(|mut trainer| trainer.step(&Default::default())).is_ok()
}
