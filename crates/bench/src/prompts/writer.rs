//! Text with an exact number of tokens.

use std::sync::Arc;

use anyhow::Result;
use tokenmill_text::Tokenizer;

use crate::target::ordinary_tokens;

const TASK: &str = "Write a long story that uses these words:";
/// A vocabulary's earlier words are the commoner ones.
const WORDS: usize = 4000;

#[derive(Clone)]
pub struct Counted {
    pub text: String,
    pub tokens: usize,
}

pub struct Writer {
    tokenizer: Arc<Tokenizer>,
    /// Each starts with a space, and is one token if the vocabulary has words at all.
    words: Vec<String>,
}

impl Writer {
    pub fn new(tokenizer: Arc<Tokenizer>) -> Self {
        let is_word =
            |bytes: &&[u8]| bytes.len() > 4 && bytes[0] == b' ' && bytes[1..].iter().all(u8::is_ascii_lowercase);
        let spelt = ordinary_tokens(&tokenizer).map(|id| tokenizer.bytes_of(id)).filter(is_word);
        let mut words: Vec<_> = spelt.take(WORDS).map(|bytes| String::from_utf8_lossy(bytes).into_owned()).collect();
        if words.len() < 26 {
            words = ('a'..='z').map(|letter| format!(" {letter}a")).collect();
        }
        Self { tokenizer, words }
    }

    pub fn count(&self, text: &str) -> Result<usize> {
        Ok(self.tokenizer.encode(text, false)?.len())
    }

    /// A task made of random words.
    pub fn invent(&self, opening: &str, tokens: usize, random: &mut fastrand::Rng) -> Result<Counted> {
        self.words(&format!("{opening}{TASK}"), tokens, random)
    }

    /// Random words after `opening`.
    pub fn words(&self, opening: &str, tokens: usize, random: &mut fastrand::Rng) -> Result<Counted> {
        let mut text = opening.to_owned();
        for _ in self.count(&text)?..tokens {
            text += &self.words[random.usize(..self.words.len())];
        }
        self.cut(text, tokens)
    }

    /// The first `most` tokens of a text, or all of a shorter one.
    pub fn cut(&self, text: String, most: usize) -> Result<Counted> {
        let ids = self.tokenizer.encode(&text, false)?;
        let mut found = Counted { text, tokens: ids.len() };
        // A cut can fall inside a character, or tokenize in another way. Then cut earlier, and fill up.
        for spare in 0..most.min(8) {
            if found.tokens == most || ids.len() < most {
                break;
            }
            let kept = self.tokenizer.decode(&ids[..most - spare]);
            let mut text = kept.trim_end_matches(char::REPLACEMENT_CHARACTER).to_owned();
            let mut tokens = self.count(&text)?;
            for filler in ["1", "."].iter().cycle().take(16) {
                if tokens < most {
                    text += filler;
                    tokens = self.count(&text)?;
                }
            }
            found = Counted { text, tokens };
        }
        Ok(found)
    }
}
