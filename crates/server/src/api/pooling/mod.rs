//! The routes for embeddings, classes and scores.

mod encoding;
mod inputs;
mod scores;

use axum::extract::{Request, State};
use axum::http::{HeaderValue, header};
use axum::response::{IntoResponse, Response};
use futures_util::future::BoxFuture;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use tokenmill_service::error::{ApiResult, require};
use tokenmill_service::{
    Envelope, Pooled, PoolingJob, PoolingParams, PoolingTask, RequestContext, ScoreParams, Service, Task,
};

use self::encoding::{Encoding, Format, Values};
use super::error::HttpResult;
use super::{Call, Route};
use crate::models::Need;

const EMBEDDING_ID: &str = "embd-";
const POOLING_ID: &str = "pooling-";
const CLASSIFY_ID: &str = "classify-";
/// The most that a number takes of a reply, as JSON with its comma.
const VALUE_BYTES: usize = 17;
/// More than a list's item takes beside its numbers, as a rule.
const ITEM_BYTES: usize = 128;

/// Dropping it aborts the request.
pub type Answer = BoxFuture<'static, ApiResult<Response>>;

/// Describes the fields for the OpenAPI document.
#[derive(JsonSchema)]
#[expect(dead_code)]
struct Inputs {
    /// A text, a list of token ids or a conversation, or a list of any of those.
    input: Option<Value>,
    /// A conversation, in place of `input`.
    messages: Option<Vec<Value>>,
}

#[derive(Deserialize, JsonSchema)]
struct Asked {
    /// The model's own by default.
    task: Option<PoolingTask>,
}

/// What every response says of its request.
struct Heading {
    id: String,
    model: String,
    usage: Usage,
}

#[derive(Serialize, JsonSchema)]
struct Usage {
    prompt_tokens: usize,
    total_tokens: usize,
    completion_tokens: usize,
    prompt_tokens_details: Option<()>,
}

#[derive(Serialize, JsonSchema)]
#[schemars(rename = "{T}List")]
struct List<T> {
    id: String,
    object: &'static str,
    created: i64,
    model: String,
    data: Vec<T>,
    usage: Usage,
}

#[derive(Serialize, JsonSchema)]
struct Embedding {
    index: usize,
    object: &'static str,
    embedding: Values,
}

#[derive(Serialize, JsonSchema)]
struct Pooling {
    index: usize,
    object: &'static str,
    data: Values,
}

#[derive(Serialize, JsonSchema)]
struct Classification {
    index: usize,
    /// The likeliest class's name.
    label: Option<String>,
    probs: Vec<f32>,
    num_classes: usize,
}

pub fn routes() -> impl Iterator<Item = Route> {
    let route = |path, summary, task, answer: fn(Call) -> ApiResult<Answer>| {
        let handler = move |State(models), request: Request| async move {
            HttpResult::Ok(Call::handle(models, request, Need::Awake, Some(task), answer).await?.await?)
        };
        Route::post(path, summary, handler).takes::<Envelope>().takes::<PoolingParams>()
    };
    let of_pairs = move |path, summary, answer| {
        route(path, summary, Task::Score, answer).with_id_prefix(scores::ID_PREFIX).takes::<ScoreParams>()
    };
    let scores = ["/score", "/v1/score"].map(|path| {
        of_pairs(path, "How well texts go together.", scores::score)
            .takes::<scores::Pairs>()
            .gives::<List<scores::Score>>()
    });
    let rankings = ["/rerank", "/v1/rerank", "/v2/rerank"].map(|path| {
        of_pairs(path, "Documents by relevance.", scores::rerank).takes::<scores::Rerank>().gives::<scores::Ranking>()
    });
    let others = [
        route("/v1/embeddings", "A vector for each input.", Task::Embed, embed)
            .with_id_prefix(EMBEDDING_ID)
            .takes::<Encoding>()
            .gives::<List<Embedding>>(),
        route("/pooling", "The model's output for each input, or for each token.", Task::Pool, pool)
            .with_id_prefix(POOLING_ID)
            .takes::<Asked>()
            .takes::<Encoding>()
            .gives::<List<Pooling>>(),
        route("/classify", "The probability of each class.", Task::Classify, classify)
            .with_id_prefix(CLASSIFY_ID)
            .gives::<List<Classification>>(),
    ];
    others.map(Route::takes::<Inputs>).into_iter().chain(scores).chain(rankings)
}

/// Chooses a route by the body's shape and the model's tasks.
pub fn invoke(call: Call) -> ApiResult<Answer> {
    let has = |field: &str| !call.body[field].is_null();
    match call.service.tasks()[0] {
        _ if has("query") => scores::rerank(call),
        _ if scores::QUERIES.into_iter().any(has) => scores::score(call),
        Task::Embed if !has("task") => embed(call),
        Task::Classify if !has("task") => classify(call),
        _ => pool(call),
    }
}

fn embed(call: Call) -> ApiResult<Answer> {
    vectors(&call, EMBEDDING_ID, Some(PoolingTask::Embed), |index, embedding| Embedding {
        index,
        object: "embedding",
        embedding,
    })
}

fn pool(call: Call) -> ApiResult<Answer> {
    vectors(&call, POOLING_ID, call.read::<Asked>()?.task, |index, data| Pooling { index, object: "pooling", data })
}

fn classify(call: Call) -> ApiResult<Answer> {
    let context = call.context(CLASSIFY_ID)?;
    start(&call, &context, job(&call, Some(PoolingTask::Classify))?, |heading, service, pooled| {
        List::respond(heading, pooled, |index, mut pooled| {
            let probs = pooled.rows.swap_remove(0);
            let best = (0..probs.len()).rev().max_by(|&a, &b| probs[a].total_cmp(&probs[b]));
            let label = service.pooler().ok().zip(best).and_then(|(pooler, best)| pooler.labels.get(&best).cloned());
            Classification { index, label, num_classes: probs.len(), probs }
        })
    })
}

fn vectors<T: Serialize + 'static>(
    call: &Call,
    prefix: &str,
    task: Option<PoolingTask>,
    item: fn(usize, Values) -> T,
) -> ApiResult<Answer> {
    let context = call.context(prefix)?;
    let encoding = call.read::<Encoding>()?;
    start(call, &context, job(call, task)?, move |heading, _, pooled| match encoding.encoding_format {
        Format::Float | Format::Base64 => {
            List::respond(heading, pooled, |index, pooled| item(index, encoding.values(pooled)))
        }
        Format::Bytes | Format::BytesOnly => as_bytes(heading, &pooled, encoding),
    })
}

fn job(call: &Call, task: Option<PoolingTask>) -> ApiResult<PoolingJob> {
    PoolingJob::new(&call.service, task, &inputs::input_or_messages(call)?, &call.read()?)
}

fn start(
    call: &Call,
    context: &RequestContext,
    job: PoolingJob,
    respond: impl FnOnce(Heading, &Service, Vec<Pooled>) -> Response + Send + 'static,
) -> ApiResult<Answer> {
    require(!context.envelope.stream, "stream", "This route cannot stream.")?;
    let id = context.id.clone();
    let model = call.service.answering_name(context.adapter.as_deref()).to_owned();
    Ok(Box::pin(job.start(&call.service, context, VALUE_BYTES)?.collect(move |service, pooled| {
        let tokens = pooled.iter().map(|pooled| pooled.prompt_token_ids.len()).sum();
        let usage =
            Usage { prompt_tokens: tokens, total_tokens: tokens, completion_tokens: 0, prompt_tokens_details: None };
        respond(Heading { id, model, usage }, service, pooled)
    })))
}

impl<T: Serialize> List<T> {
    fn respond(
        Heading { id, model, usage }: Heading,
        pooled: Vec<Pooled>,
        item: impl Fn(usize, Pooled) -> T,
    ) -> Response {
        // A body that grew by doubling would take three times as much as was reserved.
        let mut body = Vec::with_capacity(values(&pooled) * VALUE_BYTES + (pooled.len() + 2) * ITEM_BYTES);
        let data = pooled.into_iter().enumerate().map(|(index, pooled)| item(index, pooled)).collect();
        let list = Self { id, object: "list", created: tokenmill_service::unix_time(), model, data, usage };
        serde_json::to_writer(&mut body, &list).expect("a list is valid JSON");
        ([(header::CONTENT_TYPE, "application/json")], body).into_response()
    }
}

fn values(pooled: &[Pooled]) -> usize {
    pooled.iter().flat_map(|pooled| &pooled.rows).map(Vec::len).sum()
}

fn as_bytes(Heading { id, model, usage }: Heading, pooled: &[Pooled], encoding: Encoding) -> Response {
    let mut body = Vec::new();
    let mut data = Vec::new();
    for (index, pooled) in pooled.iter().enumerate() {
        let start = body.len();
        let shape = [pooled.rows.len(), pooled.rows[0].len()];
        body.extend(encoding.bytes(pooled));
        data.push(json!({
            "index": index, "embed_dtype": encoding.embed_dtype, "endianness": encoding.endianness,
            "start": start, "end": body.len(), "shape": shape[usize::from(!pooled.is_per_token)..],
        }));
    }
    let mut response = ([(header::CONTENT_TYPE, "application/octet-stream")], body).into_response();
    if encoding.encoding_format == Format::Bytes {
        let metadata =
            json!({"id": id, "created": tokenmill_service::unix_time(), "model": model, "data": data, "usage": usage});
        let escape = |unit: u16| if unit < 0x7F { char::from(unit as u8).into() } else { format!("\\u{unit:04x}") };
        let ascii: String = metadata.to_string().encode_utf16().map(escape).collect();
        response
            .headers_mut()
            .insert("metadata", HeaderValue::try_from(ascii).expect("JSON escapes control characters"));
    }
    response
}
