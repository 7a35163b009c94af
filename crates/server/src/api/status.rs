//! What the server is, and how it is doing.

use std::collections::BTreeMap;
use std::sync::Arc;

use axum::Json;
use axum::extract::rejection::PathRejection;
use axum::extract::{Path, State};
use axum::http::header;
use axum::response::{IntoResponse, Response};
use schemars::JsonSchema;
use serde::Serialize;
use serde_json::{Value, json};
use tokenmill_service::error::ApiError;
use tokenmill_service::{Service, ServiceOptions, VERSION, VLLM_VERSION};

use super::error::HttpResult;
use crate::models::{self, ModelEntry, Models};

#[derive(Serialize, JsonSchema)]
pub struct ModelList {
    object: &'static str,
    data: Vec<ModelCard>,
}

#[derive(Serialize, JsonSchema)]
pub struct ModelCard {
    id: String,
    object: &'static str,
    created: i64,
    /// `vllm`, by which clients know what they may send.
    owned_by: &'static str,
    root: String,
    parent: Option<String>,
    max_model_len: Option<usize>,
    permission: [Value; 1],
}

pub async fn models(State(models): State<Arc<Models>>) -> Json<ModelList> {
    let data = models.all().flat_map(|(options, service)| cards(options, service.as_deref())).collect();
    Json(ModelList { object: "list", data })
}

pub async fn model(
    State(models): State<Arc<Models>>,
    name: Result<Path<String>, PathRejection>,
) -> HttpResult<Json<ModelCard>> {
    let Path(name) = name.map_err(|error| ApiError::malformed("path.model", error))?;
    let card =
        models.all().flat_map(|(options, service)| cards(options, service.as_deref())).find(|card| card.id == name);
    Ok(Json(card.ok_or_else(|| ApiError::not_found(format!("The model `{name}` does not exist.")).about("model"))?))
}

/// A model's own names, and then its adapters'.
pub fn names(options: &ServiceOptions, service: Option<&Service>) -> Vec<String> {
    cards(options, service).into_iter().map(|card| card.id).collect()
}

fn cards(options: &ServiceOptions, service: Option<&Service>) -> Vec<ModelCard> {
    let created = tokenmill_service::unix_time();
    let card = |name: &String| ModelCard {
        id: name.clone(),
        object: "model",
        created,
        owned_by: "vllm",
        root: options.root.clone(),
        parent: None,
        max_model_len: service.map(|service| service.limits().max_model_len),
        permission: [json!({
            "id": format!("modelperm-{}", tokenmill_service::random_hex()), "object": "model_permission", "created": created,
            "allow_create_engine": false, "allow_sampling": true, "allow_logprobs": true, "allow_search_indices": false,
            "allow_view": true, "allow_fine_tuning": false, "organization": "*", "group": null, "is_blocking": false,
        })],
    };
    let adapters = match service {
        Some(service) => service.adapters.all().iter().map(|named| named.source.clone()).collect(),
        None => options.adapters.initial.clone(),
    };
    let adapters = adapters.into_iter().map(|source| ModelCard {
        root: source.path.display().to_string(),
        parent: Some(source.base_model_name.unwrap_or_else(|| options.names[0].clone())),
        max_model_len: None,
        ..card(&source.name)
    });
    options.names.iter().map(card).chain(adapters).collect()
}

/// For a sole model the body is empty, as vLLM's is. One failed model of several is no reason to restart the rest.
pub async fn health(State(models): State<Arc<Models>>) -> HttpResult<Response> {
    models.services().try_for_each(|service| service.check_health())?;
    let states: BTreeMap<_, _> = models
        .registry
        .read(|entries| entries.iter().map(|entry| (entry.name.clone(), entry.latest().state)).collect());
    if states.values().all(|&state| state == models::State::Failed) {
        return Err(ApiError::unavailable("Every model has failed; /model_states says why.").into());
    }
    Ok(if states.len() == 1 { ().into_response() } else { Json(json!({"models": states})).into_response() })
}

/// A model that has parked by itself counts, since a request would wake it.
pub async fn can_generate(State(models): State<Arc<Models>>) -> HttpResult<Response> {
    let asleep: Vec<_> =
        models.registry.read(|entries| entries.iter().map(|entry| entry.status.told_to_sleep).collect());
    let paused = models.all().map(|(_, service)| service.is_some_and(|service| service.pause_mode().is_some()));
    if paused.zip(asleep).all(|(is_paused, is_asleep)| is_paused || is_asleep) {
        return Err(ApiError::unavailable("Every model is paused, or was told to sleep.").into());
    }
    health(State(models)).await
}

pub async fn load(State(models): State<Arc<Models>>) -> Json<Value> {
    Json(json!({"server_load": in_flight(&models)}))
}

/// vllm-router's `power_of_two` policy polls this.
pub async fn router_load(State(models): State<Arc<Models>>) -> Json<Value> {
    Json(json!({"load": in_flight(&models)}))
}

fn in_flight(models: &Models) -> usize {
    let waiting: usize = models.registry.read(|entries| entries.iter().map(ModelEntry::waiting).sum());
    waiting + models.services().map(|service| service.in_flight.count()).sum::<usize>()
}

/// Clients compare this to choose features, and ignore what follows the plus sign.
pub async fn version() -> Json<Value> {
    Json(json!({"version": format!("{VLLM_VERSION}+tokenmill.{VERSION}")}))
}

pub async fn metrics(State(models): State<Arc<Models>>) -> HttpResult<impl IntoResponse> {
    let page = models.metrics_page().map_err(|error| ApiError::internal(error.to_string()))?;
    Ok(([(header::CONTENT_TYPE, "text/plain; version=0.0.4; charset=utf-8")], page))
}
