//! The encoders' pooled results, and Whisper's logits.

use serde_json::json;
use tokenmill_engine::{CheckpointOptions, Cpu, Precision};
use tokenmill_model::{Architecture, EncoderCheckpoint, Feed, Passage, Purpose, Reducer, Whisper, WhisperCheckpoint};

use crate::{Digests, PRECISIONS, engine_options, folders_in, in_repository, random_tokens};

fn backend(precision: Precision) -> Cpu {
    Cpu::new(engine_options(precision).machine().unwrap(), precision)
}

#[test]
fn pooling() {
    let mut digests = Digests::default();
    let passage = Passage { tokens: random_tokens(40), types: Vec::new() };
    for name in folders_in("tests/pooling") {
        let folder = in_repository("tests/pooling").join(&name);
        if Architecture::of(&folder) != Architecture::Encoder {
            continue;
        }
        let checkpoint = EncoderCheckpoint::open(&folder, &Default::default()).unwrap();
        let purpose = Purpose::of(&folder, &Default::default()).unwrap().unwrap();
        let pooler = checkpoint.pooler(purpose, &Default::default()).unwrap();
        for precision in PRECISIONS {
            let mut encoder = checkpoint.load(backend(precision)).unwrap();
            let mut reducer = Reducer::new(pooler.pooling, passage.tokens.len());
            for state in encoder.advance(&[(&passage, reducer.wanted())], &mut Default::default(), usize::MAX).unwrap()
            {
                reducer.add(state);
            }
            digests.add((&name, precision), reducer.finish().unwrap());
        }
    }
    digests.check("pooling");
}

#[test]
fn whisper() {
    const POSITIONS: usize = 50;
    const MEL_BANDS: usize = 80;
    let folder = tempfile::tempdir().unwrap();
    let config = json!({
        "model_type": "whisper", "vocab_size": 100, "d_model": 32, "num_mel_bins": MEL_BANDS,
        "encoder_layers": 2, "encoder_attention_heads": 2, "encoder_ffn_dim": 48, "max_source_positions": POSITIONS,
        "decoder_layers": 2, "decoder_attention_heads": 2, "decoder_ffn_dim": 48, "max_target_positions": 24,
    });
    std::fs::write(folder.path().join("config.json"), config.to_string()).unwrap();
    let options = CheckpointOptions { dummy_weights: true, ..Default::default() };
    let checkpoint = WhisperCheckpoint::open(folder.path(), &options).unwrap();
    let features: Vec<_> = random_tokens(2 * POSITIONS * MEL_BANDS).iter().map(|&value| value as f32 / 64.0).collect();

    let mut digests = Digests::default();
    for precision in PRECISIONS {
        let mut whisper = Whisper::load(&checkpoint, backend(precision), 1).unwrap();
        let mut heard = whisper.hear(&features, false);
        while !whisper.encode_further(&mut heard) {}
        let feed = Feed { heard: &mut heard, slot: 0, position: 0, tokens: &random_tokens(9) };
        digests.add(precision, whisper.decode(&mut [feed], &[0, 8]).concat());
    }
    digests.check("whisper");
}
