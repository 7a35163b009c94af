//! Every family and format against Transformers in float32.

use serde_json::json;
use tokenmill_backend::{MatrixSource, Storage};
use tokenmill_engine::{CacheFormat, Checkpoint, CheckpointOptions, Engine, EngineOptions, MaxModelLen, Precision};

use crate::support::{Errors, Fixture, options, overriding, score};

const MEAN: f32 = 0.01;
const P99: f32 = 0.1;

/// The fixtures that miss their limits.
fn misses(precision: Precision, limits: impl Fn(&Engine) -> (f32, f32)) -> Vec<String> {
    let mut misses = Vec::new();
    for fixture in Fixture::all() {
        let engine = fixture.start(&EngineOptions { precision, ..options() });
        let (errors, (mean, p99)) = (fixture.errors(&engine), limits(&engine));
        println!("{precision:?} {:24} mean {:.5} p99 {:.5}", fixture.name, errors.mean, errors.p99);
        misses.extend((!errors.within(mean, p99)).then_some(fixture.name));
    }
    misses
}

#[test]
fn every_fixture_matches_transformers() {
    assert_eq!(misses(Precision::Int16, |_| (MEAN, P99)), [""; 0]);
}

#[test]
fn float32_matches_far_more_closely() {
    // An FP8 cache magnifies the smallest difference, whenever it tips a rounding.
    let limits = |engine: &Engine| match engine.info().cache_format {
        CacheFormat::Native => (1e-4, 1e-3),
        CacheFormat::Fp8 => (MEAN, P99),
    };
    assert_eq!(misses(Precision::F32, limits), [""; 0]);
}

#[test]
fn int8_shrinks_dense_weights_at_a_small_cost_and_leaves_compact_ones() {
    for name in
        ["llama3", "llama2-linear-f16", "llama3-biases-f32", "qwen3-moe", "phi3-longrope", "w4a16", "gguf-qwen2"]
    {
        let fixture = Fixture::named(name);
        let quantized = Checkpoint::open(
            &fixture.folder(),
            &CheckpointOptions { quantizer: Some(tokenmill_engine::Quantizer::Int8), ..Default::default() },
        );
        let engine = Engine::start(&quantized.unwrap(), &options()).unwrap();
        let order = engine.info().weight_bytes.cmp(&fixture.start(&options()).info().weight_bytes);
        assert!(if name == "gguf-qwen2" { order.is_eq() } else { order.is_lt() }, "{name}");
        let errors = fixture.errors(&engine);
        assert!(errors.mean < 0.06, "{name}: {errors:?}");
    }
}

#[test]
fn bytes_are_not_taken_for_the_four_bits_of_another_group() {
    let fixture = Fixture::named("w8a8");
    let start = |widths: &[u8]| {
        let group =
            |bits| json!({"weights": {"num_bits": bits, "strategy": "channel", "symmetric": true, "type": "int"}});
        let groups = widths.iter().enumerate().map(|(index, bits)| (format!("group_{index}"), group(bits)));
        let overrides = json!({"quantization_config": {"config_groups": serde_json::Value::from_iter(groups)}});
        Engine::start(&Checkpoint::open(&fixture.folder(), &overriding(overrides))?, &options())
    };
    assert!(fixture.errors(&start(&[4, 8]).unwrap()).within(MEAN, P99));
    assert!(format!("{:#}", start(&[4]).err().unwrap()).contains("more than the config's 4 bits"));
}

#[test]
fn a_wrong_detail_shows() {
    let cases = [
        ("llama2-linear-f16", json!({"rms_norm_eps": 1e-6})),
        ("llama2-linear-f16", json!({"rope_scaling": null})),
        ("llama3", json!({"rope_scaling": {"high_freq_factor": 3.0}})),
        ("llama3-biases-f32", json!({"rope_parameters": {"rope_theta": 5500.0}})),
        ("llama3-biases-f32", json!({"rope_theta": 5500.0})),
        ("llama3-biases-f32", json!({"rope_scaling": null})),
        ("llama3", json!({"rope_parameters": {"rope_type": "yarn"}})),
        ("mistral-window", json!({"sliding_window": 22})),
        ("mistral-window", json!({"hidden_act": "gelu_pytorch_tanh"})),
        ("qwen2-yarn-window", json!({"max_window_layers": 2})),
        ("qwen2-yarn-window", json!({"rope_scaling": {"attention_factor": 1.0}})),
        ("qwen3-yarn", json!({"rope_parameters": {"beta_slow": 1.0}})),
        ("qwen3-moe", json!({"norm_topk_prob": false})),
        ("qwen3-moe-stacked", json!({"num_experts_per_tok": 2})),
        ("gemma3", json!({"query_pre_attn_scalar": 32})),
        ("gemma3", json!({"rope_local_base_freq": 400.0})),
        ("gemma3-layer-types", json!({"rope_local_base_freq": 400.0})),
        ("gemma3-layer-types", json!({"rope_theta": 400.0})),
        ("gemma3-vision", json!({"sliding_window": 36})),
        ("gemma3-vision-renamed", json!({"rope_theta": 400.0})),
        ("phi3-longrope", json!({"original_max_position_embeddings": 512})),
        ("gptq-v2", json!({"quantization_config": {"checkpoint_format": "gptq"}})),
        ("gguf-gemma3", json!({"sliding_window": 38})),
    ];
    let unnoticed = cases.iter().filter(|(name, overrides)| {
        let fixture = Fixture::named(name);
        let checkpoint = Checkpoint::open(&fixture.folder(), &overriding(overrides.clone())).unwrap();
        fixture.errors(&Engine::start(&checkpoint, &options()).unwrap()).within(MEAN, P99)
    });
    assert_eq!(unnoticed.collect::<Vec<_>>(), Vec::<&(_, _)>::new());
}

#[test]
fn a_calibrated_checkpoint_gets_an_fp8_cache_unless_told_otherwise() {
    for fixture in ["fp8-static-kv", "fp8-kv-by-head"].map(Fixture::named) {
        assert_eq!(fixture.start(&options()).info().cache_format, CacheFormat::Fp8);
        // The recording rounds keys and values by the checkpoint's scales.
        let native = fixture.start(&EngineOptions { cache_format: Some(CacheFormat::Native), ..options() });
        assert!(!fixture.errors(&native).within(MEAN, P99), "{}", fixture.name);
    }
}

#[test]
fn longrope_chooses_its_table_by_the_servers_context() {
    let fixture = Fixture::named("phi3-longrope");
    let errors = [128, 129].map(|len| {
        let engine = fixture.start(&EngineOptions { max_model_len: MaxModelLen::Exactly(len), ..options() });
        Errors::between(&score(&engine, &fixture.prompt[..100]), &fixture.logprobs[..99])
    });
    assert_eq!(errors.map(|errors| errors.within(MEAN, P99)), [false, true]);
}

#[test]
fn every_end_of_sequence_id_is_found() {
    let ends = |name| Fixture::named(name).checkpoint().spec.eos_token_ids;
    assert_eq!(["llama3", "gemma3-vision", "gguf-gemma3"].map(ends), [vec![1], vec![1, 6], vec![1, 2]]);
}

/// Counts the matrices that are marked as the vocabulary, and loads each matrix as its mark.
struct Marks(usize);

impl Storage for Marks {
    type Matrix = bool;
    type Vector = ();

    fn load_matrix(&mut self, source: &dyn MatrixSource) -> anyhow::Result<bool> {
        self.0 += usize::from(source.info().is_vocabulary);
        Ok(source.info().is_vocabulary)
    }

    fn load_vector(&mut self, _: &[f32]) {}
}

#[test]
fn back_ends_are_told_which_matrices_are_the_vocabulary() {
    for fixture in Fixture::all() {
        let mut marks = Marks(0);
        let layers = fixture.checkpoint().load(&mut marks).unwrap();
        assert!(layers.head.matrix && layers.embedding != Some(false), "{}", fixture.name);
        assert_eq!(marks.0, 1 + usize::from(layers.embedding.is_some()), "{}", fixture.name);
    }
}
