//! Routes that change the server's state, and those that report it.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use axum::Json;
use axum::extract::rejection::QueryRejection;
use axum::extract::{Query, State};
use axum::http::StatusCode;
use serde::Deserialize;
use serde_json::{Map, Value, json};
use tokenmill_engine::PauseMode;

use crate::error::{ApiError, ApiResult};
use crate::{Service, lenient};

type Answer = ApiResult<Json<Value>>;

#[derive(Deserialize)]
struct Pause {
    #[serde(default)]
    mode: Mode,
    clear_cache: Option<bool>,
}

#[derive(Default, Deserialize)]
#[serde(rename_all = "lowercase")]
enum Mode {
    #[default]
    Abort,
    Wait,
    Keep,
}

pub async fn pause(
    State(service): State<Arc<Service>>,
    query: Result<Query<Map<String, Value>>, QueryRejection>,
) -> Answer {
    let Query(query) = query.map_err(|error| ApiError::malformed("query", error))?;
    let Pause { mode, clear_cache } = lenient::read("query", &query.into())?;
    let mode = match mode {
        Mode::Abort => PauseMode::Abort,
        Mode::Wait => PauseMode::Wait,
        Mode::Keep => PauseMode::Keep,
    };
    let (announce, quiet) = tokio::sync::oneshot::channel();
    // The caller may have hung up by then.
    service.engine.pause(mode, move || announce.send(()).unwrap_or_default())?;
    service.paused.store(true, Relaxed);
    quiet
        .await
        .map_err(|_| ApiError::new(StatusCode::CONFLICT, "Conflict", "The server resumed before it was quiet."))?;
    if clear_cache.unwrap_or(true) {
        forget_prefixes(&service)?;
    }
    Ok(Json(json!({"status": "paused"})))
}

pub async fn resume(State(service): State<Arc<Service>>) -> Answer {
    service.engine.resume()?;
    service.paused.store(false, Relaxed);
    Ok(Json(json!({"status": "resumed"})))
}

pub async fn is_paused(State(service): State<Arc<Service>>) -> Json<Value> {
    Json(json!({"is_paused": service.paused.load(Relaxed)}))
}

/// A server that cannot sleep is awake.
pub async fn is_sleeping() -> Json<Value> {
    Json(json!({"is_sleeping": false}))
}

/// The model runs in this one process.
pub async fn world_size() -> Json<Value> {
    Json(json!({"world_size": 1}))
}

pub async fn reset_prefix_cache(State(service): State<Arc<Service>>) -> Answer {
    forget_prefixes(&service)?;
    Ok(Json(json!({"success": true})))
}

fn forget_prefixes(service: &Service) -> ApiResult<()> {
    service.stats_log.forget_hits();
    Ok(service.engine.reset_prefix_cache()?)
}
