//! Samplers, and `/asample`.

use std::sync::Arc;
use std::time::Instant;

use axum::http::StatusCode;
use schemars::JsonSchema;
use serde::Deserialize;
use serde_json::{Value, json};
use tokenmill_engine::SamplingParams;
use tokenmill_service::error::{ApiError, ApiResult, OUT_OF_MEMORY, blame, require};
use tokenmill_service::{
    AdapterSource, Envelope, Generation, Job, NamedAdapter, Output, RequestContext, Sampling, Strings, entries_of,
    random_hex,
};
use tokenmill_tinker::Tinker;
use tokenmill_tinker::batch::ModelInput;
use tokenmill_tinker::outcome::{Outcome, Sampled};
use tokenmill_tinker::quota::QuotaClass;
use tokenmill_tinker::snapshots::Sampler;

use crate::api::Call;

/// The base model, or a checkpoint on it.
#[derive(Deserialize, JsonSchema)]
pub struct Source {
    base_model: Option<String>,
    model_path: Option<String>,
}

#[derive(Deserialize, JsonSchema)]
pub struct CreateSampler {
    session_id: String,
    sampling_session_seq_id: u64,
}

#[derive(Deserialize, JsonSchema)]
pub struct SampleId {
    /// Without it, `base_model` or `model_path` names the weights.
    sampling_session_id: Option<String>,
    seq_id: Option<u64>,
    num_samples: Option<usize>,
}

#[derive(Deserialize, JsonSchema)]
pub struct Sample {
    prompt: ModelInput,
    sampling_params: Params,
    #[serde(default)]
    prompt_logprobs: bool,
    /// Scores only this many of the prompt's last tokens.
    prompt_logprobs_last_n: Option<usize>,
    #[serde(default)]
    topk_prompt_logprobs: usize,
    #[serde(default)]
    topk_sample_logprobs: usize,
}

#[derive(Deserialize, JsonSchema)]
struct Params {
    max_tokens: Option<i64>,
    seed: Option<i64>,
    temperature: Option<f32>,
    top_k: Option<i64>,
    top_p: Option<f32>,
    /// An empty list also ignores the end of the sequence.
    stop: Option<Stop>,
}

#[derive(Deserialize, JsonSchema)]
#[serde(untagged, expecting = "expected a string, a list of strings or a list of token ids")]
enum Stop {
    Tokens(Vec<u32>),
    Text(Strings),
}

impl Source {
    fn open(self, tinker: &Tinker) -> ApiResult<Sampler> {
        tinker.check_base_model(self.base_model.as_deref())?;
        let load = |path: &String| {
            let folder = tinker.find_checkpoint(path, self.base_model.is_some())?;
            tinker.snapshots.add(tinker.engine(), || tokenmill_train::read_weights(tinker.engine(), &folder))
        };
        let snapshot = self.model_path.as_ref().map(load).transpose().map_err(blame("model_path"))?;
        Ok(Sampler { snapshot, checkpoint: self.model_path })
    }
}

pub fn create_sampler(call: Call) -> ApiResult<Value> {
    let CreateSampler { session_id, sampling_session_seq_id: number } = call.read()?;
    let session = call.tinker().sessions.owner_of(&session_id)?;
    let id = session.sampler_id(number);
    if session.sampler(&id).is_err() {
        session.quota.check(QuotaClass::Sample)?;
        session.add_sampler(&id, call.read::<Source>()?.open(call.tinker())?);
    }
    Ok(json!({"type": "create_sampling_session", "sampling_session_id": id}))
}

pub fn sample(call: Call) -> ApiResult<Value> {
    let tinker = call.tinker();
    let SampleId { sampling_session_id, seq_id, num_samples } = call.read()?;
    let sessions = &tinker.sessions;
    let count = num_samples.unwrap_or(1);
    let most = tinker.service.limits().max_samples;
    require((1..=most).contains(&count), "num_samples", format!("num_samples must be from 1 to {most}, got {count}."))?;
    let owner = sampling_session_id.clone().map_or_else(|| sessions.shared(), Ok)?;
    let session = sessions.owner_of(&owner)?;
    let sampler = sampling_session_id.map_or_else(|| call.read::<Source>()?.open(tinker), |id| session.sampler(&id))?;
    let id = format!(
        "{owner}:{}",
        seq_id.filter(|_| owner != session.id).map_or_else(random_hex, |number| number.to_string())
    );

    if let Some(promise) = session.futures.open(&id, QuotaClass::Sample)? {
        match start(&call, &sampler, &id, count) {
            // On 429 the SDK waits, and sends the same number again. What memory cannot hold may never fit.
            Err(error) if error.code == StatusCode::SERVICE_UNAVAILABLE && error.kind != OUT_OF_MEMORY => {
                session.futures.cancel(&id);
                return Err(ApiError { code: StatusCode::TOO_MANY_REQUESTS.as_u16(), ..error });
            }
            Err(error) => promise.resolve(error.into()),
            Ok(rollout) => drop(tokio::spawn(async move {
                tokio::select! {
                    sampled = rollout.finish() => promise.resolve(sampled.map_or_else(Outcome::from, Outcome::Sampled)),
                    () = promise.abandoned() => {}
                }
            })),
        }
    }
    Ok(
        json!({"request_id": id, "sample_sequence_ids": (0..count).map(|index| format!("{id}:{index}")).collect::<Value>()}),
    )
}

struct Rollout {
    generation: Generation,
    count: usize,
    scored_tail: usize,
    /// All but what the generation gives.
    result: Sampled,
}

fn start(call: &Call, sampler: &Sampler, id: &str, count: usize) -> ApiResult<Rollout> {
    let tinker = call.tinker();
    let service = &call.service;
    let is_set = |field: &&str| ![json!(null), json!(0), json!(false)].contains(&call.body[field]);
    if let Some(field) =
        ["target_prompt_logprobs", "prompt_alt_tokens_k", "record_stability_info"].into_iter().find(is_set)
    {
        return Err(ApiError::unsupported(field));
    }
    let request: Sample = call.read()?;
    let Params { max_tokens, seed, temperature, top_k, top_p, stop } = request.sampling_params;
    // Greedy samples are all the same.
    let n = Some(if temperature == Some(0.0) { 1 } else { count });
    let skip_special_tokens = Some(false);
    let mut sampling =
        Sampling { n, max_tokens, seed, temperature, top_k, top_p, skip_special_tokens, ..Default::default() };
    match stop {
        Some(Stop::Tokens(ids)) => (sampling.ignore_eos, sampling.stop_token_ids) = (ids.is_empty(), ids),
        Some(Stop::Text(strings)) => sampling.stop = Some(strings),
        None => {}
    }
    // A trainer needs the policy itself, and not the model card's advice on sampling.
    let defaults = SamplingParams { max_tokens: usize::MAX, ..Default::default() };
    let mut job = Job::new(service, vec![request.prompt.tokens().map_err(blame("prompt"))?], &sampling, defaults)?;
    let wants_prompt_logprobs = request.prompt_logprobs || request.topk_prompt_logprobs > 0;
    job.params.logprobs = Some(request.topk_sample_logprobs);
    job.params.prompt_logprobs = wants_prompt_logprobs.then_some(request.topk_prompt_logprobs);

    let adapter = sampler.snapshot.as_ref().map(|snapshot| tinker.snapshots.adapter(tinker.engine(), snapshot));
    let adapter =
        adapter.transpose().map_err(|error| ApiError::internal(format!("Cannot load the sampler: {error:#}")))?;
    let envelope = Envelope { request_id: Some(id.to_owned()), ..Default::default() };
    let name = sampler.checkpoint.as_deref().or(call.body["sampling_session_id"].as_str()).unwrap_or_default();
    let source = AdapterSource { name: name.to_owned(), path: name.into(), base_model_name: None };
    let adapter = adapter.map(|adapter| Arc::new(NamedAdapter { source, adapter }));
    let context = RequestContext {
        adapter,
        reply_limit: call.reply_limit,
        ..RequestContext::new(service, "", envelope, Instant::now())?
    };
    Ok(Rollout {
        generation: job.start_for_client(service, context, 1)?,
        count,
        scored_tail: request.prompt_logprobs_last_n.unwrap_or(usize::MAX),
        result: Sampled {
            wants_prompt_logprobs,
            prompt_alternatives: request.topk_prompt_logprobs,
            sample_alternatives: request.topk_sample_logprobs,
            ..Sampled::default()
        },
    })
}

impl Rollout {
    async fn finish(mut self) -> ApiResult<Sampled> {
        let sequence = |output: Output| match output.finish {
            Some("abort") => Err(ApiError::unavailable("The server aborted the request.")),
            finish => Ok((output.tokens, finish == Some("length"))),
        };
        let mut sequences: Vec<_> =
            self.generation.collect().await?.into_iter().map(sequence).collect::<Result<_, _>>()?;
        let copied: usize = sequences[0].0.iter().map(entries_of).sum();
        self.generation.reply_limit.check("num_samples", copied * (self.count + 1 - sequences.len()))?;
        sequences.resize(self.count, sequences[0].clone());
        let report = Arc::unwrap_or_clone(std::mem::take(&mut self.generation.prompts[0].report));
        let prompt = report.scores.map_or_else(Vec::new, |scores| {
            let hidden = scores.len().saturating_sub(self.scored_tail);
            std::iter::repeat_n(None, 1 + hidden).chain(scores.into_iter().skip(hidden).map(Some)).collect()
        });
        Ok(Sampled { sequences, prompt, cached_tokens: report.cached_tokens, ..self.result })
    }
}
