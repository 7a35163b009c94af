//! What the text crate and the models both know of tokens.

/// Limits the output to a language, such as a grammar's.
pub trait Constraint: Send + Sync {
    /// A bit for each token, lowest first, set if that token may come next. Tokens past the end may not.
    fn allowed(&mut self) -> Result<Vec<u32>, String>;
    fn accept(&mut self, token: u32) -> Result<(), String>;
    /// An independent copy, for another sample.
    fn fork(&self) -> Box<dyn Constraint>;
    /// About how much memory a copy takes, if that is worth counting.
    fn bytes(&self) -> usize {
        0
    }
}

/// A text, or a pair of them, with its special tokens.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Passage {
    pub tokens: Vec<u32>,
    /// Each token's type, by which BERT tells a pair's texts apart. Those left out are 0.
    pub types: Vec<u32>,
}

const TURN_ENDS: [&str; 15] = [
    "<end_of_turn>",
    "<|eot_id|>",
    "<|eom_id|>",
    "<|end_of_text|>",
    "<|im_end|>",
    "<|end|>",
    "<|endoftext|>",
    "<｜end▁of▁sentence｜>",
    "<turn|>",
    "<|tool_response>",
    "<|return|>",
    "<|call|>",
    "[EOS]",
    "[EOT]",
    "[e~[",
];

/// Whether a token is a control token that ends a turn, whatever type its file gives it. Many files give a wrong one.
pub fn is_gguf_turn_end(token: &str) -> bool {
    TURN_ENDS.contains(&token)
}
