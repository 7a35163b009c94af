//! A model's output, and its tokenizer.

use std::sync::{Arc, LazyLock};

use serde_json::{Map, Value, json};
use tokenmill_text::format::{OutputFormat, Thinking, Tool, reasoning_formats, tool_formats};
use tokenmill_text::parse::{Expected, OutputParser, Part, append};
use tokenmill_text::{Detokenizer, ModelText, TextOptions, Tokenizer};

use super::{joined, owned, parts, pieces};
use crate::folder::repository;

pub fn output_seeds() -> Vec<Vec<u8>> {
    owned([
        "<think>a</think>Sure.\n<tool_call>\n{\"name\": \"f\", \"arguments\": {\"s\": \"é\\\"\", \"n\": 1}}\n</tool_call>",
        "<|python_tag|>{\"name\": \"f\", \"parameters\": {\"n\": 1}}; {\"name\": \"f\", \"arguments\": \"{}\"}",
        "hm<tool_call>\n<function=f>\n<parameter=s>\nx\n</parameter>\n<parameter=n>\n12\n<parameter=on>\nTrue\n\
         </parameter>\n<parameter=list>\n[1, null]\n</parameter>\n</function>\n</tool_call> done",
        "[TOOL_CALLS] [{\"name\": \"f\", \"arguments\": {\"n\": 2}}, {\"name\": \"g\", \"arguments\": {}}]",
        "[TOOL_CALLS]f[ARGS]{\"n\": 2}[TOOL_CALLS]g{}",
        "<|tool_call>call:f{list:[{k:<|\"|>a<|\"|>}],n:1}<tool_call|><|tool_call_start|>[f(s='\\u00e9', on=True)]",
        "<|channel|>analysis<|message|>a<|end|><|start|>assistant<|channel|>commentary to=functions.f<|message|>{}",
    ])
}

/// In every format, streamed text gives the parts that the whole does, and a call's arguments are an object if it has
/// an end.
pub fn output(input: &[u8]) -> bool {
    let text = String::from_utf8_lossy(input);
    let types = json!({"n": {"type": "integer"}, "s": {"type": "string"}, "on": {"type": "boolean"}, "list": {}});
    let tools = vec![Tool { name: "f".into(), parameters: json!({"properties": types}) }];
    let (formats, reasonings) = (tool_formats(), reasoning_formats());
    let states = [Thinking::Possible, Thinking::Open, Thinking::Closed];
    let mut has_call = false;
    for (index, (calls, thinking)) in formats.iter().flat_map(|calls| states.map(|state| (calls, state))).enumerate() {
        // The input's length varies which reasoning meets which calls.
        let reasoning = reasonings[(index + input.len()) % reasonings.len()].clone();
        let format = OutputFormat { tools: Some(calls.clone()), reasoning: Some(reasoning) };
        let expected = Expected { format: format.into(), thinking, tools: tools.clone().into() };
        let mut parser = OutputParser::new(expected.clone());
        let (whole, mut streamed, mut rest) = (OutputParser::new(expected).push(&text, true), Vec::new(), &*text);
        for len in pieces(text.as_bytes()).map(<[u8]>::len) {
            let piece;
            (piece, rest) = rest.split_at(rest.ceil_char_boundary(len));
            parser.push(piece, false).into_iter().for_each(|part| append(&mut streamed, part));
        }
        parser.push(rest, true).into_iter().for_each(|part| append(&mut streamed, part));
        assert_eq!(streamed, whole, "{:?}", calls.names);
        for (index, part) in whole.iter().enumerate() {
            if let Part::Arguments(json) = part {
                let has_end = whole.get(index + 1) == Some(&Part::CallEnd);
                assert_eq!(serde_json::from_str::<Map<_, _>>(json).is_ok(), has_end, "{:?}", calls.names);
                has_call = true;
            }
        }
    }
    has_call
}

fn gguf_metadata() -> Vec<Map<String, Value>> {
    let recorded = std::fs::read(repository().join("crates/text/tests/chat/tokenizers.json")).unwrap();
    let all: Map<String, Value> = serde_json::from_slice(&recorded).unwrap();
    all.values().map(|recording| recording["metadata"].as_object().unwrap().clone()).collect()
}

pub fn stop_seeds() -> Vec<Vec<u8>> {
    owned(["the end|né|aab\nthe enaaab, the end", "🌊\n\n\nwater 🌍🌊"])
}

/// The input is a line of stop strings and a text. The output is the text up to the stop that is whole first.
pub fn stop_strings(input: &[u8]) -> bool {
    static TOKENIZER: LazyLock<Tokenizer> = LazyLock::new(|| {
        let metadata = gguf_metadata().into_iter().find(|metadata| metadata["tokenizer.ggml.model"] == "gpt2");
        Tokenizer::from_gguf(&metadata.unwrap()).unwrap()
    });
    let input = String::from_utf8_lossy(input);
    let Some((stops, text)) = input.split_once('\n') else { return false };
    let stop: Vec<_> = stops.split('|').filter(|stop| !stop.is_empty()).map(str::to_owned).collect();
    let ids = TOKENIZER.encode(text, false).unwrap();
    let text = TOKENIZER.decode(&ids);
    let end = stop.iter().filter_map(|stop| Some(text.find(stop)? + stop.len())).min();

    let mut detokenizer = Detokenizer::new(Arc::new(TextOptions { stop, include_stop: true, ..Default::default() }));
    let mut out = String::new();
    let has_stopped = ids.iter().any(|&id| detokenizer.push(&TOKENIZER, id, &mut out).is_some());
    detokenizer.finish(&mut out);
    assert_eq!((has_stopped, &*out), (end.is_some(), &text[..end.unwrap_or(text.len())]));
    has_stopped
}

pub fn tokenizer_seeds() -> Vec<Vec<u8>> {
    let small = |model: &str, pre: &str| {
        let keys = json!({
            "model": model, "pre": pre, "bos_token_id": 1, "eos_token_id": 2, "unknown_token_id": 0,
            "add_bos_token": true, "add_eos_token": true, "add_space_prefix": true, "merges": ["a b", "ab a"],
            "tokens": ["<unk>", "<s>", "</s>", "a", "b", "ab", "aba", "▁", "Ġ", "<0xC3>", "<tag>"],
            "token_type": [2, 3, 3, 1, 1, 1, 1, 1, 1, 6, 4], "scores": [0, 0, 0, -1, -2, -3, -4, -5, -6, 0, 0],
        });
        let named =
            keys.as_object().unwrap().iter().map(|(key, value)| (format!("tokenizer.ggml.{key}"), value.clone()));
        serde_json::to_vec_pretty(&named.collect::<Map<_, _>>()).unwrap()
    };
    vec![small("llama", "default"), small("gpt2", "gpt-2"), small("gpt2", "smollm")]
}

/// The input is a GGUF file's metadata as JSON. A tokenizer that is built gives only ids that it has.
pub fn tokenizer(input: &[u8]) -> bool {
    let Ok(Ok(ModelText { tokenizer, .. })) = serde_json::from_slice(input).map(|keys| ModelText::from_gguf(&keys))
    else {
        return false;
    };
    gives_only_its_ids(&tokenizer);
    true
}

fn gives_only_its_ids(tokenizer: &Tokenizer) {
    let ids = tokenizer.encode("<s>aba é<tag> ab 12", true).unwrap_or_default();
    assert!(ids.iter().all(|&id| (id as usize) < tokenizer.size()), "{ids:?}");
    tokenizer.decode(&ids);
}

pub fn wordpiece_seeds() -> Vec<Vec<u8>> {
    let words = "[PAD]\n[UNK]\r\n[CLS]\n[SEP]\n[MASK]\nab\n##a\ne \n\n1\n##2\n<s>";
    let config = r#"{"tokenizer_class": "DistilBertTokenizerFast", "do_lower_case": false, "strip_accents": true}"#;
    vec![joined([words, config, r#"{"cls_token": {"content": "<s>"}, "unk_token": "[UNK]"}"#, r#"{"<tag>": 12}"#])]
}

/// The input is a `vocab.txt` and the files beside it.
pub fn wordpiece(input: &[u8]) -> bool {
    let folder = tempfile::tempdir().unwrap();
    let names = ["vocab.txt", "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json"];
    for (name, bytes) in names.into_iter().zip(parts::<4>(input)).filter(|file| !file.1.is_empty()) {
        std::fs::write(folder.path().join(name), bytes).unwrap();
    }
    Tokenizer::from_folder(folder.path()).inspect(gives_only_its_ids).is_ok()
}
