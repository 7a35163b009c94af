//! What GGUF metadata has in place of a `generation_config.json`: end tokens and sampling defaults.

use anyhow::Result;
use serde_json::{Map, Value};
use tokenmill_common::is_gguf_turn_end;

use super::Gguf;
use crate::config::Fields;

/// These end a text only as control tokens: Gemma and Qwen have `</s>` as ordinary markup.
const CONTROL_ENDS: [&str; 2] = ["</s>", "<eos>"];
const CONTROL_TOKEN: u64 = 3;

/// Keys below `general.sampling`, each with its name in a generation config.
const SAMPLING: [(&str, &str); 7] = [
    ("temp", "temperature"),
    ("top_k", "top_k"),
    ("top_p", "top_p"),
    ("min_p", "min_p"),
    ("penalty_repeat", "repetition_penalty"),
    ("mirostat", "mirostat"),
    ("xtc_probability", "xtc_probability"),
];

/// A file often names only one of its end tokens, so the others are known by their spelling.
pub fn end_tokens(metadata: Fields) -> Result<Vec<u32>> {
    let mut ids = Vec::new();
    for end in ["eos", "eot", "eom", "fim_pad", "fim_rep", "fim_sep"] {
        ids.extend(metadata.get::<u32>(&format!("tokenizer.ggml.{end}_token_id"))?);
    }
    let list = |key: &str| metadata.0.get(key).and_then(Value::as_array).map_or(&[][..], Vec::as_slice);
    let kinds = list("tokenizer.ggml.token_type");
    let tokens = list("tokenizer.ggml.tokens");
    // In gpt-oss's Harmony, `<|end|>` ends a message, and the turn goes on to the next.
    let is_harmony = ["<|return|>", "<|call|>"].iter().all(|end| tokens.iter().any(|token| token == end));
    for (id, token) in (0..).zip(tokens) {
        let token = token.as_str().unwrap_or_default();
        if is_harmony && token == "<|end|>" {
            continue;
        }
        let is_control = kinds.get(id as usize).is_some_and(|kind| *kind == CONTROL_TOKEN);
        if is_gguf_turn_end(token) || (is_control && CONTROL_ENDS.contains(&token)) {
            ids.push(id);
        }
    }
    Ok(ids)
}

impl Gguf {
    pub fn generation_config(metadata: &Map<String, Value>) -> Map<String, Value> {
        let get = |key: &str| metadata.get(&format!("general.sampling.{key}"));
        // A penalty that looks back over no tokens is off.
        let is_off = |key: &str| key == "penalty_repeat" && get("penalty_last_n").is_some_and(|count| *count == 0);
        let settings = SAMPLING.into_iter().filter(|(key, _)| !is_off(key));
        let mut config: Map<_, _> =
            settings.filter_map(|(key, name)| Some((name.to_owned(), shortest(get(key)?)))).collect();
        let suppressed = metadata.get("tokenizer.ggml.suppress_tokens");
        config.extend(suppressed.map(|ids| ("suppress_tokens".to_owned(), ids.clone())));
        config
    }
}

/// A file's 32-bit 0.95 as 0.95, and not as 0.949999988079071.
fn shortest(value: &Value) -> Value {
    let float = value.as_f64().filter(|_| value.is_f64());
    float.and_then(|float| (float as f32).to_string().parse::<f64>().ok()).map_or_else(|| value.clone(), Value::from)
}

#[test]
fn end_tokens_and_sampling_defaults_are_found() {
    let metadata = serde_json::json!({
        "tokenizer.ggml.tokens": ["</s>", "<|end|>", "<eos>", "<|im_end|>"],
        "tokenizer.ggml.token_type": [1, 4, 3, 1],
        "tokenizer.ggml.fim_sep_token_id": 7,
        "general.sampling.top_p": 0.95_f32,
        "general.sampling.top_k": 20,
        "tokenizer.ggml.suppress_tokens": [0],
    });
    let metadata = metadata.as_object().unwrap();
    assert_eq!(end_tokens(Fields(metadata)).unwrap(), [7, 1, 2, 3]);
    let expected = serde_json::json!({"top_k": 20, "top_p": 0.95, "suppress_tokens": [0]});
    assert_eq!(Value::from(Gguf::generation_config(metadata)), expected);
}

#[test]
fn the_end_of_a_harmony_message_does_not_end_the_turn() {
    let metadata = serde_json::json!({"tokenizer.ggml.tokens": ["<|return|>", "<|end|>", "<|call|>"]});
    assert_eq!(end_tokens(Fields(metadata.as_object().unwrap())).unwrap(), [0, 2]);
}
