//! What the chat and completion routes share: usage, and the frame around their choices.

use std::ops::Range;

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::json;
use tokenmill_service::error::{ApiError, ApiResult};
use tokenmill_service::{Generation, KvTransfer, Output, RequestContext, experts_as_npy};

use super::call::Call;
use super::events::Events;
use super::logprobs::Speller;

/// What to report besides the text.
#[derive(Default, Deserialize, JsonSchema)]
#[serde(default)]
pub struct Reporting {
    stream_options: StreamOptions,
    return_token_ids: bool,
    /// Gives a stream a chunk with `prompt_progress` after each step of a long prefill, as llama.cpp does.
    return_progress: bool,
    /// Says in each choice which version of the weights sampled which of its tokens.
    return_weight_versions: bool,
    /// Writes the tokens beside logprobs as `token_id:N`.
    return_tokens_as_token_ids: Option<bool>,
}

#[derive(Default, PartialEq, Deserialize, JsonSchema)]
#[serde(default)]
struct StreamOptions {
    include_usage: bool,
    /// With `include_usage`, adds the choice's usage so far to every chunk.
    continuous_usage_stats: bool,
}

#[derive(Serialize, JsonSchema)]
pub struct Usage {
    prompt_tokens: usize,
    total_tokens: usize,
    completion_tokens: usize,
    #[serde(skip_serializing_if = "Option::is_none")]
    prompt_tokens_details: Option<PromptDetails>,
    // Whole responses say null where streams say nothing.
    #[serde(skip_serializing_if = "Option::is_none")]
    completion_tokens_details: Option<Option<CompletionDetails>>,
}

#[derive(Serialize, JsonSchema)]
struct PromptDetails {
    cached_tokens: usize,
}

#[derive(Serialize, JsonSchema)]
struct CompletionDetails {
    reasoning_tokens: usize,
}

/// With `--enable-per-request-metrics`, for a request with one choice.
#[derive(Serialize, JsonSchema)]
struct Timings {
    time_to_first_token_ms: f64,
    generation_time_ms: f64,
    queue_time_ms: f64,
    mean_itl_ms: Option<f64>,
    tokens_per_second: f64,
}

#[derive(Serialize, JsonSchema)]
pub struct Whole<Choice, Extra> {
    id: String,
    object: &'static str,
    created: i64,
    model: String,
    choices: Vec<Choice>,
    service_tier: (),
    system_fingerprint: Option<String>,
    usage: Usage,
    #[serde(flatten)]
    extra: Extra,
    kv_transfer_params: Option<KvTransfer>,
    ec_transfer_params: (),
    metrics: Option<Timings>,
}

impl<Choice, Extra> Whole<Choice, Extra> {
    /// Adds the choices and the usage of another generation.
    pub fn absorb(&mut self, Self { choices, usage: more, .. }: Self) {
        let usage = &mut self.usage;
        usage.prompt_tokens += more.prompt_tokens;
        usage.completion_tokens += more.completion_tokens;
        usage.total_tokens += more.total_tokens;
        if let (Some(own), Some(more)) = (&mut usage.prompt_tokens_details, more.prompt_tokens_details) {
            own.cached_tokens += more.cached_tokens;
        }
        if let (Some(Some(own)), Some(Some(more))) =
            (&mut usage.completion_tokens_details, more.completion_tokens_details)
        {
            own.reasoning_tokens += more.reasoning_tokens;
        }
        self.choices.extend(choices);
        self.metrics = None;
    }
}

#[derive(Serialize)]
struct Chunk<Choices, Extra> {
    id: String,
    object: &'static str,
    created: i64,
    model: String,
    choices: Choices,
    #[serde(skip_serializing_if = "Option::is_none")]
    usage: Option<Usage>,
    #[serde(skip_serializing_if = "Option::is_none")]
    system_fingerprint: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    metrics: Option<Timings>,
    #[serde(flatten)]
    extra: Extra,
}

#[derive(Serialize, JsonSchema)]
pub struct Nothing {}

/// The output tokens from `start` up to `end` were sampled from this version of the weights.
#[derive(Serialize, JsonSchema)]
pub struct WeightVersion {
    version: String,
    start: usize,
    end: usize,
}

/// Of a choice's last output.
pub fn weight_versions(output: &Output) -> Option<Vec<WeightVersion>> {
    let spans = output.report.as_ref()?.weight_versions.iter();
    Some(
        spans
            .map(|span| WeightVersion { version: span.version.to_string(), start: span.start, end: span.end })
            .collect(),
    )
}

/// Of a choice's last output, as a NumPy file in Base64.
pub fn routed_experts(output: &Output) -> Option<String> {
    Some(STANDARD.encode(experts_as_npy(output.report.as_ref()?.routed_experts.as_ref()?)))
}

pub struct Frame {
    pub speller: Speller,
    pub token_ids: bool,
    pub progress: bool,
    pub weight_versions: bool,
    pub counts_reasoning: bool,
    /// The `object` of whole responses, and of chunks.
    objects: [&'static str; 2],
    final_usage: bool,
    continuous_usage: bool,
}

impl Frame {
    pub fn read(call: &Call, context: &RequestContext, objects: [&'static str; 2]) -> ApiResult<Self> {
        let Reporting {
            stream_options: asked,
            return_token_ids,
            return_progress,
            return_weight_versions,
            return_tokens_as_token_ids,
        } = call.read()?;
        if !context.envelope.stream && asked != StreamOptions::default() {
            return Err(ApiError::malformed("body.stream_options", "these need `stream` to be true"));
        }
        let forced = call.service.options.force_include_usage;
        Ok(Self {
            speller: Speller::new(&call.service, return_tokens_as_token_ids),
            token_ids: return_token_ids,
            progress: return_progress,
            weight_versions: return_weight_versions,
            counts_reasoning: false,
            objects,
            final_usage: forced || asked.include_usage,
            continuous_usage: forced || (asked.include_usage && asked.continuous_usage_stats),
        })
    }

    fn usage_of(&self, generation: &Generation, choices: Range<usize>) -> Usage {
        let prompts =
            &generation.prompts[generation.prompt_index(choices.start)..=generation.prompt_index(choices.end - 1)];
        let choices = &generation.choices[choices];
        let prompt_tokens = prompts.iter().map(|prompt| prompt.ids.len()).sum();
        let completion_tokens = choices.iter().map(|choice| choice.tokens).sum();
        let cached = PromptDetails { cached_tokens: prompts.iter().map(|prompt| prompt.report.cached_tokens).sum() };
        let reasoning =
            CompletionDetails { reasoning_tokens: choices.iter().map(|choice| choice.reasoning_tokens).sum() };
        let shown = |wanted: bool| wanted || !generation.streams;
        let wants_cached = generation.service.options.prompt_tokens_details;
        Usage {
            prompt_tokens,
            total_tokens: prompt_tokens + completion_tokens,
            completion_tokens,
            prompt_tokens_details: wants_cached.then_some(cached),
            completion_tokens_details: shown(self.counts_reasoning)
                .then_some(self.counts_reasoning.then_some(reasoning)),
        }
    }

    pub fn usage(&self, generation: &Generation) -> Usage {
        self.usage_of(generation, 0..generation.choices.len())
    }

    /// For one choice's chunk, if that was asked for.
    pub fn running_usage(&self, generation: &Generation, choice: usize) -> Option<Usage> {
        self.continuous_usage.then(|| self.usage_of(generation, choice..choice + 1))
    }

    /// For a stream's last chunk, if that was asked for.
    pub fn final_usage(&self, generation: &Generation) -> Option<Usage> {
        self.final_usage.then(|| self.usage(generation))
    }

    pub fn whole<C, E>(&self, generation: &Generation, choices: Vec<C>, extra: E) -> Whole<C, E> {
        Whole {
            id: generation.id.clone(),
            object: self.objects[0],
            created: generation.created,
            model: generation.model().to_owned(),
            choices,
            service_tier: (),
            system_fingerprint: generation.service.options.fingerprint.clone(),
            usage: self.usage(generation),
            extra,
            kv_transfer_params: generation.kv_transfer,
            ec_transfer_params: (),
            metrics: Timings::of(generation),
        }
    }

    fn bare_chunk<C, E>(&self, generation: &Generation, choices: C, extra: E, is_last: bool) -> Chunk<C, E> {
        Chunk {
            id: generation.id.clone(),
            object: self.objects[1],
            created: generation.created,
            model: generation.model().to_owned(),
            choices,
            usage: None,
            system_fingerprint: generation.service.options.fingerprint.as_ref().filter(|_| is_last).cloned(),
            metrics: Timings::of(generation).filter(|_| is_last),
            extra,
        }
    }

    /// `index` and `finishes` are those of `choice`.
    pub fn chunk(
        &self,
        generation: &Generation,
        (index, finishes): (usize, bool),
        choice: impl Serialize + Send + 'static,
        extra: impl Serialize + Send + 'static,
        events: &mut Events,
    ) {
        let chunk = self.bare_chunk(generation, [choice], extra, finishes && !self.final_usage);
        events.data(Chunk { usage: self.running_usage(generation, index), ..chunk });
    }

    /// Returns whether the output was only that.
    pub fn report_progress(&self, generation: &Generation, output: &Output, events: &mut Events) -> bool {
        let chunk = |progress| self.bare_chunk(generation, [(); 0], json!({"prompt_progress": progress}), false);
        output.progress.map(|progress| events.data(chunk(progress))).is_some()
    }

    pub fn end(&self, generation: &Generation, events: &mut Events) {
        if let Some(usage) = self.final_usage(generation) {
            events.data(Chunk { usage: Some(usage), ..self.bare_chunk(generation, [(); 0], Nothing {}, true) });
        }
        events.done();
    }
}

impl Timings {
    fn of(generation: &Generation) -> Option<Self> {
        let ([choice], true) = (&generation.choices[..], generation.service.options.per_request_metrics) else {
            return None;
        };
        let started = generation.prompts[0].started?;
        let (first, last) = choice.times?;
        let millis = |time: std::time::Duration| time.as_secs_f64() * 1e3;
        Some(Self {
            time_to_first_token_ms: millis(first - started),
            generation_time_ms: millis(last - first),
            queue_time_ms: millis(started - generation.arrival),
            mean_itl_ms: (choice.tokens > 1).then(|| millis(last - first) / (choice.tokens - 1) as f64),
            tokens_per_second: choice.tokens as f64 / (last - started).as_secs_f64(),
        })
    }
}
