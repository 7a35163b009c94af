//! What only shows from inside an engine. The server's tests hold whole models against Transformers.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use tokenmill_engine::{Checkpoint, Engine, EngineOptions, Lifecycle, PauseMode, Request, SamplingParams};
use tokenmill_model::Device;

use super::{CARD, device, machine};
use crate::Options;

fn recorded(path: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../engine/tests").join(path)
}

#[test]
#[ignore = "a card's own memory for kernels and graphs varies, so `scripts/test cuda` counts on the stand-in"]
fn sleep_gives_all_memory_back() {
    let _card = CARD.write();
    let device = device(Options::default());
    let free = || device.memory().unwrap().unwrap().free;
    let idle = free();
    let own = Some(Arc::new(device.clone()) as Arc<dyn Device>);
    let options = EngineOptions { device: own, machine: Some(machine()), num_blocks: Some(64), ..Default::default() };
    let checkpoint = Checkpoint::open(&recorded("fixtures/llama3"), &Default::default()).unwrap();
    let engine = Engine::start(&checkpoint, &options).unwrap();
    let adapter = engine.load_adapter(&engine.model().open_adapter(&recorded("adapters/llama-head")).unwrap()).unwrap();
    let answer = || {
        let params = SamplingParams { max_tokens: 3, seed: Some(1), logprobs: Some(1), ..Default::default() };
        let request = Request { adapter: Some(adapter.clone()), ..Request::new(vec![5; 10], params) };
        engine.generate(vec![request]).unwrap().remove(0).samples
    };
    let before = answer();
    assert!(idle - free() > engine.info().cache_bytes);
    engine.sleep(PauseMode::Wait).unwrap();
    assert_eq!(free(), idle);
    engine.wake().unwrap();
    assert_eq!(answer(), before);

    let awake = free();
    engine.update_weights(&recorded("fixtures/llama3")).unwrap();
    assert_eq!(answer(), before);
    assert!(free() >= awake, "the old cache or the old weights are still there");
}
