//! How byte-level vocabularies cut text into words. A GGUF file gives only a name, in `tokenizer.ggml.pre`.

use anyhow::{Result, bail};
use serde_json::{Value, json};

const CONTRACTION: &str = "(?i:'s|'t|'re|'ve|'m|'ll|'d)";
/// What may join a word from before it, usually a space.
const LEAD: &str = r"[^\r\n\p{L}\p{N}]?";
const SPACES: &str = r"\s*[\r\n]+|\s+(?!\S)|\s+";
const ONE_DIGIT: &str = r"\p{N}";
const THREE_DIGITS: &str = r"\p{N}{1,3}";

pub struct ByteLevelScheme {
    /// Pre-tokenizers, as `tokenizer.json` has them.
    pub splitters: Vec<Value>,
    /// Whether a word that is in the vocabulary is one token, whatever the merges would make of it.
    pub keeps_known_words: bool,
    /// Whether text is first put in Unicode's composed form.
    pub composes: bool,
    /// Whether a start token is added where the file does not say.
    pub usually_starts: bool,
}

impl ByteLevelScheme {
    pub fn named(name: &str) -> Result<Self> {
        let is_llama3 = matches!(name, "llama3" | "llama-v3" | "llama-bpe");
        let is_tekken = matches!(name, "tekken" | "pixtral");
        Ok(Self {
            splitters: splitters(name)?,
            keeps_known_words: is_llama3
                || is_tekken
                || matches!(name, "lfm2" | "glm4" | "smaug-bpe" | "gpt-4o" | "kimi-k2"),
            composes: matches!(name, "qwen2" | "qwen35" | "minimax-m2"),
            usually_starts: is_llama3 || is_tekken || name == "lfm2",
        })
    }
}

pub fn byte_level(use_regex: bool) -> Value {
    json!({"type": "ByteLevel", "add_prefix_space": false, "trim_offsets": false, "use_regex": use_regex})
}

fn splitters(name: &str) -> Result<Vec<Value>> {
    let contraction = format!("{CONTRACTION}?");
    let patterns = match name {
        "gpt-2" => return Ok(vec![byte_level(true)]),
        "smollm" | "refact" | "starcoder" => {
            return Ok(vec![json!({"type": "Digits", "individual_digits": true}), byte_level(true)]);
        }
        "llama3" | "llama-v3" | "llama-bpe" | "lfm2" | "glm4" | "dbrx" | "smaug-bpe" => {
            vec![plain(r"\p{L}", THREE_DIGITS)]
        }
        "qwen2" | "deepseek-r1-qwen" => vec![plain(r"\p{L}", ONE_DIGIT)],
        "qwen35" => vec![plain(r"\p{L}\p{M}", ONE_DIGIT)],
        "tekken" | "pixtral" => vec![cased("", "", ONE_DIGIT, "/")],
        "gpt-4o" | "minimax-m2" => vec![cased("", &contraction, THREE_DIGITS, "/")],
        "kimi-k2" => vec![format!(r"\p{{Han}}+|{}", cased(r"&&[^\p{Han}]", &contraction, THREE_DIGITS, ""))],
        "deepseek-v3" => deepseek(),
        other => bail!("the pre-tokenizer `{other}` is not supported"),
    };
    let split =
        |pattern| json!({"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": false});
    Ok(patterns.into_iter().map(split).chain([byte_level(false)]).collect())
}

/// A word is a run of `letters`, and a contraction is a word of its own.
fn plain(letters: &str, digits: &str) -> String {
    format!(r"{CONTRACTION}|{LEAD}[{letters}]+|{digits}| ?[^\s{letters}\p{{N}}]+[\r\n]*|{SPACES}")
}

/// A capital after a small letter starts a word. `limit` narrows both classes of letters, `tail` may end a word, and
/// `after_marks` may follow punctuation as a newline may.
fn cased(limit: &str, tail: &str, digits: &str, after_marks: &str) -> String {
    let upper = format!(r"[\p{{Lu}}\p{{Lt}}\p{{Lm}}\p{{Lo}}\p{{M}}{limit}]");
    let lower = format!(r"[\p{{Ll}}\p{{Lm}}\p{{Lo}}\p{{M}}{limit}]");
    let words = format!("{LEAD}{upper}*{lower}+{tail}|{LEAD}{upper}+{lower}*{tail}");
    format!(r"{words}|{digits}| ?[^\s\p{{L}}\p{{N}}]+[\r\n{after_marks}]*|{SPACES}")
}

/// Digits are cut out first, then Chinese and Japanese, and then words.
fn deepseek() -> Vec<String> {
    let after_ascii_mark = r"[!-/:-@\[-`{-~][A-Za-z]+";
    let word = r"[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+";
    let marks = r" ?[\p{P}\p{S}]+[\r\n]*";
    let ideographs_and_kana = "[\u{4e00}-\u{9fa5}\u{3040}-\u{30ff}]+";
    vec![THREE_DIGITS.into(), ideographs_and_kana.into(), format!("{after_ascii_mark}|{word}|{marks}|{SPACES}")]
}

/// Printable Latin-1 stands for itself, and the other bytes count up from U+0100.
pub fn spelled_byte(c: char) -> Option<u8> {
    match c as u32 {
        code @ (0x21..=0x7E | 0xA1..=0xAC | 0xAE..=0xFF) => Some(code as u8),
        code @ 0x100..=0x120 => Some((code - 0x100) as u8),
        code @ 0x121..=0x142 => Some((code - 0x121 + 0x7F) as u8),
        0x143 => Some(0xAD),
        _ => None,
    }
}
