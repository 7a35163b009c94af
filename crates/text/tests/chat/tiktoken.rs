//! Kimi's form of vocabulary, against the ids that `scripts/record_tiktoken.py` recorded.

use serde::Deserialize;
use serde_json::json;
use tokenmill_text::Tokenizer;

#[derive(Deserialize)]
struct Recording {
    model: String,
    cases: Vec<(String, Vec<u32>)>,
}

fn recording() -> Recording {
    serde_json::from_str(include_str!("tiktoken.json")).unwrap()
}

fn open(model: &str, class: &str) -> anyhow::Result<Tokenizer> {
    let folder = tempfile::tempdir().unwrap();
    let named =
        json!({"480": {"content": "[BOS]", "special": true}, "482": {"content": "<|im_end|>", "special": false}});
    let config = json!({"tokenizer_class": class, "added_tokens_decoder": named});
    std::fs::write(folder.path().join("tokenizer_config.json"), config.to_string()).unwrap();
    std::fs::write(folder.path().join("tiktoken.model"), model).unwrap();
    Tokenizer::from_folder(folder.path())
}

#[test]
fn ids_are_tiktokens_however_the_lines_end() {
    let Recording { model, cases } = recording();
    for model in [format!("\u{feff}{}\r\n", model.replace('\n', "\r\n")), model] {
        let tokenizer = open(&model, "TikTokenTokenizer").unwrap();
        for (text, ids) in &cases {
            assert_eq!(&tokenizer.encode(text, true).unwrap(), ids, "{text:?}");
            assert_eq!(&tokenizer.decode(ids), text);
        }
        assert_eq!([480, 481, 482].map(|id| tokenizer.is_special(id)), [true, true, false]);
    }
}

#[test]
fn another_class_or_a_damaged_file_is_refused() {
    let model = recording().model;
    let error = |model: &str, class| format!("{:#}", open(model, class).err().unwrap());
    assert!(error(&model, "QWenTokenizer").contains("`tokenizer_class`"));
    assert!(error(&model.replace(" 7\n", " 8\n"), "TikTokenTokenizer").contains("tiktoken.model: entry 8 must be"));
}
