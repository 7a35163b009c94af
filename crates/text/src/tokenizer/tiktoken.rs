//! Kimi's `tiktoken.model` as a `tokenizer.json`. Its repositories have only that file, and Python code to read it.

use std::collections::HashMap;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use serde_json::{Value, json};
use tokenmill_common::files::{read_optional_json, read_text};

use super::gguf::merges_by_score;
use super::pre_tokenizers::{ByteLevelScheme, byte_level, spelled_byte};

pub const VOCABULARY: &str = "tiktoken.model";
/// The file says nothing of how text is cut into words, so only the class whose pattern is known is read.
const CLASS: &str = "TikTokenTokenizer";
/// The ids after the vocabulary's are all special, whether or not the config names them.
const RESERVED: usize = 256;

pub fn tokenizer_json(folder: &Path) -> Result<Value> {
    let config = Value::from(read_optional_json(&folder.join("tokenizer_config.json"))?);
    ensure!(config["tokenizer_class"] == CLASS, "it is read only where `tokenizer_class` is Kimi's, `{CLASS}`");
    let mut tokens = spellings(&read_text(&folder.join(VOCABULARY))?)?;
    let ranked = tokens.len();
    tokens.extend((ranked..ranked + RESERVED).map(|id| {
        let named = config["added_tokens_decoder"][id.to_string()]["content"].as_str();
        named.map_or_else(|| format!("<|reserved_token_{id}|>"), str::to_owned)
    }));
    let tokens = Vec::from_iter(tokens.iter().map(String::as_str));
    let scores = Vec::from_iter((0..ranked).map(|rank| -(rank as f64)));
    let added = (ranked..tokens.len()).map(|id| {
        json!({
            "id": id, "content": tokens[id], "special": true,
            "single_word": false, "lstrip": false, "rstrip": false, "normalized": false,
        })
    });
    Ok(json!({
        "version": "1.0",
        "added_tokens": Vec::from_iter(added),
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": ByteLevelScheme::named("kimi-k2")?.splitters},
        "decoder": byte_level(true),
        "model": {
            "type": "BPE",
            "vocab": Value::from_iter(tokens.iter().copied().zip(0..)),
            "merges": merges_by_score(&tokens[..ranked], &scores, |_| true),
            "ignore_merges": true,
        },
    }))
}

/// Each line is a token's bytes in base64, and its rank. Returns the tokens in byte-level spelling.
fn spellings(file: &str) -> Result<Vec<String>> {
    let letters: HashMap<_, _> =
        ('\0'..='\u{143}').filter_map(|letter| Some((spelled_byte(letter)?, letter))).collect();
    let spelling = |(rank, line): (usize, &str)| {
        let bytes = match Vec::from_iter(line.split_whitespace())[..] {
            [token, stated] if stated.parse() == Ok(rank) => STANDARD.decode(token).ok(),
            _ => None,
        };
        let bytes =
            bytes.with_context(|| format!("entry {} must be a token in base64, and the rank {rank}", rank + 1))?;
        Ok(bytes.iter().map(|byte| letters[byte]).collect())
    };
    file.lines().filter(|line| !line.trim().is_empty()).enumerate().map(spelling).collect()
}
