//! Sampling and scoring tokens on the device that has their logits.

use serde::{Deserialize, Serialize};

/// In a step, the token `PENDING_TOKEN + i` stands for the token sampled for input `i` of the last [`Sampler::start`].
pub const PENDING_TOKEN: u32 = 1 << 31;

/// Its results are batch invariant, as those of every operation are.
pub trait Sampler<Rows> {
    /// Returns without waiting.
    fn start(&mut self, logits: &Rows, batch: &SamplerBatch);
    /// Waits for the tokens, but not for the work that was begun after them.
    fn finish(&mut self) -> Vec<Result<SampledToken, SamplerError>>;
}

/// The tokens to draw or score from some rows of logits.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct SamplerBatch {
    pub inputs: Vec<SamplerInput>,
    /// No two are for the same row.
    pub penalties: Vec<RepetitionPenalty>,
    /// No two are for the same logit, and each takes the place of its token's repetition penalty.
    pub edits: Vec<LogitEdit>,
    /// No two are for the same row.
    pub masks: Vec<TokenMask>,
}

impl SamplerBatch {
    pub fn changes_logits(&self) -> bool {
        !(self.penalties.is_empty() && self.edits.is_empty() && self.masks.is_empty())
    }
}

/// A bit for each token, lowest first. Tokens past the end are not in it.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct TokenSet(pub Vec<u32>);

impl TokenSet {
    pub fn contains(&self, token: u32) -> bool {
        self.0.get(token as usize / 32).is_some_and(|word| word >> (token % 32) & 1 == 1)
    }

    pub fn tokens(&self) -> impl Iterator<Item = u32> {
        let words = (0..).step_by(32).zip(&self.0).filter(|(_, word)| **word != 0);
        words.flat_map(|(first, _)| first..first + 32).filter(|&token| self.contains(token))
    }

    /// Exactly as many words as a vocabulary takes.
    pub fn words(&self, vocabulary: usize) -> impl Iterator<Item = u32> {
        self.0.iter().copied().chain(std::iter::repeat(0)).take(vocabulary.div_ceil(32))
    }
}

impl Extend<u32> for TokenSet {
    fn extend<I: IntoIterator<Item = u32>>(&mut self, tokens: I) {
        for token in tokens {
            let at = token as usize / 32;
            if at >= self.0.len() {
                self.0.resize(at + 1, 0);
            }
            self.0[at] |= 1 << (token % 32);
        }
    }
}

impl FromIterator<u32> for TokenSet {
    fn from_iter<I: IntoIterator<Item = u32>>(tokens: I) -> Self {
        let mut set = Self::default();
        set.extend(tokens);
        set
    }
}

/// Limits what is drawn from a row, and not what is reported.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct TokenMask {
    pub row: usize,
    pub allowed: TokenSet,
}

/// As a [`LogitEdit`] with this penalty alone for each of the tokens.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct RepetitionPenalty {
    pub row: usize,
    pub penalty: f32,
    pub seen: TokenSet,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct SamplerInput {
    pub row: usize,
    pub mode: SamplingMode,
    /// How many of the best tokens to report, if the token is to be scored.
    pub alternatives: Option<usize>,
}

impl SamplerInput {
    pub const MAX_ALTERNATIVES: usize = 32;
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub enum SamplingMode {
    Forced(u32),
    /// The lower id wins a tie.
    Greedy,
    Random(RandomParams),
}

/// Tokens that tie with the last one that a limit keeps are kept too.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct RandomParams {
    pub temperature: f32,
    /// Zero for no limit.
    pub top_k: usize,
    pub top_p: f32,
    pub min_p: f32,
    pub noise: u64,
}

/// A change to a logit, which affects what is sampled and not what is reported.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct LogitEdit {
    pub row: usize,
    pub token: u32,
    /// Added first. Minus infinity bans the token.
    pub bias: f32,
    /// Then divides a positive logit, or multiplies a negative one.
    pub penalty: f32,
    /// Taken away last.
    pub discount: f32,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct SampledToken {
    pub token: u32,
    pub scores: Option<TokenScores>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct TokenScores {
    pub logit: f32,
    /// How many tokens have a higher one.
    pub better: usize,
    /// A logprob is a logit less this.
    pub log_normalizer: f64,
    /// With their logits, the best first, and the lower id among equals.
    pub best: Vec<(u32, f32)>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum SamplerError {
    NotFinite,
    NoneAllowed,
}
