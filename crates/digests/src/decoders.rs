//! Logits, prompt logprobs and seeded samples, for every fixture and adapter.

use tokenmill_engine::{Adapter, CacheFormat, Engine, EngineOptions, LogprobsMode, Request, SamplingParams};

use crate::{Digests, PRECISIONS, engine_options, folders_in, in_repository, open_fixture, random_tokens};

/// Past a tile of attention, and past every fixture's sliding window.
const PROMPT_LEN: usize = 270;

/// The prompt's scores, and two samples' tokens with the scores of their best alternatives.
fn results(engine: &Engine, prompt_len: usize, adapter: Option<Adapter>) -> Vec<f32> {
    let params = SamplingParams {
        n: 2,
        seed: Some(7),
        top_p: 0.9,
        max_tokens: 6,
        ignore_eos: true,
        logprobs: Some(20),
        prompt_logprobs: Some(0),
        ..Default::default()
    };
    let request = Request { adapter, ..Request::new(random_tokens(prompt_len), params) };
    let output = engine.generate(vec![request]).unwrap().remove(0);
    let mut values: Vec<_> = output.prompt.scores.unwrap().iter().map(|scores| scores.chosen.logprob).collect();
    for token in output.samples.iter().flat_map(|sample| &sample.tokens) {
        values.push(token.id as f32);
        values.extend(token.scores.as_ref().unwrap().top.iter().map(|alternative| alternative.logprob));
    }
    values
}

#[test]
fn fixtures() {
    let mut digests = Digests::default();
    for name in folders_in("crates/engine/tests/fixtures") {
        let checkpoint = open_fixture(&name);
        for precision in PRECISIONS {
            for (format, logprobs_mode) in
                [(CacheFormat::Native, LogprobsMode::RawLogits), (CacheFormat::Fp8, LogprobsMode::default())]
            {
                let options = EngineOptions { cache_format: Some(format), logprobs_mode, ..engine_options(precision) };
                let engine = Engine::start(&checkpoint, &options).unwrap();
                digests.add((&name, precision, format), results(&engine, PROMPT_LEN, None));
            }
        }
    }
    digests.check("fixtures");
}

#[test]
fn adapters() {
    let mut digests = Digests::default();
    for name in folders_in("crates/engine/tests/adapters") {
        let folder = in_repository("crates/engine/tests/adapters").join(&name);
        let recording: serde_json::Value =
            serde_json::from_slice(&std::fs::read(folder.join("expected.json")).unwrap()).unwrap();
        let checkpoint = open_fixture(recording["base"].as_str().unwrap());
        for precision in PRECISIONS {
            let engine = Engine::start(&checkpoint, &engine_options(precision)).unwrap();
            let adapter = engine.load_adapter(&engine.model().open_adapter(&folder).unwrap()).unwrap();
            digests.add((&name, precision), results(&engine, 40, Some(adapter)));
        }
    }
    digests.check("adapters");
}

#[cfg(feature = "gpu")]
#[test]
#[ignore = "a GPU's bits are its driver's own: record them before a refactor, and compare on the same machine"]
fn lavapipe() {
    use tokenmill_gpu::GpuDevice;

    let mut digests = Digests::default();
    let options = engine_options(tokenmill_engine::Precision::F32);
    let device = GpuDevice::open(0, options.machine().unwrap(), options.precision).unwrap();
    for name in ["gemma3", "qwen3-moe"] {
        let options = EngineOptions { device: Some(std::sync::Arc::new(device.clone())), ..options.clone() };
        digests.add(name, results(&Engine::start(&open_fixture(name), &options).unwrap(), 40, None));
    }
    digests.check("lavapipe");
}
