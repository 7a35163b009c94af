//! Checkpoints. Whatever loads must also run.

use std::num::NonZeroUsize;
use std::path::Path;
use std::sync::LazyLock;

use anyhow::{Result, bail};
use serde_json::json;
use tokenmill_engine::{
    Cpu, Engine, EngineOptions, Finish, Isa, Machine, Precision, Request, SamplingParams, WeightCache,
};
use tokenmill_model::{Architecture, Checkpoint, CheckpointOptions, EncoderCheckpoint, Purpose, WhisperCheckpoint};

use crate::folder::{Fixtures, repository};

const DECODERS: &str = "crates/engine/tests/fixtures";

static SAFETENSORS: LazyLock<Fixtures> =
    LazyLock::new(|| Fixtures::read(&repository().join(DECODERS), |name| !name.ends_with(".gguf")));
static GGUF: LazyLock<Fixtures> =
    LazyLock::new(|| Fixtures::read(&repository().join(DECODERS), |name| name.ends_with(".gguf")));
static POOLING: LazyLock<Fixtures> = LazyLock::new(|| {
    Fixtures::read(&repository().join("tests/pooling"), |name| !["tokenizer.json", "vocab.txt"].contains(&name))
});

pub fn options() -> EngineOptions {
    EngineOptions { threads: NonZeroUsize::new(1), num_blocks: Some(512), ..Default::default() }
}

pub fn cpu() -> Cpu {
    Cpu::new(Machine::new(Isa::best(), NonZeroUsize::MIN).unwrap(), Precision::Int16)
}

pub fn open(fixture: &str) -> Checkpoint {
    Checkpoint::open(&repository().join(DECODERS).join(fixture), &Default::default()).unwrap()
}

pub fn start(fixture: &str) -> Engine {
    Engine::start(&open(fixture), &options()).unwrap()
}

fn generate(folder: &Path) -> Result<()> {
    let engine = Engine::start(&Checkpoint::open(folder, &Default::default())?, &options())?;
    let params = SamplingParams { max_tokens: 2, seed: Some(1), ..Default::default() };
    let outputs = engine.generate(vec![Request::new(vec![0; 3], params)])?;
    // The engine catches a panic, also one in a library. NaN is the only fair reason for a step to fail.
    if let Finish::Error(cause) = &outputs[0].samples[0].finish {
        assert!(!cause.starts_with("internal error"), "{cause}");
        bail!("{cause}");
    }
    Ok(())
}

pub fn safetensors_seeds() -> Vec<Vec<u8>> {
    SAFETENSORS.seeds()
}

pub fn safetensors(input: &[u8]) -> bool {
    SAFETENSORS.unpack(input).is_some_and(|folder| generate(folder.path()).is_ok())
}

pub fn gguf_seeds() -> Vec<Vec<u8>> {
    GGUF.seeds()
}

pub fn gguf(input: &[u8]) -> bool {
    GGUF.unpack(input).is_some_and(|folder| generate(folder.path()).is_ok())
}

pub fn pooling_seeds() -> Vec<Vec<u8>> {
    POOLING.seeds()
}

pub fn pooling(input: &[u8]) -> bool {
    let pool = |folder: &Path| {
        let (options, settings) = (CheckpointOptions::default(), Default::default());
        let purpose = Purpose::of(folder, &options.overrides)?.unwrap_or(Purpose::Embed);
        let pooler = if Architecture::of(folder) == Architecture::Encoder {
            let checkpoint = EncoderCheckpoint::open(folder, &options)?;
            checkpoint.measure(&cpu())?;
            checkpoint.load(cpu())?;
            checkpoint.pooler(purpose, &settings)?
        } else {
            let checkpoint = Checkpoint::open_for_pooling(folder, &options)?;
            checkpoint.measure(&cpu())?;
            checkpoint.pooler(purpose, &settings, &|token| Some(token.len() as u32))?
        };
        let rows = pooler.finish(&vec![0.5; pooler.state_width()], None, true);
        assert_eq!(rows.iter().map(Vec::len).collect::<Vec<_>>(), [pooler.width()]);
        anyhow::Ok(())
    };
    POOLING.unpack(input).is_some_and(|folder| pool(folder.path()).is_ok())
}

pub fn whisper_seeds() -> Vec<Vec<u8>> {
    let config = json!({
        "model_type": "whisper", "vocab_size": 100, "d_model": 16, "activation_function": "gelu", "num_mel_bins": 80,
        "encoder_attention_heads": 2, "encoder_layers": 1, "encoder_ffn_dim": 32, "max_source_positions": 1500,
        "decoder_attention_heads": 2, "decoder_layers": 2, "decoder_ffn_dim": 32, "max_target_positions": 448,
        "suppress_tokens": [1, 2], "begin_suppress_tokens": [3], "alignment_heads": [[1, 1]], "is_multilingual": true,
        "max_initial_timestamp_index": 50, "tie_word_embeddings": true,
    });
    vec![serde_json::to_vec_pretty(&config).unwrap()]
}

/// The input is both of its configs.
pub fn whisper(input: &[u8]) -> bool {
    let folder = tempfile::tempdir().unwrap();
    for name in ["config.json", "generation_config.json"] {
        std::fs::write(folder.path().join(name), input).unwrap();
    }
    let options = CheckpointOptions { dummy_weights: true, ..Default::default() };
    let sizes = |found: WhisperCheckpoint| (found.config.window_bytes(&cpu()), found.config.scratch_bytes());
    WhisperCheckpoint::open(folder.path(), &options).map(sizes).is_ok()
}

/// A weight cache with one entry, and what the model gives without it.
struct Cached {
    name: std::ffi::OsString,
    image: Vec<u8>,
    note: Vec<u8>,
    tokens: Vec<u32>,
}

static CACHED: LazyLock<Cached> = LazyLock::new(|| {
    let folder = tempfile::tempdir().unwrap();
    let (cache, engine) = start_cached(folder.path());
    engine.save_weights().unwrap();
    let path = cache.list().unwrap().remove(0).path;
    let mut image = std::fs::read(&path).unwrap();
    let note = image.split_off(image.windows(9).rposition(|bytes| bytes == b"{\"label\":").unwrap());
    Cached { name: path.file_name().unwrap().into(), image, note, tokens: greedy_tokens(&engine) }
});

fn start_cached(folder: &Path) -> (WeightCache, Engine) {
    let cache = WeightCache { folder: folder.into(), max_bytes: u64::MAX };
    let options = EngineOptions { weight_cache: Some(cache.clone()), ..options() };
    (cache, Engine::start(&open("llama3"), &options).unwrap())
}

fn greedy_tokens(engine: &Engine) -> Vec<u32> {
    let params = SamplingParams { max_tokens: 3, temperature: 0.0, ..Default::default() };
    engine.generate(vec![Request::new(vec![5, 6], params)]).unwrap()[0].samples[0].ids()
}

pub fn cache_seeds() -> Vec<Vec<u8>> {
    vec![CACHED.note.clone()]
}

/// The input is what follows the image in an entry. No entry changes an answer.
pub fn cache(input: &[u8]) -> bool {
    let folder = tempfile::tempdir().unwrap();
    std::fs::write(folder.path().join(&CACHED.name), [&CACHED.image, input].concat()).unwrap();
    let listed = WeightCache { folder: folder.path().into(), max_bytes: u64::MAX }.list().unwrap();
    let is_readable = listed[0].about.is_ok();
    if is_readable {
        assert_eq!(greedy_tokens(&start_cached(folder.path()).1), CACHED.tokens);
    }
    is_readable
}
