//! Prompts that ask a model to fill in the text between a prefix and a suffix.

use anyhow::{Context, Result};

use crate::Tokenizer;

/// Each family's tokens before the prefix, before the suffix and before the middle.
const MARKS: [[&str; 3]; 6] = [
    ["<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>"],
    ["<fim_prefix>", "<fim_suffix>", "<fim_middle>"],
    ["<fim-prefix>", "<fim-suffix>", "<fim-middle>"],
    ["<｜fim▁begin｜>", "<｜fim▁hole｜>", "<｜fim▁end｜>"],
    ["<|code_prefix|>", "<|code_suffix|>", "<|code_middle|>"],
    ["▁<PRE>", "▁<SUF>", "▁<MID>"],
];
/// Codestral's, which has the suffix first and goes on from the prefix.
const SUFFIX_FIRST: [&str; 2] = ["[SUFFIX]", "[PREFIX]"];
/// Tokens that end the middle, though a chat model's config may not list them.
const ENDS: [&str; 8] = [
    "<|endoftext|>",
    "<|fim_pad|>",
    "<fim_pad>",
    "<|file_sep|>",
    "<|file_separator|>",
    "<file_sep>",
    "<|repo_name|>",
    "▁<EOT>",
];

impl Tokenizer {
    fn ids_of<const N: usize>(&self, spellings: [&str; N]) -> Option<[u32; N]> {
        spellings.iter().map(|spelling| self.id_of(spelling)).collect::<Option<Vec<_>>>()?.try_into().ok()
    }

    /// `prefix` and `suffix` have no special tokens.
    pub fn fill_in_the_middle(&self, prefix: &[u32], suffix: &[u32], add_special_tokens: bool) -> Result<Vec<u32>> {
        let usual = MARKS.into_iter().find_map(|marks| self.ids_of(marks));
        let usual = usual.map(|[first, second, last]| [&[first], prefix, &[second], suffix, &[last]].concat());
        let ids = usual.or_else(|| {
            self.ids_of(SUFFIX_FIRST).map(|[first, second]| [&[first], suffix, &[second], prefix].concat())
        });
        let ids = ids.context("`suffix` needs a model with fill-in-the-middle tokens, and this one has none")?;
        Ok(self.frame(false, add_special_tokens)?.fill(&[&ids]).tokens)
    }

    pub fn ends_of_middle(&self) -> impl Iterator<Item = u32> {
        ENDS.into_iter().chain(MARKS.into_iter().flatten()).filter_map(|spelling| self.id_of(spelling))
    }
}
