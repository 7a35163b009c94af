//! Masks, biases and penalties, in vLLM's order.

use std::borrow::Cow;
use std::collections::HashMap;

use tokenmill_backend::{LogitEdit, RepetitionPenalty, SamplerBatch, TokenSet};

use super::SamplingContext;

const BANNED: f32 = f32::NEG_INFINITY;

impl SamplingContext<'_> {
    fn is_below_min_tokens(&self) -> bool {
        self.generated() < self.params.min_tokens
    }

    fn is_penalized(&self) -> bool {
        let params = self.params;
        params.repetition_penalty != 1.0 || params.presence_penalty != 0.0 || params.frequency_penalty != 0.0
    }

    /// Whether anything but a mask applies.
    fn has_edits(&self) -> bool {
        let listed = !self.params.logit_bias.is_empty() || !self.params.bad_sequences.is_empty();
        listed || self.is_below_min_tokens() || self.is_penalized()
    }

    fn whole_history(&self) -> Cow<'_, [u32]> {
        match self.drafted {
            [] => Cow::Borrowed(self.history),
            drafted => Cow::Owned([self.history, drafted].concat()),
        }
    }

    fn banned(&self, output: &[u32]) -> impl Iterator<Item = u32> {
        let endings = self.params.bad_sequences.iter().filter_map(|tokens| tokens.split_last());
        let stops = self.eos_token_ids.iter().chain(&self.params.stop_token_ids).filter(|_| self.is_below_min_tokens());
        endings.filter(|(_, before)| output.ends_with(before)).map(|ending| ending.0).chain(stops).copied()
    }

    /// Adds what [`Self::adjust`] does without a mask, for a device to do.
    pub(super) fn add_edits(&self, row: usize, batch: &mut SamplerBatch) {
        if !self.has_edits() {
            return;
        }
        let params = self.params;
        let (prompt, output) = self.history.split_at(self.prompt_len);
        let output = [output, self.drafted].concat();
        let penalty = params.repetition_penalty;
        let mut seen = TokenSet::default();
        if penalty != 1.0 {
            seen.clone_from(self.prompt_set.get_or_init(|| prompt.iter().copied().collect()));
            seen.extend(output.iter().copied());
        }

        let mut edits = HashMap::new();
        let mut change = |token: u32, change: &dyn Fn(&mut LogitEdit)| {
            let penalty = if seen.contains(token) { penalty } else { 1.0 };
            change(edits.entry(token).or_insert(LogitEdit { row, token, bias: 0.0, penalty, discount: 0.0 }));
        };
        if params.presence_penalty != 0.0 || params.frequency_penalty != 0.0 {
            let mut sorted = output.clone();
            sorted.sort_unstable();
            for repeats in sorted.chunk_by(u32::eq) {
                let discount = repeats.iter().fold(params.presence_penalty, |sum, _| sum + params.frequency_penalty);
                change(repeats[0], &|edit| edit.discount = discount);
            }
        }
        for id in self.banned(&output) {
            change(id, &|edit| edit.bias = BANNED);
        }
        for &(id, bias) in &params.logit_bias {
            change(id, &|edit| edit.bias += bias);
        }
        batch.edits.extend(edits.into_values());
        if penalty != 1.0 {
            batch.penalties.push(RepetitionPenalty { row, penalty, seen });
        }
    }

    /// The adjusted logits, or `None` if nothing applies. `allowed` is a constraint's mask.
    pub(super) fn adjust(&self, raw: &[f32], allowed: Option<&[u32]>) -> Option<Vec<f32>> {
        let params = self.params;
        if !(self.has_edits() || params.allowed_token_ids.is_some() || allowed.is_some()) {
            return None;
        }

        let history = self.whole_history();
        let output = &history[self.prompt_len..];
        let mut logits = if params.allowed_token_ids.is_some() { vec![BANNED; raw.len()] } else { raw.to_vec() };
        for &id in params.allowed_token_ids.iter().flatten() {
            logits[id as usize] = raw[id as usize];
        }
        if let Some(allowed) = allowed {
            for (logits, word) in logits.chunks_mut(32).zip(allowed.iter().chain(std::iter::repeat(&0))) {
                match word {
                    0 => logits.fill(BANNED),
                    &u32::MAX => {}
                    _ => {
                        for (bit, logit) in logits.iter_mut().enumerate() {
                            if word >> bit & 1 == 0 {
                                *logit = BANNED;
                            }
                        }
                    }
                }
            }
        }
        for id in self.banned(output) {
            logits[id as usize] = BANNED;
        }
        for &(id, bias) in &params.logit_bias {
            logits[id as usize] += bias;
        }

        let penalty = params.repetition_penalty;
        if penalty != 1.0 {
            // Extreme penalties must neither overflow nor ban.
            let penalize =
                |logit: f32| (if logit > 0.0 { logit / penalty } else { logit * penalty }).clamp(-1e30, 1e30);
            once_each(&history, &mut logits, |logit| if logit == BANNED { logit } else { penalize(logit) });
        }
        if self.is_penalized() {
            for &id in output {
                logits[id as usize] -= params.frequency_penalty;
            }
            once_each(output, &mut logits, |logit| logit - params.presence_penalty);
        }
        Some(logits)
    }
}

/// Changes each token's logit once, however often the token occurs.
fn once_each(tokens: &[u32], logits: &mut [f32], change: impl Fn(f32) -> f32) {
    let changed: Vec<_> = tokens.iter().map(|&id| change(logits[id as usize])).collect();
    for (&id, logit) in tokens.iter().zip(changed) {
        logits[id as usize] = logit;
    }
}
