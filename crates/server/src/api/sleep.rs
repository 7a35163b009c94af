//! vLLM's routes to sleep and wake, and the list of each model's state.

use std::sync::Arc;

use axum::Json;
use axum::extract::rejection::QueryRejection;
use axum::extract::{Query, State};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::json;
use tokenmill_service::error::{ApiError, ApiResult, require};

use super::control::{Answer, AnyQuery, Mode, read_query};
use super::target::Target;
use crate::models::{self, ModelEntry, Models, TAGS, Transition};

/// vLLM's tag for ending a sleep at level 0, which any tag does here.
const SCHEDULING: &str = "scheduling";

#[derive(Deserialize, JsonSchema)]
pub struct Sleep {
    level: Option<i64>,
    #[serde(default)]
    mode: Mode,
}

#[derive(JsonSchema)]
pub struct WakeUp {
    tags: Vec<String>,
}

#[derive(Serialize, JsonSchema)]
pub struct ModelStates {
    /// Null for a sole model with no `--memory-budget`.
    memory_budget_bytes: Option<usize>,
    memory_reserved_bytes: usize,
    models: Vec<ModelState>,
}

#[derive(Serialize, JsonSchema)]
struct ModelState {
    id: String,
    /// With its aliases and adapters.
    names: Vec<String>,
    /// What it can do, as in `generate` or `embed`. These and its context are unknown until it has loaded once.
    tasks: Vec<&'static str>,
    max_model_len: Option<usize>,
    /// Then only /wake_up wakes it.
    told_to_sleep: bool,
    /// Its number in the log and the metrics.
    engine: usize,
    state: models::State,
    pinned: bool,
    /// Why it failed.
    error: Option<String>,
    /// What it takes of the budget while it is awake.
    memory_bytes: usize,
    active_requests: usize,
    /// Those that wait for it to be ready.
    waiting_requests: usize,
    /// The latest 100, oldest first.
    history: Vec<Transition>,
}

impl WakeUp {
    /// By hand, since the key is repeated.
    fn read(query: Vec<(String, String)>) -> Self {
        Self { tags: query.into_iter().filter(|(key, _)| key == "tags").map(|(_, tag)| tag).collect() }
    }
}

/// A sleep or a wake-up runs to its end even if its client hangs up.
async fn to_its_end<T: Send + 'static>(command: impl Future<Output = ApiResult<T>> + Send + 'static) -> ApiResult<T> {
    tokio::spawn(command).await.map_err(|error| ApiError::failed(error.to_string()))?
}

pub async fn sleep(State(models): State<Arc<Models>>, Target(index): Target, query: AnyQuery) -> Answer {
    let Sleep { level, mode } = read_query(query)?;
    let level = level.unwrap_or(1);
    require((0..=2).contains(&level), "level", format!("The sleep level must be 0, 1 or 2, not {level}."))?;
    to_its_end(models.sleep(index, level as u8, mode.into())).await?;
    Ok(Json(json!({"status": "sleeping", "level": level})))
}

pub async fn wake_up(
    State(models): State<Arc<Models>>,
    Target(index): Target,
    query: Result<Query<Vec<(String, String)>>, QueryRejection>,
) -> Answer {
    let Query(query) = query.map_err(|error| ApiError::malformed("query", error))?;
    let WakeUp { tags } = WakeUp::read(query);
    for tag in &tags {
        let known = TAGS.contains(&&**tag) || tag == SCHEDULING;
        require(known, "tags", format!("The tag `{tag}` is not one of {}.", TAGS.join(", ")))?;
    }
    let entry = if to_its_end(models.wake_up(index, tags.clone())).await? { "awake" } else { "sleeping" };
    Ok(Json(json!({"status": entry, "tags": Some(tags).filter(|tags| !tags.is_empty())})))
}

/// False for a model that parked by itself: routers would stop sending the requests that wake it.
pub async fn is_sleeping(State(models): State<Arc<Models>>, Target(index): Target) -> Answer {
    Ok(Json(json!({"is_sleeping": models.registry.read(|entries| entries[index].status.told_to_sleep)})))
}

pub async fn model_states(State(models): State<Arc<Models>>) -> Json<ModelStates> {
    let (names, services): (Vec<_>, Vec<_>) =
        models.all().map(|(options, service)| (super::status::names(options, service.as_deref()), service)).unzip();
    let describe = |(engine, entry): (usize, &ModelEntry)| ModelState {
        id: entry.name.clone(),
        names: names[engine].clone(),
        tasks: services[engine].iter().flat_map(|service| service.tasks()).map(|task| task.name()).collect(),
        max_model_len: services[engine].as_ref().map(|service| service.limits().max_model_len),
        told_to_sleep: entry.status.told_to_sleep,
        engine,
        state: entry.latest().state,
        pinned: entry.status.pinned,
        error: (entry.latest().state == models::State::Failed).then(|| entry.latest().reason.clone()),
        memory_bytes: entry.status.bytes,
        active_requests: entry.status.active,
        waiting_requests: entry.waiting(),
        history: entry.history.iter().cloned().collect(),
    };
    Json(models.registry.read(|entries| ModelStates {
        memory_budget_bytes: models.budget(),
        memory_reserved_bytes: entries.iter().map(ModelEntry::reserved_bytes).sum(),
        models: entries.iter().enumerate().map(describe).collect(),
    }))
}
