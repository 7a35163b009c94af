//! Tokenises a long text a piece at a time, since the library takes up to 200 times a text's size.

use anyhow::{Result, ensure};

use super::Tokenizer;

/// A text that is no longer than this is never cut.
pub(super) const WHOLE_BYTES: usize = 1 << 20;
pub(super) const PIECE_BYTES: usize = 64 << 10;
const MAX_UNBROKEN_BYTES: usize = 2 << 20;
/// What is read on each side of a cut. A piece starts this far back, so that it gets no prefix of its own.
const CONTEXT_BYTES: usize = 256;

/// Where a piece ends, and where the next one's context starts, with how many ids that has.
#[derive(Default)]
struct Cut {
    at: usize,
    context: usize,
    context_ids: usize,
}

impl Tokenizer {
    /// The ids that the whole text has, with no special tokens.
    pub(super) fn encode_in_pieces(&self, text: &str, piece_bytes: usize) -> Result<Vec<u32>> {
        let (mut ids, mut last) = (Vec::new(), Cut::default());
        while last.at < text.len() {
            let next = self.cut_after(text, last.at + piece_bytes)?;
            ids.extend(self.encode_whole(&text[last.context..next.at], false)?.into_iter().skip(last.context_ids));
            last = next;
        }
        Ok(ids)
    }

    /// The end of a word that no token reaches across, or else of the text.
    fn cut_after(&self, text: &str, earliest: usize) -> Result<Cut> {
        let mut from = earliest;
        loop {
            let at = word_end(text, text.ceil_char_boundary(from));
            ensure!(
                at.saturating_sub(earliest) <= MAX_UNBROKEN_BYTES,
                "a text may go on for at most {} MiB without the end of a word",
                MAX_UNBROKEN_BYTES >> 20
            );
            let context = text.floor_char_boundary(at.saturating_sub(CONTEXT_BYTES));
            let before = self.encode_whole(&text[context..at], false)?;
            let around = self.encode_whole(&text[context..text.ceil_char_boundary(at + CONTEXT_BYTES)], false)?;
            if around.starts_with(&before) {
                return Ok(Cut { at, context, context_ids: before.len() });
            }
            from = at + CONTEXT_BYTES;
        }
    }
}

fn word_end(text: &str, from: usize) -> usize {
    let parts_words = |c: char| c.is_whitespace() || c.is_ascii_punctuation() || "、。，".contains(c);
    let mut pairs = text[from..].chars().zip(text[from..].char_indices().skip(1));
    let found = pairs.find(|&(before, (_, after))| before.is_alphanumeric() && parts_words(after));
    found.map_or(text.len(), |(_, (offset, _))| from + offset)
}

#[cfg(test)]
mod tests {
    use serde_json::Value;

    use super::*;

    #[test]
    fn any_cutting_gives_the_ids_of_the_whole() {
        let recordings: Value = serde_json::from_str(include_str!("../../tests/chat/tokenizers.json")).unwrap();
        let mut rng = fastrand::Rng::with_seed(1);
        for (name, recording) in recordings.as_object().unwrap() {
            let tokenizer = Tokenizer::from_gguf(recording["metadata"].as_object().unwrap()).unwrap();
            let cases = recording["cases"].as_array().unwrap().iter().map(|case| case[0].as_str().unwrap());
            let (digits, spaces) = ("7".repeat(400), " ".repeat(300));
            let parts: Vec<_> = cases.chain(["</s>", "<s>", "it's", "\n\n", "水，山。", &digits, &spaces]).collect();
            for _ in 0..4 {
                let text: String = (0..30).map(|_| *rng.choice(&parts).unwrap()).collect();
                let ids = tokenizer.encode_in_pieces(&text, rng.usize(20..400)).unwrap();
                assert_eq!(ids, tokenizer.encode_whole(&text, false).unwrap(), "{name}: {text:?}");
                let framed = tokenizer.frame(false, true).unwrap().fill(&[&ids]).tokens;
                assert_eq!(framed, tokenizer.encode_whole(&text, true).unwrap(), "{name}");
            }
        }
    }
}
