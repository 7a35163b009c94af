//! Routes that change the server's state, and those that report it.

use std::collections::BTreeSet;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Instant;

use axum::Json;
use axum::extract::rejection::QueryRejection;
use axum::extract::{Query, State};
use axum::http::request::Parts;
use schemars::JsonSchema;
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::{Map, Value, json};
use tokenmill_engine::{CacheFormat, LogprobsMode, PauseMode, Precision};
use tokenmill_service::error::{ApiError, ApiResult, blame};
use tokenmill_service::lenient;
use tokenmill_service::limits::ID_BYTES;
use tokenmill_service::observe::python_literal;

use super::call::Call;
use super::error::{HttpError, HttpResult};
use super::target::{Addressed, Target};
use crate::models::Models;

pub type Answer = HttpResult<Json<Value>>;
pub type AnyQuery = Result<Query<Map<String, Value>>, QueryRejection>;

const NO_TRANSFER: &str = "Weights cannot be sent over NCCL or CUDA IPC to this server, which runs on the CPU. \
                           Save them as safetensors, and post the folder as `weight_dir` to /update_weights.";

#[derive(Deserialize, JsonSchema)]
pub struct Pause {
    #[serde(default)]
    mode: Mode,
    clear_cache: Option<bool>,
}

#[derive(Default, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum Mode {
    #[default]
    Abort,
    Wait,
    Keep,
}

impl From<Mode> for PauseMode {
    fn from(mode: Mode) -> Self {
        match mode {
            Mode::Abort => Self::Abort,
            Mode::Wait => Self::Wait,
            Mode::Keep => Self::Keep,
        }
    }
}

#[derive(Deserialize, JsonSchema)]
pub struct Abort {
    /// Responses' ids, or the `request_id` that each request gave.
    #[serde(default)]
    pub request_ids: BTreeSet<String>,
}

#[derive(Deserialize, JsonSchema)]
pub struct UpdateWeights {
    /// A folder on the server, with all of the model's tensors in safetensors.
    weight_dir: PathBuf,
    /// Labels the tokens that these weights sample.
    weight_version: Option<String>,
}

#[derive(Deserialize, JsonSchema)]
pub struct WeightVersion {
    new_version: String,
}

#[derive(Deserialize, JsonSchema)]
pub struct WorldSize {
    /// False leaves out data parallelism.
    include_dp: Option<bool>,
}

#[derive(Deserialize, JsonSchema)]
pub struct Reset {
    /// False keeps the KV cache on disk.
    reset_external: Option<bool>,
}

#[derive(Deserialize, JsonSchema)]
pub struct ServerInfo {
    #[serde(default)]
    config_format: ConfigFormat,
}

#[derive(Default, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
enum ConfigFormat {
    #[default]
    Text,
    Json,
}

pub fn read_query<T: DeserializeOwned>(query: AnyQuery) -> ApiResult<T> {
    let Query(query) = query.map_err(|error| ApiError::malformed("query", error))?;
    lenient::read("query", &query.into())
}

pub async fn pause(Addressed(service): Addressed, query: AnyQuery) -> Answer {
    let Pause { mode, clear_cache } = read_query(query)?;
    service.pause(mode.into()).await?;
    if clear_cache.unwrap_or(true) {
        service.forget_prefixes(false)?;
    }
    Ok(Json(json!({"status": "paused"})))
}

pub async fn resume(Addressed(service): Addressed) -> Answer {
    service.resume()?;
    Ok(Json(json!({"status": "resumed"})))
}

pub async fn is_paused(Addressed(service): Addressed) -> Json<Value> {
    Json(json!({"is_paused": service.pause_mode().is_some()}))
}

/// Of the first model, unless the query names another.
pub async fn world_size(State(models): State<Arc<Models>>, query: AnyQuery, head: Parts) -> Answer {
    let names_one = head.uri.query().is_some_and(|query| query.split('&').any(|pair| pair.starts_with("model=")));
    let index = if names_one { Target::of(&models, &head, None)?.0 } else { 0 };
    let includes_replicas = read_query::<WorldSize>(query)?.include_dp.unwrap_or(true);
    let size = models.all().nth(index).map(|(options, service)| {
        options.ranks * service.filter(|_| includes_replicas).map_or(1, |service| service.lifecycle().info().replicas)
    });
    Ok(Json(json!({"world_size": size})))
}

pub async fn reset_prefix_cache(Addressed(service): Addressed, query: AnyQuery) -> Answer {
    service.forget_prefixes(read_query::<Reset>(query)?.reset_external.unwrap_or(true))?;
    Ok(Json(json!({"success": true})))
}

pub fn abort(call: Call) -> ApiResult<Value> {
    let Abort { request_ids } = call.read()?;
    let aborted = call.abort(Some(&request_ids).filter(|ids| !ids.is_empty()));
    Ok(json!({"status": "aborted", "aborted": aborted}))
}

pub fn update_weights(call: Call) -> ApiResult<Value> {
    if call.body["weight_dir"].is_null() && !call.body["update_info"].is_null() {
        return Err(ApiError::invalid("update_info", NO_TRANSFER));
    }
    let began = Instant::now();
    let UpdateWeights { weight_dir, weight_version } = call.read()?;
    ID_BYTES.check("weight_version", weight_version.as_ref().map_or(0, String::len))?;
    let updated = call.service.generator()?.update_weights_as(&weight_dir, weight_version.map(Into::into));
    updated.map_err(blame("weight_dir"))?;
    call.service.is_altered.store(true, Relaxed);
    call.service.stats_log.forget_hits();
    tracing::info!("Updated the weights from {} in {:.2} s", weight_dir.display(), began.elapsed().as_secs_f64());
    Ok(json!({"status": "ok", "message": "Weights updated"}))
}

pub fn update_weight_version(call: Call) -> ApiResult<Value> {
    let WeightVersion { new_version } = call.read()?;
    ID_BYTES.check("new_version", new_version.len())?;
    call.service.generator()?.set_weight_version(new_version.as_str().into())?;
    Ok(json!({"success": true, "new_version": new_version}))
}

pub async fn weight_info(Addressed(service): Addressed) -> Answer {
    Ok(Json(json!({"weight_version": *service.generator()?.weight_version()})))
}

/// A trainer learns here, before it waits for a peer that will never join.
pub async fn refuse_transfer() -> HttpError {
    ApiError { param: None, ..ApiError::invalid("", NO_TRANSFER) }.into()
}

/// The settings that trainers and routers check, under vLLM's names.
pub async fn server_info(Addressed(service): Addressed, query: AnyQuery) -> Answer {
    let info = service.lifecycle().info();
    let options = &service.options;
    let config = json!({
        "model_config": {
            "model": options.root,
            "served_model_name": service.name(),
            "dtype": if info.precision == Precision::F32 { "float32" } else { "int16" },
            "max_model_len": info.limits.max_model_len,
            "max_logprobs": info.limits.max_logprobs,
            "logprobs_mode": match info.logprobs_mode {
                LogprobsMode::RawLogprobs => "raw_logprobs",
                LogprobsMode::RawLogits => "raw_logits",
                LogprobsMode::ProcessedLogprobs => "processed_logprobs",
                LogprobsMode::ProcessedLogits => "processed_logits",
            },
        },
        "cache_config": {
            "block_size": info.block_size,
            "num_gpu_blocks": info.blocks,
            "cache_dtype": if info.cache_format == CacheFormat::Fp8 { "fp8" } else { "auto" },
            "enable_prefix_caching": options.prefix_caching,
        },
        "parallel_config": {
            "tensor_parallel_size": options.ranks,
            "pipeline_parallel_size": 1,
            "data_parallel_size": info.replicas,
            "world_size": options.ranks,
        },
        "device_config": {"device": info.device},
        "lora_config": options.adapters.enabled.then(|| {
            json!({"max_loras": info.max_adapters, "max_lora_rank": options.adapters.max_rank})
        }),
        "weight_transfer_config": null,
    });
    let config = match read_query::<ServerInfo>(query)?.config_format {
        ConfigFormat::Text => python_literal(&config).into(),
        ConfigFormat::Json => config,
    };
    Ok(Json(json!({"vllm_config": config, "model_path": options.root, "served_model_name": service.name()})))
}
