//! Embeddings, classes and scores: inputs become a [`PoolingJob`], and that becomes rows of numbers.

mod passages;
mod sink;

use std::sync::Arc;

use schemars::JsonSchema;
use serde::Deserialize;
use tokenmill_engine::{Engine, Finish, Request, SamplingParams, Sink};
use tokenmill_memory::Reservation;
use tokenmill_model::{Passage, Pooling, Purpose, Reducer, cosine};

use self::passages::Fitter;
use self::sink::PoolingSink;
use super::{Executor, RequestContext, Results, Service, Task, TruncationSide};
use crate::blocking::off_thread;
use crate::error::{ApiError, ApiResult, blame, require};
use crate::limits::INPUTS;

pub use passages::Input;

/// The most tokens in a request's pairs.
const MAX_PAIRED_TOKENS: usize = 1 << 24;
/// The most numbers in its results for each token.
const MAX_VALUES: usize = 1 << 26;

#[derive(Clone, Default, Deserialize, JsonSchema)]
#[serde(default)]
pub struct PoolingParams {
    /// Keeps this many tokens of each input, its special ones among them. -1 is as many as fit.
    pub truncate_prompt_tokens: Option<i64>,
    /// `right` by default, which keeps an input's start.
    pub truncation_side: Option<TruncationSide>,
    /// True for text, and false for messages.
    pub add_special_tokens: Option<bool>,
    /// Whether to normalise an embedding, or to make probabilities of a classifier's logits.
    #[serde(alias = "normalize", alias = "activation")]
    pub use_activation: Option<bool>,
    /// Keeps this many of an embedding's values, before it is normalised.
    pub dimensions: Option<usize>,
    /// One of the `prompts` that sentence-transformers saved, to lead each text in place of the default.
    pub prompt_name: Option<String>,
}

#[derive(Clone, Default, Deserialize, JsonSchema)]
#[serde(default)]
pub struct ScoreParams {
    /// Words a pair for a reranker, in place of `--chat-template`. It needs `--trust-request-chat-template`.
    pub chat_template: Option<String>,
    /// For the template.
    pub instruction: Option<String>,
    /// 0 is no limit.
    pub max_tokens_per_query: usize,
    #[serde(alias = "max_tokens_per_document")]
    pub max_tokens_per_doc: usize,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum PoolingTask {
    Embed,
    Classify,
    TokenEmbed,
    TokenClassify,
}

pub struct PoolingJob {
    passages: Vec<Passage>,
    pooling: Pooling,
    dimensions: Option<usize>,
    use_activation: bool,
    /// Each result is the cosine of two passages' embeddings.
    compared: Option<Vec<[usize; 2]>>,
}

/// The result for an input, or for a pair.
#[derive(Clone, Debug, PartialEq)]
pub struct Pooled {
    pub prompt_token_ids: Vec<u32>,
    /// One row, unless there is one for each token.
    pub rows: Vec<Vec<f32>>,
    pub is_per_token: bool,
}

/// Dropping it aborts whatever still runs.
pub struct RunningPooling {
    service: Arc<Service>,
    job: PoolingJob,
    states: Results<Vec<f32>>,
    reserved: Reservation,
}

impl PoolingJob {
    /// Without a `task` it is the model's own.
    pub fn new(
        service: &Service,
        task: Option<PoolingTask>,
        inputs: &[Input],
        params: &PoolingParams,
    ) -> ApiResult<Self> {
        let pooler = service.pooler()?;
        let pooling = match (task, pooler.purpose) {
            (None, _) => pooler.pooling,
            (Some(PoolingTask::Embed), Purpose::Embed) | (Some(PoolingTask::Classify), Purpose::Classify) => {
                pooler.pooling
            }
            (Some(PoolingTask::TokenEmbed), Purpose::Embed) => Pooling::All,
            (Some(PoolingTask::TokenClassify), Purpose::Classify | Purpose::ClassifyTokens) => Pooling::All,
            (_, purpose) => {
                let tasks = match purpose {
                    Purpose::Embed => "`embed` or `token_embed`",
                    Purpose::Classify => "`classify` or `token_classify`",
                    Purpose::ClassifyTokens => "`token_classify`",
                };
                return Err(ApiError::invalid("task", format!("For this model, task must be {tasks}.")));
            }
        };
        INPUTS.check("input", inputs.len())?;
        let fitter = Fitter::new(service, params)?;
        let passages = inputs.iter().map(|input| fitter.single(input, 0)).collect::<ApiResult<_>>()?;
        Self::of(service, passages, pooling, params)
    }

    /// Scores each document against the one query, or against the query of its own index.
    pub fn scores(
        service: &Service,
        sides: [&[Input]; 2],
        params: &PoolingParams,
        score: &ScoreParams,
    ) -> ApiResult<Self> {
        service.require(Task::Score)?;
        let pooler = service.pooler()?;
        let [queries, documents] = sides.map(<[_]>::len);
        let message = format!("Give one query, or one for each document: there are {queries} and {documents}.");
        require(queries == 1 || queries == documents, "queries", message)?;
        INPUTS.check("input", documents)?;
        let is_worded = pooler.purpose == Purpose::Classify && score.has_template(service);
        require(
            score.instruction.is_none() || is_worded,
            "instruction",
            "instruction needs a reranker and a --chat-template.",
        )?;
        require(score.chat_template.is_none() || is_worded, "chat_template", "chat_template needs a reranker.")?;

        let fitter = Fitter::new(service, params)?;
        let pairs = (0..documents).map(|at| [at % queries, at]);
        // One query is copied for each document, so a small request could take any amount of memory.
        if let [query] = sides[0] {
            let fits = fitter.length_of(query, score.max_tokens_per_query)? * documents <= MAX_PAIRED_TOKENS;
            let message = format!("The query, once for each document, may come to at most {MAX_PAIRED_TOKENS} tokens.");
            require(fits, "documents", message)?;
        }
        let wording: usize = [&score.instruction, &score.chat_template].into_iter().flatten().map(String::len).sum();
        let message = format!(
            "instruction and chat_template, once for each document, may come to at most {MAX_PAIRED_TOKENS} bytes."
        );
        require(wording * documents.saturating_sub(1) <= MAX_PAIRED_TOKENS, "documents", message)?;
        if pooler.purpose == Purpose::Classify {
            return Self::of(service, fitter.pairs(sides, &Vec::from_iter(pairs), score)?, pooler.pooling, params);
        }
        let limited = sides.into_iter().zip([score.max_tokens_per_query, score.max_tokens_per_doc]);
        let inputs = limited.flat_map(|(inputs, most)| inputs.iter().map(move |input| (input, most)));
        let passages = inputs.map(|(input, most)| fitter.single(input, most)).collect::<ApiResult<_>>()?;
        let compared = Some(pairs.map(|[query, document]| [query, queries + document]).collect());
        Ok(Self { compared, ..Self::of(service, passages, pooler.pooling, params)? })
    }

    fn of(service: &Service, passages: Vec<Passage>, pooling: Pooling, params: &PoolingParams) -> ApiResult<Self> {
        let pooler = service.pooler()?;
        params.dimensions.iter().try_for_each(|&count| pooler.check_dimensions(count)).map_err(blame("dimensions"))?;
        let tokens: usize = passages.iter().map(|passage| passage.tokens.len()).sum();
        let fits = pooling != Pooling::All || tokens.saturating_mul(pooler.state_width()) <= MAX_VALUES;
        require(
            fits,
            "input",
            format!("A request for each token's result may have at most {} tokens.", MAX_VALUES / pooler.state_width()),
        )?;
        Ok(Self {
            passages,
            pooling,
            dimensions: params.dimensions.or(pooler.dimensions),
            use_activation: params.use_activation.unwrap_or(pooler.use_activation),
            compared: None,
        })
    }

    /// Presenting the results takes up to `reply_bytes` for each of their numbers.
    pub fn start(
        self,
        service: &Arc<Service>,
        context: &RequestContext,
        reply_bytes: usize,
    ) -> ApiResult<RunningPooling> {
        let rows = |passage: &Passage| if self.pooling == Pooling::All { passage.tokens.len() } else { 1 };
        let pooler = service.pooler()?;
        let reply_width = if self.compared.is_some() { 1 } else { self.dimensions.unwrap_or(pooler.width()) };
        let row_bytes = pooler.state_width().max(pooler.width()) * size_of::<f32>() + reply_width * reply_bytes;
        let bytes = self.passages.iter().map(rows).sum::<usize>() * row_bytes;
        let reserved = tokenmill_memory::reserve_unless_small(bytes, "the request's results")?;
        let mut states = match &service.executor {
            Executor::Encoder(worker, _) => service.run(
                worker,
                context,
                self.passages.iter().map(|passage| (passage.clone(), self.pooling)).collect(),
            )?,
            Executor::PoolingDecoder(engine, _) | Executor::EmbeddingGenerator(engine, _) => {
                self.submit(engine, service, context)?
            }
            _ => unreachable!("only a model with a pooler makes such a job"),
        };
        let tokens = self.passages.iter().map(|passage| passage.tokens.len() as i64);
        states.span.set("gen_ai.usage.prompt_tokens", tokens.sum::<i64>());
        super::request_log::log_pooling(&service.options, service.tokenizer(), &context.id, &self.passages);
        Ok(RunningPooling { service: service.clone(), job: self, states, reserved })
    }

    fn submit(&self, engine: &Engine, service: &Service, context: &RequestContext) -> ApiResult<Results<Vec<f32>>> {
        service.expect_results(context, self.passages.len(), |reply| {
            let request = |(index, Passage { tokens, .. }): (usize, &Passage)| {
                let params = SamplingParams { max_tokens: 0, ..SamplingParams::default() };
                let reducer = Reducer::new(self.pooling, tokens.len());
                let sink = PoolingSink { index, reducer, result: Err(Finish::Abort), reply: reply.clone() };
                (context.request(service, Request::new(tokens.clone(), params)), Box::new(sink) as Box<dyn Sink>)
            };
            engine.submit(self.passages.iter().enumerate().map(request).collect())
        })
    }

    fn finish(self, service: &Service, states: Vec<Vec<f32>>) -> ApiResult<Vec<Pooled>> {
        let pooler = service.pooler()?;
        let is_per_token = self.pooling == Pooling::All;
        let pooled = self.passages.into_iter().zip(states).map(|(passage, states)| Pooled {
            prompt_token_ids: passage.tokens,
            rows: pooler.finish(&states, self.dimensions, self.use_activation),
            is_per_token,
        });
        let pooled: Vec<_> = pooled.collect();
        let compare = |pair: [usize; 2]| {
            let [query, document] = pair.map(|at| &pooled[at]);
            let prompt_token_ids = [&query.prompt_token_ids[..], &document.prompt_token_ids].concat();
            Pooled { prompt_token_ids, rows: vec![vec![cosine(&query.rows[0], &document.rows[0])]], is_per_token }
        };
        Ok(self.compared.map(|pairs| pairs.into_iter().map(compare).collect()).unwrap_or(pooled))
    }
}

impl RunningPooling {
    /// `present` gets the results in order, on a thread where taking long stalls no stream.
    pub async fn collect<T: Send + 'static>(
        self,
        present: impl FnOnce(&Service, Vec<Pooled>) -> T + Send + 'static,
    ) -> ApiResult<T> {
        let Self { service, job, states, reserved: _reserved } = self;
        let states = states.collect().await?;
        off_thread(move || Ok(present(&service, job.finish(&service, states)?))).await?
    }
}

impl ScoreParams {
    /// A model's own chat template is for conversations, unless sentence-transformers says that it words pairs.
    fn has_template(&self, service: &Service) -> bool {
        let uses_own = service.pooler().is_ok_and(|pooler| pooler.wording.template_variables.is_some());
        uses_own || self.chat_template.is_some() || service.options.chat.template.is_some()
    }
}
