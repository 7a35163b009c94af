use crate::{Limits, Refusal};

/// Lower temperatures are raised to this, as in vLLM.
pub(crate) const MIN_TEMPERATURE: f32 = 0.01;

/// What the reported values are.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub enum LogprobsMode {
    /// The model's own distribution, before any mask, bias, penalty or temperature.
    #[default]
    RawLogprobs,
    RawLogits,
    /// The distribution that the token was drawn from.
    ProcessedLogprobs,
    ProcessedLogits,
}

#[derive(Clone, Debug, PartialEq)]
pub struct SamplingParams {
    pub n: usize,
    /// Zero is greedy.
    pub temperature: f32,
    /// Zero keeps all.
    pub top_k: usize,
    pub top_p: f32,
    pub min_p: f32,
    pub presence_penalty: f32,
    pub frequency_penalty: f32,
    pub repetition_penalty: f32,
    pub seed: Option<i64>,
    /// Cut to what the context leaves. Zero only scores the prompt.
    pub max_tokens: usize,
    pub min_tokens: usize,
    pub stop_token_ids: Vec<u32>,
    pub ignore_eos: bool,
    /// How many alternatives to report beside each token.
    pub logprobs: Option<usize>,
    pub prompt_logprobs: Option<usize>,
    /// Reports each token's routed experts, from this position of the prompt on.
    pub routed_experts: Option<usize>,
    pub logit_bias: Vec<(u32, f32)>,
    pub allowed_token_ids: Option<Vec<u32>>,
    /// Token sequences that the output never completes.
    pub bad_sequences: Vec<Vec<u32>>,
}

impl Default for SamplingParams {
    fn default() -> Self {
        Self {
            n: 1,
            temperature: 1.0,
            top_k: 0,
            top_p: 1.0,
            min_p: 0.0,
            presence_penalty: 0.0,
            frequency_penalty: 0.0,
            repetition_penalty: 1.0,
            seed: None,
            max_tokens: 16,
            min_tokens: 0,
            stop_token_ids: Vec::new(),
            ignore_eos: false,
            logprobs: None,
            prompt_logprobs: None,
            routed_experts: None,
            logit_bias: Vec::new(),
            allowed_token_ids: None,
            bad_sequences: Vec::new(),
        }
    }
}

impl SamplingParams {
    pub fn check(&self, limits: &Limits) -> Result<(), Refusal> {
        fn require(valid: bool, param: &'static str, rule: &str, value: impl std::fmt::Debug) -> Result<(), Refusal> {
            if valid { Ok(()) } else { Err(Refusal::invalid(param, format!("{param} must be {rule}, got {value:?}."))) }
        }
        let Self { n, temperature, top_p, min_p, repetition_penalty: repetition, min_tokens, .. } = *self;
        require((1..=limits.max_samples).contains(&n), "n", &format!("from 1 to {}", limits.max_samples), n)?;
        require(temperature >= 0.0, "temperature", "non-negative", temperature)?;
        require(temperature <= 2.0, "temperature", "in [0, 2]", temperature)?;
        require(n == 1 || temperature > 0.0, "n", "1 when using greedy sampling", n)?;
        require(top_p > 0.0 && top_p <= 1.0, "top_p", "in (0, 1]", top_p)?;
        require((0.0..=1.0).contains(&min_p), "min_p", "in [0, 1]", min_p)?;
        for (param, value) in
            [("presence_penalty", self.presence_penalty), ("frequency_penalty", self.frequency_penalty)]
        {
            require((-2.0..=2.0).contains(&value), param, "in [-2, 2]", value)?;
        }
        require(repetition > 0.0 && repetition.is_finite(), "repetition_penalty", "finite and above zero", repetition)?;
        require(
            min_tokens <= self.max_tokens,
            "min_tokens",
            &format!("at most max_tokens={}", self.max_tokens),
            min_tokens,
        )?;
        for (param, count) in [("logprobs", self.logprobs), ("prompt_logprobs", self.prompt_logprobs)] {
            let count = count.unwrap_or(0);
            let rule = format!("at most {} (see --max-logprobs)", limits.max_logprobs);
            require(count <= limits.max_logprobs, param, &rule, count)?;
        }
        for &(_, bias) in &self.logit_bias {
            require(bias.is_finite(), "logit_bias", "finite", bias)?;
        }
        let allowed = self.allowed_token_ids.as_deref();
        require(allowed != Some(&[]), "allowed_token_ids", "non-empty", [0; 0])?;
        require(self.bad_sequences.iter().all(|tokens| !tokens.is_empty()), "bad_words", "non-empty", "")?;
        limits.check_ids(Some("allowed_token_ids"), allowed.unwrap_or_default().iter().copied())?;
        limits.check_ids(Some("stop_token_ids"), self.stop_token_ids.iter().copied())?;
        limits.check_ids(Some("logit_bias"), self.logit_bias.iter().map(|bias| bias.0))?;
        limits.check_ids(Some("bad_words"), self.bad_sequences.iter().flatten().copied())
    }
}
