//! What the server is, and how it is doing.

use std::sync::Arc;

use axum::Json;
use axum::extract::State;
use axum::http::header;
use axum::response::IntoResponse;
use schemars::JsonSchema;
use serde::Serialize;
use serde_json::{Value, json};

use crate::error::{ApiError, ApiResult};
use crate::{Service, VERSION, VLLM_VERSION};

#[derive(Serialize, JsonSchema)]
pub struct ModelList {
    object: &'static str,
    data: Vec<ModelCard>,
}

#[derive(Serialize, JsonSchema)]
struct ModelCard {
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

pub async fn models(State(service): State<Arc<Service>>) -> Json<ModelList> {
    let created = crate::unix_time();
    let card = |name: &String| ModelCard {
        id: name.clone(),
        object: "model",
        created,
        owned_by: "vllm",
        root: service.options.root.clone(),
        parent: None,
        max_model_len: Some(service.limits().max_model_len),
        permission: [json!({
            "id": format!("modelperm-{}", crate::random_hex()), "object": "model_permission", "created": created,
            "allow_create_engine": false, "allow_sampling": true, "allow_logprobs": true, "allow_search_indices": false,
            "allow_view": true, "allow_fine_tuning": false, "organization": "*", "group": null, "is_blocking": false,
        })],
    };
    let adapters = service.adapters.all().into_iter().map(|named| ModelCard {
        root: named.source.path.display().to_string(),
        parent: Some(named.source.base_model_name.as_deref().unwrap_or(service.name()).to_owned()),
        max_model_len: None,
        ..card(&named.source.name)
    });
    Json(ModelList { object: "list", data: service.options.names.iter().map(card).chain(adapters).collect() })
}

pub async fn health(State(service): State<Arc<Service>>) -> ApiResult<()> {
    let patience = service.options.step_patience;
    match service.engine.is_healthy(patience) {
        true => Ok(()),
        false => {
            Err(ApiError::unavailable(format!("The engine has stopped, or has spent over {patience:?} on one step.")))
        }
    }
}

pub async fn load(State(service): State<Arc<Service>>) -> Json<Value> {
    Json(json!({"server_load": service.in_flight.count()}))
}

/// Clients compare this to choose features, and ignore what follows the plus sign.
pub async fn version() -> Json<Value> {
    Json(json!({"version": format!("{VLLM_VERSION}+tokenmill.{VERSION}")}))
}

pub async fn metrics(State(service): State<Arc<Service>>) -> ApiResult<impl IntoResponse> {
    let page =
        service.metrics.render(&service.in_flight.adapters()).map_err(|error| ApiError::internal(error.to_string()))?;
    Ok(([(header::CONTENT_TYPE, "text/plain; version=0.0.4; charset=utf-8")], page))
}
