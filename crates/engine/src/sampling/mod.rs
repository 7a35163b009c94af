//! From one position's logits to a token and its scores.

mod adjust;
mod device;
mod distribution;
mod draw;
#[cfg(test)]
mod tests;

use std::sync::OnceLock;

pub use device::{Mask, RowOutput, SampleRequest, fetch_for_sampling, fetch_for_scoring, masks};
pub use draw::Noise;
use tokenmill_backend::TokenSet;
use tokenmill_cpu::Isa;

use self::distribution::Distribution;
use crate::params::MIN_TEMPERATURE;
use crate::{Constraint, Finish, LogprobsMode, SamplingParams, Scores, Token, guarded};

impl LogprobsMode {
    fn is_raw(self) -> bool {
        matches!(self, Self::RawLogprobs | Self::RawLogits)
    }

    fn normalizes(self) -> bool {
        matches!(self, Self::RawLogprobs | Self::ProcessedLogprobs)
    }
}

fn score(isa: Isa, mode: LogprobsMode, logits: &[f32], token: u32, k: usize) -> Result<Scores, String> {
    Ok(Distribution::new(isa, logits)?.scores(token, k, mode.normalizes()))
}

/// The log of the softmax denominator. A logprob is a logit minus this, rounded to `f32`.
pub fn log_normalizer(isa: Isa, logits: &[f32]) -> Result<f64, String> {
    Ok(Distribution::new(isa, logits)?.log_normalizer())
}

/// For a model with a loop of its own: the token after `history`. Each `stream` of a seed has its own noise.
pub fn draw_token(
    isa: Isa,
    params: &SamplingParams,
    stream: u64,
    history: &[u32],
    prompt_len: usize,
    logits: &[f32],
) -> Result<u32, String> {
    let mode = LogprobsMode::default();
    let noise = Noise::new(params.seed.unwrap_or(0) as u64).keyed(stream);
    let context = SamplingContext {
        isa,
        mode,
        params,
        eos_token_ids: &[],
        logprobs: None,
        noise,
        history,
        drafted: &[],
        prompt_len,
        prompt_set: &OnceLock::new(),
    };
    context.choose(logits, &mut None).map(|token| token.id).map_err(|finish| match finish {
        Finish::Error(cause) | Finish::Unsatisfiable(cause) => cause,
        other => other.reason().to_owned(),
    })
}

/// All that a token's choice depends on, besides its logits.
#[derive(Clone, Copy)]
pub struct SamplingContext<'a> {
    pub isa: Isa,
    pub mode: LogprobsMode,
    pub params: &'a SamplingParams,
    pub eos_token_ids: &'a [u32],
    /// How many alternatives to score beside the token, if it is to be scored.
    pub logprobs: Option<usize>,
    /// The sample's stream of random numbers.
    pub noise: Noise,
    /// The prompt and the output so far.
    pub history: &'a [u32],
    /// Tokens that follow `history` and are not yet part of it.
    pub drafted: &'a [u32],
    pub prompt_len: usize,
    /// The prompt's tokens, once a device has needed them for a repetition penalty.
    pub prompt_set: &'a OnceLock<TokenSet>,
}

impl SamplingContext<'_> {
    /// How many tokens of output come before it.
    pub fn generated(&self) -> usize {
        self.index() - self.prompt_len
    }

    fn index(&self) -> usize {
        self.history.len() + self.drafted.len()
    }

    /// Draws a token that `constraint` allows, and moves the constraint past it.
    fn choose(&self, logits: &[f32], constraint: &mut Option<Box<dyn Constraint>>) -> Result<Token, Finish> {
        let draw = || {
            let Some(constraint) = constraint else { return self.sample(logits, None) };
            let allowed = constraint.allowed().map_err(Finish::Unsatisfiable)?;
            let token = self.sample(logits, Some(&allowed))?;
            constraint.accept(token.id).map_err(Finish::Unsatisfiable)?;
            Ok(token)
        };
        guarded(draw).map_err(Finish::Error)?
    }

    /// `allowed` is a constraint's mask.
    fn sample(&self, logits: &[f32], allowed: Option<&[u32]>) -> Result<Token, Finish> {
        let params = self.params;
        let raw = Distribution::new(self.isa, logits).map_err(Finish::Error)?;
        let adjusted = self.adjust(logits, allowed);
        let own = match &adjusted {
            Some(logits) => Some(Distribution::new(self.isa, logits).map_err(Finish::Unsatisfiable)?),
            None => None,
        };
        let distribution = own.as_ref().unwrap_or(&raw);

        let greedy = params.temperature == 0.0;
        let temperature = if greedy { 1.0 } else { params.temperature.max(MIN_TEMPERATURE) };
        let candidates = if greedy { None } else { draw::truncate(distribution, params, temperature) };
        let id = match greedy {
            true => distribution.at_least(distribution.largest).next().expect("some token is the best").0,
            false => {
                draw::draw(distribution, candidates.as_deref(), temperature, self.noise.keyed(self.index() as u64))
            }
        };

        let Some(k) = self.logprobs else { return Ok(Token { id, scores: None }) };
        if self.mode.is_raw() {
            return Ok(Token { id, scores: Some(raw.scores(id, k, self.mode.normalizes())) });
        }
        let mut processed = vec![f32::NEG_INFINITY; logits.len()];
        for (id, logit) in candidates.unwrap_or_else(|| distribution.at_least(f32::MIN).collect()) {
            processed[id as usize] = logit / temperature;
        }
        Ok(Token { id, scores: Some(score(self.isa, self.mode, &processed, id, k).map_err(Finish::Error)?) })
    }
}
