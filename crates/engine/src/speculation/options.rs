use std::sync::Arc;

use anyhow::{Result, ensure};
use tokenmill_model::Checkpoint;

/// A draft's logits are held all at once.
const MAX_DRAFT_TOKENS: usize = 63;
/// The n-gram index has an entry for each length at each position.
const MAX_MATCH: usize = 32;

/// Speculative decoding. It changes speed and never output.
#[derive(Clone, Debug)]
pub struct Speculation {
    pub method: DraftMethod,
    /// The longest draft.
    pub max_tokens: usize,
    /// Shortens or skips drafts that are unlikely to pay. Without it every draft is as long as it can be.
    pub adaptive: bool,
}

#[derive(Clone, Debug)]
pub enum DraftMethod {
    /// Repeats what followed the last time that the sequence ended in the same tokens. The longest match wins.
    Ngram { min_match: usize, max_match: usize },
    /// Asks a smaller model with the same vocabulary.
    Model(Arc<Checkpoint>),
    /// Asks the multi-token prediction head in the model's own checkpoint.
    Mtp,
}

impl Speculation {
    pub fn new(method: DraftMethod, max_tokens: usize) -> Self {
        Self { method, max_tokens, adaptive: true }
    }

    pub(crate) fn draft_checkpoint(&self) -> Option<&Checkpoint> {
        match &self.method {
            DraftMethod::Ngram { .. } | DraftMethod::Mtp => None,
            DraftMethod::Model(checkpoint) => Some(checkpoint),
        }
    }

    /// A copy without the draft checkpoint's GGUF metadata, which is too large to keep while the engine runs.
    pub(crate) fn weights_only(&self) -> Self {
        let draft = self.draft_checkpoint().map(|draft| DraftMethod::Model(draft.weights_only().into()));
        Self { method: draft.unwrap_or_else(|| self.method.clone()), ..*self }
    }

    pub(crate) fn check(&self, target: &Checkpoint) -> Result<()> {
        ensure!(
            (1..=MAX_DRAFT_TOKENS).contains(&self.max_tokens),
            "num_speculative_tokens must be from 1 to {MAX_DRAFT_TOKENS}, not {}",
            self.max_tokens
        );
        match &self.method {
            &DraftMethod::Ngram { min_match, max_match } => {
                ensure!(
                    (1..=MAX_MATCH).contains(&max_match),
                    "prompt_lookup_max must be from 1 to {MAX_MATCH}, not {max_match}"
                );
                ensure!(
                    (1..=max_match).contains(&min_match),
                    "prompt_lookup_min must be from 1 to prompt_lookup_max={max_match}, not {min_match}"
                );
            }
            DraftMethod::Model(draft) => ensure!(
                draft.spec.vocab_size == target.spec.vocab_size,
                "the draft model {} has a vocabulary of {} tokens, and {} has {}; choose one with the same vocabulary, \
                 or the ngram method",
                draft.path.display(),
                draft.spec.vocab_size,
                target.path.display(),
                target.spec.vocab_size
            ),
            DraftMethod::Mtp => {}
        }
        Ok(())
    }
}
