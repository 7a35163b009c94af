//! Scoring pairs of texts, and ranking documents by their scores.

use axum::Json;
use axum::response::IntoResponse;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::Value;
use tokenmill_service::error::{ApiResult, require};
use tokenmill_service::prompt::Prompt;
use tokenmill_service::{Input, PoolingJob};

use super::{Answer, Heading, List, Usage, inputs, start};
use crate::api::Call;

pub const ID_PREFIX: &str = "score-";

/// The names that each side of a pair goes by.
pub const QUERIES: [&str; 3] = ["queries", "data_1", "text_1"];
const DOCUMENTS: [&str; 4] = ["documents", "items", "data_2", "text_2"];

/// Describes the fields for the OpenAPI document.
#[derive(JsonSchema)]
#[expect(dead_code)]
pub struct Pairs {
    /// One text, or one for each document. Also named `data_1` and `text_1`.
    queries: Value,
    /// A text or a list of them. Also named `items`, `data_2` and `text_2`.
    documents: Value,
}

#[derive(Deserialize, JsonSchema)]
pub struct Rerank {
    /// A text.
    query: Value,
    /// A text or a list of them.
    documents: Value,
    /// 0 is all.
    #[serde(default)]
    top_n: usize,
    /// True by default.
    return_documents: Option<bool>,
}

#[derive(Serialize, JsonSchema)]
pub struct Score {
    index: usize,
    object: &'static str,
    score: f32,
}

#[derive(Serialize, JsonSchema)]
pub struct Ranking {
    id: String,
    model: String,
    usage: Usage,
    /// Best first.
    results: Vec<Ranked>,
}

#[derive(Serialize, JsonSchema)]
struct Ranked {
    index: usize,
    #[serde(skip_serializing_if = "Option::is_none")]
    document: Option<Document>,
    relevance_score: f32,
}

#[derive(Serialize, JsonSchema)]
struct Document {
    text: Option<String>,
    multi_modal: Option<()>,
}

fn job(call: &Call, sides: [&[Input]; 2]) -> ApiResult<PoolingJob> {
    PoolingJob::scores(&call.service, sides, &call.read()?, &call.read()?)
}

pub fn score(call: Call) -> ApiResult<Answer> {
    let context = call.context(ID_PREFIX)?;
    let job = job(&call, [&inputs::any_of(&call, &QUERIES)?, &inputs::any_of(&call, &DOCUMENTS)?])?;
    start(&call, &context, job, |heading, _, pooled| {
        List::respond(heading, pooled, |index, pooled| Score { index, object: "score", score: pooled.rows[0][0] })
    })
}

pub fn rerank(call: Call) -> ApiResult<Answer> {
    let context = call.context(ID_PREFIX)?;
    let Rerank { query, documents, top_n, return_documents } = call.read()?;
    let query = inputs::read(&call, "query", &query)?;
    let documents = inputs::read(&call, "documents", &documents)?;
    require(query.len() == 1, "query", "query must be one text.")?;
    let job = job(&call, [&query, &documents])?;
    start(&call, &context, job, move |Heading { id, model, usage }, _, pooled| {
        let ranked = documents.into_iter().zip(pooled).enumerate().map(|(index, (document, pooled))| {
            let text = if let Prompt::Text(text) = document.prompt { Some(text) } else { None };
            let document = return_documents.unwrap_or(true).then_some(Document { text, multi_modal: None });
            Ranked { index, document, relevance_score: pooled.rows[0][0] }
        });
        let mut results: Vec<_> = ranked.collect();
        results.sort_by(|a, b| b.relevance_score.total_cmp(&a.relevance_score));
        results.truncate(if top_n == 0 { usize::MAX } else { top_n });
        Json(Ranking { id, model, usage, results }).into_response()
    })
}
