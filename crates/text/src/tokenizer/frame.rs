//! The special tokens around a text or a pair of texts, kept apart so that truncation leaves them in place.

use anyhow::{Result, anyhow};
use tokenizers::{Encoding, Token};
use tokenmill_common::Passage;

use super::Tokenizer;

/// Stand in for the first text and for the second.
const PLACEHOLDERS: [u32; 2] = [u32::MAX, u32::MAX - 1];
/// Cutting a text changes no more tokens than this.
const UNSURE_TOKENS: usize = 128;
/// No more of a text is read than the larger of these allows.
const MOST_BYTES: usize = 1 << 20;
const MOST_BYTES_PER_TOKEN: usize = 64;

/// Ids, each with its token type.
pub struct Frame(Vec<(u32, u32)>);

impl Frame {
    /// The tokens that it adds.
    pub fn overhead(&self) -> usize {
        self.0.iter().filter(|(id, _)| !PLACEHOLDERS.contains(id)).count()
    }

    /// Those of them that precede the first text.
    pub fn leading(&self) -> usize {
        self.0.iter().take_while(|(id, _)| !PLACEHOLDERS.contains(id)).count()
    }

    /// `texts` are as many as the frame is for.
    pub fn fill(&self, texts: &[&[u32]]) -> Passage {
        let mut passage = Passage::default();
        for (id, kind) in &self.0 {
            let text = PLACEHOLDERS.iter().position(|placeholder| placeholder == id);
            passage.tokens.extend_from_slice(text.map_or(std::slice::from_ref(id), |index| texts[index]));
            passage.types.resize(passage.tokens.len(), *kind);
        }
        passage
    }
}

impl Tokenizer {
    pub fn frame(&self, is_pair: bool, add_special_tokens: bool) -> Result<Frame> {
        let [first, second] = [0, 1].map(|index| {
            Encoding::from_tokens(vec![Token::new(PLACEHOLDERS[index], String::new(), (0, 0))], index as u32)
        });
        let framed = self.0.inner.post_process(first, is_pair.then_some(second), add_special_tokens);
        let framed = framed.map_err(|error| anyhow!("cannot add the special tokens: {error}"))?;
        Ok(Frame(framed.get_ids().iter().copied().zip(framed.get_type_ids().iter().copied()).collect()))
    }

    /// The ids of a text, with no special tokens, and whether they are all of them.
    ///
    /// A long text costs no more than a short one: of more than `enough` ids, only the first or last are sure to come.
    /// Of a huge text with few tokens, fewer than `enough` may come.
    pub fn encode_part(&self, text: &str, enough: usize, from_end: bool) -> Result<(Vec<u32>, bool)> {
        let most = MOST_BYTES.max(enough.saturating_mul(MOST_BYTES_PER_TOKEN));
        let mut bytes = (enough + UNSURE_TOKENS).saturating_mul(8);
        while bytes < text.len() {
            let part = if from_end {
                &text[text.ceil_char_boundary(text.len() - bytes)..]
            } else {
                &text[..text.floor_char_boundary(bytes)]
            };
            let ids = self.encode(part, false)?;
            if let Some(sure) = ids.len().checked_sub(UNSURE_TOKENS).filter(|&sure| sure > enough) {
                return Ok((ids[if from_end { UNSURE_TOKENS..ids.len() } else { 0..sure }].to_vec(), false));
            }
            if bytes >= most {
                return Ok((ids, false));
            }
            bytes = bytes.saturating_mul(4).min(most);
        }
        Ok((self.encode(text, false)?, true))
    }
}
