//! A GGUF file's vocabulary as a `tokenizer.json`.

use std::collections::HashMap;

use anyhow::{Context, Result, bail, ensure};
use serde_json::{Map, Value, json};
use tokenmill_common::is_gguf_turn_end;

use super::pre_tokenizers::{ByteLevelScheme, byte_level};

const NORMAL: u64 = 1;
const UNKNOWN: u64 = 2;
const CONTROL: u64 = 3;
const USER_DEFINED: u64 = 4;
/// Phi-3's only added tokens that leave the whitespace after them.
const PHI3_UNSTRIPPED: [&str; 3] = ["<unk>", "<s>", "<|endoftext|>"];

pub fn tokenizer_json(metadata: &Map<String, Value>) -> Result<Value> {
    let get = |key: &str| metadata.get(&format!("tokenizer.ggml.{key}")).unwrap_or(&Value::Null);
    let list = |key: &str| get(key).as_array().with_context(|| format!("`tokenizer.ggml.{key}` is missing"));
    let tokens: Vec<&str> =
        list("tokens")?.iter().map(Value::as_str).collect::<Option<_>>().context("a token is not text")?;
    let kinds = get("token_type");
    let kind = |id: usize| if is_gguf_turn_end(tokens[id]) { CONTROL } else { kinds[id].as_u64().unwrap_or(NORMAL) };
    let is_phi3 = has_phi3_tokenizer(metadata);
    let vocab: Map<_, _> = tokens.iter().enumerate().map(|(id, &token)| (token.to_owned(), id.into())).collect();
    let added = (0..tokens.len()).filter(|&id| matches!(kind(id), UNKNOWN | CONTROL | USER_DEFINED)).map(|id| {
        json!({
            "id": id, "content": tokens[id], "special": kind(id) != USER_DEFINED,
            "single_word": false, "lstrip": false, "normalized": false,
            "rstrip": is_phi3 && !PHI3_UNSTRIPPED.contains(&tokens[id]),
        })
    });
    let mut json =
        json!({"version": "1.0", "added_tokens": added.collect::<Vec<_>>(), "model": {"type": "BPE", "vocab": vocab}});

    let model = get("model").as_str().unwrap_or("none");
    let pre = get("pre").as_str().unwrap_or_default();
    let mut usually_starts = true;
    match model {
        "gpt2" => {
            ensure!(!pre.is_empty(), "`tokenizer.ggml.pre` is missing, so it is not known how text is cut into words");
            let scheme = ByteLevelScheme::named(pre)?;
            usually_starts = scheme.usually_starts;
            json["model"]["merges"] = list("merges")?.clone().into();
            json["model"]["ignore_merges"] = scheme.keeps_known_words.into();
            json["normalizer"] = if scheme.composes { json!({"type": "NFC"}) } else { Value::Null };
            json["pre_tokenizer"] = json!({"type": "Sequence", "pretokenizers": scheme.splitters});
            json["decoder"] = byte_level(true);
        }
        "llama" | "gemma4" => {
            let prefix_space = get("add_space_prefix").as_bool().unwrap_or(model == "llama");
            json["model"]["merges"] = if model == "llama" {
                let scores: Vec<_> = list("scores")?.iter().map(|score| score.as_f64().unwrap_or(f64::MIN)).collect();
                json!(merges_by_score(&tokens, &scores, |id| kind(id) == NORMAL))
            } else {
                list("merges")?.clone().into()
            };
            json["model"]["byte_fallback"] = true.into();
            json["model"]["unk_token"] = json!((0..tokens.len()).find(|&id| kind(id) == UNKNOWN).map(|id| tokens[id]));
            let mut normalizers = Vec::from_iter(prefix_space.then(|| json!({"type": "Prepend", "prepend": "▁"})));
            normalizers.push(json!({"type": "Replace", "pattern": {"String": " "}, "content": "▁"}));
            json["normalizer"] = json!({"type": "Sequence", "normalizers": normalizers});
            json["decoder"] = json!({"type": "Sequence", "decoders": [
                {"type": "Replace", "pattern": {"String": "▁"}, "content": " "},
                {"type": "ByteFallback"},
                {"type": "Strip", "content": " ", "start": u8::from(prefix_space), "stop": 0},
            ]});
        }
        other => bail!("the tokenizer model `{other}` is not supported; gpt2, llama and gemma4 are"),
    }

    let mut around = vec![json!({"Sequence": {"id": "A", "type_id": 0}})];
    let mut special = Map::new();
    for (name, usual, at) in [("eos", false, 1), ("bos", usually_starts, 0)] {
        let id = get(&format!("{name}_token_id")).as_u64().filter(|&id| id < tokens.len() as u64);
        // Gemma 4 writes nonsense without its start token, and its first files said not to add one.
        let is_needed = model == "gemma4" && name == "bos";
        if let Some(id) = id.filter(|_| is_needed || get(&format!("add_{name}_token")).as_bool().unwrap_or(usual)) {
            around.insert(at, json!({"SpecialToken": {"id": name, "type_id": 0}}));
            special.insert(name.into(), json!({"id": name, "ids": [id], "tokens": [tokens[id as usize]]}));
        }
    }
    json["post_processor"] =
        json!({"type": "TemplateProcessing", "single": around, "pair": around, "special_tokens": special});
    Ok(json)
}

/// A file does not say which tokens strip whitespace. llama.cpp goes by the model's name, which a fine-tune may lose.
fn has_phi3_tokenizer(metadata: &Map<String, Value>) -> bool {
    let text = |key: &str| metadata.get(key).and_then(Value::as_str).unwrap_or_default().to_lowercase();
    let name = text("general.name");
    text("tokenizer.ggml.model") == "llama"
        && (text("general.architecture") == "phi3" || name.contains("phi-3") || name.contains("phi3"))
}

/// SentencePiece joins whichever neighbours make the best-scoring piece. As merges, that is every way to make each
/// piece, best piece first.
pub(super) fn merges_by_score<'a>(
    tokens: &[&'a str],
    scores: &[f64],
    is_piece: impl Fn(usize) -> bool,
) -> Vec<[&'a str; 2]> {
    let ids: HashMap<_, _> = tokens.iter().copied().zip(0usize..).collect();
    let mut pieces: Vec<_> = (0..tokens.len().min(scores.len())).filter(|&id| is_piece(id)).collect();
    pieces.sort_by(|&a, &b| scores[b].total_cmp(&scores[a]));
    let mut merges = Vec::new();
    for piece in pieces.into_iter().map(|id| tokens[id]) {
        let halves = piece.char_indices().skip(1).map(|(at, _)| <[_; 2]>::from(piece.split_at(at)));
        let first = merges.len();
        merges.extend(halves.filter(|halves| halves.iter().all(|half| ids.contains_key(half))));
        merges[first..].sort_by_key(|halves| halves.map(|half| ids[half]));
    }
    merges
}
