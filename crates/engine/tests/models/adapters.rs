//! Adapters from `scripts/record_adapters.py` against PEFT, those that are refused, and how they share an engine.

use std::path::{Path, PathBuf};

use serde::Deserialize;
use serde_json::{Map, Value, json};
use tempfile::TempDir;
use tokenmill_engine::{
    AdapterModules, AdapterWeights, BaseModel, Engine, EngineOptions, PeftAdapter, Precision, Request, SamplingParams,
};

use crate::support::{Errors, Fixture, adapted, options, random_adapter, read_json, sampling, tests_folder, watch};

const CONFIG: &str = "adapter_config.json";
const TENSORS: &str = "adapter_model.safetensors";
const QUERIES: &str = "model.layers.0.self_attn.q_proj";

#[derive(Deserialize)]
struct Recording {
    base: String,
    logprobs: Vec<f32>,
}

fn recorded(name: &str) -> PathBuf {
    tests_folder().join("adapters").join(name)
}

fn all_recorded() -> Vec<PathBuf> {
    let folders: Vec<_> = std::fs::read_dir(recorded("")).unwrap().map(|entry| entry.unwrap().path()).collect();
    assert_eq!(folders.len(), 21, "an adapter is missing, or this count is out of date");
    folders
}

/// A copy of a recorded adapter with some keys of its config replaced, and a part of its tensors' names.
fn altered(name: &str, changes: Value, (old, new): (&str, &str)) -> TempDir {
    let (source, folder) = (recorded(name), tempfile::tempdir().unwrap());
    let mut config: Map<String, Value> = read_json(&source.join(CONFIG));
    config.extend(changes.as_object().unwrap().clone());
    std::fs::write(folder.path().join(CONFIG), Value::from(config).to_string()).unwrap();

    let bytes = std::fs::read(source.join(TENSORS)).unwrap();
    let (header, data) = bytes[8..].split_at(u64::from_le_bytes(bytes[..8].try_into().unwrap()) as usize);
    let header = str::from_utf8(header).unwrap().replace(old, new);
    let renamed = [&(header.len() as u64).to_le_bytes(), header.as_bytes(), data].concat();
    std::fs::write(folder.path().join(TENSORS), renamed).unwrap();
    folder
}

/// For the model that it was recorded on.
fn read(folder: &Path) -> AdapterWeights {
    let config: Value = read_json(&folder.join(CONFIG));
    let base = Fixture::named(config["base_model_name_or_path"].as_str().unwrap());
    AdapterWeights::read(&PeftAdapter::open(folder, Some(&base.checkpoint())).unwrap()).unwrap()
}

#[track_caller]
fn assert_refused(engine: &Engine, folder: &Path, cause: &str) {
    let error = engine.model().open_adapter(folder).and_then(|weights| engine.load_adapter(&weights)).unwrap_err();
    assert!(format!("{error:#}").contains(cause), "{error:#} lacks {cause}");
}

fn score_with(engine: &Engine, fixture: &Fixture, weights: &dyn AdapterModules) -> Vec<f32> {
    let params = SamplingParams { max_tokens: 0, prompt_logprobs: Some(0), ..Default::default() };
    let request = adapted(&fixture.prompt, params, &engine.load_adapter(weights).unwrap());
    let scores = engine.generate(vec![request]).unwrap().remove(0).prompt.scores.unwrap();
    scores.iter().map(|one| one.chosen.logprob).collect()
}

/// A converter reorders, joins and splits these models' matrices, and an adapter knows only Transformers' order.
#[test]
fn an_adapter_fits_a_gguf_file_of_its_model() {
    for name in ["qwen3.5", "qwen3-next", "gemma4-e", "nemotron-h"] {
        let Recording { logprobs, .. } = read_json(&recorded(name).join("expected.json"));
        let fixture = Fixture::named(&format!("gguf-{name}"));
        let engine = fixture.start(&EngineOptions { precision: Precision::F32, ..options() });
        let weights = PeftAdapter::open(recorded(name), Some(&fixture.checkpoint())).unwrap();
        let errors = Errors::between(&score_with(&engine, &fixture, &weights), &logprobs);
        assert!(errors.within(0.0001, 0.001), "{name}: {errors:?}");
    }
}

#[test]
fn logprobs_match_peft() {
    for folder in all_recorded() {
        let Recording { base, logprobs } = read_json(&folder.join("expected.json"));
        let (fixture, weights) = (Fixture::named(&base), read(&folder));
        let effect = Errors::between(&fixture.logprobs, &logprobs).mean;
        assert!(effect > 0.1, "{} changes too little to show a fault: {effect}", folder.display());
        for (precision, mean, p99) in [(Precision::Int16, 0.002, 0.015), (Precision::F32, 0.0001, 0.0005)] {
            let engine = fixture.start(&EngineOptions { precision, ..options() });
            let errors = Errors::between(&score_with(&engine, &fixture, &weights), &logprobs);
            println!("{} in {precision:?}: {errors:?}", folder.display());
            assert!(errors.within(mean, p99));
        }
    }
}

#[test]
fn what_is_written_reads_back_to_the_bit_and_only_experts_are_padded() {
    for folder in all_recorded() {
        let (weights, copy) = (read(&folder), tempfile::tempdir().unwrap());
        let Recording { base, logprobs } = read_json(&folder.join("expected.json"));
        let fixture = Fixture::named(&base);
        weights.write_peft(copy.path().join("new"), BaseModel::new(&base, &fixture.checkpoint().spec)).unwrap();
        let written = read(&copy.path().join("new"));
        let is_expert = |name: &&String| name.contains(".experts.");
        for name in weights.modules.keys().filter(|name| !is_expert(name)) {
            assert!(written.modules[name] == weights.modules[name], "{name} of {}", folder.display());
        }
        let mut shapes: Vec<_> =
            written.modules.keys().filter(is_expert).map(|name| written.modules[name].rank).collect();
        shapes.dedup();
        assert!(shapes.len() <= 1, "PEFT gives all experts one rank");

        let engine = fixture.start(&options());
        assert!(Errors::between(&score_with(&engine, &fixture, &written), &logprobs).within(0.002, 0.015));
    }
}

#[test]
fn a_whole_output_layer_must_be_a_copy_of_the_models() {
    let engine = Fixture::named("llama3").start(&options());
    let trained = altered("llama-head", json!({}), ("", ""));
    let mut bytes = std::fs::read(trained.path().join(TENSORS)).unwrap();
    let start = 8 + u64::from_le_bytes(bytes[..8].try_into().unwrap()) as usize;
    let header: Value = serde_json::from_slice(&bytes[8..start]).unwrap();
    let end = header["base_model.model.lm_head.base_layer.weight"]["data_offsets"][1].as_u64().unwrap() as usize;
    bytes[start + end - 2] ^= 0x10;
    std::fs::write(trained.path().join(TENSORS), bytes).unwrap();
    assert_refused(&engine, trained.path(), "its `lm_head` differs from the model's");
    assert_refused(&engine, altered("llama-head", json!({}), ("[101,36]", "[202,18]")).path(), "if tokens were added");
}

#[test]
fn tinkers_name_for_the_head_and_a_byte_order_mark_change_nothing() {
    let folder = altered("llama-head", json!({}), ("lm_head.lora", "model.unembed_tokens.lora"));
    let config = folder.path().join(CONFIG);
    std::fs::write(&config, format!("\u{feff}{}", std::fs::read_to_string(&config).unwrap())).unwrap();
    let engine = Fixture::named("llama3").start(&options());
    assert!(
        AdapterWeights::read(&engine.model().open_adapter(folder.path()).unwrap()).unwrap()
            == read(&recorded("llama-head"))
    );
}

#[test]
fn what_we_lack_is_refused_by_name() {
    let engine = Fixture::named("llama3").start(&options());
    for (changes, cause) in [
        (json!({"use_dora": true}), "`use_dora` is not supported"),
        (json!({"modules_to_save": ["embed_tokens"]}), "`modules_to_save` is not supported"),
        (json!({"lora_bias": true}), "`lora_bias` is not supported"),
        (json!({"bias": "all"}), "`bias` is \"all\""),
        (json!({"peft_type": "IA3"}), "`peft_type` is IA3"),
        (json!({"init_lora_weights": "pissa_niter_4"}), "changes the base weights"),
        (json!({"r": 4}), "has the rank 3, and the config says 4"),
        (json!({"r": 0}), "`r` must be from 1"),
        (json!({"lora_alpha": null}), "`lora_alpha` is missing"),
        (json!({"lora_alpha": 1e300}), "NaN, infinite or too large"),
        (json!({"rank_pattern": {"q_proj(": 3}}), "the pattern `q_proj(`"),
    ] {
        assert_refused(&engine, altered("llama-head", changes, ("", "")).path(), cause);
    }
    for (renaming, cause) in [
        (("lm_head.lora_A.weight", "model.embed_tokens.lora_embedding_A"), "adapts the embedding"),
        (("lm_head.lora_A.weight", "lm_head.lora_magnitude_vector"), "`lm_head.lora_magnitude_vector` is neither"),
        (("lm_head.lora_A", "score.lora_A"), "`lm_head` has only one of"),
        (("o_proj", "c_proj"), "no linear layer named `model.layers.0.self_attn.c_proj`"),
    ] {
        assert_refused(&engine, altered("llama-head", json!({}), renaming).path(), cause);
    }
    assert_refused(&engine, &recorded("mistral-rslora"), "is for another model");

    let folder = altered("llama-head", json!({}), ("", ""));
    std::fs::rename(folder.path().join(TENSORS), folder.path().join("adapter_model.bin")).unwrap();
    assert_refused(&engine, folder.path(), ".bin files are not read");
}

#[test]
fn a_file_that_is_saved_over_while_it_loads_is_refused_unless_it_is_replaced_whole() {
    let engine = Fixture::named("llama3").start(&options());
    let folder = altered("llama-head", json!({}), ("", ""));
    let path = folder.path().join(TENSORS);
    let bytes = std::fs::read(&path).unwrap();
    // The clock of a file system ticks too slowly to tell two quick writes apart.
    let age = || std::fs::File::open(&path).unwrap().set_modified(std::time::UNIX_EPOCH).unwrap();
    for written in [bytes.len(), bytes.len() / 2] {
        std::fs::write(&path, &bytes).unwrap();
        age();
        let opened = engine.model().open_adapter(folder.path()).unwrap();
        std::fs::write(&path, &bytes[..written]).unwrap();
        assert!(format!("{:#}", engine.load_adapter(&opened).unwrap_err()).contains("was changed on disk"));
    }

    std::fs::write(&path, &bytes).unwrap();
    let opened = engine.model().open_adapter(folder.path()).unwrap();
    let replacement = folder.path().join("new");
    std::fs::write(&replacement, "").unwrap();
    std::fs::rename(&replacement, &path).unwrap();
    assert!(AdapterWeights::read(&opened).unwrap() == read(&recorded("llama-head")));
}

#[test]
fn weights_that_are_not_finite_or_not_whole_are_refused() {
    let engine = Fixture::named("llama3").start(&options());
    let good = read(&recorded("llama-head"));
    let faults: [fn(&mut tokenmill_engine::ModuleWeights); _] = [
        |module| module.a[5] = f32::NAN,
        |module| module.b[5] = f32::INFINITY,
        |module| module.a.push(0.0),
        |module| module.b.push(0.0),
        |module| module.rank = 0,
    ];
    for fault in faults {
        let mut weights = good.clone();
        fault(weights.modules.get_mut(QUERIES).unwrap());
        assert!(format!("{:#}", engine.load_adapter(&weights).unwrap_err()).contains(QUERIES));
    }
    assert!(engine.load_adapter(&AdapterWeights::default()).is_err());
}

#[test]
fn each_version_has_its_own_cache_and_identical_prompts_share_one_prefill() {
    let fixture = Fixture::named("llama3");
    let (engine, params) = (fixture.start(&options()), SamplingParams { prompt_logprobs: Some(2), ..sampling(1, 2) });
    let steps = watch(&engine);
    for adapter in [None, Some(random_adapter(&engine, 1)), Some(random_adapter(&engine, 1))] {
        let request = || Request { adapter: adapter.clone(), ..Request::new(fixture.prompt.clone(), params.clone()) };
        let outputs = engine.generate(std::iter::repeat_with(request).take(8).collect()).unwrap();
        assert!(outputs.iter().all(|output| output.prompt.scores == outputs[0].prompt.scores));
        // Of 300 tokens, 288 are in whole blocks; and the first token after them is scored from the last of those.
        assert_eq!(steps.try_iter().map(|step| step.computed_prompt_tokens).sum::<usize>(), 300 + 7 * (300 - 272));
    }
}

#[test]
fn a_cap_on_adapters_serves_them_in_order_and_lets_the_base_pass() {
    let engine = Fixture::named("llama3").start(&EngineOptions { max_adapters: 1, ..options() });
    let (first, second, steps) = (random_adapter(&engine, 1), random_adapter(&engine, 2), watch(&engine));
    let mut requests: Vec<_> = [&first, &first, &second, &first].map(|one| adapted(&[5], sampling(1, 2), one)).into();
    requests.push(Request::new(vec![5], sampling(1, 2)));
    engine.generate(requests).unwrap();
    let busy = steps.try_iter().filter(|step| step.running > 0);
    let turns: Vec<_> = busy.map(|step| (step.running, Vec::from_iter(step.running_adapters))).collect();
    assert_eq!(turns, [(3, vec![first.version()]), (1, vec![second.version()]), (1, vec![first.version()])]);
}
