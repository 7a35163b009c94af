//! The sampling fields that all dialects share.

use std::collections::BTreeMap;

use schemars::JsonSchema;
use serde::Deserialize;
use tokenmill_engine::SamplingParams;
use tokenmill_text::TextOptions;

use super::Service;
use crate::error::{ApiError, ApiResult, blame, require};
use crate::limits::{BAD_WORD_BYTES, BAD_WORDS, STOP_BYTES, STOP_STRINGS};

#[derive(Clone, Default, Deserialize, JsonSchema)]
#[serde(default)]
pub struct Sampling {
    /// Samples for each prompt.
    pub n: Option<usize>,
    /// From 0, which is greedy, to 2.
    pub temperature: Option<f32>,
    pub top_p: Option<f32>,
    /// 0 and -1 keep every token.
    pub top_k: Option<i64>,
    pub min_p: Option<f32>,
    pub presence_penalty: Option<f32>,
    pub frequency_penalty: Option<f32>,
    pub repetition_penalty: Option<f32>,
    /// The same seed gives the same output. -1 is no seed.
    pub seed: Option<i64>,
    /// Cut to what the context leaves. 0 only scores the prompt.
    pub max_tokens: Option<i64>,
    pub min_tokens: usize,
    pub stop: Option<Strings>,
    pub stop_token_ids: Vec<u32>,
    pub include_stop_str_in_output: bool,
    pub ignore_eos: bool,
    pub skip_special_tokens: Option<bool>,
    /// Puts a space between two special tokens, if those are not skipped.
    pub spaces_between_special_tokens: bool,
    /// False leaves the text empty, for a client that reads only ids.
    pub detokenize: Option<bool>,
    /// From token id to a bias, which is clamped to ±100.
    pub logit_bias: BTreeMap<String, f32>,
    pub allowed_token_ids: Option<Vec<u32>>,
    pub bad_words: Vec<String>,
    /// Alternatives to report beside each prompt token. -1 is all.
    pub prompt_logprobs: Option<i64>,
    /// With `--enable-return-routed-experts`, leaves out those of so many of the prompt's first tokens.
    pub routed_experts_prompt_start: usize,
    /// Keeps this many tokens of the prompt. -1 is as many as fit beside the output.
    pub truncate_prompt_tokens: Option<i64>,
    pub truncation_side: TruncationSide,
}

#[derive(Clone, Deserialize, JsonSchema)]
#[serde(untagged, expecting = "expected a string or a list of strings")]
pub enum Strings {
    One(String),
    Many(Vec<String>),
}

/// The end of the prompt that is cut off.
#[derive(Clone, Copy, Default, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum TruncationSide {
    #[default]
    Left,
    Right,
}

impl Sampling {
    pub fn params(&self, service: &Service, defaults: SamplingParams) -> ApiResult<SamplingParams> {
        let top_k = self.top_k.unwrap_or(defaults.top_k as i64);
        require(top_k >= -1, "top_k", format!("top_k must be 0 (disable), or at least 1, got {top_k}."))?;
        let bias = |(key, bias): (&String, &f32)| match key.trim().parse() {
            Ok(id) => Ok((id, bias.clamp(-100.0, 100.0))),
            Err(_) => {
                Err(ApiError::invalid("logit_bias", format!("The keys of logit_bias are token ids, got {key:?}.")))
            }
        };
        Ok(SamplingParams {
            n: self.n.unwrap_or(1),
            temperature: self.temperature.unwrap_or(defaults.temperature),
            top_k: top_k.max(0) as usize,
            top_p: self.top_p.unwrap_or(defaults.top_p),
            min_p: self.min_p.unwrap_or(defaults.min_p),
            presence_penalty: self.presence_penalty.unwrap_or(defaults.presence_penalty),
            frequency_penalty: self.frequency_penalty.unwrap_or(defaults.frequency_penalty),
            repetition_penalty: self.repetition_penalty.unwrap_or(defaults.repetition_penalty),
            seed: self.seed.filter(|&seed| seed != -1),
            max_tokens: self.output_limit(service, defaults.max_tokens)?,
            min_tokens: self.min_tokens,
            stop_token_ids: self.stop_token_ids.clone(),
            ignore_eos: self.ignore_eos,
            logprobs: None,
            prompt_logprobs: service.alternatives("prompt_logprobs", self.prompt_logprobs)?,
            routed_experts: service.options.returns_routed_experts.then_some(self.routed_experts_prompt_start),
            logit_bias: self.logit_bias.iter().map(bias).collect::<Result<_, _>>()?,
            allowed_token_ids: self.allowed_token_ids.clone(),
            bad_sequences: self.bad_sequences(service)?,
        })
    }

    fn output_limit(&self, service: &Service, default: usize) -> ApiResult<usize> {
        let context = service.limits().max_model_len;
        let asked = self.max_tokens.unwrap_or(default.min(context) as i64);
        require(asked >= 0, "max_tokens", format!("max_tokens must be at least 0, got {asked}."))?;
        require(
            asked as usize <= context,
            "max_tokens",
            format!(
                "max_tokens={asked} cannot be greater than max_model_len={context}. Please request fewer output tokens."
            ),
        )?;
        Ok((asked as usize).min(service.options.sampling.output_cap.unwrap_or(usize::MAX)))
    }

    /// Each word as it starts a text, and as it follows a space, after the tokens that the model suppresses.
    fn bad_sequences(&self, service: &Service) -> ApiResult<Vec<Vec<u32>>> {
        BAD_WORDS.check("bad_words", self.bad_words.len())?;
        let mut sequences = service.options.sampling.params().bad_sequences;
        for word in &self.bad_words {
            require(!word.trim().is_empty(), "bad_words", "bad_words cannot contain an empty string.")?;
            BAD_WORD_BYTES.check("bad_words", word.len())?;
            let tokenizer = &service.text("bad_words")?.tokenizer;
            let encode = |prefix| tokenizer.encode(&format!("{prefix}{}", word.trim_start()), false);
            let bare = encode("").map_err(blame("bad_words"))?;
            let spaced = encode(" ").map_err(blame("bad_words"))?;
            if spaced.first() != bare.first() {
                sequences.push(spaced);
            }
            sequences.push(bare);
        }
        Ok(sequences)
    }

    pub fn text_options(&self, service: &Service) -> ApiResult<TextOptions> {
        let stop = match self.stop.clone() {
            None => Vec::new(),
            Some(Strings::One(stop)) => vec![stop],
            Some(Strings::Many(stops)) => stops,
        };
        require(stop.iter().all(|stop| !stop.is_empty()), "stop", "stop cannot contain an empty string.")?;
        STOP_STRINGS.check("stop", stop.len())?;
        stop.iter().try_for_each(|stop| STOP_BYTES.check("stop", stop.len()))?;
        if !stop.is_empty() {
            service.text("stop")?;
        }
        let skip_text = self.detokenize == Some(false);
        require(!skip_text || stop.is_empty(), "stop", "stop needs detokenize to be true.")?;
        Ok(TextOptions {
            skip_text,
            space_special_tokens: self.spaces_between_special_tokens,
            stop,
            include_stop: self.include_stop_str_in_output,
            min_tokens: self.min_tokens,
            skip_special_tokens: self
                .skip_special_tokens
                .or(service.options.sampling.skip_special_tokens)
                .unwrap_or(true),
            markers: Vec::new(),
        })
    }

    /// A prompt's ids, truncated if that was asked for.
    pub fn encode(&self, service: &Service, prompt: &str, add_special_tokens: bool) -> ApiResult<Vec<u32>> {
        self.refuse_long_text(service, prompt.len())?;
        let tokenizer = &service.text("prompt")?.tokenizer;
        self.truncate(service, tokenizer.encode(prompt, add_special_tokens).map_err(blame("prompt"))?)
    }

    /// Fails if a text of so many bytes cannot fit, and so is not worth tokenising.
    pub(super) fn refuse_long_text(&self, service: &Service, bytes: usize) -> ApiResult<()> {
        let limits = service.limits();
        let fewest = service.text("prompt")?.tokenizer.fewest_tokens(bytes);
        if fewest > limits.max_model_len && self.truncate_prompt_tokens.is_none() {
            let refusal = limits.prompt_too_long("input_text", format!("at least {fewest}"));
            return Err(ApiError { prompt_tokens: Some(fewest), ..refusal.into() });
        }
        Ok(())
    }

    /// The longest prompt that leaves the output its `max_tokens`, up to half of the context, or else a quarter.
    pub fn prompt_budget(&self, service: &Service) -> usize {
        let context = service.limits().max_model_len;
        let asked = self.max_tokens.and_then(|asked| usize::try_from(asked).ok());
        let output = asked.map_or(context.div_ceil(4), |asked| asked.min(context / 2)).max(self.min_tokens);
        context.saturating_sub(output.min(service.options.sampling.output_cap.unwrap_or(usize::MAX))).max(1)
    }

    pub fn truncate(&self, service: &Service, mut prompt: Vec<u32>) -> ApiResult<Vec<u32>> {
        let keep = match self.truncate_prompt_tokens {
            None => return Ok(prompt),
            Some(-1) => self.prompt_budget(service),
            Some(keep) => service.tokens_to_keep(keep)?,
        };
        match self.truncation_side {
            TruncationSide::Left => drop(prompt.drain(..prompt.len().saturating_sub(keep))),
            TruncationSide::Right => prompt.truncate(keep),
        }
        prompt.shrink_to_fit();
        Ok(prompt)
    }
}

impl Service {
    /// A `truncate_prompt_tokens` other than -1.
    pub(super) fn tokens_to_keep(&self, keep: i64) -> ApiResult<usize> {
        let context = self.limits().max_model_len;
        let message = format!("truncate_prompt_tokens must be -1 or from 1 to {context}, got {keep}.");
        require((1..=context as i64).contains(&keep), "truncate_prompt_tokens", message)?;
        Ok(keep as usize)
    }

    /// A number of logprobs, in which -1 is the whole vocabulary.
    pub fn alternatives(&self, param: &str, count: Option<i64>) -> ApiResult<Option<usize>> {
        let Some(count) = count else { return Ok(None) };
        require(count >= -1, param, format!("{param} must be non-negative or -1, got {count}."))?;
        Ok(Some(usize::try_from(count).unwrap_or(self.limits().vocab_size)))
    }
}
