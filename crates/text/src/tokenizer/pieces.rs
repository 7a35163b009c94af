//! Tokenises a long text a piece at a time, since the library takes up to 200 times a text's size.

use anyhow::{Result, anyhow, ensure};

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
        let mut ids = Vec::new();
        let mut last = Cut::default();
        while last.at < text.len() {
            let next = self.cut_after(text, last.at + piece_bytes)?;
            ids.extend(self.encode_whole(&text[last.context..next.at], false)?.into_iter().skip(last.context_ids));
            last = next;
        }
        Ok(ids)
    }

    /// The end of a word or of an added token that no token reaches across, or else the end of the text.
    fn cut_after(&self, text: &str, earliest: usize) -> Result<Cut> {
        let mut from = earliest;
        loop {
            let near = word_end(text, text.ceil_char_boundary(from));
            ensure!(
                near.saturating_sub(earliest) <= MAX_UNBROKEN_BYTES,
                "a text may go on for at most {} MiB without the end of a word",
                MAX_UNBROKEN_BYTES >> 20
            );
            if let Some(cut) = self.cut_at(text, near)? {
                return Ok(cut);
            }
            // In a text that repeats itself, a fixed stride could land within the same token every time.
            if let Some(cut) = self.boundary_after(text, near)?.map(|at| self.cut_at(text, at)).transpose()?.flatten() {
                return Ok(cut);
            }
            from = near + CONTEXT_BYTES;
        }
    }

    /// `None` if what follows `at` changes the tokens before it.
    fn cut_at(&self, text: &str, at: usize) -> Result<Option<Cut>> {
        let context = text.floor_char_boundary(at.saturating_sub(CONTEXT_BYTES));
        let before = self.encode_whole(&text[context..at], false)?;
        let around = self.encode_whole(&text[context..text.ceil_char_boundary(at + CONTEXT_BYTES)], false)?;
        Ok(around.starts_with(&before).then_some(Cut { at, context, context_ids: before.len() }))
    }

    /// The first end of a token soon after `from` that also ends a word or an added token.
    fn boundary_after(&self, text: &str, from: usize) -> Result<Option<usize>> {
        let start = text.floor_char_boundary(from.saturating_sub(CONTEXT_BYTES));
        let window = &text[start..text.ceil_char_boundary(from + 2 * CONTEXT_BYTES)];
        let tokens =
            self.0.inner.encode(window, false).map_err(|error| anyhow!("cannot tokenize the text: {error}"))?;
        let added = self.0.inner.get_added_vocabulary().get_added_tokens_decoder();
        let ends = tokens.get_ids().iter().zip(tokens.get_offsets()).map(|(id, offsets)| (id, start + offsets.1));
        let mut soon = ends.filter(|&(_, end)| end > from && end <= from + CONTEXT_BYTES && text.is_char_boundary(end));
        let ends_word =
            |end: usize| text[..end].chars().next_back().zip(text[end..].chars().next()).is_some_and(parts_words);
        Ok(soon.find(|&(id, end)| added.contains_key(id) || ends_word(end)).map(|found| found.1))
    }
}

/// Whether a word ends between two characters.
fn parts_words((before, after): (char, char)) -> bool {
    before.is_alphanumeric()
        && (after.is_whitespace() || after.is_ascii_punctuation() || "、。，！？：；｜".contains(after))
}

fn word_end(text: &str, from: usize) -> usize {
    let mut pairs = text[from..].chars().zip(text[from..].char_indices().skip(1));
    let found = pairs.find(|&(before, (_, after))| parts_words((before, after)));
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

    #[test]
    fn a_chat_of_many_short_messages_is_cut_between_its_tokens() {
        let recordings: Value = serde_json::from_str(include_str!("../../tests/chat/tokenizers.json")).unwrap();
        let mut metadata = recordings["qwen2"]["metadata"].as_object().unwrap().clone();
        for token in ["<|im_start|>", "<|im_end|>", "<｜User｜>"] {
            metadata["tokenizer.ggml.tokens"].as_array_mut().unwrap().push(token.into());
            metadata["tokenizer.ggml.token_type"].as_array_mut().unwrap().push(3.into());
        }
        let tokenizer = Tokenizer::from_gguf(&metadata).unwrap();
        // The first has 32 bytes, which divide the stride. The others have no end of a word outside their added tokens.
        for message in ["<|im_start|>user\nthen<|im_end|>\n", "<|im_start|>?<|im_end|>", "<｜User｜>?"] {
            let text = message.repeat(2 * MAX_UNBROKEN_BYTES / message.len());
            for earliest in PIECE_BYTES..PIECE_BYTES + message.len() {
                assert!(tokenizer.cut_after(&text, earliest).unwrap().at < earliest + CONTEXT_BYTES, "{message}");
            }
            let ids = tokenizer.encode_in_pieces(&message.repeat(200), 500).unwrap();
            assert_eq!(ids, tokenizer.encode_whole(message, false).unwrap().repeat(200), "{message}");
        }
    }
}
