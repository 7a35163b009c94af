//! Tokenizers rebuilt from GGUF metadata, against the ids that `scripts/record_tokenizers.py` recorded.

use std::collections::BTreeMap;

use serde::Deserialize;
use serde_json::{Map, Value};
use tokenmill_text::{ModelText, Tokenizer};

#[derive(Deserialize)]
struct Recording {
    metadata: Map<String, Value>,
    cases: Vec<(String, Vec<u32>)>,
}

fn recordings() -> BTreeMap<String, Recording> {
    serde_json::from_str(include_str!("tokenizers.json")).unwrap()
}

#[test]
fn ids_are_those_of_the_original_and_decode_to_the_text() {
    for (name, Recording { metadata, cases }) in recordings() {
        let tokenizer = Tokenizer::from_gguf(&metadata).unwrap();
        for (text, ids) in cases {
            assert_eq!(tokenizer.encode(&text, true).unwrap(), ids, "{name}: {text:?}");
            let expected = if name.starts_with("qwen") { text.replace("e\u{301}", "é") } else { text.clone() };
            assert_eq!(tokenizer.decode(&tokenizer.encode(&text, false).unwrap()), expected, "{name}");
        }
    }
}

#[test]
fn control_tokens_stay_whole_and_reach_the_template() {
    for (name, Recording { mut metadata, .. }) in recordings() {
        metadata.insert("tokenizer.chat_template".into(), "{{ bos_token }}".into());
        let text = ModelText::from_gguf(&metadata).unwrap();
        assert_eq!(text.template.as_deref(), Some("{{ bos_token }}"));
        assert_eq!([&text.special_tokens["bos_token"], &text.special_tokens["eos_token"]], ["<s>", "</s>"]);

        let (end, word) = (text.eos_token_id().unwrap(), text.tokenizer.encode("the", false).unwrap());
        assert!(text.tokenizer.is_special(end) && !text.tokenizer.is_special(word[0]), "{name}");
        assert_eq!(text.tokenizer.encode("the</s>the", false).unwrap(), [&word[..], &[end], &word].concat(), "{name}");
    }
}

#[test]
fn an_unknown_kind_of_tokenizer_is_refused() {
    for (key, value) in [("tokenizer.ggml.pre", "falcon"), ("tokenizer.ggml.model", "bert")] {
        let mut metadata = recordings().remove("qwen2").unwrap().metadata;
        metadata.insert(key.into(), value.into());
        let error = format!("{:#}", Tokenizer::from_gguf(&metadata).err().unwrap());
        assert!(error.contains(&format!("`{value}` is not supported")) && error.contains("--tokenizer"), "{error}");
    }
}

#[test]
fn a_gap_in_the_ids_does_not_cost_the_last_token_its_text() {
    let mut metadata = recordings().remove("qwen2").unwrap().metadata;
    metadata.insert("tokenizer.ggml.tokens".into(), ["a", "a", "b"].into());
    metadata.insert("tokenizer.ggml.token_type".into(), [1; 3].into());
    metadata.insert("tokenizer.ggml.merges".into(), Value::Array(Vec::new()));
    let tokenizer = Tokenizer::from_gguf(&metadata).unwrap();
    assert_eq!(tokenizer.decode(&tokenizer.encode("ab", false).unwrap()), "ab");
}

/// A SentencePiece vocabulary with further tokens, all typed as a user's own.
fn with_user_tokens(name: &str, tokens: &[&str]) -> Tokenizer {
    let is_sentencepiece = |recording: &Recording| recording.metadata["tokenizer.ggml.model"] == "llama";
    let mut metadata = recordings().into_values().find(is_sentencepiece).unwrap().metadata;
    metadata.insert("general.name".into(), name.into());
    for &token in tokens {
        for (key, value) in [("tokens", token.into()), ("token_type", 4.into()), ("scores", Value::from(0))] {
            metadata[&format!("tokenizer.ggml.{key}")].as_array_mut().unwrap().push(value);
        }
    }
    Tokenizer::from_gguf(&metadata).unwrap()
}

#[test]
fn phi3s_markers_strip_what_follows_and_an_end_of_turn_is_special_whatever_its_type() {
    for (name, strips) in [("Phi-3 Mini", true), ("Zephyr", false)] {
        let tokenizer = with_user_tokens(name, &["<|user|>", "<|end|>"]);
        let encode = |text| tokenizer.encode(text, false).unwrap();
        assert_eq!(encode("<|user|>\nHi") == encode("<|user|>Hi"), strips, "{name}");
        assert!(tokenizer.is_special(encode("<|end|>")[0]));
    }
}
