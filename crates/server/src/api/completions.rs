//! `/v1/completions`.

use axum::response::Response;
use schemars::JsonSchema;
use serde::de::IgnoredAny;
use serde::{Deserialize, Serialize};
use serde_json::Value;
use tokenmill_service::error::{ApiError, ApiResult, blame, require};
use tokenmill_service::lenient::Lenient;
use tokenmill_service::limits::{PROMPTS, REPEATED_BYTES};
use tokenmill_service::{Generation, Job, Output, Sampling, StopReason, lenient};

use super::call::Call;
use super::events::Events;
use super::logprobs::{CompletionLogprobs, PromptLogprobs};
use super::long;
use super::openai::{Frame, Nothing, WeightVersion, Whole, routed_experts, weight_versions};
use super::reply::{Dialect, Reply};

pub const ID_PREFIX: &str = "cmpl-";

const DEFAULT_MAX_TOKENS: usize = 16;

#[derive(Deserialize, JsonSchema)]
pub struct Completion {
    #[serde(rename = "prompt")]
    #[schemars(with = "Prompts")]
    _prompt: IgnoredAny,
    /// Puts the prompt before the output, in the text and in the logprobs.
    #[serde(default)]
    echo: bool,
    /// Alternatives to report beside each token. -1 is all.
    logprobs: Option<i64>,
    add_special_tokens: Option<bool>,
    /// The text after the completion, for a model with fill-in-the-middle tokens.
    suffix: Option<String>,
}

#[derive(JsonSchema)]
#[serde(untagged)]
enum Prompts {
    Text(String),
    Texts(Vec<String>),
    Ids(Vec<u32>),
    IdLists(Vec<Vec<u32>>),
}

impl Prompts {
    /// By hand, so that an error names the element at fault, and the ids are not copied as JSON values.
    fn read(value: &Value) -> ApiResult<Self> {
        const PLACE: &str = "body.prompt";
        match (value, &value[0]) {
            (Value::Array(_), Value::String(_)) => lenient::read(PLACE, value).map(Self::Texts),
            (Value::Array(_), Value::Array(_)) => lenient::read(PLACE, value).map(Self::IdLists),
            (Value::Array(_), _) => lenient::read(PLACE, value).map(Self::Ids),
            (Value::String(text), _) => Ok(Self::Text(text.clone())),
            _ => {
                let cause = Lenient(value).is_not("a string, a list of token ids, or a list of either").to_string();
                Err(ApiError::malformed(PLACE, format!("{cause:.300}")))
            }
        }
    }
}

pub type CompletionResponse = Whole<CompletionChoice, Nothing>;

#[derive(Serialize, JsonSchema)]
pub struct CompletionChoice {
    /// The prompt's index times `n`, plus the sample's.
    index: usize,
    text: String,
    logprobs: Option<CompletionLogprobs>,
    finish_reason: Option<&'static str>,
    stop_reason: Option<StopReason>,
    token_ids: Option<Vec<u32>>,
    prompt_token_ids: Option<Vec<u32>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    prompt_logprobs: Option<Option<PromptLogprobs>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    routed_experts: Option<Option<String>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    weight_versions: Option<Vec<WeightVersion>>,
}

struct Completions {
    frame: Frame,
    logprobs: bool,
    /// Each prompt's text, if it is echoed.
    echoes: Option<Vec<String>>,
    streams_prompt_logprobs: bool,
    /// For each choice, in characters of its tokens.
    offsets: Vec<usize>,
}

/// A job, and what its reply needs to know of the request.
pub struct Reading {
    pub job: Job,
    echoes: Option<Vec<String>>,
    streams_prompt_logprobs: bool,
}

pub fn read(call: &Call) -> ApiResult<Reading> {
    let service = &call.service;
    let (request, mut sampling): (Completion, Sampling) = (call.read()?, call.read()?);
    sampling.max_tokens.get_or_insert(DEFAULT_MAX_TOKENS.min(service.limits().max_model_len) as i64);
    let (texts, id_lists) = match Prompts::read(&call.body["prompt"])? {
        Prompts::Text(text) => (vec![text], Vec::new()),
        Prompts::Texts(texts) => (texts, Vec::new()),
        Prompts::Ids(ids) => (Vec::new(), vec![ids]),
        Prompts::IdLists(lists) => (Vec::new(), lists),
    };
    PROMPTS.check("prompt", texts.len() + id_lists.len())?;
    let add_special_tokens = request.add_special_tokens.unwrap_or(true);
    let suffix = request.suffix.filter(|suffix| !suffix.is_empty());
    let encoded = texts.iter().map(|text| sampling.encode(service, text, add_special_tokens && suffix.is_none()));
    let mut prompts: Vec<_> =
        encoded.chain(id_lists.into_iter().map(|ids| sampling.truncate(service, ids))).collect::<Result<_, _>>()?;
    if let Some(suffix) = &suffix {
        let is_plain = !request.echo && sampling.truncate_prompt_tokens.is_none();
        require(is_plain, "suffix", "suffix cannot be used with echo or truncate_prompt_tokens.")?;
        let tokenizer = &service.text("suffix")?.tokenizer;
        let suffix = sampling.encode(service, suffix, false)?;
        REPEATED_BYTES.check("suffix", size_of_val(&suffix[..]) * prompts.len())?;
        for prompt in &mut prompts {
            let add_special_tokens = add_special_tokens && !texts.is_empty();
            *prompt = tokenizer.fill_in_the_middle(prompt, &suffix, add_special_tokens).map_err(blame("suffix"))?;
        }
        sampling.stop_token_ids.extend(tokenizer.ends_of_middle());
    }

    let echoes = match request.echo {
        false => None,
        true if !texts.is_empty() && sampling.truncate_prompt_tokens.is_none() => Some(texts),
        true => {
            REPEATED_BYTES.check("echo", prompts.iter().map(|ids| service.spelt_bytes(ids)).sum())?;
            Some(prompts.iter().map(|ids| service.tokenizer().map_or(String::new(), |t| t.decode(ids))).collect())
        }
    };
    let mut job = Job::new(service, prompts, &sampling, service.options.sampling.params())?;
    job.params.logprobs = service.alternatives("logprobs", request.logprobs)?;
    job.params.prompt_logprobs = job.params.prompt_logprobs.or(job.params.logprobs.filter(|_| request.echo));
    job.constrain(service, call.read()?)?;
    Ok(Reading { job, echoes, streams_prompt_logprobs: sampling.prompt_logprobs.is_some() })
}

pub fn start(call: Call) -> ApiResult<Reply> {
    let service = &call.service;
    let context = call.context_taking(ID_PREFIX, &["suffix", "use_beam_search"])?;
    let frame = Frame::read(&call, &context, ["text_completion"; 2])?;
    let Reading { mut job, echoes, streams_prompt_logprobs } = read(&call)?;
    job.search_beams(service, call.read()?)?;
    job.reports_progress = frame.progress;
    let logprobs = job.params.logprobs.is_some();
    // A whole reply repeats what it says of a prompt for each of that prompt's choices.
    let copies = if context.envelope.stream { 1 } else { job.params.n };
    let echoed: usize = echoes.iter().flatten().map(String::len).sum();
    let listed = if frame.token_ids { job.prompts.iter().map(|ids| size_of_val(&ids[..])).sum() } else { 0 };
    let repeated = (echoed + listed).saturating_mul(copies);
    REPEATED_BYTES.check("n", repeated)?;
    // It has an echoed prompt's scores both among the logprobs and by themselves.
    let forms = if echoes.is_some() && logprobs && !context.envelope.stream { 2 } else { 1 };
    let generation = job.start_for_client(service, context, copies.saturating_mul(forms))?;
    // Each echoed token has an id and an offset beside its scores.
    let scored: usize = generation.prompts.iter().filter(|_| echoes.is_some() && logprobs).map(|p| p.ids.len()).sum();
    generation.hold(repeated + scored * copies * size_of::<(u32, usize)>());
    let dialect =
        Completions { frame, logprobs, echoes, streams_prompt_logprobs, offsets: vec![0; generation.choices.len()] };
    Ok(Reply::new(generation, dialect))
}

impl Completions {
    fn choice(&mut self, generation: &Generation, output: Output) -> CompletionChoice {
        let index = output.choice;
        let speller = &self.frame.speller;
        let prompt = generation.prompt_of(index);
        let echo = self.echoes.as_ref().filter(|_| output.is_first).map(|texts| &texts[generation.prompt_index(index)]);
        let text = output.content();
        let routed_experts = (!generation.streams).then(|| routed_experts(&output));
        let weight_versions = weight_versions(&output).filter(|_| self.frame.weight_versions);
        let token_ids = self.frame.token_ids.then(|| output.ids());
        let echoed = echo.map(|_| prompt);
        let logprobs = self.logprobs.then(|| speller.completion(echoed, output.tokens, &mut self.offsets[index]));
        let shows_prompt_logprobs = !generation.streams || (output.is_first && self.streams_prompt_logprobs);
        CompletionChoice {
            index,
            text: echo.cloned().unwrap_or_default() + &text,
            logprobs,
            finish_reason: output.finish,
            token_ids,
            prompt_token_ids: (self.frame.token_ids && output.is_first).then(|| prompt.ids.clone()),
            prompt_logprobs: shows_prompt_logprobs.then(|| speller.prompt(prompt)),
            routed_experts,
            weight_versions,
            stop_reason: output.stop_reason,
        }
    }
}

impl Dialect for Completions {
    fn whole(&mut self, generation: &Generation, outputs: Vec<Output>) -> Response {
        let choices = outputs.into_iter().map(|output| self.choice(generation, output)).collect();
        long::json(self.frame.whole(generation, choices, Nothing {}))
    }

    fn chunk(&mut self, generation: &Generation, output: Output, events: &mut Events) {
        if self.frame.report_progress(generation, &output, events) {
            return;
        }
        let place = (output.choice, output.finish.is_some());
        let choice = self.choice(generation, output);
        self.frame.chunk(generation, place, choice, Nothing {}, events);
    }

    fn end(&mut self, generation: &Generation, events: &mut Events) {
        self.frame.end(generation, events);
    }
}
