//! Masks, biases and penalties, in vLLM's order.

use std::borrow::Cow;

use super::Position;

const BANNED: f32 = f32::NEG_INFINITY;

impl Position<'_> {
    /// The adjusted logits, or `None` if nothing applies. `allowed` is a constraint's mask.
    pub(super) fn adjust(&self, raw: &[f32], allowed: Option<&[u32]>) -> Option<Vec<f32>> {
        let params = self.params;
        let too_early = self.generated() < params.min_tokens;
        let penalized =
            params.repetition_penalty != 1.0 || params.presence_penalty != 0.0 || params.frequency_penalty != 0.0;
        let listed =
            params.allowed_token_ids.is_some() || !params.logit_bias.is_empty() || !params.bad_sequences.is_empty();
        if !(too_early || penalized || listed || allowed.is_some()) {
            return None;
        }

        let history = match self.drafted {
            [] => Cow::Borrowed(self.history),
            drafted => Cow::Owned([self.history, drafted].concat()),
        };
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
                    _ => logits
                        .iter_mut()
                        .enumerate()
                        .filter(|(bit, _)| word >> bit & 1 == 0)
                        .for_each(|(_, logit)| *logit = BANNED),
                }
            }
        }
        for (last, before) in params.bad_sequences.iter().filter_map(|tokens| tokens.split_last()) {
            if output.ends_with(before) {
                logits[*last as usize] = BANNED;
            }
        }
        if too_early {
            self.eos_token_ids.iter().chain(&params.stop_token_ids).for_each(|&id| logits[id as usize] = BANNED);
        }
        params.logit_bias.iter().for_each(|&(id, bias)| logits[id as usize] += bias);

        let penalty = params.repetition_penalty;
        if penalty != 1.0 {
            // Extreme penalties must neither overflow nor ban.
            let penalize =
                |logit: f32| (if logit > 0.0 { logit / penalty } else { logit * penalty }).clamp(-1e30, 1e30);
            once_each(&history, &mut logits, |logit| if logit == BANNED { logit } else { penalize(logit) });
        }
        if penalized {
            output.iter().for_each(|&id| logits[id as usize] -= params.frequency_penalty);
            once_each(output, &mut logits, |logit| logit - params.presence_penalty);
        }
        Some(logits)
    }
}

/// Changes each token's logit once, however often the token occurs.
fn once_each(tokens: &[u32], logits: &mut [f32], change: impl Fn(f32) -> f32) {
    let changed: Vec<_> = tokens.iter().map(|&id| change(logits[id as usize])).collect();
    tokens.iter().zip(changed).for_each(|(&id, logit)| logits[id as usize] = logit);
}
