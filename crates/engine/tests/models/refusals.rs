//! A checkpoint that cannot be run as it is meant is refused at start, by name.

use std::fs;
use std::path::PathBuf;

use serde_json::{Map, Value, json};
use tempfile::TempDir;
use tokenmill_engine::{Checkpoint, CheckpointOptions, Engine, EngineOptions, MaxModelLen};

use crate::support::{Fixture, options, overriding, read_json};

const WEIGHTS: &str = "model.safetensors";

/// A copy of a fixture, to be damaged.
struct Copy(TempDir);

impl Copy {
    fn of(name: &str) -> Self {
        let copy = Self(tempfile::tempdir().unwrap());
        for entry in fs::read_dir(Fixture::named(name).folder()).unwrap().map(Result::unwrap) {
            fs::copy(entry.path(), copy.0.path().join(entry.file_name())).unwrap();
        }
        copy
    }

    fn path(&self, file: &str) -> PathBuf {
        self.0.path().join(file)
    }

    fn edit(self, file: &str, change: impl FnOnce(&mut Vec<u8>)) -> Self {
        let mut bytes = fs::read(self.path(file)).unwrap_or_default();
        change(&mut bytes);
        fs::write(self.path(file), bytes).unwrap();
        self
    }

    fn remove(self, file: &str) -> Self {
        fs::remove_file(self.path(file)).unwrap();
        self
    }

    /// Replaces the first occurrence of some text with another of the same length.
    fn replace(self, file: &str, from: &str, to: &str) -> Self {
        self.edit(file, |bytes| {
            let at = bytes.windows(from.len()).position(|window| window == from.as_bytes()).unwrap();
            bytes[at..at + from.len()].copy_from_slice(to.as_bytes());
        })
    }

    /// Overwrites the first bytes of a tensor.
    fn poke(self, tensor: &str, value: &[u8]) -> Self {
        self.edit(WEIGHTS, |bytes| {
            let data = 8 + u64::from_le_bytes(bytes[..8].try_into().unwrap()) as usize;
            let header: Value = serde_json::from_slice(&bytes[8..data]).unwrap();
            let at = data + header[tensor]["data_offsets"][0].as_u64().unwrap() as usize;
            bytes[at..at + value.len()].copy_from_slice(value);
        })
    }

    /// Lists one more tensor, which has the bytes of `twin`.
    fn add_tensor(self, name: &str, twin: &str) -> Self {
        self.edit(WEIGHTS, |bytes| {
            let start = 8 + u64::from_le_bytes(bytes[..8].try_into().unwrap()) as usize;
            let mut header: Value = serde_json::from_slice(&bytes[8..start]).unwrap();
            let mut data = bytes[start..].to_vec();
            let [from, to] = [0, 1].map(|end| header[twin]["data_offsets"][end].as_u64().unwrap() as usize);
            header[name] = header[twin].clone();
            header[name]["data_offsets"] = json!([data.len(), data.len() + to - from]);
            data.extend_from_within(from..to);
            let header = header.to_string();
            *bytes = [&(header.len() as u64).to_le_bytes(), header.as_bytes(), &data].concat();
        })
    }

    fn start(&self, checkpoint: &CheckpointOptions) -> anyhow::Result<Engine> {
        Engine::start(&Checkpoint::open(self.0.path(), checkpoint)?, &options())
    }

    #[track_caller]
    fn is_refused(&self, phrases: &[&str]) {
        assert_says(self.start(&Default::default()), phrases);
    }
}

#[track_caller]
fn assert_says(result: anyhow::Result<Engine>, phrases: &[&str]) {
    let Err(error) = result else { panic!("it started, and should have said {phrases:?}") };
    let message = format!("{error:#}");
    assert!(phrases.iter().all(|phrase| message.contains(phrase)), "{phrases:?} are not all in: {message}");
}

#[track_caller]
fn refuses_config(fixture: &str, overrides: Value, phrases: &[&str]) {
    assert_says(Copy::of(fixture).start(&overriding(overrides)), phrases);
}

#[test]
fn an_unknown_architecture() {
    refuses_config(
        "llama3",
        json!({"architectures": ["MambaForCausalLM"]}),
        &["`MambaForCausalLM`", "Qwen3ForCausalLM"],
    );
    Copy::of("gguf-llama").replace("model.gguf", "llama", "mamba").is_refused(&["`mamba` is not supported", "qwen3"]);
}

#[test]
fn an_unknown_scheme() {
    let weights = |weights: Value| json!({"config_groups": {"group_0": {"weights": weights}}});
    let cases = [
        ("awq", json!({"quant_method": "bitsandbytes"}), "`bitsandbytes` is not supported; compressed-tensors"),
        ("awq", json!({"version": "gemv"}), "`gemv` layout"),
        ("gptq-4bit", json!({"bits": 3}), "3 bits"),
        ("gptq-4bit", json!({"checkpoint_format": "marlin"}), "`marlin`"),
        ("gptq-4bit", json!({"dynamic": {"+:.*up_proj": {"bits": 8}}}), "`dynamic`"),
        ("fp8-dynamic", weights(json!({"num_bits": 4})), "4-bit float"),
        ("fp8-dynamic", weights(json!({"strategy": "tensor_group"})), "`tensor_group`"),
        ("fp8-dynamic", json!({"transform_config": {"config_groups": {}}}), "`transform_config`"),
        ("fp8-dynamic", json!({"sparsity_config": {"format": "sparse-24-bitmask"}}), "`sparse-24-bitmask`"),
        ("fp8-static-kv", json!({"kv_cache_scheme": {"type": "int"}}), "`kv_cache_scheme`"),
        ("w8a8", Value::Null, "no `quantization_config`"),
    ];
    for (fixture, settings, phrase) in cases {
        refuses_config(fixture, json!({"quantization_config": settings}), &[phrase]);
    }
    Copy::of("gptq-v2").poke("model.layers.1.mlp.down_proj.g_idx", &[2]).is_refused(&["down_proj.g_idx", "desc_act"]);
}

#[test]
fn a_config_key_that_would_change_the_result() {
    let cases = [
        (json!({"final_logit_softcapping": 30.0}), "`final_logit_softcapping`"),
        (json!({"use_bidirectional_attention": true}), "`use_bidirectional_attention`"),
        (json!({"shared_expert_intermediate_size": 64}), "`shared_expert_intermediate_size`"),
        (json!({"lm_head_bias": true}), "`lm_head_bias`"),
        (json!({"is_causal": false}), "`is_causal`"),
        (json!({"hidden_act": "relu2"}), "`relu2`"),
        (json!({"layer_types": ["full_attention", "linear_attention"]}), "`linear_attention`"),
        (json!({"rope_scaling": {"rope_type": "dynamic"}}), "dynamic NTK"),
        (json!({"rope_scaling": {"rope_type": "axial"}}), "`axial`"),
        (json!({"rope_scaling": {"mrope_section": [4, 6, 6]}}), "`mrope_section`"),
        (json!({"partial_rotary_factor": 0.5}), "no `partial_rotary_factor`"),
        (json!({"head_dim": 640}), "head size is 640"),
        (json!({"num_key_value_heads": 2}), "3 attention heads cannot share 2"),
        (json!({"hidden_size": "wide"}), "`hidden_size` is not valid"),
    ];
    for (overrides, phrase) in cases {
        refuses_config("llama3", overrides, &["config.json", phrase]);
    }
    refuses_config("gemma3-vision", json!({"attn_logit_softcapping": 50.0}), &["`attn_logit_softcapping`"]);
    let unknown = Copy::of("gguf-llama").replace("model.gguf", "attention.value_length", "attention.clamp_values");
    unknown.is_refused(&["`llama.attention.clamp_values` is not supported"]);
}

#[test]
fn a_gguf_file_that_differs_from_its_family() {
    // A key is followed by its type, which is 4 for a u32, and then by its value.
    let cases = [
        ("gguf-deepseek2", "gating_func\x04\0\0\0\x02", "gating_func\x04\0\0\0\x01", "`expert_gating_func` 1"),
        ("gguf-deepseek2", "exp_probs_b", "exp_probs_c", "DeepSeek V2's routing"),
        ("gguf-gemma4-e", "rope_freqs", "rope_FREQS", "no tensor `rope_freqs.weight`"),
        ("gguf-qwen3.5", "inner_size\x04\0\0\0\x3C", "inner_size\x04\0\0\0\x3D", "61 / 6, which is not whole"),
        ("gguf-qwen3.5", "predict_layers\x04\0\0\0\x01", "predict_layers\x04\0\0\0\x05", "no layers"),
        ("gguf-qwen3.5", "tokenizer.ggml.model", "prism.hadamard.model", "`prism.hadamard.model` is not supported"),
        ("gguf-glm4-moe", "1.ffn_up_shexp", "1.ffn_UP_shexp", "no tensor `blk.1.ffn_up_shexp.weight`"),
    ];
    for (fixture, from, to, phrase) in cases {
        Copy::of(fixture).replace("model.gguf", from, to).is_refused(&[phrase]);
    }
}

#[test]
fn such_keys_are_harmless_when_they_are_off() {
    let off = json!({"shared_expert_intermediate_size": 0, "attn_logit_softcapping": null, "use_mrope": false});
    let engine = Copy::of("qwen3-moe").start(&overriding(off)).unwrap();
    assert!(Fixture::named("qwen3-moe").errors(&engine).within(0.01, 0.1));
}

#[test]
fn a_missing_tensor_or_file() {
    refuses_config("mistral-window", json!({"num_hidden_layers": 3}), &["no tensor `model.layers.2."]);
    refuses_config("llama3", json!({"attention_bias": true}), &["no tensor", "q_proj.bias`"]);
    refuses_config("llama3", json!({"tie_word_embeddings": false}), &["no tensor `lm_head.weight`"]);
    Copy::of("w8a8").replace(WEIGHTS, "up_proj.weight_scale", "up_proj.weight_scalE").is_refused(&["weight_scale`"]);
    Copy::of("awq").replace(WEIGHTS, "qzeros", "qzeroS").is_refused(&["has no zero points"]);
    Copy::of("gguf-qwen2").replace("model.gguf", "1.ffn_up", "1.ffn_UP").is_refused(&["`blk.1.ffn_up.weight`"]);
    let shard = "model-00002-of-00002.safetensors";
    Copy::of("llama3").remove(shard).is_refused(&[shard, "missing"]);
    Copy::of("llama3").remove("config.json").is_refused(&["no config.json"]);
    Copy::of("awq").remove(WEIGHTS).edit("pytorch_model.bin", |_| {}).is_refused(&[".bin files are not read"]);
}

#[test]
fn a_tensor_that_the_model_has_no_place_for() {
    let with = |name| Copy::of("mistral-window").add_tensor(name, "model.norm.weight");
    for name in ["model.layers.0.self_attn.attn_sub_norm.weight", "model.norm.bias", "lm_head.bias"] {
        with(name).is_refused(&[name]);
    }
    for name in ["model.layers.0.self_attn.rotary_emb.inv_freq", "vision_tower.norm.weight", "score.weight"] {
        with(name).start(&Default::default()).unwrap();
    }
    let shallow = Copy::of("mistral-window").replace("config.json", r#"layers": 2"#, r#"layers": 1"#);
    shallow.is_refused(&["has no place for the tensors `model.layers.1."]);
    for fixture in ["mistral-window", "gguf-qwen2"] {
        Copy::of(fixture).start(&overriding(json!({"num_hidden_layers": 1}))).unwrap();
    }
}

#[test]
fn a_stored_output_layer_is_used_though_the_config_says_tied() {
    let engine = Copy::of("mistral-window").start(&overriding(json!({"tie_word_embeddings": true}))).unwrap();
    assert!(Fixture::named("mistral-window").errors(&engine).within(0.01, 0.1));

    let copied = Copy::of("gemma3").add_tensor("lm_head.weight", "model.embed_tokens.weight");
    let bytes = |copy: Copy| copy.start(&Default::default()).unwrap().info().weight_bytes;
    assert_eq!(bytes(copied), bytes(Copy::of("gemma3")));
}

#[test]
fn another_familys_keys_are_ignored_as_transformers_ignores_them() {
    let foreign = json!({"query_pre_attn_scalar": 1});
    for fixture in ["llama3", "mistral-window", "qwen2-yarn-window", "qwen3-moe"] {
        let engine = Copy::of(fixture).start(&overriding(foreign.clone())).unwrap();
        assert!(Fixture::named(fixture).errors(&engine).within(0.01, 0.1), "{fixture}");
    }
}

#[test]
fn a_misshapen_tensor() {
    for fixture in ["mistral-window", "fp8-dynamic", "w4a16", "awq", "gptq-v2", "gguf-qwen2"] {
        refuses_config(fixture, json!({"intermediate_size": 64}), &["the tensor `", "and the config calls for"]);
    }
    refuses_config("llama3", json!({"vocab_size": 128}), &["embed_tokens.weight", "[101, 36]", "[128, 36]"]);
    refuses_config("awq", json!({"quantization_config": {"group_size": 32}}), &["scales", "the config calls for"]);
}

#[test]
fn a_nan_scale_or_weight() {
    // These two bytes are NaN as bf16, as f16 and as FP8.
    let nan = [0xFF, 0x7F];
    let cases = [
        ("fp8-dynamic", "model.layers.1.mlp.up_proj", "weight_scale"),
        ("fp8-dynamic", "model.layers.1.mlp.up_proj", "weight"),
        ("w4a16", "model.layers.0.self_attn.o_proj", "weight_scale"),
        ("awq", "model.layers.0.self_attn.v_proj", "scales"),
        ("awq", "model.layers.0.self_attn.v_proj", "bias"),
        ("fp8-static-kv", "model.layers.1.self_attn", "v_scale"),
        ("mistral-window", "model.layers.1.mlp.down_proj", "weight"),
        ("mistral-window", "model.norm", "weight"),
    ];
    for (fixture, module, leaf) in cases {
        Copy::of(fixture).poke(&format!("{module}.{leaf}"), &nan).is_refused(&[module, "NaN"]);
    }
    let blocks = Copy::of("gguf-qwen2").edit("model.gguf", |bytes| {
        let middle = bytes.len() / 2;
        bytes[middle..middle + 1000].fill(0xFF);
    });
    blocks.is_refused(&["model.layers.", "NaN"]);
}

#[test]
fn a_cut_off_file() {
    for (fixture, file) in [("awq", WEIGHTS), ("gguf-qwen2", "model.gguf")] {
        let len = fs::metadata(Copy::of(fixture).path(file)).unwrap().len() as usize;
        for kept in [5, 100, len / 2, len - 40] {
            Copy::of(fixture).edit(file, |bytes| bytes.truncate(kept)).is_refused(&[file, "is cut off"]);
        }
        Copy::of(fixture).edit(file, Vec::clear).is_refused(&[file, "is cut off"]);
    }
    Copy::of("awq").edit("config.json", |bytes| bytes.truncate(50)).is_refused(&["config.json is not a JSON object"]);
    let page = b"<!DOCTYPE html><html>Sign in</html>";
    Copy::of("awq").edit(WEIGHTS, |bytes| *bytes = page.into()).is_refused(&["is not a safetensors file"]);
}

#[test]
fn a_git_lfs_pointer() {
    let pointer = format!("version https://git-lfs.github.com/spec/v1\noid sha256:{}\nsize 70000\n", "0".repeat(64));
    for (fixture, file) in [("awq", WEIGHTS), ("gguf-qwen2", "model.gguf")] {
        Copy::of(fixture).edit(file, |bytes| *bytes = pointer.clone().into()).is_refused(&[file, "git lfs pull"]);
    }
}

#[test]
fn a_model_or_context_too_large_for_memory() {
    let huge = overriding(json!({"hidden_size": 1 << 18, "intermediate_size": 1 << 25}));
    let start = Copy::of("llama3").start(&CheckpointOptions { dummy_weights: true, ..huge });
    assert_says(start, &["the model is too large", "GiB", "quantised checkpoint"]);

    let checkpoint = Fixture::named("llama3").checkpoint();
    let start = |num_blocks, max_model_len| {
        Engine::start(&checkpoint, &EngineOptions { num_blocks: Some(num_blocks), max_model_len, ..options() })
    };
    assert_says(start(1 << 40, MaxModelLen::Auto), &["does not fit"]);
    assert_says(start(4, MaxModelLen::Exactly(100)), &["enough for 64 tokens", "--max-model-len"]);
    assert_says(start(64, MaxModelLen::Exactly(513)), &["beyond this model's 512 positions"]);
    assert_eq!(start(4, MaxModelLen::Auto).unwrap().info().limits.max_model_len, 64);
}

#[test]
fn a_config_may_have_pythons_infinity_where_no_size_is_meant() {
    let with = |entry: &str| {
        Copy::of("nemotron-h").edit("config.json", |bytes| drop(bytes.splice(1..1, format!("{entry},").into_bytes())))
    };
    let engine = with(r#""time_step_limit": [0.0, Infinity]"#).start(&Default::default()).unwrap();
    assert!(Fixture::named("nemotron-h").errors(&engine).within(0.01, 0.1));
    with(r#""moe_latent_size": Infinity"#).is_refused(&["`moe_latent_size` is not valid"]);
}

#[test]
fn weights_that_were_saved_over_others_are_never_the_older_ones() {
    let single = fs::read(Copy::of("qwen2-yarn-window").path(WEIGHTS)).unwrap();
    Copy::of("llama3").edit(WEIGHTS, |bytes| *bytes = single.clone()).is_refused(&["shards, which differ"]);
    let twice = || {
        let index = json!({"weight_map": {"any": "shard.safetensors"}}).to_string();
        let copy = Copy::of("qwen2-yarn-window").edit("shard.safetensors", |bytes| *bytes = single.clone());
        copy.edit("model.safetensors.index.json", |bytes| *bytes = index.into())
    };
    twice().start(&Default::default()).unwrap();
    twice().edit(WEIGHTS, |bytes| *bytes.last_mut().unwrap() ^= 1).is_refused(&["shards, which differ"]);
    let index = fs::read(Copy::of("llama3").path("model.safetensors.index.json")).unwrap();
    let copy = Copy::of("qwen2-yarn-window").edit("model.safetensors.index.json", |bytes| *bytes = index);
    assert!(Fixture::named("qwen2-yarn-window").errors(&copy.start(&Default::default()).unwrap()).within(0.01, 0.1));
}

#[test]
fn configs_saved_on_windows_work() {
    let encodings: [fn(&str) -> Vec<u8>; 2] = [
        |text| format!("\u{FEFF}{text}").into(),
        |text| format!("\u{FEFF}{text}").encode_utf16().flat_map(u16::to_le_bytes).collect(),
    ];
    for encode in encodings {
        let mut copy =
            Copy::of("llama3").edit("generation_config.json", |bytes| bytes.extend(b"{\"eos_token_id\":\n7}"));
        for file in ["config.json", "generation_config.json", "model.safetensors.index.json"] {
            copy = copy.edit(file, |bytes| *bytes = encode(&str::from_utf8(bytes).unwrap().replace('\n', "\r\n")));
        }
        let engine = copy.start(&Default::default()).unwrap();
        assert_eq!(engine.info().eos_token_ids, [1, 7]);
        assert!(Fixture::named("llama3").errors(&engine).within(0.01, 0.1));
    }
}

#[test]
fn settings_in_a_file_of_their_own_work() {
    for (fixture, file) in [("awq", "quant_config.json"), ("gptq-v2", "quantize_config.json")] {
        let copy = Copy::of(fixture);
        let mut config: Map<String, Value> = read_json(&copy.path("config.json"));
        fs::write(copy.path(file), config.remove("quantization_config").unwrap().to_string()).unwrap();
        fs::write(copy.path("config.json"), Value::Object(config).to_string()).unwrap();
        assert!(Fixture::named(fixture).errors(&copy.start(&Default::default()).unwrap()).within(0.01, 0.1));
    }
}

#[test]
fn an_output_layer_of_the_wrong_shape_is_not_taken_for_a_missing_one() {
    let open = |copy: &Copy, overrides| Checkpoint::open(copy.0.path(), &overriding(overrides)).unwrap();
    let whole = Copy::of("mistral-window");
    assert!(open(&whole, json!({"vocab_size": 7})).has_output_layer());
    assert!(!open(&whole.replace(WEIGHTS, "lm_head", "lm_tail"), json!({})).has_output_layer());
}
