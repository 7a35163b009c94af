//! The KV cache on disk.

use std::path::{Path, PathBuf};

use tempfile::{TempDir, tempdir};
use tokenmill_engine::{
    CacheFormat, Checkpoint, DiskCache, DraftMethod, Engine, EngineOptions, Isa, Lifecycle, MaxModelLen, PauseMode,
    Precision, Request, RequestOutput, SamplingParams,
};

use crate::support::{
    Fixture, WEIGHTS, adapted, always, changed, generate, options, overriding, random_adapter, retrained, sampling,
};

const LEN: usize = 100;
const HIT: usize = 96;

fn on(folder: &TempDir) -> EngineOptions {
    let disk_cache = Some(DiskCache { folder: folder.path().into(), max_bytes: 1 << 30, is_read_only: false });
    EngineOptions { disk_cache, ..options() }
}

fn ask(engine: &Engine, fixture: &Fixture) -> RequestOutput {
    generate(engine, &fixture.prompt[..LEN], sampling(1, 30))
}

fn files_in(folder: &Path) -> Vec<PathBuf> {
    let children = folder.read_dir().unwrap().map(|child| child.unwrap().path());
    children.flat_map(|path| if path.is_dir() { files_in(&path) } else { vec![path] }).collect()
}

#[test]
fn every_kind_of_cache_comes_back_after_a_restart_with_its_bits() {
    let names = [
        "llama3",
        "mistral-window",
        "gemma4-e",
        "gpt-oss",
        "deepseek-v3",
        "qwen3.5-moe",
        "nemotron-h",
        "lfm2",
        "gguf-gemma3",
    ];
    for (index, fixture) in names.map(Fixture::named).iter().enumerate() {
        let folder = tempdir().unwrap();
        let cache_format = (index % 3 == 1).then_some(CacheFormat::Fp8);
        let speculation = always(DraftMethod::Mtp, 2).filter(|_| fixture.folder().join("mtp.json").exists());
        let start = || fixture.start(&EngineOptions { cache_format, speculation: speculation.clone(), ..on(&folder) });
        let cold = ask(&start(), fixture);
        let warm = ask(&start(), fixture);
        assert_eq!([cold.prompt.cached_tokens, warm.prompt.cached_tokens], [0, HIT], "{}", fixture.name);
        assert!(warm.samples == cold.samples, "{}", fixture.name);

        let next_turn = [&fixture.prompt[..LEN], &cold.samples[0].ids(), &[5; 9]].concat();
        let plain = fixture.start(&EngineOptions { cache_format, ..options() });
        let [found, right] = [&start(), &plain].map(|engine| generate(engine, &next_turn, sampling(2, 9)));
        assert!(found.prompt.cached_tokens == 128 && found.samples == right.samples, "{}", fixture.name);
    }
}

#[test]
fn prompt_logprobs_and_experts_come_back_too() {
    for fixture in ["qwen3-moe", "qwen3.5-moe"].map(Fixture::named) {
        let folder = tempdir().unwrap();
        let run = |options: &EngineOptions, alternatives| {
            let params =
                SamplingParams { prompt_logprobs: Some(alternatives), routed_experts: Some(0), ..sampling(1, 5) };
            generate(&fixture.start(options), &fixture.prompt[..LEN], params)
        };
        ask(&fixture.start(&on(&folder)), &fixture);
        for (alternatives, cached) in [(1, 0), (1, HIT - 16), (3, 0), (2, HIT - 16)] {
            let (found, right) = (run(&on(&folder), alternatives), run(&options(), alternatives));
            assert_eq!(found.prompt.cached_tokens, cached, "{}", fixture.name);
            assert!(found.prompt.scores == right.prompt.scores && found.samples == right.samples);
        }
    }
}

#[test]
fn it_outlasts_a_sleep_and_an_eviction_but_not_a_reset() {
    let (fixture, folder) = (Fixture::named("llama3"), tempdir().unwrap());
    let engine =
        fixture.start(&EngineOptions { num_blocks: Some(10), max_model_len: MaxModelLen::Exactly(160), ..on(&folder) });
    let cold = ask(&engine, &fixture);
    let cached = || {
        let output = ask(&engine, &fixture);
        assert!(output.samples == cold.samples);
        output.prompt.cached_tokens
    };
    engine.sleep(PauseMode::Wait).unwrap();
    engine.wake().unwrap();
    assert_eq!(cached(), HIT);
    generate(&engine, &[7; 159], sampling(0, 1));
    assert_eq!(cached(), HIT);
    engine.forget_prefixes(false).unwrap();
    assert_eq!(cached(), HIT);
    engine.reset_prefix_cache().unwrap();
    assert_eq!(cached(), 0);
    drop(engine);
    assert_eq!(ask(&fixture.start(&on(&folder)), &fixture).prompt.cached_tokens, HIT);
}

#[test]
fn it_knows_what_computed_a_block_by_content() {
    let (fixture, folder) = (Fixture::named("qwen3-moe"), tempdir().unwrap());
    let cached = |checkpoint: &Checkpoint, options| {
        ask(&Engine::start(checkpoint, &options).unwrap(), &fixture).prompt.cached_tokens
    };
    let open = |folder: &TempDir| Checkpoint::open(folder.path(), &Default::default()).unwrap();
    let (checkpoint, copy) = (fixture.checkpoint(), changed(&fixture, |bits| bits));
    assert_eq!(cached(&checkpoint, on(&folder)), 0);
    let shorter = EngineOptions { max_model_len: MaxModelLen::Exactly(200), max_num_batched_tokens: 7, ..on(&folder) };
    assert_eq!(cached(&open(&copy), shorter), HIT);

    let mut bytes = std::fs::read(copy.path().join(WEIGHTS)).unwrap();
    *bytes.iter_mut().nth_back(1).unwrap() ^= 1;
    std::fs::write(copy.path().join(WEIGHTS), bytes).unwrap();
    assert_eq!(cached(&open(&copy), on(&folder)), 0);
    let other_norms =
        Checkpoint::open(&fixture.folder(), &overriding(serde_json::json!({"rms_norm_eps": 0.01}))).unwrap();
    assert_eq!(cached(&other_norms, on(&folder)), 0);
    let others = [
        EngineOptions { precision: Precision::F32, ..on(&folder) },
        EngineOptions { cache_format: Some(CacheFormat::Fp8), ..on(&folder) },
        EngineOptions { block_size: 32, ..on(&folder) },
        EngineOptions { isa: Some("portable".parse::<Isa>().unwrap()), ..on(&folder) },
    ];
    assert_eq!(others.map(|options| cached(&checkpoint, options)), [0; 4]);

    let with = |seed: Option<u64>, salt: Option<&str>| {
        let engine = fixture.start(&on(&folder));
        let plain = Request::new(fixture.prompt[..LEN].into(), sampling(0, 1));
        let request =
            seed.map_or(plain, |seed| adapted(&fixture.prompt[..LEN], sampling(0, 1), &random_adapter(&engine, seed)));
        engine.generate(vec![Request { cache_salt: salt.map(Into::into), ..request }]).unwrap()[0].prompt.cached_tokens
    };
    let scopes = [(Some(1), None), (Some(2), None), (None, Some("a")), (None, Some("b")), (Some(1), Some("a"))];
    assert_eq!(scopes.map(|(seed, salt)| with(seed, salt)), [0; 5]);
    assert_eq!(scopes.map(|(seed, salt)| with(seed, salt)), [HIT; 5]);

    let engine = fixture.start(&on(&folder));
    for (weights, cached) in [(retrained(&fixture).path(), 0), (&fixture.folder(), HIT)] {
        engine.update_weights(weights).unwrap();
        assert_eq!(ask(&engine, &fixture).prompt.cached_tokens, cached);
    }
}

#[test]
fn longropes_other_table_misses() {
    let (fixture, folder) = (Fixture::named("phi3-longrope"), tempdir().unwrap());
    let cached = |max_model_len| {
        let engine = fixture.start(&EngineOptions { max_model_len, ..on(&folder) });
        generate(&engine, &fixture.prompt[..20], sampling(0, 1)).prompt.cached_tokens
    };
    assert_eq!([MaxModelLen::Auto, MaxModelLen::Exactly(24), MaxModelLen::Auto].map(cached), [0, 0, 16]);
}

#[test]
fn damaged_and_deleted_files_are_misses_and_are_mended() {
    let mut rng = fastrand::Rng::with_seed(1);
    for fixture in ["llama3", "gemma3", "qwen3.5"].map(Fixture::named) {
        let folder = tempdir().unwrap();
        let right = ask(&fixture.start(&on(&folder)), &fixture).samples;
        for round in 0..8 {
            let mut files = files_in(folder.path());
            files.retain(|file| file.metadata().unwrap().len() > 0);
            for file in Vec::from_iter(files.iter().filter(|_| round == 0 || rng.u8(..4) == 0)) {
                let mut bytes = std::fs::read(file).unwrap();
                let at = rng.usize(..bytes.len());
                match round % 4 {
                    0 => bytes[at] ^= 1,
                    1 => bytes.truncate(at),
                    2 => bytes = std::fs::read(rng.choice(&files).unwrap()).unwrap(),
                    _ => {
                        std::fs::remove_file(file).unwrap();
                        continue;
                    }
                }
                std::fs::write(file, bytes).unwrap();
            }
            let outputs = [(); 2].map(|()| ask(&fixture.start(&on(&folder)), &fixture));
            assert!(outputs.iter().all(|output| output.samples == right), "{}, round {round}", fixture.name);
            assert!(round > 0 || outputs[0].prompt.cached_tokens == 0);
            assert_eq!(outputs[1].prompt.cached_tokens, HIT, "{}, round {round}", fixture.name);
        }
    }
}

#[test]
fn a_crowd_in_small_caches_that_share_a_small_folder_keeps_its_bits() {
    for fixture in ["gemma3", "qwen3.5"].map(Fixture::named) {
        let folder = tempdir().unwrap();
        let requests = |seed| {
            let mut rng = fastrand::Rng::with_seed(seed);
            let request = |_| {
                let start = rng.usize(..4);
                let params = SamplingParams {
                    n: rng.usize(1..3),
                    prompt_logprobs: rng.bool().then_some(1),
                    ..sampling(rng.i64(..), 20)
                };
                Request::new(fixture.prompt[start..rng.usize(10..130)].into(), params)
            };
            Vec::from_iter((0..24).map(request))
        };
        let plain = fixture.start(&EngineOptions { prefix_caching: false, ..options() });
        let run = |seed| {
            let mut options = EngineOptions {
                num_blocks: Some(fixture.blocks(16, 5)),
                max_model_len: MaxModelLen::Exactly(160),
                ..on(&folder)
            };
            options.disk_cache.as_mut().unwrap().max_bytes = 1 << 20;
            let right = plain.generate(requests(seed)).unwrap();
            let mut cached = 0;
            for _ in 0..2 {
                for (found, right) in fixture.start(&options).generate(requests(seed)).unwrap().iter().zip(&right) {
                    assert!(found.samples == right.samples && found.prompt.scores == right.prompt.scores);
                    cached += found.prompt.cached_tokens;
                }
            }
            assert!(cached > 500, "{}: {cached} cached tokens", fixture.name);
        };
        std::thread::scope(|scope| {
            scope.spawn(|| run(1));
            run(2);
        });
    }
}
