//! Sampling where a device has the logits. They come to the host only for what the device cannot do: processed logprobs,
//! and long lists of alternatives.
//!
//! Which side draws a token depends on its request alone, and a raw logprob always has the device's normaliser.

use anyhow::Result;
use tokenmill_backend::{
    RandomParams, SampledToken, SamplerBatch, SamplerError, SamplerInput, SamplingMode, TokenMask, TokenScores,
    TokenSet,
};
use tokenmill_cpu::Isa;
use tokenmill_model::Model;

use super::SamplingContext;
use super::distribution::{self, Distribution, NONE_ALLOWED, NOT_FINITE};
use crate::params::MIN_TEMPERATURE;
use crate::{Constraint, Finish, LogprobsMode, Scores, Token, guarded};

/// A model's output for one row: its logits, or the token that the device sampled and perhaps the logits too.
pub enum RowOutput<'a> {
    Logits(&'a [f32]),
    Sampled(Result<SampledToken, SamplerError>, Option<&'a [f32]>),
    /// Its constraint gave no mask.
    Failed(Finish),
}

/// What a constraint allows at one position.
pub type Mask = Result<Vec<u32>, Finish>;

/// The masks for the next token and for the one after each of `draft`. The constraint does not advance.
pub fn masks(constraint: &mut dyn Constraint, draft: &[u32]) -> Vec<Mask> {
    fn attempt(work: impl FnOnce() -> Result<Vec<u32>, String>) -> Mask {
        guarded(work).map_err(Finish::Error)?.map_err(Finish::Unsatisfiable)
    }
    let mut masks = vec![attempt(|| constraint.allowed())];
    let mut ahead = None;
    for &token in draft {
        // A token that the mask forbids is never drawn, so the masks after it go unused.
        let is_allowed =
            |words: &Vec<u32>| words.get(token as usize / 32).is_some_and(|word| word >> (token % 32) & 1 == 1);
        if !masks[masks.len() - 1].as_ref().is_ok_and(is_allowed) {
            masks.push(Ok(Vec::new()));
            continue;
        }
        masks.push(attempt(|| {
            let ahead = ahead.get_or_insert_with(|| constraint.fork());
            ahead.accept(token)?;
            ahead.allowed()
        }));
    }
    masks
}

/// A token that is wanted from the logits of `rows[row]`.
pub struct SampleRequest<'a> {
    pub row: usize,
    pub context: SamplingContext<'a>,
    /// Needed if the sample has a constraint, and the model a sampler.
    pub mask: Option<&'a Mask>,
}

impl SampleRequest<'_> {
    fn samples_on_device(&self) -> bool {
        self.context.mode.is_raw()
    }

    /// What its constraint and its list of allowed tokens both allow.
    fn allowed(&self) -> Option<TokenSet> {
        let constrained = self.mask.and_then(|mask| mask.as_ref().ok()).cloned().map(TokenSet);
        let Some(ids) = &self.context.params.allowed_token_ids else { return constrained };
        Some(ids.iter().copied().filter(|&id| constrained.as_ref().is_none_or(|set| set.contains(id))).collect())
    }

    fn input(&self) -> SamplerInput {
        let SamplingContext { params, logprobs, noise, .. } = self.context;
        let mode = match params.temperature {
            _ if !self.samples_on_device() => SamplingMode::Forced(0),
            0.0 => SamplingMode::Greedy,
            temperature => SamplingMode::Random(RandomParams {
                temperature: temperature.max(MIN_TEMPERATURE),
                top_k: params.top_k,
                top_p: params.top_p,
                min_p: params.min_p,
                noise: noise.keyed(self.context.index() as u64).bits(),
            }),
        };
        SamplerInput { row: self.row, mode, alternatives: logprobs.map(alternatives_on_device) }
    }

    fn needs_logits(&self) -> bool {
        !self.samples_on_device() || self.context.logprobs.is_some_and(|k| k > SamplerInput::MAX_ALTERNATIVES)
    }
}

fn alternatives_on_device(k: usize) -> usize {
    if k > SamplerInput::MAX_ALTERNATIVES { 0 } else { k }
}

/// Fetches what each of `requests` needs from the model. While a device samples, `overlap` may submit the next step.
pub fn fetch_for_sampling<'a>(
    model: &'a mut dyn Model,
    rows: &[usize],
    requests: &[SampleRequest],
    overlap: impl FnOnce(&mut dyn Model) -> Result<()>,
) -> Result<Vec<RowOutput<'a>>> {
    if !model.has_sampler() {
        let logits = model.logits(rows)?;
        return Ok(requests.iter().map(|request| RowOutput::Logits(logits[request.row])).collect());
    }
    let mut batch = SamplerBatch { inputs: requests.iter().map(SampleRequest::input).collect(), ..Default::default() };
    let mut is_edited = vec![false; rows.len()];
    for request in requests.iter().filter(|request| request.samples_on_device()) {
        // The samples of one prompt share a row, with its edits and its mask.
        if !is_edited[request.row] {
            is_edited[request.row] = true;
            request.context.add_edits(request.row, &mut batch);
            batch.masks.extend(request.allowed().map(|allowed| TokenMask { row: request.row, allowed }));
        }
    }
    let needs_logits = Vec::from_iter(requests.iter().map(SampleRequest::needs_logits));
    let mut outputs = on_device(model, rows, &batch, &needs_logits, overlap)?;
    for (output, request) in outputs.iter_mut().zip(requests) {
        if let Some(Err(finish)) = request.mask {
            *output = RowOutput::Failed(finish.clone());
        }
    }
    Ok(outputs)
}

/// Fetches what it takes to score `tokens`, one for each row, with `k` alternatives.
pub fn fetch_for_scoring<'a>(
    model: &'a mut dyn Model,
    rows: &[usize],
    tokens: &[u32],
    k: usize,
) -> Result<Vec<RowOutput<'a>>> {
    if !model.has_sampler() {
        return Ok(model.logits(rows)?.into_iter().map(RowOutput::Logits).collect());
    }
    let input = |row| SamplerInput {
        row,
        mode: SamplingMode::Forced(tokens[row]),
        alternatives: Some(alternatives_on_device(k)),
    };
    let batch = SamplerBatch { inputs: (0..rows.len()).map(input).collect(), ..Default::default() };
    on_device(model, rows, &batch, &vec![k > SamplerInput::MAX_ALTERNATIVES; rows.len()], |_| Ok(()))
}

/// Samples on the device. `needs_logits` says for each input whether the host needs its logits too.
fn on_device<'a>(
    model: &'a mut dyn Model,
    rows: &[usize],
    batch: &SamplerBatch,
    needs_logits: &[bool],
    overlap: impl FnOnce(&mut dyn Model) -> Result<()>,
) -> Result<Vec<RowOutput<'a>>> {
    model.start_sampling(rows, batch)?;
    let inputs = || batch.inputs.iter().zip(needs_logits);
    let mut wanted = Vec::from_iter(inputs().filter(|(_, needs)| **needs).map(|(input, _)| input.row));
    wanted.sort_unstable();
    wanted.dedup();
    if wanted.is_empty() {
        overlap(model)?;
    }
    let sampled = model.finish_sampling()?;
    let logits = model.sampled_logits(&wanted)?;
    let logits_of = |(input, wants): (&SamplerInput, &bool)| {
        wanted.binary_search(&input.row).ok().filter(|_| *wants).map(|at| logits[at])
    };
    Ok(sampled
        .into_iter()
        .zip(inputs())
        .map(|(sampled, input)| RowOutput::Sampled(sampled, logits_of(input)))
        .collect())
}

impl RowOutput<'_> {
    /// The scores of a token that is already known. They equal the raw scores that sampling it would have given.
    pub fn score(&self, isa: Isa, mode: LogprobsMode, token: u32, k: usize) -> Result<Scores, String> {
        let (sampled, logits) = match self {
            Self::Logits(logits) => return super::score(isa, mode, logits, token, k),
            Self::Sampled(sampled, logits) => (sampled.as_ref().map_err(|_| NOT_FINITE)?, logits),
            Self::Failed(_) => unreachable!("a token was drawn or given"),
        };
        let TokenScores { logit, better, log_normalizer, best } =
            sampled.scores.as_ref().expect("scores were asked for");
        let shift = if mode.normalizes() { *log_normalizer } else { 0.0 };
        Ok(match logits {
            Some(logits) => Distribution::new(isa, logits)?.scores_less(shift, token, k),
            None => distribution::report((token, *logit), *better, best, k, shift),
        })
    }
}

impl SamplingContext<'_> {
    /// As [`Self::choose`], but takes the device's token where the device could sample it.
    pub fn choose_from(
        &self,
        row_output: &RowOutput,
        constraint: &mut Option<Box<dyn Constraint>>,
    ) -> Result<Token, Finish> {
        let id = match row_output {
            RowOutput::Logits(logits) => return self.choose(logits, constraint),
            RowOutput::Sampled(_, Some(logits)) if !self.mode.is_raw() => return self.choose(logits, constraint),
            RowOutput::Failed(finish) => return Err(finish.clone()),
            RowOutput::Sampled(Ok(sampled), _) => sampled.token,
            RowOutput::Sampled(Err(SamplerError::NotFinite), _) => return Err(Finish::Error(NOT_FINITE.into())),
            RowOutput::Sampled(Err(SamplerError::NoneAllowed), _) => {
                return Err(Finish::Unsatisfiable(NONE_ALLOWED.into()));
            }
        };
        if let Some(constraint) = constraint {
            guarded(|| constraint.accept(id)).map_err(Finish::Error)?.map_err(Finish::Unsatisfiable)?;
        }
        let scores = self.logprobs.map(|k| row_output.score(self.isa, self.mode, id, k));
        Ok(Token { id, scores: scores.transpose().map_err(Finish::Error)? })
    }
}
