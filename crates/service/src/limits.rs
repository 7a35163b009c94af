//! How much one request may ask for. Each lies well above what clients send, and the manual lists them.
//!
//! A small request can ask for much, since its parts multiply. So products have limits of their own.

use tokenmill_engine::Limits;

use crate::error::{ApiError, ApiResult};

#[derive(Clone, Copy)]
pub struct Limit {
    pub most: usize,
    /// The refusal, around the number.
    words: [&'static str; 2],
}

impl Limit {
    const fn new(subject: &'static str, most: usize, unit: &'static str) -> Self {
        Self { most, words: [subject, unit] }
    }

    pub fn check(&self, param: &str, count: usize) -> ApiResult<()> {
        let Self { most, words: [subject, unit] } = self;
        if count <= *most {
            return Ok(());
        }
        Err(ApiError::invalid(param, format!("{subject} may have at most {most} {unit}, got {count}.")))
    }
}

/// For what is held in memory all at once: a reply that is no stream, or the scores of a request's prompts.
#[derive(Clone, Copy, Default)]
pub enum ReplyBound {
    /// The caller is in this process.
    #[default]
    None,
    Usual,
    Given(usize),
}

impl ReplyBound {
    pub fn limit(self, model: &Limits) -> Limit {
        let most = match self {
            Self::None => usize::MAX,
            Self::Usual => model.max_logprobs.min(model.vocab_size).saturating_mul(4096).max(1 << 24),
            Self::Given(most) => most,
        };
        Limit::new("A reply", most, "tokens and logprobs that are not streamed (see --max-reply-tokens)")
    }
}

pub const PROMPTS: Limit = Limit::new("A request", 1024, "prompts");
pub const INPUTS: Limit = Limit::new("A request", 16_384, "inputs");
pub const CHOICES: Limit = Limit::new("A request", Limits::WIDEST.max_samples, "choices over all of its prompts");
/// Each choice has a copy of its prompt.
pub const CHOICE_TOKENS: Limit = Limit::new("A request", 1 << 26, "prompt tokens, counted once for each choice");
/// Each prompt has a copy of the lists.
pub const LISTED_IDS: Limit = Limit::new(
    "A request",
    1 << 25,
    "ids in logit_bias, allowed_token_ids, stop_token_ids and bad_words, counted once for each prompt",
);

pub const IMAGE_TOKENS: Limit = Limit::new("A prompt with images", 1 << 24, "tokens");

/// Stop strings are matched on the engine's thread.
pub const STOP_STRINGS: Limit = Limit::new("stop", 64, "strings");
pub const STOP_BYTES: Limit = Limit::new("A stop string", 1024, "bytes");
pub const BAD_WORDS: Limit = Limit::new("bad_words", 1024, "entries");
pub const BAD_WORD_BYTES: Limit = Limit::new("Each of bad_words", 1024, "bytes");
pub const ID_BYTES: Limit = Limit::new("A request_id or a cache_salt", 1024, "bytes");

pub const REPEATED_BYTES: Limit = Limit::new("A reply", 1 << 28, "bytes that repeat or spell out the request");
