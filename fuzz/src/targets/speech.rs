//! A Whisper model's whole folder. Whatever loads must also transcribe.

use std::fs;
use std::path::Path;
use std::sync::LazyLock;
use std::sync::mpsc::channel;
use std::time::Instant;

use anyhow::{Result, bail};
use serde_json::{Map, json};
use tokenmill_engine::{Finish, SamplingParams};
use tokenmill_model::WhisperCheckpoint;
use tokenmill_speech::{Speech, SpeechRequest, Timing};
use tokenmill_text::Tokenizer;

use super::models::options;
use crate::folder::Fixtures;

const WIDTH: usize = 8;
const BANDS: usize = 4;
const VOCABULARY: usize = 24;
const AUDIO_POSITIONS: usize = 8;
const TEXT_POSITIONS: usize = 16;

static MODELS: LazyLock<Fixtures> = LazyLock::new(|| {
    let config = json!({
        "model_type": "whisper", "vocab_size": VOCABULARY, "d_model": WIDTH, "num_mel_bins": BANDS,
        "encoder_attention_heads": 2, "encoder_layers": 1, "encoder_ffn_dim": WIDTH,
        "decoder_attention_heads": 2, "decoder_layers": 1, "decoder_ffn_dim": WIDTH,
        "max_source_positions": AUDIO_POSITIONS, "max_target_positions": TEXT_POSITIONS,
    });
    let generation = json!({
        "language": "hindi", "is_multilingual": true, "alignment_heads": [[0, 1]], "suppress_tokens": [4, 5, 6],
        "begin_suppress_tokens": [3], "max_initial_timestamp_index": 2,
    });
    let special = "endoftext startoftranscript en hi translate transcribe startofprev nospeech notimestamps";
    let tokens =
        ["a", "b", "Ġ"].map(String::from).into_iter().chain(special.split(' ').map(|name| format!("<|{name}|>")));
    let bytes = json!({"type": "ByteLevel", "add_prefix_space": false, "trim_offsets": false});
    let vocabulary: Map<_, _> = tokens.zip((0..).map(Into::into)).collect();
    let tokenizer =
        json!({"pre_tokenizer": bytes, "decoder": bytes, "model": {"type": "BPE", "vocab": vocabulary, "merges": []}});

    let parent = tempfile::tempdir().unwrap();
    let folder = parent.path().join("tiny");
    fs::create_dir(&folder).unwrap();
    for (name, json) in [("config", config), ("generation_config", generation), ("tokenizer", tokenizer)] {
        fs::write(folder.join(format!("{name}.json")), json.to_string()).unwrap();
    }
    fs::write(folder.join("model.safetensors"), weights()).unwrap();
    Fixtures::read(parent.path(), |_| true)
});

fn weights() -> Vec<u8> {
    let mut layers = vec![
        ("encoder.conv1".to_owned(), vec![WIDTH, BANDS, 3], true),
        ("encoder.conv2".into(), vec![WIDTH, WIDTH, 3], true),
        ("encoder.embed_positions".into(), vec![AUDIO_POSITIONS, WIDTH], false),
        ("decoder.embed_positions".into(), vec![TEXT_POSITIONS, WIDTH], false),
        ("decoder.embed_tokens".into(), vec![VOCABULARY, WIDTH], false),
    ];
    for stack in ["encoder", "decoder"] {
        layers.extend(
            ["layer_norm", "layers.0.final_layer_norm"].map(|norm| (format!("{stack}.{norm}"), vec![WIDTH], true)),
        );
        layers.extend([1, 2].map(|number| (format!("{stack}.layers.0.fc{number}"), vec![WIDTH; 2], true)));
    }
    for block in ["encoder.layers.0.self_attn", "decoder.layers.0.self_attn", "decoder.layers.0.encoder_attn"] {
        layers.push((format!("{block}_layer_norm"), vec![WIDTH], true));
        layers.extend(["q", "k", "v", "out"].map(|part| (format!("{block}.{part}_proj"), vec![WIDTH; 2], part != "k")));
    }
    let (mut header, mut data, mut random) = (Map::new(), Vec::new(), fastrand::Rng::with_seed(1));
    for (name, shape, has_bias) in layers {
        for (part, shape) in [("weight", &shape[..])].into_iter().chain(has_bias.then_some(("bias", &shape[..1]))) {
            let start = data.len();
            data.extend((0..shape.iter().product()).flat_map(|_: usize| (random.f32() - 0.5).to_le_bytes()));
            let entry = json!({"dtype": "F32", "shape": shape, "data_offsets": [start, data.len()]});
            header.insert(format!("model.{name}.{part}"), entry);
        }
    }
    let header = serde_json::to_vec(&header).unwrap();
    [&(header.len() as u64).to_le_bytes()[..], &header, &data].concat()
}

pub fn seeds() -> Vec<Vec<u8>> {
    MODELS.seeds()
}

pub fn run(input: &[u8]) -> bool {
    MODELS.unpack(input).is_some_and(|folder| transcribe(folder.path()).is_ok())
}

fn transcribe(folder: &Path) -> Result<()> {
    let checkpoint = WhisperCheckpoint::open(folder, &Default::default())?;
    let timing = if checkpoint.config.alignment_heads.is_empty() { Timing::Segments } else { Timing::Words };
    let speech = Speech::start_asleep(checkpoint, Tokenizer::from_folder(folder)?, &options())?.loaded()?;
    let sampling = SamplingParams { max_tokens: 12, temperature: 0.0, ..Default::default() };
    let request =
        SpeechRequest { language: None, translate: false, prompt: "ab".into(), timing, sampling, listener: None };
    let job = speech.job(request, || anyhow::Ok((0..3000).map(|at| (at as f32).sin()).collect()))?;
    let (sender, replies) = channel();
    let _submission = speech.worker.submit(vec![job], 0, Instant::now(), move |_, reply| drop(sender.send(reply)))?;
    match replies.recv()? {
        Ok(transcript) => assert!(transcript.segments.iter().all(|segment| segment.start <= segment.end)),
        Err(Finish::Error(cause)) if !cause.starts_with("internal error") => bail!("{cause}"),
        Err(finish) => panic!("{finish:?}"),
    }
    Ok(())
}
